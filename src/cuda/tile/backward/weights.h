/* From a warp's products to P and dS: masks, dropout and the score options.
 *
 * A patch is 16 rows by up to 64 columns, held as in tile/fragment.h. Its rows are keys in a kernel that
 * holds keys, so that P and dS feed dV and dK from registers, and otherwise queries. A whole warp calls these
 * functions, and none of them diverges. */
#ifndef FOVEA_CUDA_TILE_BACKWARD_WEIGHTS_H
#define FOVEA_CUDA_TILE_BACKWARD_WEIGHTS_H

#include "core/rules/dropout.h"
#include "core/rules/mask.h"
#include "cuda/tile/backward/walk.h"
#include "cuda/tile/fragment.h"
#include "ptx/convert.h"

typedef struct {
    fv_sequence sequence; /* with queries and keys */
    int32_t index, head;
    int32_t query, key; /* the first of each; `key` is a multiple of 16 for rows, and of 32 for columns */
} patch;

/* The query and the key of register i. */
INLINE int32_t query_of(const patch *at, int i) {
    return HOLDS_KEYS ? at->query + lane_column() + column_of(i) : lane_row(at->query, row_of(i));
}

INLINE int32_t key_of(const patch *at, int i) {
    return HOLDS_KEYS ? lane_row(at->key, row_of(i)) : at->key + lane_column() + column_of(i);
}

/* Register i's bit in a word that has one for each. The order is that in which visible_bits finds them. */
INLINE uint32_t bit_of(int i) {
    int group = i / 4;
    return 1u << (HOLDS_KEYS ? 16 * (i % 2) + 8 * row_of(i) + group
                             : 8 * (group % 4) + group / 4 * 4 + i % 4);
}

/* A bit for each of the 32 keys from `key` that a query sees. One past the end stands for the last. */
INLINE uint32_t visible_word(const fv_attention *a, const patch *at, int32_t query, int32_t key) {
    fv_sequence s = at->sequence;
    query = min_i32(query, s.q.length - 1);
    fv_interval keys = visible_keys(a, s, query);
    uint32_t word = bit_range(keys.begin - key, keys.end - key);
    if (!a->mask.dtype) return word;
    int64_t row = row_offset(&a->mask, s.q.entry, s.q.first + query, at->head);
    return word & mask_word(&a->mask, row, key - mask_origin(a, s));
}

/* The registers whose query sees their key. Each lane looks at 32 pairs, and then all exchange them. */
INLINE uint32_t visible_bits(const fv_attention *a, const patch *at) {
    int32_t lane = lane_index();
    uint32_t bits = 0;
    if (HOLDS_KEYS) {
        uint32_t both = 0;
        NO_UNROLL for (int32_t i = 1; i >= 0; i--) {
            uint32_t word = visible_word(a, at, at->query + 2 * lane + i, at->key & ~31);
            both = both << 16 | (word >> (at->key & 16) & 0xffff);
        }
        FOR_UNROLLED (j, 8)
            bits |= ((uint32_t)shuffle((int32_t)both, 4 * j + lane % 4) >> lane / 4 & 0x01010101u) << j;
    } else {
        uint32_t word = visible_word(a, at, lane_row(at->query, lane % 2), at->key + (lane & 2) * 16);
        FOR_UNROLLED (j, 4)
            bits |= ((uint32_t)shuffle((int32_t)word, (lane & ~3) + j) >> lane_column() & 0x03030303u)
                    << 2 * j;
    }
    return bits;
}

/* Gives `value` to the registers whose bit is clear. */
INLINE void replace_unless(float *x, int columns, uint32_t bits, float value) {
    FOR_UNROLLED (i, columns / 2)
        if (!(bits & bit_of(i))) x[i] = value;
}

/* The registers whose weight dropout keeps. `rows` is fv_query_block.dropout, or a copy of it in shared
 * memory, from the patch's first query on. */
INLINE uint32_t kept_bits(const fv_attention *a, const patch *at, int columns, const fv_dropout_row *rows) {
    const fv_dropout_row *own = (const fv_dropout_row *)__builtin_assume_aligned(
        rows + (HOLDS_KEYS ? lane_column() : lane_row(0, 0)), HOLDS_KEYS ? 16 : 8);
    uint32_t bits = 0;
    FOR_UNROLLED (i, columns / 2) {
        fv_dropout_row row = own[HOLDS_KEYS ? column_of(i) : 8 * row_of(i)];
        if (dropout_keeps(a->dropout.threshold, row, dropout_code(key_of(at, i)))) bits |= bit_of(i);
    }
    return bits;
}

