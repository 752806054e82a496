// Folds a weight into the kernel that cuDNN's convolution takes, and unfolds its gradient.
//
// A thread per element written, summing over the few that feed it. Weights are small: what counts
// is that each direction is one launch, with nothing to upload from the host.
#include "conv/cuda/gather.cuh"

namespace fracconv {
namespace {

// Along one axis, tap `index` puts `share(end)` of its weight at `place(end)`, for two ends. A
// place is a pixel of the folded kernel, or a slot among the channels if the axis is sampled.
template <typename Real>
struct Destination {
  Tap<Real> tap;

  __device__ __forceinline__ Destination(const Tap<Real>& exact, int index, FoldedAxis axis)
      : tap(exact) {
    if (axis.kind == FoldedAxis::kFolded) {
      tap.offset[0] += axis.radius, tap.offset[1] += axis.radius;
    } else {
      tap = {.offset = {index, -1}, .fraction = 0, .rate = 0};
    }
  }
  __device__ __forceinline__ Real share_at(int place) const {
    return place == tap.offset[0] ? tap.weight(0) : place == tap.offset[1] ? tap.weight(1) : 0;
  }
};

__device__ __forceinline__ int place_count(const FoldParams& params, int axis) {
  return params.sampled_taps(axis) * params.folded_side(axis);
}

__device__ __forceinline__ int64_t folded_index(const FoldParams& params, int64_t output,
                                                int64_t channel, int y, int x) {
  const bool y_sampled = params.axes[0].kind == FoldedAxis::kSampled,
             x_sampled = params.axes[1].kind == FoldedAxis::kSampled;
  const int slot = (y_sampled ? y : 0) * params.sampled_taps(1) + (x_sampled ? x : 0);
  const int pixel = (y_sampled ? 0 : y) * params.folded_side(1) + (x_sampled ? 0 : x);
  return params.folded.index(output, slot * params.weight.channels + channel, pixel);
}

template <typename Real>
__global__ void __launch_bounds__(kThreads, 2) conv_fold_kernel(FoldParams params) {
  const TapTable<Real> taps(params.geometry);
  const Map& weight = params.weight;
  int64_t output = global_thread();
  if (output >= params.folded.size()) return;
  const int64_t channel = pop_digit(output, weight.channels);
  const int x = int(pop_digit(output, place_count(params, 1)));
  const int y = int(pop_digit(output, place_count(params, 0)));
  Real sum = 0;
  for (int a = 0; a < weight.height; ++a) {
    const Real y_share = Destination<Real>(taps.rows[a], a, params.axes[0]).share_at(y);
    for (int b = 0; b < weight.width && y_share != 0; ++b) {
      const Real x_share = Destination<Real>(taps.columns[b], b, params.axes[1]).share_at(x);
      if (x_share == 0) continue;
      const int64_t index = weight.index(output, channel, a * weight.width + b);
      sum += y_share * x_share * load_as<Real>(weight.data, weight.dtype, index);
    }
  }
  store_as(params.folded.data, weight.dtype, folded_index(params, output, channel, y, x), sum);
}

template <typename Real>
__global__ void __launch_bounds__(kThreads, 2) conv_unfold_kernel(FoldParams params) {
  const TapTable<Real> taps(params.geometry);
  const Map& weight = params.weight;
  int64_t output = global_thread();
  if (output >= weight.size()) return;
  const int64_t channel = pop_digit(output, weight.channels);
  const int b = int(pop_digit(output, weight.width)), a = int(pop_digit(output, weight.height));
  const auto rows = Ends<Real>::read_by(0, Destination<Real>(taps.rows[a], a, params.axes[0]).tap,
                                        place_count(params, 0));
  const auto columns = Ends<Real>::read_by(
      0, Destination<Real>(taps.columns[b], b, params.axes[1]).tap, place_count(params, 1));
  Real sum = 0;
#pragma unroll
  for (int corner = 0; corner < 4; ++corner) {
    const int y = rows.at[corner / 2], x = columns.at[corner % 2];
    if ((y | x) < 0) continue;
    sum += rows.tap.weight(corner / 2) * columns.tap.weight(corner % 2) *
           load_as<Real>(params.folded.data, weight.dtype,
                         folded_index(params, output, channel, y, x));
  }
  store_as(weight.data, weight.dtype, weight.index(output, channel, a * weight.width + b), sum);
}

void run(void (*in_float)(FoldParams), void (*in_double)(FoldParams), int64_t threads,
         const FoldParams& params, Context& context) {
  launch(params.weight.dtype == DType::float64 ? in_double : in_float,
         {.blocks = ceil_div(threads, kThreads),
          .threads = kThreads,
          .shared_bytes = TapTable<double>::bytes(params.geometry)},
         context, params);
}

}  // namespace

void fold_weight(const FoldParams& params, Context& context) {
  run(conv_fold_kernel<float>, conv_fold_kernel<double>, params.folded.size(), params, context);
}

void unfold_weight(const FoldParams& params, Context& context) {
  run(conv_unfold_kernel<float>, conv_unfold_kernel<double>, params.weight.size(), params, context);
}

}  // namespace fracconv
