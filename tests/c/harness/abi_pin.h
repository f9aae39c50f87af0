/* The binary interface as released, on a 64-bit platform. Compiled as C11 and as C++17. A line here may
 * change only if it is the size of a struct that starts with `size`, and then only upwards. */
#ifndef TESTS_ABI_PIN_H
#define TESTS_ABI_PIN_H

#include <assert.h>

#include "fovea.h"

#define SIZE(type, bytes) static_assert(sizeof(type) == (bytes), "the size of " #type)
#define AT(type, field, offset) static_assert(offsetof(type, field) == (offset), "the offset of " #field)
#define VALUE(constant, value) static_assert((constant) == (value), "the value of " #constant)

SIZE(fovea_scale, 64);
AT(fovea_scale, data, 0);
AT(fovea_scale, value, 8);
AT(fovea_scale, block, 12);
AT(fovea_scale, shape, 16);
AT(fovea_scale, stride, 40);

SIZE(fovea_tensor, 160);
AT(fovea_tensor, data, 0);
AT(fovea_tensor, dtype, 8);
AT(fovea_tensor, layout, 12);
AT(fovea_tensor, shape, 16);
AT(fovea_tensor, stride, 48);
AT(fovea_tensor, scale, 80);
AT(fovea_tensor, reserved, 144);

SIZE(fovea_page_table, 40);
AT(fovea_page_table, k, 0);
AT(fovea_page_table, v, 8);
AT(fovea_page_table, rows, 16);
AT(fovea_page_table, columns, 24);
AT(fovea_page_table, stride, 32);

SIZE(fovea_sequences, 96);
AT(fovea_sequences, offsets, 0);
AT(fovea_sequences, lengths, 8);
AT(fovea_sequences, starts, 16);
AT(fovea_sequences, slots, 24);
AT(fovea_sequences, pages, 32);
AT(fovea_sequences, max_length, 72);
AT(fovea_sequences, reserved, 80);

SIZE(fovea_executor, 72);
AT(fovea_executor, device, 0);
AT(fovea_executor, sm_margin, 4);
AT(fovea_executor, stream, 8);
AT(fovea_executor, workspace, 16);
AT(fovea_executor, workspace_bytes, 24);
AT(fovea_executor, parallel_for, 32);
AT(fovea_executor, pool, 40);
AT(fovea_executor, threads, 48);
AT(fovea_executor, reserved, 56);

SIZE(fovea_device_info, 184);
AT(fovea_device_info, size, 0);
AT(fovea_device_info, name, 8);
AT(fovea_device_info, architecture, 136);
AT(fovea_device_info, processors, 168);
AT(fovea_device_info, memory_bytes, 176);

SIZE(fovea_append_args, 2160);
AT(fovea_append_args, size, 0);
AT(fovea_append_args, flags, 4);
AT(fovea_append_args, on, 8);
AT(fovea_append_args, k, 80);
AT(fovea_append_args, v, 240);
AT(fovea_append_args, k_cache, 400);
AT(fovea_append_args, v_cache, 560);
AT(fovea_append_args, batch, 720);
AT(fovea_append_args, new_seqs, 728);
AT(fovea_append_args, cache_seqs, 824);
AT(fovea_append_args, destinations, 920);
AT(fovea_append_args, new_lengths, 928);
AT(fovea_append_args, cos, 936);
AT(fovea_append_args, sin, 1096);
AT(fovea_append_args, positions, 1256);
AT(fovea_append_args, q, 1264);
AT(fovea_append_args, q_out, 1424);
AT(fovea_append_args, q_seqs, 1584);
AT(fovea_append_args, k_row_scales, 1680);
AT(fovea_append_args, v_row_scales, 1840);
AT(fovea_append_args, k_mean, 2000);

SIZE(fovea_key_lists, 352);
AT(fovea_key_lists, entries, 0);
AT(fovea_key_lists, counts, 160);
AT(fovea_key_lists, query_block, 320);
AT(fovea_key_lists, key_block, 328);
AT(fovea_key_lists, reserved, 336);

SIZE(fovea_second_cache, 1096);
AT(fovea_second_cache, size, 0);
AT(fovea_second_cache, flags, 4);
AT(fovea_second_cache, k, 8);
AT(fovea_second_cache, v, 168);
AT(fovea_second_cache, k_row_scales, 328);
AT(fovea_second_cache, v_row_scales, 488);
AT(fovea_second_cache, kv_seqs, 648);
AT(fovea_second_cache, key_lists, 744);

