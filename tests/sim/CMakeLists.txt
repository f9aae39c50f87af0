# Completes fovea_sim with the simulated driver, and with every kernel compiled for the host.

include(CheckCSourceRuns)

add_library(fovea_sim_options INTERFACE)
target_link_libraries(fovea_sim_options INTERFACE fovea_options)
target_include_directories(fovea_sim_options INTERFACE ${CMAKE_CURRENT_SOURCE_DIR})
# As nvcc does, fuse multiplications with additions and let kernels view memory under several types.
target_compile_options(fovea_sim_options INTERFACE -O2 -ffp-contract=fast -fno-strict-aliasing -fno-math-errno)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64" AND NOT CMAKE_CROSSCOMPILING)
    check_c_source_runs("int main(void) { return !__builtin_cpu_supports(\"avx2\"); }" FOVEA_HOST_HAS_AVX2)
    if(FOVEA_HOST_HAS_AVX2)
        target_compile_options(fovea_sim_options INTERFACE -mavx2 -mfma)
    endif()
    # Fibers return on stacks that a shadow stack knows nothing of.
    target_compile_options(fovea_sim_options INTERFACE -fcf-protection=none)
endif()

set(kernels "")
set(declarations "")
set(entries "")
foreach(name ${FOVEA_VARIANTS})
    # CMake compiles a source once per target, so each row gets a file that includes its kernel.
    set(source ${CMAKE_CURRENT_BINARY_DIR}/kernels/${name}.c)
    file(CONFIGURE OUTPUT ${source} CONTENT "#include \"${FOVEA_VARIANT_${name}_SOURCE}\"\n")
    set_source_files_properties(${source} PROPERTIES COMPILE_DEFINITIONS "${FOVEA_VARIANT_${name}_DEFINITIONS}")
    list(APPEND kernels ${source})
    string(APPEND declarations "extern const sim_kernel sim_kernel_${name};\n")
    string(APPEND entries "    [KERNEL_${name}] = &sim_kernel_${name},\n")
endforeach()
configure_file(images.c.in images.c @ONLY)
if(FOVEA_SANITIZE) # optimising an instrumented kernel takes longer than running it
    set_source_files_properties(${kernels} PROPERTIES COMPILE_OPTIONS -Og)
endif()

add_library(fovea_sim_machine OBJECT barrier.c block.c copy.c device_memory.c driver.c fiber.c matrix.c tma.c warp.c
            ${CMAKE_CURRENT_BINARY_DIR}/images.c ${kernels})
target_link_libraries(fovea_sim_machine PRIVATE fovea_sim_options)
# Most of the time goes here, and its accesses to shared memory are checked by hand.
set_source_files_properties(matrix.c PROPERTIES COMPILE_OPTIONS "-O3;-fno-trapping-math;-fno-sanitize=all")
target_sources(fovea_sim PRIVATE $<TARGET_OBJECTS:fovea_sim_machine>)

# The simulator has to bite: a case that passes must fail once a mistake is injected into its kernel.
function(add_injection mistake kernel)
    if(NOT kernel IN_LIST FOVEA_VARIANTS)
        return()
    endif()
    set(command fovea_tests_sim --persistent --filter basic/bf16/128/many-keys --exclude backward/
                --kernel ${kernel} ${ARGN})
    add_test(NAME sim_catches_${mistake} COMMAND ${command})
    set_tests_properties(sim_catches_${mistake} PROPERTIES LABELS sim
                         ENVIRONMENT "FOVEA_SIM_ARCH=90;FOVEA_SIM_INJECT=${mistake}"
                         PASS_REGULAR_EXPRESSION "\n0 passed, 1 failed" FAIL_REGULAR_EXPRESSION "no known mistake")
    if(NOT TEST sim_passes_${kernel})
        add_test(NAME sim_passes_${kernel} COMMAND ${command})
        set_tests_properties(sim_passes_${kernel} PROPERTIES LABELS sim ENVIRONMENT "FOVEA_SIM_ARCH=90"
                             PASS_REGULAR_EXPRESSION "\n1 passed, 0 failed")
    endif()
endfunction()

add_injection(no_barrier_wait hopper_bf16_128)
add_injection(no_wgmma_wait hopper_bf16_128)
add_injection(wrong_swizzle hopper_bf16_128)
add_injection(no_copy_wait portable_bf16_128 --portable)
