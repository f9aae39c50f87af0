# The `fovea` package. A plain build leaves it in <build>/python, ready for PYTHONPATH and free to be
# moved; under pip it is installed into the wheel.

if(NOT PROJECT_IS_TOP_LEVEL OR FOVEA_SANITIZE OR (CMAKE_CROSSCOMPILING AND NOT SKBUILD))
    return()
endif()

find_package(Python 3.10 QUIET COMPONENTS Interpreter OPTIONAL_COMPONENTS Development.Module)
set(obstacle "")
if(Python_Interpreter_FOUND)
    execute_process(COMMAND ${Python_EXECUTABLE} -c "import sys; print(sys.abiflags)" OUTPUT_VARIABLE abi_flags)
endif()
if(abi_flags MATCHES t)
    set(obstacle "${Python_EXECUTABLE} is free-threaded, and the package needs the stable ABI of a Python with the GIL")
elseif(NOT Python_Development.Module_FOUND)
    set(obstacle "the headers of Python 3.10 or later were not found")
endif()
if(obstacle AND SKBUILD)
    message(FATAL_ERROR "Fovea cannot build its Python package, as ${obstacle}")
elseif(obstacle)
    message(STATUS "Fovea: no Python package, as ${obstacle}")
    return()
endif()

set(package ${CMAKE_CURRENT_BINARY_DIR}/fovea)

file(GLOB extension_sources CONFIGURE_DEPENDS src/*.c)
add_library(fovea_native MODULE ${extension_sources})
target_link_libraries(fovea_native PRIVATE fovea fovea_options Python::Module)
target_compile_definitions(fovea_native PRIVATE Py_LIMITED_API=0x030A0000)
# It looks for libfovea beside itself. As a RUNPATH, that yields to a library on LD_LIBRARY_PATH.
target_link_options(fovea_native PRIVATE LINKER:--enable-new-dtags)
set_target_properties(fovea_native PROPERTIES
    PREFIX "" OUTPUT_NAME _native SUFFIX .abi3.so LIBRARY_OUTPUT_DIRECTORY ${package}
    BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH $ORIGIN)

# Copies, not links, so that the folder still works on another machine.
file(GLOB_RECURSE modules CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/fovea
     fovea/*.py fovea/*.pyi fovea/py.typed)
set(copies "")
foreach(module ${modules})
    add_custom_command(
        OUTPUT ${package}/${module}
        COMMAND ${CMAKE_COMMAND} -E copy ${CMAKE_CURRENT_SOURCE_DIR}/fovea/${module} ${package}/${module}
        DEPENDS fovea/${module}
        COMMENT "Copying fovea/${module}")
    list(APPEND copies ${package}/${module})
endforeach()

set(library ${package}/$<TARGET_SONAME_FILE_NAME:fovea>)
add_custom_target(fovea_python ALL
    COMMAND ${CMAKE_COMMAND} -E copy_if_different $<TARGET_FILE:fovea> ${library}
    DEPENDS ${copies}
    COMMENT "Placing libfovea in the Python package")
add_dependencies(fovea_python fovea_native)

if(TARGET fovea_cli)
    set_property(TARGET fovea_cli APPEND PROPERTY BUILD_RPATH $ORIGIN)
    add_custom_command(TARGET fovea_python POST_BUILD
        COMMAND ${CMAKE_COMMAND} -E copy_if_different $<TARGET_FILE:fovea_cli> ${package}/fovea)
    add_dependencies(fovea_python fovea_cli)
endif()

if(SKBUILD)
    install(TARGETS fovea_native DESTINATION fovea COMPONENT python)
    install(PROGRAMS ${library} DESTINATION fovea COMPONENT python)
    if(TARGET fovea_cli)
        set_property(TARGET fovea_cli PROPERTY INSTALL_RPATH $ORIGIN)
        install(TARGETS fovea_cli DESTINATION fovea COMPONENT python)
    endif()
endif()
