/* The tensor cores: mma.sync, and wgmma, which reads shared memory and writes its accumulators only
 * at the wait that covers it. Each warp computes its own 16 rows. */
#include <string.h>

#include "core/rules/element.h"
#include "machine.h"

enum { ROWS = 16, K_BYTES = 32, MAX_N = 256, IN_FLIGHT = 128, FP8_ACCUMULATOR_BITS = 13 };

typedef struct {
    sim_wgmma_form form;
    void *d;
    bool a_in_registers;
    uint32_t a_words[4];
    uint64_t a, b;
} product;

typedef struct {
    uint32_t start, leading, stride, swizzle; /* in bytes */
} operand;

typedef struct {
    int dtype;
    float *d;
    const uint32_t *a;
    uint32_t b[2];
} mma_operands;

static product products[MAX_THREADS][IN_FLIGHT];

/* The instruction being executed. Bytes and their products are exact as floats. */
static float a_tile[ROWS][K_BYTES], b_tile[K_BYTES][MAX_N];
static union {
    float real[ROWS][MAX_N];
    uint32_t whole[ROWS][MAX_N];
} d_tile;

static bool is_wide(int type) {
    return type == FOVEA_F16 || type == FOVEA_BF16;
}

/* The value of every code of a type. */
static const float *values_of(int type) {
    static float tables[FOVEA_I8 + 1][1 << 16];
    float *table = tables[type];
    if (table[1] != 0) return table;
    for (uint32_t code = 0; code < (is_wide(type) ? 1u << 16 : 1u << 8); code++)
        table[code] = type == SIM_U8 ? (float)code : load_element(&code, type, 0);
    return table;
}

/* Decodes `bytes` of consecutive elements to floats that lie `step` apart. */
static inline void decode(float *to, size_t step, const void *from, int bytes, const float *values,
                          bool wide) {
    if (wide)
        for (int i = 0; i < bytes / 2; i++) to[(size_t)i * step] = values[((const uint16_t *)from)[i]];
    else
        for (int i = 0; i < bytes; i++) to[(size_t)i * step] = values[((const uint8_t *)from)[i]];
}

static void decode_a_fragment(int lane, const uint32_t *words, const float *values, bool wide) {
    for (int i = 0; i < 4; i++)
        decode(&a_tile[lane / 4 + i % 2 * 8][(lane % 4 * 4 + i / 2 * 16) >> wide], 1, &words[i], 4, values,
               wide);
}

static void move_d_fragment(int lane, uint32_t *registers, int n, bool to_tile) {
    for (int i = 0; i < n / 2; i += 2) {
        uint32_t *pair = &d_tile.whole[lane / 4 + i / 2 % 2 * 8][i / 4 * 8 + lane % 4 * 2];
        memcpy(to_tile ? pair : registers + i, to_tile ? registers + i : pair, 2 * sizeof *pair);
    }
}

static inline void multiply_wide(int n) {
    for (int row = 0; row < ROWS; row++)
        for (int column = 0; column < n; column++) {
            float sum = d_tile.real[row][column];
            for (int k = 0; k < K_BYTES / 2; k++) sum += a_tile[row][k] * b_tile[k][column];
            d_tile.real[row][column] = sum;
        }
}

/* Sums wrap around, as they do without .satfinite. */
static void multiply_integers(int n) {
    for (int row = 0; row < ROWS; row++) {
        float sum[MAX_N] = {0};
        for (int k = 0; k < K_BYTES; k++)
            for (int column = 0; column < n; column++) sum[column] += a_tile[row][k] * b_tile[k][column];
        for (int column = 0; column < n; column++)
            d_tile.whole[row][column] += (uint32_t)(int32_t)sum[column];
    }
}

/* Hopper's FP8 path aligns the 32 products and the accumulator to the largest of them, and keeps 13
 * fraction bits of each and of their sum, cutting off the rest. Long sums therefore stall. */
static void multiply_fp8(int n) {
    const uint32_t exponent = 0x7f800000u, smallest = 32u << 23, kept = ~0u << (23 - FP8_ACCUMULATOR_BITS);
    for (int row = 0; row < ROWS; row++) {
        float *d = d_tile.real[row], per_unit[MAX_N], units[MAX_N];
        uint32_t top[MAX_N];
        for (int j = 0; j < n; j++) top[j] = float_to_bits(d[j]) & exponent;
        for (int k = 0; k < K_BYTES; k++)
            for (int j = 0; j < n; j++) {
                uint32_t bits = float_to_bits(a_tile[row][k] * b_tile[k][j]) & exponent;
                top[j] = bits > top[j] ? bits : top[j];
            }
        for (int j = 0; j < n; j++) {
            float largest = bits_to_float(top[j] < smallest ? smallest : top[j]);
            per_unit[j] = top[j] == exponent ? 1.0f : (float)(1 << FP8_ACCUMULATOR_BITS) / largest;
            units[j] = truncf(d[j] * per_unit[j]);
        }
        for (int k = 0; k < K_BYTES; k++)
            for (int j = 0; j < n; j++) units[j] += truncf(a_tile[row][k] * b_tile[k][j] * per_unit[j]);
        for (int j = 0; j < n; j++) d[j] = bits_to_float(float_to_bits(units[j] / per_unit[j]) & kept);
    }
}

