/* What the two warpgroups of consumers do in every backward kernel: issue products, and turn them into
 * P and dS. A patch is 64 columns wide; see tile/backward/weights.h. */
#ifndef FOVEA_CUDA_KERNELS_HOPPER_BACKWARD_GROUPS_H
#define FOVEA_CUDA_KERNELS_HOPPER_BACKWARD_GROUPS_H

#include "cuda/kernels/hopper/backward/steps.h"
#include "cuda/kernels/kernel.h"
#include "cuda/tile/backward/weights.h"
#include "ptx/steering.h"
#include "ptx/wgmma.h"

/* The shared address of a member of the kernel's shared_state. */
#define AT(member) (SHARED_ORIGIN + (uint32_t)offsetof(shared_state, member))

enum {
    CONSUMER_WARPS = 8,
    CONSUMER_REGISTERS = V_PASS == PASS_BACKWARD ? 240 : 232,
    PRODUCER_REGISTERS = 504 - 2 * CONSUMER_REGISTERS,

    PATCH_FLOATS = GROUP_ROWS / 2,
    PATCH_WORDS = GROUP_ROWS / 4, /* as an operand */
    LANE_TERMS = HOLDS_KEYS ? GROUP_ROWS / 4 : 2,
    LATE_LSE = V_SCORED && HOLDS_KEYS, /* there are no registers for it during the product */
    WARP_PANEL_BYTES = 16 * PANEL_BYTES,
    GROUP_PANEL_BYTES = GROUP_ROWS * PANEL_BYTES
};

static_assert(V_THREADS == 32 * (4 + CONSUMER_WARPS), "one producer warpgroup beside the consumers");

/* Every thread calls this once the barriers are being initialised, and gets its warp's index. */
INLINE int32_t start_roles(const fv_hopper_backward *p) {
    check_shared_origin();
    if (thread_index() == 32) {
        tma_prefetch_map(&p->q.map);
        tma_prefetch_map(&p->d_out.map);
        tma_prefetch_map(&p->k.boxes.map);
        tma_prefetch_map(&p->v.boxes.map);
    }
    fence_async_proxy();
    sync_block();
    follow_earlier_kernels();
    return shuffle(thread_index() / 32, 0);
}

/* The flags of step `number`, whose operands have arrived. The shuffle proves branches on them uniform. */
INLINE uint32_t read_flags(uint32_t board, uint32_t number) {
    uint32_t steps = board + (uint32_t)offsetof(step_board, steps);
    return (uint32_t)shuffle((int32_t)load_shared_32(steps + number % STEPS_KEPT * (uint32_t)sizeof(step)),
                             0);
}

/* ---- Products ---- */

/* The i-th 16 channels of a tile that has `rows` rows, as an operand that is summed along the channels. */
INLINE uint64_t channel_slice(uint32_t tile, int rows, int i) {
    return advance_descriptor(matrix_descriptor(tile, 16, 8 * PANEL_BYTES, PANEL_BYTES),
                              (uint32_t)(i / 4 * rows * PANEL_BYTES + i % 4 * 32));
}

/* Its i-th 16 rows, as an operand that is summed along the rows. */
INLINE uint64_t row_slice(uint32_t tile, int rows, int i) {
    return advance_descriptor(
        matrix_descriptor(tile, (uint32_t)rows * PANEL_BYTES, 8 * PANEL_BYTES, PANEL_BYTES),
        (uint32_t)i * WARP_PANEL_BYTES);
}

/* S or dP: a warpgroup's rows of the tile, from `held`, by those of a block. */
INLINE void issue_patch(float *x, uint32_t held, uint32_t block, int channels) {
    held = opaque(held);
    block = opaque(block);
    FOR_UNROLLED (i, channels / 16)
        WGMMA_SS(64, V_Q_TYPE, x, channel_slice(held, HOLDS_KEYS ? V_KEYS : V_ROWS, i),
                 channel_slice(block, GROUP_ROWS, i), i > 0, 0);
}

/* Adds P or dS times a block to a gradient, or without `adds` starts it. `channels` expands to a literal. */
#define ISSUE_SUM(channels, sum, words, block, adds)                                              \
    do {                                                                                          \
        uint32_t rows_ = opaque(block);                                                           \
        FOR_UNROLLED (i_, GROUP_ROWS / 16)                                                        \
            WGMMA_RS(channels, V_Q_TYPE, sum, (words) + 4 * i_, row_slice(rows_, GROUP_ROWS, i_), \
                     i_ || (adds), 1);                                                            \
    } while (0)

INLINE void pack_patch(uint32_t *words, float *x) {
    pin_floats(x, PATCH_FLOATS);
    FOR_UNROLLED (i, PATCH_WORDS) words[i] = pack_pair(V_Q_TYPE, x[2 * i], x[2 * i + 1]);
}

INLINE void clear_floats(float *x, int count) {
    FOR_UNROLLED (i, count) x[i] = 0;
}

INLINE void clear_words(uint32_t *x, int count) {
    FOR_UNROLLED (i, count) x[i] = 0;
}

/* A lane's address for load_matrix_x4 or store_matrix_x4: the i-th 16 columns of a warp's 16 rows, whose
 * panels follow each other. */
INLINE uint32_t matrix_address(uint32_t rows, int i) {
    uint32_t lane = opaque((uint32_t)lane_index());
    return (chunk_address(rows, lane % 16, lane / 16) ^ (uint32_t)i % 4 * 32) +
           (uint32_t)i / 4 * WARP_PANEL_BYTES;
}

