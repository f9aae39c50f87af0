/* What the scheduler asks of the attention kernel, which exists once for each instruction set.
 *
 * The rows of a KV head are its sequence's queries times the query heads that share it: row r is query
 * r / group in the group's head r % group. They are cut into panels, and the keys into segments, in a
 * way that depends on the sequence alone. A panel goes through each segment from a fresh state, and
 * the segments' results are joined in order. So the scheduler may group panels into tiles, and give
 * segments to different threads, as it likes: no bit of the result changes.
 *
 * With key lists, the forward pass takes each list's rows as it would take a sequence's, and the positions in
 * the list as its keys. If each query head has its own lists, it has its own rows too; see forward_group. */
#ifndef FOVEA_CPU_KERNEL_H
#define FOVEA_CPU_KERNEL_H

#include "core/rules/lists.h"
#include "cpu/layout.h"

enum {
    MAX_TILE_ROWS = 1024,
    SEGMENT_UNIT = 256, /* keys; whole blocks for every instruction set */
    /* Unless the caller sets `splits`, a long sequence has as many segments as have results of SEGMENT_FLOATS
     * in all, but enough for many threads, and none too short to be worth joining. */
    SEGMENT_FLOATS = 1 << 21,
    FEWEST_SEGMENTS = 32,
    SHORTEST_SEGMENT = 1024,
    /* Rounding errors grow with the number of blocks that one sum takes in. */
    LONGEST_SEGMENT = 1 << 16,

    KEY_SUMS_UNIT =
        32, /* the backward pass has sums for a sequence's keys, rounded up to a multiple of this */
    REGION_KEYS = 1024
};

/* The same rows of one or more neighbouring groups of heads. */
typedef struct {
    fv_sequence spans;
    int32_t sequence;
    int32_t first_head, heads;
    int32_t rows;
    int64_t first_row; /* whole panels past the first of the sequence, or of the list */
} fv_cpu_tile;

/* The scores whose gradients sum to some elements of d_bias, by its four axes. Where d_bias is broadcast,
 * that is the whole axis. Elsewhere it is one entry, one head, at most a panel of tokens, and at most
 * REGION_KEYS keys that start at a multiple of SEGMENT_UNIT. */
typedef struct {
    fv_interval entries, tokens, heads, keys;
} fv_bias_region;

/* Sizes in bytes are multiples of CACHE_LINE. */
typedef struct {
    const char *name, *architecture;
    bool multiplies_bf16; /* and so serves only bf16 queries */

    /* The forward pass. Fetching and packing keys takes about as long as using them for `packing_cost` rows.
     */
    int32_t panel_rows, packing_cost;
    /* The most panels that a tile may have, over all its heads, and the scratch memory it then needs. */
    int32_t (*tile_panels)(const fv_attention *a);
    int64_t (*scratch_bytes)(const fv_attention *a);
    /* The size of one segment's result for `rows` rows of one KV head. */
    int64_t (*partial_bytes)(const fv_attention *a, int32_t rows);

    /* Computes a tile's outputs. */
    void (*attend)(const fv_attention *a, const fv_cpu_tile *tile, void *scratch);
    /* The same in two steps. `partials` holds the results of `count` segments, one after another. */
    void (*attend_segment)(const fv_attention *a, const fv_cpu_tile *tile, int32_t segment, void *partial,
                           void *scratch);
    void (*join_segments)(const fv_attention *a, const fv_cpu_tile *tile, const void *partials, int32_t count,
                          void *scratch);

    /* The backward pass. Its tiles have one KV head. */
    int32_t backward_panel_rows;
    int32_t (*backward_panels)(const fv_attention *a);
    int64_t (*backward_scratch_bytes)(const fv_attention *a);
    /* The tiles of a sequence's KV head share `sums`, which has so many bytes for each key, and is opened
     * first. */
    int64_t (*key_sum_bytes)(const fv_attention *a);
    void (*open_key_sums)(const fv_attention *a, fv_sequence s, void *sums);
    /* Writes the tile's dq, and dk and dv for the live keys that no earlier rows see. The tile of the next
     * rows must have started, since this one waits for it. */
    void (*differentiate)(const fv_backward *b, const fv_cpu_tile *tile, void *sums, void *scratch);
    void (*differentiate_bias)(const fv_backward *b, const fv_bias_region *region, void *scratch);
    float (*differentiate_sink)(const fv_backward *b, int32_t head, void *scratch);
} fv_cpu_kernel;

extern const fv_cpu_kernel fv_kernel_amx, fv_kernel_avx512_bf16, fv_kernel_avx512, fv_kernel_avx2,
    fv_kernel_neon, fv_kernel_baseline;

/* The index-th kernel of this build, or null past the last. */
const fv_cpu_kernel *fv_cpu_kernel_at(int32_t index);

/* The fastest kernel that this processor runs and that serves `a`; with no problem, the fastest for any.
 * FOVEA_CPU_ISA rules out those that are faster than the one it names. */
fovea_status fv_choose_cpu_kernel(const fv_attention *a, const fv_cpu_kernel **kernel);

/* Whether the processor has AMX for bf16, and the operating system lets this process use it. */
bool fv_amx_is_usable(void);

INLINE bool is_one(const fv_scale *scale) {
    return !scale->data && scale->value == 1;
}

/* The first product then adds terms of K and of V, whose scales cannot wait until after it. */
INLINE bool has_scaled_latent(const fv_attention *a) {
    return a->q_v.dtype && !(is_one(&a->k_scale) && is_one(&a->v_scale));
}

INLINE int64_t row_count(const fv_attention *a, fv_sequence s) {
    return (int64_t)s.q.length * a->group;
}

/* The query heads whose rows the forward pass interleaves: those that share both their keys and their lists.
 */
INLINE int32_t forward_group(const fv_attention *a) {
    return has_lists(a) ? min_i32(a->group, a->lists.heads_per_list) : a->group;
}

/* The keys that some query of the sequence may see. Any other row of K or V is dead, and may hold NaN. */
INLINE fv_interval live_keys(const fv_attention *a, fv_sequence s) {
    return s.q.length ? band_union(a, s, 0, s.q.length - 1) : (fv_interval){0, 0};
}

/* Segment n of a sequence starts at n times this key. */
INLINE int32_t segment_keys(const fv_attention *a, fv_sequence s) {
    int64_t parts = a->splits;
    if (!parts && row_count(a, s) > MAX_TILE_ROWS) return LONGEST_SEGMENT; /* it has tiles for many threads */
    if (!parts && has_lists(a)) return SHORTEST_SEGMENT; /* their width may be another sequence's choice */
    if (!parts) {
        int64_t floats = max_i64((int64_t)s.q.length * a->heads, 1) * max_i32(a->dim_v, 1);
        parts = min_i64(max_i64(SEGMENT_FLOATS / floats, FEWEST_SEGMENTS), MAX_SPLITS);
    }
    int32_t length = has_lists(a) ? most_listed_keys(&a->lists) : s.kv.length;
    int32_t keys =
        clamp_i32(ceil_div(length, (int32_t)parts), a->splits ? 1 : SHORTEST_SEGMENT, LONGEST_SEGMENT);
    return (int32_t)round_up(keys, SEGMENT_UNIT);
}

/* The segments that hold some of `keys`. */
INLINE fv_interval segments_of(const fv_attention *a, fv_sequence s, fv_interval keys) {
    if (keys.end <= keys.begin) return (fv_interval){0, 0};
    int32_t size = segment_keys(a, s);
    return (fv_interval){keys.begin / size, ceil_div(keys.end, size)};
}

#endif
