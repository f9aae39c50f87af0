/* Spreading independent tasks over the threads that an executor offers. */
#ifndef FOVEA_CPU_PARALLEL_H
#define FOVEA_CPU_PARALLEL_H

#include "core/common.h"
#include "fovea.h"

enum { MAX_THREADS = 1024 };

/* `worker` is below fv_thread_count(). Tasks that run at the same time have different workers, so it
 * can index scratch memory. Which worker gets which task varies, and no result may depend on it. */
typedef void (*fv_task)(const void *closure, int64_t index, int32_t worker);

/* How many threads a call may use; at least 1. */
int32_t fv_thread_count(const fovea_executor *on);

/* The executor with that count filled in, for a call that has scratch memory for no more: the default can
 * change. */
fovea_executor fv_pin_threads(const fovea_executor *on);

/* Runs task(closure, i, worker) for each i in [0, count), and waits. Tasks start in order as workers
 * become free, so the longest should come first. Each costs an atomic increment. */
void fv_parallel_for(const fovea_executor *on, int64_t count, fv_task task, const void *closure);

#endif
