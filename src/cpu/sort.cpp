// A counting sort. One thread is enough: it does nothing but read the ids twice.
#include <algorithm>
#include <utility>

#include "cpu/steps.h"

namespace octomoe::cpu {

void sort(const core::Sorting& job) {
  const core::Batch& batch = job.batch;
  const auto for_each_slot = [&](auto visit) {
    for (int token = 0, live = batch.live(); token < live; ++token) {
      for (int k = 0; k < batch.top_k; ++k) {
        const int expert = job.subset.local(batch.ids.int_at(token, k));
        if (expert >= 0) visit(token * batch.top_k + k, expert);
      }
    }
  };
  std::fill_n(job.order, job.length(), -1);
  std::fill_n(job.counts, job.subset.count, 0);
  for_each_slot([&](int /*slot*/, int expert) { ++job.counts[expert]; });
  for (int expert = 0, start = 0; expert < job.subset.count; ++expert) {
    job.starts[expert] = start;
    start += core::round_up(std::exchange(job.counts[expert], 0), job.align);
  }
  for_each_slot(
      [&](int slot, int expert) { job.order[job.starts[expert] + job.counts[expert]++] = slot; });
}

}  // namespace octomoe::cpu
