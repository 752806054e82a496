// The two sums over a plane that each pass of SimAM needs, and how threads and pieces pool them.
#pragma once

#include "simam/cuda/share.cuh"

namespace fracconv {

// The forward pass's. Squares are taken about the mean of the very elements that they cover:
// the variance as E[x^2] - E[x]^2 would cancel. Joining two sets adds the spread between them.
template <typename Real, int kPlanes>
struct Moments {
  static constexpr int kCount = 2 * kPlanes + 1, kAtOnce = kPlanes + 1;
  Real values[kCount];

  __device__ __forceinline__ Real& sum(int p) { return values[p]; }
  __device__ __forceinline__ Real& squares(int p) { return values[kPlanes + p]; }
  __device__ __forceinline__ Real& count() { return values[2 * kPlanes]; }
  __device__ __forceinline__ static Real one_in(Real count) {
    return quick_reciprocal(larger(count, Real(1)));
  }

  __device__ __forceinline__ void add(Moments other) {
    const Real ours = one_in(count()), theirs = one_in(other.count());
    const Real weight = count() * other.count() * one_in(count() + other.count());
#pragma unroll
    for (int p = 0; p < kPlanes; ++p) {
      const Real gap = sum(p) * ours - other.sum(p) * theirs;
      squares(p) += other.squares(p) + gap * (gap * weight);
      sum(p) += other.sum(p);
    }
    count() += other.count();
  }

  __device__ __forceinline__ void pool(Team team, Real* exchange) {
    Real totals[kPlanes + 1], spread[kPlanes];
#pragma unroll
    for (int p = 0; p < kPlanes; ++p) totals[p] = sum(p);
    totals[kPlanes] = count();
    team_sum(totals, team, exchange);
    const Real ours = one_in(count()), all = one_in(totals[kPlanes]);
#pragma unroll
    for (int p = 0; p < kPlanes; ++p) {
      const Real gap = sum(p) * ours - totals[p] * all;
      spread[p] = squares(p) + gap * (gap * count());
    }
    team_sum(spread, team, exchange);
#pragma unroll
    for (int p = 0; p < kPlanes; ++p) sum(p) = totals[p], squares(p) = spread[p];
    count() = totals[kPlanes];
  }
};

// The backward pass's: the sums of pull_of(), and of that times the deviation.
template <typename Real, int kPlanes>
struct Pulls {
  static constexpr int kCount = 2 * kPlanes, kAtOnce = kCount;
  Real values[kCount];

  __device__ __forceinline__ Real& sum(int p) { return values[p]; }
  __device__ __forceinline__ Real& moment(int p) { return values[kPlanes + p]; }

  __device__ __forceinline__ void add(const Pulls& other) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] += other.values[i];
  }
  __device__ __forceinline__ void pool(Team team, Real* exchange) {
    team_sum(values, team, exchange);
  }
};

// The sums of all the pieces of one slab, as (piece, sum, column), seen from one column. The table
// is in memory between two launches, or in the shared memory of every block of a cluster.
template <typename Real, typename Sums>
struct PieceTable {
  Real* column;
  int columns;

  __device__ __forceinline__ Real& at(int piece, int i) const {
    return column[(piece * Sums::kCount + i) * columns];
  }
  __device__ __forceinline__ void put(int piece, const Sums& sums) const {
#pragma unroll
    for (int i = 0; i < Sums::kCount; ++i) at(piece, i) = sums.values[i];
  }
  __device__ __forceinline__ Sums get(int piece) const {
    Sums sums;
#pragma unroll
    for (int i = 0; i < Sums::kCount; ++i) sums.values[i] = at(piece, i);
    return sums;
  }
};

}  // namespace fracconv
