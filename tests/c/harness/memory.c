/* Arrays mirrored on the device. */
#include "harness/memory.h"

#include <stdlib.h>
#include <string.h>

#include "harness/random.h"
#include "harness/runner.h"

enum {
    GUARD = 256,
    LARGEST_COMPARED_INPUT = 1 << 20, /* larger inputs are not read back */
    GARBAGE_BYTES = 1 << 20,          /* of a workspace; the rest keeps its poison */
    MAX_ARRAYS = 1024
};

typedef struct {
    uint8_t *host, *device, *result; /* guards included; the last two are made on first use */
    int64_t bytes, guard;
    bool mirrored;
} array;

static array arrays[MAX_ARRAYS];
static int count;

static void require(fovea_status status) {
    if (status != FOVEA_OK) abandon("%s: %s", fovea_status_name(status), fovea_last_error());
}

static uint8_t *allocate(int64_t bytes) {
    uint8_t *memory = malloc((size_t)bytes);
    if (!memory) abandon("no host memory for %lld bytes", (long long)bytes);
    return memory;
}

static array *add_array(int64_t bytes, int64_t guard, int fill) {
    if (count == MAX_ARRAYS) abandon("the case has too many arrays");
    array *a = &arrays[count++];
    *a = (array){.bytes = (bytes ? bytes : 1) + 2 * guard, .guard = guard};
    a->host = memset(allocate(a->bytes), fill, (size_t)a->bytes);
    return a;
}

void *new_array(int64_t bytes, array_role role) {
    array *a = add_array(bytes, role == OUTPUT ? GUARD : 0, POISON);
    a->mirrored = true;
    return a->host + a->guard;
}

int32_t *new_integers(const int32_t *values, int64_t entries) {
    return memcpy(new_array(entries * 4, INPUT), values, (size_t)entries * 4);
}

void *new_scratch(int64_t bytes) {
    return add_array(bytes, 0, 0)->host;
}

void *new_workspace(uint64_t bytes) {
    uint8_t *workspace = (uint8_t *)new_array((int64_t)bytes + 16, OUTPUT) + 16;
    uint64_t key = draw_key();
    if (key % 2) return workspace;
    for (uint64_t at = 0; at + sizeof key <= bytes && at < GARBAGE_BYTES; at += sizeof key) {
        key = mix(key, 0);
        memcpy(workspace + at, &key, sizeof key);
    }
    return workspace;
}

static array *find_array(const void *pointer) {
    for (array *a = arrays; a < arrays + count; a++)
        if (a->mirrored && (uintptr_t)pointer - (uintptr_t)a->host < (uintptr_t)a->bytes) return a;
    abandon("the test uses a pointer outside its arrays");
}

static uint8_t *device_copy(array *a) {
    if (!a->device) require(fovea_allocate(settings.device, (uint64_t)a->bytes, (void **)&a->device));
    return a->device;
}

void *on_device(const void *pointer) {
    if (!pointer) return NULL;
    array *a = find_array(pointer);
    return device_copy(a) + ((const uint8_t *)pointer - a->host);
}

void *result_of(const void *pointer) {
    if (!pointer) return NULL;
    array *a = find_array(pointer);
    if (!a->result) abandon("the test reads a result that it has not downloaded");
    return a->result + ((const uint8_t *)pointer - a->host);
}

void upload_arrays(void) {
    for (array *a = arrays; a < arrays + count; a++)
        if (a->mirrored) require(fovea_copy(settings.device, device_copy(a), a->host, (uint64_t)a->bytes));
}

void download_arrays(void) {
    require(fovea_synchronize(settings.device, NULL));
    for (array *a = arrays; a < arrays + count; a++) {
        if (!a->device || (!a->guard && a->bytes > LARGEST_COMPARED_INPUT)) continue;
        if (!a->result) a->result = allocate(a->bytes);
        require(fovea_copy(settings.device, a->result, a->device, (uint64_t)a->bytes));
    }
}

void accept_bytes(const void *pointer, int64_t bytes) {
    if (bytes) memcpy((void *)pointer, result_of(pointer), (size_t)bytes);
}

void expect_no_other_writes(void) {
    for (array *a = arrays; a < arrays + count; a++) {
        if (!a->result || !memcmp(a->host, a->result, (size_t)a->bytes)) continue;
        int64_t at = 0;
        while (a->host[at] == a->result[at]) at++;
        fail("byte %lld of an %s of %lld bytes is 0x%02x and should be 0x%02x", (long long)(at - a->guard),
             a->guard ? "output" : "input", (long long)(a->bytes - 2 * a->guard), a->result[at], a->host[at]);
    }
}

void free_arrays(void) {
    while (count) {
        array *a = &arrays[--count];
        if (a->device) require(fovea_free(settings.device, a->device));
        free(a->host);
        free(a->result);
    }
}
