/* A panel: the rows that go through the inner loops together, and the memory that a tile of them uses.
 *
 * A panel's scores are stored as [key][width], so that the softmax works lane by lane.
 *
 * In a wide panel the width is a whole number of vectors. Queries and weighted values are stored as
 * [channel][width] too, and the products broadcast single elements of K and V, which therefore never
 * need transposing.
 *
 * A narrow panel has too few rows to fill a vector. Its width is a power of two, so a vector of scores
 * holds LANES / width keys, and lane l belongs to row l % width. Queries and weighted values are stored
 * as [row][channel], and the products run along the channels. */
#ifndef FOVEA_CPU_KERNEL_PANEL_H
#define FOVEA_CPU_KERNEL_PANEL_H

#include "cpu/kernel.h"
#include "cpu/kernel/prefetch.h"

enum {
    PANEL_VECTORS = 3,
    PANEL_ROWS = PANEL_VECTORS * LANES,
    /* A tile's queries and results should stay in a core's second-level cache. */
    TILE_BYTES = 640 << 10,
    MAX_TILE_PANELS = 1024 / PANEL_ROWS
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
    fv_interval any_row, every_row;              /* their hull and their intersection */
    float *queries;                              /* times the scale; q_v follows q */
    softmax_state *total, *segment;
} panel;

/* Lengths of rows of floats. K and V lie side by side, so q_v only lengthens the first product. */
typedef struct {
    int32_t key, value; /* padded */
    int32_t query;      /* `key`, plus `value` if there is a q_v */
    int32_t pitch;      /* from one key to the next; never a large power of two, which caches dislike */
} row_sizes;

/* A tile in progress. It and everything it points to is a worker's scratch memory. */
typedef struct {
    const fv_attention *a;
    fv_tile tile;
    row_sizes size;
    int32_t head_panels, panel_count;
    panel *panels;  /* [tile.heads][head_panels] */
    float *block;   /* [KEY_BLOCK][size.pitch]: keys and values as floats */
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

static int32_t panel_width(int32_t rows) {
    if (rows > LANES / 2) return (int32_t)round_up(rows, LANES);
    int32_t width = 1;
    while (width < rows) width *= 2;
    return width;
}

FORCE_INLINE bool is_narrow(const panel *p) {
    return p->width < LANES;
}

/* Each calls function(width, ...) with the panel's width as a constant, if the panel is of its kind. */
#define WITH_WIDE_WIDTH(p, function, ...)                              \
    do {                                                               \
        if ((p)->width == 3 * LANES) function(3 * LANES, __VA_ARGS__); \
        if ((p)->width == 2 * LANES) function(2 * LANES, __VA_ARGS__); \
        if ((p)->width == LANES) function(LANES, __VA_ARGS__);         \
    } while (0)
#define WITH_NARROW_WIDTH(p, function, ...)                         \
    do {                                                            \
        if ((p)->width == 8 && LANES > 8) function(8, __VA_ARGS__); \
        if ((p)->width == 4 && LANES > 4) function(4, __VA_ARGS__); \
        if ((p)->width == 2) function(2, __VA_ARGS__);              \
        if ((p)->width == 1) function(1, __VA_ARGS__);              \
    } while (0)
static_assert(PANEL_VECTORS == 3 && LANES <= 16, "every width is listed");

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

/* ---- Memory ---- */

static row_sizes measure_rows(const fv_attention *a) {
    row_sizes size = {.key = padded(a->dim), .value = padded(a->dim_v)};
    size.query = size.key + (a->q_v.dtype ? size.value : 0);
    size.pitch = (size.key + size.value) | GRANULE;
    return size;
}

static int64_t float_bytes(int32_t rows, int32_t length) {
    return (int64_t)sizeof(float) * rows * length;
}

static int64_t state_bytes(row_sizes size, int32_t width) {
    return (int64_t)sizeof(softmax_state) + float_bytes(width, size.value);
}

static int64_t panel_bytes(row_sizes size) {
    return float_bytes(PANEL_ROWS, size.query) + 2 * state_bytes(size, PANEL_ROWS);
}

static int32_t tile_panels(const fv_attention *a) {
    return clamp_i32((int32_t)(TILE_BYTES / panel_bytes(measure_rows(a))), 2, MAX_TILE_PANELS);
}

static int64_t partial_bytes(const fv_attention *a, int32_t rows) {
    row_sizes size = measure_rows(a);
    int32_t rest = rows % PANEL_ROWS;
    return rows / PANEL_ROWS * state_bytes(size, PANEL_ROWS) +
           (rest ? state_bytes(size, panel_width(rest)) : 0);
}

static int64_t staging_bytes(row_sizes size) {
    return float_bytes(LANES, max_i32(size.pitch, KEY_BLOCK));
}

/* What open_workbench takes, at most. */
static int64_t scratch_bytes(const fv_attention *a) {
    row_sizes size = measure_rows(a);
    int32_t panels = tile_panels(a);
    return (int64_t)sizeof(workbench) + round_up(panels * (int64_t)sizeof(panel), CACHE_LINE) +
           float_bytes(KEY_BLOCK, size.pitch) + staging_bytes(size) + panels * panel_bytes(size);
}

static void *take(char **memory, int64_t bytes) {
    void *start = *memory;
    *memory += round_up(bytes, CACHE_LINE);
    return start;
}

static void place_panel(const workbench *w, panel *p, int32_t kv_head, int32_t first, char **memory) {
    int32_t group = w->a->group;
    int64_t row = w->tile.first_row + first;
    int32_t query = (int32_t)(row / group), member = (int32_t)(row % group);
    p->rows = min_i32(w->tile.rows - first, PANEL_ROWS);
    p->width = panel_width(p->rows);
    p->any_row = (fv_interval){0, 0};
    p->every_row = (fv_interval){0, MAX_EXTENT};
    for (int32_t r = 0; r < p->rows; r++) {
        p->query[r] = query;
        p->head[r] = kv_head * group + member;
        p->visible[r] = visible_keys(w->a, w->tile.spans, query);
        p->any_row = hull(p->any_row, p->visible[r]);
        p->every_row = intersection(p->every_row, p->visible[r]);
        if (++member == group) member = 0, query++;
    }
    p->queries = take(memory, float_bytes(p->width, w->size.query));
    p->total = take(memory, state_bytes(w->size, p->width));
    p->segment = take(memory, state_bytes(w->size, p->width));
    p->total->started = false;
}

static workbench *open_workbench(const fv_attention *a, const fv_tile *tile, char *memory) {
    workbench *w = take(&memory, sizeof *w);
    w->a = a;
    w->tile = *tile;
    w->size = measure_rows(a);
    w->head_panels = ceil_div(tile->rows, PANEL_ROWS);
    w->panel_count = tile->heads * w->head_panels;
    w->panels = take(&memory, w->panel_count * (int64_t)sizeof(panel));
    w->block = take(&memory, float_bytes(KEY_BLOCK, w->size.pitch));
    w->staging = take(&memory, staging_bytes(w->size));
    for (int32_t i = 0; i < w->panel_count; i++)
        place_panel(w, &w->panels[i], tile->first_head + i / w->head_panels, i % w->head_panels * PANEL_ROWS,
                    &memory);
    return w;
}

#endif
