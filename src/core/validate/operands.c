/* Reading tensors and their scales: types, shapes, and the memory that they reach. */
#include <stdio.h>
#include <string.h>

#include "core/rules/cache.h"
#include "core/rules/sequence.h"
#include "core/validate/arguments.h"

enum { AXES = 5 }; /* a blocked layout's channels count as two */

typedef struct {
    int64_t size[AXES], stride[AXES];
} lattice;

/* The bytes that an operand spans. All zero when it has none, or no address. */
typedef struct {
    uintptr_t begin, end;
    bool dense; /* it has no gaps */
} region;

static lattice lattice_of(const fv_view *view) {
    lattice axes = {.size[AXES - 1] = 1};
    for (int axis = BATCH; axis <= CHANNEL; axis++) {
        axes.size[axis] = view->shape[axis];
        axes.stride[axis] = view->stride[axis];
    }
    if (view->layout != FOVEA_STRIDED) {
        axes.size[CHANNEL] = ceil_div(view->shape[CHANNEL], 32);
        axes.size[AXES - 1] = min_i32(view->shape[CHANNEL], 32);
        axes.stride[AXES - 1] = 1;
    }
    return axes;
}

static int64_t magnitude(int64_t stride) {
    return stride < 0 ? -stride : stride;
}

/* Elements are distinct if each axis steps past everything that the finer axes reach. */
static fovea_status check_distinct(const char *name, const lattice *axes) {
    for (int axis = 0; axis < AXES; axis++) {
        if (axes->size[axis] <= 1) continue;
        int64_t step = magnitude(axes->stride[axis]), finer = 0;
        for (int other = 0; other < AXES; other++) {
            int64_t other_step = magnitude(axes->stride[other]);
            if (other != axis && axes->size[other] > 1 && other_step <= step)
                finer += other_step * (axes->size[other] - 1);
        }
        REQUIRE(step > finer,
                "%s.stride[%d] is %" PRId64
                ", so the output may overlap itself; it must step past the %" PRId64
                " elements that the finer axes span",
                name, min_i32(axis, CHANNEL), axes->stride[min_i32(axis, CHANNEL)], finer + 1);
    }
    return FOVEA_OK;
}

/* Checks the memory of a view that has elements. */
static fovea_status find_region(const char *name, const fv_view *view, bool output, region *span) {
    lattice axes = lattice_of(view);
    int64_t below = 0, above = 0, bytes = ceil_div(dtype_bits(view->dtype), 8);
    uint64_t elements = 1; /* may wrap for a broadcast input, which is not dense anyway */
    for (int axis = 0; axis < AXES; axis++) {
        int64_t reach;
        REQUIRE(!__builtin_mul_overflow(axes.stride[axis], axes.size[axis] - 1, &reach) &&
                    reach < MAX_REACH && reach > -MAX_REACH,
                "%s.stride[%d] is %" PRId64 "; over %" PRId64 " elements the offset overflows", name, axis,
                axes.stride[axis], axes.size[axis]);
        below += min_i64(reach, 0);
        above += max_i64(reach, 0);
        elements *= (uint64_t)axes.size[axis];
    }
    if (output) TRY(check_distinct(name, &axes));
    if (!view->data || view->dtype == FOVEA_BIT) return FOVEA_OK;

    int64_t per_byte = byte_channels(view);
    span->begin = (uintptr_t)view->data + (uintptr_t)(below * bytes / per_byte);
    span->end = (uintptr_t)view->data + (uintptr_t)((above + 1) * bytes / per_byte);
    span->dense = elements == (uint64_t)(above - below + 1) && view->layout == FOVEA_STRIDED;
    return FOVEA_OK;
}

