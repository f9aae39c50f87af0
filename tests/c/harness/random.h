/* Random choices, from one stream that each case seeds afresh. */
#ifndef TESTS_RANDOM_H
#define TESTS_RANDOM_H

#include <stdbool.h>

#include "reference/random.h"

void seed_draws(uint64_t seed);
uint64_t draw_key(void);
int draw(int low, int high); /* inclusive */
bool one_in(int n);
void shuffle(int32_t *values, int64_t count);

#define ONE_OF(...) draw_from((const int[]){__VA_ARGS__}, sizeof((const int[]){__VA_ARGS__}) / sizeof(int))
int draw_from(const int *choices, int count);

#endif
