/* The gradient of a block's scores, from which every other gradient follows:
 *
 *     weight = exp(score - lse)     delta = d_out . out - d_lse     d_score = weight * (d_out . v - delta)
 *
 * The scores are computed again, by the forward pass's code. Every panel is wide. */
#ifndef FOVEA_CPU_KERNEL_GRADIENTS_H
#define FOVEA_CPU_KERNEL_GRADIENTS_H

#include <float.h>

#include "cpu/kernel/block.h"
#include "cpu/kernel/dropout.h"
#include "cpu/kernel/named.h"

/* A panel's rows of Q or of d_out, as both kinds of right operand. */
typedef struct {
    packet *columns; /* [channel][width], to meet K or V */
    float *rows;     /* [row][pitch], to be summed into dk or dv */
    int32_t pitch;
} panel_operand;

typedef struct {
    panel rows;
    named_block named; /* if there are lists */
    panel_operand q, d_out;
    float *dq; /* [channel][width], before the scale */
    /* By lane. Where a lane has no row, or its row sees no key, lse is +inf, which makes every weight 0. */
    _Alignas(CACHE_LINE) float lse[PANEL_ROWS];
    float delta[PANEL_ROWS];
} gradient_panel;

/* What the backward pass adds to a workbench. The arrays are [key][width], like its scores. */
typedef struct {
    const fv_backward *b;
    workbench *w;
    _Alignas(CACHE_LINE) float d_scores[BACKWARD_KEYS * PANEL_ROWS];
    float cap_slopes[BACKWARD_KEYS * PANEL_ROWS]; /* the softcap's derivative */
} gradient_bench;

/* ---- Memory ---- */

/* Never a large power of two, which caches dislike. */
static int32_t operand_pitch(int32_t channels) {
    return channels | GRANULE;
}

static int64_t operand_bytes(int32_t channels) {
    return float_bytes(PANEL_ROWS, channels / PACK) + float_bytes(PANEL_ROWS, operand_pitch(channels));
}

static panel_operand take_operand(char **memory, int32_t channels) {
    packet *columns = take(memory, operand_bytes(channels));
    return (panel_operand){columns, columns + PANEL_ROWS * (channels / PACK), operand_pitch(channels)};
}

static int64_t gradient_panel_bytes(row_sizes size) {
    return (int64_t)sizeof(gradient_panel) + operand_bytes(size.key) + operand_bytes(size.value) +
           float_bytes(PANEL_ROWS, size.key);
}

static gradient_panel *take_gradient_panel(char **memory, row_sizes size) {
    gradient_panel *g = take(memory, sizeof *g);
    g->q = take_operand(memory, size.key);
    g->d_out = take_operand(memory, size.value);
    g->dq = take(memory, float_bytes(PANEL_ROWS, size.key));
    return g;
}

static gradient_bench *open_gradient_bench(const fv_backward *b, const fv_cpu_tile *tile, char **memory) {
    gradient_bench *bench = take(memory, sizeof *bench);
    bench->b = b;
    bench->w = open_workbench(&b->forward, tile, (pass_shape){PANEL_ROWS, BACKWARD_KEYS}, memory);
    return bench;
}

/* ---- Loading a panel ---- */

static float load_statistic(const workbench *w, const panel *p, int32_t row, const fv_view *view) {
    return view->dtype ? ((const float *)view->data)[query_offset(w, p, row, view)] : 0;
}

/* Such a row's Q and d_out may hold anything. */
static bool sees_nothing(const workbench *w, const panel *p, int32_t row) {
    return is_empty(p->visible[row]) || load_statistic(w, p, row, &w->a->lse) == -INFINITY;
}

/* Fills LANES of an operand's rows, from `first` on, with floats. */
static void load_operand_rows(const workbench *w, const panel *p, int32_t first, const fv_view *view,
                              float factor, panel_operand to) {
    float factors[LANES], *rows = to.rows + first * to.pitch;
    for (int32_t r = 0; r < LANES; r++) factors[r] = factor;
    row_transfer t = {
        .view = view, .factors = factors, .channels = view->shape[CHANNEL], .to = rows, .pitch = to.pitch};
    load_panel_rows(w, p, first, 0, t);
    for (int32_t r = first; r < min_i32(first + LANES, p->rows); r++)
        if (sees_nothing(w, p, r)) memset(to.rows + r * to.pitch, 0, (size_t)float_bytes(1, to.pitch));
}

/* Sets delta for LANES rows, from `first` on, and leaves their d_out as floats. */
static void load_delta(const gradient_bench *bench, gradient_panel *g, int32_t first) {
    const workbench *w = bench->w;
    const panel *p = &g->rows;
    int64_t length = w->size.value;
    load_operand_rows(w, p, first, &bench->b->d_out, 1, g->d_out);
    row_transfer out = {.view = &w->a->out, .channels = w->a->dim_v, .to = w->staging, .pitch = length};
    load_panel_rows(w, p, first, 0, out);

    vec dots[LANES];
    for (int32_t r = 0; r < LANES; r++) {
        const float *d_out = g->d_out.rows + (first + r) * g->d_out.pitch;
        dots[r] = splat(0);
        for (int64_t c = 0; c < length; c += LANES)
            dots[r] = multiply_add(load(d_out + c), load(w->staging + r * length + c), dots[r]);
    }
    store(g->delta + first, sum_each(dots));
    for (int32_t r = first; r < min_i32(first + LANES, p->rows); r++)
        g->delta[r] -= load_statistic(w, p, r, &bench->b->d_lse);
}

