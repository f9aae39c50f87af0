# Finds an nvcc that suits this machine, and decides which GPUs to build for.

# Sets `result` to the architectures of the GPUs present, as in 90.
function(fovea_present_architectures result)
    execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                    OUTPUT_VARIABLE present ERROR_QUIET TIMEOUT 20)
    string(REGEX MATCHALL "[0-9]+\\.[0-9]" present "${present}")
    string(REPLACE "." "" present "${present}")
    set(${result} "${present}" PARENT_SCOPE)
endfunction()

# Sets `result` to the newest major version of CUDA that this machine's driver runs; empty without a driver.
function(fovea_driver_major result)
    execute_process(COMMAND nvidia-smi OUTPUT_VARIABLE banner ERROR_QUIET TIMEOUT 20)
    string(REGEX MATCH "CUDA[A-Z ]* Version: *([0-9]+)" matched "${banner}")
    set(${result} "${CMAKE_MATCH_1}" PARENT_SCOPE)
endfunction()

# Sets `result` to an nvcc's version, as in 12.4.131; empty if the program does not give one.
function(fovea_nvcc_version result nvcc)
    execute_process(COMMAND ${nvcc} --version OUTPUT_VARIABLE banner ERROR_QUIET)
    string(REGEX MATCH "release [0-9.]+, V([0-9.]+)" matched "${banner}")
    set(${result} "${CMAKE_MATCH_1}" PARENT_SCOPE)
endfunction()

# Sets `result` to why an nvcc is unusable, or to nothing. An empty `driver_major` stands for any driver.
function(fovea_nvcc_fault result nvcc driver_major)
    fovea_nvcc_version(version ${nvcc})
    string(REGEX MATCH "^[0-9]+" major "${version}")
    set(fault "")
    if(NOT version)
        set(fault "it does not run, or is not nvcc")
    elseif(version VERSION_LESS 12.4)
        set(fault "it is version ${version}, and Fovea needs 12.4 or later")
    elseif(driver_major AND major GREATER driver_major)
        set(fault "it is version ${version}, and this machine's driver runs only CUDA ${driver_major}")
    else()
        set(trial ${PROJECT_BINARY_DIR}/CMakeFiles/fovea_trial)
        file(WRITE ${trial}.cu "__global__ void trial() {}\n")
        separate_arguments(flags UNIX_COMMAND "${FOVEA_NVCC_FLAGS}")
        execute_process(COMMAND ${nvcc} ${flags} -cubin -arch=sm_90 -o ${trial}.cubin ${trial}.cu
                        RESULT_VARIABLE failed OUTPUT_VARIABLE report ERROR_VARIABLE report)
        if(failed)
            string(SUBSTRING "${report}" 0 600 report)
            string(REPLACE "\n" "\n    " report "${report}")
            set(fault "it cannot compile an empty kernel. It needs CUDA's headers and a g++ that it supports:")
            string(APPEND fault "\n    ${report}")
        endif()
    endif()
    set(${result} "${fault}" PARENT_SCOPE)
endfunction()

# Sets `result` to every nvcc on the machine, best first. NVIDIA's wheel comes after any toolkit.
function(fovea_list_nvccs result)
    string(REPLACE ":" ";" path "$ENV{PATH}")
    file(GLOB versioned /usr/local/cuda-*)
    list(SORT versioned COMPARE NATURAL ORDER DESCENDING)
    list(TRANSFORM CMAKE_PREFIX_PATH APPEND /nvidia/cu13 OUTPUT_VARIABLE wheels)

    set(nvccs "")
    if(NOT "$ENV{CUDACXX}" STREQUAL "")
        find_program(named NAMES $ENV{CUDACXX} NO_CACHE)
        list(APPEND nvccs ${named})
    endif()
    foreach(place ${CMAKE_PREFIX_PATH} $ENV{CUDA_HOME} $ENV{CUDA_PATH} ${path} /usr/local/cuda ${versioned} ${wheels})
        unset(nvcc)
        find_program(nvcc nvcc PATHS ${place} PATH_SUFFIXES bin NO_DEFAULT_PATH NO_CACHE)
        list(APPEND nvccs ${nvcc})
    endforeach()
    list(FILTER nvccs EXCLUDE REGEX "-NOTFOUND$")
    list(REMOVE_DUPLICATES nvccs)
    set(${result} "${nvccs}" PARENT_SCOPE)
