# cmake -DIMAGE=<name>.fatbin -P run_nvcc.cmake
# Runs the command in <name>.fatbin.command and keeps its report of registers and spills in <name>.log.

file(READ ${IMAGE}.command command)
execute_process(COMMAND ${command} RESULT_VARIABLE failed OUTPUT_VARIABLE report ERROR_VARIABLE report)
cmake_path(REPLACE_EXTENSION IMAGE LAST_ONLY log OUTPUT_VARIABLE log)
file(WRITE ${log} "${report}")

# ptxas mentions serialised wgmma and ignored setmaxnreg, its C75xx messages, as mere information.
if(failed OR report MATCHES "\\(C75[0-9][0-9]\\)")
    file(REMOVE ${IMAGE})
    message(NOTICE "${report}")
    message(FATAL_ERROR "nvcc failed, or ptxas gave a C75xx message: ${log}")
elseif(report MATCHES "warning")
    message(NOTICE "${report}")
endif()
