# Reads src/cuda/shared/variants.def, for nvcc's build and the simulator's.
#
#   FOVEA_ALL_VARIANTS                the name of every row, in order
#   FOVEA_VARIANTS                    those that FOVEA_KERNELS and FOVEA_OTHER_SOURCES choose
#   FOVEA_VARIANT_<name>_SOURCE       the path of a row's kernel
#   FOVEA_VARIANT_<name>_DEFINITIONS  V_NAME=<name>, and V_<FIELD>=<value> for each field it gives
#   FOVEA_VARIANT_<name>_<FIELD>      that value; MIN_ARCH and MAX_ARCH are 0 when omitted

function(fovea_read_variants table)
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${table})
    set(directory ${PROJECT_SOURCE_DIR}/src/cuda/kernels)
    execute_process(COMMAND ${CMAKE_C_COMPILER} -E -P -x c ${table} OUTPUT_VARIABLE text COMMAND_ERROR_IS_FATAL ANY)
    string(REGEX REPLACE "[ \t\r\n]" "" text "${text}")
    string(REPLACE "VARIANT(" ";" rows "${text}")

    set(all "")
    set(chosen "")
    set(kinds "")
    set(sources "")
    set(matched_sources "")
    foreach(row ${rows})
        if(NOT row MATCHES "^([A-Za-z0-9_]+),([A-Za-z0-9_/]+),(.*)\\)$")
            message(FATAL_ERROR "${table}: expected VARIANT(name, source, fields), not VARIANT(${row}")
        endif()
        set(name ${CMAKE_MATCH_1})
        set(source ${CMAKE_MATCH_2})
        set(prefix FOVEA_VARIANT_${name})
        set(${prefix}_SOURCE ${directory}/${source}.c PARENT_SCOPE)
        set(${prefix}_MIN_ARCH 0 PARENT_SCOPE)
        set(${prefix}_MAX_ARCH 0 PARENT_SCOPE)

        string(REPLACE "," ";" fields "${CMAKE_MATCH_3}")
        set(definitions V_NAME=${name})
        foreach(field ${fields})
            if(NOT field MATCHES "^\\.([a-z0-9_]+)=(.+)$")
                message(FATAL_ERROR "${table}: ${name}: expected .field = value, not ${field}")
            endif()
            string(TOUPPER ${CMAKE_MATCH_1} key)
            list(APPEND definitions V_${key}=${CMAKE_MATCH_2})
            set(${prefix}_${key} ${CMAKE_MATCH_2} PARENT_SCOPE)
        endforeach()
        set(${prefix}_DEFINITIONS ${definitions} PARENT_SCOPE)

        list(APPEND all ${name})
        list(APPEND sources ${source})
        if(FOVEA_KERNELS STREQUAL "sample")
            # The first row of each kind: these decide which instructions a kernel uses, or which support it gives.
            list(FILTER definitions INCLUDE REGEX "^V_(MIN_ARCH|MAX_ARCH|K_TYPE)=|^V_FEATURES=FEATURE_")
            string(JOIN , kind ${source} ${definitions})
            string(REPLACE FOVEA_BF16 FOVEA_F16 kind ${kind})
            if(NOT kind IN_LIST kinds)
                list(APPEND kinds ${kind})
                list(APPEND chosen ${name})
            endif()
        elseif(FOVEA_KERNELS STREQUAL "" OR name MATCHES "${FOVEA_KERNELS}")
            list(APPEND chosen ${name})
            list(APPEND matched_sources ${source})
        endif()
    endforeach()

    foreach(name source IN ZIP_LISTS all sources)
        if(FOVEA_OTHER_SOURCES AND NOT source IN_LIST matched_sources AND NOT name IN_LIST chosen)
            list(APPEND chosen ${name})
        endif()
    endforeach()
    set(FOVEA_ALL_VARIANTS "${all}" PARENT_SCOPE)
    set(FOVEA_VARIANTS "${chosen}" PARENT_SCOPE)
endfunction()

fovea_read_variants(${PROJECT_SOURCE_DIR}/src/cuda/shared/variants.def)
