/* The gathering loader, for keys that do not lie in boxes: those of small pages, and those that a list names.
 * It also brings wide rows that have scales (pipeline/unpacking.h).
 *
 * A warp takes the place of a loader of producer.h, and fills the same ring with the same panels. Each lane
 * finds one key of every 32, and eight lanes then copy 128 bytes of a row with cp.async. Dead keys, and
 * channels past the last, are not read and arrive as zeros.
 *
 * A key's row is behind up to two loads, of its entry and of its page. The warp does not wait for them: once
 * it has started to copy a block, it finds the rows of the next, asks for the pages of the one after that,
 * and for the entries of a fourth. */
#ifndef FOVEA_CUDA_KERNELS_HOPPER_PIPELINE_GATHERER_H
#define FOVEA_CUDA_KERNELS_HOPPER_PIPELINE_GATHERER_H

#include "cuda/kernels/hopper/pipeline/producer.h"
#include "cuda/kernels/hopper/pipeline/unpacking.h"

/* Either the row has no other loader, or the plan may choose this one for small pages or row scales. */
enum { ONLY_GATHERS = V_TOP_K || V_ROW_SCALES, MAY_GATHER = !V_LISTED };

enum { DEAD = -1 }; /* as a key, a block or a row's offset */

/* A warp's part of K or V. */
typedef struct {
    const fv_hopper *p;
    const fv_gathered_rows *rows;
    const fv_view *view, *row_scales;
    const int32_t *pages;
    bool has_keys;
    int32_t part; /* of V's channels, if two warps divide them */
} gathered_source;

INLINE gathered_source find_source(const fv_hopper *p, bool keys, int32_t part) {
    const fv_attention *a = &p->tiled.problem;
    gathered_source k = {p, &p->k.gathered, &a->k, &a->k_row_scales, a->kv_seqs.k_pages, true, 0};
    gathered_source v = {p, &p->v.gathered, &a->v, &a->v_row_scales, a->kv_seqs.v_pages, false, part};
    return keys ? k : v;
}

INLINE bool has_table(const gathered_source *from) {
    return !(ONLY_GATHERS || V_UNPACKS) || from->pages;
}

/* ---- Finding keys ---- */

typedef struct {
    const fv_tile *tile;
    fv_interval live; /* the keys that may be read */
    fv_list list;
    const int32_t *table; /* the sequence's pages */
    int32_t origin;       /* its first token */
    uint32_t left;        /* the job's blocks whose pages have not been asked for */

    int32_t block; /* whose pages have, until its rows are found; otherwise DEAD */
    int32_t keys[LANE_KEYS], pages[LANE_KEYS]; /* of that block; the keys only if they are listed */
    int32_t entries[LANE_KEYS];                /* of the next */
} lookups;

/* The lane's i-th key of a block, or its position in a list. */
INLINE int32_t position_in(int32_t block, int i) {
    return block * V_KEYS + 32 * i + lane_index();
}

INLINE int32_t key_ahead(const lookups *ahead, int i) {
    int32_t key = position_in(ahead->block, i);
    return V_TOP_K ? ahead->keys[i] : key >= ahead->live.begin && key < ahead->live.end ? key : DEAD;
}

/* The list's count may still be on its way, so only its width bounds these loads. */
INLINE void request_entries(const fv_hopper *p, lookups *ahead, int32_t block) {
    FOR_UNROLLED (i, LANE_KEYS) {
        int32_t index = divide(position_in(max_i32(block, 0), i), &p->key_block);
        ahead->entries[i] = index < p->tiled.problem.lists.width ? ahead->list.entries[index] : -1;
    }
}

INLINE lookups begin_lookups(const gathered_source *from, const job_loads *loads, uint32_t blocks) {
    const fv_attention *a = &from->p->tiled.problem;
    const fv_tile *tile = &loads->job->tile;
    fv_span span = tile->sequence.kv;
    lookups ahead = {tile, loads->live, {NULL, 0}, NULL, span.first, blocks, DEAD, {0}, {0}, {0}};
    /* The shuffle keeps ptxas from multiplying again for each key. */
    if (has_table(from)) ahead.table = from->pages + shuffle_wide(span.entry * a->kv_seqs.page_stride, 0);
    if (V_TOP_K) {
        ahead.live = visible_keys(a, tile->sequence, tile->query);
        ahead.list = list_of_tile(a, tile);
        request_entries(from->p, &ahead, loads->job->blocks.first + take_last(&blocks));
    }
    return ahead;
}

