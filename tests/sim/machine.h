/* The simulated multiprocessor, as its units see each other. It runs one block at a time. */
#ifndef FOVEA_SIM_MACHINE_H
#define FOVEA_SIM_MACHINE_H

#include "fiber.h"
#include "instructions.h"

enum {
    WARP = 32,
    MAX_THREADS = 1024,
    NAN_BYTE = 0xff /* fills memory with NaN in every floating-point type */
};

/* A mistake that the machine makes on a kernel's behalf, to show that tests would notice it. */
typedef enum {
    INJECT_NOTHING,
    INJECT_NO_BARRIER_WAIT,
    INJECT_NO_WGMMA_WAIT,
    INJECT_NO_COPY_WAIT,
    INJECT_WRONG_SWIZZLE
} sim_injection;

typedef struct {
    const sim_kernel *kernel;
    const void *params;
    int32_t arch, blocks, threads;
    uint32_t shared_bytes;
    bool overlaps_earlier; /* a programmatic dependent launch */
    uint64_t seed;
    sim_injection injection;
} sim_launch;

/* A thread's asynchronous operations of one kind, which complete in order and in committed groups. */
typedef struct {
    uint32_t issued, completed, groups;
    uint32_t group_ends[16]; /* a ring of the values of `issued` at the latest commits */
} sim_pipeline;

typedef struct sim_thread {
    sim_fiber fiber;
    int32_t index, registers;
    bool finished, awaited_earlier, wgmma_fenced;
    struct sim_thread *next_waiter;
    const char *waits_for; /* with `detail`, for the report of a deadlock */
    uint32_t detail;
    sim_pipeline copies, products, stores;
} sim_thread;

extern const sim_launch *sim_running;
extern sim_thread *sim_self;

/* block.c. After a fault, which it describes on stderr, sim_run returns false. */
bool sim_run(const sim_launch *launch);
_Noreturn __attribute__((format(printf, 1, 2))) void sim_fault(const char *format, ...);
uint32_t sim_random(uint32_t limit);
void sim_yield(void);
void sim_sleep(sim_thread **waiters, const char *reason, uint32_t detail);
void sim_wake(sim_thread **waiters);
int32_t sim_live_threads(void);

/* barrier.c */
void sim_reset_barriers(void);
void sim_barrier_deliver(uint32_t address, uint32_t bytes);
void sim_open_block_barrier_if_full(void);

/* warp.c. Every lane of a warp brings its operands; the last to come runs `execute` on all of them. */
void sim_reset_warps(void);
void sim_rendezvous(const char *instruction, void *operands, void (*execute)(void *const *lanes));

/* tma.c */
void sim_reset_loads(void);
int32_t sim_pending_loads(void);
void sim_complete_a_load(void);

/* Returns the slot, in a ring of `capacity`, of a new operation. */
INLINE uint32_t pipeline_issue(sim_pipeline *pipeline, uint32_t capacity) {
    if (pipeline->issued - pipeline->completed == capacity)
        sim_fault("more than %u asynchronous operations were issued without a wait", capacity);
    return pipeline->issued++ % capacity;
}

INLINE void pipeline_commit(sim_pipeline *pipeline) {
    pipeline->group_ends[pipeline->groups++ % COUNT_OF(pipeline->group_ends)] = pipeline->issued;
}

/* How many operations have to be complete for at most `pending` groups to remain. */
INLINE uint32_t pipeline_due(const sim_pipeline *pipeline, int32_t pending) {
    if (pipeline->groups <= (uint32_t)pending) return 0;
    return pipeline->group_ends[(pipeline->groups - 1 - (uint32_t)pending) % COUNT_OF(pipeline->group_ends)];
}

/* A swizzle flips the index of a 16-byte chunk by the low bits of the index of its 128-byte line. */
INLINE uint32_t swizzled_address(uint32_t address, uint32_t swizzle_bytes) {
    return swizzle_bytes ? address ^ (address >> 3 & (swizzle_bytes - 16)) : address;
}

#endif
