/* gathering/: keys that a GPU brings row by row, from small pages or by a list for each query. A loader looks
 * a few blocks ahead and starts anew after 32, so these have one block, a few, and more than that. */
#include "cases/cases.h"

static void page_cases(void) {
    static const int dims[][2] = {{24, 24},   {64, 64},   {96, 96},   {128, 128}, {192, 128},
                                  {192, 192}, {256, 256}, {512, 512}, {576, 512}};
    problem p = {.batch = 3,
                 .heads = 4,
                 .kv_heads = 2,
                 .queries = {.lengths = LENGTHS(40, 21, 2), .form = PACKED},
                 .keys = {.lengths = LENGTHS(by_size(300, 300, 5000), 70, 0)},
                 .flags = FOVEA_CAUSAL};
    for (int i = 0; i < COUNT_OF(dims); i++) {
        p.dim = dims[i][0], p.dim_v = dims[i][1];
        p.stored = p.dim == 576 ? V_IN_K : SEPARATE;
        p.keys.page_size = i % 2 ? 1 : 3;
        p.keys.two_tables = i % 3 == 0;
        CASE ("gathering/pages/%d-%d", p.dim, p.dim_v) check_problem(&p);
    }
    p.k = p.v = (operand){FOVEA_E4M3};
    CASE ("gathering/pages/latent-e4m3") check_problem(&p);
    p.dim = p.dim_v = 128;
    p.stored = SEPARATE;
    p.k.scale = HEAD_SCALE;
    CASE ("gathering/pages/e4m3") check_problem(&p);
    CASE ("gathering/pages/left-padding") /* which starts the blocks anywhere in a page */
        CHECK_PROBLEM(.batch = 2, .dim = 128, .queries = {50},
                      .keys = {400, .page_size = 16, .left_padding = true},
                      .flags = FOVEA_CAUSAL | FOVEA_HAS_WINDOW_LEFT, .window_left = 30);
    CASE ("gathering/pages/long")
        CHECK_PROBLEM(.dim = 128, .queries = {20}, .keys = {4500, .page_size = 1}, .splits = 1);
    CASE ("gathering/pages/hidden-blocks")
        CHECK_PROBLEM(.dim = 128, .queries = {20}, .keys = {1500, .page_size = 2},
                      .mask = {FOVEA_BOOL, .hidden_share = 50, .tile = 128});
}

/* `p` has the types and the sizes of the heads. */
static void top_k_cases(const char *name, problem p) {
    problem q;
    p.kv_heads = 1;
    p.heads = 3;
    p.queries.length = 2;
    p.keys.length = 500;
    p.lists = (list_options){1, 1, 200, .bad_share = 10, .repeated_share = 10};

    CASE ("gathering/%s/whole-cache", name) { /* tiles follow each other, the last with few heads */
        q = p, q.batch = 2, q.heads = 70, q.keys.page_size = 61, q.flags = FOVEA_WHOLE_CACHE, q.sinks = true;
        q.lists.bad_share = 0, q.lists.width = 192;
        check_problem(&q);
    }
    CASE ("gathering/%s/long-list", name) {
        q = p, q.queries.length = 1, q.lists.width = 4200, q.splits = 1, q.q_gain = 6;
        check_problem(&q);
    }
    CASE ("gathering/%s/splits", name) { /* of which some are past the count */
        q = p, q.lists.width = 700, q.lists.counts = true, q.splits = 5, q.row_max = true;
        check_problem(&q);
    }
    CASE ("gathering/%s/blocks-in-pages", name) {
        q = p, q.batch = 3, q.heads = 4, q.kv_heads = 2, q.flags = FOVEA_CAUSAL, q.softcap = 8;
        q.keys = (side){.lengths = LENGTHS(500, 0, 77), .page_size = 5, .slots = true, .left_padding = true};
        q.lists = (list_options){1, 24, 7, EACH_KV_HEAD, .bad_share = 20};
        check_problem(&q);
    }
    CASE ("gathering/%s/packed", name) {
        q = p, q.batch = 3, q.heads = 2, q.ranges = RANDOM_RANGES;
        q.queries = (side){.lengths = LENGTHS(3, 0, 1), .form = PACKED_USED};
        q.keys = (side){.lengths = LENGTHS(100, 30, 300), .form = PACKED};
        q.lists.heads = EACH_HEAD, q.lists.counts = true;
        check_problem(&q);
    }
    CASE ("gathering/%s/by-key", name) { /* the options that must know which key a column is */
        q = p, q.alibi = true, q.dropout = 0.2;
        q.mask = (pattern){FOVEA_BIT, .hidden_share = 30};
        q.bias = (pattern){FOVEA_BF16, .extra = -20};
        check_problem(&q);
    }
}

void gathering_cases(void) {
    const operand e4m3 = {FOVEA_E4M3, .scale = DEVICE_SCALE};
    page_cases();
    top_k_cases("128", (problem){.dim = 128});
    top_k_cases("256", (problem){.dim = 200, .dim_v = 256});
    top_k_cases("128-e4m3", (problem){.dim = 128, .k = e4m3, .v = e4m3});
    top_k_cases("latent", (problem){.dim = 576, .dim_v = 512, .stored = V_IN_K});
    top_k_cases("latent-e4m3", (problem){.dim = 48, .dim_v = 400, .q_v = true, .k = e4m3, .v = e4m3});
    top_k_cases("v-is-k", (problem){.dim = 512, .stored = V_IN_K});
}
