/* random/ and backward/random/: seeded combinations of options. Each sub-group adds one kind of option to the
 * core ones, so that a failure points at a feature; random/all draws from every kind at once. */
#include "cases/cases.h"

/* ---- Shapes ---- */

static void draw_window(problem *p) {
    if (one_in(2)) p->flags |= FOVEA_CAUSAL;
    if (one_in(3)) {
        p->flags |= FOVEA_HAS_WINDOW_LEFT;
        p->window_left = one_in(12) ? INT64_MAX : draw_length(200);
    }
    if (!(p->flags & FOVEA_CAUSAL) && one_in(3)) {
        p->flags |= FOVEA_HAS_WINDOW_RIGHT;
        p->window_right = one_in(12) ? INT32_MAX : draw_length(200);
    }
}

static problem draw_core(void) {
    bool large = settings.sizes == GPU_SIZES && one_in(6);
    problem p = {.q = {ONE_OF(FOVEA_BF16, FOVEA_F16)}};
    if (settings.device == FOVEA_CPU && one_in(3)) p.q.dtype = FOVEA_F32;
    p.dim = ONE_OF(64, 64, 128, 128, 256);
    p.q_gain = (float)ONE_OF(1, 1, 3, 6);
    p.batch = draw(1, large ? 5 : 3);
    p.kv_heads = draw(1, large ? 4 : 2);
    p.heads = p.kv_heads * ONE_OF(1, 1, 1, 2, 3, 4);
    int most = large ? 1200 : p.batch * p.heads > 6 ? 150 : 300;
    bool ragged = !one_in(3);
    p.queries = draw_side(p.batch, one_in(4) ? 20 : most, ragged ? draw(FULL, PACKED_USED) : FULL);
    p.keys = draw_side(p.batch, most * 3 / 2, ragged ? draw(FULL, PACKED_USED) : FULL);
    if (one_in(4)) p.keys = p.queries;
    draw_window(&p);
    p.no_lse = one_in(5);
    if (one_in(6)) p.flags |= FOVEA_KEEP_PADDING;
    if (one_in(8)) p.flags |= FOVEA_CHECK;
    if (one_in(8)) p.sm_margin = 1;
    return p;
}

static void draw_dims(problem *p) {
    static const int pairs[][2] = {{32, 32},  {96, 96},  {192, 192}, {192, 128}, {512, 512}, {80, 80},
                                   {64, 128}, {128, 64}, {64, 256},  {256, 32},  {320, 256}};
    int kind = draw(0, COUNT_OF(pairs) + 4);
    if (kind < COUNT_OF(pairs)) {
        p->dim = pairs[kind][0];
        p->dim_v = pairs[kind][1];
    } else {
        int step = ONE_OF(8, 8, 1);
        p->dim = step * draw(1, (step == 1 ? 140 : 256) / step);
        p->dim_v = one_in(3) ? step * draw(1, 256 / step) : p->dim;
    }
    if (p->dim > 256) {
        p->heads /= p->kv_heads;
        p->kv_heads = 1;
    }
}

/* ---- Masks and scores ---- */

static pattern draw_pattern(int dtype) {
    pattern m = {.dtype = dtype};
    m.order = ONE_OF(DENSE, HEADS_FIRST, GAPPED, GAPPED, MISALIGNED);
    if (dtype != FOVEA_BIT && one_in(8)) m.order = ONE_OF(KEY_CONTIGUOUS, REVERSED, EVERY_OTHER);
    m.broadcast = one_in(2) ? draw(0, 15) : ONE_OF(OVER_HEADS, OVER_HEADS | OVER_BATCH);
    m.extra = ONE_OF(0, 0, 0, 7, -9);
    m.hidden_share = ONE_OF(0, 10, 50, 97);
    m.tile = ONE_OF(0, 32, 128);
    return m;
}

static void draw_masks(problem *p) {
    if (one_in(4)) p->flags |= FOVEA_TOP_LEFT;
    int kinds = ONE_OF(1, 2, 4, 4, draw(1, 7));
    if (kinds & 1) p->chunk = ONE_OF(1, 7, 64, 100, 128, 1000);
    if (kinds & 2) p->ranges = draw(RANDOM_ENDS, DOCUMENTS);
    if (kinds & 4) p->mask = draw_pattern(ONE_OF(FOVEA_BOOL, FOVEA_BIT));
}

