/* Filling the rows of an output that no computation writes. */
#ifndef FOVEA_CPU_PADDING_H
#define FOVEA_CPU_PADDING_H

#include "core/rules/sequence.h"

/* Sets every channel of some rows. An absent view is skipped, here and below. */
void fv_fill_rows(const fv_view *view, int32_t entry, fv_interval tokens, fv_interval heads, float value);

/* Sets the rows that belong to none of a batch's sequences. */
void fv_fill_padding(const fovea_executor *on, const fv_view *view, const fv_sequences *seqs, int32_t batch,
                     float value);

#endif
