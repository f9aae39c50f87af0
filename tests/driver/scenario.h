/* A test program made of scenarios. The library starts once per process, so each run takes the name of one.
 */
#ifndef FOVEA_TESTS_DRIVER_SCENARIO_H
#define FOVEA_TESTS_DRIVER_SCENARIO_H

#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "fovea.h"

#define EXPECT(condition) expect(condition, #condition, __LINE__)

static inline void expect(bool holds, const char *text, int line) {
    if (holds) return;
    printf("line %d: expected %s; the last error is \"%s\"\n", line, text, fovea_last_error());
    exit(EXIT_FAILURE);
}

typedef struct {
    const char *name;
    void (*run)(void);
} scenario;

#define SCENARIO(name) \
    { #name, name }

static inline int run_scenario(const scenario *scenarios, size_t count, int argc, char **argv) {
    for (size_t i = 0; argc == 2 && i < count; i++) {
        if (strcmp(argv[1], scenarios[i].name) != 0) continue;
        scenarios[i].run();
        return EXIT_SUCCESS;
    }
    printf("usage: %s <scenario>\n", argv[0]);
    return EXIT_FAILURE;
}

#endif
