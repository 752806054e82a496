// Finds the k-th highest of many scores, for the dynamic-k filter on the CPU.
#pragma once

#include "assign/geometry.h"
#include "common/cpu/vector.h"

namespace fracconv::FRACCONV_ISA {

template <typename Real>
int count_above(const Real* scores, int64_t padded, Real limit) {
  LaneIndices<Real> counts{};
#pragma GCC unroll 4
  for (int64_t i = 0; i < padded; i += kLanes<Real>)
    counts -= (load(scores + i) > Vec<Real>(limit)).raw;
  int count = 0;
  for (int lane = 0; lane < kLanes<Real>; ++lane) count += int(counts[lane]);
  return count;
}

// The rank of the k-th highest of the scores from 0 to 1, by bisecting its bits: a few vector
// sweeps, where partitioning would mispredict a branch for every other score. Once few scores are
// still in question, the sweeps go on with a copy of those.
template <typename Real>
Ranked<Real> last_of_best(const Real* scores, int64_t padded, int k) {
  using V = Vec<Real>;
  using Bits = std::conditional_t<sizeof(Real) == 4, int32_t, int64_t>;
  constexpr int kWidth = kLanes<Real>;
  const int64_t few = padded / 16;
  const Scratch<Real> copy(few + kWidth);
  const Real* swept = scores;
  // The answer is from `low` to `high`. No more than `from_low` scores reach the first,
  // `above_high` pass the second, and `left_out` of those are not in the copy.
  Bits low = 0, high = bit_cast<Bits>(Real(1));
  int64_t length = padded, from_low = padded, above_high = 0, left_out = 0;
  while (low < high) {
    if (swept == scores && from_low - above_high <= few) {
      const V least = bit_cast<Real>(low), most = bit_cast<Real>(high);
      length = 0;
      for (int64_t i = 0; i < padded; i += kWidth) {
        const V some = load(scores + i);
        each_lane((!(some < least)) & (!(some > most)),
                  [&](int lane) { copy[length++] = scores[i + lane]; });
      }
      store(&copy[length], V(Real(-1)));
      swept = copy.data(), length = round_up(length, kWidth), left_out = above_high;
    }
    const Bits middle = low + (high - low) / 2;
    const int64_t above = left_out + count_above(swept, length, bit_cast<Real>(middle));
    above < k ? (high = middle, above_high = above) : (low = middle + 1, from_low = above);
  }
  Ranked<Real> last{.key = -bit_cast<Real>(low), .index = INT32_MAX};
  for (int64_t i = 0, ties = k - above_high; i < padded && ties > 0; i += kWidth) {
    each_lane(load(scores + i) == V(-last.key), [&](int lane) {
      if (--ties == 0) last.index = int(i) + lane;
    });
  }
  return last;
}

}  // namespace fracconv::FRACCONV_ISA
