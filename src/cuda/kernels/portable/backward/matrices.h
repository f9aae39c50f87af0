/* Matrices of the kernel's type in shared memory: copying rows to them, and a warp's products of them.
 *
 * Each row is followed by 16 spare bytes. That puts the 8 rows of a matrix load in different banks, and
 * leaves every address a constant away from the lane's first. */
#ifndef FOVEA_CUDA_KERNELS_PORTABLE_BACKWARD_MATRICES_H
#define FOVEA_CUDA_KERNELS_PORTABLE_BACKWARD_MATRICES_H

#include "cuda/kernels/kernel.h"

#include "core/rules/sequence.h"
#include "cuda/tile/fragment.h"
#include "cuda/tile/split_f32.h"
#include "ptx/memory.h"

enum {
    IS_F32 = V_Q_TYPE == FOVEA_F32,
    ELEMENT_BYTES = IS_F32 ? 4 : 2,
    SLICE = 32 / ELEMENT_BYTES, /* terms of a sum that one instruction takes */
    MOST_STRIPS = 2             /* of 16 rows, in one product */
};

#define PITCH_OF(columns) ((columns)*ELEMENT_BYTES + 16)

/* ---- Copies ---- */

/* Rows of one head of a sequence. Those outside `live` are not read, and arrive as zeros. */
typedef struct {
    fv_span span;
    fv_interval live;
    int32_t first, head;
} token_rows;

/* The whole thread block copies `count` rows of `columns` channels from `channel` on, with zeros past the
 * last. */
INLINE void copy_tokens(const void *matrix, const fv_view *view, token_rows rows, int count, int32_t channel,
                        int columns) {
    const int row_bytes = columns * ELEMENT_BYTES, lanes = row_bytes % 128 ? 4 : 8,
              pass_rows = V_THREADS / lanes;
    int32_t row = (int32_t)((uint32_t)thread_index() / lanes), byte = thread_index() & (lanes - 1);
    byte *= 16;
    int64_t offset =
        row_offset(view, rows.span.entry, rows.span.first + rows.first + row, rows.head) + channel;
    uintptr_t from = (uintptr_t)view->data + (uintptr_t)(offset * ELEMENT_BYTES + byte);
    uint32_t to = shared_address(matrix) + (uint32_t)(row * PITCH_OF(columns) + byte);
    int32_t bytes_left = (view->shape[CHANNEL] - channel) * ELEMENT_BYTES - byte;
    FOR_UNROLLED (i, ceil_div(count, pass_rows)) {
        if (count % pass_rows && row + i * pass_rows >= count) break;
        int32_t token = rows.first + row + i * pass_rows;
        bool live = token >= rows.live.begin && token < rows.live.end;
        FOR_UNROLLED (line, row_bytes / (16 * lanes))
            copy_async_16(to + i * pass_rows * PITCH_OF(columns) + 16 * lanes * line,
                          (const void *)(from + (uintptr_t)(16 * lanes * line)),
                          live && 16 * lanes * line < bytes_left);
        from += (uintptr_t)view->stride[TOKEN] * (uintptr_t)(pass_rows * ELEMENT_BYTES);
    }
}

/* ---- Operands ---- */

typedef enum { LEFT, RIGHT } operand_side;

/* Whether a product sums over the columns of the stored matrix, as Q K does, or over its rows. */
typedef enum { OVER_COLUMNS, OVER_ROWS } summed_axis;

typedef struct {
    uint32_t address; /* the lane's first */
    int pitch;
    summed_axis axis;
    const uint32_t *words; /* if not null, a left operand in registers instead: see pack_strip */
} operand;

/* In fp32, a product's accumulators are the next one's left operand with their columns in another order; see
 * split_accumulators. store_strip writes that order, and this is where it puts column `index` of 8. */
INLINE int32_t stored_column(int32_t index) {
    return index / 2 + index % 2 * 4;
}

/* The part of a matrix from `row` and `column` on. A left operand that is summed OVER_ROWS, or that meets a
 * right one which is, comes from store_strip. */
INLINE operand find_operand(const void *matrix, int pitch, int32_t row, int32_t column, operand_side side,
                            summed_axis axis) {
    int32_t lane = lane_index();
    if (IS_F32 && axis == OVER_ROWS) {
        row += lane_column();
        column += side == LEFT ? stored_column(lane / 4) : lane / 4;
    } else if ((side == LEFT) == (axis == OVER_COLUMNS)) {
        row += lane % 16;
        column += lane / 16 * (SLICE / 2);
    } else {
        row += lane % 8 + lane / 16 * 8;
        column += lane / 8 % 2 * (SLICE / 2);
    }
    operand found = {shared_address(matrix) + (uint32_t)(row * pitch + column * ELEMENT_BYTES), pitch, axis,
                     NULL};
    return found;
}

