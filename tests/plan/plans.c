/* The GPU planner, on described GPUs.
 *
 *     test_plan record     prints the plans of seeded problems. The test compares them with plans.txt, so a
 *                          change to the planner shows in review as the plans that it changes. The target
 *                          `record_plans` rewrites that file.
 *     test_plan features   checks that a feature reaches only the paths that list it
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "core/backend.h"
#include "core/validate/validate.h"
#include "cuda/plan/forward.h"

#define CHECK(condition)                                                                        \
    do {                                                                                        \
        if (condition) break;                                                                   \
        printf("%s:%d: failed: %s (%s)\n", __FILE__, __LINE__, #condition, fovea_last_error()); \
        exit(1);                                                                                \
    } while (0)

/* No array exists: planning only notes which pointers are given. */
static const int32_t given[1];

static fv_gpu describe_gpu(int32_t arch) {
    fv_gpu gpu = {.arch = arch, .multiprocessors = arch == 90 ? 132 : 108, .l2_bytes = 50 << 20};
    gpu.shared_bytes = (arch == 90 ? 227 : 163) << 10;
    gpu.shared_bytes_per_sm = gpu.shared_bytes + 1024;
    for (int kernel = 0; kernel < KERNEL_COUNT; kernel++) gpu.is_built[kernel] = true;
    return gpu;
}

static fv_attention validate(const fovea_attention_args *args) {
    fv_attention problem;
    CHECK(fv_validate_attention(args, true, &problem) == FOVEA_OK);
    return problem;
}

/* ---- Recorded plans ---- */

static int draw_from(const int *choices, size_t count) {
    static uint64_t state = 1;
    state = state * 6364136223846793005u + 1442695040888963407u;
    return choices[(state >> 33) % count];
}

#define ONE_OF(...) draw_from((const int[]){__VA_ARGS__}, sizeof((const int[]){__VA_ARGS__}) / sizeof(int))

typedef enum { DENSE, LENGTHS, PACKED, PAGED } storage;
typedef enum { NONE, CAUSAL, WINDOW, MASK, BIAS, SOFTCAP, INVARIANT, SPLITS } option;

static void add_option(fovea_attention_args *a, option chosen, int keys) {
    int64_t entries = a->q.shape[0], rows = a->q.shape[1];
    switch (chosen) {
    case NONE: break;
    case CAUSAL: a->flags = FOVEA_CAUSAL; break;
    case WINDOW:
        a->flags = FOVEA_CAUSAL;
        a->window_left = 1023;
        break;
    case MASK: a->mask = fovea_contiguous(NULL, FOVEA_BOOL, entries, rows, 1, keys); break;
    case BIAS: a->bias = fovea_contiguous(NULL, FOVEA_BF16, 1, rows, 1, keys); break;
    case SOFTCAP: a->softcap = 50; break;
    case INVARIANT: a->flags = FOVEA_CAUSAL | FOVEA_BATCH_INVARIANT; break;
    case SPLITS: a->splits = 3; break;
    }
}

/* Prints what it draws. */
static fovea_attention_args draw_problem(void) {
    static const char *const storages[] = {"dense", "lengths", "packed", "paged"};
    static const char *const options[] = {"",      " causal",  " window",    " mask",
                                          " bias", " softcap", " invariant", " splits"};
    fovea_dtype q_type =
        ONE_OF(FOVEA_BF16, FOVEA_BF16, FOVEA_BF16, FOVEA_F16, FOVEA_F16, FOVEA_E4M3, FOVEA_F32);
    fovea_dtype kv_type = ONE_OF(0, 0, 0, 0, 0, 1) && dtype_bits(q_type) == 16 ? FOVEA_E4M3 : q_type;
    int batch = ONE_OF(1, 1, 2, 8, 64);
    int keys = ONE_OF(48, 256, 1024, 4096, 16384);
    int queries = ONE_OF(1, 1, 4, keys / 8, keys, keys);
    int kv_heads = ONE_OF(1, 4, 8, 16);
    int heads = kv_heads * ONE_OF(1, 1, 4, 7);
    int dim = ONE_OF(32, 64, 64, 96, 100, 128, 128, 128, 192, 256, 512);
    storage stored = ONE_OF(DENSE, DENSE, DENSE, LENGTHS, PACKED, PAGED, PAGED);
    int page = ONE_OF(1, 16, 256);
    option chosen =
        ONE_OF(NONE, NONE, CAUSAL, CAUSAL, CAUSAL, CAUSAL, WINDOW, MASK, BIAS, SOFTCAP, INVARIANT, SPLITS);
    printf("%s/%s %dx%d:%d heads %d/%d dim %d %s", fovea_dtype_name(q_type), fovea_dtype_name(kv_type), batch,
           queries, keys, heads, kv_heads, dim, storages[stored]);
    if (stored == PAGED) printf(" %d", page);
    printf("%s", options[chosen]);

    int entries = stored == PACKED ? 1 : batch, together = batch / entries, columns = ceil_div(keys, page);
    fovea_attention_args a = FOVEA_ATTENTION_ARGS(.batch = batch);
    a.q = fovea_contiguous(NULL, q_type, entries, together * queries, heads, dim);
    a.out = fovea_contiguous(NULL, q_type == FOVEA_E4M3 ? FOVEA_BF16 : q_type, entries, together * queries,
                             heads, dim);
    a.k = stored == PAGED ? fovea_contiguous(NULL, kv_type, batch * columns, page, kv_heads, dim)
                          : fovea_contiguous(NULL, kv_type, entries, together * keys, kv_heads, dim);
    a.v = a.k;
    if (stored == LENGTHS || stored == PAGED) a.kv_seqs.lengths = given;
    if (stored == PAGED) a.kv_seqs.pages = (fovea_page_table){.k = given, .rows = batch, .columns = columns};
    if (stored == PACKED) {
        a.q_seqs = (fovea_sequences){.offsets = given, .max_length = queries};
        a.kv_seqs = (fovea_sequences){.offsets = given, .max_length = keys};
    }
    add_option(&a, chosen, keys);
    return a;
}

