/* Cooperative threads of control, switched without entering the kernel. */
#ifndef FOVEA_SIM_FIBER_H
#define FOVEA_SIM_FIBER_H

#include <stddef.h>

/* A zeroed fiber stands for the calling thread's own stack. */
typedef struct {
    void *stack_pointer;
    const void *stack; /* the lowest address */
    size_t stack_bytes;
} sim_fiber;

/* Makes the next switch to `fiber` call `entry`, which must not return. Keeps an earlier stack. */
void sim_fiber_reset(sim_fiber *fiber, void (*entry)(void));

void sim_fiber_switch(sim_fiber *from, sim_fiber *to);

/* Switches away from a fiber that will be reset before it runs again. */
_Noreturn void sim_fiber_leave(sim_fiber *from, sim_fiber *to);

#endif
