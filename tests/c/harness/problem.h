/* A declarative attention problem, and the arguments built from it. Zero is every field's default, so
 * a case names only what it is about. Inputs are N(0, 1); whatever no query may read is NaN or -1. */
#ifndef TESTS_PROBLEM_H
#define TESTS_PROBLEM_H

#include "harness/tensor.h"

#define LENGTHS(...) ((const int32_t[]){__VA_ARGS__})

typedef enum {
    FULL,       /* no arrays; becomes PADDED when anything needs lengths */
    PADDED,     /* lengths */
    PACKED,     /* offsets */
    PACKED_USED /* offsets, and lengths that leave rows unused */
} batching;

typedef enum { NO_HINT, TRUE_HINT, LOW_HINT, HIGH_HINT } length_hint;

/* The queries, or the keys, of every sequence. */
typedef struct {
    int length;             /* of each sequence, unless... */
    const int32_t *lengths; /* ...each has its own */
    batching form;
    int spare; /* rows that no sequence uses */
    length_hint hint;
    /* Keys only. */
    int page_size;
    bool two_tables, slots, left_padding;
} side;

typedef enum {
    SEPARATE,
    FUSED_QKV,       /* [tokens, 3, heads, dim]; this and the next need equal queries and keys */
    INTERLEAVED_QKV, /* [tokens, heads, 3, dim] */
    INTERLEAVED_KV,  /* [tokens, heads, 2, dim] */
    BROADCAST_KV,    /* one K and V for the whole batch, with stride 0 */
    V_IN_K           /* V is K's first channels */
} storage;

typedef enum { NO_SCALE, HOST_SCALE, DEVICE_SCALE, HEAD_SCALE, GROUP_SCALE, BLOCK_SCALE } scale_kind;

typedef struct {
    int dtype; /* Q's is bf16, K's is Q's, V's is K's, and the output's is Q's or, for 8 bits, bf16 */
    layout order;
    scale_kind scale;
    int block; /* tokens, for BLOCK_SCALE */
} operand;

typedef enum { NO_RANGES, RANDOM_ENDS, RANDOM_STARTS, RANDOM_RANGES, DOCUMENTS } range_kind;

enum { OVER_BATCH = 1, OVER_QUERIES = 2, OVER_HEADS = 4, OVER_KEYS = 8 };

/* A mask or a bias. */
typedef struct {
    int dtype; /* 0 when there is none */
    layout order;
    int broadcast;    /* OVER_ bits */
    int extra;        /* columns beyond the longest sequence's keys; may be negative */
    int hidden_share; /* percent of the keys that it hides */
    int tile;         /* if not 0, squares this wide are all hidden, all visible, or mixed */
} pattern;

typedef enum { ALL_HEADS, EACH_KV_HEAD, EACH_HEAD } list_heads;

/* Key lists, in no order. A list that has run out of keys ends in -1. */
typedef struct {
    int query_block, key_block; /* 1, and 0 when there are no lists */
    int width;
    list_heads heads; /* that have a list */
    layout order;     /* any with adjacent channels */
    bool counts;
    int broadcast, counts_broadcast; /* OVER_ bits: of the entries and the counts, and of the counts alone */
    int bad_share, repeated_share;   /* percent of the entries */
} list_options;

enum { WANT_DQ = 1, WANT_DK = 2, WANT_DV = 4, WANT_D_BIAS = 8, WANT_D_SINKS = 16 };

/* What only the backward pass reads. */
typedef struct {
    int only; /* WANT_ bits; 0 asks for every gradient that there is */
    layout order, d_out_order;
    bool f32; /* instead of their inputs' types */
    bool d_lse;
} gradient_options;

typedef struct problem {
    int batch, heads, kv_heads, dim, dim_v; /* 1, 1, `heads`, 64 and `dim` */
    side queries, keys;
    operand q, k, v, out;
    storage stored;
    bool q_v;
    bool writable_cache; /* Q, K and V are outputs too, of an append */
    float q_gain;        /* multiplies Q, which sharpens the softmax; 1 */

    uint32_t flags;
    int64_t window_left, window_right, chunk;
    range_kind ranges;
    pattern mask, bias;
    /* With FOVEA_WHOLE_CACHE, `keys` has only the rows of the whole cache as its length, and a page size. */
    list_options lists;
    const struct problem *second; /* a second cache: only its keys, k, v, stored, lists and flags count */
    float scale, softcap;
    bool alibi, sinks;
    double dropout;

    bool no_lse, row_max;
    int splits, sm_margin;
    int first_sequence; /* sequence b holds the values of sequence b + this in any other batch */

    gradient_options gradients;
} problem;

/* With host pointers. Notes the problem for a failure's message. */
fovea_attention_args make_attention(const problem *description);

/* ---- Parts, which the other operations' cases share ---- */

/* The first two axes of a tensor that holds a side, and where its sequences lie. */
typedef struct {
    int64_t entries, rows, longest;
    fovea_sequences seqs;
} arrangement;

int side_length(const side *s, int64_t sequence);
arrangement arrange(const side *s, int batch);
void note_side(const char *name, const side *s, int batch);
void note_operand(const char *name, const operand *o);

/* A scale around `typical`, whose entries are POISON until set_scale gives each its value. */
fovea_scale new_scale(const operand *o, array_role role, double typical, int batch, int64_t tokens,
                      int64_t heads, int64_t groups);
void set_scale(const fovea_scale *scale, uint64_t key, int64_t heads, int64_t sequence, int64_t token);

void add_masks_and_scores(fovea_attention_args *args, const problem *p, int64_t most_queries,
                          int64_t most_keys);
void add_lists(fovea_attention_args *args, const problem *p, uint64_t key);
void note_problem(const problem *p);
void note_second_cache(const problem *p);

#endif
