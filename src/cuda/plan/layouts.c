#include "cuda/plan/layouts.h"

#include "cuda/shared/decoding.h"
#include "cuda/shared/mapping.h"
#include "cuda/shared/tiling.h"

bool fv_rows_are_aligned(const fv_view *view, int64_t alignment) {
    int64_t bytes = dtype_bytes(view->dtype), misfit = (int64_t)((uintptr_t)view->data % ROW_ALIGNMENT);
    for (int axis = BATCH; axis <= HEAD; axis++) misfit |= view->stride[axis] * bytes;
    return (misfit & (alignment - 1)) == 0;
}

/* Whether strides that are not negative are within the copy engine's limits. */
static bool is_mappable(const fv_view *view) {
    int64_t bytes = dtype_bytes(view->dtype), unit = max_i64(offset_unit(view), 1);
    if (view->stride[TOKEN] * bytes > LAP_BYTES || view->stride[HEAD] * bytes >= STRIDE_LIMIT) return false;
    int64_t reach = view->stride[BATCH] * (view->shape[BATCH] - 1) + view->stride[TOKEN] * view->shape[TOKEN];
    return unit * bytes < STRIDE_LIMIT && reach / unit < OFFSET_AXIS;
}

static bool has_adjacent_channels(const fv_view *view) {
    return view->layout == FOVEA_STRIDED && view->stride[CHANNEL] == 1;
}

static bool has_mappable_rows(const fv_view *view, int64_t alignment) {
    int64_t bytes = dtype_bytes(view->dtype);
    for (int axis = BATCH; axis <= HEAD; axis++)
        if (view->stride[axis] < 0) return false;
    return has_adjacent_channels(view) && view->shape[CHANNEL] * bytes % ROW_ALIGNMENT == 0 &&
           fv_rows_are_aligned(view, alignment) && is_mappable(view);
}

bool fv_is_loadable(const fv_view *view) {
    return has_mappable_rows(view, ROW_ALIGNMENT);
}

uint32_t fv_unloadable_operands(const fv_attention *a) {
    const fv_view *operands[OPERAND_COUNT] = {&a->q, &a->k, &a->v, &a->q_v};
    uint32_t unloadable = 0;
    for (int i = 0; i < OPERAND_COUNT; i++)
        if (operands[i]->dtype && !fv_is_loadable(operands[i])) unloadable |= 1u << i;
    return unloadable;
}

bool fv_keys_are_cached(const fv_attention *a) {
    const fv_sequences *kv = &a->kv_seqs, *q = &a->q_seqs;
    if (kv->k_pages || kv->slots || a->features & FEATURE_WHOLE_CACHE) return true;
    /* Key lengths alone describe a dense cache and a padded batch alike. Only the queries tell them apart. */
    bool is_serving_step = q->offsets || q->capacity <= DECODE_ROWS;
    return kv->lengths && !kv->offsets && !q->lengths && is_serving_step;
}

static bool has_whole_pieces(const fv_view *cache, const fv_view *row_scales) {
    if (cache->dtype == FOVEA_F32 || group_channels(cache, row_scales) % PIECE_CHANNELS) return false;
    if (type_is_in(cache->dtype, TYPES_16_BIT)) return true;
    return (cache->layout != FOVEA_STRIDED || cache->stride[CHANNEL] == 1) && piece_alignment(cache) > 1;
}

bool fv_cache_is_decodable(const fv_attention *a) {
    /* The other portable rows for 8-bit caches serve neither feature, nor heads this wide. */
    bool lacks_byte_row =
        (a->features & REQUIRED_FEATURES || max_i32(a->dim, a->dim_v) > 256) && a->v.dtype != a->q.dtype;
    return (a->features & FEATURE_SCALED_CACHE || lacks_byte_row) && type_is_in(a->q.dtype, TYPES_WIDE) &&
           has_whole_pieces(&a->k, &a->k_row_scales) && has_whole_pieces(&a->v, &a->v_row_scales);
}

bool fv_cache_is_gatherable(const fv_attention *a) {
    return offset_unit(&a->k) <= INT32_MAX && offset_unit(&a->v) <= INT32_MAX;
}

static bool is_widenable(const fv_view *cache, const fv_view *scales, const fv_variant *kernel) {
    if (!type_is_in(cache->dtype, TYPES_8_BIT)) return false;
    if (!kernel->row_scales) return !scales->dtype;
    return (!scales->dtype || (scales->dtype == FOVEA_F32 && count_groups(scales) == 1)) &&
           has_mappable_rows(cache, 4);
}

