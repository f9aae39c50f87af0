/* Fibers on a direct stack switch: swapcontext spends most of its time on the signal mask. */
#include "fiber.h"

#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "sanitizer.h"

enum { STACK_BYTES = 256 << 10, GUARD_BYTES = 64 << 10 };

/* Pushes the callee-saved registers, stores the stack pointer in *save, and pops them from `resume`. */
__attribute__((visibility("hidden"))) void sim_swap_stacks(void **save, void *resume);

/* clang-format off */
#if defined(__x86_64__)
enum { FRAME_WORDS = 8, RETURN_WORD = 6 }; /* one spare word leaves the stack aligned as after a call */
__asm__(".pushsection .text\n.globl sim_swap_stacks\n.hidden sim_swap_stacks\nsim_swap_stacks:\n"
        ".irp r, rbp, rbx, r12, r13, r14, r15\n push %\\r\n.endr\n"
        "mov %rsp, (%rdi)\n mov %rsi, %rsp\n"
        ".irp r, r15, r14, r13, r12, rbx, rbp\n pop %\\r\n.endr\n"
        "ret\n.popsection");
#elif defined(__aarch64__)
enum { FRAME_WORDS = 20, RETURN_WORD = 11 };
#define EACH_PAIR(op)                                                                      \
    op " x19, x20, [sp, 0]\n"  op " x21, x22, [sp, 16]\n"  op " x23, x24, [sp, 32]\n"      \
    op " x25, x26, [sp, 48]\n" op " x27, x28, [sp, 64]\n"  op " x29, x30, [sp, 80]\n"      \
    op " d8, d9, [sp, 96]\n"   op " d10, d11, [sp, 112]\n" op " d12, d13, [sp, 128]\n"     \
    op " d14, d15, [sp, 144]\n"
__asm__(".pushsection .text\n.balign 4\n.globl sim_swap_stacks\n.hidden sim_swap_stacks\nsim_swap_stacks:\n"
        "sub sp, sp, 160\n" EACH_PAIR("stp")
        "mov x2, sp\n str x2, [x0]\n mov sp, x1\n"
        EACH_PAIR("ldp") "add sp, sp, 160\n ret\n.popsection");
#else
#error "The simulator switches stacks on x86-64 and AArch64 only; configure with -DFOVEA_TESTS=OFF"
#endif
/* clang-format on */

static void (*fiber_entry)(void);
static sim_fiber *previous; /* the sanitizer tells it the bounds of its stack */

static void begin_fiber(void) {
    FINISH_SWITCH(NULL, &previous->stack, &previous->stack_bytes);
    fiber_entry();
    abort();
}

void sim_fiber_reset(sim_fiber *fiber, void (*entry)(void)) {
    static size_t stacks;
    if (!fiber->stack) {
        char *guard = mmap(NULL, GUARD_BYTES + STACK_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (guard == MAP_FAILED || mprotect(guard + GUARD_BYTES, STACK_BYTES, PROT_READ | PROT_WRITE))
            abort();
        fiber->stack = guard + GUARD_BYTES;
        /* Staggered, or the top of every stack would compete for the same few cache sets. */
        fiber->stack_bytes = STACK_BYTES - stacks++ * 1088 % (STACK_BYTES / 4);
    } else {
        const char *end = (const char *)fiber->stack + fiber->stack_bytes;
        UNPOISON(fiber->stack_pointer, (size_t)(end - (char *)fiber->stack_pointer));
    }
    uintptr_t *frame = (uintptr_t *)((uintptr_t)fiber->stack + fiber->stack_bytes) - FRAME_WORDS;
    memset(frame, 0, FRAME_WORDS * sizeof *frame);
    frame[RETURN_WORD] = (uintptr_t)begin_fiber;
    fiber->stack_pointer = frame;
    fiber_entry = entry;
}

void sim_fiber_switch(sim_fiber *from, sim_fiber *to) {
    void *frames = NULL;
    previous = from;
    START_SWITCH(&frames, to->stack, to->stack_bytes);
    sim_swap_stacks(&from->stack_pointer, to->stack_pointer);
    FINISH_SWITCH(frames, &previous->stack, &previous->stack_bytes);
}

void sim_fiber_leave(sim_fiber *from, sim_fiber *to) {
    previous = from;
    START_SWITCH(NULL, to->stack, to->stack_bytes);
    sim_swap_stacks(&from->stack_pointer, to->stack_pointer);
    __builtin_unreachable();
}
