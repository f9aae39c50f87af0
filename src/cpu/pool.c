/* A caller posts a job with some seats and starts on it. Idle workers take the seats; they watch for new jobs
 * for a while, since waking takes longer than a small call, and then sleep. */
#include "cpu/pool.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <strings.h>
#include <time.h>

#include "cpu/parallel.h"

enum {
    WATCH_NS = 500000, /* before a waiting thread sleeps */
    QUICK_TURNS = 256  /* of fv_back_off, before it gives the processor away */
};

typedef struct job {
    void (*work)(void *closure);
    void *closure;
    int32_t seats;           /* still free */
    _Atomic uint32_t seated; /* workers that have taken one and not finished */
    struct job *next;
} job;

/* The lock guards everything here. Atomic fields are also watched without it. */
typedef struct {
    pthread_mutex_t lock;
    pthread_cond_t posted, finished;
    job *jobs;
    _Atomic uint32_t news; /* changes whenever an idle worker should look again */
    int32_t wanted;        /* workers, by all jobs together */
    int32_t workers;
    bool closed, passive;
    pthread_t threads[MAX_THREADS];
} thread_pool;

#define EMPTY_POOL                                                             \
    {                                                                          \
        .lock = PTHREAD_MUTEX_INITIALIZER, .posted = PTHREAD_COND_INITIALIZER, \
        .finished = PTHREAD_COND_INITIALIZER                                   \
    }

static thread_pool pool;

void fv_back_off(int32_t *turns) {
    if (*turns == QUICK_TURNS) {
        sched_yield();
        return;
    }
    ++*turns;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

/* All workers come for the lock at once and hold it briefly, so it is worth trying before sleeping. */
static void lock(void) {
    for (int32_t turns = 0; turns < QUICK_TURNS; fv_back_off(&turns))
        if (pthread_mutex_trylock(&pool.lock) == 0) return;
    pthread_mutex_lock(&pool.lock);
}

static int64_t now_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * (int64_t)1000000000 + time.tv_nsec;
}

/* Waits for `value` to change, after which `change` is signalled. The lock is held before and after. */
static void await_change(const _Atomic uint32_t *value, pthread_cond_t *change) {
    uint32_t seen = *value;
    if (!pool.passive) {
        pthread_mutex_unlock(&pool.lock);
        int64_t deadline = now_ns() + WATCH_NS;
        for (int32_t turns = 0; *value == seen && now_ns() < deadline;) fv_back_off(&turns);
        lock();
    }
    while (*value == seen) pthread_cond_wait(change, &pool.lock);
}

static void *serve(void *unused) {
    lock();
    while (!pool.closed) {
        job *j = pool.jobs;
        while (j && !j->seats) j = j->next;
        if (!j) {
            await_change(&pool.news, &pool.posted);
            continue;
        }
        j->seats--;
        j->seated++;
        pthread_mutex_unlock(&pool.lock);
        j->work(j->closure);
        lock();
        j->seats = 0; /* nothing is left to do */
        j->seated--;
        pthread_cond_broadcast(&pool.finished);
    }
    pthread_mutex_unlock(&pool.lock);
    return unused;
}

/* Returns how many started. They block the signals that are sent to the process, which are the program's. */
static int32_t start_threads(pthread_t *threads, int32_t count, void *(*routine)(void *), void *argument) {
    static const int FAULTS[] = {SIGSEGV, SIGBUS, SIGILL, SIGFPE};
    sigset_t blocked, before;
    sigfillset(&blocked);
    for (size_t i = 0; i < COUNT_OF(FAULTS); i++) sigdelset(&blocked, FAULTS[i]);
    pthread_sigmask(SIG_SETMASK, &blocked, &before);
    int32_t started = 0;
    while (started < count && pthread_create(&threads[started], NULL, routine, argument) == 0) started++;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return started;
}

void fv_pool_run(void (*work)(void *closure), void *closure, int32_t threads) {
    lock();
    job posted = {.work = work, .closure = closure, .seats = threads - 1, .next = pool.jobs};
    pool.jobs = &posted;
    pool.wanted += threads - 1;
    int32_t missing = min_i32(pool.wanted, MAX_THREADS) - pool.workers;
    if (missing > 0 && !pool.closed)
        pool.workers += start_threads(pool.threads + pool.workers, missing, serve, NULL);
    pool.news++;
    pthread_mutex_unlock(&pool.lock);
    pthread_cond_broadcast(&pool.posted);

    work(closure);

    lock();
    job **link = &pool.jobs;
    while (*link != &posted) link = &(*link)->next;
    *link = posted.next;
    while (posted.seated) await_change(&posted.seated, &pool.finished);
    pool.wanted -= threads - 1;
    pthread_mutex_unlock(&pool.lock);
}

static void *pass_gate(void *gate) {
    pthread_mutex_lock(gate);
    pthread_mutex_unlock(gate);
    return NULL;
}

bool fv_can_start_threads(int32_t count) {
    pthread_t threads[MAX_THREADS];
    pthread_mutex_t gate = PTHREAD_MUTEX_INITIALIZER; /* keeps them all alive at once */
    pthread_mutex_lock(&gate);
    int32_t started = start_threads(threads, count, pass_gate, &gate);
    pthread_mutex_unlock(&gate);
    for (int32_t i = 0; i < started; i++) pthread_join(threads[i], NULL);
    return started == count;
}

/* Also in the child of a fork, which has none of the workers, though one of them may have held the lock. */
static void empty_pool(void) {
    const char *policy = getenv("OMP_WAIT_POLICY");
    pool = (thread_pool)EMPTY_POOL;
    pool.passive = policy && strcasecmp(policy, "passive") == 0;
}

/* Early, for programs that link the library statically and call it from constructors of their own. */
__attribute__((constructor(101))) static void open_pool(void) {
    empty_pool();
    pthread_atfork(NULL, NULL, empty_pool);
}

/* After dlclose, a worker would be running code that is no longer there. If a call is under way, the process
 * must be exiting, which should not have to wait for it. */
__attribute__((destructor(101))) static void close_pool(void) {
    lock();
    int32_t idle = pool.wanted ? 0 : pool.workers;
    pool.closed = true;
    pool.news++;
    pthread_mutex_unlock(&pool.lock);
    pthread_cond_broadcast(&pool.posted);
    for (int32_t i = 0; i < idle; i++) pthread_join(pool.threads[i], NULL);
}
