/* A block's two kinds of barrier: the 16 named ones, and those in shared memory (mbarrier). */
#include <string.h>

#include "machine.h"

enum { MAX_COUNT = (1 << 20) - 1 /* of arrivals, and of bytes in flight */ };

typedef struct {
    int32_t arrived, expected;
    sim_thread *waiters;
} named_barrier;

/* Shared memory holds only a tag that leads here, so that a barrier that was overwritten is noticed. */
typedef struct {
    uint32_t arrivals, missing, parity;
    int32_t bytes; /* expected and not yet delivered; below 0 when a load came first */
    sim_thread *waiters;
} memory_barrier;

static const uint64_t TAG = 0xba221e2000000000u;
static named_barrier named[16];
static memory_barrier barriers[1024];
static uint32_t barrier_count;

static sim_thread *counter_waiters;

void sim_reset_barriers(void) {
    counter_waiters = NULL;
    memset(named, 0, sizeof named);
    barrier_count = 0;
}

static void open_named(named_barrier *barrier) {
    barrier->arrived = 0;
    sim_wake(&barrier->waiters);
}

/* Threads that have returned do not count at the whole block's barrier. */
void sim_open_block_barrier_if_full(void) {
    if (!named[0].expected && named[0].arrived == sim_live_threads()) open_named(&named[0]);
}

/* `threads` is 0 for the whole block. */
void sim_named_barrier(int32_t id, int32_t threads, bool wait) {
    if (id < 0 || id >= (int32_t)COUNT_OF(named) || threads % WARP)
        sim_fault("there is no barrier %d of %d threads", id, threads);
    /* The hardware counts warps, so no lane can arrive twice before another has arrived once. */
    if (threads) sim_rendezvous("bar", NULL, NULL);

    named_barrier *barrier = &named[id];
    if (barrier->arrived && barrier->expected != threads)
        sim_fault("barrier %d is used for both %d and %d threads", id, barrier->expected, threads);
    barrier->expected = threads;
    if (++barrier->arrived == (threads ? threads : sim_live_threads())) {
        open_named(barrier);
        sim_yield();
    } else if (wait) {
        sim_sleep(&barrier->waiters, "named barrier", (uint32_t)id);
    }
    if (threads && !wait) sim_rendezvous("bar", NULL, NULL);
}

static uint32_t shared_offset(uint32_t address) {
    return address - sim_shared_address(sim_shared_memory());
}

static memory_barrier *find_barrier(uint32_t address) {
    uint64_t index = *(const uint64_t *)sim_shared(address, 8, 8) - TAG;
    if (index >= barrier_count)
        sim_fault("shared offset %u holds no initialised barrier", shared_offset(address));
    return &barriers[index];
}

static void end_phase_if_complete(memory_barrier *barrier) {
    if (barrier->missing || barrier->bytes) return;
    barrier->missing = barrier->arrivals;
    barrier->parity ^= 1;
    sim_wake(&barrier->waiters);
}

void sim_barrier_init(uint32_t address, uint32_t arrivals) {
    if (arrivals < 1 || arrivals > MAX_COUNT) sim_fault("a barrier cannot count %u arrivals", arrivals);
    if (barrier_count == COUNT_OF(barriers))
        sim_fault("a block initialised more than %u barriers", barrier_count);
    barriers[barrier_count] = (memory_barrier){.arrivals = arrivals, .missing = arrivals};
    *(uint64_t *)sim_shared(address, 8, 8) = TAG + barrier_count++;
}

void sim_barrier_arrive(uint32_t address, uint32_t expected_bytes) {
    memory_barrier *barrier = find_barrier(address);
    if (!barrier->missing)
        sim_fault("one arrival too many at the barrier at shared offset %u", shared_offset(address));
    if (barrier->bytes + (int64_t)expected_bytes > MAX_COUNT)
        sim_fault("a barrier cannot expect %u bytes", expected_bytes);
    barrier->bytes += (int32_t)expected_bytes;
    barrier->missing--;
    end_phase_if_complete(barrier);
    sim_yield();
}

void sim_barrier_deliver(uint32_t address, uint32_t bytes) {
    memory_barrier *barrier = find_barrier(address);
    barrier->bytes -= (int32_t)bytes;
    end_phase_if_complete(barrier);
}

void sim_barrier_wait(uint32_t address, uint32_t parity) {
    static const char *const reasons[] = {"parity 0 of the barrier at shared offset",
                                          "parity 1 of the barrier at shared offset"};
    memory_barrier *barrier = find_barrier(address);
    if (parity > 1) sim_fault("%u is not a parity", parity);
    /* The injection drops only waits for bytes, which leaves the producer's protocol whole. */
    while (barrier->parity == parity) {
        if (sim_running->injection == INJECT_NO_BARRIER_WAIT && barrier->bytes > 0) return;
        sim_sleep(&barrier->waiters, reasons[parity], shared_offset(address));
    }
}

/* ---- Counters in global memory ---- */

void sim_raise_counter(uint32_t *counter) {
    ++*counter;
    sim_wake(&counter_waiters);
}

/* Thread blocks run one at a time, so a wait for one that has not started is reported as a deadlock. */
void sim_await_counter(const uint32_t *counter, uint32_t count) {
    while (*counter < count) sim_sleep(&counter_waiters, "a counter to reach", count);
    if (*counter > count) sim_fault("turn %u was taken before turn %u", *counter - 1, count);
}
