# The host code between the back end and the CUDA driver.

function(add_driver_scenarios program label)
    foreach(scenario ${ARGN})
        add_test(NAME ${label}.${scenario} COMMAND ${program} ${scenario})
        set_tests_properties(${label}.${scenario} PROPERTIES LABELS ${label} SKIP_RETURN_CODE 77)
    endforeach()
endfunction()

set(sources driver/api.c driver/device.c driver/stream.c driver/scratch.c driver/launch.c shared/variant.c)
list(TRANSFORM sources PREPEND ${PROJECT_SOURCE_DIR}/src/cuda/)
add_executable(test_driver scenarios.c mock.c ${sources} ${PROJECT_SOURCE_DIR}/src/core/status.c)
target_link_libraries(test_driver PRIVATE fovea_options)
add_driver_scenarios(test_driver driver old_driver failed_start unusable_gpus jetson posing contexts default_streams
                     no_pools destroyed_contexts capture failures threads)

if(FOVEA_NVCC)
    file(REAL_PATH ${FOVEA_NVCC} nvcc)
    cmake_path(GET nvcc PARENT_PATH nvcc_directory)
    find_path(FOVEA_CUDA_INCLUDE cuda.h HINTS ${nvcc_directory}/../include)
endif()
if(FOVEA_CUDA_INCLUDE)
    add_library(toolkit_facts OBJECT abi.c)
    target_compile_definitions(toolkit_facts PRIVATE FROM_TOOLKIT)
    target_include_directories(toolkit_facts SYSTEM PRIVATE ${FOVEA_CUDA_INCLUDE})
    target_link_libraries(toolkit_facts PRIVATE fovea_options)
    add_executable(test_driver_abi abi.c)
    target_link_libraries(test_driver_abi PRIVATE toolkit_facts fovea_options)
    add_test(NAME driver.abi COMMAND test_driver_abi)
    set_tests_properties(driver.abi PROPERTIES LABELS driver)

    add_executable(test_driver_on_gpu on_gpu.c)
    target_include_directories(test_driver_on_gpu SYSTEM PRIVATE ${FOVEA_CUDA_INCLUDE})
    target_link_libraries(test_driver_on_gpu PRIVATE fovea_static fovea_options)
    add_driver_scenarios(test_driver_on_gpu gpu own_context green_context no_pools
                         same_gradients_beside_other_work same_gradients_on_few_multiprocessors)
endif()
