// BatchNorm on batch statistics and SiLU as one step, for training the zoo's models on a CPU.
#pragma once

#include "common/kernel.h"

namespace fracconv {

// Maps are channels-last. Every pointer is to one float for each channel.
struct NormParams {
  Map input;
  Map grad_output;  // Absent in the forward pass.
  Map result;       // The output, or the input's gradient.
  const float *weight, *bias;
  float *mean, *variance;          // Forward writes them, backward reads them.
  float *grad_weight, *grad_bias;  // Backward writes them.
  double eps;
};

template <Target target>
void batch_norm_silu(const NormParams& params, Context& context);

}  // namespace fracconv
