/* GCC's, LLVM's and Intel's runtimes all export the entry that GCC compiles a parallel region to. */
#define _GNU_SOURCE /* for RTLD_DEFAULT */

#include "cpu/openmp.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>

#include "cpu/pool.h"

enum { PAUSE_SOFT = 1 }; /* omp_pause_soft */

typedef void parallel_entry(void (*work)(void *), void *closure, unsigned threads, unsigned flags);
typedef int count_entry(void);
typedef int pause_entry(int kind);

typedef struct {
    const char *name;
    void *_Atomic address;
} symbol;

static symbol parallel = {"GOMP_parallel"}, max_threads = {"omp_get_max_threads"},
              pause_all = {"omp_pause_resource_all"};

/* Each calling thread has a team of its own. Threads beyond the latest one's size may have ended. */
static _Thread_local int32_t latest_team;

/* After a fork, GCC's runtime would wait for ever for the team that stayed with the parent. */
static _Thread_local bool team_is_left_behind;
static bool lost_team;

/* A runtime may be loaded at any time. Once dlsym has found it, it stays as long as this library does. */
static void *find(symbol *s) {
    void *address = s->address;
    if (!address && (address = dlsym(RTLD_DEFAULT, s->name))) s->address = address;
    return address;
}

int32_t fv_openmp_threads(void) {
    count_entry *count = (count_entry *)find(&max_threads);
    return count ? count() : 0;
}

bool fv_openmp_run(void (*work)(void *closure), void *closure, int32_t threads) {
    parallel_entry *run = (parallel_entry *)find(&parallel);
    if (!run || lost_team) return false;
    /* A runtime that cannot start a thread ends the process. */
    if (threads > latest_team && !fv_can_start_threads(threads - 1)) return false;
    latest_team = threads;
    run(work, closure, (unsigned)threads, 0);
    return true;
}

/* A team that this library may have started is dismissed, so that it cannot hang the child's own regions. */
static void before_fork(void) {
    pause_entry *dismiss = latest_team ? (pause_entry *)find(&pause_all) : NULL;
    bool dismissed = dismiss && dismiss(PAUSE_SOFT) == 0;
    team_is_left_behind = find(&parallel) && !dismissed;
    latest_team = 0;
}

static void in_child(void) {
    lost_team |= team_is_left_behind;
}

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(before_fork, NULL, in_child);
}