/* This and find_rows are the halves of find_key, with divisions that take few instructions. */
INLINE void request_pages(const gathered_source *from, lookups *ahead, int32_t block) {
    const fv_hopper *p = from->p;
    ahead->block = block;
    FOR_UNROLLED (i, LANE_KEYS) {
        int32_t position = position_in(block, i);
        if (V_TOP_K)
            ahead->keys[i] = key_in_entry(&p->tiled.problem.lists, ahead->list, position,
                                          divide(position, &p->key_block), ahead->entries[i], ahead->live);
        int32_t key = key_ahead(ahead, i), column = divide(ahead->origin + max_i32(key, 0), &p->page_size);
        ahead->pages[i] = key != DEAD && has_table(from) ? ahead->table[(uint32_t)column] : 0;
    }
    if (V_TOP_K) request_entries(p, ahead, block - 1); /* no block of a list is skipped */
}

/* A lane's keys of one block. */
typedef struct {
    int32_t offsets[LANE_KEYS]; /* in fv_gathered_rows.unit_bytes */
    int64_t scale_rows[LANE_KEYS];
} found_rows;

INLINE found_rows find_rows(const gathered_source *from, lookups *ahead) {
    const fv_attention *a = &from->p->tiled.problem;
    found_rows found;
    FOR_UNROLLED (i, LANE_KEYS) {
        int32_t key = key_ahead(ahead, i), token = key == DEAD ? 0 : ahead->origin + key;
        int32_t column = divide(token, &from->p->page_size);
        fv_place place = {uses(a, FEATURE_WHOLE_CACHE) ? column : ahead->tile->sequence.kv.entry,
                          token - column * from->p->page_size.value};
        if (has_table(from)) place.entry = clamp_i32(ahead->pages[i], 0, a->kv_seqs.page_count - 1);
        int32_t offset = place.entry * from->rows->entry_step + place.token * from->rows->token_step;
        found.offsets[i] = key == DEAD ? DEAD : offset;
        found.scale_rows[i] = row_offset(from->row_scales, place.entry, place.token, ahead->tile->kv_head);
    }
    ahead->block = DEAD;
    return found;
}

/* ---- Copying ---- */

INLINE uintptr_t head_start(const fv_gathered_rows *rows, int32_t head) {
    return rows->start + (uintptr_t)(head * rows->head_bytes);
}

INLINE uintptr_t gathered_row(const fv_gathered_rows *rows, uintptr_t first, int32_t offset) {
    return first + (uintptr_t)(uint32_t)offset * rows->unit_bytes;
}

/* The address of the same chunk, a multiple of four rows further down. */
INLINE uint32_t later_row(uint32_t chunk, int rows) {
    return (chunk ^ rows % 8 * 16) + (uint32_t)rows * PANEL_BYTES;
}

/* The rows of which a lane copies a chunk in one round. Row j is among the keys from 32 (j % LANE_KEYS). */
enum { ROUND_ROWS = 4 / LANE_KEYS * LANE_KEYS, ROUND_KEYS = 4 * ROUND_ROWS / LANE_KEYS /* of every 32 */ };

typedef struct {
    uintptr_t addresses[ROUND_ROWS];
    bool are_live[ROUND_ROWS];
} round_rows;

/* `key` is that of row 0. Where rows need not be aligned, they are copied from the start of their first
 * chunk, and pipeline/row_scales.h adds the last. */
INLINE round_rows share_rows(const fv_gathered_rows *rows, uintptr_t first, const int32_t *offsets,
                             int32_t key) {
    round_rows round;
    FOR_UNROLLED (j, ROUND_ROWS) {
        int32_t offset = shuffle(offsets[j % LANE_KEYS], key + j / LANE_KEYS * 4);
        round.addresses[j] = gathered_row(rows, first, offset) & ~(uintptr_t)(V_ROW_SCALES ? 15 : 0);
        round.are_live[j] = offset != DEAD;
    }
    pin_addresses(round.addresses, ROUND_ROWS);
    return round;
}

/* A copy holds its address for tens of cycles. Left to itself, ptxas would keep all addresses in the same
 * registers, and wait that long for each. So they are worked out a round ahead. A line of 128 bytes will fill
 * `spread` panels. */
