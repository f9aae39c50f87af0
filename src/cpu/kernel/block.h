/* A block of keys and values: finding its rows, fetching them ahead of time, and packing them. */
#ifndef FOVEA_CPU_KERNEL_BLOCK_H
#define FOVEA_CPU_KERNEL_BLOCK_H

#include "cpu/kernel/narrow.h"

enum {
    SCALE_KEYS = 32,  /* divides the keys that share an entry of K's or V's scale */
    PACKING_STEP = 8, /* rows for each prefetch_step */
    /* Bytes. Longer rows that follow each other would crowd into a few sets of the first-level cache. */
    LONGEST_UNPACKED_ROW = 512
};

typedef enum {
    IN_SEQUENCE, /* the block starts at a multiple of its full size, and has the keys that follow */
    PATCHED,     /* likewise, but some rows stand in for others; see named.h */
    GATHERED     /* it has keys of a list, and starts at 0; see listed.h */
} block_order;

/* Arrays are indexed by a key's distance from the block's start. */
typedef struct {
    block_order order;
    int32_t origin;
    fv_interval keys;                   /* those that the tile needs. No other is touched: it may be dead */
    int64_t k[KEY_BLOCK], v[KEY_BLOCK]; /* where each key's row of head 0 starts */
    int64_t k_scales[KEY_BLOCK], v_scales[KEY_BLOCK]; /* and its row scales, if there are any */
    /* Only if GATHERED: where each key stands in the sequence, up to a whole granule, and their hull. */
    int32_t numbers[KEY_BLOCK];
    fv_interval span;
} key_block;

FORCE_INLINE void locate_rows(const workbench *w, const fv_view *view, const int32_t *pages, fv_interval keys,
                              int64_t *offsets) {
    int32_t page_size = w->a->kv_seqs.page_size;
    if (!view->dtype) return;
    for (int32_t key = keys.begin; key < keys.end;) {
        fv_place place = find_key(w->a, pages, w->tile.spans, key);
        int32_t end = page_size ? min_i32(key + page_size - place.token, keys.end) : keys.end;
        int64_t offset = row_offset(view, place.entry, place.token, 0);
        for (; key < end; key++, offset += view->stride[TOKEN]) *offsets++ = offset;
    }
}

/* Puts `keys` of the sequence in a block, from index `at` on. */
static void locate_keys(const workbench *w, fv_interval keys, int32_t at, key_block *block) {
    if (is_empty(keys)) return;
    locate_rows(w, &w->a->k, w->a->kv_seqs.k_pages, keys, block->k + at);
    locate_rows(w, &w->a->v, w->a->kv_seqs.v_pages, keys, block->v + at);
    locate_rows(w, &w->a->k_row_scales, w->a->kv_seqs.k_pages, keys, block->k_scales + at);
    locate_rows(w, &w->a->v_row_scales, w->a->kv_seqs.v_pages, keys, block->v_scales + at);
}

/* The part of `keys` in the block that starts at `origin`; it may be empty. */
static void locate_block(const workbench *w, int32_t origin, fv_interval keys, key_block *block) {
    block->order = IN_SEQUENCE;
    block->origin = origin;
    block->keys = intersection(keys, (fv_interval){origin, origin + w->shape.keys});
    locate_keys(w, block->keys, block->keys.begin - origin, block);
}

/* The block's keys, counted from its origin. */
FORCE_INLINE fv_interval keys_within(const key_block *block) {
    return (fv_interval){block->keys.begin - block->origin, block->keys.end - block->origin};
}

/* One head's rows of K or V for those. */
FORCE_INLINE row_transfer block_rows(const workbench *w, const key_block *block, int32_t head, bool values) {
    fv_interval keys = keys_within(block);
    const fv_view *view = values ? &w->a->v : &w->a->k;
    return (row_transfer){
        .view = view,
        .base = head * view->stride[HEAD],
        .offsets = (values ? block->v : block->k) + keys.begin,
        .rows = keys.end - keys.begin,
        .channels = values ? w->a->dim_v : w->a->dim,
    };
}

FORCE_INLINE row_scales block_scales(const workbench *w, const key_block *block, int32_t head, bool values) {
    const fv_view *view = values ? &w->a->v_row_scales : &w->a->k_row_scales;
    return (row_scales){view, head * view->stride[HEAD],
                        (values ? block->v_scales : block->k_scales) + keys_within(block).begin};
}

