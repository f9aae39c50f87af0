/* Cutting a batch into tasks. The cut decides how well threads and caches are used, never a result. */
#ifndef FOVEA_CPU_SCHEDULE_H
#define FOVEA_CPU_SCHEDULE_H

#include "cpu/kernel.h"

/* In the first phase a task is a tile, or one segment of a tile. The second joins such segments. */
typedef enum { ATTEND, JOIN, PHASES } fv_phase;

/* How one sequence is cut. */
typedef struct {
    int64_t first_task[PHASES]; /* counted from the phase's end, and so negative */
    int64_t partials;           /* bytes from the start of all partial results to this sequence's */
    int32_t tile_rows, tile_heads;
    int32_t first_segment, segments; /* those that are tasks of their own; none if tiles stay whole */
} fv_cut;

typedef struct {
    const fv_attention *problem;
    const fv_cpu_kernel *kernel;
    fv_cut *cuts; /* [batch] */
    int64_t tasks[PHASES];
    int64_t partial_bytes;
} fv_schedule;

typedef struct {
    fv_cpu_tile tile; /* may have no rows, where a sequence ends within its last list */
    bool whole;       /* if not, the rest applies */
    int32_t segment;  /* ATTEND: which one to compute */
    int32_t segments; /* JOIN: how many there are */
    int64_t partial;  /* bytes to that segment's result, or to the first of them */
} fv_cpu_task;

/* Fills `cuts`. Partial results take at most `partial_limit` bytes. */
fv_schedule fv_make_schedule(const fv_attention *a, const fv_cpu_kernel *kernel, int32_t threads,
                             int64_t partial_limit, fv_cut *cuts);

fv_cpu_task fv_find_task(const fv_schedule *schedule, fv_phase phase, int64_t index);

#endif