bool fv_cache_is_widenable(const fv_attention *a, const fv_variant *kernel) {
    return type_is_in(a->q.dtype, TYPES_16_BIT) && is_widenable(&a->k, &a->k_row_scales, kernel) &&
           is_widenable(&a->v, &a->v_row_scales, kernel);
}

/* A key's scales must be one float, or one aligned load that has a word for every 128 channels. */
static bool are_unpackable(const fv_attention *a, const fv_view *cache, const fv_view *scales) {
    if (!type_is_in(cache->dtype, a->features & FEATURE_LATENT ? TYPE(FOVEA_E4M3) : TYPES_8_BIT))
        return false;
    if (!scales->dtype) return true;
    /* A unit depends on other keys than a row's own, and may change the last bits of its smallest. */
    if (a->flags & FOVEA_BATCH_INVARIANT) return false;
    bool floats = scales->dtype == FOVEA_F32 && a->q.dtype == FOVEA_BF16; /* their products round */
    if (floats && count_groups(scales) == 1) return true;
    return (floats || scales->dtype == FOVEA_E8M0) && cache->shape[CHANNEL] == 512 &&
           count_groups(scales) * dtype_bytes(scales->dtype) == ROW_ALIGNMENT &&
           scales->stride[CHANNEL] == 1 && fv_rows_are_aligned(scales, ROW_ALIGNMENT);
}

bool fv_cache_is_unpackable(const fv_attention *a) {
    if (fv_unloadable_operands(a) || !are_unpackable(a, &a->v, &a->v_row_scales)) return false;
    if (a->features & FEATURE_LATENT)
        return !a->k_row_scales.dtype && (a->k.dtype == a->q.dtype || a->k.dtype == FOVEA_E4M3);
    return max_i32(a->dim, a->dim_v) > 256 && are_unpackable(a, &a->k, &a->k_row_scales);
}

bool fv_is_loadable_by_keys(const fv_attention *a, const fv_variant *kernel) {
    const fv_sequences *kv = &a->kv_seqs;
    if (kernel->family != FAMILY_HOPPER || kernel->widens || dtype_bytes(a->v.dtype) != 1 ||
        a->v.stride[CHANNEL] == 1)
        return false;
    if (kv->offsets || kv->starts || (kv->v_pages && kv->page_size % kernel->keys)) return false;
    fv_view turned = a->v;
    turned.stride[TOKEN] = a->v.stride[CHANNEL];
    turned.stride[CHANNEL] = a->v.shape[TOKEN] == 1 ? 1 : a->v.stride[TOKEN]; /* a lone key has no stride */
    turned.shape[CHANNEL] = ROW_ALIGNMENT;                                    /* any number of keys will do */
    return turned.stride[TOKEN] != 0 && fv_is_loadable(&turned);
}

uintptr_t fv_end_address(const fv_view *view) {
    int64_t elements = view->shape[CHANNEL];
    for (int axis = BATCH; axis <= HEAD; axis++)
        elements += max_i64((view->shape[axis] - 1) * view->stride[axis], 0);
    return (uintptr_t)view->data + (uintptr_t)(elements * dtype_bytes(view->dtype));
}

bool fv_bias_is_streamable(const fv_attention *a, const fv_variant *kernel) {
    const fv_view *bias = &a->bias;
    /* The loader keeps the offsets between a tile's rows in 32 bits. */
    double reach = 2 * (fabs((double)bias->stride[TOKEN]) * kernel->rows +
                        fabs((double)bias->stride[HEAD]) * (a->group - 1));
    return bias->dtype == a->q.dtype && bias->stride[CHANNEL] == 1 && reach < INT32_MAX / 2;
}

bool fv_bias_is_mappable(const fv_tiled *t) {
    const fv_view *bias = &t->problem.bias;
    for (int axis = BATCH; axis <= HEAD; axis++)
        if (bias->stride[axis] < 0 || 2 * bias->stride[axis] >= STRIDE_LIMIT) return false;
    return t->bias_is_aligned && bias->shape[CHANNEL] > 0 && 64 % t->tiling.pack == 0;
}

bool fv_is_storable(const fv_view *view) {
    bool pairs =
        view->layout == FOVEA_BLOCKED_32 ? view->stride[CHANNEL] % 2 == 0 : view->stride[CHANNEL] == 1;
    return pairs && view->shape[CHANNEL] % 4 == 0 && fv_rows_are_aligned(view, 8);
}