/* Replaces what is being prefetched. */
static void expect_block(workbench *w, const key_block *block, int32_t head) {
    restart_queue(&w->ahead);
    if (is_empty(block->keys)) return;
    queue_rows(&w->ahead, block_rows(w, block, head, false));
    queue_rows(&w->ahead, block_rows(w, block, head, true));
}

/* Whether one head's K or V for the block already is what packing would make of it. */
static bool is_packed(const workbench *w, const key_block *block, row_transfer t) {
    bool dense =
        has_adjacent_channels(t.view) && t.view->stride[TOKEN] == t.channels && !w->a->kv_seqs.k_pages;
    bool whole = block->order == IN_SEQUENCE && block->keys.begin == block->origin &&
                 (t.rows | t.channels) % GRANULE == 0;
    return t.view->dtype == PACKED_DTYPE && dense && whole && !w->a->q_v.dtype &&
           float_bytes(1, t.channels / PACK) <= LONGEST_UNPACKED_ROW &&
           (uintptr_t)row_address(t, 0) % CACHE_LINE == 0;
}

/* Packs one head's K or V into w->block, unless it is_packed. Keys that the tile does not need become zeros,
 * as far as they share a granule with one that it does. Floats are dequantised; bf16 would be rounded by
 * that. */
static left_operand pack_operand(workbench *w, const key_block *block, int32_t head, bool values) {
    fv_interval keys = keys_within(block);
    packet *to = w->block + (values ? w->size.key / PACK : 0);
    row_transfer t = block_rows(w, block, head, values);
    if (is_packed(w, block, t)) return (left_operand){row_address(t, 0), t.channels / PACK, 1};
    t.pitch = w->size.pitch;
    t.to = to + keys.begin * t.pitch;
    size_t row_bytes = (size_t)float_bytes(1, padded(t.channels) / PACK);
    for (int32_t i = keys.begin & -GRANULE; i < keys.begin; i++) memset(to + i * t.pitch, 0, row_bytes);
    for (int32_t i = keys.end; i < padded(keys.end); i++) memset(to + i * t.pitch, 0, row_bytes);

    const fv_scale *scale = values ? &w->a->v_scale : &w->a->k_scale;
    float factors[KEY_BLOCK];
    if (PACK == 1 && !is_one(scale)) {
        for (int32_t i = 0; i < t.rows; i++) {
            int32_t key = block->order == GATHERED ? block->numbers[i] : block->keys.begin + i;
            bool as_before = i && (!scale->block || (block->order != GATHERED && key % SCALE_KEYS));
            factors[i] = as_before ? factors[i - 1] : scale_at(scale, w->tile.sequence, key, head);
        }
        t.factors = factors;
    }
    row_scales scales = block_scales(w, block, head, values);
    for (int32_t left = t.rows; left > 0; left -= PACKING_STEP) {
        t.rows = min_i32(left, PACKING_STEP);
        if (PACK == 1 && is_coded(t.view, scales.view)) {
            decode_rows(t, scales);
        } else {
            pack_rows(t);
        }
        prefetch_step(&w->ahead);
        t = skip_rows(t, t.rows);
        scales.offsets += t.rows;
    }
    return (left_operand){to, t.pitch, 1};
}

static void pack_block(workbench *w, const key_block *block, int32_t head) {
    w->keys = pack_operand(w, block, head, false);
    w->values = pack_operand(w, block, head, true);
}

/* Transposes the whole granules that the block's keys touch. `rows` starts at the block's key 0, and so does
 * the result's depth. */
static left_operand transpose_block(workbench *w, const key_block *block, left_operand rows,
                                    int32_t channels) {
    fv_interval keys = whole_granules(keys_within(block));
    left_operand t = transpose_rows(rows.data + keys.begin * rows.across, rows.across, keys.end - keys.begin,
                                    channels, w->transposed + keys.begin / PACK, &w->ahead);
    t.data -= keys.begin / PACK * t.along;
    return t;
}

/* sums = decay * sums + `transposed` times `factors`, a right operand that starts at the block's key 0. Only
 * `keys` have factors other than 0. */
