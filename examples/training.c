/* Training through attention, with bf16 inputs, fp32 weights and dropout.
 *
 *     training [cpu|gpu]        the default is a GPU if there is one
 *
 * The weights are a query and a key for each position. Every step draws new values, and head h is to copy the
 * value from h + 1 tokens back. The program trains twice, and checks that the loss has fallen and that both
 * runs end with the same bits.
 */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "fovea.h"

enum { TOKENS = 48, HEADS = 2, DIM = 32, STEPS = 30, SEED = 1 };

static const float learning_rate = 0.05f;
static const double dropout = 0.1;

typedef uint16_t bf16;

/* Q and K, or their gradients. All heads share the keys and the values. */
typedef struct {
    float q[TOKENS][HEADS][DIM], k[TOKENS][DIM];
} weights;

typedef struct {
    bf16 q[TOKENS][HEADS][DIM], k[TOKENS][DIM], v[TOKENS][DIM];
} inputs;

typedef struct {
    inputs in;
    float out[TOKENS][HEADS][DIM], lse[TOKENS][HEADS]; /* kept from the forward pass for the backward one */
    bf16 d_out[TOKENS][HEADS][DIM];
    weights gradients;
} device_memory;

static void require(fovea_status status) {
    if (status == FOVEA_OK) return;
    fprintf(stderr, "%s: %s\n", fovea_status_name(status), fovea_last_error());
    exit(1);
}

/* ---- The calls ---- */

static fovea_tensor view(const void *data, fovea_dtype dtype, int heads) {
    return fovea_contiguous(data, dtype, 1, TOKENS, heads, DIM);
}

static fovea_attention_args forward_call(int32_t device, const device_memory *m) {
    return FOVEA_ATTENTION_ARGS(.flags = FOVEA_CAUSAL, .on = {.device = device},
                                .q = view(m->in.q, FOVEA_BF16, HEADS), .k = view(m->in.k, FOVEA_BF16, 1),
                                .v = view(m->in.v, FOVEA_BF16, 1), .out = view(m->out, FOVEA_F32, HEADS),
                                .lse = fovea_contiguous(m->lse, FOVEA_F32, 1, TOKENS, HEADS, 1));
}

/* The forward call brings the mask and the dropout with it. V is not learnt, so `dv` is left out. */
static fovea_backward_args backward_call(const fovea_attention_args *forward, const device_memory *m) {
    return FOVEA_BACKWARD_ARGS(.on = forward->on, .forward = forward,
                               .d_out = view(m->d_out, FOVEA_BF16, HEADS),
                               .dq = view(m->gradients.q, FOVEA_F32, HEADS),
                               .dk = view(m->gradients.k, FOVEA_F32, 1));
}

/* ---- The rest of the model, on the host ---- */

static float to_float(bf16 value) {
    uint32_t bits = (uint32_t)value << 16;
    float result;
    memcpy(&result, &bits, sizeof result);
    return result;
}

static bf16 to_bf16(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return (bf16)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

/* From -1 to 1. */
static float draw(uint32_t *state) {
    *state = *state * 1664525 + 1013904223;
    return (float)*state * 0x1p-31f - 1;
}

static void draw_weights(weights *w, uint32_t *state) {
    for (int t = 0; t < TOKENS; t++) {
        for (int c = 0; c < DIM; c++) {
            for (int h = 0; h < HEADS; h++) w->q[t][h][c] = draw(state);
            w->k[t][c] = draw(state);
        }
    }
}

static void make_inputs(inputs *in, const weights *w, uint32_t *state) {
    for (int t = 0; t < TOKENS; t++) {
        for (int c = 0; c < DIM; c++) {
            for (int h = 0; h < HEADS; h++) in->q[t][h][c] = to_bf16(w->q[t][h][c]);
            in->k[t][c] = to_bf16(w->k[t][c]);
            in->v[t][c] = to_bf16(draw(state));
        }
    }
}

/* The mean squared error. Sets `d_out` to a multiple of its gradient. */
static double find_loss(device_memory *m) {
    double sum = 0;
    for (int t = 0; t < TOKENS; t++) {
        for (int h = 0; h < HEADS; h++) {
            for (int c = 0; c < DIM; c++) {
                float error = m->out[t][h][c] - to_float(m->in.v[t > h ? t - h - 1 : 0][c]);
                m->d_out[t][h][c] = to_bf16(error);
                sum += error * error;
            }
        }
    }
    return sum / (TOKENS * HEADS * DIM);
}

/* Only the sign of a gradient counts, which is Adam without its averages. */
static void descend(weights *w, const weights *gradients) {
    for (int t = 0; t < TOKENS; t++) {
        for (int c = 0; c < DIM; c++) {
            for (int h = 0; h < HEADS; h++) w->q[t][h][c] -= copysignf(learning_rate, gradients->q[t][h][c]);
            w->k[t][c] -= copysignf(learning_rate, gradients->k[t][c]);
        }
    }
}

/* ---- Training ---- */

/* Returns the last loss, without dropout, over the first. `m` is on the device. */
static double train(int32_t device, device_memory *m, weights *w) {
    static device_memory host;
    uint32_t state = SEED;
    draw_weights(w, &state);

    double first_loss = 0;
    for (int step = 0;; step++) {
        fovea_attention_args forward = forward_call(device, m);
        forward.dropout_p = step < STEPS ? dropout : 0;
        forward.dropout_seed = SEED;
        forward.dropout_offset = (uint64_t)step; /* another for each step, and for each layer */

        make_inputs(&host.in, w, &state);
        require(fovea_copy(device, &m->in, &host.in, sizeof host.in));
        require(fovea_attention(&forward));
        require(fovea_copy(device, host.out, m->out, sizeof host.out));

        double loss = find_loss(&host);
        if (step % 10 == 0) printf("step %2d: loss %.4f\n", step, loss);
        if (step == 0) first_loss = loss;
        if (step == STEPS) return loss / first_loss;

        fovea_backward_args backward = backward_call(&forward, m);
        require(fovea_copy(device, m->d_out, host.d_out, sizeof host.d_out));
        require(fovea_attention_backward(&backward));
        require(fovea_copy(device, &host.gradients, &m->gradients, sizeof host.gradients));
        descend(w, &host.gradients);
    }
}

int main(int argc, char **argv) {
    const char *choice = argc > 1 ? argv[1] : fovea_device_count() > 1 ? "gpu" : "cpu";
    if (argc > 2 || (strcmp(choice, "cpu") != 0 && strcmp(choice, "gpu") != 0)) {
        fprintf(stderr, "usage: %s [cpu|gpu]\n", argv[0]);
        return 2;
    }
    int32_t device = strcmp(choice, "gpu") == 0 ? FOVEA_CUDA(0) : FOVEA_CPU;
    fovea_device_info info = {.size = sizeof info};
    require(fovea_device_describe(device, &info));
    printf("training on %s\n", info.name);

    void *memory = NULL;
    require(fovea_allocate(device, sizeof(device_memory), &memory));
    static weights first, second;
    double loss_left = train(device, memory, &first);
    train(device, memory, &second);
    require(fovea_free(device, memory));

    int same = memcmp((const void *)&first, (const void *)&second, sizeof first) == 0;
    printf("%.1f%% of the loss is left, and the two runs gave %s bits\n", 100 * loss_left,
           same ? "the same" : "different");
    return loss_left < 0.05 && same ? 0 : 1;
}
