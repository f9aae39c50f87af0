#include "core/backend.h"

#include <inttypes.h>

#include "core/status.h"

static const char *feature_name(uint32_t feature) {
    switch (feature) {
    case FEATURE_WINDOW_LEFT: return "window_left";
    case FEATURE_WINDOW_RIGHT: return "causality or window_right";
    case FEATURE_CHUNK: return "chunk";
    case FEATURE_ROW_RANGES: return "row_starts or row_ends";
    case FEATURE_MASK: return "mask";
    case FEATURE_TREE_MASK: return "a tree mask";
    case FEATURE_SOFTCAP: return "softcap";
    case FEATURE_ALIBI: return "alibi_slopes";
    case FEATURE_BIAS: return "bias";
    case FEATURE_ODD_SCALE: return "a scale that is zero, negative or extreme";
    case FEATURE_EXTREME_CAP: return "an extreme softcap";
    case FEATURE_LSE: return "lse";
    case FEATURE_ROW_MAX: return "row_max";
    case FEATURE_SINKS: return "sinks";
    case FEATURE_OUT_SCALES: return "out_scale.data";
    case FEATURE_PAGES: return "pages";
    case FEATURE_LATENT: return "q_v";
    case FEATURE_SCALED_CACHE: return "a scaled cache";
    case FEATURE_DROPOUT: return "dropout";
    case FEATURE_D_BIAS: return "d_bias";
    default: return "one of the call's options";
    }
}

fovea_status fv_check_features(const fv_attention *a, int32_t served, const char *who) {
    uint32_t unserved = a->features & ~(uint32_t)served;
    if (!unserved) return FOVEA_OK;
    return fv_fail(FOVEA_UNSUPPORTED, "%s does not serve %s", who, feature_name(unserved & -unserved));
}

fovea_status fv_check_workspace(const fovea_executor *on, int64_t needed_bytes) {
    if (!on->workspace || on->workspace_bytes >= (uint64_t)needed_bytes) return FOVEA_OK;
    return fv_fail(FOVEA_INVALID_ARGUMENT,
                   "on.workspace_bytes is %" PRIu64 "; this call's plan needs %" PRId64, on->workspace_bytes,
                   needed_bytes);
}
