/* Attention over two caches, on any back end. `first` has FEATURE_SECOND_CACHE, and an output with elements.
 */
#ifndef FOVEA_CORE_SECOND_CACHE_H
#define FOVEA_CORE_SECOND_CACHE_H

#include "core/problem.h"

/* As a back end's `plan` and `attention`. The plan names the first cache's kernel. */
fovea_status fv_plan_two_caches(const fv_attention *first, const fv_attention *second,
                                const fovea_executor *on, fovea_plan *plan);
fovea_status fv_attend_two_caches(const fv_attention *first, const fv_attention *second,
                                  const fovea_executor *on);

#endif
