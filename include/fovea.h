/* Fovea: fused attention for NVIDIA GPUs and any CPU.
 *
 *     fovea_attention_args args = FOVEA_ATTENTION_ARGS(
 *         .q = fovea_contiguous(q, FOVEA_BF16, batch, queries, heads, dim),
 *         .k = fovea_contiguous(k, FOVEA_BF16, batch, keys, kv_heads, dim),
 *         .v = fovea_contiguous(v, FOVEA_BF16, batch, keys, kv_heads, dim),
 *         .out = fovea_contiguous(out, FOVEA_BF16, batch, queries, heads, dim));
 *     if (fovea_attention(&args) != FOVEA_OK) puts(fovea_last_error());
 *
 * Defaults. Zero is the default of every field. A tensor whose `dtype` is zero is absent.
 *
 * Memory. Every array is in the memory of the device that the call names. Argument structs are in
 * host memory and may be reused as soon as the call returns. A GPU call only enqueues work on its
 * stream: it never synchronises or reads device memory, so it can be captured in a CUDA graph.
 *
 * Errors. What the host can see is checked before anything is written. Lengths, offsets and page
 * numbers are always checked on the CPU, and on a GPU under FOVEA_CHECK; otherwise kernels bound
 * them, so a wrong one gives a wrong result but no access outside the given tensors. The library
 * never prints, exits or aborts, and may be called from any number of threads.
 *
 * Compatibility. Structs that start with `size` grow only at the end. A shorter one, from an older
 * header, is read as if zeros followed; a longer one is accepted if its unknown tail is zero. Other
 * structs never change size, and their `reserved` fields must be zero. Constants keep their values.
 */
#ifndef FOVEA_H
#define FOVEA_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define FOVEA_VERSION_MAJOR 0
#define FOVEA_VERSION_MINOR 2
#define FOVEA_VERSION_PATCH 0

#if defined(__GNUC__)
#define FOVEA_API __attribute__((visibility("default")))
#else
#define FOVEA_API
#endif

/* The linked library's version, as "major.minor.patch". */
FOVEA_API const char *fovea_version(void);

/* ---- Status ---- */

typedef enum fovea_status {
    FOVEA_OK = 0,
    FOVEA_INVALID_ARGUMENT = 1, /* the caller's mistake */
    FOVEA_UNSUPPORTED = 2,      /* a meaningful call that this device or build cannot serve */
    FOVEA_NO_DEVICE = 3,        /* no such GPU, no usable driver, or a build without GPU kernels */
    FOVEA_DRIVER_ERROR = 4,
    FOVEA_OUT_OF_MEMORY = 5
} fovea_status;

/* A few words for a status, such as "invalid argument". */
FOVEA_API const char *fovea_status_name(fovea_status status);

/* Why this thread's latest failed call failed: the argument, its value and the rule. Never null;
 * valid until the thread's next call into the library. */
FOVEA_API const char *fovea_last_error(void);

/* ---- Tensors ---- */

typedef enum fovea_dtype {
    FOVEA_F32 = 1,
    FOVEA_F16 = 2,
    FOVEA_BF16 = 3,
    FOVEA_E4M3 = 4, /* FP8 without infinities; the largest value is 448 */
    FOVEA_E5M2 = 5, /* FP8; the largest finite value is 57344 */
    FOVEA_I8 = 6,
    FOVEA_I32 = 7,
    FOVEA_BOOL = 8, /* one byte; anything but zero is true */
    FOVEA_BIT = 9,  /* element e is bit e % 8 of byte e / 8; strides count bits, and the last is 1 */

    /* For caches. Element e is in byte e / 2, in the low half if e is even. Strides count elements; a row
     * starts on a byte and has an even number of adjacent channels, or the layout FOVEA_FOLDED_32. */
    FOVEA_I4 = 10,        /* -8 to 7, in two's complement */
    FOVEA_I4_BIASED = 11, /* the same values, stored plus 8 */
    FOVEA_E2M1 = 12,      /* FP4; the largest value is 6 */

    FOVEA_E8M0 = 13 /* for row scales: byte b is 2^(b - 127), and 255 is NaN */
} fovea_dtype;

/* "f32", "bf16", "e4m3" and so on; null for a value that is not a type. */
FOVEA_API const char *fovea_dtype_name(fovea_dtype dtype);

