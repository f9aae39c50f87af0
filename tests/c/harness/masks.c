/* Building the row ranges, mask, bias, slopes, sinks and dropout of a problem. */
#include <math.h>

#include "harness/problem.h"
#include "harness/random.h"
#include "harness/runner.h"

static void add_ranges(fovea_attention_args *a, const problem *p) {
    fovea_tensor starts = new_tensor(INPUT, FOVEA_I32, DENSE, a->q.shape[0], a->q.shape[1], 1, 1);
    fovea_tensor ends = new_tensor_like(&starts, INPUT, FOVEA_I32, one_in(4) ? GAPPED : DENSE);
    for (int b = 0; b < p->batch; b++) {
        int queries = side_length(&p->queries, b), keys = side_length(&p->keys, b), start = 0, end = 0;
        for (int i = 0; i < queries; i++) {
            if (p->ranges != DOCUMENTS) { /* some are empty, inverted or beyond the keys */
                start = draw(-2, keys);
                end = one_in(8) ? draw(-2, keys + 2) : draw(start, keys + 2);
            }
            while (p->ranges == DOCUMENTS && end <= i + keys - queries) {
                start = end;
                end += draw(1, keys / 2 + 1);
            }
            place at = locate(&a->q, &a->q_seqs, NULL, b, i, 0);
            set(&starts, at, 0, start);
            set(&ends, at, 0, end);
        }
    }
    if (p->ranges != RANDOM_ENDS) a->row_starts = starts;
    if (p->ranges != RANDOM_STARTS) a->row_ends = ends;
}

static bool hides(const pattern *m, uint64_t key, place at, int64_t column, uint64_t element_key) {
    if (m->tile) {
        uint64_t kind = mix3(key, at.entry, at.token / m->tile, column / m->tile) % 3;
        if (kind < 2) return kind;
    }
    return uniform(element_key) * 100 < m->hidden_share;
}

/* Its columns stand for the tokens of `seqs`, and must cover them if the host knows how many they are. */
static fovea_tensor new_pattern(const fovea_tensor *q, const pattern *m, const fovea_sequences *seqs,
                                int64_t tokens) {
    int64_t columns = m->extra > 0 || seqs->lengths || seqs->offsets ? tokens + m->extra : tokens;
    int64_t shape[4] = {q->shape[0], q->shape[1], q->shape[2], columns > 0 ? columns : 1};
    for (int axis = 0; axis < 4; axis++)
        if (m->broadcast >> axis & 1) shape[axis] = 1;
    fovea_tensor t = new_tensor(INPUT, m->dtype, m->order, shape[0], shape[1], shape[2], shape[3]);
    bool is_mask = m->dtype == FOVEA_BOOL || m->dtype == FOVEA_BIT;
    uint64_t key = draw_key();
    /* Rows of bits may share a byte. */
#pragma omp parallel for if (m->dtype != FOVEA_BIT && row_count(&t) * shape[3] >= WORTH_THREADS)
    for (int64_t row = 0; row < row_count(&t); row++) {
        place at = nth_row(&t, row);
        uint64_t row_key = mix(key, -1 - row);
        for (int64_t j = 0; j < shape[3]; j++) {
            uint64_t element_key = mix(row_key, j);
            bool hidden = hides(m, key, at, j, element_key);
            if (is_mask)
                set(&t, at, j, hidden ? 0 : 1 << element_key % 8); /* any byte but zero is true */
            else
                set(&t, at, j, hidden ? -INFINITY : normal(mix(element_key, 0)));
        }
    }
    return t;
}

/* Steep enough to matter across the sequence, and no steeper: fp32 cannot hold a score of a thousand
 * to the accuracy rule's five digits. */
static fovea_tensor new_slopes(const problem *p, int64_t distance) {
    fovea_tensor t = new_tensor(INPUT, FOVEA_F32, DENSE, one_in(2) ? p->batch : 1, 1, p->heads, 1);
    for (int64_t row = 0; row < row_count(&t); row++)
        set(&t, nth_row(&t, row), 0, (2 + 18 * uniform(draw_key())) / (double)(distance + 16));
    return t;
}

/* The seed and the offset use all their bits, and some lie partly in the device's memory. */
static void add_dropout(fovea_attention_args *a, double p) {
    a->dropout_p = p;
    a->dropout_seed = draw_key();
    a->dropout_offset = draw_key();
    if (one_in(2)) return;
    uint64_t *state = new_array(2 * sizeof *state, INPUT);
    state[0] = draw_key();
    state[1] = draw_key();
    a->dropout_state = state;
}

void add_masks_and_scores(fovea_attention_args *a, const problem *p, int64_t most_queries,
                          int64_t most_keys) {
    a->window_left = p->window_left;
    a->window_right = p->window_right;
    a->chunk = p->chunk;
    a->scale = p->scale;
    a->softcap = p->softcap;
    if (p->ranges) add_ranges(a, p);
    bool tree = p->flags & FOVEA_TREE_MASK;
    if (p->mask.dtype)
        a->mask =
            new_pattern(&a->q, &p->mask, tree ? &a->q_seqs : &a->kv_seqs, tree ? most_queries : most_keys);
    if (p->bias.dtype) a->bias = new_pattern(&a->q, &p->bias, &a->kv_seqs, most_keys);
    if (p->alibi) a->alibi_slopes = new_slopes(p, most_queries > most_keys ? most_queries : most_keys);
    if (p->dropout != 0) add_dropout(a, p->dropout);
    if (p->sinks) {
        float *sinks = new_array(p->heads * 4, INPUT);
        for (int h = 0; h < p->heads; h++) sinks[h] = (float)(2 + 2 * normal(mix(case_seed(), -1 - h)));
        a->sinks = sinks;
    }
}
