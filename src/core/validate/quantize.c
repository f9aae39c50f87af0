/* The rules of fovea_quantize's arguments. */
#include "core/rules/quantize.h"
#include "core/validate/arguments.h"
#include "core/validate/validate.h"

static fovea_status read_tensors(const fovea_quantize_args *args, fv_quantize *z) {
    const fv_operand operands[] = {
        {"q_out", &args->q_out, &z->q.out, TYPES_8_BIT, OUTPUT | OPTIONAL, NULL},
        {"k_out", &args->k_out, &z->k.out, TYPES_8_BIT, OUTPUT | OPTIONAL, NULL},
        {"v_out", &args->v_out, &z->v.out, TYPES_8_BIT, OUTPUT | OPTIONAL, NULL},
        {"k_mean", &args->k_mean, &z->k_mean, TYPE(FOVEA_F32), OUTPUT | OPTIONAL, NULL},
        {"q_dot_mean", &args->q_dot_mean, &z->q_dot_mean, TYPE(FOVEA_F32), OUTPUT | OPTIONAL, NULL},
        {"q", &args->q, &z->q.in, TYPES_WIDE, OPTIONAL, NULL},
        {"k", &args->k, &z->k.in, TYPES_WIDE, OPTIONAL, NULL},
        {"v", &args->v, &z->v.in, TYPES_WIDE, OPTIONAL, NULL}};
    return fv_read_operands(operands, COUNT_OF(operands), false);
}

/* One of Q, K and V. */
typedef struct {
    const char *name, *out_name, *scale_name, *seqs_name;
    const fovea_scale *scale;
    const fovea_sequences *seqs;
    bool is_query, is_rotated;
    fv_quantized *result;
} member;

/* Rotated rows may be padded, and their length decides how many channels are mixed. */
static fovea_status read_rotation(const member *m) {
    enum { MULTIPLE = 16 };
    fv_quantized *t = m->result;
    int32_t channels = t->out.shape[CHANNEL];
    REQUIRE(channels >= t->in.shape[CHANNEL] && channels % MULTIPLE == 0,
            "%s.shape[3] is %d; with FOVEA_HADAMARD it must be a multiple of %d, and at least %s's %d",
            m->out_name, channels, MULTIPLE, m->name, t->in.shape[CHANNEL]);
    t->hadamard = make_hadamard(channels);
    return FOVEA_OK;
}

static fovea_status read_member(const member *m, int32_t batch) {
    fv_quantized *t = m->result;
    REQUIRE(!t->in.dtype == !t->out.dtype, "%s and %s must be given together", m->name, m->out_name);
    if (!t->in.dtype) return FOVEA_OK;
    TRY(fv_check_shape(m->out_name, &t->out,
                       rows_of(&t->in, m->is_rotated ? ANY_SIZE : t->in.shape[CHANNEL], m->name)));
    if (m->is_rotated) TRY(read_rotation(m));
    fv_sequences_rule seqs = {m->seqs_name, m->name, &t->in, batch, m->is_query ? 0 : TAKES_STARTS, false};
    TRY(fv_read_sequences(m->seqs, seqs, &t->seqs));
    fv_scale_rule scale = {batch, t->in.shape[HEAD], &t->seqs, m->is_query ? 1 : KV_BLOCK_MULTIPLE, true,
                           false};
    return fv_read_scale(m->scale_name, m->scale, scale, &t->scale);
}

/* Padding must not make rows fit each other that do not. */
static fovea_status check_rotations(const fv_quantized *q, const fv_quantized *k) {
    REQUIRE(q->in.dtype || k->in.dtype, "flags has FOVEA_HADAMARD, but q and k are both absent");
    if (!q->in.dtype) return FOVEA_OK;
    TRY(fv_check_shape("k", &k->in,
                       rows_of(&k->in, q->in.shape[CHANNEL], "[batch, keys, kv_heads, dim], with q's dim")));
    return fv_check_shape("k_out", &k->out, rows_of(&k->out, q->out.shape[CHANNEL], "k, with q_out's dim"));
}

