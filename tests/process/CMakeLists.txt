# The CPU back end's threads, in a plain program and in one that uses OpenMP itself.

function(add_scenarios host)
    add_executable(fovea_in_${host} scenarios.c)
    target_compile_definitions(fovea_in_${host} PRIVATE _GNU_SOURCE)
    target_link_libraries(fovea_in_${host} PRIVATE fovea_options ${ARGN})
    add_dependencies(fovea_in_${host} fovea)
    foreach(name fork fork_after_region unload no_room regrow one_team callers default tiles tiles_refused)
        add_test(NAME process.${host}.${name} COMMAND fovea_in_${host} ${name} $<TARGET_FILE:fovea>)
        set_tests_properties(process.${host}.${name} PROPERTIES
            LABELS cpu ENVIRONMENT OMP_NUM_THREADS=3 FAIL_REGULAR_EXPRESSION "[a-z]" SKIP_RETURN_CODE 77)
    endforeach()
endfunction()

if(FOVEA_OPENMP)
    add_scenarios(plain)
    if(OpenMP_C_FOUND)
        add_scenarios(openmp OpenMP::OpenMP_C)
    endif()
endif()
