/* The planner's constants. Each says what it was fitted on, on an H100; names in backquotes are those of
 * the benchmarks. shared/splits.h has the constants that the schedule kernel needs too. */
#ifndef FOVEA_CUDA_PLAN_TUNING_H
#define FOVEA_CUDA_PLAN_TUNING_H

enum {
    /* A step costs as if its tile had this many more rows. From the rates of the 128-row and 192-row Hopper
     * kernels on `prefill`. */
    STEP_OVERHEAD_ROWS = 128,
    USUAL_TILE_ROWS = 128, /* stands for any tile where they are compared */

    /* With fewer rows for each KV head of a sequence, memory is the limit, and linear weights gain nothing.
     */
    LEAST_LINEAR_ROWS = 64,

    /* Ordering V first saves 4 to 7% of attention's time, and costs as much as that is with about 5,000 rows
     * for each key. With few keys, the launch would cost more. The saving is from `fp8`, and the cost an
     * estimate. */
    LEAST_ORDERING_ROWS = 8192,
    LEAST_ORDERED_KEYS = 1024,

    /* The copy engine takes about 20 ns for a box, so boxes of fewer keys make it the limit, and the keys are
     * gathered instead. From `decode` with small pages. */
    LEAST_BOX_KEYS = 8,

    /* A decode of up to this many steps for each worker is over before the Hopper kernel has made up for its
     * slower start, unless V is wider than this. From `decode` with one short sequence. */
    SMALL_DECODE_STEPS = 3,
    SMALL_DECODE_DIM = 256,

    /* A narrow kernel takes up to this many rows of a KV head from a portable one that decodes. From a wider
     * one that does not, it takes a decode of this many steps for each worker. Both are estimates. */
    MOST_NARROW_ROWS = 48,
    LEAST_NARROW_STEPS = 4,

    /* Claims cost a launch of the schedule kernel and an uneven finish, which together take as long as this
     * many steps. From causal `prefill`. */
    CLAIMS_COST_STEPS = 5,

    /* Waves of items at the end of a list that are handed out longest first. From causal `prefill`. */
    SORTED_WAVES = 2,

    /* A bias stays in L2 beside the other operands if it takes up to one part in this many. From `bias`. */
    BIAS_L2_PARTS = 8,

    /* Stream-K, from `decode`. A tile of more elements of output than this costs too much to cut. */
    STREAM_K_MAX_TILE = 16 * 512,
    /* One thread block in this many stays unused: a grid that needs every one measured 3% slower. */
    SPARE_BLOCKS = 32,
    /* With at least this many ranges, few workers are left over when they are divided among the ranges. */
    LEAST_RANGES = 16,
    /* With up to this many ranges for each segment, one warp combines several rows in a few rounds of loads.
     */
    MOST_SPLITS_OF_A_WARP = 16,

    /* Thread blocks for each multiprocessor, in the kernels that stride over their work. From `decode`. */
    BLOCKS_PER_SM = 4
};

/* The direct kernels, from the random calls on an H200. The limits on a short kernel only spare the planner
 * candidates that never won. */
enum {
    MOST_SHORT_KEYS = 2048,
    MOST_LONE_STRIP_KEYS = 256,
    MOST_SHORT_ROUNDS = 4,
    /* The room for keys that come in sections. */
    LEAST_STREAMING_BYTES = 32 << 10,
    MOST_STREAMING_BYTES = 64 << 10,
    MOST_STREAMING_KEYS = 256,

    /* In a step, each strip reads the keys anew. With more strips than this, that pays only up to so many
     * keys for each multiprocessor, where a strip counts for at least STEP_BLOCK_KEYS. */
    STEP_STRIPS = 2,
    MOST_REREAD_KEYS = 4096,
    /* With more keys for each thread block, its start hardly counts. Reading them twice does, and so does the
     * balance between sequences. */
    STEP_BLOCK_KEYS = 1024,
    /* Combining splits takes 1.5 us, in which a thread block reads this much. */
    SPLIT_COST_BYTES = 100 << 10
};

/* The backward pass, from `training`. */
enum {
    /* A tile takes this many steps more than it has, and a part this many, with its sums in memory. */
    TILE_OVERHEAD_STEPS = 2,
    PART_OVERHEAD_STEPS = 6,
    /* Tiles are cut only to fill a few waves, which bounds the workspace. */
    PART_WAVES = 4,
    MAX_PARTS = 32,
    LEAST_PART_STEPS = 8,

    /* The same for tiles of d_bias. The finish kernel adds an element's parts one after the other. */
    BIAS_PART_WAVES = 1,
    MAX_BIAS_PARTS = 128,

    /* With block lists. A tile that every list names takes eight waves when an eighth is kept. */
    EARLY_WAVES = 16,
    TILES_PER_EARLY_TILE = 16,

    MAX_BUNDLE = 8, /* beside one long sequence, the rest of a bundle is nearly all empty items */

    /* The tensor cores truncate their sums, by about 7e-8 for every 16 terms of one sign. After this many
     * terms that is a third of the type's bound. */
    F16_SUM_TERMS = 1 << 16,
    BF16_SUM_TERMS = 1 << 19
};

#endif
