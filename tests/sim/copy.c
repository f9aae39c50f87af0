/* cp.async. The destination is NaN from the copy's issue until the wait that covers it. */
#include <string.h>

#include "machine.h"

enum { CHUNK = 16, IN_FLIGHT = 256 };

typedef struct {
    void *to;
    const void *from;
} pending_copy;

static pending_copy copies[MAX_THREADS][IN_FLIGHT];

void sim_copy_async(uint32_t to, const void *from, bool wanted) {
    static const uint8_t zeros[CHUNK];
    pending_copy copy = {sim_shared(to, CHUNK, CHUNK), wanted ? sim_global(from, CHUNK, CHUNK) : zeros};
    if (sim_running->arch < 80) {
        memcpy(copy.to, copy.from, CHUNK);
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
    for (uint32_t due = pipeline_due(pipeline, pending); pipeline->completed < due; pipeline->completed++) {
        const pending_copy *copy = &copies[sim_self->index][pipeline->completed % IN_FLIGHT];
        memcpy(copy->to, copy->from, CHUNK);
    }
}
