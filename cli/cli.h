/* The commands of `fovea`, and what they share. Like any user's program, it knows only fovea.h. */
#ifndef FOVEA_CLI_CLI_H
#define FOVEA_CLI_CLI_H

#include <stdbool.h>

#include "fovea.h"

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))

enum { EXIT_USAGE = 2 }; /* beside EXIT_SUCCESS and EXIT_FAILURE */

/* Each takes the words after its name, and returns the exit status. */
int run_info(int count, char **words);
int run_check(int count, char **words);
int run_bench(int count, char **words);

/* Prints a message and exits with `status`. */
__attribute__((noreturn, format(printf, 2, 3))) void quit(int status, const char *format, ...);

/* Exits with the library's message if a call failed. */
void require(fovea_status status);

/* The first GPU that can be used, else the CPU. */
int32_t best_device(void);

/* Prints a line about a device, or about why it cannot be used. Returns whether it can. */
bool print_device(int32_t device);

#endif
