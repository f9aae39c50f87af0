/* The simulated GPU's memory: host memory whose allocations are known. Callers hold the driver's lock. */
#ifndef FOVEA_SIM_DEVICE_MEMORY_H
#define FOVEA_SIM_DEVICE_MEMORY_H

#include <stdbool.h>
#include <stddef.h>

/* Aligned to 256 bytes and full of NaN; null when memory runs out. */
void *sim_allocate(size_t bytes);

/* False for what is no allocation, or one that was written past its end. */
bool sim_free(void *memory);

bool sim_is_allocated(const void *start, size_t bytes);

#endif
