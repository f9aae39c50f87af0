#include "cpu/padding.h"

#include "cpu/parallel.h"
#include "cpu/slice.h"

typedef struct {
    const fv_view *view;
    const fv_sequences *seqs;
    int32_t batch;
    float value;
} job;

void fv_fill_rows(const fv_view *view, int32_t entry, fv_interval tokens, fv_interval heads, float value) {
    if (!view->dtype) return;
    bool is_zero_bytes = value == 0 && has_adjacent_channels(view);
    int64_t size = dtype_bytes(view->dtype);
    for (int32_t token = tokens.begin; token < tokens.end; token++) {
        for (int32_t head = heads.begin; head < heads.end; head++) {
            int64_t row = row_offset(view, entry, token, head);
            if (is_zero_bytes)
                memset((char *)view->data + row * size, 0, (size_t)(view->shape[CHANNEL] * size));
            for (int32_t c = 0; c < view->shape[CHANNEL] && !is_zero_bytes; c++)
                store_channel(view, row, c, value);
        }
    }
}

/* The rows before and after one sequence. In a packed batch, the next sequence sees to those before itself.
 */
static void fill_around(const void *closure, int64_t index, int32_t worker) {
    (void)worker;
    const job *j = closure;
    int32_t sequence = (int32_t)index;
    bool packed = j->seqs->offsets;
    fv_span span = find_span(j->seqs, sequence);
    fv_span earlier = packed && sequence > 0 ? find_span(j->seqs, sequence - 1) : (fv_span){0, 0, 0};
    fv_interval heads = {0, j->view->shape[HEAD]};
    fv_fill_rows(j->view, span.entry, (fv_interval){earlier.first + earlier.length, span.first}, heads,
                 j->value);
    if (!packed || sequence == j->batch - 1)
        fv_fill_rows(j->view, span.entry, (fv_interval){span.first + span.length, j->seqs->capacity}, heads,
                     j->value);
}

void fv_fill_padding(const fovea_executor *on, const fv_view *view, const fv_sequences *seqs, int32_t batch,
                     float value) {
    if (!view->dtype || lengths_are_static(seqs)) return;
    if (seqs->offsets && !batch)
        fv_fill_rows(view, 0, (fv_interval){0, seqs->capacity}, (fv_interval){0, view->shape[HEAD]}, value);
    fv_parallel_for(on, batch, fill_around, &(job){view, seqs, batch, value});
}
