/* A shared counter deals out tasks, whether the threads are OpenMP's or the caller's. */
#include "cpu/parallel.h"

#include <stdatomic.h>

#ifdef _OPENMP
#include <omp.h>
#endif

#include "core/common.h"
#include "cpu/host.h"

enum { MAX_THREADS = 1024 };

typedef struct {
    fv_task task;
    const void *closure;
    int64_t count;
    _Atomic int64_t next;
} task_queue;

static void drain(void *closure, int64_t worker) {
    task_queue *queue = closure;
    for (;;) {
        int64_t index = atomic_fetch_add_explicit(&queue->next, 1, memory_order_relaxed);
        if (index >= queue->count) return;
        queue->task(queue->closure, index, (int32_t)worker);
    }
}

static int64_t requested_threads(const fovea_executor *on) {
    if (on->parallel_for) return on->threads ? on->threads : fv_host_processors();
#ifdef _OPENMP
    return on->threads ? on->threads : omp_get_max_threads();
#else
    return 1;
#endif
}

int32_t fv_thread_count(const fovea_executor *on) {
    return (int32_t)max_i64(min_i64(requested_threads(on), MAX_THREADS), 1);
}

void fv_parallel_for(const fovea_executor *on, int64_t count, fv_task task, const void *closure) {
    task_queue queue = {task, closure, count, 0};
    int32_t workers = (int32_t)min_i64(fv_thread_count(on), count);
    if (workers <= 1) {
        drain(&queue, 0);
    } else if (on->parallel_for) {
        on->parallel_for(on->pool, drain, &queue, workers);
    } else {
#ifdef _OPENMP
#pragma omp parallel num_threads(workers)
        drain(&queue, omp_get_thread_num());
#endif
    }
}
