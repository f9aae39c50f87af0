/* A short kernel's shared memory, and how keys get there.
 *
 * Keys that fit are one section, which stays for all of the thread block's rounds. Others come in sections of
 * half the room, so that one arrives while the warps work on the other. */
#ifndef FOVEA_CUDA_KERNELS_DIRECT_HELD_KEYS_H
#define FOVEA_CUDA_KERNELS_DIRECT_HELD_KEYS_H

#include "cuda/kernels/direct/strip.h"

static_assert(MOST_HELD_KEYS <= 32 * V_KEYS, "the slabs of a section have the bits of a word");

/* ---- Addresses ---- */

/* First come the slabs, then a strip of Q for each warp, then held_slab.shown of each slab, and last any bias
 * by key. An offset counts the keys that shared memory holds. */
INLINE uint32_t slab_address(int32_t offset) {
    return shared_address(shared_memory()) + (uint32_t)offset * (SLAB_BYTES / V_KEYS);
}

INLINE uint32_t queries_address(const fv_direct *p, int32_t warp) {
    return slab_address(p->work.held_keys) + (uint32_t)warp * QUERIES_BYTES;
}

INLINE uint32_t shown_address(const fv_direct *p, int32_t offset) {
    return queries_address(p, thread_count() / 32) + (uint32_t)offset / V_KEYS * 4;
}

INLINE uint32_t bias_address(const fv_direct *p, int32_t offset) {
    return shown_address(p, 0) + SHORT_SHOWN_BYTES + 4 * (uint32_t)offset;
}

INLINE bool has_key_notes(const fv_direct *p) {
    return p->work.mask_by_key | p->work.bias_by_key;
}

/* ---- Loading ---- */

/* Consecutive keys in shared memory. */
typedef struct {
    int32_t first, count; /* in whole slabs, which may reach past the live keys */
    int32_t offset;       /* of the first */
} section;

INLINE float load_key_bias(const fv_direct *p, const run *own, int32_t key) {
    const uint8_t *row = shared_row(&p->bias, own);
    if (FLOATS || p->problem.bias.dtype == FOVEA_F32) return ((const float *)row)[key];
    return unpack_pair(V_Q_TYPE, ((const uint16_t *)row)[key], 0);
}

/* Notes what a mask or a bias by key says of the slab at `offset`, of which the lane has `key`. */
INLINE void note_slab(const fv_direct *p, const run *own, int32_t offset, int32_t key) {
    uint8_t allowed = p->work.mask_by_key ? shared_row(&p->mask, own)[key] : 1;
    float bias = p->work.bias_by_key ? load_key_bias(p, own, key) : 0;
    uint32_t shown = ballot(allowed && bias != -INFINITY);
    if (p->work.bias_by_key) store_shared_32(bias_address(p, offset + lane_index()), float_bits(bias));
    if (lane_index() == 0) store_shared_32(shown_address(p, offset), shown);
}

/* Starts to load a section's `live` keys. The warps take its slabs in turn. */
INLINE void load_section(const fv_direct *p, const run *own, section keys, fv_interval live, int32_t warp) {
    fv_span kv = own->tile.sequence.kv;
    int32_t stride = thread_count() / 32 * V_KEYS, end = min_i32(keys.first + keys.count, live.end);
    NO_UNROLL for (int32_t key = keys.first + warp * V_KEYS; key < end; key += stride) {
        slab_source from = {{row_address(&p->k, kv.entry, kv.first + key, own->tile.kv_head),
                             row_address(&p->v, kv.entry, kv.first + key, own->tile.kv_head)},
                            bit_range(live.begin - key, end - key)};
        copy_slab(p, slab_address(keys.offset + key - keys.first), from);
    }
    if (!has_key_notes(p)) return;
    /* A warp waits for these loads, so they follow all of its copies. */
    NO_UNROLL for (int32_t key = keys.first + warp * V_KEYS; key < end; key += stride)
        note_slab(p, own, keys.offset + key - keys.first, min_i32(key + lane_index(), end - 1));
}

/* For all of a thread's copies. With `for_all`, every warp then sees the section, and has done with the one
 * before. */
INLINE void await_copies(bool for_all) {
    copy_commit();
    COPY_WAIT(0);
    if (for_all) {
        publish_slabs();
        sync_block();
    } else {
        sync_warp();
    }
}

/* ---- Reading ---- */

/* A strip's way through the slabs of a section. */
typedef struct {
    int32_t offset, key; /* of the current slab */
    /* A bit for it and for each one after it, the same in all warps of a team. */
    uint32_t seen, edges;
} slab_walk;

INLINE int32_t trailing_zeros(uint32_t x) {
    return count_bits(~x & (x - 1));
}

INLINE void advance(slab_walk *walk, int32_t slabs) {
    *walk = (slab_walk){walk->offset + slabs * V_KEYS, walk->key + slabs * V_KEYS, walk->seen >> slabs,
                        walk->edges >> slabs};
}

/* Starts at the first slab that is seen, if there is one. A lane looks at one slab. */
INLINE slab_walk begin_walk(const strip *s, const fv_direct *p, section keys) {
    int32_t before = lane_index() * V_KEYS, first = keys.first + before;
    uint32_t shown = has_key_notes(p) ? load_shared_32(shown_address(p, keys.offset + before)) : ~0u;
    slab_walk walk = {keys.offset, keys.first,
                      ballot((before < keys.count) & (first < s->hull.end) &
                             (first + V_KEYS > s->hull.begin) & (shown != 0)),
                      ballot(is_edge(s, first, shown))};
    advance(&walk, trailing_zeros(walk.seen) % 32);
    return walk;
}

INLINE held_slab current_slab(const fv_direct *p, slab_walk walk) {
    held_slab slab = {slab_address(walk.offset), walk.key, ~0u, (walk.edges & 1) != 0,
                      bias_address(p, walk.offset)};
    if (slab.is_edge && has_key_notes(p)) slab.shown = load_shared_32(shown_address(p, walk.offset));
    return slab;
}

#endif
