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
#include "ptx/memory.h"

enum {
    SPANS = V_DIM / SPAN_CHANNELS,
    SLOT_PITCH = SLOT_BYTES(V_DIM),
    STAGE_BYTES = V_KEYS * SLOT_PITCH,
    LINE_CHUNKS = 8, /* that neighbouring lanes copy together */
    LINES = (V_DIM / CHUNK_BYTES + LINE_CHUNKS - 1) / LINE_CHUNKS,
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

/* The blocks of K or V that are still to be copied. */
typedef struct {
    uint32_t pending; /* the bits of a block_set */
    fv_place next;    /* of the lane's key in the first of them; the entry has not been checked */
} copy_queue;

/* In place of a dead key, which may hold NaN, the nearest live one is read. It gets no weight. */
INLINE void look_ahead(const fv_narrow *p, const key_source *keys, bool values, copy_queue *queue,
                       int32_t first_block) {
    const int32_t *pages = values ? keys->v_pages : keys->k_pages;
    int32_t key = (first_block + 31 - leading_zeros(queue->pending)) * V_KEYS + lane_index();
    queue->next.entry = keys->entry;
    queue->next.token = keys->first + clamp_i32(key, keys->live.begin, keys->live.end - 1);
    if (!pages) return;
    int32_t column = divide(queue->next.token, &p->page_size);
    queue->next.entry = pages[column];
    queue->next.token -= column * p->page_size.value;
}

INLINE uint32_t lead_of(uintptr_t address) {
    return (uint32_t)address % CHUNK_BYTES;
}

/* The lane copies its own key's chunks from number `first` on, and reads nothing past the field's end. */
INLINE void copy_own_chunks(uint32_t to, const fv_field *field, uintptr_t from, int32_t first) {
    NO_UNROLL for (int32_t at = first * CHUNK_BYTES; at < field->chunks * CHUNK_BYTES; at += CHUNK_BYTES)
        copy_async_up_to_16(to + (uint32_t)at, (const uint8_t *)(from - lead_of(from)) + at,
                            (int32_t)lead_of(from) + field->bytes - at);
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

/* Starts to copy the first block of a queue that has one. Returns the leads of the lane's key. */
INLINE uint32_t copy_block(const fv_narrow *p, const key_source *keys, bool values, copy_queue *queue,
                           uint32_t stage) {
    const fv_records *r = values ? &p->v : &p->k;
    fv_place place = queue->next;
    if (keys->k_pages) place.entry = clamp_i32(place.entry, 0, p->tiled.problem.kv_seqs.page_count - 1);
    take_last(&queue->pending);

    uintptr_t record = row_address(&r->record.rows, place.entry, place.token, keys->head);
    uint32_t leads = lead_of(record);
    bool is_whole = all_lanes(record - leads < r->record.whole_before);
    if (is_whole && r->record.chunks <= LINE_CHUNKS / 2)
        copy_lines(LINE_CHUNKS / 2, 1, stage, &r->record, record - leads);
    else if (is_whole)
        copy_lines(LINE_CHUNKS, LINES, stage, &r->record, record - leads);
    copy_own_chunks(own_slot(stage), &r->record, record, is_whole ? LINES * LINE_CHUNKS : 0);
    if (!r->apart.bytes) return leads;
    uintptr_t scales = row_address(&r->apart.rows, place.entry, place.token, keys->head);
    copy_own_chunks(chunks_of_scales(r, stage), &r->apart, scales, 0);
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