static fovea_status refuse_type(const fv_operand *operand) {
    char allowed[96] = "";
    size_t used = 0;
    for (fovea_dtype dtype = FOVEA_F32; fovea_dtype_name(dtype); dtype++) {
        if (!(operand->types & TYPE(dtype))) continue;
        const char *joint = !used ? "" : operand->types >> dtype == 1 ? " or " : ", ";
        used +=
            (size_t)snprintf(allowed + used, sizeof allowed - used, "%s%s", joint, fovea_dtype_name(dtype));
    }
    const char *given = fovea_dtype_name((fovea_dtype)operand->tensor->dtype);
    REQUIRE(given, "%s.dtype is %d, which is not a type; it must be %s", operand->name,
            operand->tensor->dtype, allowed);
    return fv_fail(FOVEA_INVALID_ARGUMENT, "%s.dtype is %s; it must be %s", operand->name, given, allowed);
}

static bool is_unit(const fovea_scale *scale) {
    return !scale->data && !scale->block && (scale->value == 0 || scale->value == 1);
}

static fovea_status check_whole_bytes(const char *name, const fv_view *view) {
    bool folded = view->layout == FOVEA_FOLDED_32;
    REQUIRE(view->shape[CHANNEL] % (folded ? 32 : 2) == 0, "%s.shape[3] is %d; with 4 bits it must be %s",
            name, view->shape[CHANNEL], folded ? "a multiple of 32 in this layout" : "even");
    REQUIRE(folded || view->stride[CHANNEL] == 1, "%s.stride[3] is %" PRId64 "; with 4 bits it must be 1",
            name, view->stride[CHANNEL]);
    for (int axis = BATCH; axis <= (folded ? CHANNEL : HEAD); axis++)
        REQUIRE(view->stride[axis] % 2 == 0, "%s.stride[%d] is %" PRId64 "; with 4 bits it must be even",
                name, axis, view->stride[axis]);
    return FOVEA_OK;
}

static fovea_status read_operand(const fv_operand *operand, bool planning, region *span) {
    const fovea_tensor *tensor = operand->tensor;
    const char *name = operand->name;
    fv_view *view = operand->view;
    *view = (fv_view){0};
    *span = (region){0};
    REQUIRE(!(tensor->reserved[0] | tensor->reserved[1]), "%s.reserved must be zero", name);
    if (!tensor->dtype) {
        REQUIRE(operand->role & OPTIONAL, "%s is required, but its dtype is 0", name);
        REQUIRE(!tensor->data && !tensor->scale.data, "%s has data, but its dtype is 0, which means absent",
                name);
        return FOVEA_OK;
    }
    if (!fovea_dtype_name((fovea_dtype)tensor->dtype) || !(operand->types & TYPE(tensor->dtype)))
        return refuse_type(operand);

    view->data = tensor->data;
    view->dtype = tensor->dtype;
    view->layout = tensor->layout;
    REQUIRE(view->layout == FOVEA_STRIDED ||
                (view->layout == FOVEA_BLOCKED_32 && has_type(view, TYPES_8_BIT)) ||
                (view->layout == FOVEA_FOLDED_32 && has_type(view, TYPES_4_BIT)),
            "%s.layout is %d; it must be FOVEA_STRIDED, FOVEA_BLOCKED_32 for an 8-bit type, or "
            "FOVEA_FOLDED_32 for a 4-bit one",
            name, view->layout);
    REQUIRE(has_type(view, TYPES_NARROW) || is_unit(&tensor->scale),
            "%s.scale is given, but the tensor is %s; only 8-bit types take a scale, and 4-bit ones", name,
            fovea_dtype_name((fovea_dtype)view->dtype));
    for (int axis = BATCH; axis <= CHANNEL; axis++) {
        int64_t size = tensor->shape[axis];
        REQUIRE(size >= 0 && size <= MAX_EXTENT, "%s.shape[%d] is %" PRId64 "; it must be in [0, %d]", name,
                axis, size, MAX_EXTENT);
        view->shape[axis] = (int32_t)size;
        view->stride[axis] = size > 1 ? tensor->stride[axis] : 0;
    }
    if (is_empty(view)) {
        memset(view->stride, 0, sizeof view->stride); /* unchecked, so no row offset may use them */
        return FOVEA_OK;
    }
    REQUIRE(view->dtype != FOVEA_BIT || view->shape[CHANNEL] == 1 || view->stride[CHANNEL] == 1,
            "%s.stride[3] is %" PRId64 "; for bits it must be 1", name, view->stride[CHANNEL]);
    if (has_type(view, TYPES_4_BIT)) TRY(check_whole_bytes(name, view));
    REQUIRE(view->data || planning, "%s.data is null, but the tensor has elements", name);
    TRY(fv_check_aligned(name, ".data", view->data, (size_t)ceil_div(dtype_bits(view->dtype), 8), false));
    return find_region(name, view, operand->role & OUTPUT, span);
}

