/* The parts of attention's validation that concern key lists. */
#ifndef FOVEA_CORE_VALIDATE_LISTS_H
#define FOVEA_CORE_VALIDATE_LISTS_H

#include "core/problem.h"

/* Sets a->lists, once the heads and q_seqs are known. `entries` and `counts` were read from `given`. */
fovea_status fv_read_lists(const fovea_key_lists *given, const fv_view *entries, const fv_view *counts,
                           fv_attention *a);

/* For a call with FOVEA_WHOLE_CACHE: the first sets a->kv_seqs, and the second takes the finished problem. */
fovea_status fv_read_whole_cache(const fovea_sequences *given, fv_attention *a);
fovea_status fv_check_whole_cache(const fv_attention *a);

#endif
