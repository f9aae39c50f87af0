/* ggml's FLASH_ATTN_EXT as a call of fovea_attention. */
#ifndef FOVEA_GGML_ATTENTION_H
#define FOVEA_GGML_ATTENTION_H

#include "fovea.h"
#include "ggml.h"
#include "scratch.h"

/* Reads no array, so the operation's tensors need not have memory yet. */
bool fv_ggml_serves(const struct ggml_tensor *op);

/* Computes an operation that fv_ggml_serves, and says why on the standard error stream if that fails. */
enum ggml_status fv_ggml_attend(const struct ggml_tensor *op, int threads, fv_scratch *scratch);

#endif
