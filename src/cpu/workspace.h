/* The workspace of a call: the caller's, or one that the library allocates. */
#ifndef FOVEA_CPU_WORKSPACE_H
#define FOVEA_CPU_WORKSPACE_H

#include "core/backend.h"

/* What to ask of the caller, whose memory is less aligned, for `bytes` to use. */
uint64_t fv_workspace_bytes(int64_t bytes);

/* Gives `work` memory that is aligned to a cache line. Fails before that starts if the caller's workspace is
 * too short or none can be allocated. */
fovea_status fv_with_workspace(const fovea_executor *on, int64_t bytes, fv_work work, void *closure);

#endif
