// The steps from which fracconv/ops/cuda_conv builds a dense convolution on a GPU.
#pragma once

#include "conv/conv.h"

namespace fracconv {

// Columns hold every tap's sample of every channel, channels-last as (group, tap, channel), for
// the output rows from `first_row` on. Those may lie outside the map.
struct ColumnParams {
  Geometry geometry;
  int64_t groups;
  int first_row;
  Map input, columns;
  Map grad_input;
  bool accumulate;  // Add to grad_input.
  double* grad_field;
};
void sample_taps(const ColumnParams& params, Context& context);
void spread_taps(const ColumnParams& params, Context& context);

// What an axis of the weight becomes for the library's convolution. A radius of 0 or more folds
// the taps into that many pixels on each side.
constexpr int kSampledAxis = -1;  // Its taps become input channels, as in the columns.
constexpr int kKeptAxis = -2;     // Its taps are on pixels already.

struct FoldParams {
  Geometry geometry;
  int radius[2];
  Map weight, folded;

  FRACCONV_INLINE int sampled_taps(int axis) const {
    return radius[axis] == kSampledAxis ? geometry.taps[axis] : 1;
  }
  FRACCONV_INLINE int folded_side(int axis) const {
    if (radius[axis] >= 0) return 2 * radius[axis] + 1;
    return radius[axis] == kKeptAxis ? geometry.taps[axis] : 1;
  }
};
void fold_weight(const FoldParams& params, Context& context);
void unfold_weight(const FoldParams& params, Context& context);

// The fused kernel, for Hopper GPUs. cuda/binding.cpp lists what it takes. With `transposed` it
// gives the input's gradient, which at stride 1 is a convolution of the output's.
struct FusedParams {
  Geometry geometry;
  Map input, weight, output;
  const void* bias;
  bool transposed;
};
void fused_conv(const FusedParams& params, Context& context);

// Between contiguous and channels-last, either way.
void change_layout(const Map& source, const Map& target, Context& context);

}  // namespace fracconv