/* Only certain overlap counts. Views with gaps may interleave, as the parts of a fused tensor do, and so
 * may the used pages of two pools. */
static fovea_status check_apart(const fv_operand *output, region written, const fv_operand *other,
                                region span) {
    if (written.end <= span.begin || span.end <= written.begin) return FOVEA_OK;
    bool may_interleave = !written.dense || !span.dense || (output->role & other->role & POOL);
    if (may_interleave && output->view->data != other->view->data) return FOVEA_OK;
    REQUIRE(other->twin == output->view, "%s overlaps %s at %p; an output needs memory of its own",
            output->name, other->name, output->view->data);
    REQUIRE(!memcmp(output->view, other->view, sizeof(fv_view)),
            "%s overlaps %s at %p; to share memory they must have the same address, type, shape and strides",
            output->name, other->name, output->view->data);
    return FOVEA_OK;
}

fovea_status fv_read_operands(const fv_operand *operands, size_t count, bool planning) {
    region spans[MAX_OPERANDS];
    for (size_t i = 0; i < count; i++) {
        TRY(read_operand(&operands[i], planning, &spans[i]));
        if (!spans[i].end) continue;
        for (size_t earlier = 0; earlier < i && operands[earlier].role & OUTPUT; earlier++)
            TRY(check_apart(&operands[earlier], spans[earlier], &operands[i], spans[i]));
    }
    return FOVEA_OK;
}

fovea_status fv_check_shape(const char *name, const fv_view *view, fv_shape_rule rule) {
    if (!view->dtype) return FOVEA_OK;
    for (int axis = BATCH; axis <= CHANNEL; axis++) {
        int32_t size = view->shape[axis], wanted = rule.size[axis];
        REQUIRE(size == wanted || wanted == ANY_SIZE || (size == 1 && rule.broadcast),
                "%s.shape[%d] is %d; it must be %d%s, for a shape of %s", name, axis, size, wanted,
                rule.broadcast && wanted != 1 ? " or 1" : "", rule.meaning);
    }
    return FOVEA_OK;
}

fovea_status fv_check_row_scales(const char *name, const fovea_tensor *given, const fv_view *scales,
                                 const fv_view *cache, bool computed) {
    if (!scales->dtype) return FOVEA_OK;
    REQUIRE(has_type(cache, TYPES_NARROW), "%s is given; only a cache of 8 or 4 bits takes it", name);
    REQUIRE(is_unit(&given->scale) && scales->layout == FOVEA_STRIDED,
            "%s has a scale or a layout; row scales take neither", name);
    fv_shape_rule rule = rows_of(cache, ANY_SIZE, "[entries, rows, kv_heads, groups], as in the cache");
    rule.broadcast = !computed;
    TRY(fv_check_shape(name, scales, rule));
    int32_t groups = scales->shape[CHANNEL], channels = cache->shape[CHANNEL];
    REQUIRE(groups && channels % groups == 0, "%s.shape[3] is %d; it must divide the %d channels", name,
            groups, channels);
    int32_t together = cache->layout == FOVEA_FOLDED_32 ? 32 : byte_channels(cache);
    REQUIRE(channels / groups % together == 0,
            "%s.shape[3] is %d, for %d channels; a group must fill whole bytes, so have a multiple of %d",
            name, groups, channels, together);
    return FOVEA_OK;
}

static fovea_status read_scale_value(const char *name, const fovea_scale *given, float *value) {
    REQUIRE(isfinite(given->value) && given->value >= 0, "%s.value is %g; it must be finite and not negative",
            name, (double)given->value);
    REQUIRE(given->data ||
                (!given->block && (uint64_t)(given->shape[0] | given->shape[1] | given->shape[2]) <= 1),
            "%s.data is null, but its block or shape is given", name);
    *value = given->value == 0 ? 1 : given->value;
    return FOVEA_OK;
}

