/* Building an append, and its float64 reference. */
#include "harness/append.h"

#include <math.h>
#include <string.h>

#include "harness/check.h"

static fovea_tensor new_tokens(const fovea_attention_args *a, const fovea_tensor *cache, layout order) {
    fovea_tensor t =
        new_tensor(INPUT, a->q.dtype, order, a->q.shape[0], a->q.shape[1], cache->shape[2], cache->shape[3]);
    set_all_normal(&t, 0, 1);
    return t;
}

fovea_append_args make_append(const fovea_attention_args *a, layout order) {
    const fovea_sequences *cache = &a->kv_seqs;
    int64_t batch = sequence_count(a);
    int32_t *before = new_array(batch * 4, OUTPUT);
    for (int64_t b = 0; b < batch; b++) {
        int64_t fresh = sequence_length(&a->q, &a->q_seqs, b), keys = sequence_length(&a->k, cache, b);
        before[b] = cache->lengths[b] - (int32_t)fresh;
        for (int64_t j = keys - fresh; j < keys; j++) {
            for (int64_t h = 0; h < a->k.shape[2]; h++) {
                set_row_to(&a->k, locate(&a->k, cache, cache->pages.k, b, j, h), NAN);
                set_row_to(&a->v, locate(&a->v, cache, v_pages(cache), b, j, h), NAN);
            }
        }
    }
    fovea_append_args append =
        FOVEA_APPEND_ARGS(.k = new_tokens(a, &a->k, order), .k_cache = a->k, .batch = a->batch,
                          .new_seqs = a->q_seqs, .cache_seqs = *cache);
    append.cache_seqs.lengths = before;
    if (a->v.data != a->k.data) {
        append.v = new_tokens(a, &a->v, order);
        append.v_cache = a->v;
    }
    return append;
}

void add_rotary(fovea_append_args *a, int dtype, int64_t positions, int64_t pairs) {
    a->cos = new_tensor(INPUT, dtype, DENSE, 1, positions, 1, pairs);
    a->sin = new_tensor(INPUT, dtype, one_in(4) ? GAPPED : DENSE, 1, positions, 1, pairs);
    for (int64_t position = 0; position < positions; position++) {
        for (int64_t c = 0; c < pairs; c++) {
            double angle = (double)position * pow(100, -(double)c / (double)pairs);
            set(&a->cos, (place){0, position, 0}, c, cos(angle));
            set(&a->sin, (place){0, position, 0}, c, sin(angle));
        }
    }
}

void add_smoothing(fovea_append_args *a, int64_t batch) {
    if (!one_in(3)) a->flags |= FOVEA_HADAMARD;
    if (a->flags & FOVEA_HADAMARD && one_in(3)) return;
    a->k_mean = new_tensor(INPUT, ONE_OF(FOVEA_F32, FOVEA_BF16), ONE_OF(DENSE, GAPPED), one_in(2) ? batch : 1,
                           1, a->k.shape[2], a->k.shape[3]);
    set_all_normal(&a->k_mean, 0, 1);
}

fovea_append_args append_on_device(const fovea_append_args *args) {
    fovea_append_args a = *args;
    a.on.device = settings.device;
    fovea_tensor *tensors[] = {&a.k, &a.v,     &a.k_cache,      &a.v_cache,      &a.cos,   &a.sin,
                               &a.q, &a.q_out, &a.k_row_scales, &a.v_row_scales, &a.k_mean};
    for (int i = 0; i < COUNT_OF(tensors); i++) *tensors[i] = tensor_on_device(*tensors[i]);
    a.new_seqs = sequences_on_device(a.new_seqs);
    a.cache_seqs = sequences_on_device(a.cache_seqs);
    a.q_seqs = sequences_on_device(a.q_seqs);
    a.destinations = on_device(a.destinations);
    a.new_lengths = on_device(a.new_lengths);
    a.positions = on_device(a.positions);
    return a;
}

/* ---- The reference ---- */

enum { NOT_ROTATED = -1 };

void rotate_channels(double *values, int64_t given, int64_t channels) {
    int64_t group = 256;
    while (channels % group) group /= 2;
    for (unsigned c = 0; c < given; c++)
        values[c] *= (__builtin_parity(c % 256 & c % 256 >> 1) ? -1 : 1) / sqrt((double)group);
    double rotated[MAX_CHANNELS] = {0};
    for (int64_t to = 0; to < channels; to++) {
        int64_t first = to - to % group;
        for (int64_t c = first; c < first + group && c < given; c++)
            rotated[to] += values[c] * (1 - 2 * __builtin_parity((unsigned)((c - first) & to)));
    }
    memcpy(values, rotated, (size_t)channels * sizeof(double));
}

/* One row on its way from a tensor to another. */
typedef struct {
    const char *name;
    const fovea_tensor *from, *to;
    place source, destination;
    int64_t position;
    double divisor;
    int64_t sequence;
} transfer;

static void smooth(const fovea_append_args *a, transfer t, double *values, double *slack) {
    int64_t channels = t.from->shape[3];
    double squares = 0;
    for (int64_t c = 0; c < channels; c++) {
        place row = {a->k_mean.shape[0] > 1 ? t.sequence : 0, 0, t.source.head};
        double mean = t.from == &a->k && a->k_mean.dtype ? get(&a->k_mean, row, c) : 0;
        squares += values[c] * values[c] + mean * mean;
        slack[c] += 1e-6 * fabs(mean) + (mean != 0 ? 1e-6 * fabs(values[c]) : 0);
        values[c] -= mean;
    }
    if (!(a->flags & FOVEA_HADAMARD)) return;
    rotate_channels(values, channels, channels);
    for (int64_t c = 0; c < channels; c++) slack[c] = 1e-6 * sqrt(squares);
}

