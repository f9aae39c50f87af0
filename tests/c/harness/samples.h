/* One small, valid call of each operation, uploaded and with device pointers, for cases to spoil. */
#ifndef TESTS_SAMPLES_H
#define TESTS_SAMPLES_H

#include "fovea.h"

/* Two sequences of 5 queries and 40 keys, with 4 heads on 2 of 64 channels, in bf16. */
fovea_attention_args sample_attention(void);

/* Its backward pass, with all gradients of Q, K and V. */
fovea_backward_args sample_backward(void);

/* Five tokens for each of those sequences. */
fovea_append_args sample_append(void);

/* Two groups of one part. */
fovea_merge_args sample_merge(void);

/* Q and K to int8, with a scale for each 32 keys and the mean key. */
fovea_quantize_args sample_quantize(void);

#endif