INLINE operand register_operand(const uint32_t *words) {
    operand held = {0, 0, OVER_COLUMNS, words};
    return held;
}

/* The same, from `count` rows or columns of the product further on. */
INLINE operand skip_lines(operand x, int32_t count) {
    x.address += (uint32_t)(count * (x.axis == OVER_COLUMNS ? x.pitch : (int)ELEMENT_BYTES));
    return x;
}

/* One slice of the first 16 rows or columns. */
INLINE void load_fragment(uint32_t *words, operand x, operand_side side, int slice) {
    if (x.axis == OVER_COLUMNS) {
        load_matrix_x4(words, x.address + 32 * slice);
    } else if (!IS_F32) {
        load_matrix_x4_transposed(words, x.address + slice * SLICE * x.pitch);
    } else {
        FOR_UNROLLED (i, 4) {
            int term = side == LEFT ? i / 2 : i % 2, half = side == LEFT ? i % 2 : i / 2;
            words[i] = load_shared_32(x.address + (slice * SLICE + term) * x.pitch + 32 * half);
        }
    }
}

/* A strip's accumulators as a left operand, of columns / SLICE * 4 words. */
INLINE void pack_strip(uint32_t *words, const float *x, int columns) {
    FOR_UNROLLED (i, columns / SLICE * 4)
        words[i] = IS_F32 ? float_bits(x[i / 4 * 4 + i % 2 * 2 + i / 2 % 2])
                          : pack_pair(V_Q_TYPE, x[2 * i], x[2 * i + 1]);
}

/* Stores those words at `row` and `column` of a matrix. */
INLINE void store_strip(void *matrix, int pitch, int32_t row, int32_t column, const uint32_t *words,
                        int columns) {
    uint32_t first = shared_address(matrix) +
                     (uint32_t)(lane_row(row, 0) * pitch + column * ELEMENT_BYTES + lane_index() % 4 * 4);
    FOR_UNROLLED (i, columns / SLICE * 4) store_shared_32(first + i % 2 * 8 * pitch + i / 2 * 16, words[i]);
}

/* ---- Products ---- */

INLINE void clear_sums(float *sums, int count) {
    FOR_UNROLLED (i, count) sums[i] = 0;
}

/* Adds a product of `depth` terms to `strips` strips of `columns` columns, which follow each other in `sums`.
 */
INLINE void multiply(float *sums, int strips, int columns, int depth, operand left, operand right) {
    FOR_UNROLLED (slice, depth / SLICE) {
        uint32_t a[MOST_STRIPS][4], b[4];
        split_left split_a[MOST_STRIPS];
        FOR_UNROLLED (strip, strips) {
            if (left.pitch) {
                load_fragment(a[strip], skip_lines(left, 16 * strip), LEFT, slice);
            } else {
                FOR_UNROLLED (i, 4) a[strip][i] = left.words[(strip * depth / SLICE + slice) * 4 + i];
            }
            if (IS_F32) split_a[strip] = split_left_words(a[strip]);
        }
        FOR_UNROLLED (n, columns / 16) {
            load_fragment(b, skip_lines(right, 16 * n), RIGHT, slice);
            FOR_UNROLLED (half, 2) {
                float *d = sums + 8 * n + 4 * half;
                if (IS_F32) {
                    split_right split_b = split_right_words(b[2 * half], b[2 * half + 1]);
                    FOR_UNROLLED (strip, strips)
                        multiply_split(d + strip * columns / 2, &split_a[strip], &split_b);
                } else {
                    FOR_UNROLLED (strip, strips)
                        mma_16x8x16(V_Q_TYPE, d + strip * columns / 2, a[strip], b[2 * half],
                                    b[2 * half + 1]);
                }
            }
        }
    }
}

/* The same, for sums that grow over many steps. The tensor cores truncate, which fp32's bound cannot bear. */
INLINE void accumulate(float *sums, int strips, int columns, int depth, operand left, operand right) {
    enum { GROUP = 32 }; /* columns */
    if (!IS_F32) multiply(sums, strips, columns, depth, left, right);
    FOR_UNROLLED (group, IS_F32 ? columns / GROUP : 0) {
        float fresh[MOST_STRIPS * GROUP / 2] = {0};
        multiply(fresh, strips, GROUP, depth, left, skip_lines(right, group * GROUP));
        FOR_UNROLLED (strip, strips)
            FOR_UNROLLED (i, GROUP / 2)
                sums[(strip * columns + group * GROUP) / 2 + i] += fresh[strip * GROUP / 2 + i];
    }
}

#endif
