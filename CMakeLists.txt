cmake_minimum_required(VERSION 3.25...4.4)
project(octomoe VERSION 0.2.0 LANGUAGES CXX)

set(OCTOMOE_CUDA AUTO CACHE STRING "Build the CUDA back end: ON, OFF or AUTO (if nvcc is found)")
option(OCTOMOE_PYTHON "Build the Python binding" OFF)
option(OCTOMOE_TESTS "Build the C++ tests" OFF)
option(OCTOMOE_WERROR "Treat warnings, register spills and serialised wgmma as errors" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

find_package(OpenMP REQUIRED COMPONENTS CXX)

add_library(octomoe_warnings INTERFACE)
target_compile_options(octomoe_warnings INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wshadow;$<$<BOOL:${OCTOMOE_WERROR}>:-Werror>>")

add_library(octomoe SHARED)
add_library(octomoe::octomoe ALIAS octomoe)
# The C interface only ever grows: see docs/c.md.
set_target_properties(octomoe PROPERTIES SOVERSION ${PROJECT_VERSION_MAJOR})
target_include_directories(octomoe PUBLIC "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>" PRIVATE src)
target_compile_features(octomoe PUBLIC cxx_std_20)
target_compile_definitions(octomoe PRIVATE OCTOMOE_VERSION="${PROJECT_VERSION}")
target_link_libraries(octomoe PRIVATE octomoe_warnings OpenMP::OpenMP_CXX)
target_link_options(octomoe PRIVATE LINKER:--no-undefined LINKER:--exclude-libs,ALL)
target_sources(octomoe PRIVATE
  src/api/block.cpp
  src/api/c.cpp
  src/api/experts.cpp
  src/api/hybrid/call.cpp
  src/api/hybrid/eager.cpp
  src/api/hybrid/helpers.cpp
  src/api/hybrid/job.cpp
  src/api/hybrid/mailbox.cpp
  src/api/hybrid/server.cpp
  src/api/router.cpp
  src/api/send.cpp
  src/api/sort.cpp
  src/api/system.cpp
  src/api/tensor.cpp
  src/api/weight.cpp
  src/core/checks/argument.cpp
  src/core/checks/batch.cpp
  src/core/checks/layer.cpp
  src/core/checks/routing.cpp
  src/core/checks/weight.cpp
  src/core/threads.cpp
  src/reference/reference.cpp)

include(src/cpu/sources.cmake)
include(src/cuda/sources.cmake)
include(cmake/package.cmake)

if(OCTOMOE_PYTHON)
  add_subdirectory(bindings)
endif()
if(OCTOMOE_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
