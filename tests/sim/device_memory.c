/* Simulated instructions check each access against the list of allocations. For plain C accesses, an
 * allocation lies between inaccessible pages, and the slack that alignment leaves is watched. */
#include "device_memory.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "machine.h"
#include "sanitizer.h"

enum {
    ALIGNMENT = 256,
    GUARD_BYTES = 64 << 10,
    /* Only this much is filled, so that tests of 64-bit offsets need not back their whole range. */
    FILLED_BYTES = 64 << 20
};

typedef struct allocation {
    uint8_t *start;
    size_t bytes;
    uint8_t *pages; /* accessible; the guards lie on either side */
    size_t page_bytes;
    struct allocation *next;
} allocation;

static allocation *allocations;

void *sim_allocate(size_t bytes) {
    if (bytes > 1ull << 40) return NULL;
    allocation *a = malloc(sizeof *a);
    if (!a) return NULL;
    size_t padded = (size_t)round_up((int64_t)bytes, ALIGNMENT),
           page_bytes = (size_t)round_up((int64_t)bytes, GUARD_BYTES);
    uint8_t *guard = mmap(NULL, GUARD_BYTES + page_bytes + GUARD_BYTES, PROT_NONE,
                          MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (guard == MAP_FAILED || mprotect(guard + GUARD_BYTES, page_bytes, PROT_READ | PROT_WRITE)) {
        if (guard != MAP_FAILED) munmap(guard, GUARD_BYTES + page_bytes + GUARD_BYTES);
        free(a);
        return NULL;
    }
    uint8_t *pages = guard + GUARD_BYTES, *start = pages + page_bytes - padded;
    memset(start, NAN_BYTE, bytes < FILLED_BYTES ? bytes : FILLED_BYTES);
    memset(start + bytes, NAN_BYTE, padded - bytes);
    POISON(pages, page_bytes - padded);
    POISON(start + bytes, padded - bytes);
    *a = (allocation){start, bytes, pages, page_bytes, allocations};
    allocations = a;
    return start;
}

bool sim_free(void *memory) {
    allocation **link = &allocations;
    while (*link && (*link)->start != memory) link = &(*link)->next;
    allocation *a = *link;
    if (!a) return false;

    uint8_t *slack = a->start + a->bytes, *end = a->pages + a->page_bytes;
    UNPOISON(a->pages, (size_t)(a->start - a->pages));
    UNPOISON(slack, (size_t)(end - slack));
    while (slack < end && *slack == NAN_BYTE) slack++;
    bool intact = slack == end;
    munmap(a->pages - GUARD_BYTES, GUARD_BYTES + a->page_bytes + GUARD_BYTES);
    *link = a->next;
    free(a);
    return intact;
}

/* Moves a hit to the front, since accesses come in runs. */
bool sim_is_allocated(const void *start, size_t bytes) {
    for (allocation **link = &allocations, *a; (a = *link); link = &a->next) {
        uintptr_t offset = (uintptr_t)start - (uintptr_t)a->start;
        if (offset > a->bytes) continue;
        *link = a->next;
        a->next = allocations;
        allocations = a;
        return bytes <= a->bytes - offset;
    }
    return false;
}
