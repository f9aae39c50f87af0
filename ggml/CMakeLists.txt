# libggml-fovea.so, a back end for ggml with all of Fovea inside, and a program that compares it with ggml's own.

# No package installs the header for back ends, so this needs the source of the ggml that will load it.
if(NOT EXISTS ${FOVEA_GGML}/src/ggml-backend-impl.h)
    message(FATAL_ERROR "FOVEA_GGML must be the absolute path of ggml's source, such as llama.cpp/ggml")
endif()
set(built ${FOVEA_GGML}/../build/bin ${FOVEA_GGML}/build/src) # in llama.cpp, and alone
find_library(FOVEA_GGML_BASE_LIBRARY ggml-base HINTS ${built} REQUIRED)
find_library(FOVEA_GGML_LIBRARY ggml HINTS ${built} REQUIRED)

add_library(fovea_ggml_base INTERFACE)
target_include_directories(fovea_ggml_base SYSTEM INTERFACE ${FOVEA_GGML}/include ${FOVEA_GGML}/src)
target_link_libraries(fovea_ggml_base INTERFACE ${FOVEA_GGML_BASE_LIBRARY} fovea_options)

add_library(fovea_ggml MODULE attention.c backend.c mask.c tensor.c)
target_link_libraries(fovea_ggml PRIVATE fovea_static fovea_ggml_base)
target_link_options(fovea_ggml PRIVATE LINKER:--exclude-libs,ALL LINKER:--no-undefined)
set_target_properties(fovea_ggml PROPERTIES OUTPUT_NAME ggml-fovea)

add_executable(fovea_ggml_compare compare.c)
target_link_libraries(fovea_ggml_compare PRIVATE ${FOVEA_GGML_LIBRARY} fovea_ggml_base)
add_dependencies(fovea_ggml_compare fovea_ggml)
set_target_properties(fovea_ggml_compare PROPERTIES OUTPUT_NAME compare)