SIZE(fovea_attention_args, 3032);
AT(fovea_attention_args, size, 0);
AT(fovea_attention_args, flags, 4);
AT(fovea_attention_args, on, 8);
AT(fovea_attention_args, q, 80);
AT(fovea_attention_args, k, 240);
AT(fovea_attention_args, v, 400);
AT(fovea_attention_args, out, 560);
AT(fovea_attention_args, lse, 720);
AT(fovea_attention_args, row_max, 880);
AT(fovea_attention_args, batch, 1040);
AT(fovea_attention_args, q_seqs, 1048);
AT(fovea_attention_args, kv_seqs, 1144);
AT(fovea_attention_args, window_left, 1240);
AT(fovea_attention_args, window_right, 1248);
AT(fovea_attention_args, chunk, 1256);
AT(fovea_attention_args, row_starts, 1264);
AT(fovea_attention_args, row_ends, 1424);
AT(fovea_attention_args, mask, 1584);
AT(fovea_attention_args, scale, 1744);
AT(fovea_attention_args, softcap, 1748);
AT(fovea_attention_args, alibi_slopes, 1752);
AT(fovea_attention_args, bias, 1912);
AT(fovea_attention_args, sinks, 2072);
AT(fovea_attention_args, q_v, 2080);
AT(fovea_attention_args, out_scale, 2240);
AT(fovea_attention_args, splits, 2304);
AT(fovea_attention_args, append, 2312);
AT(fovea_attention_args, dropout_p, 2320);
AT(fovea_attention_args, dropout_seed, 2328);
AT(fovea_attention_args, dropout_offset, 2336);
AT(fovea_attention_args, dropout_state, 2344);
AT(fovea_attention_args, k_row_scales, 2352);
AT(fovea_attention_args, v_row_scales, 2512);
AT(fovea_attention_args, key_lists, 2672);
AT(fovea_attention_args, second_cache, 3024);

SIZE(fovea_backward_args, 1056);
AT(fovea_backward_args, size, 0);
AT(fovea_backward_args, flags, 4);
AT(fovea_backward_args, on, 8);
AT(fovea_backward_args, forward, 80);
AT(fovea_backward_args, d_out, 88);
AT(fovea_backward_args, d_lse, 248);
AT(fovea_backward_args, dq, 408);
AT(fovea_backward_args, dk, 568);
AT(fovea_backward_args, dv, 728);
AT(fovea_backward_args, d_bias, 888);
AT(fovea_backward_args, d_sinks, 1048);

SIZE(fovea_plan, 24);
AT(fovea_plan, size, 0);
AT(fovea_plan, repacked, 4);
AT(fovea_plan, kernel, 8);
AT(fovea_plan, workspace_bytes, 16);

SIZE(fovea_parts, 344);
AT(fovea_parts, out, 0);
AT(fovea_parts, lse, 160);
AT(fovea_parts, count, 320);
AT(fovea_parts, out_stride, 328);
AT(fovea_parts, lse_stride, 336);

SIZE(fovea_merge_args, 424);
AT(fovea_merge_args, size, 0);
AT(fovea_merge_args, flags, 4);
AT(fovea_merge_args, on, 8);
AT(fovea_merge_args, parts, 80);
AT(fovea_merge_args, part_groups, 88);
AT(fovea_merge_args, out, 96);
AT(fovea_merge_args, lse, 256);
AT(fovea_merge_args, sinks, 416);

SIZE(fovea_quantize_args, 1568);
AT(fovea_quantize_args, size, 0);
AT(fovea_quantize_args, flags, 4);
AT(fovea_quantize_args, on, 8);
AT(fovea_quantize_args, q, 80);
AT(fovea_quantize_args, k, 240);
AT(fovea_quantize_args, v, 400);
AT(fovea_quantize_args, q_out, 560);
AT(fovea_quantize_args, k_out, 720);
AT(fovea_quantize_args, v_out, 880);
AT(fovea_quantize_args, batch, 1040);
AT(fovea_quantize_args, q_seqs, 1048);
AT(fovea_quantize_args, kv_seqs, 1144);
AT(fovea_quantize_args, k_mean, 1240);
AT(fovea_quantize_args, q_dot_mean, 1400);
AT(fovea_quantize_args, mean_keys, 1560);

