# The planner, linked without the driver and without kernels.

add_executable(test_plan plans.c $<TARGET_OBJECTS:fovea_cpu>
               "$<FILTER:$<TARGET_OBJECTS:fovea_host>,INCLUDE,/src/(cuda/(plan|shared)/|core/(validate/|[a-z]+\\.c|api/helpers))>")
target_link_libraries(test_plan PRIVATE fovea_options)
add_test(NAME plan.features COMMAND test_plan features)
add_test(NAME plan.recorded
         COMMAND sh -c "\"$0\" record | diff \"$1\" -" $<TARGET_FILE:test_plan> ${CMAKE_CURRENT_SOURCE_DIR}/plans.txt)
set_tests_properties(plan.features plan.recorded PROPERTIES LABELS plan)
add_custom_target(record_plans COMMAND test_plan record > ${CMAKE_CURRENT_SOURCE_DIR}/plans.txt)
