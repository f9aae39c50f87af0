/* ggml says all about visibility in one fp16 tensor that is added to the scores. Adding it costs time for
 * every key, hidden or not, while Fovea skips the keys that a range or a boolean mask hides. */
#ifndef FOVEA_GGML_MASK_H
#define FOVEA_GGML_MASK_H

#include <stdbool.h>

#include "fovea.h"
#include "scratch.h"

/* Replaces args->bias with the cheapest options that mean the same: each query's range of keys; a boolean
 * mask too, if a range holds anything but zeros; and the bias itself, if it has entries other than 0 and
 * -inf. The bias's keys must be adjacent. False if memory is short. */
bool fv_ggml_simplify_mask(fovea_attention_args *args, fv_scratch *scratch);

#endif
