/* Warpgroups of consumers that have 64 rows each, and take turns on the tensor cores. A lone one needs no
 * turns: it shares its multiprocessor with another thread block. */
#ifndef FOVEA_CUDA_KERNELS_HOPPER_PIPELINE_GROUPS_H
#define FOVEA_CUDA_KERNELS_HOPPER_PIPELINE_GROUPS_H

#include "cuda/kernels/kernel.h"

enum {
    GROUPS = V_ROWS / 64,
    CONSUMER_WARPS = 4 * GROUPS,
    PRODUCER_REGISTERS = GROUPS <= 2 ? 40 : 32,
    CONSUMER_REGISTERS = V_WIDENS || V_RESIDENT == 2 ? 216
                         : GROUPS == 2               ? 232
                                                     : 160,
    TURN_BARRIER = 1 /* and one more for each further group */
};

static_assert(V_THREADS == 128 * (GROUPS + 1 + V_WIDENS), "the consumers, the producers and any wideners");
static_assert(128 * ((1 + V_WIDENS) * PRODUCER_REGISTERS + GROUPS * CONSUMER_REGISTERS) <= 65536 / V_RESIDENT,
              "the register file");

INLINE void take_turn(int32_t group) {
    if (GROUPS > 1) named_sync(TURN_BARRIER + group, 256);
}

INLINE void pass_turn(int32_t group) {
    if (GROUPS > 1) named_arrive(TURN_BARRIER + (group == GROUPS - 1 ? 0 : group + 1), 256);
}

/* Gives the first turn to group 0. */
INLINE void start_turns(int32_t group) {
    if (group == GROUPS - 1) pass_turn(group);
}

/* Leaves no arrival pending. */
INLINE void end_turns(int32_t group) {
    if (group == 0) take_turn(group);
}

#endif
