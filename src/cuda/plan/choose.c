#include "cuda/plan/choose.h"

#include <pthread.h>

#include "cuda/plan/layouts.h"
#include "cuda/plan/records.h"
#include "cuda/plan/spread.h"
#include "cuda/plan/tuning.h"
#include "cuda/shared/backward.h"
#include "cuda/shared/splits.h"

static bool takes_scales(const fv_variant *v, const fv_attention *a) {
    return !v->scale_keys || (a->k_scale.block % v->scale_keys == 0 && a->v_scale.block % v->scale_keys == 0);
}

static bool takes_types(const fv_variant *v, const fv_attention *a) {
    if (v->family == FAMILY_PLAIN) return true;
    if (v->family == FAMILY_NARROW) return fv_has_narrow_records(a, v);
    if (v->decodes) return fv_cache_is_decodable(a);
    if (v->widens) return fv_cache_is_widenable(a, v);
    if (v->unpacks) return v->q_type == a->q.dtype && fv_cache_is_unpackable(a);
    if (v->k_type == ANY_8_BIT) return type_is_in(a->k.dtype, TYPES_8_BIT);
    return v->q_type == a->q.dtype && v->k_type == a->k.dtype && v->v_type == a->v.dtype;
}

/* The error of linear weights is near enough to the bound that it must average out over many rows. Neither a
 * hint nor, in batch-invariant mode, any length may change a result by that much. */
static bool allows_linear(const fv_attention *a) {
    return !(a->flags & (FOVEA_EXACT_EXP | FOVEA_BATCH_INVARIANT)) &&
           query_tokens(a) * a->group >= (int64_t)LEAST_LINEAR_ROWS * a->batch;
}

/* No block that a kernel visits may hold keys of two entries, but a backward tile may be named in halves. A
 * step of the backward pass has the queries of one list. */
static bool takes_block_lists(const fv_variant *v, const fv_attention *a) {
    if (!(a->features & FEATURE_BLOCK_LISTS))
        return v->family != FAMILY_HOPPER || v->pass != PASS_FORWARD || !(v->features & FEATURE_BLOCK_LISTS);
    if (v->family == FAMILY_PLAIN) return true;
    if (v->pass == PASS_FORWARD) return a->lists.key_block % v->keys == 0;
    return a->lists.key_block % min_i32(v->keys, HALF_KEYS) == 0 && a->lists.query_block % QUERY_BLOCK == 0;
}

/* Whether hopper/pipeline/gatherer.h loads the keys whatever the pages. */
static bool must_gather(const fv_variant *v, const fv_attention *a) {
    bool unpacks_scales = v->unpacks && (a->k_row_scales.dtype || a->v_row_scales.dtype);
    return v->family == FAMILY_HOPPER && (unpacks_scales || v->row_scales ||
                                          (v->pass == PASS_FORWARD && v->features & FEATURE_QUERY_LISTS));
}

/* What rules out most kernels, in a few instructions. */
static inline bool may_serve(const fv_variant *v, const fv_attention *a, int32_t pass) {
    uint32_t required = pass == PASS_FORWARD ? (uint32_t)v->features & REQUIRED_FEATURES : 0;
    return v->pass == pass && v->dim >= a->dim && v->dim_v >= a->dim_v && uses_only(a, v->features) &&
           !(required & ~a->features);
}

/* Of a kernel that may_serve. */
static bool serves(const fv_variant *v, const fv_attention *a) {
    return takes_types(v, a) && (!must_gather(v, a) || fv_cache_is_gatherable(a)) && takes_scales(v, a) &&
           takes_block_lists(v, a) && (!v->streams_bias || fv_bias_is_streamable(a, v)) &&
           (!v->linear || allows_linear(a));
}

int32_t fv_keys_per_box(const fv_sequences *seqs, int32_t keys) {
    if (!seqs->k_pages) return keys;
    if (seqs->starts) return 1; /* blocks may start anywhere in a page */
    int32_t both = keys | seqs->page_size;
    return both & -both;
}

static int32_t choose_box_keys(const fv_variant *v, const fv_attention *a) {
    int32_t keys = fv_keys_per_box(&a->kv_seqs, v->keys);
    bool may_gather = v->family == FAMILY_HOPPER && type_is_in(v->q_type, TYPES_16_BIT) &&
                      !(v->features & FEATURE_BLOCK_LISTS);
    return must_gather(v, a) || (keys < LEAST_BOX_KEYS && may_gather && fv_cache_is_gatherable(a)) ? GATHERED
                                                                                                   : keys;
}

