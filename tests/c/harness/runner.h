/* Cases: naming, selecting and failing them. */
#ifndef TESTS_RUNNER_H
#define TESTS_RUNNER_H

#include <stdbool.h>
#include <stdint.h>

#include "fovea.h"

#define COUNT_OF(array) ((int)(sizeof(array) / sizeof((array)[0])))
#define PRINTF_LIKE(at) __attribute__((format(printf, at, at + 1)))

typedef enum { SIMULATOR_SIZES, CPU_SIZES, GPU_SIZES } size_class;

typedef struct {
    int32_t device;
    uint32_t flags; /* added to every attention call */
    size_class sizes;
    bool persistent; /* every attention call has a margin of multiprocessors */
    bool simulated;
    bool allow_unsupported;
    const char *kernel; /* attention cases that plan another kernel are left out; may be null */
} run_settings;

extern run_settings settings;

/* CASE("group/name/%d", n) { ... } runs its body if the command line selects that name. `continue`
 * leaves the body. The case's memory is freed afterwards. */
#define CASE(...) for (bool running = begin_case(__VA_ARGS__); running; running = false, end_case())

PRINTF_LIKE(1) bool begin_case(const char *format, ...);
void end_case(void);

/* Adds to what is printed if the case fails, crashes or hangs. */
PRINTF_LIKE(1) void note(const char *format, ...);
void clear_notes(void);

/* The first of these three decides a case's outcome. They return, and may be called from any thread. */
PRINTF_LIKE(1) void fail(const char *format, ...);
PRINTF_LIKE(1) void skip(const char *format, ...);
void leave_out(void); /* as if it had not been selected */
bool case_is_decided(void);

/* Fails the case and goes on to the next in a new process: for when this one cannot continue. */
PRINTF_LIKE(1) _Noreturn void abandon(const char *format, ...);

/* Each fails the case, and gives false, unless its argument is true or FOVEA_OK. */
#define EXPECT(condition) expect_true(condition, #condition, __FILE__, __LINE__)
#define EXPECT_OK(call) expect_ok(call, #call)
bool expect_true(bool condition, const char *text, const char *file, int line);
bool expect_ok(fovea_status status, const char *text);

/* Depends only on the case's name and --seed, so a case draws the same values when it runs alone. */
uint64_t case_seed(void);

/* Picks a count or a length by what the device can do in the time allowed. */
int by_size(int simulator, int cpu, int gpu);

/* Skips the case, and gives false, in a run with smaller sizes. */
bool needs_sizes(size_class sizes);

/* Declares every case. */
void all_cases(void);

#endif
