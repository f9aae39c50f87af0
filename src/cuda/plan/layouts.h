/* Which layouts the matrix kernels can address, and how to restate those that they cannot. */
#ifndef FOVEA_CUDA_PLAN_LAYOUTS_H
#define FOVEA_CUDA_PLAN_LAYOUTS_H

#include "core/problem.h"
#include "cuda/shared/variant.h"

enum { ROW_ALIGNMENT = 16 }; /* bytes: what TMA and cp.async ask of every row */

/* As Q, K or V, with contiguous channels. */
bool fv_is_loadable(const fv_view *view);

/* Hopper's 8-bit kernels also take a V whose keys are contiguous, if each block of them is one box that
 * starts at an aligned address. */
bool fv_is_loadable_by_keys(const fv_attention *a, const fv_variant *kernel);

/* tile/output.h stores up to four channels, and eight bytes, at a time. */
bool fv_is_storable(const fv_view *view);

/* kernels/hopper/staging.h stores a warp's 16 rows as one box of whole queries. */
bool fv_is_stageable(const fv_attention *a, const fv_variant *kernel, int32_t pack);

/* Gives a view contiguous strides, and returns its elements. Broadcast axes stay broadcast. */
int64_t fv_make_contiguous(fv_view *view);

/* Absorbed MLA gives V as the first channels of K. Restated with q_v, its rows are loaded once. */
void fv_separate_latent(fv_attention *a);

#endif