VALUE(FOVEA_OK, 0);
VALUE(FOVEA_INVALID_ARGUMENT, 1);
VALUE(FOVEA_UNSUPPORTED, 2);
VALUE(FOVEA_NO_DEVICE, 3);
VALUE(FOVEA_DRIVER_ERROR, 4);
VALUE(FOVEA_OUT_OF_MEMORY, 5);
VALUE(FOVEA_F32, 1);
VALUE(FOVEA_F16, 2);
VALUE(FOVEA_BF16, 3);
VALUE(FOVEA_E4M3, 4);
VALUE(FOVEA_E5M2, 5);
VALUE(FOVEA_I8, 6);
VALUE(FOVEA_I32, 7);
VALUE(FOVEA_BOOL, 8);
VALUE(FOVEA_BIT, 9);
VALUE(FOVEA_I4, 10);
VALUE(FOVEA_I4_BIASED, 11);
VALUE(FOVEA_E2M1, 12);
VALUE(FOVEA_E8M0, 13);
VALUE(FOVEA_STRIDED, 0);
VALUE(FOVEA_BLOCKED_32, 1);
VALUE(FOVEA_FOLDED_32, 2);
VALUE(FOVEA_CHECK, 1);
VALUE(FOVEA_CAUSAL, 2);
VALUE(FOVEA_TOP_LEFT, 4);
VALUE(FOVEA_HAS_SCALE, 8);
VALUE(FOVEA_HAS_WINDOW_LEFT, 16);
VALUE(FOVEA_HAS_WINDOW_RIGHT, 32);
VALUE(FOVEA_TREE_MASK, 64);
VALUE(FOVEA_KEEP_PADDING, 128);
VALUE(FOVEA_BATCH_INVARIANT, 256);
VALUE(FOVEA_PORTABLE, 512);
VALUE(FOVEA_ROTARY_INTERLEAVED, 1024);
VALUE(FOVEA_ROTARY_FIXED_QUERY, 2048);
VALUE(FOVEA_HADAMARD, 4096);
VALUE(FOVEA_EXACT_EXP, 8192);
VALUE(FOVEA_WHOLE_CACHE, 16384);
VALUE(FOVEA_LSE_WITHOUT_SINK, 32768);
VALUE(FOVEA_PACKED_SCALE, -1);
VALUE(FOVEA_OPERAND_Q, 1);
VALUE(FOVEA_OPERAND_K, 2);
VALUE(FOVEA_OPERAND_V, 4);
VALUE(FOVEA_OPERAND_Q_V, 8);
VALUE(FOVEA_OPERAND_D_OUT, 16);
VALUE(FOVEA_CPU, 0);
VALUE(FOVEA_CUDA(2), 3);
VALUE(FOVEA_MAX_PART_GROUPS, 16);

#ifndef __cplusplus
#define FUNCTION(result, name, ...) \
    static_assert(_Generic(&(name), result(*)(__VA_ARGS__) : 1, default : 0), "the type of " #name)

FUNCTION(const char *, fovea_version, void);
FUNCTION(const char *, fovea_status_name, fovea_status);
FUNCTION(const char *, fovea_last_error, void);
FUNCTION(const char *, fovea_dtype_name, fovea_dtype);
FUNCTION(fovea_tensor, fovea_contiguous, const void *, fovea_dtype, int64_t, int64_t, int64_t, int64_t);
FUNCTION(int32_t, fovea_device_count, void);
FUNCTION(fovea_status, fovea_device_describe, int32_t, fovea_device_info *);
FUNCTION(const char *, fovea_kernel_name, int32_t);
FUNCTION(fovea_status, fovea_allocate, int32_t, uint64_t, void **);
FUNCTION(fovea_status, fovea_free, int32_t, void *);
FUNCTION(fovea_status, fovea_copy, int32_t, void *, const void *, uint64_t);
FUNCTION(fovea_status, fovea_synchronize, int32_t, void *);
FUNCTION(fovea_status, fovea_append, const fovea_append_args *);
FUNCTION(fovea_status, fovea_attention, const fovea_attention_args *);
FUNCTION(fovea_status, fovea_attention_plan, const fovea_attention_args *, fovea_plan *);
FUNCTION(fovea_status, fovea_alibi_slopes, int64_t, float *);
FUNCTION(fovea_status, fovea_attention_backward, const fovea_backward_args *);
FUNCTION(fovea_status, fovea_attention_backward_plan, const fovea_backward_args *, fovea_plan *);
FUNCTION(fovea_status, fovea_merge, const fovea_merge_args *);
FUNCTION(fovea_status, fovea_quantize, const fovea_quantize_args *);
#endif

#endif