typedef enum fovea_layout {
    FOVEA_STRIDED = 0,    /* channel c is at c * stride[3] */
    FOVEA_BLOCKED_32 = 1, /* channel c is at c / 32 * stride[3] + c % 32; 8-bit types only */
    /* Channel c is at c / 32 * stride[3] + c % 16 * 2 + c / 16 % 2, so c and c + 16 share a byte; 4-bit types
     * only, in whole blocks of 32. */
    FOVEA_FOLDED_32 = 2
} fovea_layout;

/* A factor for each token of a tensor: `value` times an optional entry of `data`. Token t of
 * sequence b, counted from the sequence's first token, takes in head h the entry
 * [b, t / block, h / (heads / shape[2])]. Factors are finite and not negative.
 *
 * In a packed tensor, a sequence that outgrows shape[1] takes its last block's entries for the rest.
 * The entries may be packed as well, so that their number is linear in the tokens: with shape[0] =
 * FOVEA_PACKED_SCALE, sequence b's blocks start at offsets[b] / block + b, and shape[1] is at least
 * tokens / block + batch. */
#define FOVEA_PACKED_SCALE (-1)

typedef struct fovea_scale {
    float *data;
    float value;       /* 0 means 1 */
    int32_t block;     /* tokens that share an entry; 0 means all. For K and V, a multiple of 32 */
    int64_t shape[3];  /* [sequences, blocks, heads]; an axis of size 0 or 1 is broadcast */
    int64_t stride[3]; /* in elements */
} fovea_scale;

/* A view of memory. Every tensor has the axes [batch, token, head, channel], whatever their order
 * in memory: heads-first, sequence-major and fused QKV layouts differ only in their strides. */
typedef struct fovea_tensor {
    void *data;     /* aligned to one element; may be null when there are no elements */
    int32_t dtype;  /* a fovea_dtype */
    int32_t layout; /* a fovea_layout */
    int64_t shape[4];
    int64_t stride[4]; /* in elements; may be negative, or zero in an input */
    fovea_scale scale; /* 8 and 4 bits only: the real value is the stored one times this */
    uint64_t reserved[2];
} fovea_tensor;

/* A tensor stored in the order of its axes, without gaps. */
FOVEA_API fovea_tensor fovea_contiguous(const void *data, fovea_dtype dtype, int64_t batch, int64_t tokens,
                                        int64_t heads, int64_t channels);

/* Makes K and V pools of pages, [pages, tokens per page, heads, channels], of any page size.
 * Row r of a sequence is row r % size of page k[sequence * stride + r / size]. Entries that no
 * query can reach are not used and may hold anything. */
typedef struct fovea_page_table {
    const int32_t *k;
    const int32_t *v; /* V's own table, of the same shape; null means that `k` serves both */
    int64_t rows, columns;
    int64_t stride; /* in elements; 0 means `columns` */
} fovea_page_table;

/* Where each sequence of a batch lies in a tensor. By default sequence b is all of batch entry b.
 * Queries and new tokens take only `offsets`, `lengths` and `max_length`. */
typedef struct fovea_sequences {
    /* [batch + 1]. The tensor is packed, [1, tokens, heads, channels], and sequence b owns its rows
     * offsets[b] to offsets[b + 1]. Excludes `slots` and `pages`. */
    const int32_t *offsets;
    const int32_t *lengths; /* [batch]. How many of its rows a sequence uses, left padding included */
    const int32_t *starts;  /* [batch]. Left padding: rows before the sequence's first token */
    const int32_t *slots;   /* [batch]. Which batch entry, or row of the page table, it owns */
    fovea_page_table pages;
    int64_t max_length; /* a hint for planning; a wrong one can cost speed, never correctness */
    uint64_t reserved[2];
} fovea_sequences;

/* ---- Devices ---- */

#define FOVEA_CPU 0
#define FOVEA_CUDA(ordinal) (1 + (ordinal))

/* A thread pool's entry: calls task(closure, i) once for each i in [0, count), in any order and on
 * any threads, and returns when all have finished. */
typedef void (*fovea_parallel_for)(void *pool, void (*task)(void *closure, int64_t index), void *closure,
                                   int64_t count);

