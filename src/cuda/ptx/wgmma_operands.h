/* Operand lists for wgmma, which names each of the n / 2 accumulator registers of an m64nN tile. */
#ifndef FOVEA_PTX_WGMMA_OPERANDS_H
#define FOVEA_PTX_WGMMA_OPERANDS_H

/* clang-format off */
#define NAMES_8 "%0,%1,%2,%3"
#define NAMES_16 NAMES_8 ",%4,%5,%6,%7"
#define NAMES_32 NAMES_16 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define NAMES_48 NAMES_32 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define NAMES_64 NAMES_48 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define NAMES_80 NAMES_64 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define NAMES_96 NAMES_80 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define NAMES_112 NAMES_96 ",%48,%49,%50,%51,%52,%53,%54,%55"
#define NAMES_128 NAMES_112 ",%56,%57,%58,%59,%60,%61,%62,%63"
#define NAMES_136 NAMES_128 ",%64,%65,%66,%67"
#define NAMES_144 NAMES_136 ",%68,%69,%70,%71"
#define NAMES_160 NAMES_144 ",%72,%73,%74,%75,%76,%77,%78,%79"
#define NAMES_176 NAMES_160 ",%80,%81,%82,%83,%84,%85,%86,%87"
#define NAMES_192 NAMES_176 ",%88,%89,%90,%91,%92,%93,%94,%95"
#define NAMES_208 NAMES_192 ",%96,%97,%98,%99,%100,%101,%102,%103"
#define NAMES_224 NAMES_208 ",%104,%105,%106,%107,%108,%109,%110,%111"
#define NAMES_240 NAMES_224 ",%112,%113,%114,%115,%116,%117,%118,%119"
#define NAMES_256 NAMES_240 ",%120,%121,%122,%123,%124,%125,%126,%127"

/* `as` is the constraint. */
#define BIND_FOUR(as, d, i) as((d)[i]), as((d)[i + 1]), as((d)[i + 2]), as((d)[i + 3])
#define BIND_EIGHT(as, d, i) BIND_FOUR(as, d, i), BIND_FOUR(as, d, i + 4)
#define BIND_8(as, d) BIND_FOUR(as, d, 0)
#define BIND_16(as, d) BIND_EIGHT(as, d, 0)
#define BIND_32(as, d) BIND_16(as, d), BIND_EIGHT(as, d, 8)
#define BIND_48(as, d) BIND_32(as, d), BIND_EIGHT(as, d, 16)
#define BIND_64(as, d) BIND_48(as, d), BIND_EIGHT(as, d, 24)
#define BIND_80(as, d) BIND_64(as, d), BIND_EIGHT(as, d, 32)
#define BIND_96(as, d) BIND_80(as, d), BIND_EIGHT(as, d, 40)
#define BIND_112(as, d) BIND_96(as, d), BIND_EIGHT(as, d, 48)
#define BIND_128(as, d) BIND_112(as, d), BIND_EIGHT(as, d, 56)
#define BIND_136(as, d) BIND_128(as, d), BIND_FOUR(as, d, 64)
#define BIND_144(as, d) BIND_128(as, d), BIND_EIGHT(as, d, 64)
#define BIND_160(as, d) BIND_144(as, d), BIND_EIGHT(as, d, 72)
#define BIND_176(as, d) BIND_160(as, d), BIND_EIGHT(as, d, 80)
#define BIND_192(as, d) BIND_176(as, d), BIND_EIGHT(as, d, 88)
#define BIND_208(as, d) BIND_192(as, d), BIND_EIGHT(as, d, 96)
#define BIND_224(as, d) BIND_208(as, d), BIND_EIGHT(as, d, 104)
#define BIND_240(as, d) BIND_224(as, d), BIND_EIGHT(as, d, 112)
#define BIND_256(as, d) BIND_240(as, d), BIND_EIGHT(as, d, 120)

/* Calls `form` with n and the numbers of the seven operands that follow the accumulators. */
#define NUMBER_8(form, ...) form(8, 4, 5, 6, 7, 8, 9, 10, __VA_ARGS__)
#define NUMBER_16(form, ...) form(16, 8, 9, 10, 11, 12, 13, 14, __VA_ARGS__)
#define NUMBER_32(form, ...) form(32, 16, 17, 18, 19, 20, 21, 22, __VA_ARGS__)
#define NUMBER_48(form, ...) form(48, 24, 25, 26, 27, 28, 29, 30, __VA_ARGS__)
#define NUMBER_64(form, ...) form(64, 32, 33, 34, 35, 36, 37, 38, __VA_ARGS__)
#define NUMBER_80(form, ...) form(80, 40, 41, 42, 43, 44, 45, 46, __VA_ARGS__)
#define NUMBER_96(form, ...) form(96, 48, 49, 50, 51, 52, 53, 54, __VA_ARGS__)
#define NUMBER_112(form, ...) form(112, 56, 57, 58, 59, 60, 61, 62, __VA_ARGS__)
#define NUMBER_128(form, ...) form(128, 64, 65, 66, 67, 68, 69, 70, __VA_ARGS__)
#define NUMBER_136(form, ...) form(136, 68, 69, 70, 71, 72, 73, 74, __VA_ARGS__)
#define NUMBER_144(form, ...) form(144, 72, 73, 74, 75, 76, 77, 78, __VA_ARGS__)
#define NUMBER_160(form, ...) form(160, 80, 81, 82, 83, 84, 85, 86, __VA_ARGS__)
#define NUMBER_176(form, ...) form(176, 88, 89, 90, 91, 92, 93, 94, __VA_ARGS__)
#define NUMBER_192(form, ...) form(192, 96, 97, 98, 99, 100, 101, 102, __VA_ARGS__)
#define NUMBER_208(form, ...) form(208, 104, 105, 106, 107, 108, 109, 110, __VA_ARGS__)
#define NUMBER_224(form, ...) form(224, 112, 113, 114, 115, 116, 117, 118, __VA_ARGS__)
#define NUMBER_240(form, ...) form(240, 120, 121, 122, 123, 124, 125, 126, __VA_ARGS__)
#define NUMBER_256(form, ...) form(256, 128, 129, 130, 131, 132, 133, 134, __VA_ARGS__)
/* clang-format on */

#endif
