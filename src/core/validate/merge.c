/* The rules of fovea_merge's arguments. */
#include "core/validate/arguments.h"
#include "core/validate/validate.h"

#define NAMES(i) \
    { "parts[" #i "].out", "parts[" #i "].lse" }

static const struct {
    const char *out, *lse;
} names[] = {NAMES(0), NAMES(1), NAMES(2),  NAMES(3),  NAMES(4),  NAMES(5),  NAMES(6),  NAMES(7),
             NAMES(8), NAMES(9), NAMES(10), NAMES(11), NAMES(12), NAMES(13), NAMES(14), NAMES(15)};
static_assert(COUNT_OF(names) == FOVEA_MAX_PART_GROUPS, "names for each group");

static fovea_status read_tensors(const fovea_merge_args *args, fv_merge *m) {
    fv_operand operands[MAX_OPERANDS];
    size_t count = 0;
    operands[count++] = (fv_operand){"out", &args->out, &m->out, TYPES_WIDE, OUTPUT, NULL};
    operands[count++] = (fv_operand){"lse", &args->lse, &m->lse, TYPE(FOVEA_F32), OUTPUT | OPTIONAL, NULL};
    for (int64_t i = 0; i < m->part_groups; i++) {
        const fovea_parts *given = &args->parts[i];
        fv_parts *parts = &m->parts[i];
        operands[count++] = (fv_operand){names[i].out, &given->out, &parts->out, TYPES_WIDE, INPUT, &m->out};
        operands[count++] =
            (fv_operand){names[i].lse, &given->lse, &parts->lse, TYPE(FOVEA_F32), INPUT, &m->lse};
    }
    return fv_read_operands(operands, count, false);
}

static fovea_status read_part_stride(const char *name, int64_t given, int64_t count, int64_t *stride) {
    int64_t most = MAX_REACH / count;
    *stride = count > 1 ? given : 0;
    REQUIRE(*stride<most && * stride> - most,
            "%s_stride is %" PRId64 "; over %" PRId64 " parts the offset overflows", name, given, count);
    return FOVEA_OK;
}

fovea_status fv_validate_merge(const fovea_merge_args *args, fv_merge *problem) {
    TRY(fv_check_flags("fovea_merge", args->flags, FOVEA_CHECK));
    TRY(fv_check_executor(&args->on, false));
    REQUIRE(args->part_groups >= 1 && args->part_groups <= FOVEA_MAX_PART_GROUPS,
            "part_groups is %" PRId64 "; it must be in [1, %d]", args->part_groups, FOVEA_MAX_PART_GROUPS);
    REQUIRE(args->parts, "parts is null");
    TRY(fv_check_aligned("", "sinks", args->sinks, sizeof(float), false));
    *problem = (fv_merge){.sinks = args->sinks, .part_groups = args->part_groups};
    TRY(read_tensors(args, problem));

    fv_shape_rule like_out = rows_of(&problem->out, problem->out.shape[CHANNEL], "out");
    fv_shape_rule per_row = rows_of(&problem->out, 1, "[batch, queries, heads, 1], as in out");
    TRY(fv_check_shape("lse", &problem->lse, per_row));
    for (int64_t i = 0; i < problem->part_groups; i++) {
        const fovea_parts *given = &args->parts[i];
        fv_parts *parts = &problem->parts[i];
        TRY(fv_check_shape(names[i].out, &parts->out, like_out));
        TRY(fv_check_shape(names[i].lse, &parts->lse, per_row));
        REQUIRE(given->count >= 0 && given->count <= MAX_EXTENT,
                "parts[%" PRId64 "].count is %" PRId64 "; it must be in [0, %d]", i, given->count,
                MAX_EXTENT);
        parts->count = max_i64(given->count, 1);
        TRY(read_part_stride(names[i].out, given->out_stride, parts->count, &parts->out_stride));
        TRY(read_part_stride(names[i].lse, given->lse_stride, parts->count, &parts->lse_stride));
    }
    return FOVEA_OK;
}
