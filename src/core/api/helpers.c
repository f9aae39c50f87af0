/* The entries that need no device. */
#include "core/validate/arguments.h"

#define TEXT(number) #number
#define VERSION_TEXT(major, minor, patch) TEXT(major) "." TEXT(minor) "." TEXT(patch)

const char *fovea_version(void) {
    return VERSION_TEXT(FOVEA_VERSION_MAJOR, FOVEA_VERSION_MINOR, FOVEA_VERSION_PATCH);
}

const char *fovea_dtype_name(fovea_dtype dtype) {
#define NAME(constant, name, bits, kind, largest) [constant] = (name),
    static const char *const names[] = {DTYPES(NAME)};
    return (size_t)dtype < COUNT_OF(names) ? names[dtype] : NULL;
}

fovea_tensor fovea_contiguous(const void *data, fovea_dtype dtype, int64_t batch, int64_t tokens,
                              int64_t heads, int64_t channels) {
    fovea_tensor tensor = {
        .data = (void *)data, .dtype = (int32_t)dtype, .shape = {batch, tokens, heads, channels}};
    int64_t stride = 1;
    for (int axis = CHANNEL; axis >= BATCH; axis--) {
        tensor.stride[axis] = stride;
        /* Saturates, so that the call that receives the tensor refuses it. */
        if (__builtin_mul_overflow(stride, tensor.shape[axis], &stride)) stride = INT64_MAX;
    }
    return tensor;
}

/* A geometric series down to 2^-8 over the largest power of two of heads. Further heads take every
 * other term of the series for twice as many. */
fovea_status fovea_alibi_slopes(int64_t heads, float *slopes) {
    REQUIRE(heads >= 0 && heads <= MAX_EXTENT, "heads is %" PRId64 "; it must be in [0, %d]", heads,
            MAX_EXTENT);
    REQUIRE(slopes || !heads, "slopes is null");
    int64_t series = 1;
    while (2 * series <= heads) series *= 2;
    for (int64_t head = 0; head < heads; head++) {
        double term = head < series ? (double)(head + 1) : (double)(head - series) + 0.5;
        slopes[head] = (float)exp2(-8 * term / (double)series);
    }
    return FOVEA_OK;
}
