/* Random parts of a problem. */
#include "harness/draw.h"

int draw_length(int most) {
    if (one_in(8)) return draw(0, 3);
    int length = draw(1, most);
    return one_in(3) && length >= 16 ? length / 16 * 16 + draw(-1, 1) : length;
}

side draw_side(int batch, int most, batching form) {
    side s = {.length = draw_length(most), .form = form};
    if (form == FULL) return s;
    int32_t *lengths = new_scratch(batch * 4);
    for (int b = 0; b < batch; b++) lengths[b] = draw_length(most);
    s.lengths = lengths;
    s.spare = ONE_OF(0, 0, 3, 50);
    s.hint = ONE_OF(NO_HINT, TRUE_HINT, TRUE_HINT, LOW_HINT, HIGH_HINT);
    return s;
}

void draw_scale(operand *o, int least_block) {
    o->scale = draw(NO_SCALE, BLOCK_SCALE + 1);
    if (o->scale > BLOCK_SCALE) o->scale = BLOCK_SCALE;
    o->block = least_block * ONE_OF(1, 1, 2, 3, 4);
}
