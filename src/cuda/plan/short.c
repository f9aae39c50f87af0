/* How many warps, rounds and keys a thread block of a short kernel gets. */
#include "cuda/plan/candidate.h"
#include "cuda/plan/choose.h"
#include "cuda/plan/cost.h"
#include "cuda/plan/tuning.h"

/* A team is the warps that multiply together, and takes one tile in each round. */
typedef struct {
    fv_kernel kernel;
    fv_direct_costs costs;
    int32_t tiles, mean_tiles; /* of the longest run, and of a typical one */
    int32_t most_steps;
    float steps;
} short_request;

static void try_short_cut(const fv_extent *e, const short_request *r, int32_t teams, int32_t parts,
                          int32_t held_keys, fv_candidate *best) {
    const fv_attention *a = e->problem;
    const fv_variant *v = &fv_variants[r->kernel];
    int32_t row_bytes = v->dim * dtype_bytes(v->q_type), team_warps = v->rows / STRIP_ROWS;
    int32_t key_bytes = 2 * row_bytes + (a->bias.dtype ? (int32_t)sizeof(float) : 0);
    fv_block_size size = {32 * team_warps * teams,
                          held_keys * key_bytes + teams * v->rows * row_bytes + SHORT_SHOWN_BYTES};
    if (size.shared_bytes > fv_most_shared_bytes(r->kernel, e->gpu)) return;
    fv_direct_cut cut = {.blocks = e->runs * parts,
                         .resident = resident_blocks(e->gpu, v, size),
                         .warps = team_warps * teams,
                         .most_rounds = ceil_div(r->tiles, parts * teams),
                         .most_steps = r->most_steps,
                         .rounds = (float)ceil_div(r->mean_tiles, parts * teams),
                         .steps = r->steps,
                         .strips = (float)(r->mean_tiles * team_warps) / (float)parts,
                         .slabs = r->steps,
                         .sections =
                             held_keys < a->kv_seqs.longest ? (float)(2 * v->keys) / (float)held_keys : 0};
    keep_quicker(
        best, (fv_candidate){r->kernel, fv_direct_time(e->gpu, &r->costs, &cut), size, parts, 1, held_keys});
}

/* With all keys in shared memory, and in a single round also with less room, in which they come in sections.
 */
static void try_short_rooms(const fv_extent *e, const short_request *r, int32_t teams, int32_t parts,
                            fv_candidate *best) {
    const fv_sequences *seqs = &e->problem->kv_seqs;
    const fv_variant *v = &fv_variants[r->kernel];
    /* A sequence that is longer than its hint needs room for two sections. */
    int32_t least = seqs->capacity > v->keys ? 2 * v->keys : v->keys;
    int32_t all = (int32_t)round_up(max_i32(seqs->longest, least), v->keys);
    if (all <= MOST_HELD_KEYS) try_short_cut(e, r, teams, parts, all, best);
    if (parts * teams < r->tiles) return;
    int32_t key_bytes = 2 * v->dim * dtype_bytes(v->q_type);
    for (int32_t bytes = LEAST_STREAMING_BYTES; bytes <= MOST_STREAMING_BYTES; bytes *= 2) {
        int32_t held = min_i32(bytes / key_bytes & -2 * v->keys, MOST_STREAMING_KEYS);
        if (held >= least && held < all) try_short_cut(e, r, teams, parts, held, best);
    }
}

void fv_try_short_kernel(const fv_extent *e, int32_t family, fv_candidate *best) {
    const fv_attention *a = e->problem;
    fv_kernel kernel = fv_leanest_kernel(a, e->gpu, family, PASS_FORWARD);
    if (kernel == KERNEL_COUNT) return;
    const fv_variant *v = &fv_variants[kernel];
    fv_estimate busy = estimate_tile(a, v, busy_sequence(a));
    short_request r = {.kernel = kernel,
                       .costs = fv_measure_direct(a, e->gpu, v),
                       .tiles = ceil_div(e->rows, v->rows),
                       .mean_tiles = ceil_div(busy.sequence.q.length * a->group, v->rows),
                       .most_steps = a->q_seqs.offsets ? estimate_tile(a, v, longest_sequence(a)).longest
                                                       : busy.longest,
                       .steps = busy.mean};
    if (fv_least_direct_time(&r.costs, r.most_steps) >= best->time) return;
    int32_t most_teams = v->threads / 32 / (v->rows / STRIP_ROWS);
    /* Further rounds reuse the keys, but must leave a thread block for most multiprocessors. */
    for (int32_t rounds = 1; rounds <= MOST_SHORT_ROUNDS && rounds < 2 * r.tiles; rounds *= 2) {
        for (int32_t most = 1; most < 2 * most_teams && most * rounds < 2 * r.tiles; most *= 2) {
            int32_t parts = ceil_div(r.tiles, min_i32(most, most_teams) * rounds);
            if (rounds > 1 && 4 * e->runs * parts < 3 * (int64_t)e->gpu->multiprocessors) break;
            try_short_rooms(e, &r, ceil_div(r.tiles, parts * rounds), parts, best);
        }
    }
}
