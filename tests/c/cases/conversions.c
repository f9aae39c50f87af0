/* conversions/: every code of the 8-bit types, ties and saturation, through each operation that converts. */
#include <math.h>

#include "cases/cases.h"

enum { CODES = 256 };

/* Known answers, so that the reference is not only compared with the library. */
static void the_reference_itself(void) {
    EXPECT(decode(FOVEA_E4M3, 0x7e) == 448 && decode(FOVEA_E4M3, 0x01) == 0x1p-9 &&
           isnan(decode(FOVEA_E4M3, 0x7f)));
    EXPECT(decode(FOVEA_E5M2, 0x7b) == 57344 && decode(FOVEA_E5M2, 0xfc) == -INFINITY);
    EXPECT(decode(FOVEA_F16, 0x3c00) == 1 && decode(FOVEA_F16, 0x0001) == 0x1p-24 &&
           decode(FOVEA_BF16, 0xc040) == -3);
    EXPECT(rounded(FOVEA_E4M3, 17) == 16 && rounded(FOVEA_E4M3, 19) == 20 &&
           rounded(FOVEA_E4M3, -1e9) == -448);
    EXPECT(rounded(FOVEA_I8, 2.5) == 2 && rounded(FOVEA_I8, -200) == -128 &&
           rounded(FOVEA_F16, 65520) == INFINITY);
    for (int i = 0; i < 10000; i++) {
        double value = normal(draw_key()) * exp2(draw(-150, 120));
        EXPECT(rounded(FOVEA_F32, value) == (float)value);
    }
}

/* Channel c holds code c, or zero for a code that is not finite. */
static void set_codes(const fovea_tensor *t) {
    for (uint32_t code = 0; code < CODES; code++)
        set(t, (place){0}, code, isfinite(decode(t->dtype, code)) ? decode(t->dtype, code) : 0);
}

/* Neighbouring codes differ by at least 1 in 128. */
static void expect_code(const char *name, int code, double found, double expected) {
    if (!(fabs(found - expected) <= 2e-3 * fabs(expected)))
        fail("%s code %#x reads as %g for %g", name, code, found, expected);
}

/* With one key the output is its value, and with a unit vector for a query the score is one channel. */
static void read_codes(int q_dtype, int kv_dtype) {
    fovea_attention_args a = make_attention(&(problem){.dim = CODES,
                                                       .queries = {CODES},
                                                       .keys = {1},
                                                       .q = {q_dtype},
                                                       .k = {kv_dtype},
                                                       .out = {FOVEA_F32},
                                                       .row_max = true,
                                                       .flags = FOVEA_HAS_SCALE,
                                                       .scale = 1});
    set_codes(&a.k);
    set_codes(&a.v);
    set_all(&a.q, 0);
    for (int i = 0; i < CODES; i++) set(&a.q, (place){0, i, 0}, i, 1);
    check_attention(&a);
    for (int code = 0; code < CODES; code++) {
        expect_code("K's", code, get(&a.row_max, (place){0, code, 0}, 0), get(&a.k, (place){0}, code));
        expect_code("V's", code, get(&a.out, (place){0, code, 0}, code), get(&a.v, (place){0}, code));
    }
}

/* For each code of `dtype` in turn: its value, the tie above it, and that tie's neighbours in `source`.
 * Past the largest code the ties go on, into saturation. */
static double near_tie(int dtype, int source, uint32_t code, int64_t which) {
    double value = decode(dtype, code), next = dtype == FOVEA_I8 ? value + 1 : decode(dtype, code + 1);
    if (!isfinite(value)) return copysign(1.1 * largest_finite(dtype), code % 2 - 0.5);
    if (!isfinite(next)) next = 2 * value - decode(dtype, code - 1);
    uint32_t tie = encode(source, (value + next) / 2);
    return which == 0 ? value : decode(source, tie + (uint32_t)which - 2);
}

static void write_through_attention(int dtype) {
    fovea_attention_args a = make_attention(&(problem){
        .heads = 8, .dim = CODES / 2, .queries = {1}, .keys = {1}, .q = {FOVEA_F16}, .out = {dtype}});
    set_all(&a.q, 0);
    for (int h = 0; h < 8; h++)
        for (int c = 0; c < CODES / 2; c++)
            set(&a.v, (place){0, 0, h}, c,
                near_tie(dtype, FOVEA_F16, (uint32_t)(h % 2 * CODES / 2 + c), h / 2));
    check_attention(&a);
    for (int h = 0; h < 8; h++) {
        for (int c = 0; c < CODES / 2; c++) {
            double value = get(&a.v, (place){0, 0, h}, c), found = get(&a.out, (place){0, 0, h}, c);
            if (found != rounded(dtype, value))
                fail("%.8g became %g, not %g", value, found, rounded(dtype, value));
        }
    }
}

