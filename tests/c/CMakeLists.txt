# One program, written against fovea.h alone, for the CPU, the simulator and a real GPU.

file(GLOB sources CONFIGURE_DEPENDS harness/*.c cases/*.c)
list(FILTER sources EXCLUDE REGEX "/runner\\.c$")

add_library(fovea_test_options INTERFACE)
target_include_directories(fovea_test_options INTERFACE . ${PROJECT_SOURCE_DIR})
target_compile_definitions(fovea_test_options INTERFACE _GNU_SOURCE)
target_compile_options(fovea_test_options INTERFACE -fno-math-errno)
target_link_libraries(fovea_test_options INTERFACE fovea_options)
if(OpenMP_C_FOUND)
    target_link_libraries(fovea_test_options INTERFACE OpenMP::OpenMP_C)
else()
    target_compile_options(fovea_test_options INTERFACE -Wno-unknown-pragmas)
endif()

add_library(fovea_test_cases OBJECT ${sources})
target_link_libraries(fovea_test_cases PRIVATE fovea_reference fovea_test_options)

function(add_test_program target library default_device)
    add_executable(${target} harness/runner.c $<TARGET_OBJECTS:fovea_test_cases>)
    target_compile_definitions(${target} PRIVATE "DEFAULT_DEVICE=${default_device}")
    target_link_libraries(${target} PRIVATE ${library} fovea_test_options)
    set_target_properties(${target} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
endfunction()

function(add_cases name label environment)
    add_test(NAME ${name} COMMAND ${ARGN})
    set_tests_properties(${name} PROPERTIES LABELS ${label} ENVIRONMENT "${environment}" SKIP_RETURN_CODE 77)
endfunction()

# A build with only some kernels refuses the problems of the others.
if(FOVEA_KERNELS)
    set(partial --allow-unsupported)
endif()

# The CPU's best instruction set takes every case, and the others, which share its source, a sample. The sanitizers
# are slow, so there all take smaller samples. The strides are prime, to cross the cases' loops.
set(lesser_sample --shard 1/3)
set(model_sample --shard 0/2)
set(hopper_stride 2)
set(portable_stride 17)
if(FOVEA_SANITIZE)
    set(best_sample --small --shard 0/7)
    set(lesser_sample --shard 1/17)
    set(model_sample --shard 1/11)
    set(direct_sample --shard 0/5)
    set(hopper_stride 17)
    set(portable_stride 37)
endif()

add_test_program(fovea_tests fovea FOVEA_CPU)
add_cases(cpu cpu "" fovea_tests --device cpu ${best_sample})
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64")
    # On a processor without an instruction set, ctest lists its entry as skipped.
    add_cases(cpu_avx512 cpu FOVEA_CPU_ISA=avx512 fovea_tests --device cpu --small ${lesser_sample})
    add_cases(cpu_avx2 cpu FOVEA_CPU_ISA=avx2 fovea_tests --device cpu --small ${lesser_sample})

    add_test_program(fovea_tests_amx fovea_static FOVEA_CPU)
    target_sources(fovea_tests_amx PRIVATE ../amx/model.c)
    set_source_files_properties(../amx/model.c PROPERTIES COMPILE_OPTIONS "-O2;-ffp-contract=off;-Wno-psabi")
    add_cases(cpu_amx_model cpu FOVEA_CPU_ISA=amx fovea_tests_amx --small --kernel cpu_amx ${model_sample})
endif()
add_cases(cpu_baseline cpu FOVEA_CPU_ISA=baseline fovea_tests --device cpu --small ${lesser_sample})
add_cases(skipping_every_case_fails cpu "" ${CMAKE_COMMAND} -DPROGRAM=$<TARGET_FILE:fovea_tests>
          "-DARGUMENTS=--small --filter hard/far-offsets" -DSTATUS=1 "-DPATTERN=0 passed, 0 failed, [1-9]"
          -P ${PROJECT_SOURCE_DIR}/tests/cli/expect.cmake)
add_cases(gpu gpu "" fovea_tests --device gpu ${partial})
add_cases(gpu_persistent gpu "" fovea_tests --device gpu --persistent ${partial})
add_cases(gpu_portable gpu "" fovea_tests --device gpu --portable ${partial})

if(TARGET fovea_sim)
    add_test_program(fovea_tests_sim fovea_sim "FOVEA_CUDA(0)")
    # The direct kernels would take most cases of the simulator's sizes, so they have a run of their own.
    foreach(shard 0 1)
        add_cases(sim_90_${shard} sim "FOVEA_SIM_ARCH=90;FOVEA_SIM_SMS=4"
                  fovea_tests_sim --persistent --shard ${shard}/${hopper_stride} ${partial})
    endforeach()
    add_cases(sim_90_kernels sim FOVEA_SIM_ARCH=90 fovea_tests_sim --filter kernels/ ${partial})
    if(FOVEA_VARIANTS MATCHES direct_)
        add_cases(sim_90_direct sim FOVEA_SIM_SMS=20
                  fovea_tests_sim --kernel direct_ --exclude backward/,kernels/ ${direct_sample} ${partial})
    endif()
    # Enough multiprocessors for several workers on one range, and for many cuts in one sequence.
    add_cases(sim_90_stream_k sim FOVEA_SIM_SMS=71 fovea_tests_sim --persistent --filter stream-k/ ${partial})
    # The other architectures share one family of persistent kernels, so each takes a different sample.
    # These have the kernels of sm_80, and three of them the same shared memory, so each takes a third of the cases.
    set(kernel_sample_100 --shard 0/3)
    set(kernel_sample_86 --shard 0/3)
    set(kernel_sample_89 --shard 1/3)
    set(kernel_sample_120 --shard 2/3)
    set(shard 0)
    foreach(arch 75 80 86 89 100 120)
        add_cases(sim_${arch} sim "FOVEA_SIM_ARCH=${arch};FOVEA_SIM_SMS=4"
                  fovea_tests_sim --persistent --shard ${shard}/${portable_stride} ${partial})
        add_cases(sim_${arch}_kernels sim FOVEA_SIM_ARCH=${arch}
                  fovea_tests_sim --filter kernels/ ${kernel_sample_${arch}} ${partial})
        math(EXPR shard "${shard} + 1")
    endforeach()
endif()

include(CheckLanguage)
if(NOT CMAKE_CROSSCOMPILING)
    check_language(CXX)
endif()
if(CMAKE_CXX_COMPILER)
    enable_language(CXX)
    add_executable(fovea_from_cpp from_cpp.cpp)
    set_target_properties(fovea_from_cpp PROPERTIES CXX_STANDARD 17 CXX_STANDARD_REQUIRED ON CXX_EXTENSIONS OFF)
    target_link_libraries(fovea_from_cpp PRIVATE fovea fovea_test_options)
    add_cases(from_cpp cpu "" fovea_from_cpp)
endif()
