// Sums across threads, always in the same order, so that repeated runs agree bit for bit.
#pragma once

#include "common/cuda/launch.cuh"

namespace fracconv {

// A team is `size` consecutive threads, seen as rows of `columns`. Both are powers of two, and a
// row fits in a warp.
struct Team {
  int size, columns;

  // The shared memory that team_sum needs, in numbers, for `count` sums a thread.
  FRACCONV_INLINE int exchange_size(int block_threads, int count) const {
    return size > kWarp ? block_threads / kWarp * columns * count : 0;
  }
};

template <typename Real, int kCount>
__device__ __forceinline__ void butterfly_sum(Real (&values)[kCount], int first, int end) {
#pragma unroll 1
  for (int distance = first; distance < end; distance *= 2) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] += __shfl_xor_sync(kAllLanes, values[i], distance);
  }
}

// Every thread ends with the sums over its column of its team. The whole block must call this.
template <typename Real, int kCount>
__device__ __forceinline__ void team_sum(Real (&values)[kCount], Team team, Real* exchange) {
  butterfly_sum(values, team.columns, smaller(team.size, int{kWarp}));
  if (team.size <= kWarp) return;

  // The team's warps leave `entries` partial sums, and each warp adds all of them up.
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  const int pitch = blockDim.x / kWarp * team.columns, entries = team.size / kWarp * team.columns;
  if (lane < team.columns) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) exchange[i * pitch + warp * team.columns + lane] = values[i];
  }
  __syncthreads();
  const Real* ours = exchange + (warp * team.columns & ~(entries - 1));
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] = 0;
#pragma unroll 1
  for (int entry = lane & (entries - 1); entry < entries; entry += kWarp) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] += ours[i * pitch + entry];
  }
  butterfly_sum(values, team.columns, smaller(entries, int{kWarp}));
  __syncthreads();
}

}  // namespace fracconv
