// What both assignments' GPU kernels are made of: a block's running top-k, claims, and contests.
//
// Atomics are on integers, and no result depends on their order. The host reads nothing back.
#pragma once

#undef NDEBUG  // The assertions report the caller's bad input, in every build.
#include <cassert>

#include "assign/geometry.h"
#include "common/cuda/reduce.cuh"

namespace fracconv {

constexpr int kThreads = 256;

// Hands out the arrays of a call from one allocation. `lay_out(carve)` calls `carve(array, length)`
// for each of them, and runs twice: to add up the sizes, and to set the pointers.
template <typename LayOut>
void allocate_together(Context& context, LayOut lay_out) {
  constexpr int64_t kAlignment = 16;
  int64_t bytes = 0;
  lay_out([&](auto*& array, int64_t length) {
    bytes += round_up(length * sizeof(*array), kAlignment);
  });
  char* memory = context.scratch<char>(bytes);
  lay_out([&](auto*& array, int64_t length) {
    array = reinterpret_cast<std::remove_reference_t<decltype(array)>>(memory);
    memory += round_up(length * sizeof(*array), kAlignment);
  });
}

// A thread's place in a launch with a thread for each prediction. No block spans two images.
struct PredictionThread {
  int64_t image;
  int first, index;  // The block's first prediction, and the thread's.
  int64_t flat;      // Its place in an (image, prediction) array.
  bool exists;       // Not so for the last threads of an image's last block.

  static int64_t blocks(const Scene& scene) {
    return scene.batch * ceil_div(scene.predictions, kThreads);
  }
  __device__ __forceinline__ explicit PredictionThread(const Scene& scene) {
    image = blockIdx.x;
    first = int(pop_digit(image, ceil_div(scene.predictions, kThreads))) * kThreads;
    index = first + threadIdx.x;
    flat = image * scene.predictions + index;
    exists = index < scene.predictions;
  }
};

// A block's place in a launch with a block for each row of gt_boxes.
struct BoxBlock {
  int64_t image;
  int row;
  int64_t label;  // Negative for padding.
  int64_t start;  // Where the image begins in an (image, prediction) array.

  static int64_t blocks(const Scene& scene) { return scene.batch * scene.boxes; }
  __device__ __forceinline__ explicit BoxBlock(const Scene& scene) {
    image = blockIdx.x;
    row = int(pop_digit(image, scene.boxes));
    label = scene.label(image, row);
    start = image * scene.predictions;
  }
};

// An image's first block does this in the first launch, before a label is used as an index.
template <template <typename> class Shape, typename Real>
__device__ __forceinline__ void check_truth(const Scene& scene, const PredictionThread& self) {
  for (int row = threadIdx.x; self.first == 0 && row < scene.boxes; row += kThreads) {
    const int64_t label = scene.label(self.image, row);
    const bool sound = label < 0 || Shape<Real>::read(scene.gt_boxes, self.image, row).finite();
    assert(label < scene.classes && "gt_labels must be below the number of classes");
    assert(sound && "gt_boxes must be finite in rows that are not padding");
  }
}

template <typename Real>
struct SelectionMemory {
  Ranked<Real> pile[2 * kThreads];
  Ranked<Real> best[kMaxRanked];
  int count;
};

// The best `capacity` of what a block's threads offer. Offers that beat the worst entry known to be
// kept pile up in shared memory, and are ranked only when the next round could overflow the pile.
// The whole block makes every call.
template <typename Real>
class Selection {
 public:
  __device__ __forceinline__ explicit Selection(int capacity) { restart(capacity); }

  __device__ __forceinline__ void restart(int capacity) {
    capacity_ = capacity, count_ = 0, to_beat_ = Ranked<Real>::last();
    if (threadIdx.x == 0) memory().count = 0;
    __syncthreads();
  }

  // A thread with nothing to offer passes Ranked::last().
  __device__ __forceinline__ void offer(Ranked<Real> entry) {
    const bool accepted = entry < to_beat_;
    if (accepted) memory().pile[atomicAdd(&memory().count, 1)] = entry;
    count_ += __syncthreads_count(accepted);
    if (count_ > kThreads) settle();
  }

