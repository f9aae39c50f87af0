/* The command line, and a supervisor that runs the cases in a child process. When the child crashes,
 * hangs or loses its GPU context, the supervisor names the case and starts a new child after it. */
#include "harness/runner.h"

#include <signal.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "harness/memory.h"
#include "harness/random.h"

static const char usage[] =
    "usage: fovea_tests [options]\n"
    "  --device cpu|gpu     where the cases run\n"
    "  --portable           force the GPU kernels that serve every architecture\n"
    "  --persistent         leave a multiprocessor free, which rules out the direct kernels\n"
    "  --filter a,b         only cases whose name contains a or b\n"
    "  --exclude a,b        no case whose name contains a or b\n"
    "  --kernel a           only attention cases whose planned kernel's name contains a\n"
    "  --shard i/n          every n-th selected case, from the i-th (0 <= i < n)\n"
    "  --seed n             other random data and problems\n"
    "  --small              the simulator's sizes, on any device\n"
    "  --allow-unsupported  skip what a build with few kernels refuses\n"
    "  --timeout seconds    when a case counts as hung\n"
    "  --max-crashes n      stop after n crashes or hangs (default 8)\n"
    "  --in-process         no child process, for a debugger\n"
    "  --verbose            print passes too, with their problem and duration\n"
    "  --list               print the selected names and run nothing\n";

enum { EXIT_USAGE = 2, EXIT_NO_DEVICE = 77 };

typedef enum { PASSED, FAILED, SKIPPED, LEFT_OUT, OUTCOMES } outcome;

run_settings settings = {.device = DEFAULT_DEVICE};

static struct {
    const char *program, *filter, *exclude;
    long shard, shards, seed, timeout, max_crashes;
    bool small, list, verbose, in_process;
} options = {.shards = 1, .max_crashes = 8};

/* Shared with the supervisor, so it outlives a child. */
static struct progress {
    long begun; /* selected cases, over all shards */
    long counts[OUTCOMES];
    bool in_case, finished;
    atomic_int outcome;
    char name[128], notes[768], reason[768];
    double started;
} * progress;

static long selected; /* as `begun`, but from this child's start */

static double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

static bool contains_any(const char *name, const char *list) {
    while (*list) {
        size_t length = strcspn(list, ",");
        if (memmem(name, strlen(name), list, length)) return true;
        list += length + (list[length] == ',');
    }
    return false;
}

/* ---- Cases ---- */

bool begin_case(const char *format, ...) {
    char name[sizeof progress->name];
    va_list values;
    va_start(values, format);
    vsnprintf(name, sizeof name, format, values);
    va_end(values);

    if (options.filter && !contains_any(name, options.filter)) return false;
    if (options.exclude && contains_any(name, options.exclude)) return false;
    long index = selected++;
    if (index < progress->begun || index % options.shards != options.shard) return false;
    if (options.list) {
        puts(name);
        return false;
    }
    memcpy(progress->name, name, sizeof name);
    clear_notes();
    progress->outcome = PASSED;
    progress->begun = selected;
    progress->started = seconds();
    progress->in_case = true;
    seed_draws(case_seed());
    if (!options.in_process) alarm((unsigned)options.timeout);
    return true;
}

static void report_case(void) {
    const struct progress *p = progress;
    if (p->outcome == FAILED) {
        printf("FAIL %s:%s: %s\n", p->name, p->notes, p->reason);
        printf("     rerun: %s --device %s%s%s%s --seed %ld --filter %s\n", options.program,
               settings.device == FOVEA_CPU ? "cpu" : "gpu", settings.flags ? " --portable" : "",
               settings.persistent ? " --persistent" : "", options.small ? " --small" : "", options.seed,
               p->name);
    }
    if (p->outcome == SKIPPED) printf("skip %s: %s\n", p->name, p->reason);
    if (p->outcome == PASSED && options.verbose)
        printf("pass %s (%.2f s):%s\n", p->name, seconds() - p->started, p->notes);
    progress->counts[p->outcome]++;
    progress->in_case = false;
}

