/* Turns options into a call's arguments, and fills its tensors. */
#include "problem.h"

#include <string.h>

#include "keys.h"
#include "reference/random.h"

enum { LONGEST_PERIOD = 1048573 }; /* a prime, so that no two nearby rows are the same */
#define I8_SCALE (1.0f / 32)       /* what one step of an i8 stands for */

/* ---- Memory ---- */

static void *new_block(problem *p, uint64_t bytes) {
    block *b = &p->blocks[p->block_count++];
    b->bytes = bytes;
    require(fovea_allocate(FOVEA_CPU, bytes, &b->host));
    b->device = b->host;
    if (p->options.device != FOVEA_CPU) require(fovea_allocate(p->options.device, bytes, &b->device));
    return b->host;
}

/* Copies the block that starts at `host`, if that is not null, to the device or back. Returns the device's
 * copy. */
static void *transfer(const problem *p, const void *host, bool to_device) {
    for (const block *b = p->blocks; b < p->blocks + p->block_count; b++) {
        if (b->host != host) continue;
        require(fovea_copy(p->options.device, to_device ? b->device : b->host,
                           to_device ? b->host : b->device, b->bytes));
        return b->device;
    }
    return NULL;
}

static int64_t tensor_bytes(const fovea_tensor *t) {
    return row_count(t) * t->shape[3] * type_bits(t->dtype) / 8;
}

/* A large tensor repeats its values, so that it is quick to fill. */
static void fill_randomly(problem *p, fovea_tensor *t) {
    int64_t bytes = tensor_bytes(t), width = type_bits(t->dtype) / 8, period = LONGEST_PERIOD * width;
    char *data = t->data = new_block(p, bytes);
    uint64_t key = mix(0, p->block_count);
    double scale = scale_factor(&t->scale, 1, 0, 0, 0);
    for (int64_t i = 0; i < LONGEST_PERIOD && i < bytes / width; i++)
        store(data, t->dtype, i, normal(mix(key, i)) / scale);
    for (int64_t done = period; done < bytes; done += period)
        memcpy(data + done, data, bytes - done < period ? bytes - done : period);
}

/* A row that the call fails to write then fails the check. */
static void fill_with_nan(problem *p, fovea_tensor *t) {
    if (t->dtype) t->data = memset(new_block(p, tensor_bytes(t)), 0xff, tensor_bytes(t));
}

/* ---- Arguments ---- */

static fovea_tensor shaped(int32_t dtype, int64_t batch, int64_t tokens, int64_t heads, int64_t channels) {
    fovea_tensor t = fovea_contiguous(NULL, dtype, batch, tokens, heads, channels);
    if (dtype == FOVEA_I8) t.scale.value = I8_SCALE;
    return t;
}

static uint32_t flags_of(const options *o) {
    return (o->causal ? FOVEA_CAUSAL : 0) | (o->window_left != UNSET ? FOVEA_HAS_WINDOW_LEFT : 0) |
           (o->window_right != UNSET ? FOVEA_HAS_WINDOW_RIGHT : 0) |
           (o->invariant ? FOVEA_BATCH_INVARIANT : 0) | (o->portable ? FOVEA_PORTABLE : 0) |
           (o->whole_cache ? FOVEA_WHOLE_CACHE : 0);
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
                             .window_left = o->window_left == UNSET ? 0 : o->window_left,
                             .window_right = o->window_right == UNSET ? 0 : o->window_right,
                             .chunk = o->chunk, .softcap = o->softcap, .sinks = o->sinks ? some_floats : NULL,
                             .splits = o->splits, .dropout_p = o->dropout);
    args.v.shape[3] = o->dim_v;
    if (o->backward) args.lse = shaped(FOVEA_F32, o->batch, o->queries, o->heads, 1);
    if (o->alibi) args.alibi_slopes = shaped(FOVEA_F32, 1, 1, o->heads, 1);
    if (o->list) {
        int64_t lists = ((int64_t)o->queries + o->query_block - 1) / o->query_block;
        args.key_lists =
            (fovea_key_lists){.entries = shaped(FOVEA_I32, o->batch, lists, o->list_heads, o->list),
                              .query_block = o->query_block,
                              .key_block = o->key_block};
    }
    if (o->whole_cache) return args;
    if (o->ragged || o->page) args.kv_seqs.lengths = some_integers;
    if (o->page)
        args.kv_seqs.pages = (fovea_page_table){.k = some_integers, .rows = o->batch, .columns = columns};
    return args;
}

static fovea_backward_args outline_backward(const options *o, const fovea_attention_args *a) {
    if (!o->backward) return (fovea_backward_args){0};
    return FOVEA_BACKWARD_ARGS(.on = a->on, .forward = a,
                               .d_out = shaped(o->dtype, o->batch, o->queries, o->heads, o->dim_v),
                               .dq = a->q, .dk = a->k,
                               .dv = shaped(o->dtype, o->batch, o->keys, o->kv_heads, o->dim_v));
}

