/* Borrowing the threads of an OpenMP runtime that the program has loaded, as PyTorch does.
 *
 * They spin for milliseconds after each of the program's parallel regions, so other threads would have to
 * share their processors. The library links no runtime itself, since a second one can abort the process. */
#ifndef FOVEA_CPU_OPENMP_H
#define FOVEA_CPU_OPENMP_H

#include <stdbool.h>
#include <stdint.h>

/* The threads that a parallel region would have by default, or 0 if there is no runtime. */
int32_t fv_openmp_threads(void);

/* Like fv_pool_run. Does nothing, and returns false, if there is no runtime or it is not safe to use. */
bool fv_openmp_run(void (*work)(void *closure), void *closure, int32_t threads);

#endif
