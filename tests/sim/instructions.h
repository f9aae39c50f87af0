/* The simulated instructions that have state or involve other threads. ptx/ wraps them for kernels. */
#ifndef FOVEA_SIM_INSTRUCTIONS_H
#define FOVEA_SIM_INSTRUCTIONS_H

#include "core/common.h"
#include "cuda/shared/tensor_map_type.h"

/* What a kernel's row compiles to, and what the simulated driver loads as a module. */
typedef struct {
    const char *name;
    void (*entry)(const void *params);
    int32_t threads, resident;
    size_t params_bytes;
} sim_kernel;

/* block.c */
int32_t sim_thread_index(void);
int32_t sim_thread_count(void);
int32_t sim_block_index(void);
int32_t sim_block_count(void);
uint8_t *sim_shared_memory(void);
uint32_t sim_shared_address(const void *pointer);
void sim_await_earlier_kernels(void);
void sim_set_registers(int32_t count, bool raise);

/* These check bounds and alignment, and return the memory. */
void *sim_shared(uint32_t address, uint32_t bytes, uint32_t alignment);
void *sim_global(const void *pointer, size_t bytes, size_t alignment);
void sim_require_allocated(const void *pointer, size_t bytes);

/* barrier.c */
void sim_named_barrier(int32_t id, int32_t threads, bool wait);
void sim_barrier_init(uint32_t address, uint32_t arrivals);
void sim_barrier_arrive(uint32_t address, uint32_t expected_bytes);
void sim_barrier_wait(uint32_t address, uint32_t parity);
void sim_raise_counter(uint32_t *counter);
void sim_await_counter(const uint32_t *counter, uint32_t count);

/* warp.c. sim_exchange returns the word of every lane, valid until this lane's next rendezvous. */
const uint32_t *sim_exchange(const char *instruction, uint32_t word);
void sim_load_matrices(uint32_t *words, uint32_t address, bool transposed);
void sim_store_matrices(const uint32_t *words, uint32_t address);

/* copy.c */
void sim_copy_async(uint32_t to, const void *from, size_t bytes); /* zeros fill the rest of 16 */
void sim_copy_commit(void);
void sim_copy_wait(int32_t pending);

/* tma.c */
void sim_tma_load(uint32_t to, const tensor_map *map, uint32_t barrier, const int32_t *corner);
void sim_tma_store(uint32_t from, const tensor_map *map, const int32_t *corner);
void sim_tma_prefetch(const tensor_map *map, const int32_t *corner);
void sim_bulk_load(uint32_t to, const void *from, uint32_t bytes, uint32_t barrier);
void sim_bulk_store(float *to, uint32_t from, uint32_t bytes, bool adds);
void sim_tma_store_commit(void);
void sim_tma_store_wait(void);

/* matrix.c */
enum { SIM_U8 = 0 }; /* an operand type that is no fovea_dtype */

typedef struct {
    int32_t n, a_type, b_type;
    bool accumulate, transpose_b, transpose_a;
} sim_wgmma_form;

/* F32 stands for TF32. */
void sim_mma(int dtype, float *d, const uint32_t *a, uint32_t b0, uint32_t b1);
/* A is `a_words`, or where that is null, the descriptor `a`. */
void sim_wgmma(sim_wgmma_form form, void *d, const uint32_t *a_words, uint64_t a, uint64_t b);
void sim_wgmma_fence(void);
void sim_wgmma_commit(void);
void sim_wgmma_wait(int32_t pending);

#endif
