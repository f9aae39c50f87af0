/* hard/: inputs of the kinds that have broken other attention libraries. Where the answer can be derived
 * by hand, it is checked beside the reference's. */
#include <math.h>

#include "cases/cases.h"

/* Keeps the NaN of dead rows. */
static void set_live(const fovea_tensor *t, double value) {
    for (int64_t row = 0; row < row_count(t); row++)
        if (!isnan(get(t, nth_row(t, row), 0))) set_row_to(t, nth_row(t, row), value);
}

static void expect_row(const fovea_tensor *out, place at, double value) {
    for (int64_t c = 0; c < out->shape[3]; c++)
        if (!(fabs(get(out, at, c) - value) <= accuracy_bound(out->dtype) * fabs(value)))
            fail("out[%d, %d, %d, %d] is %g for %g", (int)at.entry, (int)at.token, (int)at.head, (int)c,
                 get(out, at, c), value);
}

static void check_constant(const fovea_attention_args *a, double value) {
    check_attention(a);
    for (int64_t row = 0; row < row_count(&a->out); row++) expect_row(&a->out, nth_row(&a->out, row), value);
}

static void empty_cases(void) {
    CASE ("hard/nan-in-unused-rows") {
        fovea_attention_args a = make_attention(
            &(problem){.batch = 2, .q = {FOVEA_F16}, .queries = {3}, .keys = {.lengths = LENGTHS(1, 3)}});
        set_all(&a.q, 0.5);
        set_live(&a.k, 1);
        set_live(&a.v, 1);
        check_constant(&a, 1);
    }
    for (uint32_t flags = 0; flags <= FOVEA_CAUSAL; flags += FOVEA_CAUSAL) {
        CASE ("hard/no-keys/%s", flags ? "causal" : "full") {
            fovea_attention_args a =
                make_attention(&(problem){.batch = 2, .heads = 4, .queries = {4}, .flags = flags});
            check_constant(&a, 0);
        }
    }
    CASE ("hard/sequences-without-queries")
        CHECK_PROBLEM(.batch = 3, .heads = by_size(1, 4, 32), .dim = 128, .flags = FOVEA_CAUSAL,
                      .queries = {.lengths = LENGTHS(0, 0, 1023), .form = PACKED},
                      .keys = {.lengths = LENGTHS(0, 1, 2045), .form = PACKED});
    CASE ("hard/more-queries-than-keys")
        CHECK_PROBLEM(.batch = 3, .dim = 32, .flags = FOVEA_CAUSAL, .keys = {1, .form = PACKED},
                      .queries = {.lengths = LENGTHS(76, 34, 146), .form = PACKED});
    CASE ("hard/rows-past-the-last-sequence") {
        side tokens = {.lengths = LENGTHS(144, 288, 512), .form = PACKED, .spare = 2};
        CHECK_PROBLEM(.batch = 3, .heads = by_size(2, 16, 16), .queries = tokens, .keys = tokens,
                      .stored = FUSED_QKV);
    }
}

static void mask_cases(void) {
    CASE ("hard/fully-masked-rows") {
        fovea_attention_args a =
            make_attention(&(problem){.dim = 8, .queries = {8}, .keys = {8}, .mask = {FOVEA_BOOL}});
        for (int i = 0; i < 64; i++) set(&a.mask, (place){0, i / 8, 0}, i % 8, i / 8 < 4 && i % 8 < 4);
        check_attention(&a);
        for (int i = 4; i < 8; i++) expect_row(&a.out, (place){0, i, 0}, 0);
    }
    for (int dtype = FOVEA_BOOL; dtype <= FOVEA_BIT; dtype++) {
        CASE ("hard/mask-origin/%s", fovea_dtype_name(dtype)) {
            fovea_attention_args a =
                make_attention(&(problem){.queries = {64}, .keys = {128}, .mask = {dtype}});
            set_all(&a.q, 1);
            set_all(&a.k, 1);
            for (int j = 0; j < 128; j++) set_row_to(&a.v, (place){0, j, 0}, j);
            for (int i = 0; i < 64 * 128; i++) set(&a.mask, (place){0, i / 128, 0}, i % 128, i % 128 < 32);
            check_constant(&a, 15.5);
        }
    }
    for (int dtype = FOVEA_F32; dtype <= FOVEA_BF16; dtype++) {
        CASE ("hard/mask-as-bias/%s", fovea_dtype_name(dtype)) {
            fovea_attention_args a =
                make_attention(&(problem){.queries = {4}, .keys = {300}, .bias = {dtype}});
            /* Without this, float64 would keep digits of the scores that fp32 loses to the bias. */
            set_row_to(&a.q, (place){0, 2, 0}, 0);
            set_row_to(&a.bias, (place){0, 1, 0}, -INFINITY);
            set_row_to(&a.bias, (place){0, 2, 0}, -largest_finite(dtype));
            for (int j = 0; j < 200; j++) set(&a.bias, (place){0, 3, 0}, j, -largest_finite(dtype));
            check_attention(&a);
            expect_row(&a.out, (place){0, 1, 0}, 0);
        }
    }
    CASE ("hard/key-block-in-the-future") {
        int tokens = by_size(1025, 4097, 4097);
        CHECK_PROBLEM(.queries = {tokens}, .keys = {tokens}, .flags = FOVEA_CAUSAL);
    }
}

