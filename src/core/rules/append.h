/* Where an appended token goes and what is stored there: the one definition for every back end.
 * Whatever the caller's arrays hold, each result stays inside the tensors. */
#ifndef FOVEA_CORE_RULES_APPEND_H
#define FOVEA_CORE_RULES_APPEND_H

#include "core/rules/cache.h"
#include "core/rules/hadamard.h"
#include "core/rules/owner.h"

/* Heads of one token, on their way from one tensor to another. */
typedef struct {
    const fv_view *from, *to;  /* `to` is null when there is nothing to move */
    int64_t source, target;    /* offsets of head 0 */
    const fv_scale *scale;     /* divides the values; may be null */
    int32_t sequence, token;   /* which of its entries */
    int32_t pairs, position;   /* rotated pairs of channels, and their row in cos and sin */
    const fv_view *row_scales; /* null unless `to` is_coded */
    int64_t scales_target;     /* the offset of head 0 in them */
    fv_interval heads;
    const fv_view *mean; /* is subtracted; may be null */
    bool mixes;          /* FOVEA_HADAMARD applies */
    const float *staged; /* null, or what `heads` hold after their smoothing */
} fv_move;

typedef struct {
    fv_place k, v;
    int32_t token; /* counted from the cached sequence's first; -1 for a token that is not stored */
} fv_destination;

/* The most rows that a cached sequence can use, as a span that starts with its left padding. */
INLINE fv_span cache_room(const fv_append *a, int32_t sequence) {
    fv_sequences whole = a->cache_seqs;
    whole.lengths = whole.starts = NULL;
    return find_span(&whole, sequence);
}

INLINE int32_t appended_length(const fv_append *a, int32_t sequence) {
    int32_t room = cache_room(a, sequence).length, used = clamp_i32(a->cache_seqs.lengths[sequence], 0, room);
    return min_i32(used + find_span(&a->new_seqs, sequence).length, room);
}

INLINE fv_destination find_destination(const fv_append *a, fv_owner owner, int64_t row) {
    fv_destination to = {{0, 0}, {0, 0}, -1};
    if (owner.token < 0) return to;
    if (a->destinations) {
        int64_t slot = a->destinations[row];
        if (slot < 0 || slot >= count_rows(&a->k_cache)) return to;
        to.k = to.v = place_of_row(&a->k_cache, slot);
        to.token = 0;
        return to;
    }
    const fv_sequences *cache = &a->cache_seqs;
    fv_span room = cache_room(a, owner.sequence), used = find_span(cache, owner.sequence);
    int32_t token = used.length + owner.token;
    if (used.first + token >= room.first + room.length) return to;
    to.k = find_token(cache, cache->k_pages, used, token);
    to.v = find_token(cache, cache->v_pages, used, token);
    to.token = token;
    return to;
}

INLINE void add_rotation(const fv_append *a, int32_t token, fv_move *move) {
    if (!a->positions) return;
    int32_t last = a->cos.shape[TOKEN] - 1;
    move->pairs = a->cos.shape[CHANNEL];
    move->position = min_i32(clamp_i32(a->positions[move->sequence], 0, last) + token, last);
}

INLINE void add_coding(const fv_view *row_scales, fv_place place, fv_move *move) {
    if (!move->to || !is_coded(move->to, row_scales)) return;
    move->row_scales = row_scales;
    move->scales_target = head_offset(row_scales, place, 0);
}

