// Depthwise convolution with 3 x 3 taps at stride 1, at any field and in either layout.
#pragma once

#include "conv/conv.h"

namespace fracconv::depthwise_3x3 {

bool takes(const ConvParams& params);
void forward(const ConvParams& params, Context& context);
// The input and the output's gradient must have one layout.
void backward(const ConvParams& params, Context& context);

}  // namespace fracconv::depthwise_3x3
