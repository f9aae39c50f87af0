/* Runs FLASH_ATTN_EXT on Fovea's back end and on ggml's own for the CPU. GGML_BACKEND_PATH names the former.
 *
 *     compare                    checks that they agree, with the masks that llama.cpp makes
 *     compare --time THREADS     times prefill and decoding over 8,192 keys
 */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ggml-alloc.h"
#include "ggml-backend.h"

#define COUNT(array) (sizeof(array) / sizeof *(array))

typedef enum { NO_MASK, CAUSAL, WINDOW, INTERLEAVED, SOME_EMPTY, BIASED, PER_HEAD, MASK_KINDS } mask_kind;

typedef struct {
    enum ggml_type k_type, v_type;
    int64_t batch, queries, keys, heads, kv_heads, dim;
    mask_kind mask;
    bool sinks;
    float softcap, max_bias;
    int layers; /* operations in the graph, each with a cache of its own */
} problem;

typedef struct {
    struct ggml_context *context;
    ggml_backend_buffer_t buffer;
    struct ggml_cgraph *graph;
    struct ggml_tensor *out; /* the last layer's */
} computation;

static void require(bool condition, const char *what) {
    if (condition) return;
    fprintf(stderr, "compare: %s\n", what);
    exit(1);
}

static float uniform(void) {
    static uint32_t state = 1;
    state = state * 1664525 + 1013904223;
    return (float)(state >> 8) * 0x1p-23f - 1;
}

/* Random rows repeat with a period that is prime, since quantising a long cache takes seconds. */
static void fill(struct ggml_tensor *tensor, float size) {
    enum { PERIOD = 1021, MAX_CHANNELS = 256 };
    size_t row_bytes = ggml_row_size(tensor->type, tensor->ne[0]);
    for (int64_t row = 0; row < ggml_nrows(tensor); row++) {
        char *to = (char *)tensor->data + row * row_bytes;
        if (row >= PERIOD) {
            memcpy(to, to - PERIOD * row_bytes, row_bytes);
            continue;
        }
        float values[MAX_CHANNELS];
        for (int64_t c = 0; c < tensor->ne[0]; c++) values[c] = size * uniform();
        ggml_quantize_chunk(tensor->type, values, to, 0, 1, tensor->ne[0], NULL);
    }
}

static float mask_entry(const problem *p, int64_t entry, int64_t head, int64_t query, int64_t key) {
    int64_t position = query + p->keys - p->queries - entry;
    if (key > position) return -INFINITY;
    switch (p->mask) {
    case WINDOW: return key > position - 100 ? 0 : -INFINITY;
    case INTERLEAVED: return key / 7 % 3 == query % 3 ? 0 : -INFINITY; /* sequences that share a cache */
    case SOME_EMPTY: return (query + entry) % 2 ? -INFINITY : 0;
    case BIASED: return key % 5 ? 2 * uniform() : -INFINITY;
    case PER_HEAD: return key % p->heads == head ? -INFINITY : 0;
    default: return 0;
    }
}

static void fill_mask(const problem *p, struct ggml_tensor *mask) {
    ggml_fp16_t *to = mask->data;
    for (int64_t entry = 0; entry < p->batch; entry++)
        for (int64_t head = 0; head < mask->ne[2]; head++)
            for (int64_t query = 0; query < p->queries; query++)
                for (int64_t key = 0; key < p->keys; key++)
                    *to++ = ggml_fp32_to_fp16(mask_entry(p, entry, head, query, key));
}

/* As in llama.cpp, a token's heads are neighbours. */
static struct ggml_tensor *new_operand(struct ggml_context *context, const problem *p, enum ggml_type type,
                                       int64_t tokens, int64_t heads) {
    return ggml_permute(context, ggml_new_tensor_4d(context, type, p->dim, heads, tokens, p->batch), 0, 2, 1,
                        3);
}

