# Runs PROGRAM with ARGUMENTS, and fails unless it exits with STATUS and prints a match of PATTERN.

separate_arguments(words UNIX_COMMAND "${ARGUMENTS}")
execute_process(COMMAND ${PROGRAM} ${words} RESULT_VARIABLE status OUTPUT_VARIABLE text ERROR_VARIABLE text)
message(NOTICE "${text}")
if(NOT status STREQUAL STATUS OR NOT text MATCHES "${PATTERN}")
    message(FATAL_ERROR "got status ${status}; expected ${STATUS}, and output that matches ${PATTERN}")
endif()
