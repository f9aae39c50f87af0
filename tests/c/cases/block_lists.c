/* block-lists/: sizes at which a GPU's matrix kernels follow block lists in another way. The random cases
 * have only a few blocks. Repeats make a list long without making the sequence long. */
#include "cases/cases.h"

static list_options blocks_of(int size, int width, list_heads heads) {
    return (list_options){size, size, width, heads, .bad_share = 10, .repeated_share = 10};
}

/* Each for both sizes of block and both families. */
static void at_each_size(const char *name, problem p, bool backward) {
    for (int i = 0; i < (settings.device == FOVEA_CPU ? 2 : 4); i++) {
        problem own = p;
        own.lists.query_block = own.lists.key_block = 64 << i % 2;
        if (i >= 2) own.flags |= FOVEA_PORTABLE;
        CASE ("%sblock-lists/%s/%d%s", backward ? "backward/" : "", name, own.lists.key_block,
              i >= 2 ? "/portable" : "")
            backward ? check_backward_problem(&own) : check_problem(&own);
    }
}

/* One list in sixteen is long, and its tile is claimed ahead of the others. */
static void uneven_counts(int heads, batching form) {
    problem p = {
        .batch = 2, .heads = heads, .kv_heads = 1, .keys = {300}, .lists = blocks_of(64, 6, EACH_HEAD)};
    p.queries = form == FULL ? (side){2} : (side){.lengths = LENGTHS(66, 1), .form = form};
    p.lists.counts = true;
    p.dim = 8;
    fovea_attention_args a = make_attention(&p);
    const fovea_tensor *counts = &a.key_lists.counts;
    for (place at = {0, 0, 0}; at.entry < counts->shape[0]; at.entry++)
        for (at.token = 0; at.token < counts->shape[1]; at.token++)
            for (at.head = 0; at.head < heads; at.head++)
                if (!one_in(16) && get(counts, at, 0) > 1) set(counts, at, 0, 1);
    check_attention(&a);
}

static void forward_cases(void) {
    const side far = {by_size(9000, 9000, 40000)};
    list_options many = blocks_of(0, 70, EACH_HEAD), padded = blocks_of(0, 100, ALL_HEADS);
    padded.bad_share = 97; /* whole sets of 32 places are empty */
    at_each_size("several-jobs",
                 (problem){.queries = {70}, .keys = far, .flags = FOVEA_CAUSAL, .lists = many}, false);
    at_each_size("empty-jobs",
                 (problem){.heads = 2, .kv_heads = 1, .queries = {130}, .keys = far, .lists = padded}, false);
    at_each_size("mask",
                 (problem){.queries = {70},
                           .keys = far,
                           .mask = {FOVEA_BIT, .hidden_share = 50, .tile = 128},
                           .lists = blocks_of(0, 40, ALL_HEADS)},
                 false);
    at_each_size("pages",
                 (problem){.heads = 6,
                           .kv_heads = 2,
                           .dim = 128,
                           .queries = {40},
                           .keys = {2000, .page_size = 16},
                           .splits = 3,
                           .lists = blocks_of(0, 8, EACH_KV_HEAD)},
                 false);
    at_each_size(
        "f32",
        (problem){.queries = {200}, .keys = {330}, .q = {FOVEA_F32}, .lists = blocks_of(0, 3, ALL_HEADS)},
        false);
    list_options endless = blocks_of(0, 340, ALL_HEADS);
    endless.repeated_share = 90; /* so that sums are set aside */
    at_each_size("long-sum", (problem){.queries = {3}, .keys = {700}, .splits = 1, .lists = endless}, false);

    list_options nothing = blocks_of(64, 2, ALL_HEADS);
    nothing.bad_share = 100;
    const operand scaled = {FOVEA_E4M3, .scale = HEAD_SCALE};
    CASE ("block-lists/dead-scales")
        CHECK_PROBLEM(.queries = {70}, .keys = {200}, .k = scaled, .v = scaled, .lists = nothing);

    CASE ("block-lists/uneven-counts/full") uneven_counts(by_size(24, 24, 10000), FULL);
    CASE ("block-lists/uneven-counts/packed") uneven_counts(by_size(350, 24, 6000), PACKED);
}

