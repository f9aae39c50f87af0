/* Turns options into a call's arguments, and fills its tensors. */
#include "problem.h"

#include <stdlib.h>
#include <string.h>

#include "numbers.h"

enum { LONGEST_PERIOD = 1048573 }; /* a prime, so that no two nearby rows are the same */

static int64_t smaller(int64_t a, int64_t b) {
    return a < b ? a : b;
}

static int64_t larger(int64_t a, int64_t b) {
    return a > b ? a : b;
}

int64_t key_count(const options *o, int64_t sequence) {
    return o->ragged ? o->keys - o->keys * sequence / o->batch : o->keys;
}

int64_t query_position(const options *o, int64_t sequence, int64_t query) {
    return query + key_count(o, sequence) - o->queries;
}

key_range visible_keys(const options *o, int64_t sequence, int64_t query) {
    int64_t position = query_position(o, sequence, query);
    int64_t begin = 0, end = key_count(o, sequence);
    if (o->causal) end = smaller(end, position + 1);
    if (o->window_left != UNSET) begin = larger(begin, position - o->window_left);
    if (o->window_right != UNSET) end = smaller(end, position + o->window_right + 1);
    if (o->chunk) {
        int64_t first = position / o->chunk * o->chunk;
        begin = larger(begin, first);
        end = position < 0 ? 0 : smaller(end, first + o->chunk);
    }
    return (key_range){begin, larger(begin, end)};
}

void *allocate_host(int64_t count, size_t bytes_each) {
    void *memory = calloc((size_t)count, bytes_each);
    if (!memory) quit(EXIT_FAILURE, "out of host memory for %lld elements", (long long)count);
    return memory;
}

static void *own_on_host(problem *p, int64_t count, size_t bytes_each) {
    return p->host_blocks[p->host_block_count++] = allocate_host(count, bytes_each);
}

static void *own_on_device(problem *p, uint64_t bytes) {
    void **block = &p->device_blocks[p->device_block_count++];
    require(fovea_allocate(p->options.device, bytes, block));
    return *block;
}

static void *upload(problem *p, const void *data, uint64_t bytes) {
    void *copy = own_on_device(p, bytes);
    require(fovea_copy(p->options.device, copy, data, bytes));
    return copy;
}

static int64_t element_count(const fovea_tensor *t) {
    return t->shape[0] * t->shape[1] * t->shape[2] * t->shape[3];
}

/* Gives a tensor memory that holds `period` elements over and over. */
static void fill(problem *p, fovea_tensor *t, const void *elements, int64_t period) {
    int64_t count = element_count(t);
    size_t width = element_bytes(t->dtype);
    t->data = own_on_device(p, count * width);
    for (int64_t done = 0; done < count; done += period)
        require(fovea_copy(p->options.device, (char *)t->data + done * width, elements,
                           smaller(period, count - done) * width));
}

static pattern fill_randomly(problem *p, fovea_tensor *t, uint64_t *seed) {
    int64_t period = smaller(element_count(t), LONGEST_PERIOD);
    pattern made = {own_on_host(p, period, sizeof(float)), period};
    void *elements = allocate_host(period, element_bytes(t->dtype));
    for (int64_t i = 0; i < period; i++) {
        encode(elements, t->dtype, i, random_normal(seed));
        made.values[i] = (float)decode(elements, t->dtype, i);
    }
    fill(p, t, elements, period);
    free(elements);
    return made;
}

/* A row that the call fails to write then fails the check. */
static void fill_with_nan(problem *p, fovea_tensor *t) {
    void *elements = allocate_host(LONGEST_PERIOD, element_bytes(t->dtype));
    memset(elements, 0xff, LONGEST_PERIOD * element_bytes(t->dtype));
    fill(p, t, elements, LONGEST_PERIOD);
    free(elements);
}

static fovea_tensor shaped(int32_t dtype, int64_t batch, int64_t tokens, int64_t heads, int64_t channels) {
    fovea_tensor t = fovea_contiguous(NULL, dtype, batch, tokens, heads, channels);
    if (dtype == FOVEA_I8) t.scale.value = I8_SCALE;
    return t;
}

static uint32_t flags_of(const options *o) {
    return (o->causal ? FOVEA_CAUSAL : 0) | (o->window_left != UNSET ? FOVEA_HAS_WINDOW_LEFT : 0) |
           (o->window_right != UNSET ? FOVEA_HAS_WINDOW_RIGHT : 0) |
           (o->invariant ? FOVEA_BATCH_INVARIANT : 0) | (o->portable ? FOVEA_PORTABLE : 0);
}

