/* edges/ and backward/edges/: lengths at, below and above the edge of every tile. */
#include "cases/cases.h"

static const int row_edges[] = {16, 32, 64, 128, 192, 256};
static const int key_edges[] = {16, 32, 64, 80, 96, 112, 128, 160, 176, 192, 256};

static void both_passes(const problem *p, const char *shape, const char *edge, int length) {
    CASE ("edges/%s/%s/%03d", shape, edge, length) check_problem(p);
    if (!is_8_bit(p->q.dtype))
        CASE ("backward/edges/%s/%s/%03d", shape, edge, length) check_backward_problem(p);
}

/* Lengths that the host knows. */
static void static_edges(problem p, const char *name) {
    for (int offset = -1; offset <= 1; offset++) {
        for (int i = 0; i < COUNT_OF(row_edges); i++) {
            p.queries.length = row_edges[i] + offset;
            p.keys.length = i % 2 ? p.queries.length : 100;
            p.flags = i % 2 ? FOVEA_CAUSAL : 0;
            both_passes(&p, name, "rows", p.queries.length);
        }
        for (int i = 0; i < COUNT_OF(key_edges); i++) {
            p.queries.length = offset ? 70 : 3;
            p.keys.length = key_edges[i] + offset;
            p.flags = 0;
            both_passes(&p, name, "keys", p.keys.length);
        }
    }
}

/* Lengths in device memory, where NaN follows each sequence; and windows whose sides cross an edge. */
static void device_edges(problem p, const char *name) {
    p.batch = 3;
    for (int i = 0; i < COUNT_OF(key_edges); i++) {
        int keys = key_edges[i], rows = row_edges[i % COUNT_OF(row_edges)];
        p.queries = (side){.lengths = LENGTHS(rows + 1, rows, rows - 1), .form = i % 2 ? PACKED : PADDED};
        p.keys = (side){.lengths = LENGTHS(keys - 1, keys + 1, keys), .spare = 40};
        p.flags = i % 3 ? 0 : FOVEA_CAUSAL;
        both_passes(&p, name, "ragged", keys);
    }
    for (int window = 63; window <= 129; window += window == 65 ? 62 : 1) {
        p.queries = (side){.lengths = LENGTHS(1, 2, 130), .form = PACKED};
        p.keys = (side){.lengths = LENGTHS(256, 257, 258)};
        p.flags = FOVEA_CAUSAL | FOVEA_HAS_WINDOW_LEFT;
        p.window_left = window;
        both_passes(&p, name, "window", window);
        p.window_left = 0;
    }
}

void edge_cases(void) {
    const struct {
        const char *name;
        problem p;
    } shapes[] = {
        {"bf16/64", {.dim = 64}},
        {"bf16/128", {.dim = 128}},
        {"f16/256", {.dim = 256, .q = {FOVEA_F16}}},
        {"bf16/192:128", {.dim = 192, .dim_v = 128}},
        {"e4m3/128", {.dim = 128, .q = {FOVEA_E4M3}}},
    };
    for (int i = 0; i < COUNT_OF(shapes); i++) {
        static_edges(shapes[i].p, shapes[i].name);
        device_edges(shapes[i].p, shapes[i].name);
    }
}
