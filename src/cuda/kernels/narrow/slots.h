/* Records on their way to shared memory, where each key of a block has a slot.
 *
 * A record may be aligned to as little as two bytes, and the fast asynchronous copy moves aligned chunks
 * of 16. So a slot receives the chunks that cover its record, which then starts a few bytes in: its lead.
 * Scales that are apart follow, in chunks of their own. Lane i finds key i of a block, so pages may have any
 * size. */
#ifndef FOVEA_CUDA_KERNELS_NARROW_SLOTS_H
#define FOVEA_CUDA_KERNELS_NARROW_SLOTS_H

#include "cuda/kernels/kernel.h"
#include "cuda/shared/narrow.h"
#include "cuda/tile/fragment.h"
#include "cuda/tile/key_blocks.h"
#include "cuda/tile/last_chunk.h"

enum {
    SPANS = V_DIM / SPAN_CHANNELS,
    ONLY_NIBBLES = V_K_TYPE == ANY_4_BIT,
    SLOT_PITCH = SLOT_BYTES(V_DIM, V_K_TYPE),
    STAGE_BYTES = V_KEYS * SLOT_PITCH,
    LINE_CHUNKS = 8, /* that neighbouring lanes copy together */
    LINES = (SLOT_PITCH / CHUNK_BYTES - 1 + LINE_CHUNKS - 1) / LINE_CHUNKS,
    LEAD_BITS = 8 /* hold the leads of a record and of its scales */
};

static_assert(V_KEYS == 32 && V_DIM == V_DIM_V && (int)SPANS <= (int)MOST_SPANS, "a lane for each key");

/* The keys that a tile may read. */
typedef struct {
    const int32_t *k_pages, *v_pages; /* the sequence's, or null */
    int32_t entry, head;
    int32_t first;    /* the row of key 0 */
    fv_interval live; /* not empty */
} key_source;

/* Where the lane's key of a block is. */
typedef struct {
    int32_t k_entry, v_entry, token;
} key_place;

/* The blocks that are still to be copied. */
typedef struct {
    uint32_t pending; /* the bits of a block_set */
    key_place next;   /* in the first of them; its entries are on their way, and have not been checked */
} copy_queue;

/* In place of a dead key, which may hold NaN, the nearest live one is read. It gets no weight. */
INLINE void look_ahead(const fv_narrow *p, const key_source *keys, copy_queue *queue, int32_t first_block) {
    int32_t key = (first_block + 31 - leading_zeros(queue->pending)) * V_KEYS + lane_index();
    queue->next.k_entry = queue->next.v_entry = keys->entry;
    queue->next.token = keys->first + clamp_i32(key, keys->live.begin, keys->live.end - 1);
    if (!keys->k_pages) return;
    int32_t column = divide(queue->next.token, &p->page_size);
    queue->next.k_entry = keys->k_pages[column];
    queue->next.v_entry = keys->v_pages[column];
    queue->next.token -= column * p->page_size.value;
}

/* Takes the first block of a queue that has one. A load of a page's number returns only after the copies that
 * were started before it, and a warp waits for all such loads at once. So those of K and V go together, a
 * whole block ahead, and before this block's copies. */
INLINE key_place take_place(const fv_narrow *p, const key_source *keys, copy_queue *queue,
                            int32_t first_block) {
    int32_t last = keys->k_pages ? p->tiled.problem.kv_seqs.page_count - 1 : MAX_EXTENT;
    key_place place = {clamp_i32(queue->next.k_entry, 0, last), clamp_i32(queue->next.v_entry, 0, last),
                       queue->next.token};
    take_last(&queue->pending);
    look_ahead(p, keys, queue, first_block);
    return place;
}

INLINE uint32_t lead_of(uintptr_t address) {
    return (uint32_t)address % CHUNK_BYTES;
}

/* The lane copies its own key's chunks, and reads nothing past the field's end. */
INLINE void copy_own_chunks(uint32_t to, const fv_field *field, uintptr_t from) {
    NO_UNROLL for (int32_t at = 0; at < field->chunks * CHUNK_BYTES; at += CHUNK_BYTES)
        copy_row_chunk(to + (uint32_t)at, (const uint8_t *)(from - lead_of(from)) + at,
                       (int32_t)lead_of(from) + field->bytes - at, field->end);
}

/* `lanes` neighbours copy each key, in `lines` rounds. `own` is the first chunk of the lane's key. */
INLINE void copy_lines(int lanes, int lines, uint32_t stage, const fv_field *field, uintptr_t own) {
    int32_t key = lane_index() / lanes, chunk = lane_index() % lanes;
    uint32_t to = stage + (uint32_t)(key * SLOT_PITCH + chunk * CHUNK_BYTES);
    const uint8_t *from[LINE_CHUNKS];
    FOR_UNROLLED (i, lanes)
        from[i] = (const uint8_t *)shuffle_wide((int64_t)own, key + i * 32 / lanes) + chunk * CHUNK_BYTES;
    FOR_UNROLLED (line, lines) {
        if (chunk + line * lanes >= field->chunks) break;
        int at = line * lanes * CHUNK_BYTES;
        FOR_UNROLLED (i, lanes)
            copy_async_up_to_16(to + (uint32_t)(i * 32 / lanes * SLOT_PITCH + at), from[i] + at, CHUNK_BYTES);
    }
}

INLINE uint32_t own_slot(uint32_t stage) {
    return stage + (uint32_t)lane_index() * SLOT_PITCH;
}

INLINE uint32_t chunks_of_scales(const fv_records *r, uint32_t stage) {
    return own_slot(stage) + (uint32_t)r->record.chunks * CHUNK_BYTES;
}

/* Starts to copy a block's records. Returns the leads of the lane's key. */
INLINE uint32_t copy_block(const fv_records *r, int32_t entry, int32_t token, int32_t head, uint32_t stage) {
    enum { AFTER_LINES = LINES * LINE_CHUNKS * CHUNK_BYTES };
    uintptr_t record = row_address(&r->record.rows, entry, token, head);
    uint32_t leads = lead_of(record);
    if (RARELY(any_lane(record - leads >= r->record.whole_before))) {
        copy_own_chunks(own_slot(stage), &r->record, record);
    } else if (r->record.chunks <= LINE_CHUNKS / 2) {
        copy_lines(LINE_CHUNKS / 2, 1, stage, &r->record, record - leads);
    } else {
        copy_lines(LINE_CHUNKS, LINES, stage, &r->record, record - leads);
        if ((int)SLOT_PITCH > (int)AFTER_LINES && r->record.chunks > LINES * LINE_CHUNKS)
            copy_async_up_to_16(own_slot(stage) + AFTER_LINES,
                                (const uint8_t *)(record - leads) + AFTER_LINES, CHUNK_BYTES);
    }
    if (!r->apart.bytes) return leads;
    uintptr_t scales = row_address(&r->apart.rows, entry, token, head);
    copy_own_chunks(chunks_of_scales(r, stage), &r->apart, scales);
    return leads | lead_of(scales) << LEAD_BITS / 2;
}

/* Where the lane's key has arrived. */
typedef struct {
    uint32_t elements, scales; /* fv_records.scale_at counts from the latter */
} slot;

INLINE slot find_slot(const fv_records *r, uint32_t stage, uint32_t leads) {
    uint32_t record = own_slot(stage) + leads % CHUNK_BYTES;
    slot found = {record + (uint32_t)r->elements_at,
                  r->apart.bytes ? chunks_of_scales(r, stage) + (leads >> LEAD_BITS / 2) % CHUNK_BYTES
                                 : record};
    return found;
}

#endif
