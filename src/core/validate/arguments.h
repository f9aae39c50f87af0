/* Reading the structs that all operations share. Each function checks what the host can see and gives
 * the normalised form. `planning` is set for fovea_attention_plan, whose pointers need not be real. */
#ifndef FOVEA_CORE_VALIDATE_ARGUMENTS_H
#define FOVEA_CORE_VALIDATE_ARGUMENTS_H

#include <inttypes.h>

#include "core/dtypes.h"
#include "core/problem.h"
#include "core/status.h"

/* Returns from the calling function with a message unless `condition` holds. */
#define REQUIRE(condition, ...)                                                \
    do {                                                                       \
        if (!(condition)) return fv_fail(FOVEA_INVALID_ARGUMENT, __VA_ARGS__); \
    } while (0)

static inline bool has_type(const fv_view *view, uint32_t types) {
    return type_is_in(view->dtype, types);
}

/* Whether a cache of one type may stand for values of another. */
static inline bool can_cache(int cache, int values) {
    return cache == values || dtype_bits(cache) < dtype_bits(values);
}

/* Whether a view is absent or has no elements. */
static inline bool is_empty(const fv_view *view) {
    return !view->shape[BATCH] || !view->shape[TOKEN] || !view->shape[HEAD] || !view->shape[CHANNEL];
}

/* Points `*known` at a struct of this version's `size` with the contents of the caller's, which says
 * it has `given` bytes. That is the caller's own unless it is shorter; then it is `storage`. */
fovea_status fv_read_struct(const char *name, const void *caller, uint64_t given, size_t size, void *storage,
                            const void **known);

fovea_status fv_check_flags(const char *operation, uint32_t flags, uint32_t allowed);
fovea_status fv_check_executor(const fovea_executor *on, bool planning);
fovea_status fv_check_zero(const char *name, const void *fields, size_t size, const char *reason);

/* For an optional array that is not a tensor. The message calls it `owner` followed by `field`. */
fovea_status fv_check_aligned(const char *owner, const char *field, const void *array, size_t alignment,
                              bool planning);

/* ---- Tensors ---- */

/* No axis may reach this many elements, so that sums of offsets, even in bytes, cannot overflow. */
#define MAX_REACH ((int64_t)1 << 58)

/* Of a POOL, only the pages that a table names are used. */
enum { INPUT = 0, OUTPUT = 1, OPTIONAL = 2, POOL = 4 };

typedef struct {
    const char *name;
    const fovea_tensor *tensor;
    fv_view *view; /* receives the result */
    uint32_t types, role;
    const fv_view *twin; /* an output that may be exactly this tensor, or null */
} fv_operand;

enum { MAX_OPERANDS = 2 * FOVEA_MAX_PART_GROUPS + 2 };

/* Reads a call's tensors, outputs first, and refuses an output that overlaps itself or plainly
 * overlaps another operand. */
fovea_status fv_read_operands(const fv_operand *operands, size_t count, bool planning);

#define ANY_SIZE (-1)

typedef struct {
    int32_t size[4];     /* or ANY_SIZE */
    const char *meaning; /* the sizes in words */
    bool broadcast;      /* any axis may have size 1 instead */
} fv_shape_rule;

/* An absent view passes. */
fovea_status fv_check_shape(const char *name, const fv_view *view, fv_shape_rule rule);

/* A rule for the batch entries, tokens and heads of `view`, with this many channels. */
static inline fv_shape_rule rows_of(const fv_view *view, int32_t channels, const char *meaning) {
    return (fv_shape_rule){
        {view->shape[BATCH], view->shape[TOKEN], view->shape[HEAD], channels}, meaning, false};
}

/* ---- Scales ---- */

typedef struct {
    int32_t sequences, heads;
    const fv_sequences *seqs;
    int32_t block_multiple;
    bool computed; /* the call writes the entries */
    bool planning;
} fv_scale_rule;

enum { KV_BLOCK_MULTIPLE = 32 };

fovea_status fv_read_scale(const char *name, const fovea_scale *given, fv_scale_rule rule, fv_scale *scale);

/* The factor of a scale that may only be one number; `instead` tells the caller what else to do. */
fovea_status fv_read_factor(const char *name, const fovea_scale *given, const char *instead, float *factor);

/* `scales` was read from `given`, and passes if it is absent. If they are `computed`, none is broadcast. */
fovea_status fv_check_row_scales(const char *name, const fovea_tensor *given, const fv_view *scales,
                                 const fv_view *cache, bool computed);

/* ---- Sequences ---- */

enum { TAKES_STARTS = 1, TAKES_CACHE = 2 /* `slots` and `pages` */ };

typedef struct {
    const char *name, *tensor_name;
    const fv_view *tensor;
    int32_t batch;
    uint32_t takes;
    bool planning;
} fv_sequences_rule;

/* The number of sequences: the caller's `given` if `tensor` is packed, else its batch entries. */
fovea_status fv_read_batch(int64_t given, const char *name, const fv_view *tensor, bool packed,
                           int32_t *batch);

fovea_status fv_read_sequences(const fovea_sequences *given, fv_sequences_rule rule, fv_sequences *seqs);

#endif
