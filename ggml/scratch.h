/* Memory for what one operation derives from its inputs. It is kept for the next operation. */
#ifndef FOVEA_GGML_SCRATCH_H
#define FOVEA_GGML_SCRATCH_H

#include <stdlib.h>

typedef struct {
    void *data;
    size_t bytes;
} fv_buffer;

typedef struct {
    fv_buffer queries, pages, ranges, visible;
} fv_scratch;

/* At least `bytes`, with any contents, or null if memory is short. */
static inline void *reserve(fv_buffer *buffer, size_t bytes) {
    if (buffer->data && bytes <= buffer->bytes) return buffer->data;
    free(buffer->data);
    buffer->bytes = bytes + bytes / 2 + 1; /* a cache grows with every step */
    return buffer->data = malloc(buffer->bytes);
}

static inline void free_scratch(fv_scratch *scratch) {
    free(scratch->queries.data);
    free(scratch->pages.data);
    free(scratch->ranges.data);
    free(scratch->visible.data);
}

#endif