/* A row term for register i, from those that a lane holds: one for each of its columns, or of its rows. */
INLINE float term_of(const float *terms, int i) {
    return terms[HOLDS_KEYS ? i / 4 * 2 + i % 2 : row_of(i)];
}

/* Starts to load the bias of a patch that has a visible key, as bits for decode_addends. Past the last query
 * or column it reads the last: those weights are zero for other reasons. */
INLINE void fetch_bias(float *x, int columns, const fv_attention *a, const patch *at) {
    const fv_view *bias = &a->bias;
    fv_span queries = at->sequence.q;
    int64_t head = row_offset(bias, queries.entry, queries.first, at->head);
#define BIAS_AT(i)                                                               \
    (head + min_i32(query_of(at, i), queries.length - 1) * bias->stride[TOKEN] + \
     min_i32(key_of(at, i), bias->shape[CHANNEL] - 1) * bias->stride[CHANNEL])
    if (!bias->dtype) {
        FOR_UNROLLED (i, columns / 2) x[i] = 0;
    } else if (bias->dtype == FOVEA_F32) {
        FOR_UNROLLED (i, columns / 2) x[i] = ((const float *)bias->data)[BIAS_AT(i)];
    } else {
        FOR_UNROLLED (i, columns / 2) x[i] = bits_float(((const uint16_t *)bias->data)[BIAS_AT(i)]);
    }
#undef BIAS_AT
}

INLINE void add_alibi(float *x, int columns, const fv_attention *a, const patch *at) {
    if (!a->alibi_slopes.dtype) return;
    float slope =
        -((const float *)a->alibi_slopes.data)[row_offset(&a->alibi_slopes, at->index, 0, at->head)];
    float distance = (float)(query_position(a, at->sequence, query_of(at, 0)) - key_of(at, 0));
    FOR_UNROLLED (i, columns / 2) {
        int further = HOLDS_KEYS ? column_of(i) - 8 * row_of(i) : 8 * row_of(i) - column_of(i);
        x[i] = fmaf(slope, fabsf(distance + (float)further), x[i]);
    }
}

/* Turns what fetch_bias left into bias plus ALiBi. Work between the two hides the loads. */
INLINE void decode_addends(float *x, int columns, const fv_attention *a, const patch *at) {
    if (a->bias.dtype == FOVEA_BF16) {
        FOR_UNROLLED (i, columns / 2) x[i] = unpack_pair(FOVEA_BF16, float_bits(x[i]), 0);
    } else if (a->bias.dtype == FOVEA_F16) {
        FOR_UNROLLED (i, columns / 2) x[i] = unpack_pair(FOVEA_F16, float_bits(x[i]), 0);
    }
    add_alibi(x, columns, a, at);
}

/* `minus_lse` is as for term_of. */
INLINE void subtract_lse(float *addends, int columns, const float *minus_lse, float unit) {
    FOR_UNROLLED (i, columns / 2) addends[i] = fmaf(term_of(minus_lse, i), unit, addends[i]);
}

/* Beside a huge bias, lse is so coarse that the exponent can be far above zero. NaN stays NaN. */
INLINE float weight_from(float exponent) {
    return fast_exp2((exponent > 0 ? 0 : exponent) * LOG2_E);
}

/* For a kernel that serves SCORE_FEATURES. `addends` has been through subtract_lse, and is -inf for hidden
 * keys. It becomes P, and `products` what multiplies dP - delta: P times the slope of the softcap. */
INLINE void weigh_scored(float *products, float *addends, int columns, const fv_attention *a) {
    if (a->softcap > 0) {
        float factor = a->scale * fast_reciprocal(a->softcap);
        FOR_UNROLLED (i, columns / 2) {
            float x = products[i] * factor, capped = V_Q_TYPE == FOVEA_F32 ? tanhf(x) : fast_tanh(x);
            addends[i] = weight_from(fmaf(capped, a->softcap, addends[i]));
            products[i] = addends[i] * fmaf(-capped, capped, 1);
        }
    } else {
        FOR_UNROLLED (i, columns / 2)
            products[i] = addends[i] = weight_from(fmaf(products[i], a->scale, addends[i]));
    }
}

/* Dropout's factor on dP. dV is multiplied by the gain once, at the end. */
INLINE void drop_gradients(float *dp, int columns, uint32_t kept, float gain) {
    FOR_UNROLLED (i, columns / 2) dp[i] = kept & bit_of(i) ? dp[i] * gain : 0;
}

#endif
