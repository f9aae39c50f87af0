/* abi/: callers built against an older or a newer header, and the entries that need no device. */
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "cases/cases.h"
#include "harness/abi_pin.h"
#include "harness/samples.h"

/* A copy of a sized struct that ends with its allocation, after `size` bytes. */
static void *resized(const void *fields, size_t known, size_t size) {
    uint32_t *copy = memcpy(new_scratch((int64_t)size), fields, size < known ? size : known);
    *copy = (uint32_t)size;
    return copy;
}

static void attention_of_size(size_t size) {
    fovea_attention_args a = make_attention(&(problem){.queries = {20}, .keys = {30}, .no_lse = true});
    fovea_attention_args d = attention_on_device(&a);
    upload_arrays();
    if (!EXPECT_OK(fovea_attention(resized(&d, sizeof d, size)))) return;
    download_arrays();
    compare_attention(&a);
    expect_no_other_writes();
}

static void second_cache_of_size(size_t size) {
    const problem second = {.keys = {40}};
    fovea_attention_args a = make_attention(&(problem){.queries = {20}, .keys = {30}, .second = &second});
    fovea_attention_args d = attention_on_device(&a);
    d.second_cache = resized(d.second_cache, sizeof *d.second_cache, size);
    upload_arrays();
    if (!EXPECT_OK(fovea_attention(&d))) return;
    download_arrays();
    compare_attention(&a);
}

static void other_operations(void) {
    fovea_append_args append = sample_append();
    fovea_merge_args merge = sample_merge();
    fovea_quantize_args quantize = sample_quantize();
    EXPECT_OK(fovea_append(resized(&append, sizeof append, offsetof(fovea_append_args, positions))));
    EXPECT_OK(fovea_append(resized(&append, sizeof append, sizeof append + 64)));
    EXPECT_OK(fovea_merge(resized(&merge, sizeof merge, offsetof(fovea_merge_args, lse))));
    EXPECT_OK(fovea_merge(resized(&merge, sizeof merge, sizeof merge + 64)));
    EXPECT_OK(fovea_quantize(resized(&quantize, sizeof quantize, offsetof(fovea_quantize_args, k_mean))));
    EXPECT_OK(fovea_quantize(resized(&quantize, sizeof quantize, sizeof quantize + 64)));
    download_arrays();
}

/* The forward call is read by its own size. */
static void backward_of_other_sizes(void) {
    fovea_backward_args b = sample_backward();
    b.forward = resized(b.forward, sizeof *b.forward, offsetof(fovea_attention_args, dropout_p));
    EXPECT_OK(fovea_attention_backward(resized(&b, sizeof b, offsetof(fovea_backward_args, d_bias))));
    EXPECT_OK(fovea_attention_backward(resized(&b, sizeof b, sizeof b + 64)));
    download_arrays();
}

/* The library writes no further than the size it is given. */
static void shorter_results(void) {
    fovea_attention_args a = sample_attention();
    fovea_plan plan = {.size = offsetof(fovea_plan, workspace_bytes), .workspace_bytes = 12345};
    if (EXPECT_OK(fovea_attention_plan(&a, &plan))) EXPECT(plan.kernel && plan.workspace_bytes == 12345);
    fovea_device_info info = {.size = offsetof(fovea_device_info, memory_bytes), .memory_bytes = 12345};
    EXPECT_OK(fovea_device_describe(settings.device, &info));
    EXPECT(info.name[0] && info.architecture[0] && info.processors > 0 && info.memory_bytes == 12345);
}

static void helpers(void) {
    char version[32];
    snprintf(version, sizeof version, "%d.%d.%d", FOVEA_VERSION_MAJOR, FOVEA_VERSION_MINOR,
             FOVEA_VERSION_PATCH);
    EXPECT(!strcmp(fovea_version(), version));
    EXPECT(!strcmp(fovea_status_name(FOVEA_INVALID_ARGUMENT), "invalid argument"));
    EXPECT(!strcmp(fovea_dtype_name(FOVEA_E4M3), "e4m3") && !fovea_dtype_name(0) && !fovea_dtype_name(14));
    EXPECT(fovea_device_count() > settings.device && fovea_kernel_name(0) && !fovea_kernel_name(-1));
    EXPECT((uintptr_t)on_device(new_array(1, INPUT)) % 256 == 0);

    fovea_tensor t = fovea_contiguous(NULL, FOVEA_F16, 2, 3, 5, 7);
    EXPECT(t.stride[0] == 105 && t.stride[1] == 35 && t.stride[2] == 7 && t.stride[3] == 1);

    const double exponents[] = {-1, -2, -3, -4, -5, -6, -7, -8, -0.5, -1.5, -2.5, -3.5};
    float slopes[COUNT_OF(exponents)];
    EXPECT_OK(fovea_alibi_slopes(COUNT_OF(slopes), slopes));
    for (int h = 0; h < COUNT_OF(slopes); h++) EXPECT(slopes[h] == (float)exp2(exponents[h]));
}

void abi_cases(void) {
    CASE ("abi/shorter-struct") attention_of_size(offsetof(fovea_attention_args, lse));
    CASE ("abi/longer-struct") attention_of_size(sizeof(fovea_attention_args) + 64);
    CASE ("abi/unknown-field") {
        fovea_attention_args a = sample_attention();
        char *longer = resized(&a, sizeof a, sizeof a + 64);
        longer[sizeof a + 63] = 1;
        expect_refusal(fovea_attention((fovea_attention_args *)longer), FOVEA_UNSUPPORTED, "not zero");
        expect_nothing_written();
    }
    CASE ("abi/shorter-second-cache") second_cache_of_size(offsetof(fovea_second_cache, k_row_scales));
    CASE ("abi/longer-second-cache") second_cache_of_size(sizeof(fovea_second_cache) + 64);
    CASE ("abi/other-operations") other_operations();
    CASE ("abi/backward") backward_of_other_sizes();
    CASE ("abi/shorter-results") shorter_results();
    CASE ("abi/helpers") helpers();
}
