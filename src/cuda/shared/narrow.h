/* The parameters of the narrow kernels, which decode from a cache of 8 or 4 bits; see kernels/narrow/.
 *
 * A record is what one head of one token has in K or V: its elements, and any scales that lie among them. A
 * span is 32 of its channels. */
#ifndef FOVEA_CUDA_SHARED_NARROW_H
#define FOVEA_CUDA_SHARED_NARROW_H

#include "cuda/shared/direct.h"
#include "cuda/shared/variant.h"

enum { SPAN_CHANNELS = 32, MOST_SPANS = 8, CHUNK_BYTES = 16 };

/* The loops that turn records into operands. Those up to READ_I4 take at most one scale, and adjacent
 * elements that are aligned to 4 bytes. The next three take a scale for each span, and spans that are aligned
 * to 2 bytes and may have gaps between them. */
typedef enum {
    READ_E4M3,
    READ_E5M2,
    READ_I8,
    READ_I4, /* this and READ_I4_SPANS take I4_BIASED too */
    READ_I8_SPANS,
    READ_I4_SPANS,
    READ_E2M1_SPANS,
    READ_NVFP4 /* E2M1 with an E4M3 scale for each 16 channels */
} fv_reader;

/* Some bytes of each row. They are copied with the aligned chunks that cover them. */
typedef struct {
    fv_rows rows;
    int32_t bytes;
    int32_t chunks; /* the most that cover a row */
    /* All `chunks` of a row may be read whole, if the first starts before this address. */
    uintptr_t whole_before;
    uintptr_t end; /* of the last row */
} fv_field;

typedef struct {
    fv_field record;
    fv_field apart; /* the scales; it has no bytes if there are none, or if they are in the record */
    fv_reader reader;
    int32_t spans;
    int32_t elements_at, span_bytes; /* from the record's start to the first span, and from one to the next */
    int32_t scale_at[MOST_SPANS];    /* from the start of the field that has the scales, to each span's */
} fv_records;

typedef struct {
    fv_tiled tiled;
    fv_records k, v;
    fv_divisor page_size;
} fv_narrow;

/* The room for a key in shared memory, in a row of variants.def with this `dim` and `k_type`. An odd number
 * of chunks keeps the keys that are read together in different banks. */
#define SLOT_BYTES(dim, k_type) (((k_type) == ANY_4_BIT ? (dim) / 2 : (dim)) + CHUNK_BYTES)

#endif
