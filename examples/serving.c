/* Continuous batching over a paged KV cache, as an inference engine does it.
 *
 *     serving [cpu|gpu]        the default is a GPU if there is one
 *
 * Requests join and leave the batch between steps. In each step one call appends the new keys and
 * values to the cache and attends, for prompts in chunks and for single generated tokens alike. When a
 * request ends, everything it was given is compared with attention over all its tokens in one shot.
 */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "fovea.h"

enum {
    HEADS = 8,
    KV_HEADS = 2,
    DIM = 64,
    PAGE_SIZE = 16,
    PAGES = 28,
    MAX_BATCH = 3,
    MAX_LENGTH = 256, /* tokens in a request */
    MAX_CHUNK = 96,   /* of a prompt, in one step */
    MAX_TOKENS = MAX_BATCH * MAX_CHUNK,
    COLUMNS = MAX_LENGTH / PAGE_SIZE
};

typedef uint16_t bf16;

/* What a model's projections give for a token. Q, K and V are views of an array of these. */
typedef struct {
    bf16 q[HEADS][DIM], k[KV_HEADS][DIM], v[KV_HEADS][DIM];
} token;

typedef struct {
    bf16 out[HEADS][DIM];
} output;

typedef struct {
    int prompt, generated; /* tokens */
    int cached;
    int32_t pages[COLUMNS];
    token tokens[MAX_LENGTH];
    output outputs[MAX_LENGTH];
} request;

/* One step's batch. The host fills it and sends it in one copy. */
typedef struct {
    token tokens[MAX_TOKENS];
    int32_t offsets[MAX_BATCH + 1], lengths[MAX_BATCH], pages[MAX_BATCH][COLUMNS];
} batch;

typedef struct {
    batch step;
    _Alignas(16) output outputs[MAX_TOKENS];
    bf16 k_pool[PAGES][PAGE_SIZE][KV_HEADS][DIM], v_pool[PAGES][PAGE_SIZE][KV_HEADS][DIM];
} device_memory;

typedef struct {
    fovea_executor on;
    device_memory *memory;
    request *running[MAX_BATCH];
    int count;
    int32_t free_pages[PAGES];
    int free_count;
} engine;

static void require(fovea_status status) {
    if (status == FOVEA_OK) return;
    fprintf(stderr, "%s: %s\n", fovea_status_name(status), fovea_last_error());
    exit(1);
}

/* ---- In place of a model ---- */

static float to_float(bf16 value) {
    uint32_t bits = (uint32_t)value << 16;
    float result;
    memcpy(&result, &bits, sizeof result);
    return result;
}

static token next_token(void) {
    static uint32_t state = 1;
    bf16 values[sizeof(token) / sizeof(bf16)];
    for (size_t i = 0; i < sizeof values / sizeof *values; i++) {
        state = state * 1664525 + 1013904223;
        values[i] = (bf16)(0x3f00 | (state >> 16 & 0x80ff)); /* either sign, and from 0.5 to 2 */
    }
    token result;
    memcpy(&result, values, sizeof result);
    return result;
}

/* ---- The calls ---- */

static fovea_tensor token_view(const void *first, int tokens, int heads) {
    fovea_tensor view = fovea_contiguous(first, FOVEA_BF16, 1, tokens, heads, DIM);
    view.stride[1] = sizeof(token) / sizeof(bf16);
    return view;
}

/* Self-attention over the first `tokens` tokens on the device, as one sequence. */
static fovea_attention_args one_shot(const engine *e, int tokens) {
    const token *first = e->memory->step.tokens;
    return FOVEA_ATTENTION_ARGS(.flags = FOVEA_CAUSAL, .on = e->on, .q = token_view(first->q, tokens, HEADS),
                                .k = token_view(first->k, tokens, KV_HEADS),
                                .v = token_view(first->v, tokens, KV_HEADS),
                                .out =
                                    fovea_contiguous(e->memory->outputs, FOVEA_BF16, 1, tokens, HEADS, DIM));
}

/* The same tokens as the newest of several sequences, whose earlier ones are in the cache. */
static fovea_attention_args cached(const engine *e, int sequences, int tokens, fovea_append_args *append) {
    batch *step = &e->memory->step;
    fovea_attention_args args = one_shot(e, tokens);
    args.batch = sequences;
    args.q_seqs.offsets = step->offsets;
    args.kv_seqs.lengths = step->lengths;
    args.kv_seqs.pages = (fovea_page_table){.k = step->pages[0], .rows = sequences, .columns = COLUMNS};

    /* The append advances the lengths in place, so attention sees the new tokens too. */
    *append = FOVEA_APPEND_ARGS(.k = args.k, .v = args.v, .batch = sequences, .new_seqs = args.q_seqs,
                                .cache_seqs = args.kv_seqs, .new_lengths = step->lengths);
    args.k = append->k_cache =
        fovea_contiguous(e->memory->k_pool, FOVEA_BF16, PAGES, PAGE_SIZE, KV_HEADS, DIM);
    args.v = append->v_cache =
        fovea_contiguous(e->memory->v_pool, FOVEA_BF16, PAGES, PAGE_SIZE, KV_HEADS, DIM);
    args.append = append;
    return args;
}

/* ---- The engine ---- */

