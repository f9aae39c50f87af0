/* Fetching the next block's keys and values while this one is being used. The hardware does not do it,
 * since one head's rows are short and far apart. Requests go out a row at a time from the products'
 * loops, because a longer burst would stall until memory had answered. */
#ifndef FOVEA_CPU_KERNEL_PREFETCH_H
#define FOVEA_CPU_KERNEL_PREFETCH_H

#include "cpu/kernel.h"
#include "cpu/kernel/convert.h"

typedef struct {
    const char *start, *end;
} byte_range;

typedef struct {
    int32_t next, count;
    byte_range rows[2 * KEY_BLOCK];
} prefetch_queue;

FORCE_INLINE void queue_rows(prefetch_queue *queue, row_transfer t) {
    if (t.view->stride[CHANNEL] != 1) return;
    int64_t size = dtype_bytes(t.view->dtype);
    const char *data = t.view->data;
    byte_range *rows = queue->rows + queue->count;
    for (int32_t i = 0; i < t.rows; i++) {
        rows[i].start = data + (t.base + t.offsets[i]) * size;
        rows[i].end = rows[i].start + t.channels * size;
    }
    queue->count += t.rows;
}

FORCE_INLINE void prefetch_row(prefetch_queue *queue) {
    if (queue->next == queue->count) return;
    byte_range row = queue->rows[queue->next++];
    for (uintptr_t line = (uintptr_t)row.start & -(uintptr_t)CACHE_LINE; line < (uintptr_t)row.end;
         line += CACHE_LINE)
        __builtin_prefetch((const void *)line, 0, 2); /* into the second-level cache */
}

#endif
