# It needs no CUDA, so its tests always build it.
add_library(octomoe_cuda_planner OBJECT EXCLUDE_FROM_ALL
  src/cuda/formats/scale_runs.cpp
  src/cuda/general/plan.cpp
  src/cuda/plan.cpp
  src/cuda/sm90/plan.cpp
  src/cuda/sm90/schedule.cpp
  src/cuda/sm90/stage_layout.cpp
  src/cuda/stream/plan.cpp)
target_include_directories(octomoe_cuda_planner PRIVATE include src)
target_link_libraries(octomoe_cuda_planner PRIVATE octomoe_warnings)
set_target_properties(octomoe_cuda_planner PROPERTIES POSITION_INDEPENDENT_CODE ON)

if(NOT OCTOMOE_CUDA STREQUAL "OFF")
  include(CheckLanguage)
  check_language(CUDA)
endif()
set(octomoe_has_cuda OFF)
if(CMAKE_CUDA_COMPILER AND NOT OCTOMOE_CUDA STREQUAL "OFF")
  enable_language(CUDA)
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 13.0)
    set(octomoe_has_cuda ON)
  endif()
endif()

if(NOT octomoe_has_cuda)
  if(OCTOMOE_CUDA STREQUAL "ON")
    message(FATAL_ERROR "OCTOMOE_CUDA is ON, but no nvcc of CUDA 13.0 or later was found.")
  endif()
  message(STATUS "octomoe: building for the CPU only; the GPU back end needs CUDA 13's nvcc")
  target_sources(octomoe PRIVATE src/cuda/absent.cpp)
  return()
endif()

if(CMAKE_VERSION VERSION_LESS 3.25.2)  # The first release to know this flag of nvcc's.
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
endif()

include(cmake/generate_wgmma.cmake)
generate_wgmma("${PROJECT_BINARY_DIR}/generated/cuda/ptx/wgmma_shapes.cuh" 16 32 48 64 80 96 128 256)

# These also serve other GPUs than Hopper: Ampere and Ada directly, and later ones through PTX.
set(octomoe_portable_kernels
  src/cuda/general/combine.cu
  src/cuda/general/pipeline.cu
  src/cuda/ops/handover.cu
  src/cuda/ops/logits.cu
  src/cuda/ops/probe.cu
  src/cuda/ops/quantize.cu
  src/cuda/ops/route.cu
  src/cuda/ops/send.cu
  src/cuda/ops/sort.cu
  src/cuda/ops/convert.cu)
set(octomoe_sm80_code -gencode=arch=compute_80,code=sm_80 -gencode=arch=compute_80,code=compute_80)
set_source_files_properties(${octomoe_portable_kernels} PROPERTIES COMPILE_OPTIONS "${octomoe_sm80_code}")

target_sources(octomoe PRIVATE
  $<TARGET_OBJECTS:octomoe_cuda_planner>
  ${octomoe_portable_kernels}
  src/cuda/backend.cpp
  src/cuda/general/staged/pipeline.cpp
  src/cuda/link.cpp
  src/cuda/runtime.cpp
  src/cuda/sm90/pipeline.cpp
  src/cuda/sm90/tensor_map.cpp
  src/cuda/sorted/combine.cu
  src/cuda/sorted/prepare.cu
  src/cuda/sorted/quantize_rows.cu
  src/cuda/stream/pipeline.cpp)
foreach(name int4 int4_a8 int4_zeros mxfp4 mxfp4_a8 nvfp4 fp8 int8 uint8 bf16 fp16)
  target_sources(octomoe PRIVATE src/cuda/instances/${name}.cu)
endforeach()
target_include_directories(octomoe PRIVATE "${PROJECT_BINARY_DIR}/generated")
target_include_directories(octomoe SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_compile_options(octomoe PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:SHELL:\
  -gencode=arch=compute_90a,code=sm_90a --expt-relaxed-constexpr -lineinfo>")

# These have no code for Hopper, which under OCTOMOE_GPU_ISA=sm80 runs their PTX as an RTX 50 does.
# The driver compiles a file of it when one of its kernels first runs.
add_library(octomoe_sm80 OBJECT)
foreach(name int4 uint8 fp8 int8 mxfp4 nvfp4 bf16 fp16)
  target_sources(octomoe_sm80 PRIVATE src/cuda/instances/sm80/${name}.cu)
endforeach()
target_include_directories(octomoe_sm80 PRIVATE include src)
target_compile_options(octomoe_sm80 PRIVATE ${octomoe_sm80_code} --expt-relaxed-constexpr)
target_sources(octomoe PRIVATE $<TARGET_OBJECTS:octomoe_sm80>)

foreach(target octomoe octomoe_sm80)
  set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE ON
    CUDA_ARCHITECTURES OFF CUDA_STANDARD 20 CUDA_VISIBILITY_PRESET hidden CUDA_RUNTIME_LIBRARY Static)
  if(OCTOMOE_WERROR)
    target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:SHELL:\
      -Werror=all-warnings -Xptxas=--warn-on-spills,--warn-on-local-memory-usage>")
    set_target_properties(${target} PROPERTIES
      CUDA_COMPILER_LAUNCHER "${PROJECT_SOURCE_DIR}/cmake/strict-nvcc")
  endif()
endforeach()
