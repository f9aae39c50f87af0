/* The table of flags, and its parser. */
#include "options.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { LARGEST_NUMBER = (1 << 30) - 1 };

typedef enum { SWITCH, POSITIVE, NATURAL, REAL, TYPE, DEVICE } flag_kind;

typedef struct {
    const char *name;
    flag_kind kind;
    size_t offset;
    const char *help;
} flag;

#define AT(field) offsetof(options, field)

static const flag flags[] = {
    {"--device", DEVICE, AT(device), "cpu, cuda or cuda:N (the first usable GPU, else the CPU)"},
    {"--batch", POSITIVE, AT(batch), "sequences (1)"},
    {"--keys", POSITIVE, AT(keys), "keys in a sequence (2048)"},
    {"--queries", POSITIVE, AT(queries), "queries in a sequence (as many as keys)"},
    {"--heads", POSITIVE, AT(heads), "query heads (16)"},
    {"--kv-heads", POSITIVE, AT(kv_heads), "key and value heads (as many as query heads)"},
    {"--dim", POSITIVE, AT(dim), "channels of Q and K (128)"},
    {"--dim-v", POSITIVE, AT(dim_v), "channels of V (as many as Q's)"},
    {"--dtype", TYPE, AT(dtype), "f32, f16, bf16, e4m3, e5m2 or i8 (bf16)"},
    {"--kv-dtype", TYPE, AT(kv_dtype), "the type of K and V (Q's)"},
    {"--out-dtype", TYPE, AT(out_dtype), "f32, f16 or bf16 (Q's, or bf16 if that has 8 bits)"},
    {"--causal", SWITCH, AT(causal), "a query sees no later key"},
    {"--window-left", NATURAL, AT(window_left), "a query sees at most N earlier keys"},
    {"--window-right", NATURAL, AT(window_right), "a query sees at most N later keys"},
    {"--chunk", POSITIVE, AT(chunk), "a query sees only its own chunk of N keys"},
    {"--softcap", REAL, AT(softcap), "cap the scores at X"},
    {"--alibi", SWITCH, AT(alibi), "apply the standard ALiBi slopes"},
    {"--sinks", SWITCH, AT(sinks), "give each head a sink"},
    {"--dropout", REAL, AT(dropout), "drop each weight with probability X"},
    {"--backward", SWITCH, AT(backward), "the backward pass instead of the forward one"},
    {"--ragged", SWITCH, AT(ragged), "key lengths fall evenly from --keys towards 0 over the batch"},
    {"--page", POSITIVE, AT(page), "keep K and V in shuffled pages of N tokens"},
    {"--latent", SWITCH, AT(latent), "V is the first --dim-v channels of K, as in MLA"},
    {"--list", POSITIVE, AT(list), "key lists of N random entries"},
    {"--query-block", POSITIVE, AT(query_block), "queries that share a list (1)"},
    {"--key-block", POSITIVE, AT(key_block), "keys that an entry names (1)"},
    {"--list-heads", POSITIVE, AT(list_heads), "heads that have a list of their own (the KV heads)"},
    {"--whole-cache", SWITCH, AT(whole_cache), "entries name rows of the whole cache"},
    {"--splits", POSITIVE, AT(splits), "cut the keys into N parts (the library chooses)"},
    {"--invariant", SWITCH, AT(invariant), "batch-invariant mode"},
    {"--portable", SWITCH, AT(portable), "GPU: use the kernels that serve every architecture"},
    {"--threads", POSITIVE, AT(threads), "CPU: threads (all)"},
};

void print_flags(void) {
    static const char *const placeholders[] = {
        [SWITCH] = "", [POSITIVE] = "N", [NATURAL] = "N", [REAL] = "X", [TYPE] = "T", [DEVICE] = "D"};
    for (const flag *f = flags; f < flags + COUNT_OF(flags); f++)
        printf("  %s %-*s %s\n", f->name, 17 - (int)strlen(f->name), placeholders[f->kind], f->help);
}

static int32_t parse_integer(const char *name, const char *text, int32_t least) {
    char *end = NULL;
    long long value = strtoll(text, &end, 10);
    if (end == text || *end || value < least || value > LARGEST_NUMBER)
        quit(EXIT_USAGE, "%s needs a whole number from %d to %d, not \"%s\"", name, least, LARGEST_NUMBER,
             text);
    return (int32_t)value;
}

