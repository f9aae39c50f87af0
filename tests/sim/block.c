/* Runs a grid, block after block, with a fiber for each thread.
 *
 * Blocks take turns at two schedules, since each hides bugs that the other finds. One picks threads at
 * random and lands a TMA load only when nothing else can happen. The other lets a warp run far ahead of
 * the rest and lands loads at random times. */
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "device_memory.h"
#include "machine.h"

enum { SHARED_BASE = 1024 /* the address of dynamic shared memory */, REGISTER_FILE = 65536 };

const sim_launch *sim_running;
sim_thread *sim_self;

static sim_thread threads[MAX_THREADS];
static sim_fiber host;
static uint64_t random_state;

static struct {
    int32_t index, live;
    bool bursts, faulted;
    uint8_t *shared;
    sim_thread *ready[MAX_THREADS];
    uint32_t ready_count;
    int32_t spare_registers;
    sim_thread *register_waiters;
} block;

uint32_t sim_random(uint32_t limit) {
    random_state = random_state * 6364136223846793005u + 1442695040888963407u;
    return (uint32_t)((random_state >> 32) * limit >> 32);
}

static _Noreturn void abandon_block(void) {
    block.faulted = true;
    sim_fiber_leave(&sim_self->fiber, &host);
}

void sim_fault(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fprintf(stderr, "simulator: %s, block %d, thread %d: ", sim_running->kernel->name, block.index,
            sim_self->index);
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
    va_end(arguments);
    abandon_block();
}

static bool wait_alike(const sim_thread *a, const sim_thread *b) {
    return a->waits_for == b->waits_for && a->detail == b->detail;
}

static _Noreturn void report_deadlock(void) {
    int32_t count = sim_running->threads;
    fprintf(stderr, "simulator: %s, block %d: deadlock\n", sim_running->kernel->name, block.index);
    for (int32_t first = 0, end = 0; first < count; first = end) {
        while (end < count && wait_alike(&threads[first], &threads[end])) end++;
        if (threads[first].finished)
            fprintf(stderr, "  threads %d to %d have returned\n", first, end - 1);
        else
            fprintf(stderr, "  threads %d to %d wait at %s %u\n", first, end - 1, threads[first].waits_for,
                    threads[first].detail);
    }
    abandon_block();
}

static sim_thread *pick_thread(void) {
    if (block.bursts && sim_pending_loads() && sim_random(64) == 0) sim_complete_a_load();
    while (!block.ready_count) {
        if (!sim_pending_loads()) report_deadlock();
        sim_complete_a_load();
    }
    uint32_t last = --block.ready_count;
    uint32_t choice = block.bursts && sim_random(2048) ? last : sim_random(last + 1);
    sim_thread *thread = block.ready[choice];
    block.ready[choice] = block.ready[last];
    return thread;
}

static void switch_threads(void) {
    sim_thread *self = sim_self;
    sim_self = pick_thread();
    if (sim_self != self) sim_fiber_switch(&self->fiber, &sim_self->fiber);
}

void sim_yield(void) {
    block.ready[block.ready_count++] = sim_self;
    switch_threads();
}

void sim_sleep(sim_thread **waiters, const char *reason, uint32_t detail) {
    sim_self->waits_for = reason;
    sim_self->detail = detail;
    sim_self->next_waiter = *waiters;
    *waiters = sim_self;
    switch_threads();
}

void sim_wake(sim_thread **waiters) {
    for (; *waiters; *waiters = (*waiters)->next_waiter) block.ready[block.ready_count++] = *waiters;
}

static void run_thread(void) {
    sim_thread *self = sim_self;
    sim_running->kernel->entry(sim_running->params);

    if (self->products.completed != self->products.issued) sim_fault("returned with a wgmma in flight");
    if (self->stores.completed != self->stores.issued) sim_fault("returned with a TMA store in flight");
    self->finished = true;
    self->waits_for = NULL;
    self->detail = 0;
    if (--block.live == 0) {
        if (sim_pending_loads()) sim_fault("the block ended with a TMA load in flight");
        sim_fiber_leave(&self->fiber, &host);
    }
    sim_open_block_barrier_if_full();
    sim_self = pick_thread();
    sim_fiber_leave(&self->fiber, &sim_self->fiber);
}

