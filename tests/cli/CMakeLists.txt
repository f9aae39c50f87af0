# The `fovea` command, as a user runs it.

# Runs `fovea <arguments>` and expects an exit status, and a regular expression in what it prints.
function(add_cli_test name status pattern arguments)
    add_test(NAME cli.${name}
             COMMAND ${CMAKE_COMMAND} -DPROGRAM=$<TARGET_FILE:fovea_cli> "-DARGUMENTS=${arguments}"
                     -DSTATUS=${status} "-DPATTERN=${pattern}" -P ${CMAKE_CURRENT_SOURCE_DIR}/expect.cmake)
    set_tests_properties(cli.${name} PROPERTIES LABELS cli)
endfunction()

add_cli_test(help 0 "--window-left N" "bench --help")
add_cli_test(info 0 "cpu: .*cuda:0: .*kernels:" "info")
add_cli_test(check 0 " 0 failed, 0 skipped" "check")
add_cli_test(bench 0 "check +ok.*TFLOP/s.*GB/s" "bench --keys=200 --queries 300 --heads 2 --batch 3 --ragged --chunk 64")
add_cli_test(bench_backward 0 "backward.*check +ok.*TFLOP/s" "bench --backward --keys 200 --heads 2 --dropout 0.5")
add_cli_test(bench_lists 0 "check +ok.*TFLOP/s" "bench --keys 200 --heads 2 --causal --list 3 --query-block 16 --key-block 8")
add_cli_test(blocks_without_lists 2 "need --list" "bench --key-block 64")
add_cli_test(no_gradients 1 "unsupported: .*pages" "bench --backward --page 16")

add_cli_test(unknown_command 2 "unknown command \"run\"" "run")
add_cli_test(unknown_flag 2 "unknown flag \"--seq\"" "bench --seq 4")
add_cli_test(missing_value 2 "--keys needs a value" "bench --keys")
add_cli_test(bad_number 2 "--keys needs a whole number" "bench --keys 4k")
add_cli_test(bad_type 2 "--dtype needs" "bench --dtype f64")
add_cli_test(flag_of_bench 2 "check takes only --device" "check --device cpu --causal")
add_cli_test(refused_problem 1 "invalid argument: .*heads" "bench --heads 6 --kv-heads 4")
add_cli_test(absent_gpu 1 "cuda:99: not used" "check --device cuda:99")

# The same program on a simulated GPU, whose library the loader finds first.
if(NOT FOVEA_KERNELS)
    add_cli_test(simulated_check 0 "Simulated.* 0 failed, 0 skipped" "check --device cuda")
    add_cli_test(simulated_bench 0 "Simulated.*check +ok.*host" "bench --keys 100 --heads 2 --portable")
    set_tests_properties(cli.simulated_check cli.simulated_bench PROPERTIES
                         ENVIRONMENT LD_LIBRARY_PATH=$<TARGET_FILE_DIR:fovea_sim>)
endif()