/* The moves of one of k's rows, and of the same row of v. */
INLINE void plan_token(const fv_append *a, int64_t row, fv_move *k, fv_move *v) {
    fv_owner owner = find_owner(&a->k, &a->new_seqs, a->batch, row);
    fv_destination to = find_destination(a, owner, row);
    fv_move key = {.from = &a->k,
                   .to = to.token >= 0 ? &a->k_cache : NULL,
                   .source = head_offset(&a->k, owner.place, 0),
                   .target = head_offset(&a->k_cache, to.k, 0),
                   .scale = &a->k_scale,
                   .sequence = owner.sequence,
                   .token = to.token,
                   .heads = {0, a->k.shape[HEAD]},
                   .mean = a->k_mean.dtype ? &a->k_mean : NULL,
                   .mixes = a->hadamard.channels != 0};
    fv_move value = {.from = &a->v,
                     .to = to.token >= 0 && a->v.dtype ? &a->v_cache : NULL,
                     .source = head_offset(&a->v, owner.place, 0),
                     .target = head_offset(&a->v_cache, to.v, 0),
                     .scale = &a->v_scale,
                     .sequence = owner.sequence,
                     .token = to.token,
                     .heads = key.heads};
    add_rotation(a, owner.token, &key);
    add_coding(&a->k_row_scales, to.k, &key);
    add_coding(&a->v_row_scales, to.v, &value);
    *k = key;
    *v = value;
}

INLINE fv_move plan_query(const fv_append *a, int64_t row) {
    fv_owner owner = find_owner(&a->q, &a->q_seqs, a->batch, row);
    fv_move move = {.from = &a->q,
                    .to = owner.token >= 0 ? &a->q_out : NULL,
                    .source = head_offset(&a->q, owner.place, 0),
                    .target = head_offset(&a->q_out, owner.place, 0),
                    .sequence = owner.sequence,
                    .heads = {0, a->q.shape[HEAD]},
                    .mixes = a->hadamard.channels != 0};
    add_rotation(a, a->flags & FOVEA_ROTARY_FIXED_QUERY ? 0 : owner.token, &move);
    return move;
}

/* One head of a move. */
typedef struct {
    int64_t source, target;
    float divisor;
    bool verbatim; /* channels that are not rotated keep their bits */
    const float *staged;
} fv_head_move;

INLINE fv_head_move plan_head(const fv_move *move, int32_t head) {
    float divisor = move->scale ? scale_at(move->scale, move->sequence, move->token, head) : 1.0f;
    fv_head_move result = {move->source + head * move->from->stride[HEAD],
                           move->target + head * move->to->stride[HEAD], divisor,
                           divisor == 1 && move->from->dtype == move->to->dtype, NULL};
    if (move->staged) result.staged = move->staged + (head - move->heads.begin) * move->from->shape[CHANNEL];
    return result;
}

INLINE void rotate_pair(float *first, float *second, float cosine, float sine) {
    float x = *first, y = *second;
    *first = x * cosine - y * sine;
    *second = y * cosine + x * sine;
}

/* A head moves in units that can run in any order, also in place: first one for each rotated pair,
 * then one for each other channel. */
INLINE int32_t count_units(const fv_move *move) {
    return move->from->shape[CHANNEL] - move->pairs;
}

INLINE void move_unit(const fv_append *a, const fv_move *move, fv_head_move head, int32_t unit) {
    const fv_view *from = move->from, *to = move->to;
    bool rotated = unit < move->pairs, interleaved = rotated && a->flags & FOVEA_ROTARY_INTERLEAVED;
    int32_t channel = interleaved ? 2 * unit + 1 : unit + move->pairs;
    if (!rotated && head.verbatim) {
        copy_element(to->data, head.target + channel_offset(to, channel), from->data,
                     head.source + channel_offset(from, channel), to->dtype);
        return;
    }
    float value = load_channel(from, head.source, channel);
    if (rotated) {
        int32_t partner = interleaved ? channel - 1 : unit;
        float first = load_channel(from, head.source, partner);
        rotate_pair(&first, &value, load_channel(&a->cos, move->position * a->cos.stride[TOKEN], unit),
                    load_channel(&a->sin, move->position * a->sin.stride[TOKEN], unit));
        store_channel(to, head.target, partner, divide_by_scale(first, head.divisor));
    }
    store_channel(to, head.target, channel, divide_by_scale(value, head.divisor));
}

