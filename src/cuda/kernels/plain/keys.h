/* The keys that one query meets, as a warp takes them: one for each lane at a time. */
#ifndef FOVEA_CUDA_KERNELS_PLAIN_KEYS_H
#define FOVEA_CUDA_KERNELS_PLAIN_KEYS_H

#include "core/rules/lists.h"

enum { LANES = 32 };

typedef struct {
    fv_interval visible;
    fv_list list;
    fv_interval positions; /* to step through: keys, or those of the list's run. They begin on a step */
} key_walk;

INLINE key_walk begin_keys(const fv_attention *a, int32_t index, fv_sequence s, int32_t query, int32_t head) {
    fv_interval visible = visible_keys(a, s, query);
    key_walk walk = {visible, {NULL, 0}, {visible.begin - visible.begin % LANES, visible.end}};
    if (!has_lists(a)) return walk;
    walk.list = find_list(a, index, s, query, head);
    walk.positions.begin = 0;
    walk.positions.end = walk.list.count * a->lists.key_block;
    return walk;
}

/* The key at a position, or -1 if there is none that visible_keys allows. */
INLINE int32_t key_at(const fv_attention *a, const key_walk *walk, int32_t position) {
    if (has_lists(a)) return listed_key(&a->lists, walk->list, position, walk->visible);
    return position >= walk->visible.begin && position < walk->visible.end ? position : -1;
}

#endif
