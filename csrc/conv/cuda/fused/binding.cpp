// The fused kernels as ops, and the one home of their limits. Python learns whether a kernel takes
// a call by asking for its fill, which raises a ValueError with the reason if it does not.
#include "conv/cuda/binding.h"

namespace fracconv {
namespace {

// A Map with no data: a fill depends on shapes alone.
Map outline(const Tensor& like, const Shape& shape) {
  require(shape.size() == 4, "input and weight must have 4 dimensions, got shape ", shape);
  return {.dtype = dtype_of(like, "input"),
          .batch = shape[0],
          .channels = shape[1],
          .height = shape[2],
          .width = shape[3]};
}

Shape with_channels(const Map& map, int64_t channels) {
  return {map.batch, channels, map.height, map.width};
}

// What every fused kernel needs. Returns the geometry.
Geometry fused_geometry(const Map& input, const Map& weight, const Field& field) {
  require(weight.height == 3 && weight.width == 3, "the taps must be 3 x 3, got ", weight.height,
          " x ", weight.width);
  require(input.dtype != DType::float64, "the input must not be float64");
  require(input.size() > 0 && weight.size() > 0, "the input and the weight must not be empty");
  require(weight.batch % 8 == 0 && weight.channels % 8 == 0,
          "the channels must be multiples of 8, got ", weight.channels, " and ", weight.batch);
  // Pixels, tiles and weights are counted in 32 bits. The narrowest tile has 32 channels.
  const int64_t channels = larger(weight.batch, weight.channels);
  require(input.batch * input.pixels() * ceil_div(channels, 32) <= kMaxSide && channels < 1 << 24 &&
              weight.size() <= kMaxSide,
          "the input or the weight is too large for 32-bit counts");
  return geometry_of({input.height, input.width}, {3, 3}, {1, 1}, field);
}

FusedParams fused_params(const Tensor& like, const Map& input, const Map& weight,
                         const Field& field, bool wgmma, bool transposed) {
  const Geometry geometry = fused_geometry(input, weight, field);
  const int64_t depth = (wgmma ? kWgmmaDepthBytes : kMmaDepthBytes) / like.element_size();
  require(input.channels % depth == 0, "the channels that are summed must be a multiple of ", depth,
          ", got ", input.channels);
  const int64_t outputs = transposed ? weight.channels : weight.batch;
  return {.geometry = geometry,
          .input = input,
          .weight = weight,
          .output = outline(like, with_channels(input, outputs)),
          .transposed = transposed};
}

Tensor convolve(Tensor input, Tensor weight, OptionalTensor bias, OptionalTensor field,
                double field_h, double field_w, bool wgmma, bool transposed, bool channels_last) {
  const Dense x = dense(input, "input", true), taps = dense(weight, "weight");
  FusedParams params = fused_params(input, x.map, taps.map,
                                    field_of(field, field_h, field_w, input), wgmma, transposed);
  const int64_t inputs = x.map.channels, outputs = params.output.channels;
  require_like(weight, "weight", input,
               transposed ? Shape{inputs, outputs, 3, 3} : Shape{outputs, inputs, 3, 3});
  // A contiguous output is written four pixels at a time, so other widths come back channels-last.
  const Dense output =
      dense_empty(input, with_channels(x.map, outputs), channels_last || x.map.width % 4 != 0);
  params.output = output.map;
  params.bias = bias_data(bias, input, outputs);
  run_step(input, wgmma ? wgmma_conv : mma_conv, params);
  return output.tensor;
}

// `input` is the forward pass's, even if `transposed`.
double convolve_fill(Tensor input, Tensor weight, OptionalTensor field, double field_h,
                     double field_w, bool wgmma, bool transposed) {
  const Map taps = outline(weight, shape_of(weight));
  Map source = outline(input, shape_of(input));
  if (transposed) source.channels = taps.batch;
  const FusedParams params = fused_params(
      input, source, taps, field_of(field, field_h, field_w, input), wgmma, transposed);
  double fill = 0;
  run_on(input, [&](auto, Context&) { fill = (wgmma ? wgmma_conv_fill : mma_conv_fill)(params); });
  return fill;
}

// The weight's gradient and the field's. One that is not needed comes back empty.
std::tuple<Tensor, Tensor> gradients(Tensor grad_output, Tensor input, Tensor weight,
                                     OptionalTensor field, double field_h, double field_w,
                                     bool needs_weight, bool needs_field) {
  const Dense x = dense(input, "input", true), taps = dense(weight, "weight");
  require_like(weight, "weight", input, {taps.map.batch, x.map.channels, 3, 3});
  require_like(grad_output, "grad_output", input, with_channels(x.map, taps.map.batch));
  const Geometry geometry =
      fused_geometry(x.map, taps.map, field_of(field, field_h, field_w, input));
  const Dense grad = dense(grad_output, "grad_output", true);
  const Dense grad_weight = needs_weight
                                ? dense_empty(input, shape_of(weight), taps.map.channels_last)
                                : Dense{empty(input, {0}, input.scalar_type()), {}};
  const Tensor grad_field = empty_field_gradient(input, needs_field);
  ConvParams params{.geometry = geometry, .groups = 1};
  params.input = x.map, params.weight = taps.map, params.output = grad.map;
  params.grad_weight = grad_weight.map;
  params.grad_field = needs_field ? static_cast<double*>(grad_field.data_ptr()) : nullptr;
  run_step(input, mma_gradients, params);
  return {grad_weight.tensor, grad_field};
}

double gradients_fill(Tensor input, Tensor weight) {
  ConvParams params{};
  params.input = outline(input, shape_of(input)), params.weight = outline(weight, shape_of(weight));
  params.geometry = fused_geometry(params.input, params.weight, {});
  double fill = 0;
  run_on(input, [&](auto, Context&) { fill = mma_gradients_fill(params); });
  return fill;
}

}  // namespace

FRACCONV_REGISTER(library) {
  library.impl("_fused_conv", TORCH_BOX(&convolve));
  library.impl("_fused_conv_fill", TORCH_BOX(&convolve_fill));
  library.impl("_fused_gradients", TORCH_BOX(&gradients));
  library.impl("_fused_gradients_fill", TORCH_BOX(&gradients_fill));
}

}  // namespace fracconv
