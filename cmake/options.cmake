# fovea_options: how all of the project's C is compiled and linked.

set(CMAKE_C_STANDARD 11)
set(CMAKE_C_STANDARD_REQUIRED ON)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Threads REQUIRED)
set(FOVEA_SYSTEM_LIBRARIES Threads::Threads ${CMAKE_DL_LIBS} m)
add_library(fovea_options INTERFACE)
target_include_directories(fovea_options INTERFACE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(fovea_options INTERFACE ${FOVEA_SYSTEM_LIBRARIES})
target_compile_options(fovea_options INTERFACE
    -Wall -Wextra -Wshadow -Wno-missing-field-initializers
    $<$<COMPILE_LANGUAGE:C>:-Wstrict-prototypes -Werror=implicit-function-declaration>
    $<$<C_COMPILER_ID:Clang>:-Wno-bitwise-instead-of-logical> # kernels use | to avoid a branch
    $<$<BOOL:${FOVEA_WERROR}>:-Werror>)

if(FOVEA_SANITIZE)
    set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
    target_compile_options(fovea_options INTERFACE ${sanitizers} -fno-omit-frame-pointer -g1)
    target_link_options(fovea_options INTERFACE ${sanitizers})
endif()
