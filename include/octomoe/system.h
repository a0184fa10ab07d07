// What was built, and the probes that measure this machine's limits.
#pragma once

#include <string>

#include "octomoe/experts.h"
#include "octomoe/export.h"
#include "octomoe/tensor.h"

namespace octomoe {

OCTOMOE_API const char* version();

/// Whether the library has its CUDA back end. Starts no driver.
OCTOMOE_API bool built_with_cuda();

/// The instruction set that CPU calls use: the best one present, capped by OCTOMOE_CPU_ISA.
OCTOMOE_API std::string cpu_isa();

/// Reads every byte of the contiguous, 16-byte-aligned `buffer` as fast as its device can, and
/// does nothing else. Its time is the floor for a call that touches as many bytes.
OCTOMOE_API void read_probe(const Tensor& buffer, const Context& context = {});

/// Runs independent multiply-adds in registers for some milliseconds, with the instructions that
/// the CPU kernels use for such a layer, and returns how many operations that was.
OCTOMOE_API double cpu_arithmetic_probe(Format format, Precision precision,
                                        const Context& context = {});

}  // namespace octomoe
