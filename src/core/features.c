#include "core/features.h"

const char *fv_feature_name(uint32_t features) {
    switch (features & -features) {
    case FEATURE_WINDOW_LEFT: return "window_left";
    case FEATURE_WINDOW_RIGHT: return "causality or window_right";
    case FEATURE_CHUNK: return "chunk";
    case FEATURE_ROW_RANGES: return "row_starts or row_ends";
    case FEATURE_MASK: return "mask";
    case FEATURE_TREE_MASK: return "a tree mask";
    case FEATURE_BLOCK_LISTS: return "key lists for blocks of queries";
    case FEATURE_QUERY_LISTS: return "a key list for each query";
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
    case FEATURE_WHOLE_CACHE: return "FOVEA_WHOLE_CACHE";
    case FEATURE_SECOND_CACHE: return "second_cache";
    case FEATURE_DROPOUT: return "dropout";
    case FEATURE_D_BIAS: return "d_bias";
    default: return "one of the call's options";
    }
}