/* The arguments after `g` are place_panel's. */
static void place_gradient_panel(const workbench *w, gradient_panel *g, int32_t first, int32_t first_head,
                                 int32_t group) {
    place_panel(w, &g->rows, first, first_head, group);
    g->rows.width = (int32_t)round_up(g->rows.rows, PACK * LANES); /* rows are also a product's depth */
    if (has_lists(w->a)) find_panel_lists(w, &g->rows, &g->named);
}

/* Rounding to bf16 could carry through some NaN's payload, and make it a number. */
FORCE_INLINE float plain_nan(float x) {
    return isnan(x) ? NAN : x;
}

static void load_gradient_panel(const gradient_bench *bench, gradient_panel *g) {
    const workbench *w = bench->w;
    const panel *p = &g->rows;
    for (int32_t first = 0; first < p->width; first += LANES) {
        load_operand_rows(w, p, first, &w->a->q, w->scale.queries, g->q);
        load_delta(bench, g, first);
        transpose_to_lanes(w, g->q.rows + first * g->q.pitch, g->q.pitch, w->size.key, g->q.columns + first,
                           p->width);
        transpose_to_lanes(w, g->d_out.rows + first * g->d_out.pitch, g->d_out.pitch, w->size.value,
                           g->d_out.columns + first, p->width);
    }
    pack_right(g->q.rows, (fv_interval){0, p->width}, g->q.pitch);
    pack_right(g->d_out.rows, (fv_interval){0, p->width}, g->d_out.pitch);
    for (int32_t r = 0; r < p->width; r++) {
        bool idle = r >= p->rows || sees_nothing(w, p, r);
        g->lse[r] = idle ? INFINITY : plain_nan(load_statistic(w, p, r, &w->a->lse));
        g->delta[r] = idle ? 0 : plain_nan(g->delta[r]);
    }
}

/* ---- One block ---- */

/* Where the weight is 0 the product is too, although `x` may be NaN. */
FORCE_INLINE vec where_weighted(vec weight, vec x) {
    return if_less(weight, splat(FLT_MIN), splat(0), x);
}

/* Turns scores into weights, and d_out . v into the scores' gradients. */
OUT_OF_LINE void differentiate_softmax(gradient_bench *bench, const gradient_panel *g, fv_interval keys) {
    float unit = bench->w->scale.unit, *scores = bench->w->scores, *d_scores = bench->d_scores;
    int64_t width = g->rows.width;
    for (int64_t lane = 0; lane < width; lane += LANES) {
        vec lse = load(g->lse + lane), delta = load(g->delta + lane);
        for (int64_t i = keys.begin * width + lane; i < keys.end * width; i += width) {
            /* Rounding, or an lse that the caller changed, can leave a score above its lse. */
            vec below = maximum(splat(0), lse - load(scores + i) * unit);
            vec weight = exp_nonpositive(-below, 1, PACK > 1);
            store(scores + i, weight);
            store(d_scores + i, where_weighted(weight, weight * (load(d_scores + i) - delta)));
        }
    }
}

static void find_cap_slopes(gradient_bench *bench, int32_t width, fv_interval keys) {
    for (int32_t i = keys.begin * width; i < keys.end * width; i += LANES) {
        vec tangent = load(bench->w->scores + i) / bench->w->a->softcap;
        store(bench->cap_slopes + i, multiply_add(-tangent, tangent, splat(1)));
    }
}

/* Takes d_scores back through the softcap, which comes before the bias. */
static void apply_cap_slopes(gradient_bench *bench, int32_t width, fv_interval keys) {
    for (int32_t i = keys.begin * width; i < keys.end * width; i += LANES) {
        vec capped = load(bench->d_scores + i) * load(bench->cap_slopes + i);
        store(bench->d_scores + i, where_weighted(load(bench->w->scores + i), capped));
    }
}

/* From the packed block, leaves the weights in the workbench's scores, and their scores' gradients in
 * d_scores. */
static void find_score_gradients(gradient_bench *bench, const gradient_panel *g, const visibility *seen) {
    workbench *w = bench->w;
    const panel *p = &g->rows;
    dot_block(w, w->keys, g->q.columns, w->a->dim, p->width, seen->scored, w->scores);
    dot_block(w, w->values, g->d_out.columns, w->a->dim_v, p->width, seen->scored, bench->d_scores);
    cap_scores(w, p, seen);
    if (w->a->softcap > 0) find_cap_slopes(bench, p->width, seen->scored);
    bias_and_hide_scores(w, p, seen);
    if (has_dropout(w->a)) apply_dropout(w, p, seen, w->a->dropout.gain, bench->d_scores);
    differentiate_softmax(bench, g, seen->scored);
    if (has_lists(w->a) && g->named.repeats) count_repeats(w, p, &g->named, seen, w->scores, bench->d_scores);
}

#endif
