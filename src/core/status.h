/* Failing with a message. */
#ifndef FOVEA_CORE_STATUS_H
#define FOVEA_CORE_STATUS_H

#include "fovea.h"

/* Sets this thread's message and returns `status`. */
__attribute__((cold, format(printf, 2, 3))) fovea_status fv_fail(fovea_status status, const char *format,
                                                                 ...);

/* Returns from the calling function if `call` fails. */
#define TRY(call)                                \
    do {                                         \
        fovea_status status_ = (call);           \
        if (status_ != FOVEA_OK) return status_; \
    } while (0)

/* Passes `status` on. If it is a failure, its message now starts with the argument that it is about. */
static inline fovea_status fv_name_failure(const char *name, fovea_status status) {
    return status == FOVEA_OK ? status : fv_fail(status, "%s: %s", name, fovea_last_error());
}

#endif
