/* Simulated twin of src/cuda/ptx/entry.h. */
#ifndef FOVEA_SIM_PTX_ENTRY_H
#define FOVEA_SIM_PTX_ENTRY_H

#include "instructions.h"

#define ENTRY_POINT(...) DEFINE_KERNEL(__VA_ARGS__) /* expands the name before it is pasted */
#define DEFINE_KERNEL(name, threads, resident, params_type, body) \
    static void kernel_entry(const void *params) {                \
        body((const params_type *)params);                        \
    }                                                             \
    const sim_kernel sim_kernel_##name = {#name, kernel_entry, threads, resident, sizeof(params_type)};

#endif
