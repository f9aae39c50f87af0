/* Which layouts the matrix kernels can address, and how to restate those that they cannot. */
#ifndef FOVEA_CUDA_PLAN_LAYOUTS_H
#define FOVEA_CUDA_PLAN_LAYOUTS_H

#include "cuda/shared/params.h"
#include "cuda/shared/variant.h"

enum { ROW_ALIGNMENT = 16 }; /* bytes: what TMA and cp.async ask of every row */

enum { OPERAND_COUNT = 4 }; /* Q, K, V and q_v, in the order of enum fovea_operands */

/* `alignment` is a power of two, up to ROW_ALIGNMENT. */
bool fv_rows_are_aligned(const fv_view *view, int64_t alignment);

/* Past the last byte of a view with contiguous channels of whole bytes. */
uintptr_t fv_end_address(const fv_view *view);

/* As Q, K or V, with contiguous channels. */
bool fv_is_loadable(const fv_view *view);

/* The fovea_operands that are present and not loadable. */
uint32_t fv_unloadable_operands(const fv_attention *a);

/* Whether K and V are a cache, which may be far larger than what a call reads and is never copied. */
bool fv_keys_are_cached(const fv_attention *a);

/* Whether K and V need a kernel that decodes them, and kernels/portable/decoding.h can. */
bool fv_cache_is_decodable(const fv_attention *a);

/* Whether kernels/hopper/pipeline/gatherer.h can address K and V, once they are loadable. */
bool fv_cache_is_gatherable(const fv_attention *a);

/* Whether K and V are wide, and kernels/hopper/pipeline/unpacking.h can read them within Q's bound. */
bool fv_cache_is_unpackable(const fv_attention *a);

/* Whether a kernel that widens takes the types of Q, K and V, and their row scales. */
bool fv_cache_is_widenable(const fv_attention *a, const fv_variant *kernel);

/* Hopper's 8-bit kernels also take a V whose keys are contiguous, if each block of them is one box that
 * starts at an aligned address. */
bool fv_is_loadable_by_keys(const fv_attention *a, const fv_variant *kernel);

/* Whether there is a bias that kernels/hopper/pipeline/bias.h can load. */
bool fv_bias_is_streamable(const fv_attention *a, const fv_variant *kernel);

/* Whether it should use the copy engine for that. */
bool fv_bias_is_mappable(const fv_tiled *t);

/* tile/output.h stores up to four channels, and eight bytes, at a time. */
bool fv_is_storable(const fv_view *view);

/* A staged epilogue stores a warp's 16 rows as one box of whole queries. */
bool fv_is_stageable(const fv_attention *a, const fv_variant *kernel, int32_t pack);

/* Gives a view contiguous strides, and returns its elements. Broadcast axes stay broadcast. */
int64_t fv_make_contiguous(fv_view *view);

/* Gives a view the layout of its repacked copy, and returns that copy's bytes. */
int64_t fv_make_loadable(fv_view *view);

/* Turns a loadable 8-bit V into its copy in LAYOUT_ORDERED, without an address. Returns its bytes. */
int64_t fv_make_ordered(fv_view *v);

/* Absorbed MLA gives V as the first channels of K. Restated with q_v, its rows are loaded once. In top-k
 * attention V may also be all of K, which is then left without channels. */
void fv_separate_latent(fv_attention *a);

#endif
