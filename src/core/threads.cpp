#include "core/threads.h"

#include <omp.h>
#include <unistd.h>

namespace octomoe::core {
namespace {

const pid_t kLoadingProcess = getpid();

}  // namespace

int thread_count(const Context& context) {
  if (getpid() != kLoadingProcess) return 1;
  return context.threads > 0 ? context.threads : omp_get_max_threads();
}

}  // namespace octomoe::core
