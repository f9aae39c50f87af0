/* A problem with random inputs on a device, ready to run. */
#ifndef FOVEA_CLI_PROBLEM_H
#define FOVEA_CLI_PROBLEM_H

#include "options.h"

/* What a tensor holds: element i is values[i % period]. A large one repeats, so that it is quick to
 * fill and needs no copy on the host. */
typedef struct {
    float *values;
    int64_t period;
} pattern;

typedef struct {
    options options;
    fovea_attention_args args;
    fovea_plan plan;

    /* The host's record of the inputs. Each array is null when its option is off. */
    pattern q, k, v;
    int32_t *pages;
    float *slopes, *sinks;

    void *device_blocks[12], *host_blocks[12];
    int device_block_count, host_block_count;
} problem;

typedef struct {
    int64_t begin, end; /* end >= begin */
} key_range;

/* Returns the library's refusal, before anything is allocated. Exits on any other failure. */
fovea_status create_problem(problem *p, const options *o);
void destroy_problem(problem *p);

int64_t key_count(const options *o, int64_t sequence);
int64_t query_position(const options *o, int64_t sequence, int64_t query);
key_range visible_keys(const options *o, int64_t sequence, int64_t query);

/* Zeroed host memory. Exits if there is none. */
void *allocate_host(int64_t count, size_t bytes_each);

#endif
