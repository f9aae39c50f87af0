/* Statuses, and each thread's latest message. */
#include "core/status.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static _Thread_local char message[512];

fovea_status fv_fail(fovea_status status, const char *format, ...) {
    char text[sizeof message]; /* an argument may be the previous message */
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    memcpy(message, text, strlen(text) + 1);
    return status;
}

const char *fovea_last_error(void) {
    return message;
}

const char *fovea_status_name(fovea_status status) {
    switch (status) {
    case FOVEA_OK: return "ok";
    case FOVEA_INVALID_ARGUMENT: return "invalid argument";
    case FOVEA_UNSUPPORTED: return "unsupported";
    case FOVEA_NO_DEVICE: return "no device";
    case FOVEA_DRIVER_ERROR: return "driver error";
    case FOVEA_OUT_OF_MEMORY: return "out of memory";
    }
    return "unknown status";
}
