#include "octomoe/system.h"

#include "api/dispatch.h"
#include "core/checks/argument.h"

namespace octomoe {

const char* version() { return OCTOMOE_VERSION; }

bool built_with_cuda() { return cuda::built(); }

std::string cpu_isa() { return cpu::isa_name(); }

void read_probe(const Tensor& buffer, const Context& context) {
  const core::Argument bytes("read_probe", "buffer", buffer, {DType::uint8});
  bytes.contiguous();
  if (reinterpret_cast<std::uintptr_t>(buffer.data) % 16 != 0 || bytes.elements() % 16 != 0) {
    bytes.fail("has ", bytes.elements(), " bytes at ", buffer.data,
               ", but both must be multiples of 16.");
  }
  if (bytes.elements() == 0) return;
  api::backend_for(buffer.device)
      .read_probe(static_cast<const std::byte*>(buffer.data),
                  static_cast<std::size_t>(bytes.elements()), buffer.device, context);
}

double cpu_arithmetic_probe(Format format, Precision precision, const Context& context) {
  return cpu::arithmetic_probe(format, precision, context);
}

}  // namespace octomoe
