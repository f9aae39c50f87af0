/* `fovea bench`: checks one problem, then times it. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "keys.h"
#include "problem.h"

enum {
    ROUNDS = 5,
    MOST_CALLS = 200 /* in a round: few enough that a GPU's launch queue never blocks the host */
};
static const double round_seconds = 0.02;
static const double check_budget = 3e8; /* multiplications of the reference */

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
    for (int i = 0; i < calls; i++) run_problem(p);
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

/* The least that any kernel must do: two products per visible pair, or five going backward, and each needed
 * byte moved once. The backward pass moves each tensor and its gradient. */
static work count_work(const problem *p) {
    const options *o = &p->options;
    key_totals seen = count_visible(o, &p->host.forward);
    double query_bits = (double)o->dim * type_bits(o->dtype) + (double)o->dim_v * type_bits(o->out_dtype);
    double key_bits = (double)(o->dim + (o->latent ? 0 : o->dim_v)) * type_bits(o->kv_dtype);
    double bytes = (query_bits * o->batch * o->queries * o->heads + key_bits * seen.rows) / 8;
    double channels = o->backward ? 3 * o->dim + 2 * o->dim_v : o->dim + o->dim_v;
    return (work){2 * seen.pairs * channels, o->backward ? 2 * bytes : bytes};
}

static void print_timing(const problem *p) {
    timing t = median_round(p);
    work w = count_work(p);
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
    printf("problem  %d x %d queries x %d keys, %d heads on %d, dim %d/%d, %s%s\n", o.batch, o.queries,
           o.keys, o.heads, o.kv_heads, o.dim, o.dim_v, fovea_dtype_name(o.dtype),
           o.backward ? ", backward" : "");
    printf("kernel   %s, %llu bytes of workspace%s\n", p.plan.kernel,
           (unsigned long long)p.plan.workspace_bytes, p.plan.repacked ? ", repacked" : "");
    verdict v = run_and_judge(&p, check_budget);
    bool passed = !v.fault[0];
    printf("check    %s: error %.1e of %.0e, over %lld rows\n", passed ? "ok" : "FAIL", v.error, v.bound,
           (long long)v.rows);
    if (!passed) printf("         %s\n", v.fault);
    (void)fflush(stdout);
    if (passed) print_timing(&p);
    destroy_problem(&p);
    return passed ? EXIT_SUCCESS : EXIT_FAILURE;
}
