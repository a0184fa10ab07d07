target_sources(octomoe PRIVATE
  src/cpu/backend.cpp
  src/cpu/isa.cpp
  src/cpu/layer.cpp
  src/cpu/portable/kernels.cpp
  src/cpu/quantize.cpp
  src/cpu/route.cpp
  src/cpu/sort.cpp)

# Only these files may use the wider instructions; isa.cpp decides at run time which are called.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_sources(octomoe PRIVATE src/cpu/avx2/kernels.cpp src/cpu/avx512/kernels.cpp)
  set_source_files_properties(src/cpu/avx2/kernels.cpp PROPERTIES
    COMPILE_OPTIONS "-mavx2;-mfma;-mf16c")
  set_source_files_properties(src/cpu/avx512/kernels.cpp PROPERTIES
    COMPILE_OPTIONS "-mavx512f;-mavx512bw;-mavx512dq;-mavx512vl;-mfma;-mf16c")
endif()
