/* What happens to a block's scores before the softmax: softcap, ALiBi, bias and visibility. Each is a
 * pass of its own over scores that sit in the first-level cache, so an unused one costs nothing. */
#ifndef FOVEA_CPU_KERNEL_SCORES_H
#define FOVEA_CPU_KERNEL_SCORES_H

#include <float.h>

#include "core/rules/mask.h"
#include "cpu/kernel/exponential.h"
#include "cpu/kernel/rows.h"

enum { BLOCK_WORDS = KEY_BLOCK / 32 };

/* What a panel sees of one block. Keys are counted from `origin`. */
typedef struct {
    int32_t origin;
    fv_interval keys;   /* from the first to the last that some row sees; empty if the block is skipped */
    fv_interval scored; /* the same, widened to whole granules */
    bool partial;       /* some of those scores are hidden; only then are their words set */
    uint32_t words[BLOCK_WORDS][PANEL_ROWS]; /* a bit for each key, by row */
} visibility;

/* Sets the words of seen->keys, and returns those keys that they leave. */
static fv_interval find_words(const workbench *w, const panel *p, visibility *seen) {
    const fv_attention *a = w->a;
    fv_interval keys = {0, 0};
    for (int32_t i = seen->keys.begin / 32; 32 * i < seen->keys.end; i++) {
        int32_t first = seen->origin + 32 * i, column = first - mask_origin(a, w->tile.spans);
        uint32_t any = 0, *words = seen->words[i];
        for (int32_t r = 0; r < p->rows; r++) {
            if (r && p->query[r] == p->query[r - 1] && !a->mask.stride[HEAD]) {
                words[r] = words[r - 1];
                continue;
            }
            words[r] = bit_range(p->visible[r].begin - first, p->visible[r].end - first);
            if (words[r] && a->mask.dtype)
                words[r] &= mask_word(&a->mask, query_offset(w, p, r, &a->mask), column);
            any |= words[r];
        }
        for (int32_t r = p->rows; r < p->width; r++) words[r] = 0;
        if (any)
            keys = hull(keys, (fv_interval){32 * i + __builtin_ctz(any), 32 * i + 32 - __builtin_clz(any)});
    }
    return keys;
}

static void find_visibility(const workbench *w, const panel *p, int32_t origin, visibility *seen) {
    fv_interval keys = intersection(p->any_row, (fv_interval){origin, origin + w->shape.keys});
    seen->origin = origin;
    seen->keys = (fv_interval){keys.begin - origin, keys.end - origin};
    if (is_empty(keys)) return;
    seen->partial = w->a->mask.dtype || (keys.begin & -GRANULE) < p->every_row.begin ||
                    padded(keys.end) > p->every_row.end;
    if (seen->partial) seen->keys = find_words(w, p, seen);
    seen->scored = whole_granules(seen->keys);
}

static void scale_scores(workbench *w, const panel *p, fv_interval keys, float factor) {
    for (int32_t i = keys.begin * p->width; i < keys.end * p->width; i += LANES)
        store(w->scores + i, load(w->scores + i) * factor);
}

/* A score far below the cap stays as it is, since tanh(y) rounds to y. Dividing it could underflow. */
static void apply_softcap(workbench *w, const panel *p, fv_interval keys) {
    float cap = w->a->softcap, inverse = fminf(4 / cap, FLT_MAX); /* 1 / cap may be subnormal */
    for (int32_t i = keys.begin * p->width; i < keys.end * p->width; i += LANES) {
        vec x = load(w->scores + i), capped = cap * hyperbolic_tangent(x * inverse * 0.25f);
        store(w->scores + i, if_less(magnitude(x), splat(cap * 0x1p-12f), x, capped));
    }
}

static void apply_alibi(workbench *w, const panel *p, const visibility *seen) {
    const fv_attention *a = w->a;
    const float *slopes = a->alibi_slopes.data;
    for (int32_t first = 0; first < p->width; first += LANES) {
        vec slope = {0};
        ivec position = {0}; /* of the lane's query, from the lane's key in the block's first step */
        for (int32_t i = 0; i < LANES; i++) {
            int32_t row = min_i32(lane_row(p, first + i), p->rows - 1);
            slope[i] = slopes[row_offset(&a->alibi_slopes, w->tile.sequence, 0, p->head[row])];
            position[i] = query_position(a, w->tile.spans, p->query[row]) - seen->origin - lane_key(p, i);
        }
        for (int32_t key = seen->scored.begin; key < seen->scored.end; key += step_keys(p)) {
            float *at = w->scores + key * p->width + first;
            store(at, multiply_add(-slope, magnitude(to_floats(position - key)), load(at)));
        }
    }
}

/* A bias of -inf hides its key even if the score is NaN or +inf. */
FORCE_INLINE void add_bias(float *scores, vec bias) {
    store(scores, if_less(bias, splat(-FLT_MAX), bias, load(scores) + bias));
}

static void apply_bias(workbench *w, const panel *p, const visibility *seen) {
    int32_t begin = seen->scored.begin;
    row_transfer t = {
        .view = &w->a->bias, .channels = seen->keys.end - begin, .to = w->staging, .pitch = KEY_BLOCK};
    for (int32_t first = 0; first < p->width; first += LANES) {
        load_panel_rows(w, p, first, seen->origin + begin, t);
        for (int32_t key = begin; key < seen->scored.end; key += LANES) {
            const float *rows = w->staging + (key - begin);
            float *scores = w->scores + key * p->width + first, square[LANES * LANES];
            if (is_narrow(p)) {
                for (int32_t i = 0; i < LANES * p->width; i++)
                    square[i] = rows[lane_row(p, i) * KEY_BLOCK + lane_key(p, i)];
            } else {
                transpose(rows, KEY_BLOCK, square, LANES);
            }
            for (int32_t i = 0; i < min_i32(p->width, LANES); i++)
                add_bias(scores + i * step_lanes(p), load(square + i * LANES));
        }
    }
}

/* Hidden scores are replaced, not added to, since they may be NaN. */
static void apply_visibility(workbench *w, const panel *p, const visibility *seen) {
    int32_t step = step_keys(p), width = p->width;
    for (int32_t i = 0; i < BLOCK_WORDS; i++) {
        fv_interval keys = intersection(seen->scored, (fv_interval){32 * i, 32 * i + 32});
        for (int32_t first = 0; first < width && !is_empty(keys); first += LANES) {
            uvec bits = {0};
            if (is_narrow(p)) {
                for (int32_t lane = 0; lane < LANES; lane++)
                    bits[lane] = seen->words[i][lane_row(p, lane)] >> lane_key(p, lane);
            } else {
                memcpy(&bits, seen->words[i] + first, sizeof bits);
            }
            bits >>= keys.begin % 32;
            for (int32_t key = keys.begin; key < keys.end; key += step, bits >>= step) {
                float *at = w->scores + key * width + first;
                store(at, blend((bits & 1) == 0, splat(-INFINITY), load(at)));
            }
        }
    }
}

/* The steps that change a score's derivative. */
static void cap_scores(workbench *w, const panel *p, const visibility *seen) {
    if (w->scale.scores != 1) scale_scores(w, p, seen->scored, w->scale.scores);
    if (w->a->softcap > 0) apply_softcap(w, p, seen->scored);
}

/* The steps that follow those. */
static void bias_and_hide_scores(workbench *w, const panel *p, const visibility *seen) {
    if (w->a->alibi_slopes.dtype) apply_alibi(w, p, seen);
    if (w->a->bias.dtype) apply_bias(w, p, seen);
    if (seen->partial) apply_visibility(w, p, seen);
}

#endif
