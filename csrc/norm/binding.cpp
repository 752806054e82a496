#include "common/binding.h"

#include "norm/norm.h"

namespace fracconv {
namespace {

using Three = std::tuple<Tensor, Tensor, Tensor>;

Map per_channel(const Tensor& tensor, const char* name, const Tensor& input) {
  require_device(tensor, name, input);
  require_shape(tensor, name, {input.size(1)});
  require(tensor.scalar_type() == real_type_of(input) && tensor.is_contiguous(), name,
          " must be contiguous and ", real_type_of(input));
  return {.data = tensor.data_ptr(), .dtype = dtype_of(tensor, name)};
}

// Forward, the two vectors returned are the mean and variance. Backward, they are gradients.
Three run(const Tensor& input, const Tensor& weight, const Tensor& bias, NormParams params) {
  const Dense x = dense(input, "input", true);
  require(x.map.size() > 0, "input must not be empty");
  const Dense result = dense_empty(input, shape_of(input), true);
  const Tensor first = empty(input, {x.map.channels}, real_type_of(input));
  const Tensor second = empty(input, {x.map.channels}, real_type_of(input));
  const bool backward = params.grad_output.data;
  (backward ? params.grad_weight : params.mean) = per_channel(first, "result", input);
  (backward ? params.grad_bias : params.variance) = per_channel(second, "result", input);
  params.input = x.map;
  params.result = result.map;
  params.weight = per_channel(weight, "weight", input);
  params.bias = per_channel(bias, "bias", input);
  run_on(input,
         [&](auto target, Context& context) { batch_norm_silu<target.value>(params, context); });
  return {result.tensor, first, second};
}

Three forward(Tensor input, Tensor weight, Tensor bias, double eps) {
  NormParams params{};
  params.eps = eps;
  return run(input, weight, bias, params);
}

Three backward(Tensor grad_output, Tensor input, Tensor weight, Tensor bias, Tensor mean,
               Tensor variance, double eps) {
  require_like(grad_output, "grad_output", input, shape_of(input));
  const Dense dy = dense(grad_output, "grad_output", true);
  NormParams params{};
  params.grad_output = dy.map;
  params.mean = per_channel(mean, "mean", input);
  params.variance = per_channel(variance, "variance", input);
  params.eps = eps;
  return run(input, weight, bias, params);
}

}  // namespace

FRACCONV_REGISTER(library) {
  library.impl("batch_norm_silu", TORCH_BOX(&forward));
  library.impl("batch_norm_silu_backward", TORCH_BOX(&backward));
}

}  // namespace fracconv
