/* stream-k/: decoding with lengths in device memory, where a GPU cuts the batch's keys into equal ranges.
 * The cuts fall inside sequences, between them, and several times in one. */
#include "cases/cases.h"

static int32_t *draw_lengths(int batch, int least, int most) {
    int32_t *lengths = new_scratch((size_t)batch * sizeof *lengths);
    for (int i = 0; i < batch; i++) lengths[i] = (int32_t)draw(least, most);
    return lengths;
}

/* One long sequence among short ones, of which some have no queries or no keys. */
static void random_step(void) {
    problem p = {.batch = ONE_OF(1, 2, 5, 12), .kv_heads = ONE_OF(1, 2, 3, 4), .dim = ONE_OF(64, 128)};
    p.heads = p.kv_heads * ONE_OF(1, 4, 7);
    int32_t *keys = draw_lengths(p.batch, 0, ONE_OF(3, 300));
    keys[draw(0, p.batch - 1)] = (int32_t)draw(300, by_size(1500, 6000, 40000));
    p.keys = (side){.lengths = keys, .page_size = ONE_OF(0, 1, 16), .spare = 7};
    p.queries = (side){.lengths = draw_lengths(p.batch, 0, 4), .hint = TRUE_HINT};
    p.queries.form = ONE_OF(PADDED, PACKED, PACKED_USED);
    p.flags = (uint32_t)ONE_OF(0, FOVEA_CAUSAL, FOVEA_CAUSAL | FOVEA_HAS_WINDOW_LEFT);
    if (p.flags & FOVEA_HAS_WINDOW_LEFT) p.window_left = draw(0, 900);
    p.sinks = one_in(3);
    check_problem(&p);
}

void stream_k_cases(void) {
    for (int i = 0; i < by_size(24, 24, 100); i++)
        CASE ("stream-k/random/%03d", i) random_step();

    /* A lane measures one sequence or several, and past 1024 the batch is scheduled instead. */
    static const int batches[] = {32, 33, 100, 1024, 1025};
    for (int i = 0; i < COUNT_OF(batches); i++)
        CASE ("stream-k/batch/%04d", batches[i]) {
            problem p = {.batch = batches[i], .heads = 2, .kv_heads = 1};
            int32_t *queries = draw_lengths(p.batch, 0, 0), *keys = draw_lengths(p.batch, 0, 20);
            for (int j = 0; j < 20; j++) queries[draw(0, p.batch - 1)] = 1;
            queries[p.batch - 1] = 1, keys[p.batch - 1] = 2500;
            p.queries = (side){.lengths = queries, .form = PACKED, .hint = TRUE_HINT};
            p.keys = (side){.lengths = keys, .page_size = 16};
            check_problem(&p);
        }

    CASE ("stream-k/prefill-behind-a-low-hint") {
        problem p = {.batch = 3, .heads = 4, .kv_heads = 2, .flags = FOVEA_CAUSAL};
        p.queries = (side){.lengths = LENGTHS(1, 300, 2), .form = PACKED, .hint = LOW_HINT};
        p.keys = (side){.lengths = LENGTHS(700, 1100, 90), .page_size = 16};
        check_problem(&p);
    }
    /* Tiles of 16 heads take stream-K; those of 80 are too large, and are scheduled. */
    for (int heads = 16; heads <= 80; heads += 64)
        CASE ("stream-k/latent/%d", heads) {
            problem p = {
                .batch = 2, .heads = heads, .kv_heads = 1, .dim = 576, .dim_v = 512, .stored = V_IN_K};
            p.queries = (side){1};
            p.keys = (side){.lengths = LENGTHS(1300, 130), .page_size = 64};
            check_problem(&p);
        }
}
