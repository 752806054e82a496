// The kernels that form each image's pool: survey, the pre-filter's two, and gather.
#pragma once

#include <cassert>

#include "assign/formulas.h"
#include "common/cuda/reduce.cuh"

namespace fracconv {

constexpr int kThreads = 256, kFilterThreads = 1024;

enum Flag : uint8_t { kMember = 1, kKept = 2 };

// All that the assignment holds, as (image, prediction) arrays but for `pool_sizes`.
template <typename Real>
struct Workspace {
  uint8_t* flags;
  uint8_t* rescued;  // With the pre-filter only, as is `scores`.
  Real* scores;      // Confidence, or -1 for a prediction that takes no part.
  Real* class_sums;
  int* claimants;
  int* pool_sizes;
  int* pool_indices;  // In no particular order: every ranking breaks ties by prediction index.
  Candidate<Real>* pool;
};

// A launch with a thread for each prediction, in which no block spans two images.
struct PredictionThread {
  int64_t image;
  int first, index;
  int64_t flat;
  bool exists;

  __device__ __forceinline__ explicit PredictionThread(const AssignParams& params) {
    image = blockIdx.x;
    first = int(pop_digit(image, ceil_div(params.predictions, kThreads))) * kThreads;
    index = first + threadIdx.x;
    flat = image * params.predictions + index;
    exists = index < params.predictions;
  }
};

template <typename Real>
struct SurveyMemory {
  Box<Real> boxes[kThreads];
  Real best_logits[kThreads];
  int listed[kThreads];  // A thread's number, or its complement if it needs no class sum.
  int box_count, listed_count;
};

// Finds the pool's members and their class sums, and everyone's confidence if that is needed.
// Boxes pass through shared memory. Logits are read by `group` neighbouring threads to a row.
template <typename Real>
__global__ void __launch_bounds__(kThreads, 2)
    assign_survey_kernel(AssignParams params, Workspace<Real> work, int group) {
  auto& shared = *shared_memory<SurveyMemory<Real>>();
  const PredictionThread self(params);
  const Point<Real> point = load_point<Real>(params, self.exists ? self.index : 0);
  if (threadIdx.x == 0) shared.listed_count = 0;
  __syncthreads();
  if (self.index == 0) work.pool_sizes[self.image] = 0;

  bool member = false;
  for (int first = 0; first < params.boxes; first += kThreads) {
    if (threadIdx.x == 0) shared.box_count = 0;
    __syncthreads();
    const int row = first + threadIdx.x;
    const int64_t label = row < params.boxes ? params.label(self.image, row) : -1;
    if (label >= 0) {
      const Box<Real> box = load_box<Real>(params.gt_boxes, self.image, row);
      if (self.first == 0) {
        assert(label < params.classes && "gt_labels must be below the number of classes");
        assert(box.finite() && "gt_boxes must be finite in rows that are not padding");
      }
      shared.boxes[atomicAdd(&shared.box_count, 1)] = box;
    }
    __syncthreads();
    const int count = shared.box_count;
    for (int g = 0; g < count; ++g) member |= bool(is_member(params.rule, point, shared.boxes[g]));
    __syncthreads();
  }

  const bool filters = params.keep >= 0;
  bool listed = self.exists && (member || filters);
  Real obj = 0;
  if (listed) {
    obj = load_obj<Real>(params, self.image, self.index);
    listed = load_box<Real>(params.pred_boxes, self.image, self.index).finite() && obj == obj;
  }
  if (listed) {
    shared.listed[atomicAdd(&shared.listed_count, 1)] = member ? threadIdx.x : ~threadIdx.x;
  }
  __syncthreads();

  const int count = shared.listed_count;
  for (int first = 0; first < count; first += kThreads / group) {
    const int entry = first + threadIdx.x / group,
              listing = entry < count ? shared.listed[entry] : 0;
    const int owner = listing < 0 ? ~listing : listing;
    Real sum[1] = {}, best = -Real(INFINITY);
    bool broken = false;
    if (entry < count) {
      const Real owner_obj = load_obj<Real>(params, self.image, self.first + owner);
#pragma unroll 4
      for (int c = threadIdx.x % group; c < params.classes; c += group) {
        const Real logit = params.cls_logits.at<Real>(self.image, self.first + owner, c);
        broken |= logit != logit;
        best = larger(logit, best);
        if (listing >= 0) sum[0] += other_class_cost(params.rule, logit, owner_obj);
      }
    }
    if (broken) sum[0] = Real(NAN);
    butterfly_sum(sum, 1, group);
    for (int distance = 1; distance < group; distance *= 2) {
      best = larger(__shfl_xor_sync(kAllLanes, best, distance), best);
    }
    if (entry < count && threadIdx.x % group == 0) {
      work.class_sums[self.image * params.predictions + self.first + owner] = sum[0];
      shared.best_logits[owner] = sum[0] == sum[0] ? best : Real(NAN);
    }
  }
  __syncthreads();

  if (!self.exists) return;
  const Real best = listed ? shared.best_logits[threadIdx.x] : Real(NAN);
  work.flags[self.flat] = member && best == best ? kMember : 0;
  work.claimants[self.flat] = 0;
  if (filters) {
    work.scores[self.flat] = best == best ? confidence(best, obj) : Real(-1);
    work.rescued[self.flat] = 0;
  }
}

struct FilterMemory {
  int histogram[256];
  int digit, wanted, in_bucket;
};

// A block per image marks the `keep` most confident, by radix selection on (score, -index).
template <typename Real>
__global__ void __launch_bounds__(kFilterThreads)
    assign_filter_kernel(AssignParams params, Workspace<Real> work) {
  using Bits = std::conditional_t<sizeof(Real) == 4, uint32_t, uint64_t>;
  auto& shared = *shared_memory<FilterMemory>();
  const Real* scores = work.scores + int64_t{blockIdx.x} * params.predictions;
  // Non-negative floats sort as their bits do.
  const auto key_of = [&](int a) { return scores[a] < 0 ? 0 : bit_cast<Bits>(scores[a]) + 1; };

  // The leading digits of the last kept prediction's key and ~index, settled one at a time.
  Bits key = 0, key_mask = 0;
  uint32_t order = 0, order_mask = 0;
  int wanted = params.keep;
  for (int shift = 8 * sizeof(Real) + 24; shift >= 0; shift -= 8) {
    if (threadIdx.x < 256) shared.histogram[threadIdx.x] = 0;
    __syncthreads();
    for (int a = threadIdx.x; a < params.predictions; a += kFilterThreads) {
      if ((key_of(a) & key_mask) != key || (~a & order_mask) != order) continue;
      atomicAdd(&shared.histogram[(shift >= 32 ? key_of(a) >> (shift - 32) : ~a >> shift) & 255],
                1);
    }
    __syncthreads();
    if (threadIdx.x < 256) {
      int above = 0;
      for (int digit = 255; digit > int(threadIdx.x); --digit) above += shared.histogram[digit];
      const int here = shared.histogram[threadIdx.x];
      if (above < wanted && wanted <= above + here) {
        shared.digit = threadIdx.x, shared.wanted = wanted - above, shared.in_bucket = here;
      }
    }
    __syncthreads();
    if (shift >= 32) {
      key |= Bits(shared.digit) << (shift - 32), key_mask |= Bits(255) << (shift - 32);
    } else {
      order |= uint32_t(shared.digit) << shift, order_mask |= 255u << shift;
    }
    wanted = shared.wanted;
    if (wanted == shared.in_bucket) break;
  }

  uint8_t* flags = work.flags + int64_t{blockIdx.x} * params.predictions;
  for (int a = threadIdx.x; a < params.predictions; a += kFilterThreads) {
    const bool kept = key_of(a) > key || (key_of(a) == key && uint32_t(~a) >= order);
    if (kept && flags[a]) flags[a] = kMember | kKept;
  }
}

// A block per box: if the filter kept none of its members, they all come back.
template <typename Real>
__global__ void __launch_bounds__(kThreads, 2)
    assign_rescue_kernel(AssignParams params, Workspace<Real> work) {
  int64_t image = blockIdx.x;
  const int row = int(pop_digit(image, params.boxes));
  if (params.label(image, row) < 0) return;
  const Box<Real> box = load_box<Real>(params.gt_boxes, image, row);
  const int64_t start = image * params.predictions;
  const auto has = [&](int a, Flag flag) {
    return work.flags[start + a] & flag && is_member(params.rule, load_point<Real>(params, a), box);
  };
  bool survived = false;
#pragma unroll 4
  for (int a = threadIdx.x; a < params.predictions; a += kThreads) survived |= has(a, kKept);
  if (__syncthreads_or(survived)) return;
  for (int a = threadIdx.x; a < params.predictions; a += kThreads) {
    if (has(a, kMember)) work.rescued[start + a] = 1;
  }
}

// Packs the pool, so that a box sweeps it and not every prediction.
template <typename Real>
__global__ void __launch_bounds__(kThreads, 2)
    assign_gather_kernel(AssignParams params, Workspace<Real> work) {
  const PredictionThread self(params);
  if (!self.exists || !work.flags[self.flat]) return;
  if (params.keep >= 0 && !(work.flags[self.flat] & kKept) && !work.rescued[self.flat]) return;
  const int64_t slot = self.image * params.predictions + atomicAdd(&work.pool_sizes[self.image], 1);
  work.pool_indices[slot] = self.index;
  work.pool[slot] = {load_box<Real>(params.pred_boxes, self.image, self.index),
                     load_point<Real>(params, self.index),
                     load_obj<Real>(params, self.image, self.index), work.class_sums[self.flat]};
}

}  // namespace fracconv
