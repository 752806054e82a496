// The convolution's kernel interfaces: the whole op, forward and backward.
#pragma once

#include "conv/taps.h"

namespace fracconv {

// Weights are Maps too, as (O, C / groups, kh, kw). A gradient that is not wanted is absent.
struct ConvParams {
  Geometry geometry;
  int64_t groups;
  Map input, weight;
  Map output;  // Its gradient, in the backward pass.
  const void* bias;
  Map grad_input, grad_weight;
  double* grad_field;

  bool is_depthwise() const { return groups == input.channels && groups == output.channels; }
};

// On a GPU these two take only the depthwise case. cuda/steps.h has what serves the others.
template <Target target>
void conv_forward(const ConvParams& params, Context& context);
template <Target target>
void conv_backward(const ConvParams& params, Context& context);

}  // namespace fracconv
