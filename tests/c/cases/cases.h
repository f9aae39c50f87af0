/* The groups of cases, one a file. */
#ifndef TESTS_CASES_H
#define TESTS_CASES_H

#include "harness/check.h"

void basic_cases(void);
void edge_cases(void);
void random_cases(void);

#endif