/* Where a call runs, and with what. */
typedef struct fovea_executor {
    int32_t device;    /* FOVEA_CPU or FOVEA_CUDA(ordinal) */
    int32_t sm_margin; /* GPU: multiprocessors that attention leaves free for other streams */
    /* GPU: a CUstream or cudaStream_t. The call uses the stream's context, and leaves the thread's
     * current one as it was. A default stream is that of the current context if that is on `device`, and
     * otherwise that of the device's primary context. */
    void *stream;
    /* Scratch memory aligned to 16 bytes, with any contents, that no concurrent call uses. If it is
     * null the library allocates: on a GPU, in stream order. */
    void *workspace;
    uint64_t workspace_bytes;
    fovea_parallel_for parallel_for; /* CPU: the caller's thread pool, if it has one */
    void *pool;                      /* its first argument */
    int64_t threads;                 /* CPU: how many threads to use; 0 means all */
    uint64_t reserved[2];
} fovea_executor;

typedef struct fovea_device_info {
    uint64_t size; /* set by the caller to sizeof(fovea_device_info) */
    char name[128];
    char architecture[32]; /* such as "sm_90" or "avx512" */
    int64_t processors;    /* multiprocessors, or threads */
    uint64_t memory_bytes;
} fovea_device_info;

/* Devices are numbered from 0, the CPU, so the count is at least 1. */
FOVEA_API int32_t fovea_device_count(void);

/* Describes a device. For a GPU that cannot be used it fails, and the message says why. */
FOVEA_API fovea_status fovea_device_describe(int32_t device, fovea_device_info *info);

/* The name of the index-th kernel in this build, or null past the last. */
FOVEA_API const char *fovea_kernel_name(int32_t index);

/* Enough to use a GPU without a CUDA header. Memory is aligned to 256 bytes. fovea_copy moves bytes
 * in any direction between the host and `device` on the default stream, and waits for them. */
FOVEA_API fovea_status fovea_allocate(int32_t device, uint64_t bytes, void **memory);
FOVEA_API fovea_status fovea_free(int32_t device, void *memory);
FOVEA_API fovea_status fovea_copy(int32_t device, void *to, const void *from, uint64_t bytes);
FOVEA_API fovea_status fovea_synchronize(int32_t device, void *stream);

/* ---- Flags ---- */

enum fovea_flags {
    /* Any operation: synchronise, read lengths, offsets and page numbers, and name a wrong one. */
    FOVEA_CHECK = 1 << 0,

    /* Attention. */
    FOVEA_CAUSAL = 1 << 1,
    FOVEA_TOP_LEFT = 1 << 2,         /* query i stands at position i, not at i + keys - queries */
    FOVEA_HAS_SCALE = 1 << 3,        /* `scale` is given, even if it is zero */
    FOVEA_HAS_WINDOW_LEFT = 1 << 4,  /* likewise `window_left` */
    FOVEA_HAS_WINDOW_RIGHT = 1 << 5, /* likewise `window_right` */
    FOVEA_TREE_MASK = 1 << 6,       /* `mask` covers only the last `queries` keys; earlier ones are visible */
    FOVEA_KEEP_PADDING = 1 << 7,    /* leave output rows outside every sequence as they are */
    FOVEA_BATCH_INVARIANT = 1 << 8, /* a sequence's bits do not depend on the rest of the batch */
    FOVEA_PORTABLE = 1 << 9,        /* GPU: use the kernels that serve every architecture */

    /* Append. */
    FOVEA_ROTARY_INTERLEAVED = 1 << 10, /* rotate channels (2c, 2c + 1), not (c, c + pairs) */
    FOVEA_ROTARY_FIXED_QUERY = 1 << 11, /* every query takes the position of the first new token */

    /* Quantize and append: rotate Q's and K's channels alike, which keeps q . k and spreads a large channel
     * over all. Channels are mixed in groups of the largest power of two, up to 256, that divides dim. */
    FOVEA_HADAMARD = 1 << 12,

    /* Attention: make e4m3 weights with an exponential, never with its faster piecewise linear stand-in. */
    FOVEA_EXACT_EXP = 1 << 13,

    /* Attention: key lists name rows of the whole cache. Every sequence then has all rows of `k` as its keys,
     * and key j is row j % k.shape[1] of entry j / k.shape[1]. Such a key has no position, so `kv_seqs` must
     * be zero, and there is no other rule of visibility, no ALiBi, bias or dropout, and no scale for each
     * block of keys. */
    FOVEA_WHOLE_CACHE = 1 << 14,