static computation build(const problem *p) {
    struct ggml_context *context =
        ggml_init((struct ggml_init_params){.mem_size = 1 << 20, .no_alloc = true});
    computation c = {.context = context, .graph = ggml_new_graph(context)};
    struct ggml_tensor *q = new_operand(context, p, GGML_TYPE_F32, p->queries, p->heads), *mask = NULL;
    if (p->mask != NO_MASK)
        mask = ggml_new_tensor_4d(context, GGML_TYPE_F16, p->keys, p->queries,
                                  p->mask == PER_HEAD ? p->heads : 1, p->batch);
    for (int layer = 0; layer < p->layers; layer++) {
        struct ggml_tensor *k = new_operand(context, p, p->k_type, p->keys, p->kv_heads);
        struct ggml_tensor *v = new_operand(context, p, p->v_type, p->keys, p->kv_heads);
        c.out =
            ggml_flash_attn_ext(context, q, k, v, mask, 1 / sqrtf((float)p->dim), p->max_bias, p->softcap);
        if (p->sinks)
            ggml_flash_attn_ext_add_sinks(c.out, ggml_new_tensor_1d(context, GGML_TYPE_F32, p->heads));
        ggml_build_forward_expand(c.graph, c.out);
    }
    c.buffer = ggml_backend_alloc_ctx_tensors_from_buft(context, ggml_backend_cpu_buffer_type());
    require(c.buffer, "out of memory");
    for (struct ggml_tensor *t = ggml_get_first_tensor(context); t; t = ggml_get_next_tensor(context, t))
        if (t->op == GGML_OP_NONE && t != mask) fill(t, 2);
    if (mask) fill_mask(p, mask);
    return c;
}

static void discard(computation c) {
    ggml_backend_buffer_free(c.buffer);
    ggml_free(c.context);
}

/* Returns the microseconds that it took. */
static int64_t run(ggml_backend_t backend, computation c) {
    int64_t start = ggml_time_us();
    require(ggml_backend_graph_compute(backend, c.graph) == GGML_STATUS_SUCCESS, "an operation failed");
    return ggml_time_us() - start;
}

/* The squared error over the squared size of ggml's result: the measure of ggml's own tests. */
static double disagreement(ggml_backend_t fovea, ggml_backend_t ggml, computation c) {
    size_t bytes = ggml_nbytes(c.out);
    float *expected = malloc(bytes), *actual = c.out->data;
    require(expected, "out of memory");
    run(ggml, c);
    memcpy(expected, actual, bytes);
    memset(actual, 0xFF, bytes);
    run(fovea, c);
    double error = 0, size = 0;
    for (size_t i = 0; i < bytes / sizeof(float); i++) {
        error += pow(actual[i] - expected[i], 2);
        size += pow(expected[i], 2);
    }
    free(expected);
    return error / size;
}

static const enum ggml_type caches[][2] = {
    {GGML_TYPE_F16, GGML_TYPE_F16},   {GGML_TYPE_BF16, GGML_TYPE_BF16}, {GGML_TYPE_Q8_0, GGML_TYPE_Q8_0},
    {GGML_TYPE_Q4_0, GGML_TYPE_Q4_0}, {GGML_TYPE_Q8_0, GGML_TYPE_Q4_0},
};

static void check_declined(ggml_backend_t fovea, problem p, const char *complaint) {
    computation c = build(&p);
    require(!ggml_backend_supports_op(fovea, c.out), complaint);
    discard(c);
}