static void print_plan(const fv_attention_plan *plan) {
    static const char *const kinds[] = {
        [ROUND_ROBIN] = "round-robin", [PAIRED] = "paired", [CLAIMED] = "claimed", [STREAM_K] = "stream-k"};
    const fv_tiled *t = &plan->tiled;
    const fv_grids *grids = &plan->grids;
    printf(" -> %s", fv_variants[plan->kernel].name);
    if (plan->kernel == plan->direct.kernel)
        printf(" parts %d splits %d grid %lld threads %d shared %d copies %u bytes %lld",
               plan->direct.work.parts.value, plan->direct.work.splits.value, (long long)grids->attention,
               plan->direct.block_size.threads, plan->direct.block_size.shared_bytes, plan->repacked,
               (long long)plan->workspace_bound);
    else if (plan->kernel != KERNEL_plain)
        printf(" %s pack %d splits %d grids %lld %lld %lld %lld copies %u bytes %lld",
               kinds[t->distribution.kind], t->tiling.pack, t->uniform.splits, (long long)grids->summarize,
               (long long)grids->schedule, (long long)grids->attention, (long long)grids->combine,
               plan->repacked, (long long)plan->workspace_bound);
    printf("\n");
}

static void record_plans(void) {
    enum { PROBLEMS = 300 };
    for (int i = 0; i < PROBLEMS; i++) {
        fv_gpu gpu = describe_gpu(ONE_OF(90, 90, 90, 80));
        printf("sm_%d ", gpu.arch);
        fovea_attention_args args = draw_problem();
        fv_attention problem = validate(&args);
        fv_attention_plan plan;
        if (fv_plan_attention(&problem, &gpu, 0, &plan) == FOVEA_OK)
            print_plan(&plan);
        else
            printf(" -> refused\n");
    }
}

/* ---- Features ---- */

static void check_features(void) {
    const fv_gpu gpu = describe_gpu(90);
    const fovea_executor cpu = {.device = FOVEA_CPU};
    fovea_tensor tensor = fovea_contiguous(NULL, FOVEA_BF16, 2, 1000, 8, 128);
    const fv_attention basic =
        validate(&FOVEA_ATTENTION_ARGS(.q = tensor, .k = tensor, .v = tensor, .out = tensor));
    CHECK(basic.features == 0);

    int refused = 0;
    for (int bit = 0; bit < 32; bit++) {
        fv_attention problem = basic;
        problem.features = 1u << bit;
        problem.lists = (fv_lists){.width = 4, .query_block = 128, .key_block = 128, .heads_per_list = 1};
        if (problem.features == FEATURE_D_BIAS) continue; /* no forward problem has it */
        bool listed = false;
        for (int kernel = 0; kernel < KERNEL_COUNT; kernel++)
            listed |=
                fv_variants[kernel].pass == PASS_FORWARD && uses_only(&problem, fv_variants[kernel].features);

        fv_attention_plan plan;
        fovea_plan cpu_plan;
        if (listed) {
            CHECK(fv_plan_attention(&problem, &gpu, 0, &plan) == FOVEA_OK);
            CHECK(uses_only(&problem, fv_variants[plan.kernel].features));
        } else { /* as for an option that validation knows and nothing serves yet */
            CHECK(fv_plan_attention(&problem, &gpu, 0, &plan) == FOVEA_UNSUPPORTED);
            CHECK(fv_cpu_backend.plan(&problem, &cpu, &cpu_plan) == FOVEA_UNSUPPORTED);
            CHECK(fv_cpu_backend.attention(&problem, &cpu) == FOVEA_UNSUPPORTED);
            refused++;
        }
    }
    CHECK(refused > 0);

    /* A feature that only the general kernel lists goes there. */
    fv_attention_plan plan;
    fv_attention extreme = validate(
        &FOVEA_ATTENTION_ARGS(.q = tensor, .k = tensor, .v = tensor, .out = tensor, .softcap = 1e38f));
    CHECK(fv_plan_attention(&extreme, &gpu, 0, &plan) == FOVEA_OK && plan.kernel == KERNEL_plain);
}

int main(int count, char **arguments) {
    CHECK(count == 2);
    if (!strcmp(arguments[1], "record")) {
        record_plans();
    } else {
        CHECK(!strcmp(arguments[1], "features"));
        check_features();
    }
    return 0;
}