/* With lists, a tile's queries share a list. They are a power of two, or make_tile would not start them
 * at multiples of their number. */
static int32_t tile_queries(const fv_attention *a, int32_t room) {
    if (!has_lists(a)) return room;
    int32_t queries = a->lists.query_block & -a->lists.query_block;
    while (queries > room) queries /= 2;
    return queries;
}

static fv_tiling packed_tiling(const fv_variant *v, const fv_attention *a, int32_t pack) {
    return (fv_tiling){.keys = v->keys,
                       .pack = pack,
                       .pack_inverse = ceil_div(1 << 16, pack),
                       .queries = tile_queries(a, v->rows / pack),
                       .group_tiles = ceil_div(a->group, pack),
                       .box_keys = choose_box_keys(v, a)};
}

/* Heads of a group share a tile, and so one pass over K and V, unless that takes more tiles. */
static fv_tiling fill_tiles(const fv_variant *v, const fv_attention *a, int32_t queries) {
    if (has_lists(a) && a->lists.heads_per_list == 1) return packed_tiling(v, a, 1);
    fv_tiling packed = packed_tiling(v, a, ceil_div(a->group, ceil_div(a->group, v->rows)));
    /* Where long sums are set aside depends on a tile's rows, so then lengths must not choose them. */
    if (a->flags & FOVEA_BATCH_INVARIANT && a->kv_seqs.capacity > SUMMED_KEYS) return packed;
    fv_tiling single = packed_tiling(v, a, 1);
    bool fewer = (int64_t)query_tiles(&single, queries) * single.group_tiles <
                 (int64_t)query_tiles(&packed, queries) * packed.group_tiles;
    return fewer ? single : packed;
}

/* In batch-invariant mode lengths must not choose the arithmetic. One tile serves decode and prefill:
 * the smallest that is not for decoding alone. */
static float invariant_cost(const fv_variant *v) {
    return v->rows > DECODE_ROWS ? (float)v->rows : INFINITY;
}

static int32_t head_breadth(const fv_variant *v) {
    return 32 * (v->dim + v->dim_v);
}

/* How much a kernel offers that a problem may not need: first its head sizes, then its features. Only the
 * leanest kernels compete. Dropout and lists do not count, as they cost a call without them one branch.
 * In batch-invariant mode, and with block lists, a kernel with more features may have the better tile. */
static int32_t breadth(const fv_variant *v, const fv_attention *a) {
    bool tile_decides =
        a->flags & FOVEA_BATCH_INVARIANT || (a->features & FEATURE_BLOCK_LISTS && v->pass == PASS_FORWARD);
    uint32_t counted = tile_decides ? 0 : ~(uint32_t)(FEATURE_DROPOUT | FEATURE_BLOCK_LISTS);
    return head_breadth(v) + __builtin_popcount((uint32_t)v->features & counted);
}

/* A family's kernels that may take queries of one type: by their head sizes, and then in the table's order. A
 * call looks through several families, and going through the whole table for each would take most of the time
 * of its planning. */
typedef struct {
    int16_t count, kernels[KERNEL_COUNT];
} kernel_list;

#define COUNT_DTYPE(...) +1
enum { DTYPE_LIMIT = 1 DTYPES(COUNT_DTYPE) }; /* types count from 1 */

static kernel_list lists[FAMILY_LIMIT][DTYPE_LIMIT];

static void insert_kernel(kernel_list *list, fv_kernel kernel) {
    int32_t at = list->count++;
    for (; at > 0 && head_breadth(&fv_variants[list->kernels[at - 1]]) > head_breadth(&fv_variants[kernel]);
         at--)
        list->kernels[at] = list->kernels[at - 1];
    list->kernels[at] = (int16_t)kernel;
}

static void list_kernels(void) {
    for (fv_kernel kernel = 0; kernel < KERNEL_COUNT; kernel++) {
        const fv_variant *v = &fv_variants[kernel];
        bool converts_queries = !v->q_type || v->decodes || v->widens;
        for (int32_t type = 0; type < DTYPE_LIMIT; type++)
            if (converts_queries || v->q_type == type) insert_kernel(&lists[v->family][type], kernel);
    }
}

static const kernel_list *kernels_of(int32_t family, const fv_attention *a) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, list_kernels);
    return &lists[family][a->q.dtype];
}

