/* The row of variants.def that a kernel is being compiled for, as the macros V_<FIELD>. */
#ifndef FOVEA_CUDA_SHARED_THIS_VARIANT_H
#define FOVEA_CUDA_SHARED_THIS_VARIANT_H

#include "core/problem.h"
#include "cuda/shared/variant.h"

/* A field that the row omits is 0, as it is in fv_variant. */
#ifndef V_FAMILY
#define V_FAMILY 0
#endif
#ifndef V_PASS
#define V_PASS 0
#endif
#ifndef V_MIN_ARCH
#define V_MIN_ARCH 0
#endif
#ifndef V_MAX_ARCH
#define V_MAX_ARCH 0
#endif
#ifndef V_SHARED_KB
#define V_SHARED_KB 0
#endif
#ifndef V_RESIDENT
#define V_RESIDENT 0
#endif
#ifndef V_Q_TYPE
#define V_Q_TYPE 0
#endif
#ifndef V_K_TYPE
#define V_K_TYPE 0
#endif
#ifndef V_V_TYPE
#define V_V_TYPE 0
#endif
#ifndef V_DIM
#define V_DIM 0
#endif
#ifndef V_DIM_V
#define V_DIM_V 0
#endif
#ifndef V_ROWS
#define V_ROWS 0
#endif
#ifndef V_KEYS
#define V_KEYS 0
#endif
#ifndef V_SCALE_KEYS
#define V_SCALE_KEYS 0
#endif
#ifndef V_LINEAR
#define V_LINEAR 0
#endif
#ifndef V_STREAMS_BIAS
#define V_STREAMS_BIAS 0
#endif
#ifndef V_DECODES
#define V_DECODES 0
#endif
#ifndef V_WIDENS
#define V_WIDENS 0
#endif
#ifndef V_ROW_SCALES
#define V_ROW_SCALES 0
#endif
#ifndef V_UNPACKS
#define V_UNPACKS 0
#endif
#ifndef V_FEATURES
#define V_FEATURES 0
#endif

#define V_SERVES(features) ((V_FEATURES & (features)) != 0)
#define V_TOP_K V_SERVES(FEATURE_QUERY_LISTS)
/* A kernel that decodes rounds its weights only once, after it has multiplied them by V's scales. */
#define V_FLOAT_WEIGHTS (V_K_TYPE == FOVEA_F32 || V_DECODES)
#define V_SCORED V_SERVES(SCORE_FEATURES)
#define V_LATENT V_SERVES(FEATURE_LATENT)
#define V_LISTED V_SERVES(FEATURE_BLOCK_LISTS)

/* Whether a problem has one of `features`. In a kernel that serves none of them it is a constant. */
INLINE bool uses(const fv_attention *a, int32_t features) {
    return a->features & (uint32_t)(V_FEATURES & features);
}

/* Whether a problem has block lists. A forward kernel of Hopper's that serves them takes nothing else. */
INLINE bool follows_lists(const fv_attention *a) {
    if (V_FAMILY == FAMILY_HOPPER && V_PASS == PASS_FORWARD) return V_LISTED;
    return RARELY(uses(a, FEATURE_BLOCK_LISTS));
}

#endif