INLINE void copy_rows(const gathered_source *from, int lines, int spread, uint32_t buffer,
                      const int32_t *offsets, int32_t head) {
    enum { PANEL = V_KEYS * PANEL_BYTES };
    const fv_gathered_rows *rows = from->rows;
    int32_t chunk = lane_index() % 8, key = lane_index() / 8;
    int32_t byte = from->part * lines * PANEL_BYTES + 16 * chunk;
    uintptr_t first = head_start(rows, head) + (uint32_t)byte;
    uint32_t to = chunk_address(buffer, (uint32_t)key, (uint32_t)chunk);
    round_rows round = share_rows(rows, first, offsets, key);
    NO_UNROLL for (int32_t done = 0; done < 32; done += ROUND_KEYS) {
        FOR_UNROLLED (j, ROUND_ROWS) {
            uint32_t own = later_row(to, j / LANE_KEYS * 4 + j % LANE_KEYS * 32);
            FOR_UNROLLED (line, lines) {
                if (V_ROW_SCALES && byte + line * PANEL_BYTES == rows->row_bytes) continue;
                copy_async_16(own + (uint32_t)(line * spread * PANEL),
                              (const void *)(round.addresses[j] + (uintptr_t)line * PANEL_BYTES),
                              round.are_live[j] && byte + line * PANEL_BYTES < rows->row_bytes);
            }
        }
        to = later_row(to, ROUND_KEYS);
        key += ROUND_KEYS;
        round = share_rows(rows, first, offsets, key);
    }
}

/* Hands a buffer over, as soon as its copies have landed. */
INLINE void end_block(ring *to) {
    barrier_await_copies(full_barrier(to));
    sync_warp();
    barrier_arrive_elected(full_barrier(to));
    advance(to);
}

INLINE void note_live_keys(block_notes *notes, const found_rows *found) {
    FOR_UNROLLED (i, LANE_KEYS) {
        uint32_t live = ballot(found->offsets[i] != DEAD);
        if (lane_index() == 0) notes->live[i] = live;
    }
}

/* `panels`, which the warp has of each buffer, and `unpacks` are constants. There are `notes` for each stage.
 * A job's first two turns of the loop only start its lookups. */
INLINE void run_gatherer(const gathered_source *from, int panels, bool unpacks, const job_board *board,
                         ring to, block_notes *notes) {
    int lines = unpacks ? panels / 2 : panels;
    bool has_scales = unpacks && from->row_scales->dtype;
    job_reader reader = read_jobs(board);
    for (float unit = 0; open_job(&reader); close_job(&reader)) {
        job_loads loads = begin_loads(from->p, &reader, from->has_keys);
        lookups ahead = begin_lookups(from, &loads, reader.visit);
        found_rows found = {{0}, {0}};
        key_scales scales[LANE_KEYS] = {{{0}}};
        NO_UNROLL for (int32_t turn = -2; reader.visit; turn++) {
            if (turn >= 0) {
                uint32_t own = ring_buffer(&to) + (uint32_t)(from->part * panels * V_KEYS * PANEL_BYTES);
                next_load(&reader, &loads);
                await_empty(&to);
                copy_rows(from, lines, unpacks || V_WIDENS ? 2 : 1, own, found.offsets, ahead.tile->kv_head);
                if (V_TOP_K && from->has_keys) note_live_keys(&notes[ring_stage(&to)], &found);
                if (has_scales) {
                    unit = raise_unit(unit, unpacked_type(from->view), from->row_scales, scales);
                    if (lane_index() == 0)
                        notes[ring_stage(&to)].units[from->has_keys ? KEY_UNIT : VALUE_UNIT + from->part] =
                            unit;
                    leave_scales(own, from->part * lines, lines, from->row_scales, scales);
                }
                end_block(&to);
            }
            if (ahead.block != DEAD) {
                found = find_rows(from, &ahead);
                FOR_UNROLLED (i, LANE_KEYS)
                    if (has_scales)
                        scales[i] =
                            request_scales(from->row_scales, found.scale_rows[i], found.offsets[i] != DEAD);
            }
            if (ahead.left) request_pages(from, &ahead, loads.job->blocks.first + take_last(&ahead.left));
        }
        if (loads.job->ends_tile) unit = 0;
    }
}

#endif