static void draw_scores(problem *p) {
    int kinds = one_in(2) ? 1 << draw(0, 6) : draw(1, 127);
    if (kinds & 1) p->softcap = (float)ONE_OF(1, 5, 30, 50);
    p->alibi = kinds & 2;
    if (kinds & 4) p->bias = draw_pattern(ONE_OF(FOVEA_F32, FOVEA_F16, FOVEA_BF16));
    p->sinks = kinds & 8;
    p->row_max = kinds & 16;
    if (kinds & 32) {
        p->flags |= FOVEA_HAS_SCALE;
        p->scale = (float)ONE_OF(0, -5, 2, 6) / 100;
    }
    if (kinds & 64) {
        p->out.scale = draw(HOST_SCALE, BLOCK_SCALE);
        p->out.block = ONE_OF(1, 50, 64);
    }
}

/* ---- Layouts and caches ---- */

static bool is_cache(const problem *p) {
    return p->keys.page_size || p->keys.slots;
}

static layout draw_layout(bool addressable) {
    return addressable || !one_in(3) ? draw(DENSE, GAPPED) : draw(KEY_CONTIGUOUS, EVERY_OTHER);
}

static void draw_layouts(problem *p) {
    bool addressable = one_in(2);
    p->q.order = draw_layout(addressable);
    p->k.order = draw_layout(addressable);
    p->v.order = one_in(4) ? KEY_CONTIGUOUS : draw_layout(addressable);
    p->out.order = draw_layout(false);
    if (!p->out.dtype && one_in(2)) p->out.dtype = ONE_OF(FOVEA_F32, FOVEA_F16, FOVEA_BF16);

    bool alike = (!p->dim_v || p->dim_v == p->dim) && !p->k.dtype;
    if (p->stored || !alike || one_in(2)) return;
    p->stored = is_cache(p) ? INTERLEAVED_KV : draw(FUSED_QKV, BROADCAST_KV);
    if (p->stored == FUSED_QKV || p->stored == INTERLEAVED_QKV) {
        if (p->queries.form == PACKED_USED) p->queries.form = PACKED;
        p->keys = p->queries;
    }
    if (p->stored == INTERLEAVED_QKV) p->kv_heads = p->heads;
    if (p->stored == BROADCAST_KV && p->keys.form >= PACKED) p->keys.form = PADDED;
}

static void draw_requests(problem *p) {
    int kind = draw(0, 3); /* decode, speculation, speculation of uneven depth, or a mixed batch */
    p->queries = (side){.length = kind ? draw(2, 8) : 1, .form = one_in(3) ? PACKED : FULL};
    if (kind >= 2) {
        int32_t *lengths = new_scratch(p->batch * 4);
        for (int b = 0; b < p->batch; b++)
            lengths[b] = kind == 2 ? draw(0, 8) : ONE_OF(1, 1, 4, draw(0, 150));
        p->queries = (side){.lengths = lengths, .form = one_in(4) ? PADDED : PACKED};
        p->queries.hint = draw(NO_HINT, HIGH_HINT);
    }
    if (kind && one_in(2)) {
        p->mask = draw_pattern(ONE_OF(FOVEA_BOOL, FOVEA_BIT));
        p->flags |= FOVEA_TREE_MASK;
    }
}

static void draw_serving(problem *p) {
    p->batch = draw(1, by_size(4, 4, 9));
    p->kv_heads = draw(1, 2);
    p->heads = p->kv_heads * ONE_OF(1, 2, 4, 4, 5, 7, 8, 16);
    draw_requests(p);
    p->keys = draw_side(p->batch, one_in(4) ? by_size(900, 1500, 4000) : 400, PADDED);
    p->keys.page_size = ONE_OF(0, 0, 1, 3, 16, 16, 64, 256);
    p->keys.two_tables = p->keys.page_size && one_in(4);
    p->keys.slots = one_in(3);
    p->keys.left_padding = one_in(4);
    p->k.order = p->v.order = ONE_OF(DENSE, DENSE, HEADS_FIRST);
    p->splits = ONE_OF(0, 0, 0, 1, 2, 3, 7, by_size(16, 256, 256));
    p->sinks = one_in(4);
    if (one_in(4)) p->flags |= FOVEA_BATCH_INVARIANT;
}