static void decode_16_bit_operands(int lane, const mma_operands *m) {
    const float *values = values_of(m->dtype);
    decode_a_fragment(lane, m->a, values, true);
    for (int i = 0; i < 2; i++)
        decode(&b_tile[lane % 4 * 2 + 8 * i][lane / 4], MAX_N, &m->b[i], 4, values, true);
}

/* A word takes the place of a 16-bit pair, and its low 13 bits are ignored. */
static void decode_tf32_operands(int lane, const mma_operands *m) {
    for (int i = 0; i < 4; i++) {
        float *pair = &a_tile[lane / 4 + i % 2 * 8][lane % 4 * 2 + i / 2 * 8];
        pair[0] = bits_to_float(m->a[i] & ~0x1fffu);
        pair[1] = 0;
    }
    for (int i = 0; i < 2; i++) {
        b_tile[lane % 4 * 2 + 8 * i][lane / 4] = bits_to_float(m->b[i] & ~0x1fffu);
        b_tile[lane % 4 * 2 + 8 * i + 1][lane / 4] = 0;
    }
}

static void execute_mma(void *const *lanes) {
    for (int lane = 0; lane < WARP; lane++) {
        const mma_operands *m = lanes[lane];
        if (m->dtype == FOVEA_F32)
            decode_tf32_operands(lane, m);
        else
            decode_16_bit_operands(lane, m);
        move_d_fragment(lane, (uint32_t *)m->d, 8, true);
    }
    multiply_wide(8);
    for (int lane = 0; lane < WARP; lane++)
        move_d_fragment(lane, (uint32_t *)((const mma_operands *)lanes[lane])->d, 8, false);
}

void sim_mma(int dtype, float *d, const uint32_t *a, uint32_t b0, uint32_t b1) {
    if (!type_is_in(dtype, TYPES_WIDE) || (dtype != FOVEA_F16 && sim_running->arch < 80))
        sim_fault("sm_%d has no mma.sync for type %d", sim_running->arch, dtype);
    sim_rendezvous("mma.sync", &(mma_operands){dtype, d, a, {b0, b1}}, execute_mma);
}

static operand parse_descriptor(uint64_t bits) {
    static const uint32_t swizzles[] = {0, 128, 64, 32};
    if (bits & ~0xc0003fff3fff3fffu)
        sim_fault("the matrix descriptor %#llx has stray bits", (unsigned long long)bits);
    return (operand){(bits & 0x3fff) << 4, (bits >> 16 & 0x3fff) << 4, (bits >> 32 & 0x3fff) << 4,
                     swizzles[bits >> 62]};
}

static const void *chunk_at(const operand *o, uint32_t offset) {
    return sim_shared(swizzled_address(o->start + offset, o->swizzle), 16, 16);
}

/* Chunk 0 or 1 of a row of an operand whose k is contiguous. */
static const void *k_major_chunk(const operand *o, uint32_t row, uint32_t chunk) {
    uint32_t within = o->swizzle ? row % 8 * o->swizzle + chunk * 16 : row % 8 * 16 + chunk * o->leading;
    return chunk_at(o, row / 8 * o->stride + within);
}

/* Columns 8 chunk to 8 chunk + 7 of row k of a transposed operand. */
static const void *n_major_chunk(const operand *o, uint32_t k, uint32_t chunk) {
    if (!o->swizzle) return chunk_at(o, chunk * o->stride + k / 8 * o->leading + k % 8 * 16);
    return chunk_at(o, chunk * 16 / o->swizzle * o->leading + k / 8 * o->stride + k % 8 * o->swizzle +
                           chunk * 16 % o->swizzle);
}

static const product *lane_product(int lane, uint32_t serial) {
    return &products[sim_self->index / WARP * WARP + lane][serial % IN_FLIGHT];
}

