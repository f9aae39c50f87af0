/* A panel: the rows that go through the inner loops together, and the memory that a tile of them uses.
 *
 * A panel's scores are stored as [key][width], so that the softmax works lane by lane.
 *
 * In a wide panel the width is a whole number of vectors. Queries and weighted values are stored as
 * [channel][width] too, so K and V are the left operands of the products in products/.
 *
 * A thin panel is a wide one of a single vector, in a kernel that would have to transpose V for it. Its
 * weighted values are stored as [row][channel] instead, which makes V the right operand.
 *
 * A narrow panel has too few rows to fill a vector. Its width is a power of two, so a vector of scores
 * holds LANES / width keys, and lane l belongs to row l % width. Queries and weighted values are stored
 * as [row][channel], and the products run along the channels. */
#ifndef FOVEA_CPU_KERNEL_PANEL_H
#define FOVEA_CPU_KERNEL_PANEL_H

#include "core/rules/dropout.h"
#include "cpu/kernel.h"
#include "cpu/products/product.h"

enum {
    /* A tile's queries and results should stay in a core's second-level cache. */
    TILE_BYTES = 640 << 10,
    BACKWARD_TILE_BYTES = 1 << 20
};

/* The online softmax over some keys. Arrays of PANEL_ROWS are indexed by lane here and below. */
typedef struct {
    _Alignas(CACHE_LINE) float max[PANEL_ROWS]; /* of the row's scores */
    float sum[PANEL_ROWS];                      /* of exp(score - max) over the lane's own keys */
    bool started;                               /* until then nothing else is initialised */
    _Alignas(CACHE_LINE) float values[];        /* the values times those weights, summed */
} softmax_state;

typedef struct {
    int32_t rows, width;
    int32_t query[PANEL_ROWS], head[PANEL_ROWS]; /* by row */
    fv_interval visible[PANEL_ROWS];             /* by row */
    fv_dropout_row dropout[PANEL_ROWS];          /* by row, if there is dropout */
    fv_interval any_row, every_row;              /* their hull and their intersection */
    float *queries;                              /* q_v follows q; packets if the panel is wide */
    softmax_state *total, *segment;
} panel;

/* Lengths of rows. K and V lie side by side in a block, so q_v only lengthens the first product. */
typedef struct {
    int32_t key, value; /* padded channels */
    int32_t query;      /* `key`, plus `value` if there is a q_v */
    int32_t pitch; /* packets from one key to the next; never a large power of two, which caches dislike */
} row_sizes;

/* Three factors whose product is the problem's scale. */
typedef struct {
    float queries; /* multiplies Q. At most 1 in magnitude, so Q cannot overflow, and exact in a packet */
    float scores;  /* multiplies the first product, in a pass of its own, if the scores are modified */
    float unit;    /* otherwise the softmax applies that factor, at no cost. Positive */
} scale_factors;

/* A full panel and a full block of one pass. */
typedef struct {
    int32_t rows, keys;
} pass_shape;

/* A tile in progress. It and everything it points to is a worker's scratch memory. */
typedef struct {
    const fv_attention *a;
    fv_cpu_tile tile;
    pass_shape shape;
    row_sizes size;
    scale_factors scale;
    int32_t head_panels, panel_count;
    panel *panels;      /* [tile.heads][head_panels] */
    packet *block;      /* [KEY_BLOCK][size.pitch]: keys and values */
    packet *transposed; /* room for the transpose of either, or for a thin panel's operands */
    left_operand keys,
        values;     /* the block's, from its key 0 on: in `block`, or where the tensors have them */
    float *staging; /* LANES rows on their way into or out of a transposition */
    prefetch_queue ahead;
    _Alignas(CACHE_LINE) float scores[KEY_BLOCK * PANEL_ROWS];
} workbench;

FORCE_INLINE bool is_empty(fv_interval x) {
    return x.end <= x.begin;
}

FORCE_INLINE fv_interval intersection(fv_interval x, fv_interval y) {
    return (fv_interval){max_i32(x.begin, y.begin), min_i32(x.end, y.end)};
}

FORCE_INLINE fv_interval hull(fv_interval x, fv_interval y) {
    if (is_empty(x) || is_empty(y)) return is_empty(x) ? y : x;
    return (fv_interval){min_i32(x.begin, y.begin), max_i32(x.end, y.end)};
}

FORCE_INLINE fv_interval whole_granules(fv_interval keys) {
    return (fv_interval){keys.begin & -GRANULE, padded(keys.end)};
}

static int32_t panel_width(int32_t rows) {
    if (rows > NARROW_ROWS) return (int32_t)round_up(rows, LANES);
    int32_t width = 1;
    while (width < rows) width *= 2;
    return width;
}

FORCE_INLINE bool is_narrow(const panel *p) {
    return p->width < LANES;
}

FORCE_INLINE bool is_thin(const panel *p) {
    return PACK > 1 && p->width == LANES;
}

FORCE_INLINE bool has_values_by_row(const panel *p) {
    return is_narrow(p) || is_thin(p);
}

/* Calls function(width, ...) with `width` as a constant, if it is that of a narrow panel. */
#define WITH_NARROW_WIDTH(width, function, ...)                         \
    do {                                                                \
        if ((width) == 8 && NARROW_ROWS >= 8) function(8, __VA_ARGS__); \
        if ((width) == 4 && NARROW_ROWS >= 4) function(4, __VA_ARGS__); \
        if ((width) == 2 && NARROW_ROWS >= 2) function(2, __VA_ARGS__); \
        if ((width) == 1) function(1, __VA_ARGS__);                     \
    } while (0)
