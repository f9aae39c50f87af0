/* How a C function becomes a GPU kernel. */
#ifndef FOVEA_PTX_ENTRY_H
#define FOVEA_PTX_ENTRY_H

/* __grid_constant__ lets `body` take the parameters' address, as TMA needs, without a copy. */
#define ENTRY_POINT(name, threads, resident, params_type, body)                        \
    extern "C" __global__ void __launch_bounds__(threads, (resident) ? (resident) : 1) \
        name(const __grid_constant__ params_type params) {                             \
        body(&params);                                                                 \
    }

#endif
