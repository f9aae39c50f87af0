# Finds nvcc and decides which GPUs to build for.

# Sets FOVEA_NVCC. A toolkit on the machine comes before NVIDIA's wheel in a Python environment.
function(fovea_find_nvcc)
    find_program(FOVEA_NVCC NAMES $ENV{CUDACXX} nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda
                 PATH_SUFFIXES bin DOC "The CUDA compiler, 12.4 or later")
    find_program(FOVEA_NVCC nvcc PATH_SUFFIXES nvidia/cu13/bin)
endfunction()

# Sets `result` to the oldest driver API, as 1000 * major + 10 * minor, that loads this nvcc's output.
function(fovea_oldest_driver result)
    execute_process(COMMAND ${FOVEA_NVCC} --version OUTPUT_VARIABLE banner)
    if(NOT banner MATCHES "release (([0-9]+)\\.[0-9]+)" OR CMAKE_MATCH_1 VERSION_LESS 12.4)
        message(FATAL_ERROR "${FOVEA_NVCC} is not nvcc 12.4 or later. Name another with -DFOVEA_NVCC=<path>, "
                            "or build for the CPU alone with -DFOVEA_CUDA=OFF.")
    endif()
    set(${result} ${CMAKE_MATCH_2}000 PARENT_SCOPE)
endfunction()

# Sets `result` to the architectures that FOVEA_CUDA_ARCHITECTURES stands for, in rising order.
function(fovea_choose_architectures result)
    execute_process(COMMAND ${FOVEA_NVCC} --list-gpu-code OUTPUT_VARIABLE known)
    string(REGEX MATCHALL "[0-9]+" known "${known}")
    list(FILTER known EXCLUDE REGEX "^([56].|7[0-4])$") # the kernels need Turing

    set(by_name OFF)
    if(FOVEA_CUDA_ARCHITECTURES STREQUAL "all")
        set(wanted 75 80 89 90 100 120)
    elseif(FOVEA_CUDA_ARCHITECTURES STREQUAL "")
        execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                        OUTPUT_VARIABLE present ERROR_QUIET TIMEOUT 20)
        string(REGEX MATCHALL "[0-9]+\\.[0-9]" wanted "${present}")
        string(REPLACE "." "" wanted "${wanted}")
    else()
        string(REGEX MATCHALL "[^,; ]+" wanted "${FOVEA_CUDA_ARCHITECTURES}")
        set(by_name ON)
    endif()

    set(chosen "")
    foreach(arch ${wanted})
        if(arch IN_LIST known)
            list(APPEND chosen ${arch})
        elseif(by_name)
            list(JOIN known ", " known)
            message(FATAL_ERROR "FOVEA_CUDA_ARCHITECTURES has ${arch}; with this nvcc it takes all, or ${known}")
        else()
            message(STATUS "Fovea: sm_${arch} is left out, as it is older than Turing or newer than this nvcc")
        endif()
    endforeach()
    if(NOT chosen)
        set(chosen 90)
    endif()
    list(REMOVE_DUPLICATES chosen)
    list(SORT chosen COMPARE NATURAL)
    set(${result} ${chosen} PARENT_SCOPE)
endfunction()
