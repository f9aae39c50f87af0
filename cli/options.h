/* An attention problem, as flags describe it. */
#ifndef FOVEA_CLI_OPTIONS_H
#define FOVEA_CLI_OPTIONS_H

#include "cli.h"

enum { UNSET = -1 };

typedef struct {
    int32_t device; /* UNSET when no flag names one */
    int32_t batch, queries, keys, heads, kv_heads, dim, dim_v;
    int32_t dtype, kv_dtype, out_dtype;
    int32_t window_left, window_right; /* UNSET when unbounded */
    int32_t chunk, page, splits, threads;
    int32_t list, query_block, key_block, list_heads; /* `list` is 0 without key lists */
    float softcap, dropout;
    bool backward, causal, alibi, sinks, ragged, latent, whole_cache, invariant, portable;
} options;

/* Fills in the defaults too. Exits on a mistake. */
options parse_options(int count, char **words);

void print_flags(void);

#endif