bool fv_is_stageable(const fv_attention *a, const fv_variant *kernel, int32_t pack) {
    int dtype = dtype_bytes(a->q.dtype) == 2 ? a->q.dtype : FOVEA_BF16;
    return kernel->family == FAMILY_HOPPER && !kernel->widens && a->out.dtype == dtype &&
           fv_is_loadable(&a->out) && 16 % pack == 0 && a->group % pack == 0;
}

int64_t fv_make_contiguous(fv_view *view) {
    int64_t elements = view->shape[CHANNEL];
    view->data = NULL;
    view->layout = FOVEA_STRIDED;
    view->stride[CHANNEL] = 1;
    for (int axis = HEAD; axis >= BATCH; axis--) {
        if (view->stride[axis] == 0) view->shape[axis] = 1;
        view->stride[axis] = view->shape[axis] > 1 ? elements : 0;
        elements *= view->shape[axis];
    }
    return elements;
}

int64_t fv_make_loadable(fv_view *view) {
    int32_t bytes = dtype_bytes(view->dtype);
    view->shape[CHANNEL] = (int32_t)round_up(view->shape[CHANNEL], ROW_ALIGNMENT / bytes);
    return fv_make_contiguous(view) * bytes;
}

static bool start_alike(const fv_view *x, const fv_view *y) {
    return x->data == y->data && x->dtype == y->dtype && !memcmp(x->stride, y->stride, sizeof x->stride);
}

static bool are_same_scale(const fv_scale *x, const fv_scale *y) {
    return x->data == y->data && x->value == y->value && x->block == y->block &&
           x->heads_per_entry == y->heads_per_entry && !memcmp(x->stride, y->stride, sizeof x->stride);
}

/* Whether V's real values are those of K's first channels. */
static bool is_v_in_k(const fv_attention *a) {
    int32_t groups = count_groups(&a->k_row_scales);
    return start_alike(&a->k, &a->v) && a->kv_seqs.k_pages == a->kv_seqs.v_pages &&
           are_same_scale(&a->k_scale, &a->v_scale) && start_alike(&a->k_row_scales, &a->v_row_scales) &&
           groups == count_groups(&a->v_row_scales) && (groups == 1 || a->dim == a->dim_v);
}

static void skip_channels(fv_view *view, int32_t count) {
    view->shape[CHANNEL] -= count;
    if (view->data) view->data = (uint8_t *)view->data + (int64_t)count * dtype_bytes(view->dtype);
}

int64_t fv_make_ordered(fv_view *v) {
    int32_t keys = (int32_t)round_up(v->shape[TOKEN], ORDERED_RUN);
    int64_t elements = round_up(keys, PANEL_BYTES); /* a channel starts on a line of the cache */
    v->data = NULL;
    v->layout = LAYOUT_ORDERED;
    v->shape[TOKEN] = keys;
    v->stride[TOKEN] = 1;
    const int axes[] = {CHANNEL, HEAD, BATCH};
    for (size_t i = 0; i < COUNT_OF(axes); i++) {
        if (v->stride[axes[i]] == 0) v->shape[axes[i]] = 1;
        v->stride[axes[i]] = v->shape[axes[i]] > 1 ? elements : 0;
        elements *= v->shape[axes[i]];
    }
    return elements;
}

void fv_separate_latent(fv_attention *a) {
    bool is_all_of_k = a->dim == a->dim_v && is_top_k(a) && type_is_in(a->q.dtype, TYPES_16_BIT);
    if (a->q_v.dtype || a->dim_v <= 256 || !(a->dim > a->dim_v || is_all_of_k) || !is_v_in_k(a)) return;
    uint32_t types = TYPES_16_BIT | (is_all_of_k ? TYPES_NARROW : TYPES_8_BIT);
    if (!type_is_in(a->q.dtype, TYPES_WIDE) || !type_is_in(a->k.dtype, types)) return;
    bool (*is_readable)(const fv_view *) = a->k.dtype == a->q.dtype ? fv_is_loadable : has_adjacent_channels;
    if (!is_readable(&a->q) || !is_readable(&a->k) || !is_readable(&a->v)) return;

    a->features |= FEATURE_LATENT;
    a->q_v = a->q;
    a->q_v.shape[CHANNEL] = a->dim_v;
    a->dim -= a->dim_v;
    skip_channels(&a->q, a->dim_v);
    skip_channels(&a->k, a->dim_v);
    if (!is_all_of_k) return;
    a->k = (fv_view){.stride[CHANNEL] = 1, .shape = {1, 1, 1, 0}, .dtype = a->q.dtype};
    a->k_row_scales = (fv_view){0};
}
