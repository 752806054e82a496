// How SimAM's planes are shared out among the threads of a GPU, and how a thread moves its share.
#pragma once

#include <cuda_pipeline.h>

#include "common/cuda/pack.cuh"
#include "common/cuda/reduce.cuh"

namespace fracconv {

enum class Phase { whole, measure, apply };

template <typename Real>
struct PieceSums {
  Real first, second;  // Forward: sum and squared deviations. Backward: sums of t d and t d^2.
  Real count;
};

struct Tiling {
  Team team;
  int team_bits, column_bits;  // The same as powers of two, which spares each thread divisions.
  int cluster;
  int steps;                // Packs that a thread holds, of each input.
  int64_t slabs_per_image;  // Planes count as images when the tensor is contiguous.
  int64_t images, pieces;
  void* sums;  // PieceSums, (planes, pieces). Merging leaves a plane's totals in its first.
};

// One thread's share of a slab, and its place in shared memory.
template <typename T, bool kChannelsLast>
struct Share {
  using Real = RealOf<T>;
  static constexpr int kWidth = kPackWidth<T>;
  static constexpr int kPlanes = kChannelsLast ? kWidth : 1;  // Planes that a pack cuts across.

  int64_t offset, stride;  // Of the first pack, and from one to the next, in elements.
  int64_t origin_offset, plane, piece;
  int planes;      // How many of the kPlanes exist.
  int steps;       // How many packs exist.
  int head, tail;  // The first pack counts from `head` on, the last one up to `tail`.
  bool aligned, leads;
  Real piece_pixels;

  __device__ __forceinline__ Share(const Map& map, const Tiling& tiling) {
    const int64_t pixels = map.pixels();
    const int member = threadIdx.x & (tiling.team.size - 1);
    const int column = member & (tiling.team.columns - 1), row = member >> tiling.column_bits;
    const int row_bits = tiling.team_bits - tiling.column_bits, team_rows = 1 << row_bits;
    const int piece_rows = team_rows * tiling.steps;
    int64_t image = global_thread() >> tiling.team_bits;
    piece = tiling.cluster > 1 ? pop_digit(image, tiling.cluster) : 0;
    const int64_t slab = kChannelsLast ? pop_digit(image, tiling.slabs_per_image) : 0;
    if (tiling.pieces > tiling.cluster) piece = pop_digit(image, tiling.pieces);
    const int64_t piece_start = piece * piece_rows, first_row = piece_start + row;

    int64_t rows;
    if constexpr (kChannelsLast) {
      const int64_t channel = (slab * tiling.team.columns + column) * kWidth;
      rows = pixels;
      plane = image * map.channels + channel;
      planes = int(larger<int64_t>(smaller<int64_t>(map.channels - channel, kWidth), 0));
      origin_offset = image * map.image_size() + channel;
      offset = origin_offset + first_row * map.channels;
      stride = team_rows * map.channels;
      aligned = map.channels % kWidth == 0;
      head = 0, tail = planes;
      piece_pixels = Real(smaller<int64_t>(pixels - piece_start, piece_rows));
    } else {
      // Packs sit on 16-byte boundaries, so a plane's first and last may reach into its neighbours.
      origin_offset = image * pixels;
      const int skew = int(origin_offset & (kWidth - 1));
      rows = ceil_div(skew + pixels, kWidth);
      plane = image, planes = 1;
      offset = origin_offset - skew + first_row * kWidth;
      stride = team_rows * kWidth;
      aligned = true;
      head = first_row == 0 ? skew : 0, tail = int((skew + pixels - 1) & (kWidth - 1)) + 1;
      const int64_t start = piece_start * kWidth - skew, end = start + piece_rows * kWidth;
      piece_pixels = Real(larger<int64_t>(smaller(end, pixels) - larger<int64_t>(start, 0), 0));
    }
    if (image >= tiling.images) planes = 0;
    const int ahead = int(smaller<int64_t>(rows - first_row, piece_rows + 1));
    steps = planes && ahead > 0 ? smaller(((ahead - 1) >> row_bits) + 1, tiling.steps) : 0;
    if (!kChannelsLast && ahead != (steps - 1) * team_rows + 1) tail = kWidth;
    leads = row == 0;
  }