static void run_block(void) {
    const sim_kernel *kernel = sim_running->kernel;
    int32_t registers = REGISTER_FILE / (kernel->threads * max_i32(kernel->resident, 1)) / 8 * 8;
    memset(block.shared, NAN_BYTE, sim_running->shared_bytes);
    sim_reset_barriers();
    sim_reset_warps();
    sim_reset_loads();
    block.live = sim_running->threads;
    block.ready_count = (uint32_t)block.live;
    block.spare_registers = 0;
    block.register_waiters = NULL;
    int32_t turn = WARP * (int32_t)sim_random(MAX_THREADS / WARP); /* so that any warp may start first */
    for (int32_t i = 0; i < block.live; i++) {
        sim_fiber_reset(&threads[i].fiber, run_thread);
        threads[i] =
            (sim_thread){.fiber = threads[i].fiber, .index = i, .registers = min_i32(registers, 256)};
        block.ready[(i + turn) % block.live] = &threads[i];
    }
    sim_self = pick_thread();
    sim_fiber_switch(&host, &sim_self->fiber);
}

bool sim_run(const sim_launch *launch) {
    void *shared;
    if (posix_memalign(&shared, 1024, launch->shared_bytes)) return false;
    sim_running = launch;
    random_state = launch->seed;
    sim_random(1);
    block.shared = shared;
    block.faulted = false;
    int64_t first = sim_random((uint32_t)launch->blocks);
    for (int32_t i = 0; i < launch->blocks && !block.faulted; i++) {
        block.index = (int32_t)((first + i) % launch->blocks);
        block.bursts = (launch->seed + (uint64_t)i) % 2;
        run_block();
    }
    free(shared);
    return !block.faulted;
}

int32_t sim_live_threads(void) {
    return block.live;
}

int32_t sim_thread_index(void) {
    return sim_self->index;
}

int32_t sim_thread_count(void) {
    return sim_running->threads;
}

int32_t sim_block_index(void) {
    return block.index;
}

int32_t sim_block_count(void) {
    return sim_running->blocks;
}

uint8_t *sim_shared_memory(void) {
    return block.shared;
}

uint32_t sim_shared_address(const void *pointer) {
    uintptr_t offset = (uintptr_t)pointer - (uintptr_t)block.shared;
    if (offset > sim_running->shared_bytes) sim_fault("%p is not in shared memory", pointer);
    return SHARED_BASE + (uint32_t)offset;
}

void *sim_shared(uint32_t address, uint32_t bytes, uint32_t alignment) {
    uint32_t offset = address - SHARED_BASE;
    if ((uint64_t)offset + bytes > sim_running->shared_bytes)
        sim_fault("%u bytes at offset %d leave the %u of shared memory", bytes, (int32_t)offset,
                  sim_running->shared_bytes);
    if (address & (alignment - 1)) sim_fault("shared offset %u is not aligned to %u", offset, alignment);
    return block.shared + offset;
}

void sim_require_allocated(const void *pointer, size_t bytes) {
    if (!sim_is_allocated(pointer, bytes))
        sim_fault("%zu bytes at %p are not in one device allocation", bytes, pointer);
}

void *sim_global(const void *pointer, size_t bytes, size_t alignment) {
    if (sim_running->overlaps_earlier && !sim_self->awaited_earlier)
        sim_fault("global memory was touched before await_earlier_kernels");
    sim_require_allocated(pointer, bytes);
    if ((uintptr_t)pointer & (alignment - 1)) sim_fault("%p is not aligned to %zu", pointer, alignment);
    return (void *)pointer;
}

void sim_await_earlier_kernels(void) {
    sim_self->awaited_earlier = true;
}

/* A block starts with all the registers that its launch bounds allow, and none to spare. */
void sim_set_registers(int32_t count, bool raise) {
    int32_t wanted = count - sim_self->registers;
    if (count % 8 || count < 24 || count > 256 || (raise ? wanted < 0 : wanted > 0))
        sim_fault("setmaxnreg cannot %s %d registers to %d", raise ? "raise" : "lower", sim_self->registers,
                  count);
    while (block.spare_registers < wanted) sim_sleep(&block.register_waiters, "setmaxnreg", (uint32_t)count);
    block.spare_registers -= wanted;
    sim_self->registers = count;
    if (!raise) sim_wake(&block.register_waiters);
}