fv_kernel fv_leanest_kernel(const fv_attention *a, const fv_gpu *gpu, int32_t family, int32_t pass) {
    fv_kernel best = KERNEL_COUNT;
    int32_t least_breadth = INT32_MAX;
    const kernel_list *list = kernels_of(family, a);
    for (int32_t i = 0; i < list->count; i++) {
        fv_kernel kernel = list->kernels[i];
        const fv_variant *v = &fv_variants[kernel];
        if (head_breadth(v) > least_breadth) break;
        if (!may_serve(v, a, pass)) continue;
        int32_t offered = breadth(v, a);
        if (offered >= least_breadth || !serves(v, a) || !fv_kernel_runs_on(kernel, gpu)) continue;
        best = kernel;
        least_breadth = offered;
    }
    return best;
}

/* What choosing works out once for all kernels. */
typedef struct {
    const fv_attention *problem;
    const fv_gpu *gpu;
    int32_t multiprocessors; /* that the call may use */
    fv_sequence typical;
    uint32_t unloadable; /* fovea_operands without aligned rows of channels */
    uint32_t cached;     /* those that must not be copied */
} request;

/* The steps of all tiles, each weighed by its size. A call that cannot fill the GPU, and has too few keys to
 * split, takes as long as its longest tile. */
static float weigh_steps(const request *r, const fv_variant *v, const fv_tiling *tiling) {
    fv_sequence s = r->typical;
    fv_estimate estimate = estimate_steps(r->problem, tiling, s);
    float steps = estimate.steps * (float)r->problem->batch / (float)r->multiprocessors;
    if (s.kv.length <= SPLIT_KEYS_PER_ROW * min_i32(s.q.length, USUAL_TILE_ROWS))
        steps = fmaxf(steps, (float)estimate.longest);
    return steps * (float)(v->keys * (v->rows + STEP_OVERHEAD_ROWS));
}

/* Ranks kernels of one family. Only Hopper's 16-bit tiles have been timed against each other. */
static float tile_cost(const request *r, const fv_choice *c) {
    const fv_attention *a = r->problem;
    const fv_variant *v = &fv_variants[c->kernel];
    if (a->flags & FOVEA_BATCH_INVARIANT) return invariant_cost(v);
    if (v->family == FAMILY_HOPPER && type_is_in(a->k.dtype, TYPES_16_BIT) && times_are_trusted(a))
        return fv_choose_spread(a, r->gpu, v, &c->tiling, c->workers).time;
    return weigh_steps(r, v, &c->tiling);
}

/* `chosen`, with bounds that also cover `other`, which other lengths may choose. */
static fv_choice covering(fv_choice chosen, const fv_choice *other) {
    chosen.most_rows = max_i32(chosen.most_rows, other->most_rows);
    chosen.most_workers = max_i32(chosen.most_workers, other->most_workers);
    chosen.fewest_keys = min_i32(chosen.fewest_keys, other->fewest_keys);
    chosen.may_be_narrow |= other->may_be_narrow;
    return chosen;
}

static fv_choice choice_of(const request *r, fv_kernel kernel, uint32_t repacked) {
    const fv_variant *v = &fv_variants[kernel];
    int32_t resident = fv_resident_blocks(v, r->gpu) * fv_block_workers(v);
    int32_t most_workers = r->gpu->multiprocessors * resident;
    return (fv_choice){.kernel = kernel,
                       .tiling = fill_tiles(v, r->problem, r->typical.q.length),
                       .workers = r->multiprocessors * resident,
                       .repacked = repacked,
                       .most_workers = most_workers,
                       .most_rows = most_workers * v->rows,
                       .fewest_keys = v->keys};
}

static fv_choice choose_in_family(const request *r, int32_t family) {
    const fv_attention *a = r->problem;
    fv_choice best = {.kernel = KERNEL_plain};
    int32_t least_breadth = INT32_MAX;
    const kernel_list *list = kernels_of(family, a);
    for (int32_t i = 0; i < list->count; i++) {
        fv_kernel kernel = list->kernels[i];
        const fv_variant *v = &fv_variants[kernel];
        if (head_breadth(v) > least_breadth) break;
        if (!may_serve(v, a, PASS_FORWARD)) continue;
        int32_t offered = breadth(v, a);
        if (offered > least_breadth || !serves(v, a)) continue;
        uint32_t repacked = v->decodes ? 0 : v->row_scales ? r->unloadable & FOVEA_OPERAND_Q : r->unloadable;
        if (repacked & FOVEA_OPERAND_V && fv_is_loadable_by_keys(a, v)) repacked ^= FOVEA_OPERAND_V;
        if (repacked & r->cached || !fv_kernel_runs_on(kernel, r->gpu)) continue;

        fv_choice other = choice_of(r, kernel, repacked);
        if (offered < least_breadth)
            best = other;
        else
            best =
                tile_cost(r, &other) < tile_cost(r, &best) ? covering(other, &best) : covering(best, &other);
        least_breadth = offered;
    }
    return best;
}

