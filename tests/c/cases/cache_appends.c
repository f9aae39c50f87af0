/* caches/: appending to scaled caches. */
#include <math.h>
#include <string.h>

#include "cases/cases.h"
#include "harness/cache.h"

#define SLACK 1e-5 /* for the arithmetic in fp32 */

static void compare_group(const cache *c, int64_t row, int64_t group, const double *values) {
    double scale = get_scale(c, row, group);
    if (c->f.scale_type) {
        double less = value_of(c->f.scale_type, scale_code(c, values, 1 - SLACK));
        double more = value_of(c->f.scale_type, scale_code(c, values, 1 + SLACK));
        if (!(scale >= fmin(less, more) && scale <= fmax(less, more)))
            fail("scale %d of row %d is %g, not %g", (int)group, (int)row, scale, more);
    }
    for (int64_t i = 0; i < c->group; i++) {
        double x = values[i] / (scale * tensor_scale(c)), found = get_element(c, row, group * c->group + i);
        double best = value_of(c->f.dtype, nearest_code(c->f.dtype, x));
        if (!(fabs(found - x) <= fabs(best - x) + SLACK * fmax(fabs(x), 1 / fabs(scale * tensor_scale(c)))))
            fail("element %d of group %d of row %d is %g for %g", (int)i, (int)group, (int)row, found, x);
    }
}

/* Accepts the rows that `real` has. */
static void compare_cache(const cache *c, const fovea_tensor *real) {
    cache result = *c;
    result.rows = result_of(c->rows);
    result.apart = result_of(c->apart);
    for (int64_t row = 0; row < row_count(real); row++) {
        double values[MAX_CHANNELS];
        get_row(real, nth_row(real, row), values);
        if (isnan(values[0])) continue;
        for (int64_t group = 0; group < c->groups; group++)
            compare_group(&result, row, group, values + group * c->group);
        accept_bytes(c->rows + row * c->row_bytes, c->row_bytes - c->f.spare_bytes);
        if (c->f.scales == APART) accept_bytes(scale_address(c, row, 0), c->groups * c->scale_bytes);
    }
}

/* The same append into f32 caches, which is checked itself, says what the rows stand for. */
static void append_to(problem p, format k, format v, int pairs, uint32_t flags) {
    p.q.dtype = FOVEA_F32;
    p.writable_cache = true;
    fovea_attention_args attention = make_attention(&p);
    fovea_append_args real = make_append(&attention, DENSE);
    real.flags = flags;
    if (flags & FOVEA_HADAMARD) add_smoothing(&real, p.batch);
    if (pairs) add_rotary(&real, FOVEA_F32, 100, pairs);
    set_all(&real.k_cache, NAN);
    set_all(&real.v_cache, NAN);
    cache keys = new_cache(k, &real.k_cache, OUTPUT), values = new_cache(v, &real.v_cache, OUTPUT);
    check_append(&real);

    fovea_append_args coded = real;
    coded.k_cache = keys.elements;
    coded.v_cache = values.elements;
    coded.k_row_scales = keys.scales;
    coded.v_row_scales = values.scales;
    coded = append_on_device(&coded);
    upload_arrays();
    if (!EXPECT_OK(fovea_append(&coded))) return;
    download_arrays();
    compare_cache(&keys, &real.k_cache);
    compare_cache(&values, &real.v_cache);
    expect_no_other_writes();
}

/* Each token is one group: zeros, a tiny and a huge one, and then one with an infinity and one with a NaN. */
static void append_extremes(format f) {
    const double firsts[] = {0, 1e-42, 1e36, INFINITY, NAN};
    enum { TOKENS = COUNT_OF(firsts), FINITE = 3 };
    fovea_tensor tokens = new_tensor(INPUT, FOVEA_F32, DENSE, 1, TOKENS, 1, f.group ? f.group : 32);
    set_all(&tokens, 0);
    for (int i = 0; i < TOKENS; i++) set(&tokens, (place){0, i, 0}, 5, firsts[i]);
    cache c = new_cache(f, &tokens, OUTPUT);
    fovea_append_args a = FOVEA_APPEND_ARGS(.k = tokens, .k_cache = c.elements, .k_row_scales = c.scales,
                                            .cache_seqs = {.lengths = new_integers(LENGTHS(0), 1)});
    a = append_on_device(&a);
    upload_arrays();
    if (!EXPECT_OK(fovea_append(&a))) return;
    download_arrays();
    c.rows = result_of(c.rows);
    c.apart = result_of(c.apart);
    for (int i = 0; i < TOKENS; i++) {
        double scale = get_scale(&c, i, 0), first = get_element(&c, i, 5) * scale;
        EXPECT(i < FINITE ? isfinite(first) && get_element(&c, i, 6) == 0 : isnan(scale));
        if (i < FINITE) EXPECT(i == 2 ? first > 1000 : fabs(first) < 1e-37);
    }
}

void cache_append_cases(void) {
    const problem paged = {.batch = 2,
                           .heads = 3,
                           .dim = 128,
                           .queries = {.lengths = LENGTHS(1, 5), .form = PACKED},
                           .keys = {.lengths = LENGTHS(20, 7), .page_size = 4, .two_tables = true}};
    const problem dense = {.batch = 2,
                           .heads = 5,
                           .dim = 256,
                           .dim_v = 128,
                           .queries = {1},
                           .keys = {9, .slots = true, .spare = 2}};
    for (int i = 0; i < FORMATS; i++) {
        format f = formats[i];
        CASE ("caches/append/%s/paged", f.name) append_to(paged, f, f, 48, 0);
        CASE ("caches/append/%s/smoothed", f.name) append_to(paged, f, f, i % 2 * 64, FOVEA_HADAMARD);
        CASE ("caches/append/%s/mixed", f.name)
            append_to(dense, f, formats[(i + 1) % FORMATS], 20, FOVEA_ROTARY_INTERLEAVED);
        if (!f.scale_type) continue;
        CASE ("caches/append/%s/extremes", f.name) append_extremes(f);
    }
    CASE ("caches/append/f32-into-f16") {
        fovea_attention_args a = make_attention(&(problem){.q = {FOVEA_F32},
                                                           .k = {FOVEA_F16},
                                                           .queries = {3},
                                                           .keys = {9, .form = PADDED},
                                                           .writable_cache = true});
        fovea_append_args append = make_append(&a, DENSE);
        add_rotary(&append, FOVEA_F32, 9, 16);
        check_append(&append);
    }
}
