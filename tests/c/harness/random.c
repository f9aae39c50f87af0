/* The stream of random choices. */
#include "harness/random.h"

static uint64_t state;

void seed_draws(uint64_t seed) {
    state = seed;
}

uint64_t draw_key(void) {
    state = mix(state, 0);
    return state;
}

int draw(int low, int high) {
    return low + (int)(draw_key() % (uint64_t)(high - low + 1));
}

bool one_in(int n) {
    return draw(1, n) == 1;
}

void shuffle(int32_t *values, int64_t count) {
    for (int i = 1; i < count; i++) {
        int other = draw(0, i);
        int32_t moved = values[other];
        values[other] = values[i];
        values[i] = moved;
    }
}

int draw_from(const int *choices, int count) {
    return choices[draw(0, count - 1)];
}
