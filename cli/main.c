/* The `fovea` command: choosing the subcommand, and failing. */
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cli.h"
#include "options.h"

void quit(int status, const char *format, ...) {
    (void)fflush(stdout);
    (void)fputs("fovea: ", stderr);
    va_list arguments;
    va_start(arguments, format);
    (void)vfprintf(stderr, format, arguments);
    va_end(arguments);
    (void)fputc('\n', stderr);
    exit(status);
}

void require(fovea_status status) {
    if (status != FOVEA_OK) quit(EXIT_FAILURE, "%s: %s", fovea_status_name(status), fovea_last_error());
}

static int print_help(void) {
    puts("usage: fovea info                 list devices and kernels, and say why a GPU is not used\n"
         "       fovea check [--device D]   test attention on every usable device, or on one\n"
         "       fovea bench [flags]        check and time one problem\n"
         "       fovea --version\n\n"
         "Flags of bench, as `--flag value` or `--flag=value`:");
    print_flags();
    return EXIT_SUCCESS;
}

int main(int argc, char **argv) {
    static const struct {
        const char *name;
        int (*run)(int count, char **words);
    } commands[] = {{"info", run_info}, {"check", run_check}, {"bench", run_bench}};

    if (argc < 2 || !strcmp(argv[1], "help")) return print_help();
    for (int i = 1; i < argc; i++)
        if (!strcmp(argv[i], "--help") || !strcmp(argv[i], "-h")) return print_help();
    if (!strcmp(argv[1], "--version")) {
        printf("fovea %s\n", fovea_version());
        return EXIT_SUCCESS;
    }
    for (size_t i = 0; i < COUNT_OF(commands); i++)
        if (!strcmp(argv[1], commands[i].name)) return commands[i].run(argc - 2, argv + 2);
    quit(EXIT_USAGE, "unknown command \"%s\": it must be info, check or bench", argv[1]);
}
