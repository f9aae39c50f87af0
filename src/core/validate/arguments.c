/* Reading sized structs, flags, executors and sequences. Tensors and scales are in operands.c. */
#include "core/validate/arguments.h"

#include <string.h>

enum {
    SMALLEST_STRUCT = 8,
    LARGEST_STRUCT = 1 << 16, /* beyond this, `size` is taken to be uninitialised */
    WORKSPACE_ALIGNMENT = 16
};

/* The index of the first byte that is not zero, or `size`. */
static size_t first_nonzero(const void *memory, size_t size) {
    const unsigned char *bytes = memory;
    size_t index = 0;
    while (index < size && !bytes[index]) index++;
    return index;
}

fovea_status fv_read_struct(const char *name, const void *caller, uint64_t given, size_t size, void *storage,
                            const void **known) {
    REQUIRE(given >= SMALLEST_STRUCT && given <= LARGEST_STRUCT,
            "%s->size is %" PRIu64 "; it must be the size of the struct, which is %zu in version %s", name,
            given, size, fovea_version());
    *known = caller;
    if (given < size) {
        memset(storage, 0, size);
        *known = memcpy(storage, caller, given);
        return FOVEA_OK;
    }
    size_t used = size + first_nonzero((const char *)caller + size, given - size);
    if (used == given) return FOVEA_OK;
    return fv_fail(FOVEA_UNSUPPORTED,
                   "%s->size is %" PRIu64
                   " and byte %zu is not zero; version %s knows only the first %zu bytes",
                   name, given, used, fovea_version(), size);
}

fovea_status fv_check_flags(const char *operation, uint32_t flags, uint32_t allowed) {
    static const char *const names[] = {"FOVEA_CHECK",
                                        "FOVEA_CAUSAL",
                                        "FOVEA_TOP_LEFT",
                                        "FOVEA_HAS_SCALE",
                                        "FOVEA_HAS_WINDOW_LEFT",
                                        "FOVEA_HAS_WINDOW_RIGHT",
                                        "FOVEA_TREE_MASK",
                                        "FOVEA_KEEP_PADDING",
                                        "FOVEA_BATCH_INVARIANT",
                                        "FOVEA_PORTABLE",
                                        "FOVEA_ROTARY_INTERLEAVED",
                                        "FOVEA_ROTARY_FIXED_QUERY",
                                        "FOVEA_HADAMARD",
                                        "FOVEA_EXACT_EXP",
                                        "FOVEA_WHOLE_CACHE",
                                        "FOVEA_LSE_WITHOUT_SINK"};
    static_assert(1u << (COUNT_OF(names) - 1) == FOVEA_LSE_WITHOUT_SINK, "a name for each flag");
    if (!(flags & ~allowed)) return FOVEA_OK;
    unsigned bit = (unsigned)__builtin_ctz(flags & ~allowed);
    REQUIRE(bit < COUNT_OF(names), "flags is 0x%x; bit %u is not a flag in version %s", flags, bit,
            fovea_version());
    return fv_fail(FOVEA_INVALID_ARGUMENT, "flags has %s, which %s does not take", names[bit], operation);
}

fovea_status fv_check_executor(const fovea_executor *on, bool planning) {
    REQUIRE(on->device >= 0, "on.device is %d; it must be FOVEA_CPU or FOVEA_CUDA(ordinal)", on->device);
    REQUIRE(on->device != FOVEA_CPU || !on->stream,
            "on.stream is %p, but on.device is FOVEA_CPU; a stream needs FOVEA_CUDA(ordinal)", on->stream);
    REQUIRE(on->sm_margin >= 0, "on.sm_margin is %d; it must not be negative", on->sm_margin);
    REQUIRE(on->threads >= 0, "on.threads is %" PRId64 "; it must not be negative", on->threads);
    REQUIRE(on->parallel_for || !on->pool, "on.pool is given without on.parallel_for");
    REQUIRE(on->workspace || !on->workspace_bytes || planning,
            "on.workspace_bytes is %" PRIu64 ", but on.workspace is null", on->workspace_bytes);
    REQUIRE(!(on->reserved[0] | on->reserved[1]), "on.reserved must be zero");
    return fv_check_aligned("on.", "workspace", on->workspace, WORKSPACE_ALIGNMENT, planning);
}

fovea_status fv_check_zero(const char *name, const void *fields, size_t size, const char *reason) {
    REQUIRE(first_nonzero(fields, size) == size, "%s must be zero %s", name, reason);
    return FOVEA_OK;
}

fovea_status fv_check_aligned(const char *owner, const char *field, const void *array, size_t alignment,
                              bool planning) {
    REQUIRE(planning || !((uintptr_t)array & (alignment - 1)), "%s%s is %p; it must be aligned to %zu bytes",
            owner, field, array, alignment);
    return FOVEA_OK;
}

fovea_status fv_read_batch(int64_t given, const char *name, const fv_view *tensor, bool packed,
                           int32_t *batch) {
    REQUIRE(given >= 0 && given <= MAX_EXTENT, "batch is %" PRId64 "; it must be in [0, %d]", given,
            MAX_EXTENT);
    if (packed) {
        REQUIRE(given || !tensor->shape[TOKEN],
                "batch is 0; with %s packed it must be the number of sequences", name);
    } else {
        REQUIRE(!given || given == tensor->shape[BATCH],
                "batch is %" PRId64 "; without offsets it must be 0 or %s.shape[0], which is %d", given, name,
                tensor->shape[BATCH]);
    }
    *batch = packed ? (int32_t)given : tensor->shape[BATCH];
    return FOVEA_OK;
}

