#include "api/hybrid/helpers.h"

#include <omp.h>
#include <pthread.h>
#include <sched.h>

#include <iterator>

namespace octomoe::api {

Helpers::~Helpers() {
  is_ending_ = true;
  rouse();
  for (std::thread& helper : helpers_) helper.join();
}

void Helpers::run(int threads, const Work& work) {
  while (std::ssize(helpers_) < threads - 1) {
    helpers_.emplace_back(&Helpers::help, this, static_cast<int>(helpers_.size()), round_.load());
  }
  wanted_ = threads - 1;
  work_ = &work;
  inside_ += kOpen;
  rouse();
  work();
  inside_ -= kOpen;
  while (!spin_until([&] { return inside_ == 0; })) {
  }
}

void Helpers::rouse() {
  ++round_;
  round_.notify_all();
}

void Helpers::help(int index, std::uint32_t seen) {
  pthread_setname_np(pthread_self(), "octomoe-crew");
  while (!is_ending_) {
    if (index >= wanted_ || !spin_until([&] { return round_ != seen; })) round_.wait(seen);
    seen = round_;
    if (index >= wanted_) continue;
    if (inside_++ >= kOpen) (*work_)();
    --inside_;
  }
}

int Helpers::unbind() {
  cpu_set_t cores;
  CPU_ZERO(&cores);
  for (int place = 0; place < omp_get_num_places(); ++place) {
    std::vector<int> ids(omp_get_place_num_procs(place));
    omp_get_place_proc_ids(place, ids.data());
    for (const int id : ids) CPU_SET(id, &cores);
  }
  if (CPU_COUNT(&cores) > 0) sched_setaffinity(0, sizeof(cores), &cores);
  if (sched_getaffinity(0, sizeof(cores), &cores) != 0) return omp_get_num_procs();
  return CPU_COUNT(&cores);
}

}  // namespace octomoe::api
