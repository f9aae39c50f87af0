# Compiles each row of variants.def to <build>/kernels/<name>.fatbin, and embeds those images.

include(${CMAKE_CURRENT_LIST_DIR}/toolkit.cmake)

# The GPUs of Jetson boards run only their own code, and no other GPU runs it. src/cuda/driver/device.c agrees.
set(FOVEA_TEGRA_ARCHITECTURES 87 88 101)

# Sets `result` to nvcc's -gencode flags for a row: none if it runs on none of `architectures`.
# A cubin also runs on the later minor versions of its architecture, so each major version needs one, and
# each Tegra architecture another.
function(fovea_gencode result name architectures ptx)
    set(min ${FOVEA_VARIANT_${name}_MIN_ARCH})
    set(max ${FOVEA_VARIANT_${name}_MAX_ARCH})
    set(flags "")
    if(min EQUAL 90 AND max EQUAL 90)
        if(90 IN_LIST architectures)
            set(flags -gencode=arch=compute_90a,code=sm_90a)
        endif()
        set(${result} "${flags}" PARENT_SCOPE)
        return()
    endif()

    if(max EQUAL 0 OR FOVEA_CUDA_OLDER_PATHS)
        set(max 9999)
    endif()
    math(EXPR min_major "${min} / 10")
    set(covered "")
    foreach(arch ${architectures})
        math(EXPR major "${arch} / 10")
        set(family ${major})
        if(arch IN_LIST FOVEA_TEGRA_ARCHITECTURES)
            set(family ${arch})
        elseif(major EQUAL min_major AND arch LESS min)
            set(arch ${min})
        endif()
        if(arch GREATER_EQUAL min AND arch LESS_EQUAL max AND NOT family IN_LIST covered)
            list(APPEND covered ${family})
            # Hopper's PTX has all that these kernels use later on, and sharing it runs nvcc's front end once.
            set(virtual ${arch})
            if(arch GREATER 90 AND min LESS_EQUAL 90)
                set(virtual 90)
            endif()
            list(APPEND flags -gencode=arch=compute_${virtual},code=sm_${arch})
        endif()
    endforeach()
    if(ptx AND min LESS_EQUAL ptx AND max GREATER ptx)
        list(APPEND flags -gencode=arch=compute_${ptx},code=compute_${ptx})
    endif()
    set(${result} "${flags}" PARENT_SCOPE)
endfunction()

function(fovea_compile_kernel name image gencode compression)
    set(source ${FOVEA_VARIANT_${name}_SOURCE})
    set(script ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/run_nvcc.cmake)
    list(TRANSFORM FOVEA_VARIANT_${name}_DEFINITIONS PREPEND -D OUTPUT_VARIABLE definitions)
    separate_arguments(extra_flags UNIX_COMMAND "${FOVEA_NVCC_FLAGS}")
    set(command ${FOVEA_NVCC} -x cu -fatbin -O3 ${gencode} ${compression} -Xptxas=-v ${definitions}
        -I${PROJECT_SOURCE_DIR}/include -I${PROJECT_SOURCE_DIR}/src -I${PROJECT_SOURCE_DIR}/src/cuda
        ${extra_flags} -MD -MF ${image}.d -o ${image} ${source})
    # The command is a file, so that every generator rebuilds exactly the rows that change.
    file(CONFIGURE OUTPUT ${image}.command CONTENT "@command@" @ONLY)
    add_custom_command(
        OUTPUT ${image}
        COMMAND ${CMAKE_COMMAND} -DIMAGE=${image} -P ${script}
        DEPENDS ${source} ${script} ${image}.command
        DEPFILE ${image}.d
        COMMENT "Compiling kernel ${name}"
        VERBATIM)
endfunction()

# Adds the definition of fv_image_targets (src/cuda/driver/images.h) to a target.
function(fovea_describe_targets target)
    cmake_parse_arguments(PARSE_ARGV 1 arg "" "PTX;OLDER_PATHS;DRIVER" ARCHITECTURES)
    list(JOIN arg_ARCHITECTURES ", " architectures)
    set(older_paths false)
    if(arg_OLDER_PATHS)
        set(older_paths true)
    endif()
    set(source ${PROJECT_BINARY_DIR}/kernels/${target}_targets.c)
    configure_file(${CMAKE_CURRENT_FUNCTION_LIST_DIR}/targets.c.in ${source} @ONLY)
    target_sources(${target} PRIVATE ${source})
endfunction()

# Adds everything that src/cuda/driver/images.h declares to a target.
function(fovea_embed_kernels target)
    set(architectures 0)
    set(ptx 0)
    set(driver 0)
    set(names "")
    # `make run` gives FOVEA_ONLY_RUNNABLE. It holds for one configuration, so that later builds are whole.
    set(runnable ON)
    if(FOVEA_ONLY_RUNNABLE AND NOT FOVEA_CUDA_ARCHITECTURES)
        fovea_present_architectures(runnable)
    endif()
    unset(FOVEA_ONLY_RUNNABLE CACHE)
    if(FOVEA_CUDA AND runnable)
        fovea_find_nvcc()
    endif()

    if(NOT FOVEA_CUDA)
        message(STATUS "Fovea: building for the CPU only, as FOVEA_CUDA is off")
    elseif(NOT runnable)
        message(STATUS "Fovea: building for the CPU only, as there is no GPU; a plain `make` adds the GPU kernels")
    elseif(NOT FOVEA_NVCC)
        message(STATUS "Fovea: building for the CPU only, as no usable nvcc was found")
    else()
        fovea_nvcc_version(version ${FOVEA_NVCC})
        string(REGEX REPLACE "\\..*" 000 driver ${version}) # any driver of the same major version will do
        set(compression -Xfatbin=-compress-all)
        if(version VERSION_GREATER_EQUAL 13) # drivers before 12.4 cannot unpack it
            list(APPEND compression --compress-mode=size)
        endif()
        fovea_choose_architectures(architectures ptx)
        set(names ${FOVEA_VARIANTS})
        list(FILTER names EXCLUDE REGEX "^(${FOVEA_SIMULATED_ONLY})$")
        list(JOIN architectures ", sm_" listed)
        message(STATUS "Fovea: building GPU kernels for sm_${listed} with ${FOVEA_NVCC}")
    endif()

    set(images "")
    set(embeddings "")
    set(entries "")
    foreach(name ${names})
        fovea_gencode(gencode ${name} "${architectures}" ${ptx})
        if(gencode)
            set(image ${PROJECT_BINARY_DIR}/kernels/${name}.fatbin)
            fovea_compile_kernel(${name} ${image} "${gencode}" "${compression}")
            list(APPEND images ${image})
            string(APPEND embeddings "EMBED(fv_image_${name}, \"${image}\");\n")
            string(APPEND entries "    [KERNEL_${name}] = fv_image_${name},\n")
        endif()
    endforeach()
    add_custom_target(fovea_kernels DEPENDS ${images})
    add_dependencies(${target} fovea_kernels)

    set(source ${PROJECT_BINARY_DIR}/kernels/images.c)
    configure_file(${CMAKE_CURRENT_FUNCTION_LIST_DIR}/images.c.in ${source} @ONLY)
    set_source_files_properties(${source} PROPERTIES OBJECT_DEPENDS "${images}")
    target_sources(${target} PRIVATE ${source})
    fovea_describe_targets(${target} ARCHITECTURES ${architectures} PTX ${ptx}
                           OLDER_PATHS ${FOVEA_CUDA_OLDER_PATHS} DRIVER ${driver})
endfunction()
