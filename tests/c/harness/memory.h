/* A case's memory. Each array has three copies: the one that the test writes, the one on the device,
 * and the result that comes back. The CPU gets a separate copy too, so every device is tested alike. */
#ifndef TESTS_MEMORY_H
#define TESTS_MEMORY_H

#include <stdint.h>

/* What new arrays are filled with: NaN in every floating-point type, and -1 in every integer one. */
enum { POISON = 0xff };

/* An input ends where its allocation does, so that a sanitizer sees a read past it. An output lies
 * between guard bytes, so that a write past it shows without one. */
typedef enum { INPUT, OUTPUT } array_role;

/* All of these last until the case ends. */
void *new_array(int64_t bytes, array_role role);
int32_t *new_integers(const int32_t *values, int64_t entries); /* an input that holds `values` */
void *new_scratch(int64_t bytes);                              /* zeros, on the host only */
void *new_workspace(uint64_t bytes);                           /* garbage, aligned to just 16 bytes */

/* Where a pointer into an array lies in its other copies. Null stays null. */
void *on_device(const void *pointer);
void *result_of(const void *pointer);

void upload_arrays(void);
void download_arrays(void); /* waits for the device first */

/* Allows these bytes to have changed, by copying them from the result. */
void accept_bytes(const void *pointer, int64_t bytes);

/* Fails if any other byte has changed since the upload. */
void expect_no_other_writes(void);

void free_arrays(void);

#endif