static void weigh_block(workbench *w, left_operand transposed, int32_t channels, const packet *factors,
                        int32_t width, fv_interval keys, const float *decay, float *sums) {
    if (PACK > 1) keys = whole_granules(keys);
    transposed.data += keys.begin / PACK * transposed.along;
    multiply(&(product){.left = transposed,
                        .right = factors + keys.begin / PACK * width,
                        .sums = sums,
                        .right_pitch = width,
                        .sums_pitch = width,
                        .rows = channels,
                        .lanes = width,
                        .depth = keys.end - keys.begin,
                        .adds = true,
                        .decay = decay},
             &w->ahead);
}

/* Fills `dots`, which is [key][width], for `keys`: with the products of `rows`, which starts at the block's
 * key 0, and of a wide panel's `columns`. */
static void dot_block(workbench *w, left_operand rows, const packet *columns, int32_t depth, int32_t width,
                      fv_interval keys, float *dots) {
    rows.data += keys.begin * rows.across;
    multiply(&(product){.left = rows,
                        .right = columns,
                        .sums = dots + keys.begin * width,
                        .right_pitch = width,
                        .sums_pitch = width,
                        .rows = keys.end - keys.begin,
                        .lanes = width,
                        .depth = depth},
             &w->ahead);
}

/* ---- Rows for narrow and thin panels ---- */

static bool is_listable(const fv_view *cache, const fv_view *scales) {
    if (!is_coded(cache, scales))
        return cache->dtype != FOVEA_I8 && has_adjacent_channels(cache) && cache->shape[CHANNEL] % LANES == 0;
    bool blocks =
        cache->layout != FOVEA_STRIDED || (cache->dtype == FOVEA_I8 && has_adjacent_channels(cache));
    return has_scaled_blocks(cache->dtype) && blocks && group_channels(cache, scales) % BLOCK_CHANNELS == 0;
}

/* Whether a row_table can point into K and V themselves. */
static bool readable_in_place(const fv_attention *a) {
    return is_listable(&a->k, &a->k_row_scales) && is_listable(&a->v, &a->v_row_scales) &&
           !has_scaled_latent(a);
}

/* Keys that the tile does not need repeat the nearest one that it does, and have scales of 0. */
static void list_operand(const workbench *w, const key_block *block, int32_t head, bool values,
                         row_list *list) {
    row_transfer t = block_rows(w, block, head, values);
    fv_interval keys = keys_within(block), granules = whole_granules(keys);
    list->dtype = t.view->dtype;
    list->channels = t.channels;
    for (int32_t i = 0; i < t.rows; i++) list->rows[keys.begin + i] = row_address(t, i);
    for (int32_t i = granules.begin; i < keys.begin; i++) list->rows[i] = list->rows[keys.begin];
    for (int32_t i = keys.end; i < granules.end; i++) list->rows[i] = list->rows[keys.end - 1];
    if (PACK > 1 || !has_scaled_blocks(list->dtype)) return;

    row_scales scales = block_scales(w, block, head, values);
    int32_t group_blocks = group_channels(t.view, scales.view) / BLOCK_CHANNELS;
    list->block_bytes = (t.view->layout == FOVEA_STRIDED ? BLOCK_CHANNELS : t.view->stride[CHANNEL]) *
                        dtype_bits(list->dtype) / 8;
    list->scales = w->block + (values ? w->size.key * KEY_BLOCK : 0);
    for (int32_t i = 0; i < t.channels / BLOCK_CHANNELS; i++) {
        float *to = list->scales + i * KEY_BLOCK;
        memset(to, 0, sizeof *to * KEY_BLOCK);
        load_scales(scales, i / group_blocks, t.rows, to + keys.begin);
    }
}

/* May overwrite w->block. */
static void list_tensor_rows(const workbench *w, const key_block *block, int32_t head, row_table *rows) {
    list_operand(w, block, head, false, &rows->k);
    list_operand(w, block, head, true, &rows->v);
}

static void list_packed_rows(const workbench *w, const key_block *block, row_table *rows) {
    rows->k.dtype = rows->v.dtype = PACKED_DTYPE;
    rows->k.channels = w->a->dim;
    rows->v.channels = w->a->dim_v;
    for (int64_t i = 0; i < padded(keys_within(block).end); i++) {
        rows->k.rows[i] = w->keys.data + i * w->keys.across;
        rows->v.rows[i] = w->values.data + i * w->values.across;
    }
}

#endif