/* Turns `seqs`, which describes a pool, into the sequences that a page table makes of it. */
static fovea_status read_pages(const fovea_page_table *table, const fv_sequences_rule *rule,
                               fv_sequences *seqs) {
    const char *name = rule->name;
    int32_t page_count = seqs->entries, page_size = seqs->capacity;
    int64_t stride = table->stride ? table->stride : table->columns,
            most_columns = MAX_EXTENT / max_i32(page_size, 1);
    REQUIRE(table->rows >= 0 && table->rows <= MAX_EXTENT,
            "%s.pages.rows is %" PRId64 "; it must be in [0, %d]", name, table->rows, MAX_EXTENT);
    REQUIRE(table->columns >= 0 && table->columns <= most_columns,
            "%s.pages.columns is %" PRId64 "; with pages of %d tokens it must be in [0, %" PRId64 "]", name,
            table->columns, page_size, most_columns);
    REQUIRE(stride >= table->columns && stride <= MAX_EXTENT,
            "%s.pages.stride is %" PRId64 "; it must be 0, or from the %" PRId64 " columns to %d", name,
            stride, table->columns, MAX_EXTENT);
    REQUIRE(table->k || (!table->v && (table->rows || table->columns) && !(table->rows && table->columns)),
            "%s.pages.k is null, but the table's other fields are given", name);
    REQUIRE(seqs->slots || table->rows >= rule->batch,
            "%s.pages.rows is %" PRId64 "; without slots it needs a row for each of the %d sequences", name,
            table->rows, rule->batch);
    REQUIRE(page_count || seqs->lengths || !table->columns || !rule->batch,
            "%s.shape[0] is 0, so %s.pages has no page to refer to", rule->tensor_name, name);
    TRY(fv_check_aligned(name, ".pages.k", table->k, sizeof(int32_t), rule->planning));
    TRY(fv_check_aligned(name, ".pages.v", table->v, sizeof(int32_t), rule->planning));

    seqs->entries = (int32_t)table->rows;
    seqs->capacity = page_count ? (int32_t)table->columns * page_size : 0;
    if (!seqs->capacity) return FOVEA_OK; /* no back end has to consider an empty pool or table */
    seqs->k_pages = table->k;
    seqs->v_pages = table->v ? table->v : table->k;
    seqs->page_stride = stride;
    seqs->page_size = page_size;
    seqs->page_count = page_count;
    return FOVEA_OK;
}

fovea_status fv_read_sequences(const fovea_sequences *given, fv_sequences_rule rule, fv_sequences *seqs) {
    const char *name = rule.name;
    const fovea_page_table *table = &given->pages;
    bool paged = table->k || table->v || table->rows || table->columns || table->stride;
    const char *cache_field = given->slots ? "slots" : paged ? "pages" : NULL;
    REQUIRE(!(given->reserved[0] | given->reserved[1]), "%s.reserved must be zero", name);
    REQUIRE(given->max_length >= 0, "%s.max_length is %" PRId64 "; it must not be negative", name,
            given->max_length);
    REQUIRE(!given->starts || rule.takes & TAKES_STARTS, "%s.starts is given; only keys take left padding",
            name);
    REQUIRE(!cache_field || rule.takes & TAKES_CACHE, "%s.%s is given; only a KV cache takes it", name,
            cache_field);
    REQUIRE(!cache_field || !given->offsets, "%s.offsets excludes %s.%s", name, name, cache_field);
    TRY(fv_check_aligned(name, ".offsets", given->offsets, sizeof(int32_t), rule.planning));
    TRY(fv_check_aligned(name, ".lengths", given->lengths, sizeof(int32_t), rule.planning));
    TRY(fv_check_aligned(name, ".starts", given->starts, sizeof(int32_t), rule.planning));
    TRY(fv_check_aligned(name, ".slots", given->slots, sizeof(int32_t), rule.planning));

    *seqs = (fv_sequences){.offsets = given->offsets,
                           .lengths = given->lengths,
                           .starts = given->starts,
                           .slots = given->slots,
                           .entries = rule.tensor->shape[BATCH],
                           .capacity = rule.tensor->shape[TOKEN]};
    if (paged) {
        TRY(read_pages(table, &rule, seqs));
    } else if (given->offsets) {
        REQUIRE(seqs->entries == 1,
                "%s.shape[0] is %d; with %s.offsets the tensor is packed, so it must be 1", rule.tensor_name,
                seqs->entries, name);
    } else if (!given->slots) {
        REQUIRE(seqs->entries == rule.batch, "%s.shape[0] is %d; it must be the number of sequences, %d",
                rule.tensor_name, seqs->entries, rule.batch);
    }
    REQUIRE(seqs->entries || !rule.batch, "%s.slots has no batch entry or page-table row to refer to", name);

    bool hinted = given->max_length && (given->offsets || given->lengths || given->starts);
    seqs->longest = hinted ? (int32_t)min_i64(given->max_length, seqs->capacity) : seqs->capacity;
    return FOVEA_OK;
}
