# A user's project. It takes Fovea by FetchContent if FOVEA_CHECKOUT is given, else by find_package.
cmake_minimum_required(VERSION 3.22)
project(user C)

if(FOVEA_CHECKOUT)
    include(FetchContent)
    FetchContent_Declare(fovea SOURCE_DIR ${FOVEA_CHECKOUT})
    FetchContent_MakeAvailable(fovea)
else()
    find_package(fovea 0.1 REQUIRED)
endif()

add_executable(with_shared ${EXAMPLE})
target_link_libraries(with_shared PRIVATE fovea::fovea m)
add_executable(with_static ${EXAMPLE})
target_link_libraries(with_static PRIVATE fovea::fovea_static m)
