# The system's GoogleTest if it has one, and otherwise a download.
include(FetchContent)
set(INSTALL_GTEST OFF)
set(BUILD_GMOCK OFF)
FetchContent_Declare(googletest
  GIT_REPOSITORY https://github.com/google/googletest.git GIT_TAG v1.15.2 GIT_SHALLOW ON
  FIND_PACKAGE_ARGS NAMES GTest)
FetchContent_MakeAvailable(googletest)

add_executable(octomoe_tests
  c_test.cpp core_test.cpp layer_test.cpp order_test.cpp placement_test.cpp plan_test.cpp
  send_test.cpp $<TARGET_OBJECTS:octomoe_cuda_planner>)
target_include_directories(octomoe_tests PRIVATE "${PROJECT_SOURCE_DIR}/src")
target_link_libraries(octomoe_tests PRIVATE octomoe octomoe_warnings GTest::gtest_main)
add_test(NAME octomoe_tests COMMAND octomoe_tests)
