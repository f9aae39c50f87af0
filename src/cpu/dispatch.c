/* Choosing the instruction set at run time. */
#include <stdlib.h>
#include <string.h>

#include "core/status.h"
#include "cpu/kernel.h"

#ifdef __x86_64__
static bool has_avx512(void) {
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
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
} kernels[] = {
#if defined(__x86_64__)
    {&fv_kernel_avx512, has_avx512},
    {&fv_kernel_avx2, has_avx2},
#elif defined(__aarch64__)
    {&fv_kernel_neon, always},
#endif
    {&fv_kernel_baseline, always},
};

const fv_cpu_kernel *fv_cpu_kernel_at(int32_t index) {
    return (size_t)index < COUNT_OF(kernels) ? kernels[index].kernel : NULL;
}

fovea_status fv_choose_cpu_kernel(const fv_cpu_kernel **kernel) {
    const char *wanted = getenv("FOVEA_CPU_ISA");
    for (size_t i = 0; i < COUNT_OF(kernels); i++) {
        *kernel = kernels[i].kernel;
        bool allowed = !wanted || !*wanted || strcmp(wanted, (*kernel)->architecture) == 0;
        if (allowed && kernels[i].runs_here()) return FOVEA_OK;
    }
    return fv_fail(FOVEA_UNSUPPORTED,
                   "FOVEA_CPU_ISA is \"%s\"; it must be avx512, avx2, neon or baseline, and one that this "
                   "processor runs",
                   wanted);
}