    /* Attention: `lse` is that of the keys alone, and -inf in a row that sees none. `out` still has the sink.
     */
    FOVEA_LSE_WITHOUT_SINK = 1 << 15
};

/* Fills an argument struct from designated initialisers and sets its size. */
#ifdef __cplusplus
#define FOVEA_ARGS(type, ...) (type{.size = sizeof(type), __VA_ARGS__})
#else
#define FOVEA_ARGS(type, ...) ((type){.size = sizeof(type), __VA_ARGS__})
#endif

/* ---- Append: write new keys and values into a cache ---- */

typedef struct fovea_append_args {
    uint32_t size;
    uint32_t flags;
    fovea_executor on;

    fovea_tensor k, v; /* the new tokens */
    /* Of the new tokens' type, or a narrower one. With 8 or 4 bits, values are divided by the cache's
     * scales, rounded to nearest even and saturated. Omit `v` and `v_cache` when V is a view of K. */
    fovea_tensor k_cache, v_cache;

    int64_t batch; /* the number of sequences; needed only when the new tokens are packed */
    fovea_sequences new_seqs;
    /* New token t of sequence b goes to that sequence's row cache_seqs.lengths[b] + t. A token that
     * does not fit is an error where contents are checked, and is dropped elsewhere. */
    fovea_sequences cache_seqs;
    /* Instead of `cache_seqs`: one destination for each of k's shape[0] * shape[1] rows, as
     * entry * k_cache.shape[1] + row. A negative one skips its token. */
    const int64_t *destinations;
    int32_t *new_lengths; /* [batch], optional: the lengths afterwards. May be cache_seqs.lengths */

    /* Rotary embedding, [1, positions, 1, pairs], of the first 2 * pairs channels of `k` and `q`.
     * Token t of sequence b has position positions[b] + t; the default is cache_seqs.lengths. */
    fovea_tensor cos, sin;
    const int32_t *positions;
    fovea_tensor q, q_out; /* optional; `q_out` may be `q`. With 8 bits they share a type and a scale */
    fovea_sequences q_seqs;

    /* Optional, as in fovea_attention_args but not broadcast. The entries of the new rows are computed: a
     * group's largest magnitude, over the type's largest value and the cache's `scale`. For 4-bit integers
     * it is the value of that magnitude over -8. An e8m0 entry has no sign, and is rounded up. A group that
     * holds NaN or an infinity gets NaN. */
    fovea_tensor k_row_scales, v_row_scales;

    /* Smoothing, which keeps a narrow cache accurate. After the rotary embedding `k_mean` is subtracted from
     * `k`, and then FOVEA_HADAMARD rotates `k` and `q`. Each is optional, and needs `v`, and tokens of 16 or
     * 32 bits. All keys of a sequence must get the same. The mean lowers all scores of a row by
     * scale * (q . mean), which changes lse, row_max and the effect of a sink or a softcap, and nothing else.
     */
    fovea_tensor k_mean; /* f32, f16 or bf16 [sequences, 1, kv_heads, dim]; any axis may be broadcast */
} fovea_append_args;

#define FOVEA_APPEND_ARGS(...) FOVEA_ARGS(fovea_append_args, __VA_ARGS__)

/* Needs no workspace. */
FOVEA_API fovea_status fovea_append(const fovea_append_args *args);

/* ---- Attention ----
 *
 * In a sequence of Lq queries and Lk keys, query i stands at position p = i + Lk - Lq. Query head h
 * reads KV head h / (heads / kv_heads). Key j is visible if every rule in use allows it, and scores
 *
 *     x = scale * (q . k + q_v . v)
 *     x = softcap * tanh(x / softcap)
 *     x = x - alibi_slope * |p - j| + bias
 *
 *     sum = exp(sink) + sum of exp(x)    out = out_scale * (sum of exp(x) * v) / sum    lse = ln(sum)
 *
 * A row with no visible key has out = 0, lse = its sink or -inf, and row_max = -inf. Padding rows
 * get 0, -inf and -inf. Rows of K and V that length, causality, window or chunk hide from the whole
 * sequence may hold anything, NaN included. The same call gives the same bits.
 */

