# The C examples. Each checks its own result, so each is also a test.

function(add_example target source library)
    add_executable(${target} ${source})
    target_link_libraries(${target} PRIVATE ${library} fovea_options)
endfunction()

add_example(example_attention attention.c fovea)
set_target_properties(example_attention PROPERTIES OUTPUT_NAME attention)
add_test(NAME example_attention COMMAND example_attention)
set_tests_properties(example_attention PROPERTIES LABELS cpu)

foreach(name serving training)
    set(example example_${name})
    add_example(${example} ${name}.c fovea)
    add_example(${example}_sim ${name}.c fovea_sim)
    set_target_properties(${example} PROPERTIES OUTPUT_NAME ${name})

    add_test(NAME ${example} COMMAND ${example} cpu)
    add_test(NAME ${example}_sim COMMAND ${example}_sim gpu)
    add_test(NAME ${example}_gpu COMMAND ${example} gpu)
    set_tests_properties(${example} PROPERTIES LABELS cpu)
    set_tests_properties(${example}_sim PROPERTIES LABELS sim)
    set_tests_properties(${example}_gpu PROPERTIES LABELS gpu SKIP_REGULAR_EXPRESSION "^no device")
endforeach()
