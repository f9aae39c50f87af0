cmake_minimum_required(VERSION 3.22)

file(STRINGS include/fovea.h version REGEX "^#define FOVEA_VERSION_")
string(REGEX MATCHALL "[0-9]+" version "${version}")
list(JOIN version . version)
project(fovea VERSION ${version} DESCRIPTION "Fused attention for NVIDIA GPUs and any CPU" LANGUAGES C)

option(FOVEA_CUDA "Build the GPU kernels, if nvcc is found" ON)
set(FOVEA_CUDA_ARCHITECTURES "" CACHE STRING "A list such as 80;90, or all. Empty: the GPUs present")
option(FOVEA_CUDA_OLDER_PATHS "Also build older GPUs' kernels for newer ones, for FOVEA_CUDA_ARCH" OFF)
set(FOVEA_NVCC "" CACHE FILEPATH "The CUDA compiler, 12.4 or later. Empty: the first usable one")
set(FOVEA_NVCC_FLAGS "" CACHE STRING "More flags for nvcc")
set(FOVEA_KERNELS "" CACHE STRING "Build only some GPU kernels: a regular expression on names, or sample")
option(FOVEA_OTHER_SOURCES "Also build every kernel of the sources in which FOVEA_KERNELS matches none" OFF)
set(FOVEA_SIMULATED_ONLY "" CACHE STRING "A regular expression on the kernels to build for the simulator alone")
option(FOVEA_OPENMP "Run the CPU back end on several threads by default: the program's OpenMP's, or its own" ON)
set(FOVEA_GGML "" CACHE PATH "The source of a ggml to build a back end for, such as llama.cpp/ggml")
option(FOVEA_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
option(FOVEA_WERROR "Treat warnings as errors" OFF)
if(PROJECT_IS_TOP_LEVEL AND NOT SKBUILD)
    set(standalone ON)
else()
    set(standalone OFF)
endif()
option(FOVEA_TESTS "Build the tests, the simulator and the examples" ${standalone})
option(FOVEA_INSTALL "Install the C library, its header and the command" ${standalone})

if(PROJECT_IS_TOP_LEVEL)
    if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
        set(CMAKE_BUILD_TYPE Release CACHE STRING "The kind of build" FORCE)
    endif()
    set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
endif()

include(GNUInstallDirs)
include(cmake/options.cmake)
include(cmake/variants.cmake)
include(cmake/kernels.cmake)

# Host code is compiled once, for the shared library, the static one and the simulator's.
file(GLOB_RECURSE host_sources CONFIGURE_DEPENDS src/core/*.c src/cuda/*.c)
list(FILTER host_sources EXCLUDE REGEX "/src/cuda/(kernels/|driver/libcuda\\.c$)")
add_library(fovea_host OBJECT ${host_sources})
target_link_libraries(fovea_host PRIVATE fovea_options)
add_subdirectory(src/cpu)

# What the simulator replaces: the way to the driver, and the compiled kernels.
add_library(fovea_hardware OBJECT src/cuda/driver/libcuda.c)
target_link_libraries(fovea_hardware PRIVATE fovea_options)
fovea_embed_kernels(fovea_hardware)

# Adds a libfovea made of the host code and the given sources.
function(fovea_add_library target type)
    add_library(${target} ${type} $<TARGET_OBJECTS:fovea_host> $<TARGET_OBJECTS:fovea_cpu> ${ARGN})
    target_include_directories(${target} PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
    target_link_libraries(${target} PRIVATE $<BUILD_INTERFACE:fovea_options> ${FOVEA_SYSTEM_LIBRARIES})
    set_target_properties(${target} PROPERTIES OUTPUT_NAME fovea)
    if(type STREQUAL SHARED)
        set_target_properties(${target} PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})
    endif()
endfunction()

fovea_add_library(fovea SHARED $<TARGET_OBJECTS:fovea_hardware>)
fovea_add_library(fovea_static STATIC $<TARGET_OBJECTS:fovea_hardware>)
add_library(fovea::fovea ALIAS fovea)
add_library(fovea::fovea_static ALIAS fovea_static)

add_subdirectory(reference)
file(GLOB cli_sources CONFIGURE_DEPENDS cli/*.c)
add_executable(fovea_cli ${cli_sources})
target_link_libraries(fovea_cli PRIVATE fovea fovea_reference fovea_options)
target_link_options(fovea_cli PRIVATE LINKER:--enable-new-dtags) # LD_LIBRARY_PATH can substitute the simulator
set_target_properties(fovea_cli PROPERTIES OUTPUT_NAME fovea)

if(FOVEA_GGML)
    add_subdirectory(ggml)
endif()

if(FOVEA_INSTALL)
    include(cmake/install.cmake)
endif()

if(FOVEA_TESTS)
    enable_testing()
    find_package(OpenMP QUIET COMPONENTS C) # only tests link it
    # tests/sim adds fv_open_driver and fv_kernel_images.
    fovea_add_library(fovea_sim SHARED)
    fovea_describe_targets(fovea_sim ARCHITECTURES 75 PTX 75 OLDER_PATHS ON DRIVER 12000)
    set_target_properties(fovea_sim PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/sim)
    foreach(directory tests/sim tests/c tests/plan tests/process tests/driver tests/cli examples)
        add_subdirectory(${directory})
    endforeach()
endif()

add_subdirectory(python)
