/* `fovea check`: a self-test on this machine. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "problem.h"

/* Each case is the flags of `fovea bench`, after these. The lengths leave partial tiles. */
static const char common_flags[] = "--batch 2 --keys 300 --heads 4";

static const struct {
    const char *name, *flags;
} cases[] = {
    {"bf16", ""},
    {"f16, causal", "--dtype f16 --dim 64 --causal"},
    {"f32, an odd head size", "--dtype f32 --dim 37 --causal"},
    {"grouped heads of 256", "--kv-heads 1 --dim 256 --queries 130 --causal"},
    {"a narrower V", "--dim 192 --dim-v 128 --queries 130"},
    {"window and sinks", "--dim 64 --causal --window-left 99 --sinks"},
    {"chunks, ragged", "--dim 96 --chunk 80 --ragged"},
    {"softcap and ALiBi", "--dtype f16 --causal --softcap 2 --alibi"},
    {"paged decode", "--queries 1 --keys 3000 --heads 16 --kv-heads 2 --page 16 --ragged"},
    {"split keys", "--queries 3 --keys 2000 --causal --splits 5 --out-dtype f32"},
    {"latent decode", "--queries 1 --heads 16 --kv-heads 1 --dim 576 --dim-v 512 --latent --page 64"},
    {"an FP8 cache", "--queries 1 --keys 2000 --heads 16 --kv-heads 2 --kv-dtype e4m3"},
    {"e4m3", "--dtype e4m3 --causal"},
    {"i8", "--dtype i8 --dim 64"},
    {"block lists", "--queries 130 --causal --list 2 --query-block 64 --key-block 64"},
    {"top-k decode", "--queries 1 --keys 2000 --heads 16 --kv-heads 1 --page 64 --list 100 --whole-cache"},
    {"dropout", "--causal --dropout 0.1"},
    {"backward, bf16", "--backward --causal --kv-heads 2 --queries 130"},
    {"backward, f16, dropout", "--backward --dtype f16 --dim 64 --dropout 0.1 --ragged --queries 130"},
    {"backward, block lists", "--backward --queries 130 --list 2 --query-block 64 --key-block 64"},
    {"backward, f32",
     "--backward --dtype f32 --dim 37 --heads 1 --softcap 2 --alibi --sinks --window-left 99"},
};

typedef struct {
    int passed, failed, skipped;
} tally;

static options parse_case(const char *flags) {
    char text[256], *words[sizeof text / 2];
    int count = 0;
    (void)snprintf(text, sizeof text, "%s %s", common_flags, flags);
    for (char *word = strtok(text, " "); word; word = strtok(NULL, " ")) words[count++] = word;
    return parse_options(count, words);
}

static void check_case(int32_t device, const char *name, const char *flags, tally *counts) {
    options o = parse_case(flags);
    o.device = device;
    problem p;
    fovea_status status = create_problem(&p, &o);
    if (status == FOVEA_UNSUPPORTED) {
        printf("  skip  %-22s %s\n", name, fovea_last_error());
        counts->skipped++;
        return;
    }
    require(status);

    verdict v = run_and_judge(&p, INFINITY);
    bool passed = !v.fault[0];
    printf("  %-4s  %-22s error %.1e of %.0e  %s\n", passed ? "ok" : "FAIL", name, v.error, v.bound,
           p.plan.kernel);
    if (passed) {
        counts->passed++;
    } else {
        printf("        %s\n        the same problem: fovea bench %s %s\n", v.fault, common_flags, flags);
        counts->failed++;
    }
    (void)fflush(stdout);
    destroy_problem(&p);
}

static int32_t parse_device_alone(int count, char **words) {
    if (count == 0) return UNSET;
    int32_t device = parse_options(count, words).device;
    if (device == UNSET || count != (strchr(words[0], '=') ? 1 : 2))
        quit(EXIT_USAGE, "check takes only --device");
    return device;
}

int run_check(int count, char **words) {
    int32_t only = parse_device_alone(count, words);
    int32_t first = only == UNSET ? FOVEA_CPU : only, last = only == UNSET ? fovea_device_count() - 1 : only;

    tally counts = {0};
    for (int32_t device = first; device <= last; device++) {
        if (!print_device(device)) continue;
        for (size_t i = 0; i < COUNT_OF(cases); i++)
            check_case(device, cases[i].name, cases[i].flags, &counts);
    }
    printf("%d passed, %d failed, %d skipped\n", counts.passed, counts.failed, counts.skipped);
    return counts.passed && !counts.failed ? EXIT_SUCCESS : EXIT_FAILURE;
}
