/* Asking for AMX. Unlike amx.c, this file is compiled for any x86-64. */
#define _GNU_SOURCE /* for syscall */

#include <cpuid.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "cpu/kernel.h"

enum {
    CPUID_AMX_BF16_AND_TILE = 1 << 22 | 1 << 24, /* leaf 7, EDX */
    REQUEST_PERMISSION = 0x1023,                 /* ARCH_REQ_XCOMP_PERM, from Linux 5.16 */
    TILE_DATA = 18                               /* XFEATURE_XTILEDATA */
};

static bool usable;

/* Tiles enlarge every signal frame, so Linux wants to be asked, and refuses if a signal stack is too small.
 */
static void ask(void) {
#ifdef __linux__
    unsigned eax, ebx, ecx, edx;
    usable = __builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vbmi") &&
             __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) &&
             (edx & CPUID_AMX_BF16_AND_TILE) == CPUID_AMX_BF16_AND_TILE &&
             syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0;
#endif
}

bool fv_amx_is_usable(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, ask);
    return usable;
}
