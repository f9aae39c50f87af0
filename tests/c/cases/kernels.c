/* kernels/: every row of variants.def that computes attention or its gradients is reached and run, so a new
 * row needs no new case. A search through a catalogue of problems, by planning alone, finds those that a
 * forward kernel serves. A backward kernel gets the widest problem that its row describes. */
#include <stdlib.h>
#include <string.h>

#include "cuda/shared/variant.h"
#undef COUNT_OF /* the harness has its own */

#include "cases/cases.h"

static const fv_variant rows[] = {
#define VARIANT(id, source, ...) {.name = #id, __VA_ARGS__},
#include "cuda/shared/variants.def"
#undef VARIANT
};

static const int types[][3] = {{FOVEA_BF16, FOVEA_BF16, FOVEA_BF16}, {FOVEA_F16, FOVEA_F16, FOVEA_F16},
                               {FOVEA_F32, FOVEA_F32, FOVEA_F32},    {FOVEA_BF16, FOVEA_E4M3, FOVEA_E4M3},
                               {FOVEA_BF16, FOVEA_E5M2, FOVEA_E5M2}, {FOVEA_F16, FOVEA_E4M3, FOVEA_E4M3},
                               {FOVEA_F16, FOVEA_E5M2, FOVEA_E5M2},  {FOVEA_E4M3, FOVEA_E4M3, FOVEA_E4M3},
                               {FOVEA_E5M2, FOVEA_E5M2, FOVEA_E5M2}, {FOVEA_I8, FOVEA_I8, FOVEA_I8},
                               {FOVEA_I8, FOVEA_I8, FOVEA_E4M3},     {FOVEA_I8, FOVEA_I8, FOVEA_E5M2},
                               {FOVEA_BF16, FOVEA_E4M3, FOVEA_E5M2}};

static const int dims[][2] = {{32, 32},   {64, 64},   {96, 96},   {128, 128}, {160, 160}, {192, 128},
                              {192, 192}, {256, 256}, {512, 512}, {576, 512}, {64, 512}};

/* Query heads for each KV head, queries, keys and KV heads; the cheapest first. */
static const int shapes[][4] = {{1, 13, 45, 2},   {2, 50, 75, 2},     {4, 1, 531, 2},     {8, 3, 397, 1},
                                {16, 4, 290, 1},  {1, 201, 333, 2},   {2, 403, 403, 1},   {1, 29, 45, 600},
                                {1, 771, 771, 3}, {1, 2100, 2100, 2}, {1, 4200, 4200, 32}};

enum {
    CAUSAL = 1,
    SOFTCAP = 2,
    MASKED = 4,
    PAGED = 8,
    SCALED = 16,
    PORTABLE = 32,
    WITH_BIAS = 64,
    WITH_DROPOUT = 128,
    WITHOUT_LSE = 256,
    OPTION_SETS = 512
};
enum { PER_SHAPE = COUNT_OF(types) * COUNT_OF(dims) * OPTION_SETS, CATALOGUE = PER_SHAPE * COUNT_OF(shapes) };

static problem from_catalogue(int index) {
    const int *shape = shapes[index / PER_SHAPE], *type = types[index / OPTION_SETS % COUNT_OF(types)];
    const int *dim = dims[index / OPTION_SETS / COUNT_OF(types) % COUNT_OF(dims)];
    problem p = {.heads = shape[0] * shape[3],
                 .kv_heads = shape[3],
                 .dim = dim[0],
                 .dim_v = dim[1],
                 .queries = {shape[1]},
                 .keys = {shape[2]},
                 .q = {type[0]},
                 .k = {type[1]},
                 .v = {type[2]},
                 .q_gain = 3};
    p.q_v = p.dim_v > p.dim && !is_8_bit(p.q.dtype);
    if (p.dim == 576 && p.k.dtype == p.v.dtype) p.stored = V_IN_K;
    if (index & CAUSAL) p.flags |= FOVEA_CAUSAL;
    if (index & SOFTCAP) p.softcap = 10;
    if (index & MASKED) p.mask = (pattern){FOVEA_BOOL, .broadcast = OVER_HEADS, .hidden_share = 30};
    if (index & WITH_BIAS)
        p.bias = (pattern){is_8_bit(p.q.dtype) ? FOVEA_F32 : p.q.dtype, .broadcast = OVER_HEADS};
    if (index & PAGED) p.keys.page_size = 16;
    if (index & SCALED && is_8_bit(p.k.dtype)) {
        p.k.scale = p.v.scale = BLOCK_SCALE;
        p.k.block = p.v.block = 32;
    }
    if (index & WITH_DROPOUT) p.dropout = 0.25;
    if (index & PORTABLE) p.flags |= FOVEA_PORTABLE;
    p.no_lse = index & WITHOUT_LSE;
    return p;
}

