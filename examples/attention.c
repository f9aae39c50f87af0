/* Causal attention on the CPU, checked against an answer that can be worked out by hand. */
#include <math.h>
#include <stdio.h>

#include "fovea.h"

enum { TOKENS = 256, HEADS = 8, KV_HEADS = 2, DIM = 64 };

static float q[TOKENS][HEADS][DIM], k[TOKENS][KV_HEADS][DIM], v[TOKENS][KV_HEADS][DIM],
    out[TOKENS][HEADS][DIM];

int main(void) {
    /* Q is zero, so each token takes the mean of the values up to its own. */
    for (int token = 0; token < TOKENS; token++) v[token][0][0] = (float)token;

    fovea_attention_args args =
        FOVEA_ATTENTION_ARGS(.flags = FOVEA_CAUSAL,
                             .q = fovea_contiguous(q, FOVEA_F32, 1, TOKENS, HEADS, DIM),
                             .k = fovea_contiguous(k, FOVEA_F32, 1, TOKENS, KV_HEADS, DIM),
                             .v = fovea_contiguous(v, FOVEA_F32, 1, TOKENS, KV_HEADS, DIM),
                             .out = fovea_contiguous(out, FOVEA_F32, 1, TOKENS, HEADS, DIM));
    if (fovea_attention(&args) != FOVEA_OK) {
        fprintf(stderr, "%s\n", fovea_last_error());
        return 1;
    }
    printf("the mean of 0 to 100 is %g\n", out[100][0][0]);
    return fabsf(out[100][0][0] - 50) < 1e-3f ? 0 : 1;
}