static void draw_latent(problem *p) {
    draw_serving(p);
    p->batch = p->batch > 2 && settings.sizes != GPU_SIZES ? 2 : p->batch;
    p->kv_heads = 1;
    bool decode = !p->queries.lengths && p->queries.length <= 2;
    p->heads = decode ? ONE_OF(8, 16, 20, 64, 128) : ONE_OF(1, 4, 16);
    p->q_v = one_in(2);
    p->dim = p->q_v ? 64 : 576;
    p->dim_v = p->q_v && one_in(4) ? 256 : 512;
    if (!p->q_v) {
        p->stored = V_IN_K;
        p->keys.two_tables = false;
    }
}

/* ---- 8-bit types ---- */

static void draw_fp8_cache(problem *p) {
    if (p->q.dtype == FOVEA_F32) p->q.dtype = FOVEA_BF16;
    p->k.dtype = ONE_OF(FOVEA_E4M3, FOVEA_E4M3, FOVEA_E5M2);
    draw_scale(&p->k, 32);
    draw_scale(&p->v, 32);
}

static void draw_8_bit_output(problem *p) {
    p->out.dtype = ONE_OF(FOVEA_E4M3, FOVEA_E5M2, FOVEA_I8);
    draw_scale(&p->out, 16);
}

static void draw_8_bit_inputs(problem *p, int dtype) {
    p->q.dtype = p->k.dtype = dtype;
    p->v.dtype = dtype == FOVEA_I8 ? ONE_OF(FOVEA_I8, FOVEA_I8, FOVEA_E4M3, FOVEA_E5M2) : dtype;
    draw_scale(&p->q, ONE_OF(64, 64, 1));
    draw_scale(&p->k, 32);
    draw_scale(&p->v, 32);
    p->out.dtype = ONE_OF(FOVEA_BF16, FOVEA_BF16, FOVEA_F16, FOVEA_F32);
    if (one_in(4)) draw_8_bit_output(p);
}

static void draw_8_bit_prefill(problem *p, int dtype) {
    draw_8_bit_inputs(p, dtype);
    if (one_in(4)) p->v.order = KEY_CONTIGUOUS;
    if (one_in(4)) {
        p->dim = ONE_OF(32, 96, 192, 192);
        p->dim_v = p->dim == 192 ? 128 : p->dim;
    }
}

/* ---- Sub-groups ---- */

static void draw_nothing(problem *p) {
    (void)p;
}

/* Those that a GPU's direct kernels serve. */
static void draw_direct_options(problem *p) {
    if (one_in(3)) p->mask = draw_pattern(FOVEA_BOOL);
    if (one_in(3)) p->mask.broadcast = OVER_QUERIES | OVER_HEADS;
    if (one_in(3)) p->bias = draw_pattern(ONE_OF(FOVEA_F32, p->q.dtype, p->q.dtype));
    if (one_in(3)) p->bias.broadcast = OVER_QUERIES | OVER_HEADS;
    if (one_in(6)) p->out.scale = HEAD_SCALE;
    if (one_in(4)) p->dim_v = 8 * draw(1, p->dim / 8);
    p->sinks = one_in(4);
}

static void draw_short(problem *p) {
    p->dim = ONE_OF(24, 32, 64, 64, 80, 128, 200);
    p->queries = draw_side(p->batch, 100, draw(FULL, PACKED_USED));
    p->keys = one_in(2) ? p->queries : draw_side(p->batch, ONE_OF(120, 120, 500), draw(FULL, PACKED_USED));
    p->queries.hint = draw(NO_HINT, LOW_HINT);
    p->keys.hint = draw(NO_HINT, LOW_HINT);
    if (one_in(4)) p->dropout = 0.2;
    draw_direct_options(p);
}

static void draw_step(problem *p) {
    draw_serving(p);
    p->batch = draw(1, p->batch);
    p->keys.page_size = ONE_OF(0, 16, 48);
    p->keys.two_tables &= p->keys.page_size != 0;
    p->keys.left_padding &= !p->keys.page_size;
    p->mask.dtype = p->splits = 0;
    p->flags &= ~(uint32_t)(FOVEA_BATCH_INVARIANT | FOVEA_TREE_MASK);
    draw_direct_options(p);
}

