/* A shared counter deals out tasks, whether the threads are the caller's, OpenMP's or the library's own. */
#include "cpu/parallel.h"

#include <stdatomic.h>
#include <stdlib.h>

#include "cpu/host.h"
#include "cpu/layout.h"
#include "cpu/openmp.h"
#include "cpu/pool.h"

typedef struct {
    fv_task task;
    const void *closure;
    int64_t count;
    _Alignas(CACHE_LINE) _Atomic int64_t next;
    _Atomic int32_t workers;
} task_queue;

static void drain(void *closure) {
    task_queue *queue = closure;
    int32_t worker = queue->workers++;
    for (;;) {
        int64_t index = atomic_fetch_add_explicit(&queue->next, 1, memory_order_relaxed);
        if (index >= queue->count) return;
        queue->task(queue->closure, index, worker);
    }
}

static void drain_as_task(void *closure, int64_t index) {
    (void)index;
    drain(closure);
}

/* What OpenMP would choose, whether or not it is there. */
static int64_t default_threads(void) {
    int64_t threads = fv_openmp_threads();
    const char *setting = threads ? NULL : getenv("OMP_NUM_THREADS");
    if (setting) threads = strtol(setting, NULL, 10);
    return threads > 0 ? threads : fv_host_processors();
}

static int64_t requested_threads(const fovea_executor *on) {
    if (!on->parallel_for && !FOVEA_THREADS) return 1;
    if (on->threads) return on->threads;
    return on->parallel_for ? fv_host_processors() : default_threads();
}

int32_t fv_thread_count(const fovea_executor *on) {
    return (int32_t)max_i64(min_i64(requested_threads(on), MAX_THREADS), 1);
}

fovea_executor fv_pin_threads(const fovea_executor *on) {
    fovea_executor pinned = *on;
    pinned.threads = fv_thread_count(on);
    return pinned;
}

void fv_parallel_for(const fovea_executor *on, int64_t count, fv_task task, const void *closure) {
    task_queue queue = {.task = task, .closure = closure, .count = count};
    int32_t threads = count > 1 ? fv_thread_count(on) : 1, workers = (int32_t)min_i64(threads, count);
    if (workers <= 1) {
        drain(&queue);
    } else if (on->parallel_for) {
        on->parallel_for(on->pool, drain_as_task, &queue, workers);
    } else if (!fv_openmp_run(drain, &queue,
                              threads)) { /* GCC's ends the threads that a smaller team omits */
        fv_pool_run(drain, &queue, workers);
    }
}
