/* Products of fp32 matrices on the tensor cores, from sm_80.
 *
 * An element x is its first 11 bits, which TF32 holds, and a rest of at most 2^-10 x. Then
 *
 *     a b = head(a) head(b) + a rest(b) + rest(a) b,
 *
 * short of 2^-20. The last two terms are so small that BF16 is enough for their factors, and one BF16 product
 * takes both. That is two instructions for 8 terms, where three TF32 or six BF16 products take three. Both
 * types have fp32's exponents, so nothing needs a scale. The error of a term is about 1e-6 of it, if its
 * factors are above 1e-35.
 *
 * The tensor cores round their sums towards zero, which loses up to 1e-7 at every instruction. Keep a sum in
 * their accumulator for a few hundred terms at most, and add such sums with ordinary additions. */
#ifndef FOVEA_CUDA_TILE_SPLIT_F32_H
#define FOVEA_CUDA_TILE_SPLIT_F32_H

#include "ptx/convert.h"
#include "ptx/mma.h"

/* A lane's part of A (16x8): rows g and g + 8 of column c, then of column c + 4, where g = lane / 4 and
 * c = lane % 4. load_matrix_x4 delivers them from rows of 32 bytes. */
typedef struct {
    uint32_t heads[4], pairs[4];
} split_left;

/* A lane's part of B (8x8): rows c and c + 4 of column g. */
typedef struct {
    uint32_t heads[2], pairs[2];
} split_right;

/* Cutting, unlike rounding, cannot overflow. */
INLINE uint32_t head_bits(uint32_t bits) {
    return bits & ~0x1fffu;
}

/* An infinity or NaN acts through the head alone, or it would meet a rest of zero and give NaN. */
INLINE uint32_t pair_with_rest(uint32_t bits, bool rest_first) {
    float x = bits_float(bits), rest = x - bits_float(head_bits(bits));
    return finite_bf16_pair(rest_first ? pack_pair(FOVEA_BF16, rest, x) : pack_pair(FOVEA_BF16, x, rest));
}

INLINE split_left split_left_words(const uint32_t *bits) {
    split_left a;
    FOR_UNROLLED (i, 4) {
        a.heads[i] = head_bits(bits[i]);
        a.pairs[i] = pair_with_rest(bits[i], true);
    }
    return a;
}

/* From the four registers that hold 8 columns of an earlier product (tile/fragment.h). The lane's elements
 * of B must then be those of rows 2 c and 2 c + 1. */
INLINE split_left split_accumulators(const float *x) {
    uint32_t bits[4] = {float_bits(x[0]), float_bits(x[2]), float_bits(x[1]), float_bits(x[3])};
    return split_left_words(bits);
}

INLINE split_right split_right_words(uint32_t first, uint32_t second) {
    split_right b = {{head_bits(first), head_bits(second)},
                     {pair_with_rest(first, false), pair_with_rest(second, false)}};
    return b;
}

/* D (16x8) += A B. The heads come first, so that an infinite sum is there before the rests can overflow. */
INLINE void multiply_split(float *d, const split_left *a, const split_right *b) {
    mma_16x8x8_tf32(d, a->heads, b->heads[0], b->heads[1]);
    mma_16x8x16(FOVEA_BF16, d, a->pairs, b->pairs[0], b->pairs[1]);
}

#endif
