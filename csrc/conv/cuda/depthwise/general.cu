// Depthwise convolution on a GPU, with no columns and no library call. three_by_three.cu takes the
// usual case. This is the general one, for any taps, stride and dtype, which works channels-last.
//
// The output, the input's gradient and the field's are the gathers of cuda/gather.cu, weighted by
// the taps. For the weight's gradient a block takes one tap, up to 128 bytes of channels and a
// band of pixels, and leaves a partial sum; the taps of a band run side by side, so all but the
// first read it from L2.
#include "conv/cuda/depthwise/three_by_three.h"
#include "conv/cuda/gather.cuh"

namespace fracconv {
namespace {

constexpr int kPixelsPerThread = 32;

struct Bands {
  int columns;  // Packs of channels to a block.
  int64_t slabs, count, pixels_each;
};

template <typename T, int kWidth>
__global__ void __launch_bounds__(kThreads, 2)
    conv_depthwise_weight_kernel(ConvParams params, Bands bands, RealOf<T>* partials) {
  using Real = RealOf<T>;
  const Geometry& geometry = params.geometry;
  const Map &input = params.input, &grads = params.output;
  const TapTable<Real> taps(geometry);
  const int tap_count = geometry.taps[0] * geometry.taps[1];
  int64_t band = blockIdx.x;
  const int tap = int(pop_digit(band, tap_count));
  const int64_t channel =
      (pop_digit(band, bands.slabs) * bands.columns + threadIdx.x % bands.columns) * kWidth;
  const Tap<Real> y_tap = taps.rows[tap / geometry.taps[1]],
                  x_tap = taps.columns[tap % geometry.taps[1]];

  Real sum[kWidth] = {};
  const int64_t end = smaller((band + 1) * bands.pixels_each, grads.batch * grads.pixels());
  for (int64_t pixel = band * bands.pixels_each + threadIdx.x / bands.columns;
       pixel < end && channel < input.channels; pixel += kThreads / bands.columns) {
    const auto grad = Pack<T, kWidth>::at(grads.as<T>() + pixel * grads.channels + channel);
    int64_t image = pixel;
    const int x = int(pop_digit(image, grads.width)), y = int(pop_digit(image, grads.height));
    Real value[kWidth];
    sample(input.as<const T>() + image * input.image_size() + channel, input,
           Ends<Real>::read_by(y * geometry.stride[0], y_tap, geometry.side[0]),
           Ends<Real>::read_by(x * geometry.stride[1], x_tap, geometry.side[1]), value);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) sum[i] += grad[i] * value[i];
  }
  team_sum(sum, {kThreads, bands.columns}, taps.after);
  if (int(threadIdx.x) >= bands.columns || channel >= input.channels) return;
#pragma unroll
  for (int i = 0; i < kWidth; ++i)
    partials[((channel + i) * tap_count + tap) * bands.count + band] = sum[i];
}

void weight_gradient(const ConvParams& params, Context& context) {
  with_packs(params.input.dtype, params.input.channels, [&](auto element, auto width) {
    using T = decltype(element);
    using Real = RealOf<T>;
    const int64_t packs = params.input.channels / width, taps = params.weight.pixels();
    Bands bands{.columns = next_power_of_two(packs, width == 1 ? kWarp : kLineBytes / kPackBytes)};
    bands.slabs = ceil_div(packs, bands.columns);
    bands.pixels_each = kThreads / bands.columns * kPixelsPerThread;
    bands.count = ceil_div(params.output.batch * params.output.pixels(), bands.pixels_each);
    Real* partials = context.scratch<Real>(params.weight.size() * bands.count);
    const int64_t exchange =
        Team{kThreads, bands.columns}.exchange_size(kThreads, width) * sizeof(Real);
    launch(conv_depthwise_weight_kernel<T, width.value>,
           {taps * bands.slabs * bands.count, kThreads,
            TapTable<Real>::bytes(params.geometry) + exchange},
           context, params, bands, partials);
    sum_partials(partials, kDTypeOf<Real>, params.weight.size(), bands.count,
                 params.grad_weight.data, params.weight.dtype, context);
  });
}

// `map` itself if it has the layout or is absent, else scratch memory of its shape that has.
Map room_for(Map map, bool channels_last, Context& context) {
  if (!map.data || map.channels_last == channels_last) return map;
  with_dtype(map.dtype,
             [&](auto element) { map.data = context.scratch<decltype(element)>(map.size()); });
  map.channels_last = channels_last;
  return map;
}

void copy_if_elsewhere(const Map& source, const Map& target, Context& context) {
  if (source.data != target.data) change_layout(source, target, context);
}

Map in_layout(const Map& map, bool channels_last, Context& context) {
  const Map target = room_for(map, channels_last, context);
  copy_if_elsewhere(map, target, context);
  return target;
}

// The weights as (taps, channels), so that a thread loads a pack of them.
const void* weights_by_tap(const Map& weight, Context& context) {
  const Map as_image{.data = weight.data,
                     .dtype = weight.dtype,
                     .batch = 1,
                     .channels = weight.batch,
                     .height = weight.height,
                     .width = weight.width,
                     .channels_last = false};
  return in_layout(as_image, true, context).data;
}

ColumnParams as_gather(const ConvParams& params) {
  return {.geometry = params.geometry,
          .groups = params.groups,
          .input = params.input,
          .columns = params.output,
          .grad_input = params.grad_input,
          .grad_field = params.grad_field};
}

}  // namespace

template <>
void conv_forward<Target::cuda>(const ConvParams& params, Context& context) {
  if (depthwise_3x3::takes(params)) return depthwise_3x3::forward(params, context);
  ConvParams moved = params;
  moved.input = in_layout(params.input, true, context);
  moved.output = room_for(params.output, true, context);
  gather_forward(as_gather(moved), weights_by_tap(params.weight, context), params.bias, context);
  copy_if_elsewhere(moved.output, params.output, context);
}

template <>
void conv_backward<Target::cuda>(const ConvParams& params, Context& context) {
  ConvParams moved = params;
  if (depthwise_3x3::takes(params)) {
    moved.output = in_layout(params.output, params.input.channels_last, context);
    return depthwise_3x3::backward(moved, context);
  }
  moved.output = in_layout(params.output, true, context);
  if (params.grad_weight.data || params.grad_field)
    moved.input = in_layout(params.input, true, context);
  moved.grad_input = room_for(params.grad_input, true, context);
  if (params.grad_input.data || params.grad_field) {
    gather_backward(as_gather(moved), weights_by_tap(params.weight, context), context);
    copy_if_elsewhere(moved.grad_input, params.grad_input, context);
  }
  if (params.grad_weight.data) weight_gradient(moved, context);
}

}  // namespace fracconv
