/* One small, valid call of each operation. */
#include "harness/samples.h"

#include "harness/append.h"
#include "harness/backward.h"

static const problem small = {
    .batch = 2, .heads = 4, .kv_heads = 2, .queries = {5}, .keys = {40, .form = PADDED}};

fovea_attention_args sample_attention(void) {
    fovea_attention_args a = make_attention(&small);
    clear_notes();
    upload_arrays();
    return attention_on_device(&a);
}

fovea_backward_args sample_backward(void) {
    fovea_backward_args b = make_backward(&small);
    clear_notes();
    write_attention(b.forward);
    upload_arrays();
    return backward_on_device(&b);
}

fovea_append_args sample_append(void) {
    fovea_attention_args a = make_attention(&small);
    fovea_append_args append = make_append(&a, DENSE);
    clear_notes();
    add_rotary(&append, FOVEA_F32, 40, 16);
    upload_arrays();
    return append_on_device(&append);
}

static fovea_tensor sample_tensor(array_role role, int dtype, int64_t tokens, int64_t channels) {
    fovea_tensor t = new_tensor(role, dtype, DENSE, 2, tokens, 2, channels);
    if (role == INPUT) set_all_normal(&t, 0, 1);
    return tensor_on_device(t);
}

fovea_merge_args sample_merge(void) {
    fovea_parts *parts = new_scratch(FOVEA_MAX_PART_GROUPS * sizeof *parts);
    for (int g = 0; g < 2; g++) {
        parts[g].out = sample_tensor(INPUT, FOVEA_F32, 5, 64);
        parts[g].lse = sample_tensor(INPUT, FOVEA_F32, 5, 1);
    }
    fovea_merge_args m =
        FOVEA_MERGE_ARGS(.on = {.device = settings.device}, .parts = parts, .part_groups = 2);
    m.out = sample_tensor(OUTPUT, FOVEA_BF16, 5, 64);
    m.lse = sample_tensor(OUTPUT, FOVEA_F32, 5, 1);
    upload_arrays();
    return m;
}

fovea_quantize_args sample_quantize(void) {
    fovea_quantize_args z = FOVEA_QUANTIZE_ARGS(.on = {.device = settings.device});
    z.q = sample_tensor(INPUT, FOVEA_BF16, 5, 64);
    z.k = sample_tensor(INPUT, FOVEA_BF16, 40, 64);
    z.q_out = sample_tensor(OUTPUT, FOVEA_I8, 5, 64);
    z.k_out = sample_tensor(OUTPUT, FOVEA_I8, 40, 64);
    z.k_mean = sample_tensor(OUTPUT, FOVEA_F32, 1, 64);
    z.k_out.scale = new_scale(&(operand){.scale = BLOCK_SCALE, .block = 32}, OUTPUT, 0, 2, 40, 2, 2);
    z.k_out.scale.data = on_device(z.k_out.scale.data);
    upload_arrays();
    return z;
}
