/* The forward pass for fp32 on mma.sync. Q, K and V stay as they are in shared memory, and a warp splits what
 * it reads (tile/split_f32.h). The tensor cores sum at most 32 terms at a time.
 *
 * A warp has one or two strips of 16 rows, which share each fragment of K and V. Arrays are
 * [strip][register].
 */
#ifndef FOVEA_CUDA_TILE_FLOATS_H
#define FOVEA_CUDA_TILE_FLOATS_H

#include "cuda/tile/softmax.h"
#include "cuda/tile/split_f32.h"
#include "ptx/memory.h"

enum { MOST_FLOAT_STRIPS = 2, MOST_FLOAT_KEYS = 32 };

/* Rows in shared memory, in lines of 32 channels whose 16-byte chunks are swizzled by the row. */
typedef struct {
    uint32_t address;          /* of the first that the lane loads */
    int row_bytes, line_bytes; /* from one to the next */
} float_rows;

/* Sums over `channels`, in whole lines. The addresses are those for load_matrix_x4, as with 16-bit elements.
 */
INLINE void multiply_float_keys(float *scores, int strips, int keys, int32_t channels, float_rows q,
                                float_rows k) {
    FOR_UNROLLED (i, strips * keys / 2) scores[i] = 0;
    NO_UNROLL for (int32_t line = 0; 32 * line < channels; line++) {
        float sums[MOST_FLOAT_STRIPS * MOST_FLOAT_KEYS / 2] = {0};
        FOR_UNROLLED (slice, 4) {
            uint32_t words[4];
            split_left a[MOST_FLOAT_STRIPS];
            FOR_UNROLLED (strip, strips) {
                load_matrix_x4(words,
                               (q.address ^ 32 * slice) + line * q.line_bytes + strip * 16 * q.row_bytes);
                a[strip] = split_left_words(words);
            }
            FOR_UNROLLED (n, keys / 16) {
                load_matrix_x4(words, (k.address ^ 32 * slice) + line * k.line_bytes + n * 16 * k.row_bytes);
                FOR_UNROLLED (half, 2) {
                    split_right b = split_right_words(words[2 * half], words[2 * half + 1]);
                    FOR_UNROLLED (strip, strips)
                        multiply_split(sums + strip * keys / 2 + 8 * n + 4 * half, &a[strip], &b);
                }
            }
        }
        FOR_UNROLLED (i, strips * keys / 2) scores[i] += sums[i];
    }
}

/* The textbook's online softmax, since the shortcuts of tile/softmax.h round more than fp32 may, and would
 * save little beside these products. The weights are fp32 too. */
INLINE void weigh_floats(softmax_rows *rows, uint32_t *weights, const float *scores, int keys, float rate,
                         float *out, int columns) {
    float factor[2], shift[2], sum[2] = {0, 0};
    FOR_UNROLLED (r, 2) {
        float largest = fmaxf(largest_score(scores, keys, r), rows->reference[r]);
        factor[r] = move_reference(rows, r, largest, rate);
        shift[r] = largest == -INFINITY ? 0 : largest;
    }
    FOR_UNROLLED (i, keys / 2) {
        float weight = fast_exp2((scores[i] - shift[row_of(i)]) * rate);
        sum[row_of(i)] += weight;
        weights[i] = float_bits(weight);
    }
    FOR_UNROLLED (r, 2) rows->sum[r] = fmaf(rows->sum[r], factor[r], sum[r]);
    if (any_lane(factor[0] != 1 || factor[1] != 1)) scale_rows(out, columns, factor);
}

/* Where a lane's first element of V is, for multiply_float_values. */
INLINE uint32_t first_float_value(int row_bytes) {
    return (uint32_t)(lane_column() * row_bytes + (lane_index() / 4 * 4 ^ lane_column() * 16));
}

/* Of wide rows, it leaves out the lines that start at column `used` or later. */
INLINE void multiply_float_values(float *out, int strips, int keys, int columns, int32_t used,
                                  const uint32_t *weights, float_rows v) {
    split_left a[MOST_FLOAT_STRIPS][MOST_FLOAT_KEYS / 8];
    FOR_UNROLLED (strip, strips)
        FOR_UNROLLED (step, keys / 8) {
            float x[4];
            FOR_UNROLLED (i, 4) x[i] = bits_float(weights[strip * keys / 2 + 4 * step + i]);
            a[strip][step] = split_accumulators(x);
        }

    FOR_UNROLLED (n, columns / 8) {
        if (columns > 64 && n % 4 == 0 && 8 * n >= used) break;
        float sums[MOST_FLOAT_STRIPS][4] = {{0}};
        FOR_UNROLLED (step, keys / 8) {
            uint32_t words[2];
            FOR_UNROLLED (i, 2)
                words[i] = load_shared_32((v.address ^ (n % 4 * 32 + 16 * i)) + n / 4 * v.line_bytes +
                                          (8 * step + i) * v.row_bytes);
            split_right b = split_right_words(words[0], words[1]);
            FOR_UNROLLED (strip, strips) multiply_split(sums[strip], &a[strip][step], &b);
        }
        FOR_UNROLLED (strip, strips)
            FOR_UNROLLED (i, 4) out[strip * columns / 2 + 4 * n + i] += sums[strip][i];
    }
}

#endif
