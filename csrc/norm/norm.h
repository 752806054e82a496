// BatchNorm on batch statistics and SiLU as one step, for training on a CPU.
// Defined by batch_norm_silu() in fracconv/reference/norm.py.
#pragma once

#include "common/kernel.h"

namespace fracconv {

// Maps are channels-last. Those from `weight` on hold one number for each channel: a double if the
// input is, else a float.
struct NormParams {
  Map input;
  Map grad_output;  // Absent in the forward pass.
  Map result;       // The output, or the input's gradient.
  Map weight, bias;
  Map mean, variance;          // Forward writes them, backward reads them.
  Map grad_weight, grad_bias;  // Backward writes them.
  double eps;
};

template <Target target>
void batch_norm_silu(const NormParams& params, Context& context);

}  // namespace fracconv