static float parse_real(const char *name, const char *text) {
    char *end = NULL;
    float value = strtof(text, &end);
    if (*end || !isfinite(value) || value <= 0)
        quit(EXIT_USAGE, "%s needs a positive number, not \"%s\"", name, text);
    return value;
}

static int32_t parse_type(const char *name, const char *text) {
    for (fovea_dtype dtype = FOVEA_F32; dtype <= FOVEA_I8; dtype++)
        if (!strcmp(text, fovea_dtype_name(dtype))) return dtype;
    quit(EXIT_USAGE, "%s needs f32, f16, bf16, e4m3, e5m2 or i8, not \"%s\"", name, text);
}

static int32_t parse_device(const char *name, const char *text) {
    if (!strcmp(text, "cpu")) return FOVEA_CPU;
    if (!strcmp(text, "cuda")) return FOVEA_CUDA(0);
    if (!strncmp(text, "cuda:", 5)) return FOVEA_CUDA(parse_integer("cuda:N", text + 5, 0));
    quit(EXIT_USAGE, "%s needs cpu, cuda or cuda:N, not \"%s\"", name, text);
}

static void store(options *o, const flag *f, const char *text) {
    void *field = (char *)o + f->offset;
    switch (f->kind) {
    case SWITCH: *(bool *)field = true; break;
    case POSITIVE: *(int32_t *)field = parse_integer(f->name, text, 1); break;
    case NATURAL: *(int32_t *)field = parse_integer(f->name, text, 0); break;
    case REAL: *(float *)field = parse_real(f->name, text); break;
    case TYPE: *(int32_t *)field = parse_type(f->name, text); break;
    case DEVICE: *(int32_t *)field = parse_device(f->name, text); break;
    }
}

static const flag *find_flag(const char *word) {
    size_t length = strcspn(word, "=");
    for (const flag *f = flags; f < flags + COUNT_OF(flags); f++)
        if (strlen(f->name) == length && !strncmp(word, f->name, length)) return f;
    quit(EXIT_USAGE, "unknown flag \"%s\"; `fovea --help` lists them", word);
}

static void fill_defaults(options *o) {
    if (!o->queries) o->queries = o->keys;
    if (!o->kv_heads) o->kv_heads = o->heads;
    if (!o->dim_v) o->dim_v = o->dim;
    if (!o->query_block) o->query_block = 1;
    if (!o->key_block) o->key_block = 1;
    if (!o->list_heads) o->list_heads = o->kv_heads;
    if (!o->kv_dtype) o->kv_dtype = o->dtype;
    if (!o->out_dtype) o->out_dtype = o->dtype <= FOVEA_BF16 ? o->dtype : FOVEA_BF16;
}

options parse_options(int count, char **words) {
    options o = {.device = UNSET,
                 .batch = 1,
                 .keys = 2048,
                 .heads = 16,
                 .dim = 128,
                 .dtype = FOVEA_BF16,
                 .window_left = UNSET,
                 .window_right = UNSET};
    for (int i = 0; i < count; i++) {
        const flag *f = find_flag(words[i]);
        const char *equals = strchr(words[i], '=');
        if (f->kind == SWITCH) {
            if (equals) quit(EXIT_USAGE, "%s takes no value", f->name);
            store(&o, f, "");
        } else {
            if (!equals && ++i == count) quit(EXIT_USAGE, "%s needs a value", f->name);
            store(&o, f, equals ? equals + 1 : words[i]);
        }
    }
    if (!o.list && (o.query_block || o.key_block || o.list_heads || o.whole_cache))
        quit(EXIT_USAGE, "--query-block, --key-block, --list-heads and --whole-cache need --list");
    fill_defaults(&o);
    if (o.out_dtype > FOVEA_BF16) quit(EXIT_USAGE, "--out-dtype must be f32, f16 or bf16");
    if (o.latent && o.dim_v > o.dim) quit(EXIT_USAGE, "--latent needs a --dim-v no larger than --dim");
    return o;
}