static void range_cases(void) {
    for (int queries = 1; queries <= 200; queries += 199) {
        CASE ("hard/fused-rounding/%03d", queries) {
            fovea_attention_args a = make_attention(&(problem){.queries = {queries}, .keys = {queries}});
            set_all(&a.q, 133120);
            set_all(&a.k, 133120);
            set_all(&a.v, 133120);
            check_constant(&a, 133120);
        }
        CASE ("hard/accumulator-range/%03d", queries) {
            fovea_attention_args a =
                make_attention(&(problem){.q = {FOVEA_F16}, .queries = {queries}, .keys = {4096}});
            set_all(&a.q, 0);
            set_all(&a.v, 60000);
            check_constant(&a, 60000);
        }
    }
}

/* Moves a tensor's batch entries into `far`, 2^30 elements apart. */
static void spread(const fovea_tensor *host, fovea_tensor *device, char *far) {
    int64_t size = type_bits(host->dtype) / 8, bytes = host->stride[0] * size;
    device->data = far;
    device->stride[0] = 1 << 30;
    for (int64_t b = 0; b < host->shape[0]; b++)
        EXPECT_OK(fovea_copy(settings.device, far + (b << 30) * size, (char *)host->data + b * bytes,
                             (uint64_t)bytes));
}

/* Slot 4 lies 2^32 elements past slot 0. Slots 1 to 4 get a token each, then all five are read. */
static void far_offsets(int dtype) {
    enum { SLOTS = 5, KEYS = 16, ENTRY_BYTES = 1 << 16 };
    void *far = NULL;
    uint64_t bytes = ((uint64_t)(SLOTS - 1) << 30) * (uint64_t)type_bits(dtype) / 8 + 2 * ENTRY_BYTES;
    if (fovea_allocate(settings.device, bytes, &far) != FOVEA_OK) {
        skip("%s", fovea_last_error());
        return;
    }
    fovea_attention_args a = make_attention(
        &(problem){.batch = SLOTS, .k = {dtype}, .queries = {1}, .keys = {KEYS, .form = PADDED}});
    fovea_tensor k = new_tensor(INPUT, dtype, DENSE, SLOTS - 1, 1, 1, 64),
                 v = new_tensor_like(&k, INPUT, dtype, DENSE);
    set_all_normal(&k, 0, 1);
    set_all_normal(&v, 0, 1);
    fovea_append_args append = append_on_device(
        &FOVEA_APPEND_ARGS(.k = k, .v = v, .k_cache = a.k, .v_cache = a.v,
                           .cache_seqs = {
                               .lengths = new_integers(LENGTHS(KEYS - 1, KEYS - 1, KEYS - 1, KEYS - 1), 4),
                               .slots = new_integers(LENGTHS(1, 2, 3, 4), 4)}));
    fovea_attention_args d = attention_on_device(&a);
    spread(&a.k, &d.k, far);
    spread(&a.v, &d.v, (char *)far + ENTRY_BYTES);
    append.k_cache = d.k;
    append.v_cache = d.v;
    upload_arrays();
    if (EXPECT_OK(fovea_append(&append)) && EXPECT_OK(fovea_attention(&d))) {
        download_arrays();
        for (int64_t i = 0; i < (SLOTS - 1) * 64; i++) {
            place last = {1 + i / 64, KEYS - 1, 0};
            set(&a.k, last, i % 64, load(k.data, dtype, i));
            set(&a.v, last, i % 64, load(v.data, dtype, i));
        }
        compare_attention(&a);
    }
    EXPECT_OK(fovea_free(settings.device, far));
}

static void size_cases(void) {
    CASE ("hard/many-sequences") {
        side tokens = {16, .form = PACKED};
        CHECK_PROBLEM(.batch = by_size(70, 8000, 80000), .dim = 32, .queries = tokens, .keys = tokens);
    }
    CASE ("hard/many-split-sequences") {
        int32_t lengths[530];
        for (int i = 0; i < COUNT_OF(lengths); i++) lengths[i] = draw(0, 300);
        CHECK_PROBLEM(.batch = COUNT_OF(lengths), .dim = 32, .queries = {2, .form = PACKED},
                      .keys = {.lengths = lengths}, .splits = 2);
    }
    CASE ("hard/many-heads")
        CHECK_PROBLEM(.heads = by_size(40, 7128, 71280), .dim = 128, .queries = {3}, .keys = {3});
    CASE ("hard/far-offsets/e4m3") {
        if (needs_sizes(CPU_SIZES)) far_offsets(FOVEA_E4M3);
    }
    CASE ("hard/far-offsets/bf16") {
        if (needs_sizes(GPU_SIZES)) far_offsets(FOVEA_BF16);
    }
    for (int dim = 64; dim <= 256; dim *= 2) {
        CASE ("hard/long-prefill/%03d", dim) {
            if (!needs_sizes(GPU_SIZES)) continue;
            CHECK_PROBLEM(.batch = 2, .heads = 1024 / dim, .kv_heads = 2, .dim = dim, .queries = {8192},
                          .keys = {8192}, .flags = dim == 64 ? 0 : FOVEA_CAUSAL, .q_gain = 3);
        }
    }
}