static void lay_out_sequences(problem *p) {
    const options *o = &p->options;
    fovea_sequences *seqs = &p->host.forward.kv_seqs;
    if (seqs->lengths) {
        int32_t *lengths = new_block(p, o->batch * sizeof *lengths);
        for (int32_t b = 0; b < o->batch; b++) lengths[b] = (int32_t)key_count(o, b);
        seqs->lengths = lengths;
    }
    if (o->list) {
        fovea_tensor *entries = &p->host.forward.key_lists.entries;
        entries->data = new_block(p, tensor_bytes(entries));
        fill_lists(o, &p->host.forward);
    }
    if (seqs->pages.k) {
        int64_t count = p->host.forward.k.shape[0];
        int32_t *pages = new_block(p, count * sizeof *pages);
        for (int32_t i = 0; i < count; i++) {
            uint64_t other = mix(0, i) % (uint64_t)(i + 1);
            pages[i] = pages[other];
            pages[other] = i;
        }
        seqs->pages.k = pages;
    }
}

static void fill_head_options(problem *p) {
    fovea_attention_args *a = &p->host.forward;
    int32_t heads = p->options.heads;
    if (p->options.alibi) {
        a->alibi_slopes.data = new_block(p, heads * sizeof(float));
        require(fovea_alibi_slopes(heads, a->alibi_slopes.data));
    }
    if (p->options.sinks) {
        float *sinks = new_block(p, heads * sizeof(float));
        for (int32_t h = 0; h < heads; h++) sinks[h] = (float)(3 + normal(mix(0, h)));
        a->sinks = sinks;
        if (p->options.backward)
            p->host.backward.d_sinks =
                memset(new_block(p, heads * sizeof(float)), 0xff, heads * sizeof(float));
    }
}

static void fill_tensors(problem *p) {
    fovea_attention_args *a = &p->host.forward;
    fovea_backward_args *b = &p->host.backward;
    fill_randomly(p, &a->q);
    fill_randomly(p, &a->k);
    if (p->options.latent)
        a->v.data = a->k.data;
    else
        fill_randomly(p, &a->v);
    if (p->options.backward) fill_randomly(p, &b->d_out);
    fovea_tensor *outputs[] = {&a->out, &a->lse, &b->dq, &b->dk, &b->dv};
    for (size_t i = 0; i < COUNT_OF(outputs); i++) fill_with_nan(p, outputs[i]);
}

static void upload(problem *p) {
    p->device = p->host;
    fovea_attention_args *a = &p->device.forward;
    fovea_backward_args *b = &p->device.backward;
    b->forward = a;
    fovea_tensor *tensors[] = {
        &a->q,     &a->k,  &a->v,  &a->out, &a->lse, &a->alibi_slopes, &a->key_lists.entries,
        &b->d_out, &b->dq, &b->dk, &b->dv};
    for (size_t i = 0; i < COUNT_OF(tensors); i++) tensors[i]->data = transfer(p, tensors[i]->data, true);
    a->kv_seqs.lengths = transfer(p, a->kv_seqs.lengths, true);
    a->kv_seqs.pages.k = transfer(p, a->kv_seqs.pages.k, true);
    a->sinks = transfer(p, a->sinks, true);
    b->d_sinks = transfer(p, b->d_sinks, true);
}

static fovea_status plan(problem *p, const passes *c) {
    return p->options.backward ? fovea_attention_backward_plan(&c->backward, &p->plan)
                               : fovea_attention_plan(&c->forward, &p->plan);
}

static fovea_executor *executor(problem *p) {
    return p->options.backward ? &p->device.backward.on : &p->device.forward.on;
}

fovea_status create_problem(problem *p, const options *o) {
    *p = (problem){.options = *o, .host = {outline(o)}, .plan = {.size = sizeof(fovea_plan)}};
    p->host.backward = outline_backward(o, &p->host.forward);
    fovea_status status = plan(p, &p->host);
    if (status != FOVEA_OK) return status;

    fill_tensors(p);
    lay_out_sequences(p);
    fill_head_options(p);
    upload(p);
    require(plan(p, &p->device)); /* it now sees whether V is a view of K */
    executor(p)->workspace_bytes = p->plan.workspace_bytes;
    require(fovea_allocate(o->device, p->plan.workspace_bytes, &executor(p)->workspace));
    return FOVEA_OK;
}

void destroy_problem(problem *p) {
    require(fovea_free(p->options.device, executor(p)->workspace));
    for (const block *b = p->blocks; b < p->blocks + p->block_count; b++) {
        if (b->device != b->host) require(fovea_free(p->options.device, b->device));
        require(fovea_free(FOVEA_CPU, b->host));
    }
}

/* ---- Running ---- */

void run_problem(const problem *p) {
    require(p->options.backward ? fovea_attention_backward(&p->device.backward)
                                : fovea_attention(&p->device.forward));
}

verdict run_and_judge(const problem *p, double budget) {
    const fovea_attention_args *a = &p->host.forward;
    const fovea_backward_args *b = &p->host.backward;
    if (p->options.backward) require(fovea_attention(&p->device.forward));
    run_problem(p);
    const void *outputs[] = {a->out.data, a->lse.data, b->dq.data, b->dk.data, b->dv.data, b->d_sinks};
    for (size_t i = 0; i < COUNT_OF(outputs); i++) transfer(p, outputs[i], false);
    verdict v = judge_attention(a, (sampling){budget});
    return p->options.backward && !v.fault[0] ? judge_gradients(b, (sampling){budget}) : v;
}
