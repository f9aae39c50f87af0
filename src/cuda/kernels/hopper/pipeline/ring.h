/* A ring of buffers in shared memory, with a full and an empty barrier for each. */
#ifndef FOVEA_CUDA_KERNELS_HOPPER_PIPELINE_RING_H
#define FOVEA_CUDA_KERNELS_HOPPER_PIPELINE_RING_H

#include "ptx/barrier.h"
#include "ptx/thread.h"

enum { MAX_DEPTH = 4 };

typedef struct {
    uint64_t full[MAX_DEPTH], empty[MAX_DEPTH];
} ring_barriers;

/* One side's view of a ring. All but `step` are constants that the compiler folds. */
typedef struct {
    uint32_t barriers, buffers; /* shared addresses */
    uint32_t bytes, depth;
    uint32_t step; /* buffers so far; modulo two laps when the depth is no power of two */
    /* Bytes from its own full barriers to those of a warp that works on a buffer between its loader and its
     * readers. Only the readers' view has it. */
    uint32_t detour;
} ring;

INLINE ring make_ring(const ring_barriers *barriers, const void *buffers, uint32_t bytes, uint32_t depth) {
    ring r = {shared_address(barriers), shared_address(buffers), bytes, depth, 0, 0};
    return r;
}

/* The counts are the arrivals that fill a buffer, and those that free it. */
INLINE void init_ring(const ring_barriers *barriers, uint32_t writers, uint32_t readers) {
    FOR_UNROLLED (i, MAX_DEPTH) {
        barrier_init(shared_address(&barriers->full[i]), writers);
        barrier_init(shared_address(&barriers->empty[i]), readers);
    }
}

INLINE uint32_t ring_phase(const ring *r) {
    return r->depth == 3 ? r->step >= 3 : r->step / r->depth % 2;
}

INLINE uint32_t ring_stage(const ring *r) {
    return r->depth == 3 ? r->step - 3 * ring_phase(r) : r->step % r->depth;
}

INLINE uint32_t ring_buffer(const ring *r) {
    return r->buffers + ring_stage(r) * r->bytes;
}

INLINE uint32_t full_barrier(const ring *r) {
    return r->barriers + r->detour + (uint32_t)offsetof(ring_barriers, full) + 8 * ring_stage(r);
}

INLINE uint32_t empty_barrier(const ring *r) {
    return r->barriers + (uint32_t)offsetof(ring_barriers, empty) + 8 * ring_stage(r);
}

INLINE void await_full(const ring *r) {
    barrier_wait(full_barrier(r), ring_phase(r));
}

INLINE void await_empty(const ring *r) {
    barrier_wait(empty_barrier(r), ring_phase(r) ^ 1);
}

INLINE void advance(ring *r) {
    r->step = r->depth == 3 && r->step == 5 ? 0 : r->step + 1;
}

/* A reading warp is done with the current buffer. */
INLINE void release(ring *r) {
    barrier_arrive_elected(empty_barrier(r));
    advance(r);
}

#endif
