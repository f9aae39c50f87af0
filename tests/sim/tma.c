/* Tensor maps and the copies that they describe. A load's destination is NaN until the schedule lands it. */
#include "tma.h"

#include <stdio.h>
#include <string.h>

#include "device_memory.h"
#include "machine.h"

enum { RANK = 5, CHUNK = 16, MAP_TAG = 0x70a5, STORES_IN_FLIGHT = 32, LARGEST_BOX = 227 << 10 };

typedef struct {
    uintptr_t address; /* may lie outside the allocation: only elements in range are touched */
    int64_t shape[RANK], stride[RANK]; /* strides in bytes */
    uint16_t box[RANK], swizzle_bytes, rank, tag;
} map_contents;

static_assert(sizeof(map_contents) <= sizeof(tensor_map), "the contents must fit");

typedef struct {
    map_contents map;
    int32_t corner[RANK];
    uint32_t shared, barrier;
    /* A bulk copy has no map, and moves these bytes as they are. */
    void *range;
    uint32_t range_bytes;
    bool adds;
} transfer;

typedef enum { SPOIL, LOAD, STORE } action;

static transfer loads[4096], stores[MAX_THREADS][STORES_IN_FLIGHT];
static int32_t load_count;

static uint32_t box_bytes(const map_contents *map) {
    int64_t bytes = map->stride[0];
    for (int axis = 0; axis < RANK; axis++) bytes *= map->box[axis];
    return (uint32_t)min_i64(bytes, UINT32_MAX);
}

