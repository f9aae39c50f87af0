/* Random parts of a problem. */
#ifndef TESTS_DRAW_H
#define TESTS_DRAW_H

#include "harness/problem.h"
#include "harness/random.h"

/* Often close to a multiple of 16, and sometimes tiny or zero. */
int draw_length(int most);
side draw_side(int batch, int most, batching form);

/* Any kind of scale. A block is a small multiple of `least_block`. */
void draw_scale(operand *o, int least_block);

#endif
