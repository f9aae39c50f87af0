/* The table of kernels, as the host sees it. */
#ifndef FOVEA_CUDA_SHARED_VARIANT_H
#define FOVEA_CUDA_SHARED_VARIANT_H

#include "core/features.h"
#include "fovea.h"

typedef enum {
#define VARIANT(name, ...) KERNEL_##name,
#include "cuda/shared/variants.def"
#undef VARIANT
    KERNEL_COUNT
} fv_kernel;

/* Which parameters an attention kernel takes and how it is launched. Macros, so that #if sees them. */
#define FAMILY_NONE 0 /* not an attention kernel */
#define FAMILY_HOPPER 1
#define FAMILY_PORTABLE 2
#define FAMILY_PLAIN 3
#define FAMILY_HOPPER_F32 4 /* wgmma within the portable kernel */
#define FAMILY_SHORT 5      /* this and the next two are the direct kernels */
#define FAMILY_HOPPER_SHORT 6
#define FAMILY_STEP 7
#define FAMILY_NARROW 8 /* decodes from caches of 8 or 4 bits; a worker is a warp */
#define FAMILY_LIMIT 9

#define PASS_FORWARD 1
#define PASS_BACKWARD 2         /* holds keys, and gives dq, dk and dv */
#define PASS_BACKWARD_KEYS 3    /* holds keys, and gives dk and dv */
#define PASS_BACKWARD_QUERIES 4 /* holds queries, and gives dq */
#define PASS_BACKWARD_BIAS 5    /* gives d_bias */

/* The sets of features that forward kernels serve. */
enum {
    REQUIRED_FEATURES = FEATURE_LATENT | FEATURE_QUERY_LISTS, /* by any kernel but `plain` that serves them */
    BASIC_FEATURES = BAND_FEATURES | FEATURE_ROW_RANGES | FEATURE_MASK | FEATURE_TREE_MASK | FEATURE_LSE |
                     FEATURE_SINKS | FEATURE_OUT_SCALES | FEATURE_PAGES,
    /* Without an exponential, the sum of a row's weights is too coarse to be reported. */
    LINEAR_FEATURES = BASIC_FEATURES & ~FEATURE_LSE,
    /* Without the bias, whose loads take many registers. */
    CAPPED_FEATURES = BASIC_FEATURES | FEATURE_SOFTCAP | FEATURE_ALIBI | FEATURE_ODD_SCALE | FEATURE_ROW_MAX,
    SCORED_8BIT_FEATURES = CAPPED_FEATURES | FEATURE_BIAS,
    SCORED_FEATURES = SCORED_8BIT_FEATURES | FEATURE_DROPOUT,
    DROPOUT_FEATURES = BASIC_FEATURES | FEATURE_DROPOUT,
    BIASED_FEATURES = BASIC_FEATURES | FEATURE_BIAS,
    BIASED_DROPOUT_FEATURES = BIASED_FEATURES | FEATURE_DROPOUT,
    LISTED_FEATURES = BASIC_FEATURES | FEATURE_BLOCK_LISTS,
    SCORED_LISTED_FEATURES = SCORED_FEATURES | FEATURE_BLOCK_LISTS,
    LATENT_FEATURES = SCORED_FEATURES | FEATURE_LATENT,
    DECODING_FEATURES = SCORED_FEATURES | FEATURE_SCALED_CACHE,
    DECODING_LISTED_FEATURES = DECODING_FEATURES | FEATURE_BLOCK_LISTS,
    DECODING_LATENT_FEATURES = DECODING_FEATURES | FEATURE_LATENT,
    NARROW_FEATURES = DECODING_FEATURES & ~FEATURE_DROPOUT,
    UNPACKING_FEATURES = CAPPED_FEATURES | FEATURE_SCALED_CACHE,
    UNPACKING_LATENT_FEATURES = UNPACKING_FEATURES | FEATURE_LATENT,
    TOP_K_FEATURES = SCORED_FEATURES | FEATURE_QUERY_LISTS | FEATURE_WHOLE_CACHE,
    TOP_K_LATENT_FEATURES = TOP_K_FEATURES | FEATURE_LATENT,
    TOP_K_DECODING_FEATURES = TOP_K_FEATURES | FEATURE_SCALED_CACHE,
    TOP_K_DECODING_LATENT_FEATURES = TOP_K_DECODING_FEATURES | FEATURE_LATENT,
    /* Hopper's consumers learn only whether a listed key is visible, and not which key it is. */
    HOPPER_TOP_K_FEATURES = TOP_K_LATENT_FEATURES & ~(FEATURE_MASK | FEATURE_TREE_MASK | FEATURE_ALIBI |
                                                      FEATURE_BIAS | FEATURE_DROPOUT),
    UNPACKING_TOP_K_FEATURES = HOPPER_TOP_K_FEATURES | FEATURE_SCALED_CACHE,
    DIRECT_FEATURES =
        WINDOW_FEATURES | FEATURE_MASK | FEATURE_BIAS | FEATURE_LSE | FEATURE_SINKS | FEATURE_OUT_SCALES,
    SHORT_FEATURES = DIRECT_FEATURES | FEATURE_DROPOUT,
    STEP_FEATURES = DIRECT_FEATURES | FEATURE_PAGES,
    PLAIN_FEATURES =
        LATENT_FEATURES | FEATURE_EXTREME_CAP | FEATURE_SCALED_CACHE | LIST_FEATURES | FEATURE_WHOLE_CACHE
};

