// Sampling (interpolating a map at every tap) and spreading (its transpose, with the field's
// gradient). They serve the columns, and the depthwise calls that depthwise/three_by_three.cu does
// not take.
//
// A thread owns 16 bytes of one pixel's channels and loops over the taps, so every access is a
// coalesced vector. Each tap costs at most four loads, mostly from cache, at any field. Memory
// traffic is the map once and the columns once; depthwise has no columns. The field's gradient
// rides on the transpose's loads and leaves two numbers per block, which one more launch sums.
#include "conv/cuda/gather.cuh"

namespace fracconv {
namespace {

// Where a pack of input channels starts within a pixel of the columns, and the step between taps.
struct ColumnPlace {
  int64_t first, step;

  __device__ __forceinline__ ColumnPlace(const ColumnParams& params, int64_t channel,
                                         bool depthwise) {
    first = channel, step = depthwise ? 0 : params.input.channels;
    if (depthwise || params.groups == 1) return;
    step /= params.groups;
    first += channel / step * step * (params.geometry.taps[0] * params.geometry.taps[1] - 1);
  }
};

template <typename T, int kWidth, bool kDepthwise>
__global__ void __launch_bounds__(kThreads, 2)
    conv_sample_kernel(ColumnParams params, Items items, const T* weights, const T* bias) {
  using Real = RealOf<T>;
  using Packed = Pack<T, kWidth>;
  const Geometry& geometry = params.geometry;
  const TapTable<Real> taps(geometry);
  items.for_each([&](int64_t image, int y, int x, int64_t pack) {
    const int64_t channel = pack * kWidth;
    const ColumnPlace place(params, channel, kDepthwise);
    const T* source = params.input.as<T>() + image * params.input.image_size() + channel;
    T* target = params.columns.as<T>() + place.first +
                ((image * items.height + y) * items.width + x) * params.columns.channels;
    const T* weight = kDepthwise ? weights + channel : nullptr;
    Real sum[kWidth];
#pragma unroll
    for (int i = 0; i < kWidth; ++i) sum[i] = kDepthwise && bias ? widen(bias[channel + i]) : 0;

    for (int a = 0; a < geometry.taps[0]; ++a) {
      const auto rows = Ends<Real>::read_by((params.first_row + y) * geometry.stride[0],
                                            taps.rows[a], geometry.side[0]);
      for (int b = 0; b < geometry.taps[1]; ++b) {
        const auto columns =
            Ends<Real>::read_by(x * geometry.stride[1], taps.columns[b], geometry.side[1]);
        Real value[kWidth];
        if constexpr (kDepthwise) {
          const Packed scale = Packed::at(weight);
          sample(source, params.input, rows, columns, value);
#pragma unroll
          for (int i = 0; i < kWidth; ++i) sum[i] += scale[i] * value[i];
          weight += params.input.channels;
        } else {
          sample(source, params.input, rows, columns, value);
          Packed::from(value).store(target);
          target += place.step;
        }
      }
    }
    if constexpr (kDepthwise) Packed::from(sum).store(target);
  });
}

template <typename T, int kWidth, bool kDepthwise>
__global__ void __launch_bounds__(kThreads, 2)
    conv_spread_kernel(ColumnParams params, Items items, const T* weights, RealOf<T>* field_sums) {
  using Real = RealOf<T>;
  using Packed = Pack<T, kWidth>;
  const Geometry& geometry = params.geometry;
  const Map& grads = params.columns;
  const TapTable<Real> taps(geometry);
  const bool learns = field_sums != nullptr;
  Real field_sum[2] = {};
  items.for_each([&](int64_t image, int y, int x, int64_t pack) {
    const int64_t channel = pack * kWidth;
    const int64_t offset =
        ((image * items.height + y) * items.width + x) * params.input.channels + channel;
    const ColumnPlace place(params, channel, kDepthwise);
    const T* source = grads.as<T>() + image * grads.image_size() + place.first;
    const T* weight = kDepthwise ? weights + channel : nullptr;
    const Packed input = learns ? Packed::at(params.input.as<T>() + offset) : Packed{};
    const Packed before =
        params.accumulate ? Packed::at(params.grad_input.as<T>() + offset) : Packed{};
    Real sum[kWidth];
#pragma unroll
    for (int i = 0; i < kWidth; ++i) sum[i] = before[i];

    for (int a = 0; a < geometry.taps[0]; ++a) {
      const auto rows = Ends<Real>::reading(y, taps.rows[a], geometry.stride[0], params.first_row,
                                            int(grads.height), learns);
      for (int b = 0; b < geometry.taps[1]; ++b) {
        const auto columns = Ends<Real>::reading(x, taps.columns[b], geometry.stride[1], 0,
                                                 int(grads.width), learns);
        const Packed scale = kDepthwise ? Packed::at(weight) : Packed{};
        each_corner<kWidth>(
            source, grads, rows, columns, [&](const Packed& grad, int y_end, int x_end) {
              const Real y_weight = rows.tap.weight(y_end), x_weight = columns.tap.weight(x_end);
              Real value[kWidth];
#pragma unroll
              for (int i = 0; i < kWidth; ++i) {
                value[i] = kDepthwise ? grad[i] * scale[i] : grad[i];
                sum[i] += y_weight * x_weight * value[i];
              }
              if (!learns) return;
              Real dot = 0;
#pragma unroll
              for (int i = 0; i < kWidth; ++i) dot += value[i] * input[i];
              field_sum[0] += rows.tap.slope(y_end) * x_weight * dot;
              field_sum[1] += y_weight * columns.tap.slope(x_end) * dot;
            });
        source += place.step;
        if constexpr (kDepthwise) weight += params.input.channels;
      }
    }
    if (params.grad_input.data) Packed::from(sum).store(params.grad_input.as<T>() + offset);
  });
  if (!learns) return;
  team_sum(field_sum, {kThreads, 1}, taps.after);
  if (threadIdx.x == 0) {
    field_sums[blockIdx.x] = field_sum[0];
    field_sums[int64_t{gridDim.x} + blockIdx.x] = field_sum[1];
  }
}

__global__ void __launch_bounds__(kThreads, 2)
    conv_sum_kernel(const void* partials, DType partials_dtype, int64_t terms, void* result,
                    DType result_dtype) {
  double sum[1] = {};
#pragma unroll 8
  for (int64_t term = threadIdx.x; term < terms; term += blockDim.x) {
    sum[0] += load_as<double>(partials, partials_dtype, blockIdx.x * terms + term);
  }
  team_sum(sum, {.size = int(blockDim.x), .columns = 1}, shared_memory<double>());
  if (threadIdx.x == 0) store_as(result, result_dtype, blockIdx.x, sum[0]);
}

int64_t contiguous_channels(const ColumnParams& params, bool depthwise) {
  return params.input.channels / (depthwise ? 1 : params.groups);
}

}  // namespace

void sum_partials(const void* partials, DType partials_dtype, int64_t count, int64_t terms,
                  void* result, DType result_dtype, Context& context) {
  const int threads = larger(next_power_of_two(terms / 4, kThreads), int{kWarp});
  launch(conv_sum_kernel,
         {.blocks = count, .threads = threads, .shared_bytes = kThreads / kWarp * sizeof(double)},
         context, partials, partials_dtype, terms, result, result_dtype);
}

void gather_forward(const ColumnParams& params, const void* weights, const void* bias,
                    Context& context) {
  with_packs(
      params.input.dtype, contiguous_channels(params, weights), [&](auto element, auto width) {
        using T = decltype(element);
        const Items items(params.columns, params.input.channels, width);
        launch(weights ? conv_sample_kernel<T, width.value, true>
                       : conv_sample_kernel<T, width.value, false>,
               {.blocks = items.blocks(),
                .threads = kThreads,
                .shared_bytes = TapTable<RealOf<T>>::bytes(params.geometry)},
               context, params, items, static_cast<const T*>(weights), static_cast<const T*>(bias));
      });
}

void gather_backward(const ColumnParams& params, const void* weights, Context& context) {
  with_packs(
      params.input.dtype, contiguous_channels(params, weights), [&](auto element, auto width) {
        using T = decltype(element);
        using Real = RealOf<T>;
        const Items items(params.input, params.input.channels, width);
        Real* field_sums = params.grad_field ? context.scratch<Real>(2 * items.blocks()) : nullptr;
        const int64_t exchange = Team{kThreads, 1}.exchange_size(kThreads, 2) * sizeof(Real);
        launch(weights ? conv_spread_kernel<T, width.value, true>
                       : conv_spread_kernel<T, width.value, false>,
               {.blocks = items.blocks(),
                .threads = kThreads,
                .shared_bytes = TapTable<Real>::bytes(params.geometry) + exchange},
               context, params, items, static_cast<const T*>(weights), field_sums);
        if (params.grad_field) {
          sum_partials(field_sums, kDTypeOf<Real>, 2, items.blocks(), params.grad_field,
                       DType::float64, context);
        }
      });
}

void sample_taps(const ColumnParams& params, Context& context) {
  gather_forward(params, nullptr, nullptr, context);
}

void spread_taps(const ColumnParams& params, Context& context) {
  gather_backward(params, nullptr, context);
}

}  // namespace fracconv
