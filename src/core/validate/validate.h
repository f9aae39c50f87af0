/* From the caller's arguments, in this version's layout, to the problems that back ends receive. No
 * array is read here: see contents.h. */
#ifndef FOVEA_CORE_VALIDATE_VALIDATE_H
#define FOVEA_CORE_VALIDATE_VALIDATE_H

#include "core/problem.h"

/* Covers everything but args->append. */
fovea_status fv_validate_attention(const fovea_attention_args *args, bool planning, fv_attention *problem);
/* `forward` is args->forward, in this version's layout. */
fovea_status fv_validate_backward(const fovea_backward_args *args, const fovea_attention_args *forward,
                                  bool planning, fv_backward *problem);
fovea_status fv_validate_append(const fovea_append_args *args, bool planning, fv_append *problem);
fovea_status fv_validate_merge(const fovea_merge_args *args, fv_merge *problem);
fovea_status fv_validate_quantize(const fovea_quantize_args *args, fv_quantize *problem);

#endif
