/* Scaled caches. Their bytes are laid out and read here from each format's definition, and not through the
 * tensors that describe them to the library. */
#ifndef TESTS_CACHE_H
#define TESTS_CACHE_H

#include "harness/tensor.h"

/* Where a row's scales are: in an array of their own, behind its elements, or each before its group. */
typedef enum { APART, BEHIND, IN_BLOCKS } placement;

typedef struct {
    const char *name;
    int dtype, scale_type;
    int group; /* channels; 0 means all */
    placement scales;
    int spare_bytes;    /* at the end of a row */
    float tensor_scale; /* 0 means 1 */
    int octaves;        /* by which a group's size may fall further below the others' */
} format;

enum {
    Q8_0,
    Q4_0,
    NVFP4,
    MXFP4,
    I8_TOKEN,
    E4M3_TOKEN,
    E5M2_TOKEN,
    I4_TOKEN,
    FLASH_MLA,
    I4_ALONE,
    I8_ALONE,
    FORMATS
};

extern const format formats[FORMATS];

typedef struct {
    format f;
    int64_t bits, scale_bytes, group, groups, group_bytes, row_bytes;
    uint8_t *rows, *apart;
    fovea_tensor elements, scales; /* as the library is told */
} cache;

double value_of(int dtype, uint32_t code);
uint32_t nearest_code(int dtype, double x);
uint8_t *scale_address(const cache *c, int64_t row, int64_t group);
double get_scale(const cache *c, int64_t row, int64_t group);
double get_element(const cache *c, int64_t row, int64_t channel);
void set_element(const cache *c, int64_t row, int64_t channel, double value);
double tensor_scale(const cache *c);

/* The code of the scale that fovea.h gives a group, with its values multiplied by `nudge`. */
uint32_t scale_code(const cache *c, const double *values, double nudge);

/* With the shape of `like`, and every byte POISON. */
cache new_cache(format f, const fovea_tensor *like, array_role role);

#endif
