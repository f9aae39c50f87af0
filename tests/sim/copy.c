/* cp.async. The destination is NaN from the copy's issue until the wait that covers it. */
#include <string.h>

#include "machine.h"

enum { CHUNK = 16, IN_FLIGHT = 256 };

typedef struct {
    void *to;
    const void *from;
    size_t bytes;
} pending_copy;

static pending_copy copies[MAX_THREADS][IN_FLIGHT];

static void land(const pending_copy *copy) {
    memset(copy->to, 0, CHUNK);
    if (copy->bytes) memcpy(copy->to, copy->from, copy->bytes);
}

void sim_copy_async(uint32_t to, const void *from, size_t bytes) {
    pending_copy copy = {sim_shared(to, CHUNK, CHUNK), bytes ? sim_global(from, bytes, CHUNK) : NULL, bytes};
    if (sim_running->arch < 80) {
        land(&copy);
        return;
    }
    memset(copy.to, NAN_BYTE, CHUNK);
    copies[sim_self->index][pipeline_issue(&sim_self->copies, IN_FLIGHT)] = copy;
}

void sim_copy_commit(void) {
    pipeline_commit(&sim_self->copies);
}

void sim_copy_wait(int32_t pending) {
    sim_pipeline *pipeline = &sim_self->copies;
    if (sim_running->injection == INJECT_NO_COPY_WAIT) pending++;
    for (uint32_t due = pipeline_due(pipeline, pending); pipeline->completed < due; pipeline->completed++)
        land(&copies[sim_self->index][pipeline->completed % IN_FLIGHT]);
}