/* Overlapping sequences would share the memory of their inversions. */
static void overlapping_sequences(bool of_keys) {
    const side packed = {.lengths = LENGTHS(130, 70, 200), .form = PACKED};
    fovea_backward_args b = make_backward(
        &(problem){.batch = 3, .queries = packed, .keys = packed, .lists = blocks_of(64, 3, ALL_HEADS)});
    if (!run_forward(&b)) return;
    ((int32_t *)(of_keys ? b.forward->kv_seqs : b.forward->q_seqs).offsets)[2] = 0;
    if (run_backward(&b)) accept_gradients(&b);
}

static void backward_cases(void) {
    /* A warp sorts a tile's visits in shared memory, several warps do, or one does in the workspace. */
    static const int widths[] = {12, 30, 170};
    for (int i = 0; i < COUNT_OF(widths); i++) {
        problem p = {
            .queries = {i < 2 ? 300 : 20}, .keys = {128}, .lists = blocks_of(0, widths[i], ALL_HEADS)};
        const char *names[] = {"one-batch", "several-batches", "large-batch"};
        p.lists.repeated_share = 90;
        at_each_size(names[i], p, true);
    }
    /* Few tiles, which are cut into parts by heads and by queries. */
    for (list_heads heads = EACH_KV_HEAD; heads <= EACH_HEAD; heads++)
        at_each_size(
            heads == EACH_HEAD ? "parts/own-lists" : "parts/shared-lists",
            (problem){
                .heads = 2, .kv_heads = 1, .queries = {1100}, .keys = {128}, .lists = blocks_of(0, 1, heads)},
            true);
    at_each_size("many-tiles",
                 (problem){.heads = 2,
                           .queries = {by_size(400, 600, 3000)},
                           .keys = {by_size(1500, 1500, 3000)},
                           .dim = by_size(64, 64, 128),
                           .lists = blocks_of(0, by_size(4, 4, 6), EACH_HEAD)},
                 true);

    /* The kernels for wide heads, for d_bias and for fp32, which the random cases seldom reach. */
    const problem small = {
        .queries = {200}, .keys = {330}, .flags = FOVEA_CAUSAL, .lists = blocks_of(0, 3, ALL_HEADS)};
    problem wide = small, biased = small, floats = small;
    wide.dim = 256;
    biased.bias.dtype = FOVEA_BF16;
    floats.q.dtype = FOVEA_F32;
    at_each_size("wide-heads", wide, true);
    at_each_size("bias", biased, true);
    at_each_size("f32", floats, true);

    /* Most tiles have no visit, so the others count as long, and some are claimed at the start of the call.
     */
    problem uneven = {
        .heads = 3, .dim = 8, .queries = {260}, .keys = {4500}, .lists = blocks_of(0, 6, ALL_HEADS)};
    at_each_size("early-tiles/shared-lists", uneven, true);
    uneven.batch = 3;
    uneven.queries = (side){.lengths = LENGTHS(130, 200, 70), .form = PACKED};
    uneven.keys = (side){.lengths = LENGTHS(2200, 100, 4500), .form = PACKED};
    uneven.lists = blocks_of(0, 3, EACH_HEAD);
    at_each_size("early-tiles/packed", uneven, true);

    /* The rows, or the tallies, do not fit in shared memory. */
    list_options sparse = blocks_of(64, 1, EACH_HEAD);
    sparse.bad_share = 95;
    CASE ("backward/block-lists/rows-in-workspace")
        CHECK_BACKWARD(.heads = 1030, .kv_heads = 1, .dim = 8, .queries = {1}, .keys = {200},
                       .lists = sparse);
    CASE ("backward/block-lists/tallies-in-workspace")
        CHECK_BACKWARD(.dim = 8, .queries = {70}, .keys = {66000}, .lists = blocks_of(64, 9, ALL_HEADS));

    for (int of_keys = 0; of_keys < 2 && settings.device != FOVEA_CPU; of_keys++)
        CASE ("backward/block-lists/overlapping-%s", of_keys ? "keys" : "queries")
            overlapping_sequences(of_keys);
}

void block_list_cases(void) {
    forward_cases();
    backward_cases();
}
