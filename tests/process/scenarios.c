/* The process is the program's: it may fork, unload the library, run out of threads or use OpenMP itself.
 *
 *     scenarios NAME LIBRARY
 *
 * Each needs a process of its own, and prints nothing unless it fails. */
#include <dirent.h>
#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "fovea.h"

#define EXPECT(condition) expect(condition, #condition, __LINE__)

enum { TOKENS = 200, HEADS = 4, DIM = 32, ELEMENTS = TOKENS * HEADS * DIM, THREADS = 4, PATIENCE_S = 60 };

enum { SKIPPED = 77 };

static const char *library_path;
static void *library;
static uint16_t input[ELEMENTS];
static float expected[ELEMENTS];

static void expect(int holds, const char *text, int line) {
    if (holds) return;
    printf("line %d: expected %s\n", line, text);
    exit(EXIT_FAILURE);
}

static fovea_tensor tensor(void *data, fovea_dtype dtype) {
    return (fovea_tensor){
        .data = data, .dtype = dtype, .shape = {1, TOKENS, HEADS, DIM}, .stride = {0, HEADS * DIM, DIM, 1}};
}

static void attend(float *out, int threads) {
    fovea_tensor x = tensor(input, FOVEA_BF16);
    fovea_attention_args args =
        FOVEA_ATTENTION_ARGS(.on.threads = threads, .q = x, .k = x, .v = x, .out = tensor(out, FOVEA_F32));
    EXPECT(((__typeof__(&fovea_attention))dlsym(library, "fovea_attention"))(&args) == FOVEA_OK);
}

static void load_library(void) {
    library = dlopen(library_path, RTLD_NOW);
    EXPECT(library != NULL);
    attend(expected, 1);
}

/* Several threads must give the result of one. */
static void check_call(void) {
    float *out = calloc(ELEMENTS, sizeof *out);
    attend(out, THREADS);
    for (int i = 0; i < ELEMENTS; i++) EXPECT(out[i] == expected[i]);
    free(out);
}

static int count_threads(void) {
    int count = 0;
    DIR *tasks = opendir("/proc/self/task");
    EXPECT(tasks != NULL);
    for (const struct dirent *task; (task = readdir(tasks));) count += task->d_name[0] != '.';
    closedir(tasks);
    return count;
}

/* A thread stays listed for a moment after it has been joined. The alarm ends a wait in vain. */
static void await_threads(int count) {
    while (count_threads() != count) usleep(1000);
}

static void run_own_region(void) {
#ifdef _OPENMP
    _Atomic int members = 0;
#pragma omp parallel num_threads(THREADS)
    members++;
    EXPECT(members == THREADS);
#endif
}

static void in_child(void (*body)(void)) {
    pid_t child = fork();
    EXPECT(child >= 0);
    if (child == 0) {
        alarm(PATIENCE_S);
        body();
        _exit(EXIT_SUCCESS);
    }
    int status;
    EXPECT(waitpid(child, &status, 0) == child && status == 0);
}

static void call_and_fork(void) {
    check_call();
    in_child(check_call);
}

static void fork_after_calls(void) {
    check_call();
    in_child(call_and_fork);
    check_call();
    in_child(run_own_region);
}

static void fork_after_own_region(void) {
    run_own_region();
    in_child(call_and_fork);
}

static void unload(void) {
    for (int i = 0; i < 3; i++) {
        check_call();
        EXPECT(dlclose(library) == 0);
        EXPECT(!dlopen(library_path, RTLD_NOW | RTLD_NOLOAD));
#ifndef _OPENMP
        await_threads(1);
#endif
        in_child(load_library); /* no handler of the unloaded library may run */
        load_library();
    }
}

static void forbid_new_threads(void) {
    pthread_attr_t too_large;
    pthread_attr_init(&too_large);
    EXPECT(pthread_attr_setstacksize(&too_large, (size_t)1 << 60) == 0);
    EXPECT(pthread_setattr_default_np(&too_large) == 0);
}

