/* Choosing the instruction set at run time. */
#include <stdlib.h>
#include <string.h>

#include "core/backend.h"
#include "core/status.h"
#include "cpu/kernel.h"

/* A scale between this and its inverse, or of 0, is ordinary. With any other, the subnormal products that
 * bf16 units flush to zero could matter. */
#define ORDINARY_SCALE 0x1p30f

/* Every kernel serves them all, in both passes. */
enum {
    CPU_FEATURES = BAND_FEATURES | FEATURE_ROW_RANGES | FEATURE_MASK | FEATURE_TREE_MASK | FEATURE_SOFTCAP |
                   FEATURE_ALIBI | FEATURE_BIAS | FEATURE_ODD_SCALE | FEATURE_EXTREME_CAP | FEATURE_LSE |
                   FEATURE_ROW_MAX | FEATURE_SINKS | FEATURE_OUT_SCALES | FEATURE_PAGES | FEATURE_LATENT |
                   FEATURE_SCALED_CACHE | FEATURE_DROPOUT | FEATURE_D_BIAS | LIST_FEATURES |
                   FEATURE_WHOLE_CACHE
};

#ifdef __x86_64__
static bool has_avx512(void) {
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}

static bool has_avx512_bf16(void) {
    return has_avx512() && __builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vbmi");
}

/* Intel's processors multiply bf16 vectors at half the rate of fp32 ones; AMD's at twice. */
static bool is_amd(void) {
    return __builtin_cpu_is("amd");
}

/* Every processor with these two also has F16C, which not every compiler can ask for. */
static bool has_avx2(void) {
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}
#endif

static bool always(void) {
    return true;
}

/* Fastest first. */
static const struct {
    const fv_cpu_kernel *kernel;
    bool (*runs_here)(void);
    bool (*pays_here)(void); /* if not, it runs only when it is named */
} kernels[] = {
#if defined(__x86_64__)
    {&fv_kernel_amx, fv_amx_is_usable, always}, {&fv_kernel_avx512_bf16, has_avx512_bf16, is_amd},
    {&fv_kernel_avx512, has_avx512, always},    {&fv_kernel_avx2, has_avx2, always},
#elif defined(__aarch64__)
    {&fv_kernel_neon, always, always},
#endif
    {&fv_kernel_baseline, always, always},
};

const fv_cpu_kernel *fv_cpu_kernel_at(int32_t index) {
    return (size_t)index < COUNT_OF(kernels) ? kernels[index].kernel : NULL;
}

static bool serves(const fv_cpu_kernel *kernel, const fv_attention *a) {
    if (!a || !kernel->multiplies_bf16) return true;
    float scale = fabsf(a->scale);
    bool ordinary = scale == 0 || (scale >= 1 / ORDINARY_SCALE && scale <= ORDINARY_SCALE);
    /* V's scale must wait for the output: in the weights, it would round even the largest. */
    bool scales_can_wait = !has_scaled_latent(a) && !(a->v_scale.data && a->v_scale.block);
    return ordinary && scales_can_wait && a->q.dtype == FOVEA_BF16 && !(a->features & FEATURE_SCALED_CACHE);
}

/* The index of the kernel that FOVEA_CPU_ISA names, or -1 if it is not set. */
static fovea_status find_named(int32_t *index) {
    const char *wanted = getenv("FOVEA_CPU_ISA");
    *index = -1;
    if (!wanted || !*wanted) return FOVEA_OK;
    while (fv_cpu_kernel_at(++*index)) {
        if (strcmp(wanted, kernels[*index].kernel->architecture) == 0 && kernels[*index].runs_here())
            return FOVEA_OK;
    }
    return fv_fail(
        FOVEA_UNSUPPORTED,
        "FOVEA_CPU_ISA is \"%s\"; it must be amx, avx512_bf16, avx512, avx2, neon or baseline, and "
        "one that this processor runs",
        wanted);
}

/* The last kernel serves everything everywhere, which ends the search. */
fovea_status fv_choose_cpu_kernel(const fv_attention *a, const fv_cpu_kernel **kernel) {
    int32_t named;
    if (a) TRY(fv_check_features(a, CPU_FEATURES, "the CPU"));
    TRY(find_named(&named));
    int32_t i = max_i32(named, 0);
    while (!serves(kernels[i].kernel, a) || !kernels[i].runs_here() ||
           (i != named && !kernels[i].pays_here()))
        i++;
    *kernel = kernels[i].kernel;
    return FOVEA_OK;
}
