/* merge/: partial results in every arrangement, against the definition in float64. */
#include <math.h>
#include <string.h>

#include "cases/cases.h"

static fovea_tensor nth_part(fovea_tensor t, int64_t stride, int64_t index) {
    t.data = (char *)t.data + index * stride * type_bits(t.dtype) / 8;
    return t;
}

/* Parts shaped like `like`. Where one is empty its output is NaN. */
static fovea_parts new_parts(const fovea_tensor *like, int count, double lse_mean, int empty_share) {
    const int64_t *shape = like->shape;
    layout order = ONE_OF(DENSE, DENSE, HEADS_FIRST, SEQUENCE_MAJOR, GAPPED, MISALIGNED, EVERY_OTHER);
    fovea_tensor out = new_tensor(OUTPUT, ONE_OF(FOVEA_F32, FOVEA_F16, FOVEA_BF16), order, count * shape[0],
                                  shape[1], shape[2], shape[3]);
    fovea_tensor lse =
        new_tensor(OUTPUT, FOVEA_F32, ONE_OF(DENSE, HEADS_FIRST), count * shape[0], shape[1], shape[2], 1);
    for (int64_t row = 0; row < row_count(&out); row++) {
        bool empty = draw(0, 99) < empty_share;
        set(&lse, nth_row(&out, row), 0, empty ? -INFINITY : lse_mean + 3 * normal(draw_key()));
        if (!empty) set_row_normal(&out, nth_row(&out, row), draw_key(), 0, 1);
    }
    note("%dx%s/%s", count, fovea_dtype_name(out.dtype), layout_name(order));
    return (fovea_parts){slice(out, 0, 0, shape[0], 1), slice(lse, 0, 0, shape[0], 1),
                         count == 1 ? draw(0, 1) : count, shape[0] * out.stride[0], shape[0] * lse.stride[0]};
}

/* Adds each part's row, times exp(lse - origin), to `sums`. Gives the total weight. */
static double weigh_parts(const fovea_merge_args *m, place at, double origin, double *sums) {
    double total = 0, values[MAX_CHANNELS];
    for (const fovea_parts *group = m->parts; group < m->parts + m->part_groups; group++) {
        for (int64_t i = 0; i < (group->count ? group->count : 1); i++) {
            fovea_tensor out = nth_part(group->out, group->out_stride, i);
            fovea_tensor lse = nth_part(group->lse, group->lse_stride, i);
            if (get(&lse, at, 0) == -INFINITY) continue;
            double weight = exp(get(&lse, at, 0) - origin);
            total += weight;
            get_row(&out, at, values);
            for (int64_t c = 0; c < out.shape[3]; c++) sums[c] += weight * values[c];
        }
    }
    return total;
}

/* `origin` is near every finite lse, which keeps the exponentials within float64. */
static void compare_row(const fovea_merge_args *m, place at, double origin) {
    double sums[MAX_CHANNELS] = {0};
    double weight = weigh_parts(m, at, origin, sums);
    double total = weight + (m->sinks ? exp(m->sinks[at.head] - origin) : 0);
    fovea_tensor out = tensor_result(m->out), lse = tensor_result(m->lse);
    /* fp32's error, in values of up to five deviations and in the difference of two lse. */
    double slack = weight > 0 ? (1e-5 + 5e-7 * fabs(origin)) * weight / total : 0;
    for (int64_t c = 0; c < out.shape[3]; c++) {
        double expected = weight > 0 ? sums[c] / total : 0;
        if (!is_rounding_of(out.dtype, get(&out, at, c), expected, slack))
            fail("out[%d, %d, %d, %d] is %.7g for %.7g", (int)at.entry, (int)at.token, (int)at.head, (int)c,
                 get(&out, at, c), expected);
    }
    double expected = origin + log(total);
    if (lse.dtype && !is_rounding_of(FOVEA_F32, get(&lse, at, 0), expected, 1e-5 * fmax(1, fabs(expected))))
        fail("lse[%d, %d, %d] is %.7g for %.7g", (int)at.entry, (int)at.token, (int)at.head, get(&lse, at, 0),
             expected);
    accept_row(&m->out, at);
    accept_row(&m->lse, at);
}

