/* The rows of variants.def, as structs. */
#include "cuda/shared/variant.h"

const fv_variant fv_variants[] = {
#define VARIANT(id, source, ...) {.name = #id, __VA_ARGS__},
#include "cuda/shared/variants.def"
#undef VARIANT
    {.name = NULL}};
