// Bilinear gathers from channels-last maps, shared by the column and the depthwise kernels.
//
// The transpose of sampling is a gather too: each input pixel collects from the outputs that read
// it. Nothing is scattered, so no atomics are needed.
#pragma once

#include "common/cuda/pack.cuh"
#include "common/cuda/reduce.cuh"
#include "conv/cuda/steps.h"

namespace fracconv {

constexpr int kThreads = 256;

// Every tap of both axes, worked out once per block: a tensor field can only be read on the device.
template <typename Real>
struct TapTable {
  const Tap<Real>*rows, *columns;
  Real* after;  // The shared memory that follows the table.

  static int64_t bytes(const Geometry& geometry) {
    return (geometry.taps[0] + int64_t{geometry.taps[1]}) * sizeof(Tap<Real>);
  }

  __device__ __forceinline__ explicit TapTable(const Geometry& geometry) {
    Tap<Real>* taps = shared_memory<Tap<Real>>();
    const int height = geometry.taps[0], count = height + geometry.taps[1];
    for (int i = threadIdx.x; i < count; i += blockDim.x) {
      taps[i] = i < height ? tap_of<Real>(geometry, 0, i) : tap_of<Real>(geometry, 1, i - height);
    }
    __syncthreads();
    rows = taps, columns = taps + height, after = reinterpret_cast<Real*>(taps + count);
  }
};

// A tap lies between two pixels along an axis, its "ends". These are their rows, or their columns:
// -1 for an end that is outside the map or has no share.
template <typename Real>
struct Ends {
  Tap<Real> tap;
  int at[2];

  // The input pixels that an output at input position `centre` reads.
  __device__ __forceinline__ static Ends read_by(int centre, const Tap<Real>& tap, int side) {
    Ends ends{tap};
#pragma unroll
    for (int end = 0; end < 2; ++end) {
      const int pixel = centre + tap.offset[end];
      ends.at[end] = tap.uses(end, false) && unsigned(pixel) < unsigned(side) ? pixel : -1;
    }
    return ends;
  }

  // The outputs that read `pixel`, counted from `first`, among the `count` that are at hand.
  __device__ __forceinline__ static Ends reading(int pixel, const Tap<Real>& tap, int stride,
                                                 int first, int count, bool with_slope) {
    Ends ends{tap};
#pragma unroll
    for (int end = 0; end < 2; ++end) {
      int output = pixel - tap.offset[end];
      bool exists = tap.uses(end, with_slope);
      if (stride > 1) exists &= output % stride == 0, output /= stride;
      ends.at[end] = exists && unsigned(output - first) < unsigned(count) ? output - first : -1;
    }
    return ends;
  }
};

// Two ends along each axis make four corners. Calls `use(pack, y end, x end)` for each that exists,
// after all their loads are issued.
template <int kWidth, typename T, typename Real, typename Use>
__device__ __forceinline__ void each_corner(const T* image, const Map& map, const Ends<Real>& y,
                                            const Ends<Real>& x, Use use) {
  Pack<T, kWidth> packs[4];
#pragma unroll
  for (int corner = 0; corner < 4; ++corner) {
    const int row = y.at[corner / 2], column = x.at[corner % 2];
    packs[corner] = {};
    if ((row | column) < 0) continue;
    packs[corner] =
        Pack<T, kWidth>::at(image + (int64_t{row} * int(map.width) + column) * map.channels);
  }
#pragma unroll
  for (int corner = 0; corner < 4; ++corner) {
    if ((y.at[corner / 2] | x.at[corner % 2]) >= 0) use(packs[corner], corner / 2, corner % 2);
  }
}

template <int kWidth, typename T, typename Real>
__device__ __forceinline__ void sample(const T* image, const Map& map, const Ends<Real>& y,
                                       const Ends<Real>& x, Real (&value)[kWidth]) {
#pragma unroll
  for (int i = 0; i < kWidth; ++i) value[i] = 0;
  each_corner<kWidth>(image, map, y, x, [&](const Pack<T, kWidth>& pack, int y_end, int x_end) {
    const Real weight = y.tap.weight(y_end) * x.tap.weight(x_end);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) value[i] += weight * pack[i];
  });
}

// The items of a launch are packs of channels, in the memory order of a channels-last map. On a
// large map a thread takes up to four (`each`), so that fewer blocks work out their TapTable.
struct Items {
  int64_t count, packs;  // In all, and to a pixel.
  int height, width, each;

  Items(const Map& map, int64_t channels, int pack_width)
      : count(map.batch * map.pixels() * (channels / pack_width)),
        packs(channels / pack_width),
        height(int(map.height)),
        width(int(map.width)),
        each(next_power_of_two(count / (kThreads * 16 * multiprocessor_count()), 4)) {}

  int64_t blocks() const { return ceil_div(count, each * kThreads); }

  // Calls `body(image, y, x, pack)` for this thread's items.
  template <typename Body>
  __device__ __forceinline__ void for_each(Body body) const {
    for (int turn = 0; turn < each; ++turn) {
      int64_t item = (int64_t{blockIdx.x} * each + turn) * kThreads + threadIdx.x;
      if (item >= count) return;
      const int64_t pack = pop_digit(item, packs);
      const int x = int(pop_digit(item, width)), y = int(pop_digit(item, height));
      body(item, y, x, pack);
    }
  }
};

// Calls `body(element, pack width)` with 16-byte packs if the channels divide into them.
template <typename Body>
void with_packs(DType dtype, int64_t channels, Body body) {
  with_dtype(dtype, [&](auto element) {
    constexpr int kWide = kPackWidth<decltype(element)>;
    if (channels % kWide == 0) return body(element, std::integral_constant<int, kWide>{});
    body(element, std::integral_constant<int, 1>{});
  });
}

// result[i] = the sum of partials[i, :], where partials is (count, terms) in `partials_dtype`.
void sum_partials(const void* partials, DType partials_dtype, int64_t count, int64_t terms,
                  void* result, DType result_dtype, Context& context);

template <typename Real>
constexpr DType kDTypeOf = sizeof(Real) == 4 ? DType::float32 : DType::float64;

// Samples `input` at every tap. With `weights`, (taps, channels), the samples are weighted and
// summed into a depthwise convolution's output. Without, they are written out as columns.
void gather_forward(const ColumnParams& params, const void* weights, const void* bias,
                    Context& context);

// The transpose, with `params.columns` holding the gradient of what gather_forward wrote.
void gather_backward(const ColumnParams& params, const void* weights, Context& context);

}  // namespace fracconv