static void check(ggml_backend_t fovea, ggml_backend_t ggml) {
    const double bound = 5e-4; /* that of ggml's tests */
    int cases = 0;
    for (size_t cache = 0; cache < COUNT(caches); cache++) {
        for (mask_kind mask = NO_MASK; mask < MASK_KINDS; mask++) {
            for (int64_t queries = 1; queries <= 81; queries *= 9, cases++) {
                problem p = {caches[cache][0],
                             caches[cache][1],
                             .batch = 2,
                             .queries = queries,
                             .keys = 333,
                             .heads = 6,
                             .kv_heads = 2,
                             .dim = 64,
                             .mask = mask,
                             .sinks = cases % 2,
                             .softcap = cases % 4 == 0 ? 2 : 0,
                             .layers = 1};
                computation c = build(&p);
                require(ggml_backend_supports_op(fovea, c.out), "a case was declined");
                double error = disagreement(fovea, ggml, c);
                if (!(error <= bound)) fprintf(stderr, "case %d has an error of %g\n", cases, error);
                require(error <= bound, "the back ends disagree");
                discard(c);
            }
        }
    }
    problem alibi = {GGML_TYPE_F16, GGML_TYPE_F16, 1, 1, 32, 1, 1, 64, CAUSAL, .max_bias = 8, .layers = 1};
    problem q5_0 = {GGML_TYPE_F16, GGML_TYPE_Q5_0, 1, 1, 32, 1, 1, 64, CAUSAL, .layers = 1};
    check_declined(fovea, alibi, "ALiBi was accepted");
    check_declined(fovea, q5_0, "q5_0 was accepted");
    printf("%d cases agree\n", cases);
}

/* The back ends take turns for a second, and each one's best time counts. */
static void time_problem(ggml_backend_t fovea, ggml_backend_t ggml, const problem *p) {
    computation c = build(p);
    double ours = INFINITY, theirs = INFINITY, to_ms = 1e-3 / p->layers;
    int64_t end = ggml_time_us() + 1000000;
    do {
        ours = fmin(ours, (double)run(fovea, c) * to_ms);
        theirs = fmin(theirs, (double)run(ggml, c) * to_ms);
    } while (ggml_time_us() < end);
    printf("%-5s %-5s %7d %10.3f %10.3f %6.2fx\n", ggml_type_name(p->k_type), ggml_type_name(p->v_type),
           (int)p->queries, theirs, ours, theirs / ours);
    fflush(stdout);
    discard(c);
}

/* Llama 3 8B's heads. Decoding goes through several layers, so that it reads the caches from memory. */
static void time_all(ggml_backend_t fovea, ggml_backend_t ggml) {
    printf("K     V     queries    ggml ms   Fovea ms\n");
    for (size_t cache = 0; cache < COUNT(caches); cache++) {
        problem p = {caches[cache][0], caches[cache][1], .batch = 1, .queries = 1,   .keys = 8192,
                     .heads = 32,      .kv_heads = 8,    .dim = 128, .mask = CAUSAL, .layers = 16};
        time_problem(fovea, ggml, &p);
        p.queries = 512;
        p.layers = 1;
        time_problem(fovea, ggml, &p);
    }
}

static ggml_backend_t open_backend(const char *name, int threads) {
    ggml_backend_t backend = ggml_backend_init_by_name(name, NULL);
    require(backend, "a back end is missing; is GGML_BACKEND_PATH set?");
    ggml_backend_reg_t registration = ggml_backend_dev_backend_reg(ggml_backend_get_device(backend));
    void *set_threads = ggml_backend_reg_get_proc_address(registration, "ggml_backend_set_n_threads");
    ((ggml_backend_set_n_threads_t)set_threads)(backend, threads);
    return backend;
}

int main(int argc, char **argv) {
    bool timing = argc == 3 && !strcmp(argv[1], "--time");
    int threads = timing ? (int)strtol(argv[2], NULL, 10) : 2;
    require((timing || argc == 1) && threads > 0, "usage: compare [--time THREADS]");
    ggml_backend_load_all();
    ggml_backend_t fovea = open_backend("Fovea", threads), ggml = open_backend("CPU", threads);
    (timing ? time_all : check)(fovea, ggml);
    ggml_backend_free(fovea);
    ggml_backend_free(ggml);
    return 0;
}