/* Sparse attention: the keys that each query, or each block of queries, may see. Query i of a sequence has
 * list i / query_block, and an entry e of it names keys e * key_block to (e + 1) * key_block - 1. A key is
 * visible if it is named and every other rule allows it. Entries come in any order; one that is negative or
 * past the keys is skipped, and one that is repeated counts each time. A row of K and V that no list of its
 * sequence names may hold anything, and so may a page number that only such rows use.
 *
 * Lists are packed when `q` is. With a query_block of 1 they then have a row for each row of `q`. Otherwise
 * sequence b's lists start at offsets[b] / query_block + b, and there are at least tokens / query_block +
 * batch of them. */
typedef struct fovea_key_lists {
    /* i32 [batch, ceil(queries / query_block), 1 or kv_heads or heads, n], with a last stride of 1. Any of
     * the first three axes is broadcast if it has size 1. */
    fovea_tensor entries;
    /* i32 [batch, ceil(queries / query_block), the heads of `entries`, 1], optional and broadcast likewise:
     * only this many entries of a list count, from its first. A count is clamped to [0, n]. */
    fovea_tensor counts;
    int64_t query_block, key_block; /* 0 means 1 */
    uint64_t reserved[2];
} fovea_key_lists;

/* More keys and values that join the same softmax. They have the heads and channels of the first, and may
 * differ in all else. Only their own sequences and lists say which of them are visible: the call's other
 * rules of visibility, its ALiBi and its bias are about the first cache. `scale`, `softcap` and `q_v` apply
 * to both. There is no dropout. The fields are as in fovea_attention_args. */
typedef struct fovea_second_cache {
    uint32_t size;
    uint32_t flags; /* FOVEA_WHOLE_CACHE, for these lists */
    fovea_tensor k, v;
    fovea_tensor k_row_scales, v_row_scales;
    fovea_sequences kv_seqs;
    fovea_key_lists key_lists;
} fovea_second_cache;

#define FOVEA_SECOND_CACHE(...) FOVEA_ARGS(fovea_second_cache, __VA_ARGS__)

typedef struct fovea_attention_args {
    uint32_t size;
    uint32_t flags;
    fovea_executor on;

    /* Q, K and V share a floating-point type; or Q and K are i8 and V any 8-bit type; or Q has 16 or
     * 32 bits, and K and V each have Q's type or a narrower one. `out` is f32, f16, bf16 or 8-bit,
     * whatever the inputs. */
    fovea_tensor q;   /* [batch, queries, heads, dim] */
    fovea_tensor k;   /* [batch, keys, kv_heads, dim] */
    fovea_tensor v;   /* [batch, keys, kv_heads, dim_v] */
    fovea_tensor out; /* [batch, queries, heads, dim_v] */

    fovea_tensor lse;     /* f32 [batch, queries, heads, 1], optional: natural logarithm of the sum */
    fovea_tensor row_max; /* f32 [batch, queries, heads, 1], optional: the largest visible score */

    int64_t batch; /* the number of sequences; needed only when the queries are packed */
    fovea_sequences q_seqs, kv_seqs;

    /* Visibility. Tensors here and under "Scores" have a row for each row of `q`, so they are packed
     * when `q` is. Any axis of size 1 is broadcast. Keys past the last column are hidden; where
     * shapes alone give the number of keys, too few columns are an error. */
    int64_t window_left, window_right; /* p - window_left <= j <= p + window_right */
    int64_t chunk;                     /* floor(j / chunk) == floor(p / chunk) */
    fovea_tensor row_starts, row_ends; /* i32 [batch, queries, 1, 1]: row_starts <= j < row_ends */
    fovea_tensor mask;                 /* bool or bit [batch, queries, heads, keys]: true is visible */

    /* Scores. */
    float scale; /* the default is 1 / sqrt(dim), or 1 / sqrt(dim + dim_v) with `q_v` */
    float softcap;
    fovea_tensor alibi_slopes; /* f32 [batch, 1, heads, 1]; its first axis counts sequences */
    fovea_tensor bias;         /* f32, f16 or bf16 [batch, queries, heads, keys]; -inf hides a key */
    const float *sinks;        /* [heads]: the score of an extra key whose value is zero */
    /* [batch, queries, heads, dim_v]: multi-head latent attention with the latent kept apart from
     * the rotary channels. Not for 8-bit queries. A `v` that is a view of `k` is as fast. */
    fovea_tensor q_v;

    fovea_scale out_scale; /* multiplies the result before it is rounded and saturated */
    int64_t splits;        /* parts that each sequence's keys are cut into, up to 256; 0 chooses */

    /* An append to run first, on this call's executor; its own `on` must be zero. Both are validated
     * before either writes. Give its `new_lengths` as kv_seqs.lengths, and its `q_out` as `q`. */
    const fovea_append_args *append;

    /* Dropout. After the softmax, each weight becomes 0 with probability `dropout_p`, and is otherwise
     * divided by 1 - dropout_p; lse is unchanged. Which are dropped depends only on the seed, the
     * offset, the sequence, the head, i and j, on every device. Give each call another offset. */
    double dropout_p;
    uint64_t dropout_seed, dropout_offset;
    /* [2], optional: added to the seed and to the offset when the call runs, so that each replay of a
     * graph can drop other weights. */
    const uint64_t *dropout_state;

    /* Scales that are stored with the rows of an 8-bit or 4-bit `k` or `v`, and so follow pages and slots.
     * Each is optional: f32, f16, e4m3 or e8m0 [entries, rows, kv_heads, groups], where the first three axes
     * are those of `k` or are broadcast. Channel c is multiplied by entry c / (channels / groups), which may
     * be negative, as well as by the tensor's `scale`. They may lie between the rows. Not for 8-bit queries.
     */
    fovea_tensor k_row_scales, v_row_scales;

    fovea_key_lists key_lists;              /* absent when its `entries` are */
    const fovea_second_cache *second_cache; /* optional; in host memory */
} fovea_attention_args;