/* With so little work, starting the Hopper kernel costs more than running a portable decode tile. On an 8-bit
 * cache, and in small pages, that tile keeps up with memory at any size. */
static bool suits_decode_tile(const request *r, const fv_choice *portable, const fv_choice *hopper) {
    const fv_attention *a = r->problem;
    if (a->flags & FOVEA_BATCH_INVARIANT) return false; /* lengths must not choose the kernel */
    if (r->typical.q.length > DECODE_ROWS / a->group) return false;
    if (fv_variants[hopper->kernel].widens) return true;
    if (fv_variants[portable->kernel].rows != DECODE_ROWS || a->dim_v > SMALL_DECODE_DIM) return false;
    return hopper->tiling.box_keys == GATHERED ||
           estimate_steps(a, &hopper->tiling, r->typical).steps * (float)a->batch <=
               (float)(SMALL_DECODE_STEPS * hopper->workers);
}

static fv_choice choose_beside_hopper(const request *r, fv_choice portable) {
    const fv_attention *a = r->problem;
    fv_choice hopper = choose_in_family(r, a->q.dtype == FOVEA_F32 ? FAMILY_HOPPER_F32 : FAMILY_HOPPER);
    if (hopper.kernel == KERNEL_plain) return portable;
    /* Lengths may not decide whether an operand is copied, or a smaller call could need more workspace. */
    if (portable.kernel == KERNEL_plain || portable.repacked != hopper.repacked) return hopper;

    int32_t box_keys = hopper.tiling.box_keys;
    bool small_boxes = a->q.dtype != FOVEA_F32 && box_keys != GATHERED && box_keys < LEAST_BOX_KEYS;
    return small_boxes || suits_decode_tile(r, &portable, &hopper) ? covering(portable, &hopper)
                                                                   : covering(hopper, &portable);
}

/* A narrow kernel reads the keys again for every 16 rows, and gives one warp all the keys of a split. On
 * plain FP8 a tile whose warps divide the keys is done as soon, unless it is too wide for the heads and there
 * is work for every warp. */
static bool suits_narrow_kernel(const request *r, const fv_choice *narrow, const fv_choice *other) {
    const fv_attention *a = r->problem;
    const fv_variant *rival = &fv_variants[other->kernel];
    int64_t rows = (int64_t)r->typical.q.length * a->group;
    if (rival->decodes) return rows <= MOST_NARROW_ROWS;
    if (rival->dim <= fv_variants[narrow->kernel].dim) return false;
    float steps = estimate_steps(a, &narrow->tiling, r->typical).steps * (float)a->batch;
    return rows <= DECODE_ROWS && steps >= (float)(LEAST_NARROW_STEPS * narrow->workers);
}

static fv_choice choose_beside_narrow(const request *r, fv_choice other) {
    const fv_attention *a = r->problem;
    if (!type_is_in(a->k.dtype, TYPES_NARROW) || a->flags & FOVEA_BATCH_INVARIANT || other.repacked)
        return other;
    fv_choice narrow = choose_in_family(r, FAMILY_NARROW);
    if (narrow.kernel == KERNEL_plain) return other;
    narrow.may_be_narrow = true;
    if (other.kernel == KERNEL_plain) return narrow;
    return suits_narrow_kernel(r, &narrow, &other) ? covering(narrow, &other) : covering(other, &narrow);
}

fv_choice fv_choose_kernel(const fv_attention *a, const fv_gpu *gpu, int32_t sm_margin) {
    request r = {.problem = a,
                 .gpu = gpu,
                 .multiprocessors = max_i32(gpu->multiprocessors - sm_margin, 1),
                 .typical = typical_sequence(a),
                 .unloadable = fv_unloadable_operands(a),
                 .cached = fv_keys_are_cached(a) ? FOVEA_OPERAND_K | FOVEA_OPERAND_V : 0};
    fv_choice portable = choose_in_family(&r, FAMILY_PORTABLE);
    if (a->flags & FOVEA_PORTABLE) return portable;
    return choose_beside_narrow(&r, choose_beside_hopper(&r, portable));
}