/* The arguments without their memory. Planning only notes which arrays are given, so a stand-in does. */
static fovea_attention_args outline(const options *o) {
    static const int32_t some_integers[1];
    static const float some_floats[1];
    int64_t columns = o->page ? ((int64_t)o->keys + o->page - 1) / o->page : 1;
    int64_t entries = o->batch * columns, rows = o->page ? o->page : o->keys;

    fovea_attention_args args =
        FOVEA_ATTENTION_ARGS(.flags = flags_of(o), .on = {.device = o->device, .threads = o->threads},
                             .q = shaped(o->dtype, o->batch, o->queries, o->heads, o->dim),
                             .k = shaped(o->kv_dtype, entries, rows, o->kv_heads, o->dim),
                             .v = shaped(o->kv_dtype, entries, rows, o->kv_heads,
                                         o->latent ? o->dim : o->dim_v),
                             .out = shaped(o->out_dtype, o->batch, o->queries, o->heads, o->dim_v),
                             .window_left = larger(o->window_left, 0),
                             .window_right = larger(o->window_right, 0), .chunk = o->chunk,
                             .softcap = o->softcap, .sinks = o->sinks ? some_floats : NULL,
                             .splits = o->splits);
    args.v.shape[3] = o->dim_v;
    if (o->alibi) args.alibi_slopes = shaped(FOVEA_F32, 1, 1, o->heads, 1);
    if (o->ragged || o->page) args.kv_seqs.lengths = some_integers;
    if (o->page)
        args.kv_seqs.pages = (fovea_page_table){.k = some_integers, .rows = o->batch, .columns = columns};
    return args;
}

static void lay_out_sequences(problem *p, uint64_t *seed) {
    const options *o = &p->options;
    fovea_sequences *seqs = &p->args.kv_seqs;
    if (seqs->lengths) {
        int32_t *lengths = own_on_host(p, o->batch, sizeof *lengths);
        for (int32_t b = 0; b < o->batch; b++) lengths[b] = (int32_t)key_count(o, b);
        seqs->lengths = upload(p, lengths, o->batch * sizeof *lengths);
    }
    if (o->page) {
        int64_t count = p->args.k.shape[0];
        p->pages = own_on_host(p, count, sizeof *p->pages);
        for (int32_t i = 0; i < count; i++) {
            uint64_t other = random_bits(seed) % (uint64_t)(i + 1);
            p->pages[i] = p->pages[other];
            p->pages[other] = i;
        }
        seqs->pages.k = upload(p, p->pages, count * sizeof *p->pages);
    }
}

static void fill_head_options(problem *p, uint64_t *seed) {
    int32_t heads = p->options.heads;
    if (p->options.alibi) {
        p->slopes = own_on_host(p, heads, sizeof(float));
        require(fovea_alibi_slopes(heads, p->slopes));
        p->args.alibi_slopes.data = upload(p, p->slopes, heads * sizeof(float));
    }
    if (p->options.sinks) {
        p->sinks = own_on_host(p, heads, sizeof(float));
        for (int32_t h = 0; h < heads; h++) p->sinks[h] = (float)(3 + random_normal(seed));
        p->args.sinks = upload(p, p->sinks, heads * sizeof(float));
    }
}

fovea_status create_problem(problem *p, const options *o) {
    *p = (problem){.options = *o, .args = outline(o), .plan = {.size = sizeof(fovea_plan)}};
    fovea_attention_args *args = &p->args;
    fovea_status status = fovea_attention_plan(args, &p->plan);
    if (status != FOVEA_OK) return status;

    uint64_t seed = 1;
    p->q = fill_randomly(p, &args->q, &seed);
    p->k = fill_randomly(p, &args->k, &seed);
    p->v = o->latent ? p->k : fill_randomly(p, &args->v, &seed);
    if (o->latent) args->v.data = args->k.data;
    fill_with_nan(p, &args->out);
    lay_out_sequences(p, &seed);
    fill_head_options(p, &seed);

    require(fovea_attention_plan(args, &p->plan)); /* it now sees whether V is a view of K */
    args->on.workspace_bytes = p->plan.workspace_bytes;
    if (p->plan.workspace_bytes) args->on.workspace = own_on_device(p, p->plan.workspace_bytes);
    return FOVEA_OK;
}

void destroy_problem(problem *p) {
    while (p->device_block_count)
        require(fovea_free(p->options.device, p->device_blocks[--p->device_block_count]));
    while (p->host_block_count) free(p->host_blocks[--p->host_block_count]);
}