fovea_status fv_read_factor(const char *name, const fovea_scale *given, const char *instead, float *factor) {
    if (given->data) return fv_fail(FOVEA_UNSUPPORTED, "%s.data is not supported; %s", name, instead);
    return read_scale_value(name, given, factor);
}

static fovea_status check_packed_entries(const char *name, const fovea_scale *given, fv_scale_rule rule) {
    REQUIRE(rule.seqs->offsets && given->block,
            "%s.shape[0] is FOVEA_PACKED_SCALE, which needs a packed tensor and a block that is not 0", name);
    int64_t needed = (int64_t)rule.sequences + rule.seqs->capacity / given->block;
    REQUIRE(given->shape[TOKEN] >= needed,
            "%s.shape[1] is %" PRId64
            "; %d packed sequences of %d tokens in all, in blocks of %d, need %" PRId64,
            name, given->shape[TOKEN], rule.sequences, rule.seqs->capacity, given->block, needed);
    return FOVEA_OK;
}

fovea_status fv_read_scale(const char *name, const fovea_scale *given, fv_scale_rule rule, fv_scale *scale) {
    *scale = (fv_scale){.data = given->data, .blocks = 1, .heads_per_entry = max_i32(rule.heads, 1)};
    if (!given->data && !rule.sequences) { /* an empty batch has no entries to point at */
        scale->value = 1;
        return FOVEA_OK;
    }
    TRY(read_scale_value(name, given, &scale->value));
    if (!given->data) return FOVEA_OK;

    fv_view entries = {.data = given->data, .shape[CHANNEL] = 1, .dtype = FOVEA_F32};
    for (int axis = BATCH; axis <= HEAD; axis++) {
        int64_t size = axis == BATCH && given->shape[BATCH] == FOVEA_PACKED_SCALE ? 1 : given->shape[axis];
        REQUIRE(size >= 0 && size <= MAX_EXTENT, "%s.shape[%d] is %" PRId64 "; it must be in [0, %d]", name,
                axis, size, MAX_EXTENT);
        entries.shape[axis] = max_i32((int32_t)size, 1);
        entries.stride[axis] = scale->stride[axis] = size > 1 ? given->stride[axis] : 0;
    }
    int32_t sequences = entries.shape[BATCH], blocks = entries.shape[TOKEN], heads = entries.shape[HEAD];
    REQUIRE(sequences == 1 || sequences == rule.sequences,
            "%s.shape[0] is %d; it must be 1 or the number of sequences, %d", name, sequences,
            rule.sequences);
    REQUIRE(rule.heads % heads == 0, "%s.shape[2] is %d; it must divide the %d heads", name, heads,
            rule.heads);
    REQUIRE(given->block >= 0 && given->block % rule.block_multiple == 0,
            "%s.block is %d; it must be 0 or a positive multiple of %d", name, given->block,
            rule.block_multiple);
    if (given->shape[BATCH] == FOVEA_PACKED_SCALE) {
        TRY(check_packed_entries(name, given, rule));
        scale->offsets = rule.seqs->offsets;
    }
    if (blocks > 1) {
        REQUIRE(given->block, "%s.shape[1] is %d, but %s.block is 0, which means one block", name, blocks,
                name);
        REQUIRE(!lengths_are_static(rule.seqs) || (int64_t)blocks * given->block >= rule.seqs->capacity,
                "%s.shape[1] is %d; %d tokens in blocks of %d need %d", name, blocks, rule.seqs->capacity,
                given->block, ceil_div(rule.seqs->capacity, given->block));
        scale->block = min_i32(given->block, MAX_EXTENT + 1);
        scale->blocks = blocks;
    }
    scale->heads_per_entry = max_i32(rule.heads / heads, 1);
    TRY(fv_check_aligned(name, ".data", given->data, sizeof(float), rule.planning));
    return find_region(name, &entries, rule.computed, &(region){0});
}
