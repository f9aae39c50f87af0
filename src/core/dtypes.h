/* The traits of the element types. A value that is not in the table has no name, no bits and no kind, so
 * a new type is taken by no code until it has a row. */
#ifndef FOVEA_CORE_DTYPES_H
#define FOVEA_CORE_DTYPES_H

#include "core/common.h"
#include "fovea.h"

/* DTYPE(constant, name, bits, kind, the largest finite value of a type that saturates) */
#define DTYPES(DTYPE)                                 \
    DTYPE(FOVEA_F32, "f32", 32, FLOAT, 0)             \
    DTYPE(FOVEA_F16, "f16", 16, FLOAT, 0)             \
    DTYPE(FOVEA_BF16, "bf16", 16, FLOAT, 0)           \
    DTYPE(FOVEA_E4M3, "e4m3", 8, FLOAT, 448)          \
    DTYPE(FOVEA_E5M2, "e5m2", 8, FLOAT, 57344)        \
    DTYPE(FOVEA_I8, "i8", 8, INTEGER, 127)            \
    DTYPE(FOVEA_I32, "i32", 32, INDEX, 0)             \
    DTYPE(FOVEA_BOOL, "bool", 8, TRUTH, 0)            \
    DTYPE(FOVEA_BIT, "bit", 1, TRUTH, 0)              \
    DTYPE(FOVEA_I4, "i4", 4, NIBBLE, 7)               \
    DTYPE(FOVEA_I4_BIASED, "i4_biased", 4, NIBBLE, 7) \
    DTYPE(FOVEA_E2M1, "e2m1", 4, NIBBLE, 6)           \
    DTYPE(FOVEA_E8M0, "e8m0", 8, POWER, 0)

/* Q, K, V and the output hold floats or integers; row ranges hold indices, and masks truths. Only a cache
 * holds nibbles, and only the scales of its rows hold powers; see rules/cache.h. */
enum { KIND_FLOAT, KIND_INTEGER, KIND_INDEX, KIND_TRUTH, KIND_NIBBLE, KIND_POWER };

/* Sets of types. */
#define TYPE(dtype) (1u << (dtype))
#define IF_BITS(wanted, dtype, bits) | ((bits) == (wanted) ? TYPE(dtype) : 0)
#define IF_32_BITS(dtype, name, bits, kind, largest) IF_BITS(32, dtype, bits)
#define IF_16_BITS(dtype, name, bits, kind, largest) IF_BITS(16, dtype, bits)
#define IF_8_BITS(dtype, name, bits, kind, largest) IF_BITS(8, dtype, bits)
#define IF_4_BITS(dtype, name, bits, kind, largest) IF_BITS(4, dtype, bits)
#define IF_FLOAT(dtype, name, bits, kind, largest) | (KIND_##kind == KIND_FLOAT ? TYPE(dtype) : 0)
#define IF_INTEGER(dtype, name, bits, kind, largest) | (KIND_##kind == KIND_INTEGER ? TYPE(dtype) : 0)
enum {
    TYPES_FLOAT = 0 DTYPES(IF_FLOAT),
    TYPES_NUMERIC = TYPES_FLOAT DTYPES(IF_INTEGER),
    TYPES_16_BIT = TYPES_NUMERIC & (0 DTYPES(IF_16_BITS)),
    TYPES_8_BIT = TYPES_NUMERIC & (0 DTYPES(IF_8_BITS)),
    TYPES_WIDE = TYPES_16_BIT | (TYPES_FLOAT & (0 DTYPES(IF_32_BITS))),
    TYPES_FP8 = TYPES_8_BIT & TYPES_FLOAT,
    TYPES_4_BIT = 0 DTYPES(IF_4_BITS),
    TYPES_NARROW = TYPES_8_BIT | TYPES_4_BIT, /* which take scales */
    TYPES_CACHE = TYPES_WIDE | TYPES_NARROW,
    TYPES_ROW_SCALE = TYPE(FOVEA_F32) | TYPE(FOVEA_F16) | TYPE(FOVEA_E4M3) | TYPE(FOVEA_E8M0)
};

INLINE bool type_is_in(int dtype, uint32_t types) {
    return TYPE(dtype) & types;
}

/* Sums rather than switches: for a type that is known only at run time they need no branch. */
#define ADD_BITS(constant, name, bits, kind, largest) +(dtype == (constant) ? (bits) : 0)
INLINE int dtype_bits(int dtype) {
    return 0 DTYPES(ADD_BITS);
}

/* 0 for a type of which a byte holds several elements. */
INLINE int dtype_bytes(int dtype) {
    return 4 * type_is_in(dtype, 0 DTYPES(IF_32_BITS)) + 2 * type_is_in(dtype, 0 DTYPES(IF_16_BITS)) +
           type_is_in(dtype, 0 DTYPES(IF_8_BITS));
}

#define ADD_LARGEST(constant, name, bits, kind, largest) +(dtype == (constant) ? (largest) : 0)
INLINE float dtype_largest(int dtype) {
    return (float)(0 DTYPES(ADD_LARGEST));
}

#endif
