find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module
  ${SKBUILD_SABI_COMPONENT})
execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_native STABLE_ABI NB_SUPPRESS_WARNINGS NOMINSIZE hybrid.cpp module.cpp)
target_link_libraries(_native PRIVATE octomoe octomoe_warnings)
target_include_directories(_native PRIVATE "${PROJECT_SOURCE_DIR}/src")
set_target_properties(_native PROPERTIES INSTALL_RPATH "$ORIGIN")
install(TARGETS _native octomoe LIBRARY DESTINATION octomoe COMPONENT python NAMELINK_SKIP)