/* A row that serves key lists also gets problems with each of these. */
static const list_options list_kinds[] = {{128, 128, 3, EACH_HEAD},    {64, 64, 4, EACH_HEAD},
                                          {128, 128, 3, EACH_KV_HEAD}, {64, 64, 4, EACH_KV_HEAD},
                                          {1, 1, 150, ALL_HEADS},      {1, 64, 3, EACH_KV_HEAD},
                                          {128, 64, 5, EACH_HEAD}};

static problem with_lists(problem p, int kind) {
    p.lists = list_kinds[kind];
    p.lists.bad_share = p.lists.repeated_share = 10;
    return p;
}

/* The kernel that make_attention's arguments would plan, without building their arrays. */
static const char *planned_kernel(const problem *p) {
    static _Alignas(256) float memory[1];
    int page = p->keys.page_size, keys = p->keys.length, pages = page ? (keys + page - 1) / page : 1;
    fovea_attention_args a =
        FOVEA_ATTENTION_ARGS(.flags = p->flags, .on = {.device = settings.device}, .softcap = p->softcap,
                             .dropout_p = p->dropout,
                             .q = fovea_contiguous(NULL, p->q.dtype, 1, p->queries.length, p->heads, p->dim),
                             .k = fovea_contiguous(NULL, p->k.dtype, pages, page ? page : keys, p->kv_heads,
                                                   p->dim),
                             .v = fovea_contiguous(NULL, p->v.dtype, pages, page ? page : keys, p->kv_heads,
                                                   p->dim_v),
                             .out = fovea_contiguous(NULL, is_8_bit(p->q.dtype) ? FOVEA_BF16 : p->q.dtype, 1,
                                                     p->queries.length, p->heads, p->dim_v));
    if (p->q_v) a.q_v = fovea_contiguous(NULL, p->q.dtype, 1, p->queries.length, p->heads, p->dim_v);
    a.k.data = memory;
    if (p->stored == V_IN_K) {
        a.v = a.k;
        a.v.shape[3] = p->dim_v;
    }
    if (!p->no_lse) a.lse = fovea_contiguous(NULL, FOVEA_F32, 1, p->queries.length, p->heads, 1);
    if (p->mask.dtype) a.mask = fovea_contiguous(NULL, p->mask.dtype, 1, p->queries.length, 1, keys);
    if (p->bias.dtype) a.bias = fovea_contiguous(NULL, p->bias.dtype, 1, p->queries.length, 1, keys);
    if (p->k.scale)
        a.k.scale = a.v.scale = (fovea_scale){memory, 1, p->k.block, {1, keys / p->k.block + 1, 1}, {0, 1}};
    if (p->lists.key_block) {
        const list_options *o = &p->lists;
        int heads = o->heads == EACH_HEAD ? p->heads : o->heads == EACH_KV_HEAD ? p->kv_heads : 1;
        a.key_lists =
            (fovea_key_lists){fovea_contiguous(NULL, FOVEA_I32, 1,
                                               ceil_div(p->queries.length, o->query_block), heads, o->width),
                              .query_block = o->query_block, .key_block = o->key_block};
    }
    const int32_t *given = (const int32_t *)memory;
    if (page) a.kv_seqs = (fovea_sequences){.lengths = given, .pages = {given, .rows = 1, .columns = pages}};
    fovea_plan plan = {.size = sizeof plan};
    return fovea_attention_plan(&a, &plan) == FOVEA_OK ? plan.kernel : "";
}

static const char *const *catalogue_kernels(void) {
    static const char *kernels[CATALOGUE];
    for (int i = kernels[0] ? CATALOGUE : 0; i < CATALOGUE; i++) {
        problem p = from_catalogue(i);
        kernels[i] = planned_kernel(&p);
    }
    return kernels;
}

static int architecture(void) {
    fovea_device_info info = {.size = sizeof info};
    return EXPECT_OK(fovea_device_describe(settings.device, &info)) ? atoi(info.architecture + strlen("sm_"))
                                                                    : 0;
}

static bool is_built_for(const fv_variant *row, int arch) {
    return row->min_arch <= arch && (!row->max_arch || arch <= row->max_arch);
}

/* Elsewhere a kernel may need more shared memory than there is, or other instructions. */
static void give_up_on(const fv_variant *row) {
    bool at_home = architecture() == (is_built_for(row, 90) ? 90 : row->min_arch);
    if (at_home && !settings.allow_unsupported) fail("no problem plans it");
    skip("no problem plans it on this device");
}

static void check_planned(const problem *p, const fv_variant *row) {
    fovea_attention_args a = make_attention(p), d = attention_on_device(&a);
    fovea_plan plan = {.size = sizeof plan};
    if (EXPECT_OK(fovea_attention_plan(&d, &plan)) && EXPECT(!strcmp(plan.kernel, row->name)))
        check_attention(&a);
}