static fovea_status read_means(int64_t keys, fv_quantize *z) {
    const fv_view *q = &z->q.in, *k = &z->k.in;
    REQUIRE(keys >= 0, "mean_keys is %" PRId64 "; it must not be negative", keys);
    REQUIRE(!keys || z->k_mean.dtype, "mean_keys is given, but k_mean is absent");
    z->mean_keys = keys ? (int32_t)min_i64(keys, MAX_EXTENT) : MAX_EXTENT;
    REQUIRE(!z->k_mean.dtype || k->dtype, "k_mean is given, but k is absent");
    fv_shape_rule mean = {
        {z->batch, 1, k->shape[HEAD], k->shape[CHANNEL]}, "[sequences, 1, kv_heads, dim]", false};
    TRY(fv_check_shape("k_mean", &z->k_mean, mean));
    if (!z->q_dot_mean.dtype) return FOVEA_OK;

    REQUIRE(q->dtype && z->k_mean.dtype, "q_dot_mean is given, but q or k_mean is absent");
    REQUIRE(k->shape[HEAD] ? q->shape[HEAD] % k->shape[HEAD] == 0 : !q->shape[HEAD],
            "q.shape[2] is %d and k.shape[2] is %d; for q_dot_mean the query heads must be a multiple of the "
            "KV heads",
            q->shape[HEAD], k->shape[HEAD]);
    TRY(fv_check_shape("q", q, rows_of(q, k->shape[CHANNEL], "[batch, queries, heads, dim], with k's dim")));
    return fv_check_shape("q_dot_mean", &z->q_dot_mean, rows_of(q, 1, "[batch, queries, heads, 1]"));
}

/* The count comes from a tensor that is not packed, if there is one. */
static fovea_status read_batch(const member *members, size_t count, int64_t given, int32_t *batch) {
    const member *source = NULL;
    for (const member *m = members; m < members + count; m++)
        if (m->result->in.dtype && (!source || (source->seqs->offsets && !m->seqs->offsets))) source = m;
    REQUIRE(source, "q, k and v are all absent; at least one is required");
    return fv_read_batch(given, source->name, &source->result->in, source->seqs->offsets, batch);
}

fovea_status fv_validate_quantize(const fovea_quantize_args *args, fv_quantize *problem) {
    TRY(fv_check_flags("fovea_quantize", args->flags, FOVEA_CHECK | FOVEA_HADAMARD));
    TRY(fv_check_executor(&args->on, false));
    *problem = (fv_quantize){0};
    TRY(read_tensors(args, problem));

    bool rotates = args->flags & FOVEA_HADAMARD;
    const member members[] = {{"q", "q_out", "q_out.scale", "q_seqs", &args->q_out.scale, &args->q_seqs, true,
                               rotates, &problem->q},
                              {"k", "k_out", "k_out.scale", "kv_seqs", &args->k_out.scale, &args->kv_seqs,
                               false, rotates, &problem->k},
                              {"v", "v_out", "v_out.scale", "kv_seqs", &args->v_out.scale, &args->kv_seqs,
                               false, false, &problem->v}};
    TRY(read_batch(members, COUNT_OF(members), args->batch, &problem->batch));
    for (size_t i = 0; i < COUNT_OF(members); i++) {
        TRY(read_member(&members[i], problem->batch));
        const float *entries = members[i].result->scale.data;
        for (size_t earlier = 0; earlier < i; earlier++)
            REQUIRE(!entries || entries != members[earlier].result->scale.data,
                    "%s overlaps %s at %p; an output needs memory of its own", members[i].scale_name,
                    members[earlier].scale_name, (const void *)entries);
    }
    if (!args->q.dtype) TRY(fv_check_zero("q_seqs", &args->q_seqs, sizeof args->q_seqs, "when q is absent"));
    if (!args->k.dtype && !args->v.dtype)
        TRY(fv_check_zero("kv_seqs", &args->kv_seqs, sizeof args->kv_seqs, "when k and v are absent"));
    if (rotates) TRY(check_rotations(&problem->q, &problem->k));
    return read_means(args->mean_keys, problem);
}