static void draw_f32(problem *p) {
    p->q.dtype = FOVEA_F32;
    p->dim = ONE_OF(16, 40, 64);
    if (one_in(2)) draw_masks(p);
    if (one_in(2)) draw_scores(p);
}

static void draw_f32_inference(problem *p) {
    if (one_in(3)) draw_serving(p);
    draw_f32(p);
    if (one_in(3)) draw_dims(p);
    p->dim = ONE_OF(p->dim, 128, 200);
    if (!is_cache(p) && one_in(4)) p->dropout = 0.2;
}

static void draw_fp8(problem *p) {
    draw_8_bit_prefill(p, ONE_OF(FOVEA_E4M3, FOVEA_E4M3, FOVEA_E5M2));
}

static void draw_int8(problem *p) {
    draw_8_bit_prefill(p, FOVEA_I8);
}

static void draw_blocked(problem *p) {
    draw_8_bit_inputs(p, FOVEA_I8);
    p->dim = ONE_OF(32, 64, 64, 128);
    p->q.order = p->k.order = p->v.order = BLOCKED;
    if (one_in(4)) return;
    p->out = (operand){FOVEA_I8, BLOCKED, HOST_SCALE, 0};
}

static void draw_8_bit_cache(problem *p) {
    one_in(6) ? draw_latent(p) : draw_serving(p);
    draw_fp8_cache(p);
}

/* Prefill and mixed batches on a cache with one factor for each head, which Hopper widens. */
static void draw_8_bit_chunks(problem *p) {
    if (!one_in(3)) draw_serving(p);
    if (one_in(3)) draw_masks(p);
    if (one_in(3)) draw_scores(p);
    if (p->queries.form != PACKED) p->queries = draw_side(p->batch, 150, draw(FULL, PACKED_USED));
    p->dim = p->dim_v = ONE_OF(48, 64, 128, 128);
    p->k.dtype = FOVEA_E4M3;
    p->k.scale = ONE_OF(HOST_SCALE, HEAD_SCALE);
    p->v.scale = ONE_OF(HOST_SCALE, HEAD_SCALE);
}

static void draw_8_bit_serving(problem *p) {
    draw_serving(p);
    draw_8_bit_inputs(p, ONE_OF(FOVEA_E4M3, FOVEA_E4M3, FOVEA_E5M2, FOVEA_I8));
}

static void draw_8_bit_scores(problem *p) {
    one_in(2) ? draw_fp8(p) : draw_int8(p);
    if (one_in(2)) draw_masks(p);
    if (!one_in(4)) draw_scores(p);
}

static void draw_everything(problem *p) {
    int kind = draw(0, 9);
    if (kind == 0) draw_latent(p);
    if (kind >= 6) draw_serving(p);
    if (kind && one_in(3)) draw_dims(p);
    int types = draw(0, 7);
    if (types == 0) draw_fp8_cache(p);
    if (types == 1) draw_8_bit_output(p);
    if (types >= 6 && kind) draw_8_bit_inputs(p, ONE_OF(FOVEA_E4M3, FOVEA_E5M2, FOVEA_I8));
    if (one_in(2)) draw_masks(p);
    if (one_in(2)) draw_scores(p);
    if (one_in(2)) draw_layouts(p);
    if (one_in(4)) p->splits = draw(1, 5);
    if (one_in(8) && !is_8_bit(p->q.dtype)) p->dropout = 0.2;
}

/* ---- Key lists ---- */

/* Call it once the keys are known. */
static void draw_lists_of(problem *p, int query_block, int key_block) {
    list_options *o = &p->lists;
    int longest = 0;
    for (int b = 0; b < p->batch; b++)
        if (side_length(&p->keys, b) > longest) longest = side_length(&p->keys, b);
    int blocks = longest / key_block + 1;
    *o = (list_options){query_block, key_block};
    o->width = one_in(4) ? draw_length(blocks + 2) : draw(blocks / 8 + 1, blocks / 2 + 2);
    o->heads = draw(ALL_HEADS, EACH_HEAD);
    o->order = ONE_OF(DENSE, DENSE, HEADS_FIRST, GAPPED, MISALIGNED, REVERSED);
    o->counts = one_in(2);
    o->broadcast = one_in(5) ? draw(1, OVER_BATCH | OVER_QUERIES) : 0;
    o->counts_broadcast = one_in(3) ? draw(1, OVER_BATCH | OVER_QUERIES | OVER_HEADS) : 0;
    o->bad_share = ONE_OF(0, 0, 10, 60);
    o->repeated_share = ONE_OF(0, 0, 20);
}