  __device__ __forceinline__ int begin(int step) const { return step == 0 ? head : 0; }
  __device__ __forceinline__ int end(int step) const {
    return kChannelsLast || step == steps - 1 ? tail : kWidth;
  }
  __device__ __forceinline__ bool is_whole(int step) const {
    return kChannelsLast ? aligned : end(step) - begin(step) == kWidth;
  }
  // Elements of a plane's outer packs that are not its own.
  __device__ __forceinline__ int strangers() const {
    return kChannelsLast || steps == 0 ? 0 : head + kWidth - tail;
  }

  __device__ __forceinline__ void start_loading(const T* source, Pack<T>* stash) const {
    for (int step = 0; step < steps; ++step) {
      if (!is_whole(step)) continue;
      __pipeline_memcpy_async(stash + step * blockDim.x, source + offset + step * stride, 16);
    }
  }

  // Loads the packs that start_loading left out, with `filler` in place of strangers.
  __device__ __forceinline__ void load_partial(const T* source, Pack<T>* stash, Real filler) const {
    if (kChannelsLast && aligned) return;
    for (int step = 0; step < steps; step += kChannelsLast ? 1 : larger(steps - 1, 1)) {
      if (is_whole(step)) continue;
      Real values[kWidth];
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        const bool own = i >= begin(step) && i < end(step);
        values[i] = own ? widen(source[offset + step * stride + i]) : filler;
      }
      stash[step * blockDim.x] = Pack<T>::from(values);
    }
  }

  __device__ __forceinline__ void store(T* target, int step, const Real (&values)[kWidth]) const {
    T* address = target + offset + step * stride;
    if (is_whole(step)) {
      Pack<T>::at(address) = Pack<T>::from(values);
      return;
    }
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      if (i >= begin(step) && i < end(step)) address[i] = narrow<T>(values[i]);
    }
  }

  __device__ __forceinline__ void load_origins(const T* x, Real (&origin)[kPlanes]) const {
#pragma unroll
    for (int p = 0; p < kPlanes; ++p) origin[p] = p < planes ? widen(x[origin_offset + p]) : 0;
  }

  // Sums over all the threads that hold a slab, or a piece of one that is split. `turn` is 0 or 1.
  __device__ __forceinline__ static void sum(Real (&values)[kPlanes], const Tiling& tiling,
                                             Real* exchange, int turn) {
    team_sum(values, tiling.team, exchange);
    if (tiling.cluster == 1) return;
    Real* slots = exchange + tiling.team.exchange_size(blockDim.x, kPlanes);
    cluster_sum(values, tiling.team.columns, tiling.cluster,
                slots + turn * tiling.cluster * tiling.team.columns * kPlanes);
  }

  __device__ __forceinline__ void save_sums(const Tiling& tiling, const Real (&first)[kPlanes],
                                            const Real (&second)[kPlanes]) const {
    auto* sums = static_cast<PieceSums<Real>*>(tiling.sums);
#pragma unroll
    for (int p = 0; p < kPlanes; ++p) {
      if (!leads || p >= planes) continue;
      sums[(plane + p) * tiling.pieces + piece] = {first[p], second[p], piece_pixels};
    }
  }

  __device__ __forceinline__ void load_totals(const Tiling& tiling, Real (&first)[kPlanes],
                                              Real (&second)[kPlanes]) const {
    const auto* sums = static_cast<const PieceSums<Real>*>(tiling.sums);
#pragma unroll
    for (int p = 0; p < kPlanes; ++p) {
      if (p >= planes) continue;
      first[p] = sums[(plane + p) * tiling.pieces].first;
      second[p] = sums[(plane + p) * tiling.pieces].second;
    }
  }
};

}  // namespace fracconv
