/* Fetching the next block's keys and values while this one is being used. The hardware does not do it,
 * since one head's rows are short and far apart.
 *
 * A burst of requests would stall until memory had answered, and a pause would leave memory idle. So every
 * loop over a block takes a step here every few dozen cycles, and the requests are spread evenly over as many
 * steps as the block before took. */
#ifndef FOVEA_CPU_KERNEL_PREFETCH_H
#define FOVEA_CPU_KERNEL_PREFETCH_H

#include "cpu/kernel.h"
#include "cpu/kernel/convert.h"

typedef struct {
    const char *start, *end;
} byte_range;

typedef struct {
    int32_t next, count; /* rows */
    int64_t steps, expected_steps;
    byte_range rows[3 * KEY_BLOCK]; /* of K, of V and of the sums of their gradients */
} prefetch_queue;

/* Drops the rows that are still queued. */
FORCE_INLINE void restart_queue(prefetch_queue *queue) {
    queue->expected_steps = queue->steps ? queue->steps : KEY_BLOCK;
    queue->steps = queue->next = queue->count = 0;
}

/* Elements from a row's start to its end, or 0 if most of those would not be the row's. */
FORCE_INLINE int64_t row_extent(const fv_view *view, int32_t channels) {
    int64_t stride = view->stride[CHANNEL];
    if (view->layout == FOVEA_STRIDED) return stride == 1 ? channels : 0;
    return stride > 0 && stride < 64 ? channels / 32 * stride + channels % 32 : 0;
}

FORCE_INLINE void queue_rows(prefetch_queue *queue, row_transfer t) {
    int64_t bytes = row_extent(t.view, t.channels) * dtype_bits(t.view->dtype) / 8;
    if (!bytes) return;
    byte_range *rows = queue->rows + queue->count;
    for (int32_t i = 0; i < t.rows; i++) {
        rows[i].start = row_address(t, i);
        rows[i].end = rows[i].start + bytes;
    }
    queue->count += t.rows;
}

FORCE_INLINE void prefetch_step(prefetch_queue *queue) {
    int64_t due = ++queue->steps * queue->count;
    while (queue->next * queue->expected_steps < due && queue->next < queue->count) {
        byte_range row = queue->rows[queue->next++];
        for (uintptr_t line = (uintptr_t)row.start & -(uintptr_t)CACHE_LINE; line < (uintptr_t)row.end;
             line += CACHE_LINE)
            __builtin_prefetch((const void *)line, 0, 2); /* into the second-level cache */
    }
}

#endif
