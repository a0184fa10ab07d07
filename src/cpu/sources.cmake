target_sources(octomoe PRIVATE
  src/cpu/backend.cpp
  src/cpu/isa.cpp
  src/cpu/layer.cpp
  src/cpu/link.cpp
  src/cpu/portable/kernels.cpp
  src/cpu/quantize.cpp
  src/cpu/route.cpp
  src/cpu/sort.cpp)

# The search for scales must round as the GPU's does, and its comparisons vectorise only untrapped.
set_source_files_properties(src/cpu/quantize.cpp PROPERTIES
  COMPILE_OPTIONS "-ffp-contract=off;-fno-trapping-math")

# Only these files may use the wider instructions; isa.cpp decides at run time which are called.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  function(octomoe_cpu_kernels file)
    target_sources(octomoe PRIVATE src/cpu/${file})
    set_source_files_properties(src/cpu/${file} PROPERTIES COMPILE_OPTIONS "-mfma;-mf16c;${ARGN}")
  endfunction()
  set(octomoe_avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  octomoe_cpu_kernels(avx2/kernels.cpp -mavx2)
  octomoe_cpu_kernels(avx512/kernels.cpp ${octomoe_avx512})
  octomoe_cpu_kernels(avx512/bf16.cpp ${octomoe_avx512} -mavx512bf16 -mavx512vbmi)
  octomoe_cpu_kernels(amx/kernels.cpp ${octomoe_avx512} -mavx512bf16 -mavx512vbmi)
endif()
