/* `fovea bench`: checks one problem, then times it. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "numbers.h"
#include "verify.h"

enum {
    CHECKED_ROWS = 64,
    ROUNDS = 5,
    MOST_CALLS = 200 /* in a round: few enough that a GPU's launch queue never blocks the host */
};
static const double round_seconds = 0.02;

typedef struct {
    double call; /* seconds per call, until the device has finished */
    double host; /* seconds per call, until it returns */
} timing;

typedef struct {
    double flop, bytes;
} work;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

static timing time_round(const problem *p, int calls) {
    double start = now();
    for (int i = 0; i < calls; i++) require(fovea_attention(&p->args));
    double returned = now();
    require(fovea_synchronize(p->options.device, NULL));
    return (timing){(now() - start) / calls, (returned - start) / calls};
}

static int by_call_time(const void *a, const void *b) {
    double x = ((const timing *)a)->call, y = ((const timing *)b)->call;
    return (x > y) - (x < y);
}

static timing median_round(const problem *p) {
    int calls = (int)fmin(ceil(round_seconds / time_round(p, 1).call), MOST_CALLS);
    timing rounds[ROUNDS];
    for (int i = 0; i < ROUNDS; i++) rounds[i] = time_round(p, calls);
    qsort(rounds, ROUNDS, sizeof rounds[0], by_call_time);
    return rounds[ROUNDS / 2];
}

/* The least that any kernel must do: two products per visible pair, and each needed byte moved once. */
static work count_work(const options *o) {
    double pairs = 0, keys_read = 0;
    for (int32_t sequence = 0; sequence < o->batch; sequence++) {
        int64_t read_up_to = 0;
        for (int32_t query = 0; query < o->queries; query++) {
            key_range keys = visible_keys(o, sequence, query);
            if (keys.begin == keys.end) continue;
            pairs += (double)(keys.end - keys.begin);
            keys_read += (double)(keys.end - (keys.begin > read_up_to ? keys.begin : read_up_to));
            read_up_to = keys.end;
        }
    }
    size_t query_bytes = o->dim * element_bytes(o->dtype) + o->dim_v * element_bytes(o->out_dtype);
    size_t key_bytes = (o->dim + (o->latent ? 0 : o->dim_v)) * element_bytes(o->kv_dtype);
    return (work){2 * pairs * o->heads * (o->dim + o->dim_v),
                  (double)query_bytes * o->batch * o->queries * o->heads +
                      (double)key_bytes * keys_read * o->kv_heads};
}

static void print_timing(const problem *p) {
    timing t = median_round(p);
    work w = count_work(&p->options);
    printf("time     %.1f us, %.4g TFLOP/s, %.4g GB/s\n", t.call * 1e6, w.flop / t.call * 1e-12,
           w.bytes / t.call * 1e-9);
    if (p->options.device != FOVEA_CPU) printf("host     %.1f us per call\n", t.host * 1e6);
}

int run_bench(int count, char **words) {
    options o = parse_options(count, words);
    if (o.device == UNSET) o.device = best_device();
    if (o.device != FOVEA_CPU && o.threads) quit(EXIT_USAGE, "--threads is for the CPU; add --device cpu");
    if (o.device == FOVEA_CPU && o.portable) quit(EXIT_USAGE, "--portable is for a GPU");
    problem p;
    require(create_problem(&p, &o));

    print_device(o.device);
    printf("problem  %d x %d queries x %d keys, %d heads on %d, dim %d/%d, %s\n", o.batch, o.queries, o.keys,
           o.heads, o.kv_heads, o.dim, o.dim_v, fovea_dtype_name(o.dtype));
    printf("kernel   %s, %llu bytes of workspace%s\n", p.plan.kernel,
           (unsigned long long)p.plan.workspace_bytes, p.plan.repacked ? ", repacked" : "");
    verdict v = run_and_verify(&p, CHECKED_ROWS);
    printf("check    %s: error %.1e of %.0e, over %lld rows\n", v.passed ? "ok" : "FAIL", v.error, v.bound,
           (long long)v.rows);
    (void)fflush(stdout);
    if (v.passed) print_timing(&p);
    destroy_problem(&p);
    return v.passed ? EXIT_SUCCESS : EXIT_FAILURE;
}
