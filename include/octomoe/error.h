// The exceptions that octomoe throws. Arguments are checked before any output is written.
#pragma once

#include <cstddef>
#include <stdexcept>
#include <string>
#include <string_view>

#include "octomoe/export.h"

namespace octomoe {

/// Its message reads "call: argument problem". An adapter can give the parts its own names.
class OCTOMOE_API ArgumentError : public std::invalid_argument {
 public:
  using std::invalid_argument::invalid_argument;
  ArgumentError(const std::string& call, const std::string& argument, const std::string& problem)
      : std::invalid_argument(call + ": " + argument + " " + problem),
        argument_at_(call.size() + 2),
        argument_size_(argument.size()),
        problem_at_(argument_at_ + argument_size_ + 1) {}

  /// Empty when no one argument is at fault.
  [[nodiscard]] std::string_view argument() const {
    return {what() + argument_at_, argument_size_};
  }
  [[nodiscard]] const char* problem() const { return what() + problem_at_; }

 private:
  std::size_t argument_at_ = 0;
  std::size_t argument_size_ = 0;
  std::size_t problem_at_ = 0;
};

/// An argument has the wrong shape, stride, device or value, or asks for something not built.
struct OCTOMOE_API ValueError : ArgumentError {
  using ArgumentError::ArgumentError;
};

/// A tensor has the wrong element type.
struct OCTOMOE_API TypeError : ArgumentError {
  using ArgumentError::ArgumentError;
};

/// The CUDA driver or runtime refused a request.
struct OCTOMOE_API DeviceError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

}  // namespace octomoe
