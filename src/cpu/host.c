/* The only file of the CPU back end that is specific to an operating system. */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE /* NOLINT(bugprone-reserved-identifier): asks for sched_getaffinity */
#endif

#include "cpu/host.h"

#include <sched.h>
#include <stdio.h>
#include <unistd.h>

int64_t fv_host_processors(void) {
#ifdef __linux__
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) return CPU_COUNT(&allowed);
#endif
    long online = sysconf(_SC_NPROCESSORS_ONLN);
    return online > 0 ? online : 1;
}

uint64_t fv_host_memory_bytes(void) {
    long pages = sysconf(_SC_PHYS_PAGES), page_bytes = sysconf(_SC_PAGESIZE);
    return pages > 0 && page_bytes > 0 ? (uint64_t)pages * (uint64_t)page_bytes : 0;
}

void fv_host_name(char *name, size_t size) {
    char line[256], model[128] = "CPU";
    FILE *file = fopen("/proc/cpuinfo", "re");
    if (file) {
        while (fgets(line, sizeof line, file) && sscanf(line, "model name : %127[^\n]", model) != 1) continue;
        fclose(file);
    }
    snprintf(name, size, "%s", model);
}
