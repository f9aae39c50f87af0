// The header as C++17: the same layout, C linkage, and a working argument macro.
#include "harness/abi_pin.h"

int main() {
    const float q[] = {0}, k[] = {1, 2}, v[] = {3, 5};
    float out[] = {0};
    const fovea_attention_args args =
        FOVEA_ATTENTION_ARGS(.q = fovea_contiguous(q, FOVEA_F32, 1, 1, 1, 1),
                             .k = fovea_contiguous(k, FOVEA_F32, 1, 2, 1, 1),
                             .v = fovea_contiguous(v, FOVEA_F32, 1, 2, 1, 1),
                             .out = fovea_contiguous(out, FOVEA_F32, 1, 1, 1, 1));
    return fovea_attention(&args) == FOVEA_OK && out[0] == 4 ? 0 : 1;
}
