#include "cuda/plan/records.h"

#include "core/rules/cache.h"
#include "cuda/plan/layouts.h"

static int64_t bytes_in(const fv_view *view, int64_t elements) {
    return view->dtype == FOVEA_F32 || type_is_in(view->dtype, TYPES_16_BIT)
               ? elements * dtype_bytes(view->dtype)
               : elements / byte_channels(view);
}

/* See fv_rows. Along the channels, a longer stride than this would not fit any kernel. */
static bool has_small_strides(const fv_view *view) {
    for (int axis = BATCH; axis <= CHANNEL; axis++)
        if (view->stride[axis] < 0) return false;
    return bytes_in(view, view->stride[TOKEN] | view->stride[HEAD]) <= INT32_MAX &&
           view->stride[CHANNEL] <= MAX_DIM;
}

static fv_field field_of(const fv_view *view, int64_t bytes) {
    return (fv_field){.rows = {(uintptr_t)view->data, bytes_in(view, view->stride[BATCH]),
                               (int32_t)bytes_in(view, view->stride[TOKEN]),
                               (int32_t)bytes_in(view, view->stride[HEAD])},
                      .bytes = (int32_t)bytes};
}

/* The largest power of two, up to a chunk, that divides the distance between any two rows. */
static int32_t stride_alignment(const fv_rows *rows) {
    int32_t strides = (int32_t)(rows->entry % CHUNK_BYTES) | rows->token | rows->head | CHUNK_BYTES;
    return strides & -strides;
}

static bool is_aligned(const fv_field *field, int32_t alignment) {
    return stride_alignment(&field->rows) >= alignment && field->rows.start % (uintptr_t)alignment == 0;
}

/* Whole chunks may hold bytes of a neighbour or of a gap, but none past the tensor's end, and each must hold
 * some of its own row. */
static void count_chunks(fv_field *field, const fv_view *view) {
    if (!field->bytes) return;
    int32_t alignment = stride_alignment(&field->rows);
    int32_t least_lead = (int32_t)(field->rows.start % (uintptr_t)alignment);
    field->chunks = ceil_div(least_lead + CHUNK_BYTES - alignment + field->bytes, CHUNK_BYTES);
    uintptr_t last =
        row_address(&field->rows, view->shape[BATCH] - 1, view->shape[TOKEN] - 1, view->shape[HEAD] - 1);
    field->end = last + (uintptr_t)field->bytes;
    if (ceil_div(least_lead + field->bytes, CHUNK_BYTES) == field->chunks)
        field->whole_before = last + (uintptr_t)(field->bytes - field->chunks * CHUNK_BYTES + 1);
}

/* Scales that have the elements' strides, and touch them or lie among them, are copied with them. */
static void absorb_scales(fv_records *r) {
    const fv_rows *elements = &r->record.rows, *scales = &r->apart.rows;
    int64_t distance = (int64_t)(scales->start - elements->start);
    if (scales->entry != elements->entry || scales->token != elements->token ||
        scales->head != elements->head || distance < -r->apart.bytes || distance > r->record.bytes)
        return;
    r->elements_at = (int32_t)max_i64(-distance, 0);
    r->record.rows.start -= (uintptr_t)r->elements_at;
    r->record.bytes = r->elements_at + max_i32(r->record.bytes, (int32_t)distance + r->apart.bytes);
    r->apart.bytes = 0;
    for (int i = 0; i < MOST_SPANS; i++) r->scale_at[i] += r->elements_at + (int32_t)distance;
}

/* Comes before absorb_scales. False if no reader serves. */
static bool choose_reader(fv_records *r, const fv_view *cache, const fv_view *scales) {
    int32_t group = group_channels(cache, scales);
    bool has_words = r->span_bytes == bytes_in(cache, SPAN_CHANNELS) && is_aligned(&r->record, 4);
    bool by_rows = has_words && count_groups(scales) == 1;
    if (cache->dtype == FOVEA_E2M1 && scales->dtype == FOVEA_E4M3 && 2 * group == SPAN_CHANNELS) {
        r->reader = READ_NVFP4;
        return has_words && cache->layout == FOVEA_STRIDED && scales->stride[CHANNEL] == 1 &&
               is_aligned(&r->apart, 2);
    }
    if (type_is_in(cache->dtype, TYPES_FP8)) {
        r->reader = cache->dtype == FOVEA_E4M3 ? READ_E4M3 : READ_E5M2;
        return by_rows;
    }
    if (cache->dtype == FOVEA_E2M1)
        r->reader = READ_E2M1_SPANS;
    else if (cache->dtype == FOVEA_I8)
        r->reader = by_rows ? READ_I8 : READ_I8_SPANS;
    else
        r->reader = by_rows ? READ_I4 : READ_I4_SPANS;
    return group % SPAN_CHANNELS == 0 && r->span_bytes % 2 == 0 && is_aligned(&r->record, 2);
}

static bool describe_records(fv_records *r, const fv_view *cache, const fv_view *scales) {
    int32_t dim = cache->shape[CHANNEL];
    bool is_strided = cache->layout == FOVEA_STRIDED;
    if (!dim || dim % SPAN_CHANNELS || (is_strided && cache->stride[CHANNEL] != 1)) return false;
    if (!has_small_strides(cache) || !has_small_strides(scales)) return false;

    *r = (fv_records){.spans = dim / SPAN_CHANNELS,
                      .span_bytes =
                          (int32_t)bytes_in(cache, is_strided ? SPAN_CHANNELS : cache->stride[CHANNEL])};
    r->record = field_of(cache, (int64_t)(r->spans - 1) * r->span_bytes + bytes_in(cache, SPAN_CHANNELS));
    if (scales->dtype) {
        r->apart =
            field_of(scales, bytes_in(scales, (count_groups(scales) - 1) * scales->stride[CHANNEL] + 1));
        for (int32_t i = 0; i < MOST_SPANS; i++) {
            int32_t group = min_i32(i, r->spans - 1) * SPAN_CHANNELS / group_channels(cache, scales);
            r->scale_at[i] = (int32_t)bytes_in(scales, group * scales->stride[CHANNEL]);
        }
    }
    if (!choose_reader(r, cache, scales)) return false;
    if (scales->dtype) absorb_scales(r);
    count_chunks(&r->record, cache);
    count_chunks(&r->apart, scales);
    return true;
}

static bool records_fit(const fv_view *cache, const fv_view *scales, const fv_variant *kernel) {
    fv_records r;
    return type_is_in(cache->dtype, kernel->k_type == ANY_4_BIT ? TYPES_4_BIT : TYPES_NARROW) &&
           cache->shape[CHANNEL] <= kernel->dim && describe_records(&r, cache, scales) &&
           (r.record.chunks + r.apart.chunks) * CHUNK_BYTES <= SLOT_BYTES(kernel->dim, kernel->k_type);
}

/* F16 would not hold queries of 32 bits exactly. */
bool fv_has_narrow_records(const fv_attention *a, const fv_variant *kernel) {
    return type_is_in(a->q.dtype, TYPES_16_BIT) && records_fit(&a->k, &a->k_row_scales, kernel) &&
           records_fit(&a->v, &a->v_row_scales, kernel) && fv_is_loadable(&a->q);
}

fv_narrow fv_narrow_params(const fv_tiled *t) {
    const fv_attention *a = &t->problem;
    fv_narrow params = {.tiled = *t, .page_size = make_divisor(a->kv_seqs.page_size)};
    describe_records(&params.k, &a->k, &a->k_row_scales);
    describe_records(&params.v, &a->v, &a->v_row_scales);
    return params;
}