/* ---- Smoothing: whole heads are staged as floats, mixed there, and then written ---- */

INLINE bool is_smoothed(const fv_move *move) {
    return move->mean || move->mixes;
}

/* A channel after the rotary embedding. */
INLINE float embedded_value(const fv_append *a, const fv_move *move, fv_head_move head, int32_t channel) {
    float value = load_channel(move->from, head.source, channel);
    if (channel < 2 * move->pairs) {
        bool interleaved = a->flags & FOVEA_ROTARY_INTERLEAVED;
        int32_t partner =
            interleaved ? channel ^ 1 : channel + (channel < move->pairs ? move->pairs : -move->pairs);
        int32_t pair = interleaved ? channel / 2 : min_i32(channel, partner);
        float other = load_channel(move->from, head.source, partner);
        float sine = load_channel(&a->sin, move->position * a->sin.stride[TOKEN], pair);
        rotate_pair(&value, &other, load_channel(&a->cos, move->position * a->cos.stride[TOKEN], pair),
                    channel < partner ? sine : -sine);
    }
    return value;
}

/* What is staged for a channel, before the butterflies. */
INLINE float value_to_stage(const fv_append *a, const fv_move *move, int32_t head, int32_t channel) {
    float value = embedded_value(a, move, plan_head(move, head), channel);
    if (move->mean)
        value -= load_channel(move->mean, row_offset(move->mean, move->sequence, 0, head), channel);
    return move->mixes ? value * channel_gain(&a->hadamard, channel) : value;
}

/* A channel as it is to be stored, but for its row's scale. */
INLINE float moved_value(const fv_append *a, const fv_move *move, fv_head_move head, int32_t channel) {
    return divide_by_scale(move->staged ? head.staged[channel] : embedded_value(a, move, head, channel),
                           head.divisor);
}

/* Into a tensor that is not coded. */
INLINE void write_staged(const fv_append *a, const fv_move *move, int32_t head, int32_t channel) {
    fv_head_move planned = plan_head(move, head);
    store_channel(move->to, planned.target, channel, moved_value(a, move, planned, channel));
}

/* ---- Into a cache that is_coded: a group of channels at a time, which is measured and then written ---- */

/* What one of `members` threads does of a group. */
typedef struct {
    int32_t head, group;
    int32_t member, members;
} fv_group_part;

/* The highest signed_rank in the part. */
INLINE uint32_t measure_part(const fv_append *a, const fv_move *move, fv_group_part part) {
    fv_head_move head = plan_head(move, part.head);
    int32_t channels = group_channels(move->to, move->row_scales);
    uint32_t highest = 0;
    for (int32_t c = part.member; c < channels; c += part.members) {
        uint32_t rank = signed_rank(moved_value(a, move, head, part.group * channels + c));
        highest = rank > highest ? rank : highest;
    }
    return highest;
}

/* `rank` is the highest of the whole group. */
INLINE void write_part(const fv_append *a, const fv_move *move, fv_group_part part, uint32_t rank) {
    const fv_view *to = move->to, *scales = move->row_scales;
    fv_head_move head = plan_head(move, part.head);
    float scale = scale_for_rank(to, scales, rank);
    if (part.member == 0)
        store_row_scale(scales, move->scales_target + part.head * scales->stride[HEAD], part.group, scale);
    int32_t bytes = group_channels(to, scales) / byte_channels(to);
    for (int32_t n = part.group * bytes + part.member; n < (part.group + 1) * bytes; n += part.members) {
        float first = moved_value(a, move, head, channel_in_byte(to, n, 0));
        float second = byte_channels(to) == 2 ? moved_value(a, move, head, channel_in_byte(to, n, 1)) : 0;
        store_byte(to, head.target, n, divide_by_scale(first, scale), divide_by_scale(second, scale));
    }
}

#endif
