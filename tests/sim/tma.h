/* The driver's side of TMA. */
#ifndef FOVEA_SIM_TMA_H
#define FOVEA_SIM_TMA_H

#include "cuda/driver/api.h"

/* Refuses what the real driver refuses. */
CUresult cuTensorMapEncodeTiled(void *map, unsigned type, uint32_t rank, void *address, const uint64_t *shape,
                                const uint64_t *byte_strides, const uint32_t *box,
                                const uint32_t *element_strides, unsigned interleave, unsigned swizzle,
                                unsigned l2_promotion, unsigned fill);

#endif
