/* What the operating system knows about this machine. */
#ifndef FOVEA_CPU_HOST_H
#define FOVEA_CPU_HOST_H

#include <stddef.h>
#include <stdint.h>

/* The processors that this process may run on; at least 1. */
int64_t fv_host_processors(void);

/* Physical memory, or 0 if it is unknown. */
uint64_t fv_host_memory_bytes(void);

/* Writes the processor's model name, or "CPU" if it is unknown. */
void fv_host_name(char *name, size_t size);

#endif
