# The CPU back end. Each file in isa/ compiles the same kernel for one instruction set.
file(GLOB sources CONFIGURE_DEPENDS *.c)
add_library(fovea_cpu OBJECT ${sources} isa/baseline.c)
target_link_libraries(fovea_cpu PRIVATE fovea_options)
set_source_files_properties(parallel.c PROPERTIES COMPILE_DEFINITIONS FOVEA_THREADS=$<BOOL:${FOVEA_OPENMP}>)
set_target_properties(fovea_cpu PROPERTIES POSITION_INDEPENDENT_CODE ON C_VISIBILITY_PRESET hidden)

# Only the multiply-adds that the source spells out are fused, so inlining cannot change a result.
target_compile_options(fovea_cpu PRIVATE -ffp-contract=off)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
    target_sources(fovea_cpu PRIVATE isa/avx2.c isa/avx512.c isa/avx512_bf16.c isa/amx.c isa/amx_permission.c)
    set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma)
    set_source_files_properties(isa/avx2.c PROPERTIES COMPILE_OPTIONS "-mavx2;-mfma;-mf16c")
    set_source_files_properties(isa/avx512.c PROPERTIES COMPILE_OPTIONS "${avx512}")
    set_source_files_properties(isa/avx512_bf16.c isa/amx.c PROPERTIES COMPILE_OPTIONS "${avx512};-mavx512bf16;-mavx512vbmi")
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64|ARM64)$")
    target_sources(fovea_cpu PRIVATE isa/neon.c)
    # GCC's first scheduling pass hoists so many loads that the products' sums spill.
    target_compile_options(fovea_cpu PRIVATE $<$<C_COMPILER_ID:GNU>:-fno-schedule-insns>)
endif()
