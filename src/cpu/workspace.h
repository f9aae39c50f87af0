/* The workspace of a call: the caller's, or one that the library allocates. */
#ifndef FOVEA_CPU_WORKSPACE_H
#define FOVEA_CPU_WORKSPACE_H

#include "fovea.h"

/* Does a call's work, with `memory` aligned to a cache line. */
typedef void (*fv_work)(void *closure, char *memory);

/* What to ask of the caller, whose memory is less aligned, for `bytes` to use. */
uint64_t fv_workspace_bytes(int64_t bytes);

/* Fails before `work` starts, if the caller's workspace is too short or none can be allocated. */
fovea_status fv_with_workspace(const fovea_executor *on, int64_t bytes, fv_work work, void *closure);

#endif
