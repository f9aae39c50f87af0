# Installs the libraries, the header, the command, and what find_package and pkg-config read. Nothing
# installed holds the prefix, so the tree can be moved.

include(CMakePackageConfigHelpers)
set(package_directory ${CMAKE_INSTALL_LIBDIR}/cmake/fovea)

file(RELATIVE_PATH bin_to_lib ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
set_target_properties(fovea_cli PROPERTIES INSTALL_RPATH "$ORIGIN/${bin_to_lib}")
install(TARGETS fovea_cli)
install(TARGETS fovea fovea_static EXPORT fovea INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(FILES include/fovea.h TYPE INCLUDE)
install(FILES LICENSE TYPE DOC)

install(EXPORT fovea NAMESPACE fovea:: FILE fovea-targets.cmake DESTINATION ${package_directory})
configure_file(cmake/fovea-config.cmake.in package/fovea-config.cmake @ONLY)
write_basic_package_version_file(package/fovea-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/package/fovea-config.cmake
              ${PROJECT_BINARY_DIR}/package/fovea-config-version.cmake DESTINATION ${package_directory})

file(RELATIVE_PATH pc_to_include ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/fovea.pc.in package/fovea.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/package/fovea.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
