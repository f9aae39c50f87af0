/* The order of the groups: the plainest first, so that the first failure is the easiest to read. */
#include "cases/cases.h"

void all_cases(void) {
    basic_cases();
    edge_cases();
    random_cases();
}
