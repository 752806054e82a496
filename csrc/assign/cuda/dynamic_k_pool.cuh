// The kernels that form each image's dynamic-k pool: survey, the pre-filter's two, and gather.
#pragma once

#include "assign/cuda/claims.cuh"
#include "assign/dynamic_k.h"

namespace fracconv {

constexpr int kFilterThreads = 1024;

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

template <typename Real>
__device__ __forceinline__ Candidate<Real> read_candidate(const Scene& scene,
                                                          const Workspace<Real>& work,
                                                          int64_t image, int index) {
  return {.box = Box<Real>::read(scene.pred_boxes, image, index),
          .point = Point<Real>::read(scene, index),
          .obj = read_obj<Real>(scene, image, index),
          .class_sum = work.class_sums[image * scene.predictions + index]};
}

template <typename Real>
struct SurveyMemory {
  Box<Real> boxes[kThreads];
  Real best_logits[kThreads];
  int listed[kThreads];  // The threads whose logits must be read.
  bool is_member[kThreads];
  int box_count, listed_count;
};

// Whether any box puts the thread's point in the pool. The boxes pass through shared memory.
template <typename Real>
__device__ __forceinline__ bool is_member_of_any(const Scene& scene, const DynamicK& rule,
                                                 const PredictionThread& self) {
  auto& shared = *shared_memory<SurveyMemory<Real>>();
  // A thread without a prediction still helps to load the boxes.
  const Point<Real> point = Point<Real>::read(scene, self.exists ? self.index : 0);
  bool member = false;
  for (int first = 0; first < scene.boxes; first += kThreads) {
    if (threadIdx.x == 0) shared.box_count = 0;
    __syncthreads();
    const int row = first + threadIdx.x;
    if (row < scene.boxes && scene.label(self.image, row) >= 0) {
      shared.boxes[atomicAdd(&shared.box_count, 1)] =
          Box<Real>::read(scene.gt_boxes, self.image, row);
    }
    __syncthreads();
    const int count = shared.box_count;
    for (int g = 0; g < count; ++g) member |= bool(is_member(rule, point, shared.boxes[g]));
    __syncthreads();
  }
  return member;
}

// Gives each listed prediction its best logit, NaN if any is, and each member its class sum. A
// group of neighbouring threads shares a prediction, so that their reads fall side by side.
template <typename Real>
__device__ __forceinline__ void read_logits(const Scene& scene, const DynamicK& rule,
                                            const PredictionThread& self, Real* class_sums,
                                            int group) {
  auto& shared = *shared_memory<SurveyMemory<Real>>();
  const int count = shared.listed_count;
  for (int first = 0; first < count; first += kThreads / group) {
    const int entry = first + threadIdx.x / group;
    const int thread = entry < count ? shared.listed[entry] : 0, index = self.first + thread;
    Real sum[1] = {}, best = -Real(INFINITY);
    if (entry < count) {
      const Real obj = read_obj<Real>(scene, self.image, index);
      const bool member = shared.is_member[thread];
      bool broken = false;
#pragma unroll 4
      for (int c = threadIdx.x % group; c < scene.classes; c += group) {
        const Real logit = scene.pred_classes.at<Real>(self.image, index, c);
        broken |= logit != logit;
        best = larger(logit, best);
        if (member) sum[0] += other_class_cost(rule, logit, obj);
      }
      if (broken) sum[0] = Real(NAN);
    }
    butterfly_sum(sum, 1, group);
    for (int distance = 1; distance < group; distance *= 2) {
      best = larger(__shfl_xor_sync(kAllLanes, best, distance), best);
    }
    if (entry < count && threadIdx.x % group == 0) {
      class_sums[self.image * scene.predictions + index] = sum[0];
      shared.best_logits[thread] = sum[0] == sum[0] ? best : Real(NAN);
    }
  }
}

// Finds the pool's members and their class sums, and everyone's confidence if that is needed.
template <typename Real>
__global__ void __launch_bounds__(kThreads, 2)
    assign_survey_kernel(Scene scene, DynamicK rule, Workspace<Real> work, int group) {
  auto& shared = *shared_memory<SurveyMemory<Real>>();
  const PredictionThread self(scene);
  check_truth<Box, Real>(scene, self);
  if (threadIdx.x == 0) shared.listed_count = 0;
  __syncthreads();
  if (self.index == 0) work.pool_sizes[self.image] = 0;

  const bool member = is_member_of_any<Real>(scene, rule, self), filters = rule.keep >= 0;
  bool listed = self.exists && (member || filters);
  Real obj = 0;
  if (listed) {
    obj = read_obj<Real>(scene, self.image, self.index);
    listed = Box<Real>::read(scene.pred_boxes, self.image, self.index).finite() && obj == obj;
  }
  if (listed) shared.listed[atomicAdd(&shared.listed_count, 1)] = threadIdx.x;
  shared.is_member[threadIdx.x] = member;
  __syncthreads();
  read_logits(scene, rule, self, work.class_sums, group);
  __syncthreads();

  if (!self.exists) return;
  const Real best = listed ? shared.best_logits[threadIdx.x] : Real(NAN);
  work.flags[self.flat] = member && best == best ? kMember : 0;
  work.claimants[self.flat] = kUnclaimed;
  if (filters) {
    work.scores[self.flat] = best == best ? confidence(best, obj) : Real(-1);
    work.rescued[self.flat] = 0;
  }
}

constexpr int kDigitBits = 8, kDigits = 1 << kDigitBits, kIndexBits = 32;

struct FilterMemory {
  int histogram[kDigits];
  int digit, wanted, in_bucket;
};

// A block per image marks the `keep` most confident, by radix selection. Each prediction counts as
// one long number: its score's bits, then its index's inverted, so that the lower index wins a tie.
// The last kept one's number is found a digit at a time, from a histogram of those that still fit.
template <typename Real>
__global__ void __launch_bounds__(kFilterThreads)
    assign_filter_kernel(Scene scene, DynamicK rule, Workspace<Real> work) {
  using Bits = std::conditional_t<sizeof(Real) == 4, uint32_t, uint64_t>;
  auto& shared = *shared_memory<FilterMemory>();
  const Real* scores = work.scores + int64_t{blockIdx.x} * scene.predictions;
  // Non-negative floats sort as their bits do.
  const auto key_of = [&](int a) { return scores[a] < 0 ? 0 : bit_cast<Bits>(scores[a]) + 1; };

  // The digits found so far, of the score and of the index, and which bits they cover.
  Bits key = 0, key_mask = 0;
  uint32_t order = 0, order_mask = 0;
  int wanted = rule.keep;
  for (int shift = 8 * sizeof(Real) + kIndexBits - kDigitBits; shift >= 0; shift -= kDigitBits) {
    const bool in_key = shift >= kIndexBits;
    if (threadIdx.x < kDigits) shared.histogram[threadIdx.x] = 0;
    __syncthreads();
    for (int a = threadIdx.x; a < scene.predictions; a += kFilterThreads) {
      if ((key_of(a) & key_mask) != key || (~a & order_mask) != order) continue;
      const int digit = (in_key ? key_of(a) >> (shift - kIndexBits) : ~a >> shift) & (kDigits - 1);
      atomicAdd(&shared.histogram[digit], 1);
    }
    __syncthreads();
    if (threadIdx.x < kDigits) {
      int above = 0;
      for (int digit = kDigits - 1; digit > int(threadIdx.x); --digit) {
        above += shared.histogram[digit];
      }
      const int here = shared.histogram[threadIdx.x];
      if (above < wanted && wanted <= above + here) {
        shared.digit = threadIdx.x, shared.wanted = wanted - above, shared.in_bucket = here;
      }
    }
    __syncthreads();
    if (in_key) {
      key |= Bits(shared.digit) << (shift - kIndexBits);
      key_mask |= Bits(kDigits - 1) << (shift - kIndexBits);
    } else {
      order |= uint32_t(shared.digit) << shift;
      order_mask |= uint32_t(kDigits - 1) << shift;
    }
    wanted = shared.wanted;
    if (wanted == shared.in_bucket) break;  // All that start with these digits are kept.
  }

  uint8_t* flags = work.flags + int64_t{blockIdx.x} * scene.predictions;
  for (int a = threadIdx.x; a < scene.predictions; a += kFilterThreads) {
    const bool kept = key_of(a) > key || (key_of(a) == key && uint32_t(~a) >= order);
    if (kept && flags[a]) flags[a] = kMember | kKept;
  }
}

// A block per box: if the filter kept none of its members, they all come back.
template <typename Real>
__global__ void __launch_bounds__(kThreads, 2)
    assign_rescue_kernel(Scene scene, DynamicK rule, Workspace<Real> work) {
  const BoxBlock self(scene);
  if (self.label < 0) return;
  const Box<Real> box = Box<Real>::read(scene.gt_boxes, self.image, self.row);
  const auto has = [&](int a, Flag flag) {
    return work.flags[self.start + a] & flag && is_member(rule, Point<Real>::read(scene, a), box);
  };
  bool survived = false;
#pragma unroll 4
  for (int a = threadIdx.x; a < scene.predictions; a += kThreads) survived |= has(a, kKept);
  if (__syncthreads_or(survived)) return;
  for (int a = threadIdx.x; a < scene.predictions; a += kThreads) {
    if (has(a, kMember)) work.rescued[self.start + a] = 1;
  }
}

// Packs the pool, so that a box sweeps it and not every prediction.
template <typename Real>
__global__ void __launch_bounds__(kThreads, 2)
    assign_gather_kernel(Scene scene, DynamicK rule, Workspace<Real> work) {
  const PredictionThread self(scene);
  if (!self.exists || !work.flags[self.flat]) return;
  if (rule.keep >= 0 && !(work.flags[self.flat] & kKept) && !work.rescued[self.flat]) return;
  const int64_t slot = self.image * scene.predictions + atomicAdd(&work.pool_sizes[self.image], 1);
  work.pool_indices[slot] = self.index;
  work.pool[slot] = read_candidate(scene, work, self.image, self.index);
}

}  // namespace fracconv
