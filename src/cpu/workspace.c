#include "cpu/workspace.h"

#include <inttypes.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "core/status.h"
#include "cpu/layout.h"

typedef struct {
    uint64_t bytes;
    char memory[];
} allocation;

/* The latest allocation is kept for the next call. malloc would return it to the system, and faulting its
 * pages in again can add a third to a call's time. Calls that need more than this are long enough not to
 * notice. */
enum { LARGEST_SPARE = 256 << 20 };
static allocation *_Atomic spare;

uint64_t fv_workspace_bytes(int64_t bytes) {
    return (uint64_t)bytes + CACHE_LINE;
}

static fovea_status run_aligned(fv_work work, void *closure, char *memory) {
    return work(closure, memory + -(uintptr_t)memory % CACHE_LINE);
}

fovea_status fv_with_workspace(const fovea_executor *on, int64_t bytes, fv_work work, void *closure) {
    uint64_t needed = fv_workspace_bytes(bytes);
    TRY(fv_check_workspace(on, (int64_t)needed));
    if (on->workspace) return run_aligned(work, closure, on->workspace);
    allocation *own = atomic_exchange(&spare, NULL);
    if (!own || own->bytes < needed) {
        free(own);
        own = malloc(sizeof *own + needed);
        if (!own)
            return fv_fail(FOVEA_OUT_OF_MEMORY, "cannot allocate a workspace of %" PRIu64 " bytes", needed);
        own->bytes = needed;
    }
    fovea_status status = run_aligned(work, closure, own->memory);
    free(own->bytes <= LARGEST_SPARE ? atomic_exchange(&spare, own) : own);
    return status;
}

__attribute__((destructor)) static void free_spare(void) {
    free(atomic_exchange(&spare, NULL));
}