void end_case(void) {
    free_arrays();
    alarm(0);
    report_case();
}

void note(const char *format, ...) {
    size_t used = strlen(progress->notes);
    if (used + 2 > sizeof progress->notes) return;
    progress->notes[used++] = ' ';
    va_list values;
    va_start(values, format);
    vsnprintf(progress->notes + used, sizeof progress->notes - used, format, values);
    va_end(values);
}

void clear_notes(void) {
    progress->notes[0] = '\0';
}

static bool decide(outcome result) {
    int undecided = PASSED;
    return atomic_compare_exchange_strong(&progress->outcome, &undecided, result);
}

void fail(const char *format, ...) {
    va_list values;
    va_start(values, format);
    if (decide(FAILED)) vsnprintf(progress->reason, sizeof progress->reason, format, values);
    va_end(values);
}

void skip(const char *format, ...) {
    va_list values;
    va_start(values, format);
    if (decide(SKIPPED)) vsnprintf(progress->reason, sizeof progress->reason, format, values);
    va_end(values);
}

void leave_out(void) {
    decide(LEFT_OUT);
}

bool case_is_decided(void) {
    return progress->outcome != PASSED;
}

void abandon(const char *format, ...) {
    va_list values;
    va_start(values, format);
    if (decide(FAILED)) vsnprintf(progress->reason, sizeof progress->reason, format, values);
    va_end(values);
    if (options.in_process) report_case();
    _exit(EXIT_FAILURE);
}

bool expect_true(bool condition, const char *text, const char *file, int line) {
    if (!condition) fail("%s:%d: expected %s", basename(file), line, text);
    return condition;
}

bool expect_ok(fovea_status status, const char *text) {
    if (status == FOVEA_OK) return true;
    if (status == FOVEA_UNSUPPORTED && settings.allow_unsupported)
        skip("%s", fovea_last_error());
    else
        fail("%.*s: %s: %s", (int)strcspn(text, "("), text, fovea_status_name(status), fovea_last_error());
    return false;
}

uint64_t case_seed(void) {
    uint64_t seed = (uint64_t)options.seed;
    for (const char *c = progress->name; *c; c++) seed = mix(seed, *c);
    return seed;
}

int by_size(int simulator, int cpu, int gpu) {
    return settings.sizes == SIMULATOR_SIZES ? simulator : settings.sizes == CPU_SIZES ? cpu : gpu;
}

bool needs_sizes(size_class sizes) {
    if (settings.sizes < sizes) skip(sizes == GPU_SIZES ? "sized for a real GPU" : "too large to simulate");
    return settings.sizes >= sizes;
}

/* ---- Processes ---- */

/* Only here is the library called: a GPU context does not survive fork. */
static int run_cases(void) {
    fovea_device_info info = {.size = sizeof info};
    if (fovea_device_describe(settings.device, &info) != FOVEA_OK) {
        printf("skip everything: %s\n", fovea_last_error());
        return EXIT_NO_DEVICE;
    }
    settings.simulated = strncmp(info.name, "Simulated", strlen("Simulated")) == 0;
    settings.sizes = settings.device == FOVEA_CPU ? CPU_SIZES : GPU_SIZES;
    if (settings.simulated || options.small) settings.sizes = SIMULATOR_SIZES;
    if (!options.timeout) options.timeout = by_size(120, 120, 15);
    if (!progress->begun && !options.list)
        printf("Fovea %s on %s (%s)\n", fovea_version(), info.name, info.architecture);
    all_cases();
    progress->finished = true;
    return EXIT_SUCCESS;
}

static void report_death(int status) {
    if (!progress->in_case) {
        snprintf(progress->name, sizeof progress->name, "(outside any case)");
        clear_notes();
    }
    if (!progress->in_case || progress->outcome != FAILED) progress->outcome = PASSED;
    if (!WIFSIGNALED(status))
        fail("the process exited with status %d", WEXITSTATUS(status));
    else if (WTERMSIG(status) == SIGALRM)
        fail("hung for %.0f s", seconds() - progress->started);
    else
        fail("crashed: %s", strsignal(WTERMSIG(status)));
    report_case();
}

