// The route through torch's own convolution, which is oneDNN's on x86.
//
// Where the pixels that the taps touch are evenly spaced, the folded weights are an ordinary
// kernel. A kernel with gaps is never made: its zeros would carry a NaN to outputs that do not read
// it.
#pragma once

#include <atomic>
#include <optional>

#include "conv/conv.h"

namespace fracconv {

struct OrdinaryKernel {
  int64_t size[2], padding[2], dilation[2];
  bool keeps_taps;  // Whether it is the weight itself.
  // In a backward pass. Without it, the route gives only the input's gradient.
  bool gives_weight_gradient;
};

// oneDNN keeps one running sum, whose error at this length is half of what float32 is promised.
// fracconv/fallback/onednn.py has the same limit, which a test compares.
constexpr int64_t kLongestSum = 1 << 16;

// Tests set the last two, to reach each route on every shape that it serves.
enum class UseOfTorch { where_faster, never, always };
inline std::atomic<UseOfTorch> use_of_torch{UseOfTorch::where_faster};

// The kernel, if the pass should take this route. Of the maps' `data`, it only asks which are null.
template <Target target>
std::optional<OrdinaryKernel> ordinary_kernel(const ConvParams& params, bool backward);
template <Target target>
void fold_weight(const ConvParams& params, const Map& kernel);
// Writes the gradients of the weight and the field.
template <Target target>
void unfold_gradient(const ConvParams& params, const Map& grad_kernel);

}  // namespace fracconv
