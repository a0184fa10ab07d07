// The sort on its own, for `octomoe::sort` and the general pipeline; and ids for grouped rows.
#include "cuda/ops/ops.h"
#include "cuda/ops/sort.cuh"
#include "cuda/ptx/pdl.cuh"

namespace octomoe::cuda {
namespace {

struct SortJob {
  core::Batch batch;
  core::Sorting sorting;
  Segments segments;
  int length;
  TileList list;

  __device__ const core::Subset& subset() const { return sorting.subset; }
  __device__ int* segment_counts() const { return sorting.segment_counts; }
  __device__ int tiles(int rows) const { return core::ceil_div(rows, sorting.align); }
  __device__ void finish(int total) const {
    if (list.count != nullptr) *list.count = total;
  }

  __device__ int place_expert(const ExpertRows& owner, bool writes) const {
    const int start = owner.first_tile * sorting.align;
    if (writes) sorting.starts[owner.expert] = start, sorting.counts[owner.expert] = owner.rows;
    SortedTile* tile = writes && list.tiles != nullptr ? list.tiles + owner.first_tile : nullptr;
#pragma unroll 1
    for (int left = owner.rows; tile != nullptr && left > 0; left -= sorting.align)
      *tile++ = SortedTile::of(owner.expert, min(left, sorting.align));
    return start;
  }

  __device__ auto slot_placer(int slot) const {
    return [=, this](int row) {
      if (row >= 0) sorting.order[row] = slot;
    };
  }
};

__global__ void __launch_bounds__(kSortThreads, 1)
    count_and_clear_kernel(const __grid_constant__ SortJob job) {
  extern __shared__ int counts[];
  pdl_wait_and_trigger();
  for (int i = blockIdx.x * kSortThreads + threadIdx.x; i < job.length;
       i += gridDim.x * kSortThreads) {
    job.sorting.order[i] = -1;
  }
  for (int segment = blockIdx.x; segment < job.segments.count; segment += gridDim.x) {
    count_segment(job, job.segments, segment, counts);
  }
}

__global__ void __launch_bounds__(kSortThreads, 1)
    sort_kernel(const __grid_constant__ SortJob job) {
  extern __shared__ int counts[];
  pdl_wait_and_trigger();
  for (int segment = blockIdx.x; segment < job.segments.count; segment += gridDim.x) {
    sort_segment(job, job.segments, segment, counts);
  }
}

constexpr int kAssignThreads = 256;

__global__ void __launch_bounds__(kAssignThreads)
    assign_kernel(const __grid_constant__ core::Grouping grouping) {
  pdl_wait_and_trigger();
  for (int index = blockIdx.x * kAssignThreads + threadIdx.x; index < grouping.rows;
       index += gridDim.x * kAssignThreads) {
    grouping.assign(index);
  }
}

}  // namespace

void sort(const Queue& queue, const core::Sorting& sorting, TileList list) {
  const SortJob job{sorting.batch, sorting, Segments::of(sorting.batch.slots(), true),
                    sorting.length(), list};
  const Queue::Shape shape{job.segments.count, kSortThreads,
                           2 * sorting.subset.count * sizeof(int)};
  queue.launch_with_pdl(count_and_clear_kernel, shape, job);
  queue.launch_with_pdl(sort_kernel, shape, job);
}

void assign(const Queue& queue, const core::Grouping& grouping) {
  queue.launch_with_pdl(assign_kernel,
                        {core::ceil_div(grouping.rows, kAssignThreads), kAssignThreads}, grouping);
}

}  // namespace octomoe::cuda
