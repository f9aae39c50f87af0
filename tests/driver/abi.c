/* Checks Fovea's declarations of the driver against NVIDIA's. The file is compiled twice, once with
 * cuda.h in the place of driver_types.h, and the two lists of facts are compared. */
#ifdef FROM_TOOLKIT
#include <cuda.h>
#define FOVEA_CUDA_DRIVER_TYPES_H
#define FACTS toolkit_facts
#else
#define FACTS our_facts
#endif

#include <stdio.h>
#include <string.h>

#include "cuda/driver/api.h"

typedef struct {
    const char *text;
    size_t value;
} fact;

#define FACT(expression) \
    { #expression, expression }
#define QUOTE(name) #name

#ifdef FROM_TOOLKIT
/* cuda.h's macros turn each name into its symbol, and its prototypes must be of the table's types. */
#define X(name, suffix, parameters) \
    {QUOTE(name), __builtin_types_compatible_p(__typeof__(name), CUresult parameters)},
#else
#define X(name, suffix, parameters) {#name suffix, true},
#endif

const fact FACTS[] = {FACT(CUDA_SUCCESS),
                      FACT(CUDA_ERROR_INVALID_VALUE),
                      FACT(CUDA_ERROR_OUT_OF_MEMORY),
                      FACT(CUDA_ERROR_NO_DEVICE),
                      FACT(CUDA_ERROR_INVALID_CONTEXT),
                      FACT(CUDA_ERROR_LAUNCH_FAILED),
                      FACT(CUDA_ERROR_NOT_SUPPORTED),
                      FACT(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
                      FACT(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE),
                      FACT(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR),
                      FACT(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR),
                      FACT(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR),
                      FACT(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN),
                      FACT(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES),
                      FACT(CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION),
                      FACT(CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION),
                      FACT(CU_STREAM_CAPTURE_MODE_RELAXED),
                      FACT(CU_STREAM_CAPTURE_STATUS_NONE),
                      FACT(CU_MEM_ALLOCATION_TYPE_PINNED),
                      FACT(CU_MEM_LOCATION_TYPE_DEVICE),
                      FACT(CU_MEMPOOL_ATTR_RELEASE_THRESHOLD),
                      FACT(CU_TENSOR_MAP_DATA_TYPE_UINT8),
                      FACT(CU_TENSOR_MAP_DATA_TYPE_UINT16),
                      FACT(CU_TENSOR_MAP_DATA_TYPE_UINT32),
                      FACT(CU_TENSOR_MAP_INTERLEAVE_NONE),
                      FACT(CU_TENSOR_MAP_SWIZZLE_NONE),
                      FACT(CU_TENSOR_MAP_SWIZZLE_32B),
                      FACT(CU_TENSOR_MAP_SWIZZLE_64B),
                      FACT(CU_TENSOR_MAP_SWIZZLE_128B),
                      FACT(CU_TENSOR_MAP_L2_PROMOTION_NONE),
                      FACT(CU_TENSOR_MAP_L2_PROMOTION_L2_64B),
                      FACT(CU_TENSOR_MAP_L2_PROMOTION_L2_128B),
                      FACT(CU_TENSOR_MAP_L2_PROMOTION_L2_256B),
                      FACT(CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
                      FACT((uintptr_t)CU_STREAM_LEGACY),
                      FACT((uintptr_t)CU_STREAM_PER_THREAD),
                      FACT(sizeof(CUresult)),
                      FACT(sizeof(CUdevice)),
                      FACT(sizeof(CUdeviceptr)),
                      FACT(sizeof(CUlaunchAttribute)),
                      FACT(sizeof(CUlaunchConfig)),
                      FACT(sizeof(CUmemPoolProps)),
                      FACT(offsetof(CUlaunchAttribute, id)),
                      FACT(offsetof(CUlaunchAttribute, value.clusterDim.z)),
                      FACT(offsetof(CUlaunchAttribute, value.programmaticStreamSerializationAllowed)),
                      FACT(offsetof(CUlaunchConfig, gridDimX)),
                      FACT(offsetof(CUlaunchConfig, gridDimY)),
                      FACT(offsetof(CUlaunchConfig, gridDimZ)),
                      FACT(offsetof(CUlaunchConfig, blockDimX)),
                      FACT(offsetof(CUlaunchConfig, blockDimY)),
                      FACT(offsetof(CUlaunchConfig, blockDimZ)),
                      FACT(offsetof(CUlaunchConfig, sharedMemBytes)),
                      FACT(offsetof(CUlaunchConfig, hStream)),
                      FACT(offsetof(CUlaunchConfig, attrs)),
                      FACT(offsetof(CUlaunchConfig, numAttrs)),
                      FACT(offsetof(CUmemPoolProps, allocType)),
                      FACT(offsetof(CUmemPoolProps, location.type)),
                      FACT(offsetof(CUmemPoolProps, location.id)),
                      DRIVER_FUNCTIONS(X)};

#ifndef FROM_TOOLKIT
extern const fact toolkit_facts[];

int main(void) {
    int differences = 0;
    for (size_t i = 0; i < COUNT_OF(our_facts); i++) {
        fact ours = our_facts[i], theirs = toolkit_facts[i];
        if (ours.value == theirs.value && !strcmp(ours.text, theirs.text)) continue;
        printf("Fovea has %s = %zu, cuda.h has %s = %zu\n", ours.text, ours.value, theirs.text, theirs.value);
        differences++;
    }
    printf("%zu facts, %d differ\n", COUNT_OF(our_facts), differences);
    return differences != 0;
}
#endif