static void compare_transfer(const fovea_append_args *a, transfer t) {
    double values[MAX_CHANNELS], found[MAX_CHANNELS], slack[MAX_CHANNELS];
    int64_t channels = t.from->shape[3], pairs = t.position == NOT_ROTATED ? 0 : a->cos.shape[3];
    get_row(t.from, t.source, values);
    /* A copy or a plain conversion is exact; arithmetic is allowed fp32's error. */
    for (int64_t c = 0; c < channels; c++) slack[c] = t.divisor == 1 ? 0 : 1e-6 * fabs(values[c]);
    for (int64_t c = 0; c < pairs; c++) {
        bool interleaved = a->flags & FOVEA_ROTARY_INTERLEAVED;
        int64_t first = interleaved ? 2 * c : c, second = interleaved ? 2 * c + 1 : c + pairs;
        place row = {0, t.position, 0};
        double x = values[first], y = values[second];
        values[first] = x * get(&a->cos, row, c) - y * get(&a->sin, row, c);
        values[second] = x * get(&a->sin, row, c) + y * get(&a->cos, row, c);
        slack[first] = slack[second] = 1e-6 * (fabs(x) + fabs(y));
    }
    if (t.from != &a->v) smooth(a, t, values, slack);
    fovea_tensor result = tensor_result(*t.to);
    get_row(&result, t.destination, found);
    for (int64_t c = 0; c < channels; c++)
        if (!is_rounding_of(t.to->dtype, found[c], values[c] / t.divisor, slack[c] / t.divisor))
            fail("%s[%d, %d, %d, %d] is %.9g for %.9g", t.name, (int)t.destination.entry,
                 (int)t.destination.token, (int)t.destination.head, (int)c, found[c], values[c] / t.divisor);
    accept_row(t.to, t.destination);
}

static int64_t position_of(const fovea_append_args *a, int64_t sequence, int64_t token) {
    if (!a->cos.dtype) return NOT_ROTATED;
    return (a->positions ? a->positions : a->cache_seqs.lengths)[sequence] + token;
}

/* The rows of the cache that a sequence owns. */
static int64_t capacity(const fovea_append_args *a, int64_t sequence) {
    fovea_sequences whole = a->cache_seqs;
    whole.lengths = whole.starts = NULL;
    return sequence_length(&a->k_cache, &whole, sequence);
}

static void compare_token(const fovea_append_args *a, bool is_key, int64_t b, int64_t token, int64_t head) {
    const fovea_sequences *cache = &a->cache_seqs;
    transfer t =
        is_key ? (transfer){"k_cache", &a->k, &a->k_cache} : (transfer){"v_cache", &a->v, &a->v_cache};
    t.source = locate(t.from, &a->new_seqs, NULL, b, token, head);
    t.sequence = b;
    t.position = is_key ? position_of(a, b, token) : NOT_ROTATED;
    int64_t j = 0;
    if (a->destinations) {
        int64_t row = a->destinations[t.source.entry * a->k.shape[1] + t.source.token];
        if (row < 0 || row >= t.to->shape[0] * t.to->shape[1]) return;
        t.destination = (place){row / t.to->shape[1], row % t.to->shape[1], head};
    } else {
        if (cache->lengths[b] + token >= capacity(a, b)) return;
        j = sequence_length(t.to, cache, b) + token;
        t.destination = locate(t.to, cache, is_key ? cache->pages.k : v_pages(cache), b, j, head);
    }
    t.divisor = scale_factor(&t.to->scale, t.to->shape[2], b, j, head);
    compare_transfer(a, t);
}

static void compare_queries(const fovea_append_args *a, int64_t b) {
    for (int64_t i = 0; i < sequence_length(&a->q, &a->q_seqs, b); i++) {
        int64_t position = position_of(a, b, a->flags & FOVEA_ROTARY_FIXED_QUERY ? 0 : i);
        for (int64_t h = 0; h < a->q.shape[2]; h++) {
            place at = locate(&a->q, &a->q_seqs, NULL, b, i, h);
            compare_transfer(a, (transfer){"q_out", &a->q, &a->q_out, at, at, position, 1});
        }
    }
}

void compare_append(const fovea_append_args *a) {
    int64_t batch = a->new_seqs.offsets ? a->batch : a->k.shape[0];
    for (int64_t b = 0; b < batch; b++) {
        int64_t fresh = sequence_length(&a->k, &a->new_seqs, b);
        for (int64_t token = 0; token < fresh; token++) {
            for (int64_t h = 0; h < a->k.shape[2]; h++) {
                compare_token(a, true, b, token, h);
                if (a->v.dtype) compare_token(a, false, b, token, h);
            }
        }
        if (a->q.dtype) compare_queries(a, b);
        if (!a->new_lengths) continue;
        int32_t found = *(int32_t *)result_of(a->new_lengths + b);
        int64_t length = a->cache_seqs.lengths[b] + fresh;
        if (found != (length < capacity(a, b) ? length : capacity(a, b)))
            fail("new_lengths[%d] is %d", (int)b, found);
        a->new_lengths[b] = found;
    }
}

void check_append(const fovea_append_args *args) {
    fovea_append_args a = append_on_device(args);
    upload_arrays();
    if (!EXPECT_OK(fovea_append(&a))) return;
    download_arrays();
    compare_append(args);
    expect_no_other_writes();
}
