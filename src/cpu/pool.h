/* The library's own threads. They start when a call first needs them, and are shared by all callers. */
#ifndef FOVEA_CPU_POOL_H
#define FOVEA_CPU_POOL_H

#include <stdbool.h>
#include <stdint.h>

/* Calls work(closure) on this thread and on up to `threads` - 1 others, and waits for those calls. Threads
 * that cannot be started, or come too late, are left out: so any one call must be able to do all that is
 * left. */
void fv_pool_run(void (*work)(void *closure), void *closure, int32_t threads);

/* Whether the process has room for `count` more threads. */
bool fv_can_start_threads(int32_t count);

/* One turn of a loop that waits for another thread. `turns` starts at 0. */
void fv_back_off(int32_t *turns);

#endif