#define DEMAND(rule)                                                       \
    do {                                                                   \
        if (!(rule)) {                                                     \
            fprintf(stderr, "simulator: a tensor map breaks %s\n", #rule); \
            return CUDA_ERROR_INVALID_VALUE;                               \
        }                                                                  \
    } while (0)

CUresult cuTensorMapEncodeTiled(void *map, unsigned type, uint32_t rank, void *address, const uint64_t *shape,
                                const uint64_t *byte_strides, const uint32_t *box,
                                const uint32_t *element_strides, unsigned interleave, unsigned swizzle,
                                unsigned l2_promotion, unsigned fill) {
    DEMAND((uintptr_t)map % 64 == 0 && (uintptr_t)address % 16 == 0);
    DEMAND(rank >= 1 && rank <= RANK && type <= CU_TENSOR_MAP_DATA_TYPE_UINT32);
    DEMAND(swizzle <= CU_TENSOR_MAP_SWIZZLE_128B && l2_promotion <= CU_TENSOR_MAP_L2_PROMOTION_L2_256B);
    DEMAND(interleave == CU_TENSOR_MAP_INTERLEAVE_NONE && fill == CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);

    map_contents contents = {(uintptr_t)address,
                             {1, 1, 1, 1, 1},
                             {1 << type},
                             {1, 1, 1, 1, 1},
                             (uint16_t)(swizzle ? 16 << swizzle : 0),
                             (uint16_t)rank,
                             MAP_TAG};
    for (uint32_t axis = 0; axis < rank; axis++) {
        DEMAND(shape[axis] >= 1 && shape[axis] <= 1ull << 32);
        DEMAND(box[axis] >= 1 && box[axis] <= 256 && element_strides[axis] == 1);
        contents.shape[axis] = (int64_t)shape[axis];
        contents.box[axis] = (uint16_t)box[axis];
        if (axis == 0) continue;
        DEMAND(byte_strides[axis - 1] % 16 == 0 && byte_strides[axis - 1] < 1ull << 40);
        contents.stride[axis] = (int64_t)byte_strides[axis - 1];
    }
    uint32_t row_bytes = box[0] << type;
    DEMAND(row_bytes % CHUNK == 0 && box_bytes(&contents) <= LARGEST_BOX);
    /* The driver also takes rows narrower than their swizzle, which are not modelled. */
    DEMAND(!swizzle || row_bytes == contents.swizzle_bytes);

    memset(map, 0, sizeof(tensor_map));
    memcpy(map, &contents, sizeof contents);
    return CUDA_SUCCESS;
}

/* Sets `start` to the address of element 0 of a row of the box; false if the row is out of range. */
static bool locate_row(const transfer *t, uint32_t row, uintptr_t *start) {
    *start = t->map.address + (uintptr_t)(t->corner[0] * t->map.stride[0]);
    for (int axis = 1; axis < RANK; axis++) {
        int64_t at = (int64_t)t->corner[axis] + row % t->map.box[axis];
        if (at < 0 || at >= t->map.shape[axis]) return false;
        *start += (uintptr_t)at * (uintptr_t)t->map.stride[axis];
        row /= t->map.box[axis];
    }
    return true;
}

static void move_box(const transfer *t, action what) {
    const map_contents *map = &t->map;
    uint32_t bytes = box_bytes(map), row_bytes = (uint32_t)(map->box[0] * map->stride[0]);
    uint32_t swizzle = sim_running->injection == INJECT_WRONG_SWIZZLE ? 64 : map->swizzle_bytes;
    uint8_t *box = sim_shared(t->shared, bytes, 128);
    /* The bytes of a row that are in range. */
    uint32_t begin = (uint32_t)min_i64(max_i64(-(int64_t)t->corner[0] * map->stride[0], 0), row_bytes);
    uint32_t end =
        (uint32_t)min_i64(max_i64((map->shape[0] - t->corner[0]) * map->stride[0], begin), row_bytes);

    if (what != STORE) memset(box, what == SPOIL ? NAN_BYTE : 0, bytes);
    for (uint32_t row = 0; row < bytes / row_bytes && begin < end; row++) {
        uintptr_t start;
        if (!locate_row(t, row, &start)) continue;
        if (what == SPOIL) {
            sim_global((const void *)(start + begin), end - begin, 1);
            continue;
        }
        if (!sim_is_allocated((const void *)(start + begin), end - begin))
            sim_fault("TMA left the allocation");
        for (uint32_t at = begin; at < end; at += CHUNK) {
            uint8_t *chunk = box + (swizzled_address(t->shared + row * row_bytes + at, swizzle) - t->shared);
            size_t count = end - at < CHUNK ? end - at : CHUNK;
            if (what == LOAD)
                memcpy(chunk, (const void *)(start + at), count);
            else
                memcpy((void *)(start + at), chunk, count);
        }
    }
}

static void move(const transfer *t, action what) {
    if (!t->range) {
        move_box(t, what);
        return;
    }
    float *shared = sim_shared(t->shared, t->range_bytes, CHUNK), *global = t->range;
    if (what == SPOIL)
        memset(shared, NAN_BYTE, t->range_bytes);
    else if (what == LOAD)
        memcpy(shared, global, t->range_bytes);
    else if (!t->adds)
        memcpy(global, shared, t->range_bytes);
    else
        for (uint32_t i = 0; i < t->range_bytes / sizeof(float); i++) global[i] += shared[i];
}

static transfer describe_range(uint32_t shared, const void *range, uint32_t bytes, bool adds) {
    if (bytes % CHUNK) sim_fault("a bulk copy cannot move %u bytes", bytes);
    return (transfer){
        .shared = shared, .range = sim_global(range, bytes, CHUNK), .range_bytes = bytes, .adds = adds};
}

static transfer describe(uint32_t shared, const tensor_map *map, const int32_t *corner) {
    transfer t = {.shared = shared};
    uintptr_t offset = (uintptr_t)map - (uintptr_t)sim_running->params;
    if (offset >= sim_running->kernel->params_bytes && !sim_is_allocated(map, sizeof *map))
        sim_fault("a tensor map is neither a kernel parameter nor in global memory");
    memcpy(&t.map, map, sizeof t.map);
    memcpy(t.corner, corner, sizeof t.corner);
    if (t.map.tag != MAP_TAG || t.map.rank != RANK) sim_fault("the tensor map was not encoded with 5 axes");
    /* An H200 faults on it even when no element of the box is near. */
    if (!sim_is_allocated((const void *)t.map.address, 1)) sim_fault("a tensor map's base is not allocated");
    if (corner[0] * t.map.stride[0] % CHUNK)
        sim_fault("a box starts at element %d, off a 16-byte boundary", corner[0]);
    return t;
}

static void start_load(transfer t, uint32_t barrier) {
    if (load_count == (int32_t)COUNT_OF(loads)) sim_fault("more than %d TMA loads are in flight", load_count);
    transfer *load = &loads[load_count++];
    *load = t;
    load->barrier = barrier;
    move(load, SPOIL);
    sim_yield();
}

void sim_tma_load(uint32_t to, const tensor_map *map, uint32_t barrier, const int32_t *corner) {
    start_load(describe(to, map, corner), barrier);
}

void sim_bulk_load(uint32_t to, const void *from, uint32_t bytes, uint32_t barrier) {
    start_load(describe_range(to, from, bytes, false), barrier);
}

void sim_tma_prefetch(const tensor_map *map, const int32_t *corner) {
    describe(0, map, corner);
}

void sim_reset_loads(void) {
    load_count = 0;
}

int32_t sim_pending_loads(void) {
    return load_count;
}

void sim_complete_a_load(void) {
    transfer *load = &loads[sim_random((uint32_t)load_count)];
    move(load, LOAD);
    sim_barrier_deliver(load->barrier, load->range ? load->range_bytes : box_bytes(&load->map));
    *load = loads[--load_count];
}

void sim_tma_store(uint32_t from, const tensor_map *map, const int32_t *corner) {
    for (int axis = 0; axis < RANK; axis++)
        if (corner[axis] < 0) sim_fault("a TMA store has the negative coordinate %d", corner[axis]);
    stores[sim_self->index][pipeline_issue(&sim_self->stores, STORES_IN_FLIGHT)] =
        describe(from, map, corner);
}

void sim_bulk_store(float *to, uint32_t from, uint32_t bytes, bool adds) {
    stores[sim_self->index][pipeline_issue(&sim_self->stores, STORES_IN_FLIGHT)] =
        describe_range(from, to, bytes, adds);
}

void sim_tma_store_commit(void) {
    pipeline_commit(&sim_self->stores);
}

void sim_tma_store_wait(void) {
    sim_pipeline *pipeline = &sim_self->stores;
    sim_yield();
    for (uint32_t due = pipeline_due(pipeline, 0); pipeline->completed < due; pipeline->completed++)
        move(&stores[sim_self->index][pipeline->completed % STORES_IN_FLIGHT], STORE);
}
