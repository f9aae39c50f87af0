/* Random numbers as pure functions of a key, so that data depends on neither layout nor threads. */
#ifndef REFERENCE_RANDOM_H
#define REFERENCE_RANDOM_H

#include <stdint.h>

/* A new key from an old one and an index, by SplitMix64. */
static inline uint64_t mix(uint64_t key, int64_t index) {
    uint64_t x = key + ((uint64_t)index + 1) * 0x9e3779b97f4a7c15u;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9u;
    x = (x ^ x >> 27) * 0x94d049bb133111ebu;
    return x ^ x >> 31;
}

static inline uint64_t mix3(uint64_t key, int64_t a, int64_t b, int64_t c) {
    return mix(mix(mix(key, a), b), c);
}

/* In [0, 1). */
static inline double uniform(uint64_t key) {
    return (double)(key >> 11) * 0x1p-53;
}

/* N(0, 1), as the sum of eight bytes and a fraction: tails reach almost five deviations. */
static inline double normal(uint64_t key) {
    uint64_t pairs = (key & 0x00ff00ff00ff00ffu) + (key >> 8 & 0x00ff00ff00ff00ffu);
    double sum = (double)(pairs * 0x0001000100010001u >> 48) + uniform(key * 0x9e3779b97f4a7c15u);
    return (sum - 1020.5) / 209.02;
}

#endif