static_assert(NARROW_ROWS <= 8, "every width is listed");

/* Scores are walked in steps of whole vectors: so many lanes, which hold so many keys. */
FORCE_INLINE int32_t step_lanes(const panel *p) {
    return max_i32(p->width, LANES);
}

FORCE_INLINE int32_t step_keys(const panel *p) {
    return is_narrow(p) ? LANES >> __builtin_ctz((uint32_t)p->width) : 1;
}

/* A lane's row, which may lie past the panel's last, and its key within a step. */
FORCE_INLINE int32_t lane_row(const panel *p, int32_t lane) {
    return is_narrow(p) ? lane & (p->width - 1) : lane;
}

FORCE_INLINE int32_t lane_key(const panel *p, int32_t lane) {
    return is_narrow(p) ? lane >> __builtin_ctz((uint32_t)p->width) : 0;
}

/* Where a panel's row lies in a tensor that has a row for each query. */
FORCE_INLINE int64_t query_offset(const workbench *w, const panel *p, int32_t row, const fv_view *view) {
    fv_span q = w->tile.spans.q;
    return row_offset(view, q.entry, q.first + p->query[row], p->head[row]);
}

/* The channels that the first product sums over. */
FORCE_INLINE int32_t score_depth(const workbench *w) {
    return w->a->q_v.dtype ? w->size.query : w->a->dim;
}

static scale_factors split_scale(const fv_attention *a) {
    float queries = fabsf(a->scale) < 1 ? a->scale : copysignf(1, a->scale);
    if (PACK > 1) queries = bits_to_float(float_to_bits(queries) & 0xff800000); /* a power of two */
    float rest = queries != 0 ? a->scale / queries : 1;
    bool modified = a->features & SCORE_FEATURES;
    return modified ? (scale_factors){queries, rest, 1} : (scale_factors){queries, 1, rest};
}

/* ---- Memory ---- */

static row_sizes measure_rows(const fv_attention *a) {
    row_sizes size = {.key = padded(a->dim), .value = padded(a->dim_v)};
    size.query = size.key + (a->q_v.dtype ? size.value : 0);
    size.pitch = (size.key + size.value) / PACK | CACHE_LINE / (int32_t)sizeof(packet);
    return size;
}

static int64_t float_bytes(int32_t rows, int32_t length) {
    return (int64_t)sizeof(float) * rows * length;
}

static int64_t transposed_bytes(row_sizes size) {
    int64_t wide = float_bytes(KEY_BLOCK / PACK, max_i32(size.key, size.value));
    return PACK > 1 ? max_i64(wide, float_bytes(GRANULE, size.pitch)) : 0;
}

static int64_t staging_bytes(row_sizes size) {
    return float_bytes(LANES, max_i32(size.key + size.value, KEY_BLOCK));
}

/* What open_workbench takes. */
static int64_t workbench_bytes(row_sizes size) {
    return (int64_t)sizeof(workbench) + float_bytes(KEY_BLOCK, size.pitch) + transposed_bytes(size) +
           staging_bytes(size);
}

static void *take(char **memory, int64_t bytes) {
    void *start = *memory;
    *memory += round_up(bytes, CACHE_LINE);
    return start;
}

/* Leaves the panels to the caller. */
static workbench *open_workbench(const fv_attention *a, const fv_cpu_tile *tile, pass_shape shape,
                                 char **memory) {
    workbench *w = take(memory, sizeof *w);
    w->a = a;
    w->tile = *tile;
    w->shape = shape;
    w->size = measure_rows(a);
    w->scale = split_scale(a);
    w->head_panels = ceil_div(tile->rows, shape.rows);
    w->panel_count = tile->heads * w->head_panels;
    w->block = take(memory, float_bytes(KEY_BLOCK, w->size.pitch));
    w->transposed = take(memory, transposed_bytes(w->size));
    w->staging = take(memory, staging_bytes(w->size));
    w->ahead.steps = 0;
    restart_queue(&w->ahead);
    return w;
}

/* Gives a panel the tile's rows from `first` on, where each query has a row in the `group` heads from
 * `first_head` on. */
static void place_panel(const workbench *w, panel *p, int32_t first, int32_t first_head, int32_t group) {
    int64_t row = w->tile.first_row + first;
    int32_t query = (int32_t)(row / group), member = (int32_t)(row % group);
    p->rows = min_i32(w->tile.rows - first, w->shape.rows);
    p->any_row = (fv_interval){0, 0};
    p->every_row = (fv_interval){0, MAX_EXTENT};
    for (int32_t r = 0; r < p->rows; r++) {
        p->query[r] = query;
        p->head[r] = first_head + member;
        p->visible[r] = visible_keys(w->a, w->tile.spans, query);
        p->any_row = hull(p->any_row, p->visible[r]);
        p->every_row = intersection(p->every_row, p->visible[r]);
        if (++member == group) {
            member = 0;
            query++;
        }
    }
    if (!has_dropout(w->a)) return;
    uint64_t stream = dropout_stream(&w->a->dropout);
    for (int32_t r = 0; r < p->rows; r++)
        p->dropout[r] = dropout_row(stream, w->tile.sequence, p->head[r], p->query[r]);
}

#endif
