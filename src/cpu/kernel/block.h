/* A block of keys and values: finding its rows, fetching them ahead of time, and converting them. */
#ifndef FOVEA_CPU_KERNEL_BLOCK_H
#define FOVEA_CPU_KERNEL_BLOCK_H

#include "cpu/kernel/panel.h"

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

static void convert_rows(const workbench *w, const key_block *block, int32_t head, const fv_scale *scale,
                         row_transfer t) {
    int32_t skipped = block->keys.begin - block->origin;
    float factors[KEY_BLOCK];
    t.rows = block->keys.end - block->keys.begin;
    t.base = head * t.view->stride[HEAD];
    t.offsets += skipped;
    t.pitch = w->size.pitch;
    t.to += skipped * t.pitch;
    if (scale->data || scale->value != 1) {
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
    const fv_attention *a = w->a;
    convert_rows(w, block, head, &a->k_scale,
                 (row_transfer){.view = &a->k, .offsets = block->k, .channels = a->dim, .to = w->block});
    convert_rows(w, block, head, &a->v_scale,
                 (row_transfer){
                     .view = &a->v, .offsets = block->v, .channels = a->dim_v, .to = w->block + w->size.key});

    /* Scores are computed for whole granules of keys, and the surplus is hidden afterwards. */
    int32_t begin = block->keys.begin - block->origin, end = block->keys.end - block->origin;
    int64_t pitch = w->size.pitch;
    memset(w->block + (begin & -GRANULE) * pitch, 0, (size_t)float_bytes(begin % GRANULE, w->size.pitch));
    memset(w->block + end * pitch, 0, (size_t)float_bytes(padded(end) - end, w->size.pitch));
}

#endif
