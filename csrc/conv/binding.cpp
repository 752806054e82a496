// The whole convolution on the CPU. On a GPU the same entry points serve the depthwise case, and
// fracconv/ops/cuda_conv puts the others together from the steps in cuda/binding.cpp.
#include "conv/arguments.h"

#ifndef FRACCONV_CUDA
#include "conv/cpu/through_torch.h"
#endif

namespace fracconv {
namespace {

#ifdef FRACCONV_CUDA
constexpr bool kOnGpu = true;
#else
constexpr bool kOnGpu = false;
#endif

struct Problem {
  Dense input, weight;
  ConvParams params{};
  Shape output_shape;

  Problem(const Tensor& x, const Tensor& w, const Field& field, Pair stride, int64_t groups)
      : input(dense(x, "input")), weight(dense(w, "weight")) {
    const Map &in = input.map, &taps = weight.map;
    require_groups(groups, in.channels, "input");
    require_groups(groups, taps.batch, "the output");
    require_like(w, "weight", x, {taps.batch, in.channels / groups, taps.height, taps.width});
    require(taps.size() > 0, "weight must not be empty, got shape ", ShapeOf{w});
    require(!kOnGpu || (groups == in.channels && groups == taps.batch),
            "groups must equal the channels");
    params.geometry = geometry_of({in.height, in.width}, {taps.height, taps.width}, stride, field);
    params.groups = groups, params.input = in, params.weight = taps;
    output_shape = {in.batch, taps.batch, ceil_div(in.height, params.geometry.stride[0]),
                    ceil_div(in.width, params.geometry.stride[1])};
  }
};

Tensor forward(Tensor input, Tensor weight, OptionalTensor bias, OptionalTensor field,
               double field_h, double field_w, int64_t stride_h, int64_t stride_w, int64_t groups) {
  Problem problem(input, weight, field_of(field, field_h, field_w, input), {stride_h, stride_w},
                  groups);
  ConvParams& params = problem.params;
  params.bias = bias_data(bias, input, params.weight.batch);
#ifndef FRACCONV_CUDA
  const Shape& shape = problem.output_shape;
  params.output = {nullptr,  params.input.dtype,        shape[0], shape[1], shape[2],
                   shape[3], params.input.channels_last};
  if (params.output.size() > 0) {
    if (const ThroughTorch route{params, problem.input.tensor, problem.weight.tensor, false})
      return route.forward(bias);
  }
#endif
  const Dense output = dense_empty(input, problem.output_shape, params.input.channels_last);
  params.output = output.map;
  if (output.map.size() > 0) {
    run_on(input,
           [&](auto target, Context& context) { conv_forward<target.value>(params, context); });
  }
  return output.tensor;
}

// A gradient that is not needed comes back empty.
std::tuple<Tensor, Tensor, Tensor> backward(Tensor grad_output, Tensor input, Tensor weight,
                                            OptionalTensor field, double field_h, double field_w,
                                            int64_t stride_h, int64_t stride_w, int64_t groups,
                                            bool needs_input, bool needs_weight, bool needs_field) {
  Problem problem(input, weight, field_of(field, field_h, field_w, input), {stride_h, stride_w},
                  groups);
  ConvParams& params = problem.params;
  require_like(grad_output, "grad_output", input, problem.output_shape);
  const Dense grad = dense(grad_output, "grad_output");
  params.output = grad.map;

  const auto gradient_of = [&](const Dense& value, bool needed) {
    return needed ? dense_empty(input, shape_of(value.tensor), value.map.channels_last)
                  : Dense{empty(input, {0}, input.scalar_type()), {}};
  };
  Dense grad_input = gradient_of(problem.input, needs_input);
  Dense grad_weight = gradient_of(problem.weight, needs_weight);
  Tensor grad_field = empty_field_gradient(input, needs_field);
  params.grad_input = grad_input.map, params.grad_weight = grad_weight.map;
  params.grad_field = needs_field ? static_cast<double*>(grad_field.data_ptr()) : nullptr;
  if (params.input.size() == 0) {
    torch::stable::zero_(grad_weight.tensor), torch::stable::zero_(grad_field);
    return {grad_input.tensor, grad_weight.tensor, grad_field};
  }
#ifndef FRACCONV_CUDA
  if (const ThroughTorch route{params, problem.input.tensor, problem.weight.tensor, true}) {
    grad_input.tensor = route.backward(grad.tensor).value_or(grad_input.tensor);
    params.grad_input = {};
    if (route.gives_weight_gradient() || !(needs_weight || needs_field))
      return {grad_input.tensor, grad_weight.tensor, grad_field};
  }
#endif
  run_on(input,
         [&](auto target, Context& context) { conv_backward<target.value>(params, context); });
  return {grad_input.tensor, grad_weight.tensor, grad_field};
}

}  // namespace

FRACCONV_REGISTER(library) {
  library.impl(kOnGpu ? "_depthwise" : "frac_conv2d", TORCH_BOX(&forward));
  library.impl(kOnGpu ? "_depthwise_backward" : "frac_conv2d_backward", TORCH_BOX(&backward));
}

}  // namespace fracconv
