/* The rules of fovea_attention_backward's arguments. */
#include "core/validate/arguments.h"
#include "core/validate/validate.h"

/* The first thing in a forward call that has no gradients, or null. */
static const char *find_inference_option(const fovea_attention_args *forward, const fv_attention *a) {
    if (!has_type(&a->q, TYPES_WIDE)) return "an 8-bit q";
    if (has_type(&a->k, TYPES_8_BIT) || has_type(&a->v, TYPES_8_BIT)) return "an 8-bit k or v";
    if (a->features & FEATURE_SCALED_CACHE) return "a k or v that is narrower than q";
    if (!has_type(&a->out, TYPES_WIDE)) return "an 8-bit out";
    if (forward->kv_seqs.pages.k) return "kv_seqs.pages";
    if (a->kv_seqs.slots) return "kv_seqs.slots";
    if (a->features & FEATURE_WHOLE_CACHE) return "FOVEA_WHOLE_CACHE";
    if (forward->second_cache) return "second_cache";
    if (a->flags & FOVEA_LSE_WITHOUT_SINK) return "FOVEA_LSE_WITHOUT_SINK";
    if (a->q_v.dtype) return "q_v";
    if (a->out_scale.data || a->out_scale.value != 1) return "out_scale";
    return forward->append ? "append" : NULL;
}

static fovea_status read_forward(const fovea_attention_args *forward, bool planning, fv_attention *a) {
    TRY(fv_name_failure("forward", fv_validate_attention(forward, planning, a)));
    const char *option = find_inference_option(forward, a);
    if (option) return fv_fail(FOVEA_UNSUPPORTED, "forward has %s, for which there are no gradients", option);
    REQUIRE(a->lse.dtype,
            "forward->lse is absent; the backward pass needs the lse that the forward pass wrote");

    /* These say only how the forward pass runs, and what else it writes. */
    a->flags &= ~(uint32_t)(FOVEA_KEEP_PADDING | FOVEA_BATCH_INVARIANT);
    a->features &= ~(uint32_t)(FEATURE_LSE | FEATURE_ROW_MAX);
    a->row_max = (fv_view){0};
    a->splits = 0;
    return FOVEA_OK;
}

/* The forward call's tensors are read once more, to see that no gradient overlaps them. */
static fovea_status read_tensors(const fovea_backward_args *args, const fovea_attention_args *forward,
                                 bool planning, fv_backward *b) {
    fv_attention *a = &b->forward;
    uint32_t like_q = TYPE(a->q.dtype), f32 = TYPE(FOVEA_F32);
    const fv_operand operands[] = {{"dq", &args->dq, &b->dq, like_q | f32, OUTPUT | OPTIONAL, NULL},
                                   {"dk", &args->dk, &b->dk, like_q | f32, OUTPUT | OPTIONAL, NULL},
                                   {"dv", &args->dv, &b->dv, like_q | f32, OUTPUT | OPTIONAL, NULL},
                                   {"d_bias", &args->d_bias, &b->d_bias, TYPES_WIDE, OUTPUT | OPTIONAL, NULL},
                                   {"d_out", &args->d_out, &b->d_out, like_q, INPUT, NULL},
                                   {"d_lse", &args->d_lse, &b->d_lse, f32, OPTIONAL, NULL},
                                   {"q", &forward->q, &a->q, like_q, INPUT, NULL},
                                   {"k", &forward->k, &a->k, like_q, INPUT, NULL},
                                   {"v", &forward->v, &a->v, like_q, INPUT, NULL},
                                   {"out", &forward->out, &a->out, TYPES_WIDE, INPUT, NULL},
                                   {"lse", &forward->lse, &a->lse, f32, INPUT, NULL},
                                   {"bias", &forward->bias, &a->bias, TYPES_WIDE, OPTIONAL, NULL}};
    return fv_read_operands(operands, COUNT_OF(operands), planning);
}

static fovea_status check_like(const char *name, const fv_view *gradient, const char *of,
                               const fv_view *tensor) {
    REQUIRE(!gradient->dtype || tensor->dtype, "%s is asked for, but forward has no %s", name, of);
    return fv_check_shape(name, gradient, rows_of(tensor, tensor->shape[CHANNEL], of));
}

fovea_status fv_validate_backward(const fovea_backward_args *args, const fovea_attention_args *forward,
                                  bool planning, fv_backward *problem) {
    fv_attention *a = &problem->forward;
    TRY(fv_check_flags("fovea_attention_backward", args->flags, FOVEA_CHECK | FOVEA_PORTABLE));
    TRY(fv_check_executor(&args->on, planning));
    TRY(read_forward(forward, planning, a));
    REQUIRE(args->on.device == forward->on.device,
            "on.device is %d and forward->on.device is %d; both passes must run on one device",
            args->on.device, forward->on.device);
    a->flags |= args->flags & FOVEA_PORTABLE;

    TRY(read_tensors(args, forward, planning, problem));
    TRY(check_like("d_out", &problem->d_out, "out", &a->out));
    TRY(check_like("d_lse", &problem->d_lse, "lse", &a->lse));
    TRY(check_like("dq", &problem->dq, "q", &a->q));
    TRY(check_like("dk", &problem->dk, "k", &a->k));
    TRY(check_like("dv", &problem->dv, "v", &a->v));
    TRY(check_like("d_bias", &problem->d_bias, "bias", &a->bias));
    if (problem->d_bias.dtype) a->features |= FEATURE_D_BIAS;

    REQUIRE(!args->d_sinks || a->sinks, "d_sinks is asked for, but forward has no sinks");
    problem->d_sinks = args->d_sinks;
    return fv_check_aligned("", "d_sinks", args->d_sinks, sizeof(float), planning);
}