static int supervise(void) {
    for (long crashes = 0; crashes < options.max_crashes; crashes++) {
        pid_t child = fork();
        if (child == 0) exit(run_cases());
        int status = 0;
        if (child < 0 || waitpid(child, &status, 0) < 0) {
            perror("fovea_tests");
            return EXIT_FAILURE;
        }
        int code = WIFEXITED(status) ? WEXITSTATUS(status) : -1;
        if (code == EXIT_SUCCESS && progress->finished) return code;
        if (code == EXIT_NO_DEVICE && !progress->begun) return code;
        bool resumable = progress->in_case;
        report_death(status);
        if (!resumable) return EXIT_FAILURE;
    }
    printf("stopped after %ld crashes or hangs; later cases did not run\n", options.max_crashes);
    return EXIT_FAILURE;
}

/* ---- Command line ---- */

static bool parse_number(const char *text, char terminator, long *number) {
    char *end = NULL;
    *number = strtol(text, &end, 10);
    return end != text && *end == terminator && *number >= 0;
}

static bool parse_switch(const char *name) {
    if (!strcmp(name, "--portable")) return (settings.flags = FOVEA_PORTABLE) != 0;
    if (!strcmp(name, "--persistent")) return settings.persistent = true;
    if (!strcmp(name, "--allow-unsupported")) return settings.allow_unsupported = true;
    if (!strcmp(name, "--small")) return options.small = true;
    if (!strcmp(name, "--list")) return options.list = true;
    if (!strcmp(name, "--verbose")) return options.verbose = true;
    if (!strcmp(name, "--in-process")) return options.in_process = true;
    return false;
}

static bool parse_value(const char *name, const char *value) {
    if (!strcmp(name, "--filter")) return (options.filter = value);
    if (!strcmp(name, "--exclude")) return (options.exclude = value);
    if (!strcmp(name, "--kernel")) return (settings.kernel = value);
    if (!strcmp(name, "--seed")) return parse_number(value, '\0', &options.seed);
    if (!strcmp(name, "--timeout")) return parse_number(value, '\0', &options.timeout);
    if (!strcmp(name, "--max-crashes")) return parse_number(value, '\0', &options.max_crashes);
    if (!strcmp(name, "--shard"))
        return parse_number(value, '/', &options.shard) &&
               parse_number(strchr(value, '/') + 1, '\0', &options.shards) && options.shard < options.shards;
    if (strcmp(name, "--device") != 0) return false;
    settings.device = strcmp(value, "cpu") ? FOVEA_CUDA(0) : FOVEA_CPU;
    return !strcmp(value, "cpu") || !strcmp(value, "gpu");
}

int main(int argc, char **argv) {
    options.program = argv[0];
    for (int i = 1; i < argc; i++) {
        if (parse_switch(argv[i])) continue;
        if (i + 1 == argc || !parse_value(argv[i], argv[i + 1])) {
            fprintf(stderr, "cannot understand %s\n%s", argv[i], usage);
            return EXIT_USAGE;
        }
        i++;
    }
    setvbuf(stdout, NULL, _IOLBF, 0);
    progress = mmap(NULL, sizeof *progress, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (progress == MAP_FAILED) {
        perror("fovea_tests");
        return EXIT_FAILURE;
    }

    int code = options.in_process ? run_cases() : supervise();
    if (options.list || code == EXIT_NO_DEVICE) return code;
    const long *counts = progress->counts;
    printf("%ld passed, %ld failed, %ld skipped\n", counts[PASSED], counts[FAILED], counts[SKIPPED]);
    /* Neither a mistyped filter nor a run that skipped every case may look like success. */
    return counts[FAILED] || !counts[PASSED] ? EXIT_FAILURE : code;
}
