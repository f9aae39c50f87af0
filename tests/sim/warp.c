/* Instructions that the 32 lanes of a warp execute together. */
#include <string.h>

#include "machine.h"

typedef struct {
    const char *instruction;
    void *operands[WARP];
    int32_t arrived;
    sim_thread *waiters;
    uint32_t words[WARP];
} warp_state;

typedef struct {
    uint32_t *words;
    uint32_t address;
} matrix_move;

static warp_state warps[MAX_THREADS / WARP];

void sim_reset_warps(void) {
    for (size_t i = 0; i < COUNT_OF(warps); i++) {
        warps[i].arrived = 0;
        warps[i].waiters = NULL;
    }
}

void sim_rendezvous(const char *instruction, void *operands, void (*execute)(void *const *lanes)) {
    int32_t index = sim_self->index;
    warp_state *warp = &warps[index / WARP];
    if (warp->arrived && warp->instruction != instruction && strcmp(warp->instruction, instruction) != 0)
        sim_fault("the warp has diverged: this lane is at %s, and others at %s", instruction,
                  warp->instruction);
    warp->instruction = instruction;
    warp->operands[index % WARP] = operands;
    if (++warp->arrived < WARP) {
        sim_sleep(&warp->waiters, instruction, (uint32_t)index / WARP);
        return;
    }
    if (execute) execute(warp->operands);
    warp->arrived = 0;
    sim_wake(&warp->waiters);
    sim_yield();
}

static void gather_words(void *const *lanes) {
    for (int lane = 0; lane < WARP; lane++)
        warps[sim_self->index / WARP].words[lane] = *(const uint32_t *)lanes[lane];
}

const uint32_t *sim_exchange(const char *instruction, uint32_t word) {
    sim_rendezvous(instruction, &word, gather_words);
    return warps[sim_self->index / WARP].words;
}

static void *matrix_row(void *const *lanes, int row) {
    return sim_shared(((const matrix_move *)lanes[row])->address, 16, 16);
}

static uint32_t *lane_words(void *const *lanes, int lane) {
    return ((const matrix_move *)lanes[lane])->words;
}

static void load_rows(void *const *lanes) {
    for (int row = 0; row < WARP; row++) {
        const uint32_t *words = matrix_row(lanes, row);
        for (int i = 0; i < 4; i++) lane_words(lanes, row % 8 * 4 + i)[row / 8] = words[i];
    }
}

static void load_columns(void *const *lanes) {
    for (int row = 0; row < WARP; row += 2) {
        const uint16_t *low = matrix_row(lanes, row), *high = matrix_row(lanes, row + 1);
        for (int i = 0; i < 8; i++)
            lane_words(lanes, 4 * i + row % 8 / 2)[row / 8] = low[i] | (uint32_t)high[i] << 16;
    }
}

static void store_rows(void *const *lanes) {
    for (int row = 0; row < WARP; row++) {
        uint32_t *words = matrix_row(lanes, row);
        for (int i = 0; i < 4; i++) words[i] = lane_words(lanes, row % 8 * 4 + i)[row / 8];
    }
}

void sim_load_matrices(uint32_t *words, uint32_t address, bool transposed) {
    sim_rendezvous(transposed ? "ldmatrix.trans" : "ldmatrix", &(matrix_move){words, address},
                   transposed ? load_columns : load_rows);
}

void sim_store_matrices(const uint32_t *words, uint32_t address) {
    sim_rendezvous("stmatrix", &(matrix_move){(uint32_t *)words, address}, store_rows);
}
