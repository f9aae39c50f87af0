# The C examples. Each checks its own result, so each is also a test.

function(add_example target source library)
    add_executable(${target} ${source})
    target_link_libraries(${target} PRIVATE ${library} fovea_options)
endfunction()

add_example(example_attention attention.c fovea)
add_example(example_serving serving.c fovea)
add_example(example_serving_sim serving.c fovea_sim)
set_target_properties(example_attention PROPERTIES OUTPUT_NAME attention)
set_target_properties(example_serving PROPERTIES OUTPUT_NAME serving)

add_test(NAME example_attention COMMAND example_attention)
add_test(NAME example_serving COMMAND example_serving cpu)
add_test(NAME example_serving_sim COMMAND example_serving_sim gpu)
add_test(NAME example_serving_gpu COMMAND example_serving gpu)
set_tests_properties(example_attention example_serving PROPERTIES LABELS cpu)
set_tests_properties(example_serving_sim PROPERTIES LABELS sim)
set_tests_properties(example_serving_gpu PROPERTIES LABELS gpu SKIP_REGULAR_EXPRESSION "^no device")
