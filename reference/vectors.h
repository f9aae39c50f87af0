/* Arrays of the reference's own. */
#ifndef REFERENCE_VECTORS_H
#define REFERENCE_VECTORS_H

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

/* Zeroed memory. Exits if there is none. */
static inline void *allocate_host(int64_t count, size_t bytes_each) {
    void *memory = calloc((size_t)count + 1, bytes_each);
    if (memory) return memory;
    (void)fprintf(stderr, "fovea: out of host memory for %lld elements\n", (long long)count);
    exit(EXIT_FAILURE);
}

/* These loops are most of the tests' time, so the sanitizers leave them alone. */
__attribute__((no_sanitize("address", "undefined"))) static inline double
dot(const double *x, const double *y, int64_t count) {
    double sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int64_t c = 0; c < count; c++) sum += x[c] * y[c];
    return sum;
}

__attribute__((no_sanitize("address", "undefined"))) static inline void
add_scaled(double *sum, double weight, const double *x, int64_t count) {
#pragma omp simd
    for (int64_t c = 0; c < count; c++) sum[c] += weight * x[c];
}

__attribute__((no_sanitize("address", "undefined"))) static inline int32_t
count_equal(const int32_t *values, int64_t count, int32_t wanted) {
    int32_t found = 0;
#pragma omp simd reduction(+ : found)
    for (int64_t i = 0; i < count; i++) found += values[i] == wanted;
    return found;
}

#endif
