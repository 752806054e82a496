// Depthwise convolution on a GPU, channels-last, with no columns and no library call.
//
// The output, the input's gradient and the field's are the gathers of cuda/gather.cu, weighted by
// the taps. For the weight's gradient a block takes one tap, up to 128 bytes of channels and a
// band of pixels, and leaves a partial sum; the taps of a band run side by side, so all but the
// first read it from L2.
#include "conv/cuda/gather.cuh"

namespace fracconv {
namespace {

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
    Bands bands{next_power_of_two(packs, width == 1 ? kWarp : 8)};
    bands.slabs = ceil_div(packs, bands.columns);
    bands.pixels_each = kThreads / bands.columns * 32;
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

// The weights as (taps, channels), so that a thread loads a pack of them.
const void* weights_by_tap(const ConvParams& params, Context& context) {
  const Map& weight = params.weight;
  const Map source{weight.data, weight.dtype, 1, weight.batch, weight.height, weight.width, false};
  Map target = source;
  target.data = context.scratch<double>(weight.size());
  target.channels_last = true;
  change_layout(source, target, context);
  return target.data;
}

ColumnParams as_gather(const ConvParams& params) {
  return {params.geometry, params.groups,     0,     params.input,
          params.output,   params.grad_input, false, params.grad_field};
}

}  // namespace

template <>
void conv_forward<Target::cuda>(const ConvParams& params, Context& context) {
  gather_forward(as_gather(params), weights_by_tap(params, context), params.bias, context);
}

template <>
void conv_backward<Target::cuda>(const ConvParams& params, Context& context) {
  if (params.grad_input.data || params.grad_field) {
    gather_backward(as_gather(params), weights_by_tap(params, context), context);
  }
  if (params.grad_weight.data) weight_gradient(params, context);
}

}  // namespace fracconv