static void decode_a(uint32_t serial) {
    const product *p = lane_product(0, serial);
    const float *values = values_of(p->form.a_type);
    bool wide = is_wide(p->form.a_type);
    if (p->a_in_registers) {
        for (int lane = 0; lane < WARP; lane++)
            decode_a_fragment(lane, lane_product(lane, serial)->a_words, values, wide);
        return;
    }
    operand a = parse_descriptor(p->a);
    uint32_t first_row = (uint32_t)sim_self->index / WARP % 4 * ROWS;
    if (p->form.transpose_a) {
        for (uint32_t k = 0; k < K_BYTES / 2; k++)
            for (uint32_t row = 0; row < ROWS; row += 8)
                decode(&a_tile[row][k], K_BYTES, n_major_chunk(&a, k, (first_row + row) / 8), 16, values,
                       true);
        return;
    }
    for (uint32_t row = 0; row < ROWS; row++)
        for (uint32_t chunk = 0; chunk < 2; chunk++)
            decode(&a_tile[row][chunk * 16 >> wide], 1, k_major_chunk(&a, first_row + row, chunk), 16, values,
                   wide);
}

static void decode_b(const product *p) {
    const float *values = values_of(p->form.b_type);
    bool wide = is_wide(p->form.b_type);
    uint32_t n = (uint32_t)p->form.n;
    operand b = parse_descriptor(p->b);
    if (p->form.transpose_b) {
        for (uint32_t k = 0; k < K_BYTES / 2; k++)
            for (uint32_t chunk = 0; chunk < n / 8; chunk++)
                decode(&b_tile[k][(size_t)8 * chunk], 1, n_major_chunk(&b, k, chunk), 16, values, true);
        return;
    }
    for (uint32_t column = 0; column < n; column++)
        for (uint32_t chunk = 0; chunk < 2; chunk++)
            decode(&b_tile[chunk * 16 >> wide][column], MAX_N, k_major_chunk(&b, column, chunk), 16, values,
                   wide);
}

static void move_accumulators(uint32_t serial, bool to_tile) {
    for (int lane = 0; lane < WARP; lane++) {
        const product *p = lane_product(lane, serial);
        move_d_fragment(lane, p->d, p->form.n, to_tile);
    }
}

static bool same_accumulators(const product *a, const product *b) {
    return a->d == b->d && a->form.n == b->form.n;
}

/* Each lane brings the range of its products that are due. A chain on one D stays in the tile. */
static void execute_products(void *const *lanes) {
    const uint32_t *range = lanes[0];
    for (int lane = 1; lane < WARP; lane++)
        if (memcmp(lanes[lane], range, 2 * sizeof *range) != 0)
            sim_fault("lanes issued different numbers of wgmma");

    for (uint32_t serial = range[0]; serial < range[1]; serial++) {
        const product *p = lane_product(0, serial);
        for (int lane = 1; lane < WARP; lane++) {
            const product *other = lane_product(lane, serial);
            if (other->a != p->a || other->b != p->b || other->form.accumulate != p->form.accumulate)
                sim_fault("lanes disagree on the operands of a wgmma");
        }
        if (!p->form.accumulate)
            for (int row = 0; row < ROWS; row++)
                memset(d_tile.real[row], 0, (size_t)p->form.n * sizeof(float));
        else if (serial == range[0] || !same_accumulators(p, lane_product(0, serial - 1)))
            move_accumulators(serial, true);
        decode_a(serial);
        decode_b(p);
        if (is_wide(p->form.b_type))
            multiply_wide(p->form.n);
        else if (p->form.b_type == FOVEA_I8)
            multiply_integers(p->form.n);
        else
            multiply_fp8(p->form.n);
        if (serial + 1 == range[1] || !same_accumulators(p, lane_product(0, serial + 1)))
            move_accumulators(serial, false);
    }
}

void sim_wgmma(sim_wgmma_form form, void *d, const uint32_t *a_words, uint64_t a, uint64_t b) {
    if (form.n % (form.b_type == FOVEA_I8 ? 16 : 8) || form.n < 8 || form.n > MAX_N ||
        (form.transpose_b && !is_wide(form.b_type)))
        sim_fault("there is no wgmma of type %d with n = %d and transpose_b = %d", form.b_type, form.n,
                  form.transpose_b);
    if (!sim_self->wgmma_fenced) sim_fault("a wgmma has no wgmma.fence before it");
    product *p = &products[sim_self->index][pipeline_issue(&sim_self->products, IN_FLIGHT)];
    *p = (product){.form = form, .d = d, .a_in_registers = a_words != NULL, .a = a, .b = b};
    if (a_words) memcpy(p->a_words, a_words, sizeof p->a_words);
}

void sim_wgmma_fence(void) {
    sim_self->wgmma_fenced = true;
}

void sim_wgmma_commit(void) {
    pipeline_commit(&sim_self->products);
}

void sim_wgmma_wait(int32_t pending) {
    sim_pipeline *pipeline = &sim_self->products;
    if (sim_running->injection == INJECT_NO_WGMMA_WAIT) pending++;
    uint32_t due = pipeline_due(pipeline, pending);
    uint32_t range[2] = {pipeline->completed, due > pipeline->completed ? due : pipeline->completed};
    sim_rendezvous("wgmma.wait_group", range, execute_products);
    pipeline->completed = range[1];
}
