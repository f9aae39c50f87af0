#include "core/backend.h"

#include <inttypes.h>

#include "core/status.h"

fovea_status fv_check_features(const fv_attention *a, int32_t served, const char *who) {
    uint32_t unserved = a->features & ~(uint32_t)served;
    if (!unserved) return FOVEA_OK;
    return fv_fail(FOVEA_UNSUPPORTED, "%s does not serve %s", who, fv_feature_name(unserved));
}

fovea_status fv_check_workspace(const fovea_executor *on, int64_t needed_bytes) {
    if (!on->workspace || on->workspace_bytes >= (uint64_t)needed_bytes) return FOVEA_OK;
    return fv_fail(FOVEA_INVALID_ARGUMENT,
                   "on.workspace_bytes is %" PRIu64 "; this call's plan needs %" PRId64, on->workspace_bytes,
                   needed_bytes);
}