static void start(engine *e, int32_t device) {
    *e = (engine){.on.device = device};
    while (e->free_count < PAGES) e->free_pages[e->free_count] = e->free_count, e->free_count++;
    /* The cache is not cleared: rows that no sequence has reached may hold anything. */
    require(fovea_allocate(device, sizeof *e->memory, (void **)&e->memory));

    /* A workspace for the largest step serves every step. */
    fovea_append_args append;
    fovea_attention_args largest = cached(e, MAX_BATCH, MAX_TOKENS, &append);
    fovea_plan plan = {.size = sizeof plan};
    require(fovea_attention_plan(&largest, &plan));
    require(fovea_allocate(device, plan.workspace_bytes, &e->on.workspace));
    e->on.workspace_bytes = plan.workspace_bytes;
}

static int pages_of(const request *r) {
    return (r->prompt + r->generated + PAGE_SIZE - 1) / PAGE_SIZE;
}

/* Gives 0 if the request has to wait for room. */
static int admit(engine *e, request *r) {
    if (e->count == MAX_BATCH || e->free_count < pages_of(r)) return 0;
    for (int i = 0; i < pages_of(r); i++) r->pages[i] = e->free_pages[--e->free_count];
    e->running[e->count++] = r;
    return 1;
}

static void run_step(engine *e) {
    static batch step;
    for (int b = 0; b < e->count; b++) {
        request *r = e->running[b];
        int left = r->prompt - r->cached, fresh = left > MAX_CHUNK ? MAX_CHUNK : left > 0 ? left : 1;
        for (int t = 0; t < fresh; t++)
            step.tokens[step.offsets[b] + t] = r->tokens[r->cached + t] = next_token();
        step.offsets[b + 1] = step.offsets[b] + fresh;
        step.lengths[b] = r->cached;
        memcpy(step.pages[b], r->pages, sizeof r->pages);
    }
    require(fovea_copy(e->on.device, &e->memory->step, &step, sizeof step));

    fovea_append_args append;
    fovea_attention_args args = cached(e, e->count, step.offsets[e->count], &append);
    require(fovea_attention(&args));

    for (int b = 0; b < e->count; b++) {
        request *r = e->running[b];
        int fresh = step.offsets[b + 1] - step.offsets[b];
        require(fovea_copy(e->on.device, &r->outputs[r->cached], &e->memory->outputs[step.offsets[b]],
                           fresh * sizeof(output)));
        r->cached += fresh;
    }
}

/* The largest relative difference between a token's output and the one-shot result. */
static double difference_from_one_shot(const engine *e, const request *r) {
    static output expected[MAX_LENGTH];
    fovea_attention_args args = one_shot(e, r->cached);
    args.on =
        (fovea_executor){.device = e->on.device}; /* another kind of call, so not the steps' workspace */
    require(fovea_copy(e->on.device, e->memory->step.tokens, r->tokens, r->cached * sizeof(token)));
    require(fovea_attention(&args));
    require(fovea_copy(e->on.device, expected, e->memory->outputs, r->cached * sizeof(output)));

    double largest = 0;
    for (int t = 0; t < r->cached; t++) {
        double error = 0, norm = 0;
        for (int h = 0; h < HEADS; h++) {
            for (int c = 0; c < DIM; c++) {
                double x = to_float(expected[t].out[h][c]), y = to_float(r->outputs[t].out[h][c]);
                error += (x - y) * (x - y);
                norm += x * x;
            }
        }
        largest = isnan(error) ? INFINITY : fmax(largest, sqrt(error / norm));
    }
    return largest;
}

/* Frees the pages of the requests that have ended. Gives how many of them were wrong. */
static int retire(engine *e, int step) {
    int wrong = 0;
    for (int b = e->count - 1; b >= 0; b--) {
        request *r = e->running[b];
        if (r->cached < r->prompt + r->generated) continue;
        double difference = difference_from_one_shot(e, r);
        printf("step %2d: finished %3d + %2d tokens; differs from one shot by %.1e\n", step, r->prompt,
               r->generated, difference);
        wrong += difference > 6e-3; /* each of the two may be 3e-3 from the exact result */
        for (int i = 0; i < pages_of(r); i++) e->free_pages[e->free_count++] = r->pages[i];
        e->running[b] = e->running[--e->count];
    }
    return wrong;
}

int main(int argc, char **argv) {
    const char *choice = argc > 1 ? argv[1] : fovea_device_count() > 1 ? "gpu" : "cpu";
    if (argc > 2 || (strcmp(choice, "cpu") != 0 && strcmp(choice, "gpu") != 0)) {
        fprintf(stderr, "usage: %s [cpu|gpu]\n", argv[0]);
        return 2;
    }
    int32_t device = strcmp(choice, "gpu") == 0 ? FOVEA_CUDA(0) : FOVEA_CPU;
    fovea_device_info info = {.size = sizeof info};
    require(fovea_device_describe(device, &info));
    printf("serving on %s\n", info.name);

    enum { REQUESTS = 6 };
    const int lengths[REQUESTS][2] = {{150, 9}, {7, 14}, {33, 3}, {230, 6}, {1, 5}, {64, 8}};
    static request requests[REQUESTS];
    for (int i = 0; i < REQUESTS; i++)
        requests[i].prompt = lengths[i][0], requests[i].generated = lengths[i][1];

    engine e;
    start(&e, device);
    int admitted = 0, wrong = 0;
    for (int step = 0; admitted < REQUESTS || e.count; step++) {
        while (admitted < REQUESTS && admit(&e, &requests[admitted])) admitted++;
        run_step(&e);
        wrong += retire(&e, step);
    }
    require(fovea_free(device, e.on.workspace));
    require(fovea_free(device, e.memory));
    return wrong != 0;
}
