/* From the caller's arguments, in this version's layout, to the problems that back ends receive. No
 * array is read here: see contents.h. */
#ifndef FOVEA_CORE_VALIDATE_VALIDATE_H
#define FOVEA_CORE_VALIDATE_VALIDATE_H

#include "core/problem.h"

/* Covers everything but what args->append and args->second_cache point at. */
fovea_status fv_validate_attention(const fovea_attention_args *args, bool planning, fv_attention *problem);
/* The problem of the same queries and outputs on the second cache alone, without the sinks. `first` came from
 * `args`, and `cache` is args->second_cache in this version's layout. */
fovea_status fv_validate_second_cache(const fovea_attention_args *args, const fv_attention *first,
                                      const fovea_second_cache *cache, bool planning, fv_attention *second);
/* `forward` is args->forward, in this version's layout. */
fovea_status fv_validate_backward(const fovea_backward_args *args, const fovea_attention_args *forward,
                                  bool planning, fv_backward *problem);
fovea_status fv_validate_append(const fovea_append_args *args, bool planning, fv_append *problem);
fovea_status fv_validate_merge(const fovea_merge_args *args, fv_merge *problem);
fovea_status fv_validate_quantize(const fovea_quantize_args *args, fv_quantize *problem);

#endif