static void check_merge(const fovea_merge_args *m, double origin) {
    fovea_parts parts[FOVEA_MAX_PART_GROUPS];
    for (int64_t g = 0; g < m->part_groups; g++) {
        parts[g] = m->parts[g];
        parts[g].out = tensor_on_device(parts[g].out);
        parts[g].lse = tensor_on_device(parts[g].lse);
    }
    upload_arrays();
    if (!EXPECT_OK(
            fovea_merge(&FOVEA_MERGE_ARGS(.on = {.device = settings.device}, .parts = parts,
                                          .part_groups = m->part_groups, .out = tensor_on_device(m->out),
                                          .lse = tensor_on_device(m->lse), .sinks = on_device(m->sinks)))))
        return;
    download_arrays();
    for (int64_t row = 0; row < row_count(&m->out); row++) compare_row(m, nth_row(&m->out, row), origin);
    expect_no_other_writes();
}

typedef struct {
    int batch, queries, heads, dim;
    int groups, most_parts; /* in a group */
    int empty_share;        /* percent */
    double lse_mean;
    bool sinks, in_place, no_lse;
    bool infinite_sinks; /* in the first two heads */
} merge_problem;

static void check_merge_problem(merge_problem p) {
    fovea_merge_args m = FOVEA_MERGE_ARGS(.part_groups = p.groups);
    m.out =
        new_tensor(OUTPUT, ONE_OF(FOVEA_F32, FOVEA_F16, FOVEA_BF16),
                   ONE_OF(DENSE, DENSE, draw(HEADS_FIRST, EVERY_OTHER)), p.batch, p.queries, p.heads, p.dim);
    m.lse = new_tensor(OUTPUT, FOVEA_F32, ONE_OF(DENSE, HEADS_FIRST), p.batch, p.queries, p.heads, 1);
    note("[%d, %d, %d, %d] out=%s lse near %g%s%s, from", p.batch, p.queries, p.heads, p.dim,
         fovea_dtype_name(m.out.dtype), p.lse_mean, p.sinks ? " sinks" : "", p.in_place ? " in-place" : "");
    fovea_parts parts[FOVEA_MAX_PART_GROUPS];
    for (int g = 0; g < p.groups; g++)
        parts[g] = new_parts(&m.out, draw(p.most_parts / 2 + 1, p.most_parts), p.lse_mean, p.empty_share);
    m.parts = parts;
    if (p.in_place) {
        int g = draw(0, p.groups - 1);
        m.out = parts[g].out;
        m.lse = parts[g].lse;
    }
    if (p.no_lse) m.lse = (fovea_tensor){0};
    if (p.sinks) {
        float *sinks = new_array(p.heads * 4, INPUT);
        for (int h = 0; h < p.heads; h++) sinks[h] = (float)(p.lse_mean + 3 * normal(draw_key()));
        if (p.infinite_sinks) memcpy(sinks, (float[]){INFINITY, -INFINITY}, 2 * sizeof *sinks);
        m.sinks = sinks;
    }
    check_merge(&m, p.lse_mean);
}

static merge_problem draw_merge(void) {
    merge_problem p = {.batch = draw(1, 3)};
    p.queries = draw(1, 20);
    p.heads = draw(1, 4);
    p.dim = ONE_OF(64, 128, 128, 512, 40, 1, 13);
    p.groups = ONE_OF(1, 1, 2, 2, 3, FOVEA_MAX_PART_GROUPS);
    p.most_parts = p.groups > 3 ? 1 : ONE_OF(1, 2, 7, 40);
    p.empty_share = ONE_OF(0, 20, 70);
    p.lse_mean = ONE_OF(0, 0, 500, -500);
    p.sinks = one_in(3);
    p.in_place = one_in(3);
    p.no_lse = one_in(4);
    return p;
}

void merge_cases(void) {
    for (int i = 0; i < by_size(24, 60, 60); i++)
        CASE ("merge/random/%03d", i) check_merge_problem(draw_merge());
    CASE ("merge/empty-parts") check_merge_problem((merge_problem){2, 3, 4, 64, 2, 1, .empty_share = 100});
    CASE ("merge/only-a-sink") check_merge_problem((merge_problem){2, 3, 4, 64, 2, 1, 100, .sinks = true});
    CASE ("merge/infinite-sinks")
        check_merge_problem((merge_problem){2, 9, 3, 64, 2, 2, 50, .sinks = true, .infinite_sinks = true});
    CASE ("merge/many-parts") check_merge_problem((merge_problem){1, 2, 3, 128, 1, 1000, .empty_share = 30});
    CASE ("merge/many-rows")
        check_merge_problem((merge_problem){1, by_size(300, 9000, 9000), 8, 8, 2, 1, 10});
}