static void serving_cases(void) {
    CASE ("hard/end-of-the-page-table") CHECK_PROBLEM(.queries = {1}, .keys = {17, .page_size = 16});
    CASE ("hard/stale-plan") {
        CHECK_PROBLEM(.heads = 2, .queries = {70}, .keys = {140});
        CHECK_PROBLEM(.heads = 2, .queries = {70}, .keys = {140}, .stored = INTERLEAVED_KV);
    }
    /* What a replayed graph does: everything that the host knew, it knew of other lengths. */
    CASE ("hard/lengths-outgrow-the-plan")
        CHECK_PROBLEM(.batch = 4, .heads = 8, .kv_heads = 1, .queries = {1},
                      .keys = {.lengths = LENGTHS(by_size(4096, 32768, 32768), 17, 0, 1),
                               .page_size = 16,
                               .hint = LOW_HINT});
    CASE ("hard/long-among-short")
        CHECK_PROBLEM(.batch = 8, .heads = 4, .kv_heads = 1, .dim = 128, .queries = {1},
                      .keys = {.lengths = LENGTHS(500, 300, 6000, 400, 500, 129, 512, 450), .page_size = 16});
    /* The log-sum-exp of so few keys is nearly one score, and shows an error in it. */
    for (int dim = 64; dim <= 256; dim *= 2)
        for (int scored = 0; scored < 2; scored++)
            CASE ("hard/fp8-lone-scores/%03d/%s", dim, scored ? "row-max" : "lse")
                CHECK_PROBLEM(.heads = by_size(8, 8, 64), .kv_heads = 4, .dim = dim, .q = {FOVEA_E4M3},
                              .q_gain = 24, .queries = {150}, .keys = {scored ? 300 : 1}, .row_max = scored);
    CASE ("hard/8-bit-pipeline")
        CHECK_PROBLEM(.heads = by_size(8, 64, 64), .kv_heads = by_size(1, 8, 8), .dim = 128,
                      .q = {FOVEA_E4M3}, .queries = {257}, .keys = {257, .page_size = 32}, .window_left = 511,
                      .flags = FOVEA_CAUSAL | FOVEA_HAS_WINDOW_LEFT);
}

/* One key scores 14 above all others and has the value 0, so the answer lies in the small weights. */
static void small_weights(problem p, int64_t heavy) {
    p.flags = FOVEA_HAS_SCALE;
    p.scale = 1;
    fovea_attention_args a = make_attention(&p);
    set_all(&a.q, 0);
    for (int i = 0; i < p.queries.length; i++) set(&a.q, (place){0, i, 0}, 0, 1);
    for (int j = 0; j < p.keys.length; j++) set(&a.k, (place){0, j, 0}, 0, j == heavy ? 14 : 0);
    set_all_normal(&a.v, 1, 1);
    set_row_to(&a.v, (place){0, heavy, 0}, 0);
    check_attention(&a);
}

static void long_8_bit_cases(const char *name, int queries, int dim, bool no_lse) {
    enum { KEYS = 131072 };
    problem p = {.dim = dim,
                 .q = {FOVEA_E4M3},
                 .queries = {queries},
                 .keys = {by_size(KEYS / 8, KEYS, KEYS)},
                 .no_lse = no_lse,
                 .splits = 1};
    CASE ("hard/8-bit-drift/%s", name) {
        fovea_attention_args a = make_attention(&p);
        set_all(&a.q, 0);
        set_all(&a.v, 1);
        check_constant(&a, 1);
    }
    CASE ("hard/8-bit-underflow/%s/first", name) small_weights(p, 0);
    CASE ("hard/8-bit-underflow/%s/last", name) small_weights(p, p.keys.length - 1);
    CASE ("hard/8-bit-long/%s/e4m3", name) check_problem(&p);
    if (p.no_lse) return; /* which changes the kernel for e4m3 alone */
    p.q = p.k = p.v = (operand){FOVEA_I8, .scale = HOST_SCALE};
    CASE ("hard/8-bit-long/%s/i8", name) check_problem(&p);
    CASE ("hard/int32-overflow/%s", name) {
        p.keys.length = KEYS; /* fewer would not overflow */
        p.queries.length = by_size(4, queries, queries);
        fovea_attention_args a = make_attention(&p);
        set_all(&a.q, 0);
        set_all(&a.v, 127);
        check_constant(&a, 127 * a.v.scale.value);
    }
}

void hard_cases(void) {
    empty_cases();
    mask_cases();
    range_cases();
    size_cases();
    serving_cases();
    long_8_bit_cases("prefill", by_size(128, 16, 128), by_size(64, 32, 128), false);
    if (settings.device != FOVEA_CPU) long_8_bit_cases("linear", 128, by_size(64, 32, 128), true);
    if (settings.sizes == GPU_SIZES) long_8_bit_cases("decode", 1, 64, false);
}
