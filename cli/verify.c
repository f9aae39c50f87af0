/* Attention for one row at a time in double precision, and the comparison with it. */
#include "verify.h"

#include <math.h>
#include <stdlib.h>

#include "numbers.h"

typedef struct {
    int64_t sequence, query, head;
} row_index;

static int64_t row_start(const fovea_tensor *t, int64_t entry, int64_t token, int64_t head) {
    return entry * t->stride[0] + token * t->stride[1] + head * t->stride[2];
}

static int64_t key_start(const problem *p, const fovea_tensor *t, row_index row, int64_t key) {
    const options *o = &p->options;
    int64_t head = row.head / (o->heads / o->kv_heads);
    if (!o->page) return row_start(t, row.sequence, key, head);
    int64_t page = p->pages[row.sequence * p->args.kv_seqs.pages.columns + key / o->page];
    return row_start(t, page, key % o->page, head);
}

static double element(const pattern *tensor, int64_t index) {
    return tensor->values[index < tensor->period ? index : index % tensor->period];
}

static double score(const problem *p, row_index row, int64_t key) {
    const options *o = &p->options;
    int64_t q = row_start(&p->args.q, row.sequence, row.query, row.head) % p->q.period;
    int64_t k = key_start(p, &p->args.k, row, key) % p->k.period;
    double x = 0;
    for (int32_t c = 0; c < o->dim; c++) x += element(&p->q, q + c) * element(&p->k, k + c);
    x /= sqrt(o->dim);
    if (o->softcap > 0) x = o->softcap * tanh(x / o->softcap);
    if (o->alibi) x -= p->slopes[row.head] * fabs((double)(query_position(o, row.sequence, row.query) - key));
    return x;
}

static void attend(const problem *p, row_index row, double *scores, double *out) {
    const options *o = &p->options;
    key_range keys = visible_keys(o, row.sequence, row.query);
    for (int32_t c = 0; c < o->dim_v; c++) out[c] = 0;
    if (keys.begin == keys.end) return;

    double sink = o->sinks ? p->sinks[row.head] : -INFINITY, largest = sink;
    for (int64_t key = keys.begin; key < keys.end; key++) {
        scores[key] = score(p, row, key);
        largest = fmax(largest, scores[key]);
    }
    double sum = exp(sink - largest);
    for (int64_t key = keys.begin; key < keys.end; key++) {
        double weight = exp(scores[key] - largest);
        int64_t v = key_start(p, &p->args.v, row, key) % p->v.period;
        for (int32_t c = 0; c < o->dim_v; c++) out[c] += weight * element(&p->v, v + c);
        sum += weight;
    }
    for (int32_t c = 0; c < o->dim_v; c++) out[c] /= sum;
}

verdict run_and_verify(const problem *p, int64_t most_rows) {
    const options *o = &p->options;
    require(fovea_attention(&p->args));
    require(fovea_synchronize(o->device, NULL));

    int64_t all_rows = (int64_t)o->batch * o->queries * o->heads;
    size_t row_bytes = o->dim_v * element_bytes(o->out_dtype);
    double *scores = allocate_host(o->keys, sizeof *scores);
    double *expected = allocate_host(o->dim_v, sizeof *expected);
    void *actual = allocate_host(1, row_bytes);

    verdict v = {.rows = all_rows < most_rows ? all_rows : most_rows,
                 .bound = fmax(error_bound(o->dtype), error_bound(o->out_dtype)),
                 .passed = true};
    double total_difference = 0, total_size = 0;
    uint64_t seed = 2;
    for (int64_t i = 0; i < v.rows; i++) {
        int64_t n = v.rows == all_rows ? i : (int64_t)(random_bits(&seed) % (uint64_t)all_rows);
        attend(p, (row_index){n / o->heads / o->queries, n / o->heads % o->queries, n % o->heads}, scores,
               expected);
        require(fovea_copy(o->device, actual, (char *)p->args.out.data + n * row_bytes, row_bytes));

        double difference = 0, size = 0;
        for (int32_t c = 0; c < o->dim_v; c++) {
            difference += pow(decode(actual, o->out_dtype, c) - expected[c], 2);
            size += expected[c] * expected[c];
        }
        v.passed &= sqrt(difference) <= 4 * v.bound * sqrt(size);
        total_difference += difference;
        total_size += size;
    }
    v.error = total_difference == 0 ? 0 : sqrt(total_difference / total_size);
    v.passed &= v.error <= v.bound;

    free(scores);
    free(expected);
    free(actual);
    return v;
}
