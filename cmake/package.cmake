# What `cmake --install` gives find_package(octomoe). A wheel leaves it out.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(octomoe_package_folder "${CMAKE_INSTALL_LIBDIR}/cmake/octomoe")
install(TARGETS octomoe EXPORT octomoe LIBRARY COMPONENT development
  INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
install(DIRECTORY include/octomoe TYPE INCLUDE COMPONENT development)
install(EXPORT octomoe NAMESPACE octomoe:: FILE octomoe-config.cmake
  DESTINATION "${octomoe_package_folder}" COMPONENT development)
write_basic_package_version_file(octomoe-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES "${PROJECT_BINARY_DIR}/octomoe-config-version.cmake"
  DESTINATION "${octomoe_package_folder}" COMPONENT development)
