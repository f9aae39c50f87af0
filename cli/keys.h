/* Which keys the queries of a problem see. */
#ifndef FOVEA_CLI_KEYS_H
#define FOVEA_CLI_KEYS_H

#include "options.h"

/* Each pair of a query head and a key that it sees, and each row of a KV head that any query sees. */
typedef struct {
    double pairs, rows;
} key_totals;

int64_t key_count(const options *o, int64_t sequence);

/* Gives each list distinct entries that its queries can see, in no order, and -1 once those run out. */
void fill_lists(const options *o, const fovea_attention_args *args);

key_totals count_visible(const options *o, const fovea_attention_args *args);

#endif