  // Each entry finds its rank by counting those ahead of it. Afterwards best() holds count()
  // entries, in order.
  __device__ __forceinline__ void settle() {
    auto& shared = memory();
    for (int mine = threadIdx.x; mine < count_; mine += kThreads) {
      const Ranked<Real> entry = shared.pile[mine];
      int rank = 0;
      for (int other = 0; other < count_ && rank < capacity_; ++other) {
        rank += shared.pile[other] < entry;
      }
      if (rank < capacity_) shared.best[rank] = entry;
    }
    __syncthreads();
    count_ = smaller(count_, capacity_);
    if (int(threadIdx.x) < count_) shared.pile[threadIdx.x] = shared.best[threadIdx.x];
    if (threadIdx.x == 0) shared.count = count_;
    if (count_ == capacity_) to_beat_ = shared.best[count_ - 1];
    __syncthreads();
  }

  __device__ __forceinline__ const Ranked<Real>* best() const { return memory().best; }
  __device__ __forceinline__ int count() const { return count_; }
  __device__ __forceinline__ Ranked<Real> to_beat() const { return to_beat_; }

 private:
  __device__ __forceinline__ static SelectionMemory<Real>& memory() {
    return *shared_memory<SelectionMemory<Real>>();
  }
  int capacity_, count_;
  Ranked<Real> to_beat_;
};

// A prediction's claimant is the row of a box, or one of these.
constexpr int kUnclaimed = -1, kContested = -2;

// The block's box claims the predictions of a settled selection.
template <typename Real>
__device__ __forceinline__ void claim(const Selection<Real>& selection, const BoxBlock& self,
                                      int* claimants) {
  if (int(threadIdx.x) >= selection.count()) return;
  int* claimant = claimants + self.start + selection.best()[threadIdx.x].index;
  if (atomicCAS(claimant, kUnclaimed, self.row) != kUnclaimed) atomicExch(claimant, kContested);
}

// The best of `best` and of `rank(row, label)` over an image's boxes. A whole warp calls this, and
// takes a box to a lane.
template <typename Real, typename Rank>
__device__ __forceinline__ Ranked<Real> best_of_boxes(const Scene& scene, int64_t image,
                                                      Ranked<Real> best, Rank rank) {
  for (int row = threadIdx.x % kWarp; row < scene.boxes; row += kWarp) {
    const int64_t label = scene.label(image, row);
    const Ranked<Real> entry = label < 0 ? Ranked<Real>::last() : rank(row, label);
    if (entry < best) best = entry;
  }
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const Ranked<Real> other{.key = __shfl_xor_sync(kAllLanes, best.key, distance),
                             .index = __shfl_xor_sync(kAllLanes, best.index, distance)};
    if (other < best) best = other;
  }
  return best;
}

struct ContestMemory {
  int contested[kThreads], rows[kThreads];
  int count;
};

// The row of the box that the thread's prediction goes to, or -1. Few predictions are contested, so
// the block lists them, and then a whole warp calls `best_row(index)` for each.
template <typename BestRow>
__device__ __forceinline__ int settle_claims(const PredictionThread& self, const int* claimants,
                                             BestRow best_row) {
  auto& shared = *shared_memory<ContestMemory>();
  const int claimant = self.exists ? claimants[self.flat] : kUnclaimed;
  if (threadIdx.x == 0) shared.count = 0;
  __syncthreads();
  if (claimant == kContested) shared.contested[atomicAdd(&shared.count, 1)] = threadIdx.x;
  __syncthreads();
  for (int entry = threadIdx.x / kWarp; entry < shared.count; entry += kThreads / kWarp) {
    const int thread = shared.contested[entry];
    const int row = best_row(self.first + thread);
    if (threadIdx.x % kWarp == 0) shared.rows[thread] = row;
  }
  __syncthreads();
  return claimant == kContested ? shared.rows[threadIdx.x] : claimant;
}

}  // namespace fracconv
