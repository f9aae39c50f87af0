/* What the Hopper kernels have in common from their first instruction to the split into roles. */
#ifndef FOVEA_CUDA_KERNELS_HOPPER_PIPELINE_PIPELINE_H
#define FOVEA_CUDA_KERNELS_HOPPER_PIPELINE_PIPELINE_H

#include "cuda/kernels/hopper/pipeline/gatherer.h"
#include "cuda/kernels/hopper/pipeline/l2_prefetch.h"
#include "ptx/memory.h"
#include "ptx/wgmma.h"

typedef struct {
    ring_barriers q, k, v;
    job_board board;
} pipeline;

typedef struct {
    ring q, k, v;
} operand_rings;

/* One thread calls this. The counts are of the warps that read Q, K, V and the jobs. */
INLINE void init_pipeline(const fv_hopper *p, const pipeline *control, uint32_t query_warps,
                          uint32_t key_warps, uint32_t value_warps, uint32_t job_warps) {
    tma_prefetch_map(&p->q.map);
    if (p->tiled.tiling.box_keys != GATHERED) {
        tma_prefetch_map(&p->k.boxes.map);
        tma_prefetch_map(&p->v.boxes.map);
    }
    init_ring(&control->q, 1, query_warps);
    init_ring(&control->k, 1, key_warps);
    init_ring(&control->v, 1, value_warps);
    init_jobs(&control->board, job_warps);
}

/* Every thread calls this, and gets its warp's index. Up to the wait, it overlaps the kernel before;
 * warp 0, the scheduler, goes further and waits for itself. */
INLINE int32_t start_pipeline(const fv_tiled *t, const pipeline *control, ring q) {
    /* With a `pack` that does not divide the tile, its last rows are never loaded. */
    if (t->tiling.queries * t->tiling.pack != V_ROWS)
        for (uint32_t at = 16 * (uint32_t)thread_index(); at < q.depth * q.bytes; at += 16 * V_THREADS)
            store_shared_128(q.buffers + at, 0, 0, 0, 0);
    fence_async_proxy();
    sync_block();
    int32_t warp = shuffle(thread_index() / 32, 0);
    if (warp >= 4 && t->distribution.l2_prefetch && !V_ROW_SCALES) { /* whose rows may not be aligned */
        barrier_wait(shared_address(&control->board.first_found), 0);
        prefetch_first_keys(&t->problem, &control->board.first_tile);
    }
    if (warp > 0) follow_earlier_kernels();
    return warp;
}

INLINE void gather(const fv_hopper *p, const job_board *board, operand_rings rings, int32_t warp, int parts,
                   block_notes *notes) {
    int channels = V_WIDENS ? PANEL_BYTES : PANEL_BYTES / 2; /* of a panel that the loaders fill */
    gathered_source k = find_source(p, true, 0), v = find_source(p, false, parts == 2 && warp == 3);
    if (warp == 1) run_gatherer(&k, ceil_div(V_DIM, channels), V_UNPACKS && !V_LATENT, board, rings.k, notes);
    if (warp >= 2 && warp < 2 + parts)
        run_gatherer(&v, ceil_div(V_DIM_V / parts, channels), V_UNPACKS, board, rings.v, notes);
}

/* The producer warpgroup of a 16-bit kernel. A latent kernel's q_v follows Q in the same buffer. V's
 * channels are loaded in one or two `parts`, by a warp each, whose `rings.v` is that part's. A kernel that
 * serves top-k or unpacks has `notes` for each stage. */
INLINE void produce(const fv_hopper *p, pipeline *control, operand_rings rings, int32_t warp, int parts,
                    block_notes *notes) {
    const fv_sequences *seqs = &p->tiled.problem.kv_seqs;
    panel_layout q = make_layout(0, V_ROWS, V_DIM, 2);
    panel_layout q_v = make_layout(TILE_BYTES(V_ROWS, V_DIM), V_ROWS, V_LATENT ? V_DIM_V : 0, 2);
    key_source k = {&p->k, seqs->k_pages, make_layout(0, V_KEYS, V_DIM, dtype_bytes(V_K_TYPE))};
    key_source v = {&p->v, seqs->v_pages, make_layout(0, V_KEYS, V_DIM_V / parts, dtype_bytes(V_V_TYPE))};
    if (V_WIDENS || V_UNPACKS) k.layout.spread = v.layout.spread = 2;
    if (parts == 2 && warp == 3) v.layout = following_panels(v.layout);
    /* Where V is all of K, Q has no channels. Its map is q_v's, past whose end there are zeros. */
    if (V_TOP_K && !p->tiled.problem.dim) q.first_channel = V_DIM_V;
    if (warp == 0) run_scheduler(p, &control->board, rings.q, q, q_v);
    if (ONLY_GATHERS || (MAY_GATHER && p->tiled.tiling.box_keys == GATHERED)) {
        gather(p, &control->board, rings, warp, parts, notes);
        return;
    }
    /* Short tiles fill the instruction cache, so both loaders run one copy of the code. With pages they
     * have too little time for that. */
    if (V_DIM == V_DIM_V && parts == 1 && !seqs->k_pages) {
        bool keys = warp == 1;
        key_source own = {keys ? &p->k : &p->v, NULL, k.layout};
        if (keys || warp == 2) run_loader(p, &control->board, keys ? rings.k : rings.v, own, keys);
        return;
    }
    if (warp == 1) run_loader(p, &control->board, rings.k, k, true);
    if (warp >= 2 && warp < 2 + parts) run_loader(p, &control->board, rings.v, v, false);
}

/* The i-th 32 bytes of each row of a tile that has `rows` rows, as an operand that is summed along them. */
INLINE uint64_t channel_slice(uint32_t tile, int rows, int i) {
    return advance_descriptor(matrix_descriptor(tile, 16, 8 * PANEL_BYTES, PANEL_BYTES),
                              (uint32_t)(i / 4 * rows * PANEL_BYTES + i % 4 * 32));
}

/* The i-th 16 rows of a block of 16-bit V, as an operand that is summed along the keys. */
INLINE uint64_t key_slice(uint32_t block, int i) {
    return advance_descriptor(matrix_descriptor(block, V_KEYS * PANEL_BYTES, 8 * PANEL_BYTES, PANEL_BYTES),
                              (uint32_t)(i * 16 * PANEL_BYTES));
}

#endif
