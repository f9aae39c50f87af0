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

/* A thread's part in copying some rows. Eight lanes take 128 consecutive bytes. */
typedef struct {
    uintptr_t from;                 /* an integer, as it points nowhere for a dead row */
    uint32_t live_begin, live_rows; /* counted from the thread's first row */
    int32_t bytes_left;             /* in a row, from its first byte */
} row_source;

enum { COPY_ROWS = V_THREADS / 8 };

INLINE int32_t copied_row(void) {
    return (int32_t)((uint32_t)thread_index() / 8);
}

INLINE int32_t copied_byte(void) {
    return (thread_index() & 7) * 16;
}

/* For the rows from offset `first`, and their channels from `channel` on. `live` counts from that row. */
INLINE row_source source_at(const fv_view *view, int64_t first, fv_interval live, int32_t channel) {
    int64_t offset = first + copied_row() * view->stride[TOKEN] + channel;
    row_source found = {(uintptr_t)view->data + (uintptr_t)(offset * ELEMENT_BYTES + copied_byte()),
                        (uint32_t)(live.begin - copied_row()), (uint32_t)max_i32(live.end - live.begin, 0),
                        (view->shape[CHANNEL] - channel) * ELEMENT_BYTES - copied_byte()};
    return found;
}

INLINE row_source find_source(const fv_view *view, token_rows rows, int32_t channel) {
    fv_interval live = {rows.live.begin - rows.first, rows.live.end - rows.first};
    return source_at(view, row_offset(view, rows.span.entry, rows.span.first + rows.first, rows.head), live,
                     channel);
}

/* The whole thread block copies `count` rows of `columns` channels, with zeros past the view's last. */
INLINE void copy_rows(const void *matrix, const fv_view *view, row_source source, int count, int columns) {
    uint32_t to = shared_address(matrix) + (uint32_t)(copied_row() * PITCH_OF(columns) + copied_byte());
    FOR_UNROLLED (i, ceil_div(count, COPY_ROWS)) {
        if (count < COPY_ROWS && copied_row() >= count) break;
        bool live = (uint32_t)(i * COPY_ROWS) - source.live_begin < source.live_rows;
        FOR_UNROLLED (line, columns * ELEMENT_BYTES / 128)
            copy_async_16(to + i * COPY_ROWS * PITCH_OF(columns) + 128 * line,
                          (const void *)(source.from + 128 * (uintptr_t)line),
                          live && 128 * line < source.bytes_left);
        source.from += (uintptr_t)view->stride[TOKEN] * (COPY_ROWS * ELEMENT_BYTES);
    }
}

INLINE void copy_tokens(const void *matrix, const fv_view *view, token_rows rows, int count, int32_t channel,
                        int columns) {
    copy_rows(matrix, view, find_source(view, rows, channel), count, columns);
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

INLINE void load_left(uint32_t *words, operand left, int depth, int strip, int slice) {
    if (left.pitch) {
        load_fragment(words, skip_lines(left, 16 * strip), LEFT, slice);
    } else {
        FOR_UNROLLED (i, 4) words[i] = left.words[(strip * depth / SLICE + slice) * 4 + i];
    }
}

INLINE void multiply_halves(float *sums, int strips, int columns, int depth, operand left, operand right) {
    FOR_UNROLLED (slice, depth / SLICE) {
        uint32_t a[MOST_STRIPS][4], b[4];
        FOR_UNROLLED (strip, strips) load_left(a[strip], left, depth, strip, slice);
        FOR_UNROLLED (n, columns / 8) {
            if (n % 2 == 0) load_fragment(b, skip_lines(right, 8 * n), RIGHT, slice);
            FOR_UNROLLED (strip, strips)
                mma_16x8x16(V_Q_TYPE, sums + strip * columns / 2 + 4 * n, a[strip], b[n % 2 * 2],
                            b[n % 2 * 2 + 1]);
        }
    }
}

/* Adds 16 columns of a product over `slices` slices from `first`, whose left operand is [slices][strips]. */
INLINE void add_split_product(float *sums, int strips, int columns, const split_left *a, operand right,
                              int first, int slices) {
    float fresh[MOST_STRIPS][8] = {{0}};
    FOR_UNROLLED (slice, slices) {
        uint32_t words[4];
        load_fragment(words, right, RIGHT, first + slice);
        FOR_UNROLLED (half, 2) {
            split_right b = split_right_words(words[2 * half], words[2 * half + 1]);
            FOR_UNROLLED (strip, strips)
                multiply_split(fresh[strip] + 4 * half, &a[slice * strips + strip], &b);
        }
    }
    FOR_UNROLLED (strip, strips)
        FOR_UNROLLED (i, 8) sums[strip * columns / 2 + i] += fresh[strip][i];
}

/* The tensor cores truncate their sums, and the exponential turns a large score's small loss into more than
 * fp32's bound. So they only sum a few slices at a time. */
INLINE void multiply_floats(float *sums, int strips, int columns, int depth, operand left, operand right) {
    enum { FRAGMENTS = 4 }; /* of the left operand, held at once */
    const int slices = min_i32(depth / SLICE, FRAGMENTS / strips);
    FOR_UNROLLED (part, depth / SLICE / slices) {
        split_left a[FRAGMENTS];
        FOR_UNROLLED (i, slices * strips) {
            uint32_t words[4];
            load_left(words, left, depth, i % strips, part * slices + i / strips);
            a[i] = split_left_words(words);
        }
        FOR_UNROLLED (n, columns / 16)
            add_split_product(sums + 8 * n, strips, columns, a, skip_lines(right, 16 * n), part * slices,
                              slices);
    }
}

/* Adds a product of `depth` terms to `strips` strips of `columns` columns, which are in `sums` in turn. */
INLINE void multiply(float *sums, int strips, int columns, int depth, operand left, operand right) {
    if (IS_F32)
        multiply_floats(sums, strips, columns, depth, left, right);
    else
        multiply_halves(sums, strips, columns, depth, left, right);
}

#endif
