/* What happens to a block's scores before the softmax: softcap, ALiBi, bias and visibility. Each is a
 * pass of its own over scores that sit in the first-level cache, so an unused one costs nothing. */
#ifndef FOVEA_CPU_KERNEL_SCORES_H
#define FOVEA_CPU_KERNEL_SCORES_H

#include <float.h>

#include "core/rules/channel.h"
#include "core/rules/mask.h"
#include "cpu/kernel/exponential.h"
#include "cpu/kernel/rows.h"

enum { BLOCK_WORDS = KEY_BLOCK / 32 };

/* What a panel sees of one block. Keys are counted from `origin`. */
typedef struct {
    int32_t origin;
    const int32_t *numbers; /* those of a gathered block, else null */
    fv_interval keys;       /* from the first to the last that some row sees; empty if the block is skipped */
    fv_interval scored;     /* the same, widened to whole granules */
    bool partial;           /* some of those scores are hidden; only then are their words set */
    uint32_t words[BLOCK_WORDS][PANEL_ROWS]; /* a bit for each key, by row */
} visibility;

/* Where a block's key stands in the sequence. */
FORCE_INLINE int32_t key_number(const visibility *seen, int32_t key) {
    return seen->numbers ? seen->numbers[key] : seen->origin + key;
}

FORCE_INLINE bool sees_as_row_before(const workbench *w, const panel *p, int32_t row) {
    return row && p->query[row] == p->query[row - 1] && !w->a->mask.stride[HEAD];
}

/* Bit i tells whether every rule but the bias and the lists lets a row see the sequence's key `first + i`. */
FORCE_INLINE uint32_t visible_word(const workbench *w, const panel *p, int32_t row, int32_t first) {
    const fv_view *mask = &w->a->mask;
    uint32_t word = bit_range(p->visible[row].begin - first, p->visible[row].end - first);
    if (!word || !mask->dtype) return word;
    return word & mask_word(mask, query_offset(w, p, row, mask), first - mask_origin(w->a, w->tile.spans));
}

/* Sets the words of seen->keys. */
static void find_words(const workbench *w, const panel *p, visibility *seen) {
    for (int32_t i = seen->keys.begin / 32; 32 * i < seen->keys.end; i++) {
        uint32_t *words = seen->words[i];
        for (int32_t r = 0; r < p->rows; r++)
            words[r] =
                sees_as_row_before(w, p, r) ? words[r - 1] : visible_word(w, p, r, seen->origin + 32 * i);
        for (int32_t r = p->rows; r < p->width; r++) words[r] = 0;
    }
}

/* What the words leave of seen->keys. */
static fv_interval keys_in_words(const panel *p, const visibility *seen) {
    fv_interval keys = {0, 0};
    for (int32_t i = seen->keys.begin / 32; 32 * i < seen->keys.end; i++) {
        uint32_t any = 0;
        for (int32_t r = 0; r < p->rows; r++) any |= seen->words[i][r];
        if (any)
            keys = hull(keys, (fv_interval){32 * i + __builtin_ctz(any), 32 * i + 32 - __builtin_clz(any)});
    }
    return keys;
}

static void find_visibility(const workbench *w, const panel *p, int32_t origin, visibility *seen) {
    fv_interval keys = intersection(p->any_row, (fv_interval){origin, origin + w->shape.keys});
    seen->origin = origin;
    seen->numbers = NULL;
    seen->keys = (fv_interval){keys.begin - origin, keys.end - origin};
    if (is_empty(keys)) return;
    seen->partial = w->a->mask.dtype || (keys.begin & -GRANULE) < p->every_row.begin ||
                    padded(keys.end) > p->every_row.end;
    if (seen->partial) {
        find_words(w, p, seen);
        seen->keys = keys_in_words(p, seen);
    }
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

/* The key_number of each lane in the step at `key`. `lane_keys` has each one's lane_key. */
FORCE_INLINE ivec step_numbers(const panel *p, const visibility *seen, int32_t key, ivec lane_keys) {
    ivec numbers = key_number(seen, key) + lane_keys;
    for (int32_t i = 0; seen->numbers && is_narrow(p) && i < LANES; i++)
        numbers[i] = seen->numbers[key + lane_keys[i]];
    return numbers;
}

static void apply_alibi(workbench *w, const panel *p, const visibility *seen) {
    const fv_attention *a = w->a;
    const float *slopes = a->alibi_slopes.data;
    for (int32_t first = 0; first < p->width; first += LANES) {
        vec slope = {0};
        ivec position = {0}, lane_keys = {0};
        for (int32_t i = 0; i < LANES; i++) {
            int32_t row = min_i32(lane_row(p, first + i), p->rows - 1);
            slope[i] = slopes[row_offset(&a->alibi_slopes, w->tile.sequence, 0, p->head[row])];
            position[i] = query_position(a, w->tile.spans, p->query[row]);
            lane_keys[i] = lane_key(p, i);
        }
        for (int32_t key = seen->scored.begin; key < seen->scored.end; key += step_keys(p)) {
            float *at = w->scores + key * p->width + first;
            ivec distance = position - step_numbers(p, seen, key, lane_keys);
            store(at, multiply_add(-slope, magnitude(to_floats(distance)), load(at)));
        }
    }
}

/* A bias of -inf hides its key even if the score is NaN or +inf. */
FORCE_INLINE void add_bias(float *scores, vec bias) {
    store(scores, if_less(bias, splat(-FLT_MAX), bias, load(scores) + bias));
}

/* Puts the scored keys' bias in w->staging, as [row][KEY_BLOCK], for one vector's worth of rows from `first`
 * on. */
static void stage_bias(workbench *w, const panel *p, const visibility *seen, int32_t first) {
    const fv_view *bias = &w->a->bias;
    int32_t begin = seen->scored.begin;
    if (!seen->numbers) {
        row_transfer t = {
            .view = bias, .channels = seen->keys.end - begin, .to = w->staging, .pitch = KEY_BLOCK};
        load_panel_rows(w, p, first, seen->origin + begin, t);
        return;
    }
    for (int32_t r = 0; r < min_i32(p->width, LANES); r++) {
        int64_t row = query_offset(w, p, min_i32(first + r, p->rows - 1), bias);
        for (int32_t key = begin; key < seen->scored.end; key++)
            w->staging[r * KEY_BLOCK + key - begin] = load_channel(bias, row, seen->numbers[key]);
    }
}

static void apply_bias(workbench *w, const panel *p, const visibility *seen) {
    int32_t begin = seen->scored.begin;
    for (int32_t first = 0; first < p->width; first += LANES) {
        stage_bias(w, p, seen, first);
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
