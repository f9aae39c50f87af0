# The float64 reference. The tests compile it with OpenMP, and the command without.

file(GLOB sources CONFIGURE_DEPENDS *.c)
add_library(fovea_reference INTERFACE)
target_sources(fovea_reference INTERFACE ${sources})
target_include_directories(fovea_reference INTERFACE ${PROJECT_SOURCE_DIR})
target_compile_options(fovea_reference INTERFACE -fno-math-errno -fopenmp-simd -Wno-unknown-pragmas)
