/* `fovea info`: the devices, and the kernels in this build. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cli.h"

static bool describe(int32_t device, fovea_device_info *info) {
    *info = (fovea_device_info){.size = sizeof *info};
    return fovea_device_describe(device, info) == FOVEA_OK;
}

int32_t best_device(void) {
    fovea_device_info info;
    for (int32_t device = FOVEA_CUDA(0); device < fovea_device_count(); device++)
        if (describe(device, &info)) return device;
    return FOVEA_CPU;
}

bool print_device(int32_t device) {
    if (device == FOVEA_CPU)
        printf("cpu: ");
    else
        printf("cuda:%d: ", device - FOVEA_CUDA(0));

    fovea_device_info info;
    if (!describe(device, &info)) {
        printf("not used: %s\n", fovea_last_error());
        return false;
    }
    printf("%s, %s, %lld %s, %.1f GiB\n", info.name, info.architecture, (long long)info.processors,
           device == FOVEA_CPU ? "threads" : "multiprocessors", (double)info.memory_bytes / (1 << 30));
    return true;
}

static void print_kernels(void) {
    enum { WIDTH = 100 };
    size_t column = WIDTH;
    printf("\nkernels:");
    for (int32_t i = 0; fovea_kernel_name(i); i++) {
        const char *name = fovea_kernel_name(i);
        if (column + 2 + strlen(name) > WIDTH) {
            putchar('\n');
            column = 0;
        }
        column += (size_t)printf("  %s", name);
    }
    putchar('\n');
}

int run_info(int count, char **words) {
    if (count > 0) quit(EXIT_USAGE, "info takes no arguments, but got \"%s\"", words[0]);
    printf("fovea %s\n\n", fovea_version());
    /* The first GPU is asked about even if none is counted, to learn why. */
    for (int32_t device = FOVEA_CPU; device <= FOVEA_CUDA(0) || device < fovea_device_count(); device++)
        print_device(device);
    print_kernels();
    return EXIT_SUCCESS;
}