static void draw_any_lists(problem *p) {
    int query_block = ONE_OF(1, 1, 2, 16, 50, 64, 128, 256);
    draw_lists_of(p, query_block, ONE_OF(1, 1, 3, 16, 64, 100, 128, 256));
}

static void draw_block_lists(problem *p) {
    p->dim = ONE_OF(64, 128, 128);
    p->keys = draw_side(p->batch, by_size(600, 900, 3000), p->keys.form);
    if (one_in(2)) { /* as in video models */
        p->flags &= ~(uint32_t)(FOVEA_CAUSAL | FOVEA_HAS_WINDOW_LEFT | FOVEA_HAS_WINDOW_RIGHT);
        p->window_left = p->window_right = 0;
    }
    if (one_in(6)) draw_masks(p);
    if (one_in(6)) draw_scores(p);
    int query_block = ONE_OF(64, 128);
    draw_lists_of(p, query_block, one_in(4) ? 192 - query_block : query_block);
}

/* Takes away all that needs a key's position. */
static void make_whole_cache(problem *p) {
    int rows = draw(1, by_size(700, 1500, 6000));
    p->keys = (side){rows, .page_size = ONE_OF(0, 1, 3, 64, 64)};
    p->flags &= FOVEA_CHECK | FOVEA_HAS_SCALE | FOVEA_KEEP_PADDING | FOVEA_BATCH_INVARIANT;
    p->flags |= FOVEA_WHOLE_CACHE;
    p->window_left = p->window_right = p->chunk = 0;
    p->ranges = NO_RANGES;
    p->mask.dtype = p->bias.dtype = 0;
    p->alibi = false;
    if (p->k.scale == BLOCK_SCALE) p->k.scale = HEAD_SCALE;
    if (p->v.scale == BLOCK_SCALE) p->v.scale = HEAD_SCALE;
}

static void draw_top_k(problem *p) {
    one_in(3) ? draw_latent(p) : draw_serving(p);
    if (one_in(4)) draw_fp8_cache(p);
    if (one_in(4)) draw_scores(p);
    if (one_in(3)) make_whole_cache(p);
    draw_lists_of(p, 1, ONE_OF(1, 1, 1, 4, 64));
    if (!one_in(6)) p->lists.heads = draw(ALL_HEADS, EACH_KV_HEAD);
}

/* A latent cache of e4m3 with one factor for each head, which Hopper widens; half of them under top-k lists.
 */
static void draw_8_bit_latent(problem *p) {
    draw_latent(p);
    if (p->q.dtype == FOVEA_F32) p->q.dtype = FOVEA_BF16;
    p->k.dtype = FOVEA_E4M3;
    p->k.scale = ONE_OF(HOST_SCALE, HEAD_SCALE);
    p->v.scale = ONE_OF(HOST_SCALE, HEAD_SCALE);
    if (one_in(3)) draw_masks(p);
    if (one_in(4)) draw_scores(p);
    if (one_in(2)) return;
    draw_lists_of(p, 1, ONE_OF(1, 1, 4, 64));
    p->lists.heads = ALL_HEADS;
}

static void draw_everything_listed(problem *p) {
    draw_everything(p);
    draw_any_lists(p);
}

static void draw_two_caches(problem *p) {
    one_in(2) ? draw_top_k(p) : draw_everything(p);
    p->dropout = 0;
    if (one_in(3)) p->flags |= FOVEA_LSE_WITHOUT_SINK;

    problem *second = new_scratch(sizeof *second);
    *second = (problem){.batch = p->batch, .keys = draw_side(p->batch, 200, draw(FULL, PACKED_USED))};
    if (second->keys.form == PADDED) second->keys.page_size = ONE_OF(0, 2, 64);
    if (p->stored == V_IN_K) second->stored = V_IN_K;
    if (type_bits(p->q.dtype) == 16 && one_in(3))
        second->k = second->v = (operand){FOVEA_E4M3, .scale = HEAD_SCALE};
    if (is_8_bit(p->q.dtype)) second->k = p->k, second->v = p->v;
    if (one_in(3)) make_whole_cache(second);
    if (second->flags & FOVEA_WHOLE_CACHE || one_in(2)) draw_any_lists(second);
    p->second = second;
}