#define FOVEA_ATTENTION_ARGS(...) FOVEA_ARGS(fovea_attention_args, __VA_ARGS__)

FOVEA_API fovea_status fovea_attention(const fovea_attention_args *args);

enum fovea_operands {
    FOVEA_OPERAND_Q = 1 << 0,
    FOVEA_OPERAND_K = 1 << 1,
    FOVEA_OPERAND_V = 1 << 2,
    FOVEA_OPERAND_Q_V = 1 << 3,
    FOVEA_OPERAND_D_OUT = 1 << 4
};

typedef struct fovea_plan {
    uint32_t size; /* set by the caller to sizeof(fovea_plan) */
    /* The fovea_operands that would be copied into the workspace first, because the hardware cannot
     * address them as they are. A KV cache is never copied. */
    uint32_t repacked;
    const char *kernel; /* a static string */
    /* Enough for this call, and for any call that differs only in having fewer sequences, queries or
     * keys, shorter key lists, other hints, or other contents. */
    uint64_t workspace_bytes;
} fovea_plan;

/* What fovea_attention would do with `args`, or why it would refuse them. It reads no array and runs
 * nothing. A tensor's `data` may be null, which counts as aligned; of the other pointers it only
 * notes which are given. */
FOVEA_API fovea_status fovea_attention_plan(const fovea_attention_args *args, fovea_plan *plan);

/* Writes the standard ALiBi slopes for `heads` heads to host memory. */
FOVEA_API fovea_status fovea_alibi_slopes(int64_t heads, float *slopes);

/* ---- Backward: the gradients of attention ----
 *
 * With P = exp(x - lse) the weights, and D dropout's factor for each (1 without dropout):
 *
 *     delta = d_out . out - d_lse        dx = P * (D * d_out . v - delta)
 *
 * Every element of every gradient that is asked for is written: padding, a query that sees nothing and
 * a key that nobody sees get zeros. Padding rows of any input may hold anything, and so may the rows of
 * K and V that may do so going forward. The same call gives the same bits.
 */

typedef struct fovea_backward_args {
    uint32_t size;
    uint32_t flags; /* FOVEA_CHECK and FOVEA_PORTABLE, which also count if `forward` has them */
    fovea_executor on;

    /* The forward call, with the `out` and `lse` that it wrote; an f32 `out` gives a more exact `dq`. Of
     * its executor only the device counts, which must be this call's. There are no gradients for 8-bit
     * tensors, mixed types, `pages`, `slots`, `q_v`, `out_scale`, `append`, `second_cache`, FOVEA_WHOLE_CACHE
     * or FOVEA_LSE_WITHOUT_SINK. */
    const fovea_attention_args *forward;
    fovea_tensor d_out; /* of q's type and out's shape */
    fovea_tensor d_lse; /* f32, of lse's shape; optional */

    /* Each is optional, has the shape of its input, and is summed over whatever shares that input. */
    fovea_tensor dq, dk, dv; /* of q's type, or f32 */
    fovea_tensor d_bias;     /* f32, f16 or bf16 */
    float *d_sinks;          /* [heads] */
} fovea_backward_args;

