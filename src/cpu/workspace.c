#include "cpu/workspace.h"

#include <inttypes.h>
#include <stdlib.h>

#include "core/backend.h"
#include "core/status.h"
#include "cpu/layout.h"

uint64_t fv_workspace_bytes(int64_t bytes) {
    return (uint64_t)bytes + CACHE_LINE;
}

fovea_status fv_with_workspace(const fovea_executor *on, int64_t bytes, fv_work work, void *closure) {
    uint64_t needed = fv_workspace_bytes(bytes);
    TRY(fv_check_workspace(on, (int64_t)needed));
    char *memory = on->workspace ? on->workspace : malloc(needed);
    if (!memory)
        return fv_fail(FOVEA_OUT_OF_MEMORY, "cannot allocate a workspace of %" PRIu64 " bytes", needed);
    work(closure, memory + -(uintptr_t)memory % CACHE_LINE);
    if (!on->workspace) free(memory);
    return FOVEA_OK;
}