/* ---- Training ---- */

static void draw_dropout(problem *p) {
    p->dropout = ONE_OF(1, 10, 10, 50, 90) / 100.0;
    if (one_in(4)) draw_masks(p);
    if (one_in(4)) draw_scores(p);
}

static void draw_gradients(problem *p) {
    draw_layouts(p);
    p->gradients = (gradient_options){.order = draw_layout(one_in(2))};
    p->gradients.d_out_order = draw_layout(one_in(2));
    p->gradients.f32 = one_in(3);
    p->gradients.only = one_in(3) ? draw(1, WANT_D_SINKS * 2 - 1) : 0;
}

static void draw_all_training(problem *p) {
    if (one_in(3)) draw_dims(p);
    if (one_in(8)) p->q.dtype = FOVEA_F32;
    if (one_in(2)) draw_masks(p);
    if (one_in(2)) draw_scores(p);
    if (one_in(2)) draw_gradients(p);
    if (one_in(3)) p->dropout = 0.2;
    bool shares_keys = p->stored && p->stored != INTERLEAVED_KV;
    if (!shares_keys && p->keys.form == PADDED) p->keys.left_padding = one_in(2);
    if (p->mask.dtype && one_in(4)) p->flags |= FOVEA_TREE_MASK;
}

static void draw_listed_training(problem *p) {
    draw_all_training(p);
    draw_any_lists(p);
}

typedef struct {
    const char *name;
    void (*draw)(problem *);
    int count; /* in the simulator */
} random_group;

static void backward_cases(void) {
    static const random_group groups[] = {
        {"core", draw_nothing, 24},
        {"masks", draw_masks, 24},
        {"scores", draw_scores, 24},
        {"dropout", draw_dropout, 10},
        {"layouts", draw_gradients, 16},
        {"dims", draw_dims, 16},
        {"f32", draw_f32, 6},
        {"all", draw_all_training, 30},
        {"lists/blocks", draw_block_lists, 12},
        {"lists/all", draw_listed_training, 14},
    };
    for (int g = 0; g < COUNT_OF(groups); g++) {
        for (int i = 0; i < groups[g].count * by_size(1, 2, 4); i++) {
            CASE ("backward/random/%s/%03d", groups[g].name, i) {
                problem p = draw_core();
                groups[g].draw(&p);
                p.no_lse = false;
                p.out.scale = NO_SCALE;
                p.gradients.d_lse = one_in(3);
                check_backward_problem(&p);
            }
        }
    }
}

void random_cases(void) {
    static const random_group groups[] = {
        {"core", draw_nothing, 40},
        {"masks", draw_masks, 36},
        {"scores", draw_scores, 36},
        {"layouts", draw_layouts, 24},
        {"dims", draw_dims, 30},
        {"f32", draw_f32_inference, 16},
        {"short", draw_short, 80},
        {"step", draw_step, 40},
        {"dropout", draw_dropout, 12},
        {"serving", draw_serving, 48},
        {"mla", draw_latent, 12},
        {"8bit/fp8", draw_fp8, 20},
        {"8bit/int8", draw_int8, 14},
        {"8bit/output", draw_8_bit_output, 8},
        {"8bit/blocked", draw_blocked, 6},
        {"8bit/cache", draw_8_bit_cache, 16},
        {"8bit/chunks", draw_8_bit_chunks, 20},
        {"8bit/serving", draw_8_bit_serving, 12},
        {"8bit/latent", draw_8_bit_latent, 12},
        {"8bit/scores", draw_8_bit_scores, 12},
        {"all", draw_everything, 40},
        {"lists/blocks", draw_block_lists, 16},
        {"lists/top-k", draw_top_k, 24},
        {"lists/all", draw_everything_listed, 24},
        {"lists/second-cache", draw_two_caches, 20},
    };
    for (int g = 0; g < COUNT_OF(groups); g++) {
        for (int i = 0; i < groups[g].count * by_size(1, 2, 3); i++) {
            CASE ("random/%s/%03d", groups[g].name, i) {
                problem p = draw_core();
                groups[g].draw(&p);
                check_problem(&p);
            }
        }
    }
    backward_cases();
}