/* Those of backward kernels. Sinks and d_bias are other kernels' work, and ask nothing more of these. */
enum {
    BACKWARD_BASIC_FEATURES = BAND_FEATURES | FEATURE_ROW_RANGES | FEATURE_MASK | FEATURE_TREE_MASK |
                              FEATURE_SINKS | FEATURE_BLOCK_LISTS,
    BACKWARD_SCORED_FEATURES = BACKWARD_BASIC_FEATURES | FEATURE_SOFTCAP | FEATURE_ALIBI | FEATURE_BIAS |
                               FEATURE_ODD_SCALE | FEATURE_DROPOUT | FEATURE_D_BIAS,
    BACKWARD_NO_DROPOUT_FEATURES = BACKWARD_SCORED_FEATURES & ~FEATURE_DROPOUT,
    BACKWARD_PLAIN_FEATURES = BACKWARD_SCORED_FEATURES | FEATURE_EXTREME_CAP | LIST_FEATURES
};

/* As a row's k_type: it takes every problem whose K is of TYPES_8_BIT, whatever the types of Q and V. */
#define ANY_8_BIT 0x100

/* As that of a narrow row: it takes only problems whose K and V are both of TYPES_4_BIT. */
#define ANY_4_BIT 0x200

/* As a row's scale_keys: no block is a multiple of it, so a sequence must have one factor for each head. */
#define WHOLE_SEQUENCE INT32_MAX

/* A row of variants.def. A field that a row omits is 0. */
typedef struct {
    const char *name;
    int32_t family, pass;
    /* The compute capabilities that run it, as 10 * major + minor; 0 leaves a side open. A row for
     * exactly 90 is built for sm_90a. */
    int32_t min_arch, max_arch;
    int32_t threads;   /* per block */
    int32_t shared_kb; /* dynamic shared memory per block */
    int32_t resident;  /* blocks that fit one multiprocessor, for a persistent grid */

    int32_t q_type, k_type, v_type;
    int32_t dim, dim_v; /* the widest heads that it takes */
    int32_t rows, keys; /* a tile's query rows, and keys per step */
    int32_t strips;     /* of 16 keys, that a warp of a portable backward kernel holds */
    int32_t scale_keys; /* blocks of K's and V's scales must be multiples of this; 0 takes any */
    int32_t linear;     /* 1 if its exponential is linear between powers of two; see hopper/bytes/weights.h */
    int32_t features;   /* those that it serves */
    int32_t streams_bias; /* it takes only problems whose bias can be brought to shared memory */
    int32_t decodes;      /* it reads scaled caches of any type into its own; see portable/decoding.h */
    int32_t widens;       /* it takes 16-bit queries on an 8-bit cache; see hopper/pipeline/widening.h */
    int32_t row_scales;   /* and those with a scale for each token; see hopper/pipeline/row_scales.h */
    int32_t unpacks;      /* it takes them on wide heads, with row scales; see hopper/pipeline/unpacking.h */
} fv_variant;

extern const fv_variant fv_variants[];

/* The workers in one thread block of a persistent grid. */
static inline int32_t fv_block_workers(const fv_variant *v) {
    return v->family == FAMILY_NARROW ? v->threads / 32 : 1;
}

typedef struct {
    int32_t threads, shared_bytes;
} fv_block_size;

static inline fv_block_size fv_whole_block(fv_kernel kernel) {
    fv_block_size size = {fv_variants[kernel].threads, fv_variants[kernel].shared_kb * 1024};
    return size;
}

#endif
