/* A bit for each option that a call uses.
 *
 * Validation sets the bits. Every kernel and every fast path lists those that it serves, and never those
 * that it does not. An option that somebody forgot there reaches a more general path, or is refused. */
#ifndef FOVEA_CORE_FEATURES_H
#define FOVEA_CORE_FEATURES_H

#include "core/common.h"

enum {
    /* Which keys a query sees. */
    VISIBILITY_FEATURES = 0xff,
    FEATURE_WINDOW_LEFT = 1 << 0,
    FEATURE_WINDOW_RIGHT = 1 << 1, /* causality too */
    FEATURE_CHUNK = 1 << 2,
    FEATURE_ROW_RANGES = 1 << 3,
    FEATURE_MASK = 1 << 4,
    FEATURE_TREE_MASK = 1 << 5,   /* instead of FEATURE_MASK */
    FEATURE_BLOCK_LISTS = 1 << 6, /* key lists, each for more than one query */
    FEATURE_QUERY_LISTS = 1 << 7, /* key lists with a query_block of 1 */

    /* How a product becomes a weight. */
    SCORE_FEATURES = 0xff << 8,
    FEATURE_SOFTCAP = 1 << 8,
    FEATURE_ALIBI = 1 << 9,
    FEATURE_BIAS = 1 << 10,
    FEATURE_ODD_SCALE = 1 << 11,   /* zero, negative or extreme: it fails unit_is_safe */
    FEATURE_EXTREME_CAP = 1 << 12, /* the softcap, or the scale over it, is near an end of fp32's range */

    /* What happens to a finished row. */
    RESULT_FEATURES = 0xff << 16,
    FEATURE_LSE = 1 << 16,
    FEATURE_ROW_MAX = 1 << 17,
    FEATURE_SINKS = 1 << 18,
    FEATURE_OUT_SCALES = 1 << 19, /* out_scale.data */

    /* Where the operands come from. */
    FEATURE_PAGES = 1 << 24,
    FEATURE_LATENT = 1 << 25, /* q_v */
    /* Q has 16 or 32 bits, and there are row scales, or K and V are neither both of Q's type nor, beside 16
     * bits, both of one FP8 type. */
    FEATURE_SCALED_CACHE = 1 << 28,
    FEATURE_WHOLE_CACHE = 1 << 29,  /* only with lists, and never with pages; see find_key */
    FEATURE_SECOND_CACHE = 1 << 30, /* no back end meets it; see second_cache.c */

    /* Training. */
    FEATURE_DROPOUT = 1 << 26,
    FEATURE_D_BIAS = 1 << 27, /* only in a backward problem */

    LIST_FEATURES = FEATURE_BLOCK_LISTS | FEATURE_QUERY_LISTS,
    WINDOW_FEATURES = FEATURE_WINDOW_LEFT | FEATURE_WINDOW_RIGHT,
    /* They follow from positions alone; see band_keys. */
    BAND_FEATURES = WINDOW_FEATURES | FEATURE_CHUNK
};

/* Whether a kernel may keep its scores divided by `unit`, and multiply it back in the exponential. */
INLINE bool unit_is_safe(float unit) {
    return unit >= 0x1p-60f && unit <= 0x1p60f;
}

/* For messages: the option of the lowest bit that is set. */
const char *fv_feature_name(uint32_t features);

#endif