/* This and the next return whether any problem plans the row. */
static bool run_without_lists(const fv_variant *row, int runs) {
    const char *const *kernels = catalogue_kernels();
    int *served = new_scratch(CATALOGUE * sizeof(int)), count = 0;
    /* A larger shape is used only where the time allows it, or no smaller one will do. */
    for (int i = 0; i < CATALOGUE && (!count || i % PER_SHAPE || i / PER_SHAPE < by_size(6, 6, 9)); i++)
        if (!strcmp(kernels[i], row->name)) served[count++] = i;
    if (!count || (served[0] / PER_SHAPE == COUNT_OF(shapes) - 1 && !needs_sizes(GPU_SIZES))) return count;
    for (int run = 0; run < runs && !case_is_decided(); run++) {
        problem p = from_catalogue(served[draw(0, count - 1)]);
        check_planned(&p, row);
    }
    return true;
}

/* Planning the whole catalogue with every kind of list would take too long, so problems are drawn from it,
 * each with a quarter of the options. */
static bool run_with_lists(const fv_variant *row, int runs) {
    enum { TRIES = 200000 };
    int found = 0;
    for (int i = 0; i < TRIES && found < runs && !case_is_decided(); i++) {
        int shapes_in_use = i < TRIES / 2 ? by_size(6, 6, 9) : COUNT_OF(shapes) - 1;
        problem p = from_catalogue(draw(0, PER_SHAPE * shapes_in_use - 1) & ~draw(0, OPTION_SETS - 1));
        p = with_lists(p, draw(0, COUNT_OF(list_kinds) - 1));
        if (strcmp(planned_kernel(&p), row->name) != 0) continue;
        check_planned(&p, row);
        found++;
    }
    return found;
}

static void run_forward_kernel(const fv_variant *row, int runs) {
    bool ran = run_without_lists(row, runs);
    if (row->features & LIST_FEATURES) ran |= run_with_lists(row, runs);
    if (!ran && row->features & FEATURE_SCALED_CACHE)
        ran = run_on_scaled_cache(row->name, row->dim, row->rows, row->k_type == ANY_4_BIT);
    if (!ran) give_up_on(row);
}

/* With every option that the row serves, which no leaner row does. */
static problem widest_problem(const fv_variant *row) {
    enum { PAST_TENSOR_CORES = 264 };
    bool is_plain = row->family == FAMILY_PLAIN;
    problem p = {.heads = 2,
                 .kv_heads = 1,
                 .dim = is_plain ? PAST_TENSOR_CORES : row->dim,
                 .dim_v = is_plain ? 8 : row->dim_v,
                 .queries = {by_size(140, 140, 1100)},
                 .keys = {by_size(270, 270, 1300)},
                 .q = {row->q_type},
                 .q_gain = 3,
                 .flags = FOVEA_CAUSAL | (row->family == FAMILY_PORTABLE ? FOVEA_PORTABLE : 0),
                 .softcap = row->features & FEATURE_SOFTCAP ? 10 : 0,
                 .alibi = row->features & FEATURE_ALIBI,
                 .dropout = row->features & FEATURE_DROPOUT ? 0.1 : 0};
    if (row->features & FEATURE_BIAS)
        p.bias = (pattern){row->q_type ? row->q_type : FOVEA_F32, GAPPED, OVER_HEADS};
    if (row->pass != PASS_BACKWARD_BIAS) p.gradients.only = WANT_DQ | WANT_DK | WANT_DV;
    return p;
}

/* Returns whether the problem plans the row. A plan names only the kernel that holds keys; the others are
 * chosen by the same rule. */
static bool run_if_planned(const problem *p, const fv_variant *row) {
    fovea_backward_args b = make_backward(p), d = backward_on_device(&b);
    fovea_plan plan = {.size = sizeof plan};
    bool is_named = row->pass == PASS_BACKWARD || row->pass == PASS_BACKWARD_KEYS;
    if (!is_built_for(row, architecture()) || fovea_attention_backward_plan(&d, &plan) != FOVEA_OK ||
        (is_named && strcmp(plan.kernel, row->name) != 0))
        return false;
    check_backward(&b);
    return true;
}

static void run_backward_kernel(const fv_variant *row) {
    problem p = widest_problem(row);
    bool ran = run_if_planned(&p, row), ran_lists = false;
    for (int kind = 0; row->features & LIST_FEATURES && kind < COUNT_OF(list_kinds) && !ran_lists; kind++) {
        problem listed = with_lists(p, kind);
        ran_lists = run_if_planned(&listed, row);
    }
    if (!ran && !ran_lists) give_up_on(row);
}

static bool is_built(const fv_variant *row) {
    for (int32_t index = 0; fovea_kernel_name(index); index++)
        if (!strcmp(fovea_kernel_name(index), row->name)) return true;
    return false;
}

void kernel_cases(void) {
    /* The cases choose a family by themselves. */
    if (settings.device == FOVEA_CPU || settings.flags & FOVEA_PORTABLE || settings.persistent) return;
    for (const fv_variant *row = rows; row < rows + COUNT_OF(rows); row++) {
        if (row->family == FAMILY_NONE || !is_built(row)) continue;
        if (row->pass == PASS_FORWARD)
            CASE ("kernels/%s", row->name) run_forward_kernel(row, by_size(1, 1, 6));
        else
            CASE ("kernels/%s", row->name) run_backward_kernel(row);
    }
}