#define FOVEA_BACKWARD_ARGS(...) FOVEA_ARGS(fovea_backward_args, __VA_ARGS__)

FOVEA_API fovea_status fovea_attention_backward(const fovea_backward_args *args);

/* As fovea_attention_plan. The workspace grows with the tokens, and not with their square. */
FOVEA_API fovea_status fovea_attention_backward_plan(const fovea_backward_args *args, fovea_plan *plan);

/* ---- Merge: join results over disjoint sets of keys ----
 *
 *     lse = ln(exp(sink) + sum of exp(part lse))      out = sum of exp(part lse - lse) * part out
 *
 * Where a part's lse is -inf its out is not read. A sink must count once: give it to one part, or here.
 */

/* `count` parts of the same layout, a fixed distance apart. */
typedef struct fovea_parts {
    fovea_tensor out;               /* f32, f16 or bf16 [batch, queries, heads, dim_v] */
    fovea_tensor lse;               /* f32 [batch, queries, heads, 1] */
    int64_t count;                  /* 0 means 1 */
    int64_t out_stride, lse_stride; /* in elements, from one part to the next */
} fovea_parts;

#define FOVEA_MAX_PART_GROUPS 16

typedef struct fovea_merge_args {
    uint32_t size;
    uint32_t flags;
    fovea_executor on;

    const fovea_parts *parts; /* in host memory */
    int64_t part_groups;      /* its length, up to FOVEA_MAX_PART_GROUPS */
    fovea_tensor out;         /* f32, f16 or bf16; may be one part's `out` */
    fovea_tensor lse;         /* optional; may be one part's `lse` */
    const float *sinks;       /* [heads] */
} fovea_merge_args;

#define FOVEA_MERGE_ARGS(...) FOVEA_ARGS(fovea_merge_args, __VA_ARGS__)

/* Needs no workspace. */
FOVEA_API fovea_status fovea_merge(const fovea_merge_args *args);

/* ---- Quantize: from floating point to 8-bit values and their scales ---- */

typedef struct fovea_quantize_args {
    uint32_t size;
    uint32_t flags;
    fovea_executor on;

    fovea_tensor q, k, v; /* f32, f16 or bf16; each is optional */
    /* 8-bit tensors of the same shapes, ready to be passed to fovea_attention. With scale.data, each
     * entry is computed, as the largest magnitude that it covers over the type's largest value;
     * without, values are divided by scale.value. Rows outside every sequence are left as they are.
     *
     * With FOVEA_HADAMARD, the dim of q_out and k_out is a multiple of 16, to which rows are padded with
     * zeros. */
    fovea_tensor q_out, k_out, v_out;

    int64_t batch;                   /* the number of sequences; needed only when a tensor is packed */
    fovea_sequences q_seqs, kv_seqs; /* without `slots` or `pages` */

    /* f32 [sequences, 1, kv_heads, dim], optional: receives each sequence's mean key, which is then
     * subtracted from K. That lowers all scores of a row by scale * (q . mean), which changes lse,
     * row_max and the effect of a sink or a softcap, and nothing else. */
    fovea_tensor k_mean;
    fovea_tensor q_dot_mean; /* f32 [batch, queries, heads, 1], optional: receives q . mean */
    /* The mean is of each sequence's first keys, up to this many, so that later keys cannot change how
     * earlier ones are rounded; 0 means all. */
    int64_t mean_keys;
} fovea_quantize_args;

#define FOVEA_QUANTIZE_ARGS(...) FOVEA_ARGS(fovea_quantize_args, __VA_ARGS__)

/* Needs no workspace. */
FOVEA_API fovea_status fovea_quantize(const fovea_quantize_args *args);

#ifdef __cplusplus
}
#endif

#endif /* FOVEA_H */
