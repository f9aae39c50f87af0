/* A block of keys and values: finding its rows, fetching them ahead of time, and converting them. */
#ifndef FOVEA_CPU_KERNEL_BLOCK_H
#define FOVEA_CPU_KERNEL_BLOCK_H

#include "cpu/kernel/narrow.h"

/* Blocks start at multiples of KEY_BLOCK. Arrays are indexed by a key's distance from that start. */
typedef struct {
    int32_t origin;
    fv_interval keys;                   /* those that the tile needs. No other is touched: it may be dead */
    int64_t k[KEY_BLOCK], v[KEY_BLOCK]; /* where each key's row of head 0 starts */
} key_block;

static void locate_rows(const workbench *w, const fv_view *view, const int32_t *pages, const key_block *block,
                        int64_t *offsets) {
    const fv_sequences *seqs = &w->a->kv_seqs;
    for (int32_t key = block->keys.begin; key < block->keys.end;) {
        fv_place place = find_token(seqs, pages, w->tile.spans.kv, key);
        int32_t end = pages ? min_i32(key + seqs->page_size - place.token, block->keys.end) : block->keys.end;
        int64_t offset = row_offset(view, place.entry, place.token, 0);
        for (; key < end; key++, offset += view->stride[TOKEN]) offsets[key - block->origin] = offset;
    }
}

/* The part of `keys` in the block that starts at `origin`; it may be empty. */
static void locate_block(const workbench *w, int32_t origin, fv_interval keys, key_block *block) {
    block->origin = origin;
    block->keys = intersection(keys, (fv_interval){origin, origin + KEY_BLOCK});
    locate_rows(w, &w->a->k, w->a->kv_seqs.k_pages, block, block->k);
    locate_rows(w, &w->a->v, w->a->kv_seqs.v_pages, block, block->v);
}

/* One head's rows of K or V, with their place in w->block. */
FORCE_INLINE row_transfer block_rows(const workbench *w, const key_block *block, int32_t head, bool values) {
    const fv_view *view = values ? &w->a->v : &w->a->k;
    int64_t skipped = block->keys.begin - block->origin;
    return (row_transfer){
        .view = view,
        .base = head * view->stride[HEAD],
        .offsets = (values ? block->v : block->k) + skipped,
        .rows = block->keys.end - block->keys.begin,
        .channels = values ? w->a->dim_v : w->a->dim,
        .to = w->block + skipped * w->size.pitch + (values ? w->size.key : 0),
        .pitch = w->size.pitch,
    };
}

/* Replaces what is being prefetched. */
static void expect_block(workbench *w, const key_block *block, int32_t head) {
    w->ahead.next = w->ahead.count = 0;
    if (is_empty(block->keys)) return;
    queue_rows(&w->ahead, block_rows(w, block, head, false));
    queue_rows(&w->ahead, block_rows(w, block, head, true));
}

FORCE_INLINE bool is_one(const fv_scale *scale) {
    return !scale->data && scale->value == 1;
}

static void convert_rows(const workbench *w, const key_block *block, int32_t head, bool values) {
    const fv_scale *scale = values ? &w->a->v_scale : &w->a->k_scale;
    row_transfer t = block_rows(w, block, head, values);
    float factors[KEY_BLOCK];
    if (!is_one(scale)) {
        for (int32_t i = 0; i < t.rows; i++) {
            int32_t key = block->keys.begin + i; /* a scale's block is a multiple of 32 keys */
            factors[i] = i && key % 32 ? factors[i - 1] : scale_at(scale, w->tile.sequence, key, head);
        }
        t.factors = factors;
    }
    load_rows(t);
}

/* Fills w->block with one head's keys and values, dequantised. */
static void convert_block(const workbench *w, const key_block *block, int32_t head) {
    convert_rows(w, block, head, false);
    convert_rows(w, block, head, true);

    /* Scores are computed for whole granules of keys, and the surplus is hidden afterwards. */
    int32_t begin = block->keys.begin - block->origin, end = block->keys.end - block->origin;
    int64_t pitch = w->size.pitch;
    memset(w->block + (begin & -GRANULE) * pitch, 0, (size_t)float_bytes(begin % GRANULE, w->size.pitch));
    memset(w->block + end * pitch, 0, (size_t)float_bytes(padded(end) - end, w->size.pitch));
}

/* Whether a row_table can point into K and V themselves. Only 8-bit tensors have scales. */
static bool readable_in_place(const fv_attention *a) {
    return dtype_bytes(a->k.dtype) > 1 && a->k.stride[CHANNEL] == 1 && a->v.stride[CHANNEL] == 1 &&
           a->dim % GRANULE == 0 && a->dim_v % GRANULE == 0;
}

/* Keys that the tile does not need repeat the nearest one that it does. */
static void list_tensor_rows(const workbench *w, const key_block *block, int32_t head, row_table *rows) {
    const fv_view *k = &w->a->k, *v = &w->a->v;
    int64_t size = dtype_bytes(k->dtype), k_head = head * k->stride[HEAD], v_head = head * v->stride[HEAD];
    const char *k_data = k->data, *v_data = v->data;
    int32_t begin = block->keys.begin - block->origin, end = block->keys.end - block->origin;
    rows->dtype = k->dtype;
    for (int32_t i = begin; i < end; i++) {
        rows->k[i] = k_data + (k_head + block->k[i]) * size;
        rows->v[i] = v_data + (v_head + block->v[i]) * size;
    }
    for (int32_t i = begin & -GRANULE; i < begin; i++)
        rows->k[i] = rows->k[begin], rows->v[i] = rows->v[begin];
    for (int32_t i = end; i < padded(end); i++) rows->k[i] = rows->k[end - 1], rows->v[i] = rows->v[end - 1];
}

static void list_converted_rows(const workbench *w, row_table *rows) {
    rows->dtype = FOVEA_F32;
    for (int64_t i = 0; i < KEY_BLOCK; i++) {
        rows->k[i] = w->block + i * w->size.pitch;
        rows->v[i] = w->block + i * w->size.pitch + w->size.key;
    }
}

#endif
