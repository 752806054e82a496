#include "common/binding.h"

#include "simam/simam.h"

namespace fracconv {
namespace {

void run(const Tensor& input, const SimamParams& params) {
  if (params.input.size() == 0) return;
  run_on(input, [&](auto target, Context& context) { simam<target.value>(params, context); });
}

std::tuple<Tensor, Tensor> forward(Tensor input, double e_lambda) {
  const Dense x = dense(input, "input");
  require(e_lambda > 0, "e_lambda must be positive, got ", e_lambda);
  const Dense y = dense_empty(input, shape_of(input), x.map.channels_last);
  Tensor stats = empty(input, {x.map.batch, x.map.channels, 2}, real_type_of(input));
  if (x.map.pixels() == 0) torch::stable::zero_(stats);
  run(input, {x.map, {}, y.map, stats.data_ptr(), e_lambda});
  return {y.tensor, stats};
}

Tensor backward(Tensor grad_output, Tensor input, Tensor stats) {
  const Dense x = dense(input, "input");
  require_like(grad_output, "grad_output", input, shape_of(input));
  require_device(stats, "stats", input);
  require_shape(stats, "stats", {x.map.batch, x.map.channels, 2});
  require(stats.scalar_type() == real_type_of(input) && stats.is_contiguous(),
          "stats must be contiguous and ", real_type_of(input), ", as simam returned it");
  const Dense dy = dense(grad_output, "grad_output", x.map.channels_last);
  const Dense dx = dense_empty(input, shape_of(input), x.map.channels_last);
  run(input, {x.map, dy.map, dx.map, stats.data_ptr(), 0});
  return dx.tensor;
}

}  // namespace

FRACCONV_REGISTER(library) {
  library.impl("simam", TORCH_BOX(&forward));
  library.impl("simam_backward", TORCH_BOX(&backward));
}

}  // namespace fracconv