/* ---- From products to P and dS ---- */

/* The lane's share of one half of fv_row_terms, in the warp whose rows start at `row` of the tile. */
INLINE void load_terms(float *terms, uint32_t address, int32_t row) {
    if (HOLDS_KEYS) {
        FOR_UNROLLED (i, LANE_TERMS / 4)
            load_shared_floats(terms + 4 * i, address + (uint32_t)(lane_index() % 4 * 16 + 64 * i));
    } else {
        FOR_UNROLLED (r, 2)
            terms[r] = bits_float(load_shared_32(address + 4 * (uint32_t)term_index(lane_row(row, r))));
    }
}

/* `header` is the shared address of a block_header, here and below. */
INLINE void load_minus_delta(float *minus_delta, uint32_t header, int32_t row) {
    load_terms(minus_delta, header + (uint32_t)offsetof(fv_row_terms, minus_delta), row);
}

/* What is known of a patch's weights before its product is. */
typedef struct {
    patch at;
    uint32_t header;
    float minus_lse[LANE_TERMS];
    uint32_t visible;            /* on an edge */
    uint32_t kept;               /* with dropout */
    float addends[PATCH_FLOATS]; /* in a kernel that serves SCORE_FEATURES */
} weighing;

/* The patch of step `number` in the warp whose rows start at `row` of the tile. */
INLINE patch find_patch(const step_board *board, uint32_t number, int32_t row) {
    step s = board->steps[number % STEPS_KEPT];
    const backward_tile *tile = tile_of(board, s.flags);
    patch at = {tile->sequence, tile->index, s.head, HOLDS_KEYS ? s.first : tile->first + row,
                HOLDS_KEYS ? tile->first + row : s.first};
    return at;
}

INLINE void begin_weighing(weighing *w, const fv_attention *a, const step_board *board, uint32_t number,
                           uint32_t header, int32_t row, bool is_edge) {
    w->visible = w->kept = ~0u;
    if (V_SCORED || is_edge) w->at = find_patch(board, number, row);
    if (is_edge) w->visible = visible_bits(a, &w->at);
    if (is_edge && board->steps[number % STEPS_KEPT].flags & STEP_UNLISTED << (uint32_t)row / GROUP_ROWS)
        w->visible = 0;
    if (V_SCORED && has_dropout(a)) {
        const block_header *copy = (const block_header *)(shared_memory() + (header - SHARED_ORIGIN));
        w->kept = kept_bits(a, &w->at, GROUP_ROWS, copy->dropout + (HOLDS_KEYS ? 0 : row % GROUP_ROWS));
    }
    if (V_SCORED) fetch_bias(w->addends, GROUP_ROWS, a, &w->at);
    w->header = header;
    if (!LATE_LSE) load_terms(w->minus_lse, header, row);
}

/* Turns products into what multiplies dP - delta. */
INLINE void find_weights(float *s, weighing *w, const fv_backward_tiled *t, bool is_edge) {
    const fv_attention *a = &t->problem.forward;
    pin_floats(s, PATCH_FLOATS);
    if (V_SCORED) {
        decode_addends(w->addends, GROUP_ROWS, a, &w->at);
        if (LATE_LSE) load_terms(w->minus_lse, w->header, 0);
        subtract_lse(w->addends, GROUP_ROWS, w->minus_lse, t->lse_unit);
        if (is_edge) replace_unless(w->addends, GROUP_ROWS, w->visible, -INFINITY);
        weigh_scored(s, w->addends, GROUP_ROWS, a);
        if (HOLDS_KEYS && has_dropout(a)) replace_unless(w->addends, GROUP_ROWS, w->kept, 0);
        return;
    }
    if (is_edge) {
        replace_unless(s, GROUP_ROWS, w->visible, -INFINITY);
        pin_floats(s, PATCH_FLOATS);
    }
    float factor = a->scale * LOG2_E;
    FOR_UNROLLED (i, PATCH_FLOATS) s[i] = fast_exp2(fmaf(s[i], factor, term_of(w->minus_lse, i)));
    pin_floats(s, PATCH_FLOATS);
}

/* P after dropout, from what find_weights left. */
INLINE void pack_weights(uint32_t *words, float *s, weighing *w) {
    pack_patch(words, V_SCORED ? w->addends : s);
}

/* It multiplies dP, and dV once at the end. */
INLINE float dropout_gain(const fv_attention *a) {
    return V_SCORED ? a->dropout.gain : 1;
}

/* Turns dP into dS, short of the scale. */
INLINE void differentiate(float *dp, const float *weights, const float *minus_delta, uint32_t kept,
                          const fv_attention *a) {
    pin_floats(dp, PATCH_FLOATS);
    FOR_UNROLLED (i, PATCH_FLOATS) {
        float term = term_of(minus_delta, i), sum = fmaf(dp[i], dropout_gain(a), term);
        dp[i] = weights[i] * (!V_SCORED || kept & bit_of(i) ? sum : term);
    }
    pin_floats(dp, PATCH_FLOATS);
}

/* ---- Results ---- */

/* Stores a warp's rows of the tile that the step with these flags closed. */
INLINE void store_tile_rows(const fv_target *to, const step_board *board, uint32_t flags, int32_t row,
                            const float *x, int columns, float factor) {
    store_gradient(to, rows_of_tile(tile_of(board, flags), row), x, columns, V_Q_TYPE, factor,
                   flags & STEP_ADDS);
}

#endif