/* Every code of a 16-bit type, infinities and NaN included; for fp32, the values near each tie. */
static fovea_tensor new_sources(int source, int dtype) {
    fovea_tensor t = new_tensor(INPUT, source, DENSE, 1, source == FOVEA_F32 ? 4 : CODES, 1, CODES);
    for (int64_t row = 0; row < t.shape[1]; row++)
        for (uint32_t c = 0; c < CODES; c++)
            set(&t, (place){0, row, 0}, c,
                source == FOVEA_F32 ? near_tie(dtype, source, c, row)
                                    : decode(source, (uint32_t)row * CODES + c));
    return t;
}

static void expect_rounded(const fovea_tensor *from, const fovea_tensor *to) {
    download_arrays();
    accept_tensor(to);
    for (int64_t i = 0; i < row_count(from) * from->shape[3]; i++) {
        double value = load(from->data, from->dtype, i), found = load(to->data, to->dtype, i);
        if (!is_rounding_of(to->dtype, found, value, 0))
            fail("%.9g became %g, not %g", value, found, rounded(to->dtype, value));
    }
    expect_no_other_writes();
}

static void write_through_append(int source, int dtype) {
    fovea_tensor k = new_sources(source, dtype);
    check_append(&FOVEA_APPEND_ARGS(.k = k, .k_cache = new_tensor_like(&k, OUTPUT, dtype, DENSE),
                                    .cache_seqs = {.lengths = new_integers(LENGTHS(0), 1)}));
}

static void write_through_quantize(int source, int dtype) {
    fovea_tensor q = new_sources(source, dtype), out = new_tensor_like(&q, OUTPUT, dtype, DENSE);
    upload_arrays();
    if (EXPECT_OK(
            fovea_quantize(&FOVEA_QUANTIZE_ARGS(.on = {.device = settings.device}, .q = tensor_on_device(q),
                                                .q_out = tensor_on_device(out)))))
        expect_rounded(&q, &out);
}

/* Merging one part only converts it. */
static void write_through_merge(int dtype) {
    fovea_tensor part = new_tensor(INPUT, FOVEA_F32, DENSE, 1, 64, 1, CODES);
    fovea_tensor lse = new_tensor(INPUT, FOVEA_F32, DENSE, 1, 64, 1, 1);
    fovea_tensor out = new_tensor_like(&part, OUTPUT, dtype, DENSE);
    set_all(&lse, 0);
    for (int i = 0; i < 64 * CODES; i++) {
        /* Both signs, and no fp32 subnormals, which a GPU may flush. */
        uint32_t code = (uint32_t)(draw(0x100, (int)encode(dtype, largest_finite(dtype))) | draw(0, 1) << 15);
        store(part.data, FOVEA_F32, i, near_tie(dtype, FOVEA_F32, code, i % 4));
    }
    upload_arrays();
    fovea_parts parts = {.out = tensor_on_device(part), .lse = tensor_on_device(lse)};
    if (EXPECT_OK(fovea_merge(&FOVEA_MERGE_ARGS(.on = {.device = settings.device}, .parts = &parts,
                                                .part_groups = 1, .out = tensor_on_device(out)))))
        expect_rounded(&part, &out);
}

void conversion_cases(void) {
    CASE ("conversions/reference") the_reference_itself();
    for (int dtype = FOVEA_E4M3; dtype <= FOVEA_I8; dtype++) {
        const char *name = fovea_dtype_name(dtype);
        CASE ("conversions/%s/read/inputs", name) read_codes(dtype, dtype);
        for (int q = FOVEA_F16; q <= FOVEA_BF16 && dtype != FOVEA_I8; q++)
            CASE ("conversions/%s/read/cache/%s", name, fovea_dtype_name(q)) read_codes(q, dtype);
        CASE ("conversions/%s/attention", name) write_through_attention(dtype);
        for (int source = FOVEA_F32; source <= FOVEA_BF16; source++) {
            CASE ("conversions/%s/append/%s", name, fovea_dtype_name(source))
                write_through_append(source, dtype);
            CASE ("conversions/%s/quantize/%s", name, fovea_dtype_name(source))
                write_through_quantize(source, dtype);
        }
    }
    CASE ("conversions/f16/merge") write_through_merge(FOVEA_F16);
    CASE ("conversions/bf16/merge") write_through_merge(FOVEA_BF16);
}