endfunction()

# Sets FOVEA_NVCC to the first usable nvcc, unless it names one already. Without one the build is for the CPU.
function(fovea_find_nvcc)
    if(FOVEA_NVCC) # it may be meant for another machine's driver
        set(nvccs ${FOVEA_NVCC})
        set(driver_major "")
    else()
        fovea_list_nvccs(nvccs)
        fovea_driver_major(driver_major)
    endif()

    set(faults "")
    foreach(nvcc ${nvccs})
        fovea_nvcc_fault(fault ${nvcc} "${driver_major}")
        if(NOT fault)
            set_property(CACHE FOVEA_NVCC PROPERTY VALUE ${nvcc})
            return()
        endif()
        message(STATUS "Fovea: passing over ${nvcc}")
        string(APPEND faults "  ${nvcc}: ${fault}\n")
    endforeach()
    if(NOT nvccs AND NOT driver_major) # nothing here suggests that a GPU is wanted
        return()
    endif()

    # pip shows nothing of a build that succeeds, so there a warning would go unread.
    set(level WARNING)
    if(FOVEA_NVCC OR SKBUILD)
        set(level FATAL_ERROR)
    endif()
    set(wanted "12.4 or later")
    if(driver_major EQUAL 12)
        set(wanted "12.4 to 12.9, for this machine's driver")
    endif()
    set(define -D)
    if(SKBUILD)
        set(define -Ccmake.define.)
    endif()
    message(${level} "Fovea found no usable nvcc, so it cannot build its GPU kernels.\n${faults}"
                     "Install CUDA ${wanted}, or name its compiler with\n  ${define}FOVEA_NVCC=<path>\n"
                     "To build for the CPU alone, give\n  ${define}FOVEA_CUDA=OFF\n")
endfunction()

# Sets `result` to the architectures that FOVEA_CUDA_ARCHITECTURES stands for, in rising order, and
# `ptx_result` to the one whose PTX is embedded for later GPUs, or to 0.
function(fovea_choose_architectures result ptx_result)
    execute_process(COMMAND ${FOVEA_NVCC} --list-gpu-code OUTPUT_VARIABLE known)
    string(REGEX MATCHALL "[0-9]+" known "${known}")
    list(FILTER known EXCLUDE REGEX "^([56].|7[0-4])$") # the kernels need Turing

    string(REGEX MATCHALL "[^,; ]+" wanted "${FOVEA_CUDA_ARCHITECTURES}")
    if(NOT wanted)
        fovea_present_architectures(wanted)
    endif()
    if(NOT wanted AND SKBUILD_STATE STREQUAL "wheel") # it will be installed beside some unknown GPU
        set(wanted all)
    endif()

    set(ptx 0)
    set(by_name ${FOVEA_CUDA_ARCHITECTURES})
    if(wanted STREQUAL "all")
        set(by_name OFF)
        set(ptx 90) # no older: from Hopper on, a launch counts on the kernel's griddepcontrol
        set(wanted 75 80 89 90 100 120)
        if(CMAKE_SYSTEM_PROCESSOR STREQUAL "aarch64")
            list(APPEND wanted 87) # Jetson Orin
        endif()
    endif()

    set(chosen "")
    foreach(arch ${wanted})
        if(arch IN_LIST known)
            list(APPEND chosen ${arch})
        elseif(by_name)
            list(JOIN known ", " known)
            message(FATAL_ERROR "FOVEA_CUDA_ARCHITECTURES has ${arch}; with this nvcc it takes all, or ${known}")
        elseif(arch GREATER 90)
            message(STATUS "Fovea: sm_${arch} is newer than this nvcc, so its driver will compile PTX")
            set(ptx 90)
        else()
            message(STATUS "Fovea: sm_${arch} is left out, as it is older than Turing")
        endif()
    endforeach()
    if(NOT chosen)
        set(chosen 90)
    endif()
    list(REMOVE_DUPLICATES chosen)
    list(SORT chosen COMPARE NATURAL)
    set(${result} ${chosen} PARENT_SCOPE)
    set(${ptx_result} ${ptx} PARENT_SCOPE)
endfunction()