static void no_room_for_threads(void) {
    forbid_new_threads();
    check_call();
    EXPECT(count_threads() == 1);
}

/* OpenMP ends the threads that a smaller team leaves out, and has to start them again for a larger one. */
static void no_room_to_regrow(void) {
    static float out[ELEMENTS];
    check_call();
    attend(out, 2);
    forbid_new_threads();
    check_call();
}

/* The library brings no OpenMP runtime, and no threads beside those of the program's. */
static void one_team(void) {
    EXPECT(!dlsym(library, "omp_get_max_threads"));
    run_own_region();
    check_call();
    await_threads(THREADS);
}

static void *call_often(void *unused) {
    for (int i = 0; i < 20; i++) check_call();
    return unused;
}

static void concurrent_callers(void) {
    pthread_t callers[3];
    for (int i = 0; i < 3; i++) EXPECT(pthread_create(&callers[i], NULL, call_often, NULL) == 0);
    for (int i = 0; i < 3; i++) pthread_join(callers[i], NULL);
}

/* Run with OMP_NUM_THREADS=3. */
static void default_count(void) {
    static float out[ELEMENTS];
    attend(out, 0);
    await_threads(3);
}

static bool uses_amx(void) {
    fovea_device_info info = {.size = sizeof info};
    EXPECT(((__typeof__(&fovea_device_describe))dlsym(library, "fovea_device_describe"))(0, &info) ==
           FOVEA_OK);
    return strcmp(info.architecture, "amx") == 0;
}

/* Linux refuses AMX to a process that has a signal stack too small for the tiles. */
static void make_linux_refuse_tiles(void) {
#ifdef __x86_64__
    enum { GET_SUPPORTED = 0x1021, REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
    static char stack[8192];
    uint64_t supported = 0;
    syscall(SYS_arch_prctl, GET_SUPPORTED, &supported);
    if (supported >> TILE_DATA & 1 &&
        sigaltstack(&(stack_t){.ss_sp = stack, .ss_size = sizeof stack}, NULL) == 0 &&
        syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) != 0)
        return;
#endif
    exit(SKIPPED);
}

static void without_tiles(void) {
    EXPECT(!uses_amx());
    check_call();
}

/* A program that uses AMX finds its tiles configured as it left them. */
static void tile_configuration(void) {
    if (!uses_amx()) exit(SKIPPED);
#ifdef __x86_64__
    uint8_t before[64] = {[0] = 1, [16] = 32, [48] = 5}, after[64];
    __asm__ volatile("sttilecfg %0" : "=m"(after));
    EXPECT(after[0] == 0);
    __asm__ volatile("ldtilecfg %0" : : "m"(before));
    attend(expected, 1);
    __asm__ volatile("sttilecfg %0" : "=m"(after));
    EXPECT(memcmp(before, after, sizeof before) == 0);
#endif
}

int main(int count, char **words) {
    const struct {
        const char *name;
        void (*run)(void), (*before_loading)(void);
    } scenarios[] = {{"fork", fork_after_calls},
                     {"fork_after_region", fork_after_own_region},
                     {"unload", unload},
                     {"no_room", no_room_for_threads},
                     {"regrow", no_room_to_regrow},
                     {"one_team", one_team},
                     {"callers", concurrent_callers},
                     {"default", default_count},
                     {"tiles", tile_configuration},
                     {"tiles_refused", without_tiles, make_linux_refuse_tiles}};
    EXPECT(count == 3);
    library_path = words[2];
    alarm(PATIENCE_S);
    for (int i = 0; i < ELEMENTS; i++) input[i] = (uint16_t)(0x3e00 + i * 37 % 0x180);
    for (size_t i = 0; i < sizeof scenarios / sizeof *scenarios; i++) {
        if (strcmp(words[1], scenarios[i].name) != 0) continue;
        if (scenarios[i].before_loading) scenarios[i].before_loading();
        load_library();
        scenarios[i].run();
        return EXIT_SUCCESS;
    }
    printf("no scenario is called %s\n", words[1]);
    return EXIT_FAILURE;
}
