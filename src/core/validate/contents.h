/* Checking what a validated problem's arrays hold: lengths, offsets, slots, page numbers, destinations
 * and positions. Arrays on a GPU are copied to the host first, which synchronises the stream. */
#ifndef FOVEA_CORE_VALIDATE_CONTENTS_H
#define FOVEA_CORE_VALIDATE_CONTENTS_H

#include "core/backend.h"

/* `second` is the problem of a second cache, or null. `append`, if not null, is to run first: it is checked
 * too, and attention is checked against the lengths that it will write. */
fovea_status fv_check_attention_contents(const fv_backend *backend, const fovea_executor *on,
                                         const fv_attention *problem, const fv_attention *second,
                                         const fv_append *append);
fovea_status fv_check_append_contents(const fv_backend *backend, const fovea_executor *on,
                                      const fv_append *problem);
fovea_status fv_check_quantize_contents(const fv_backend *backend, const fovea_executor *on,
                                        const fv_quantize *problem);

#endif
