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

// What an axis of the weight becomes for cuDNN's convolution.
struct FoldedAxis {
  enum Kind {
    kFolded,   // Its taps are spread over the pixels within `radius` of the centre.
    kKept,     // Its taps are on pixels already, as in a dilated convolution.
    kSampled,  // Its taps become input channels, as in the columns.
  } kind;
  int radius;
};

struct FoldParams {
  Geometry geometry;
  FoldedAxis axes[2];
  Map weight, folded;

  FRACCONV_INLINE int sampled_taps(int axis) const {
    return axes[axis].kind == FoldedAxis::kSampled ? geometry.taps[axis] : 1;
  }
  FRACCONV_INLINE int folded_side(int axis) const {
    if (axes[axis].kind == FoldedAxis::kFolded) return 2 * axes[axis].radius + 1;
    return axes[axis].kind == FoldedAxis::kKept ? geometry.taps[axis] : 1;
  }
};
void fold_weight(const FoldParams& params, Context& context);
void unfold_weight(const FoldParams& params, Context& context);

// The fused kernels interpolate straight into the tensor cores. fused/binding.cpp checks their
// limits. Each has a `fill`: the share of the GPU's multiply-adds during a call that are wanted,
// rather than spent on padding a tile or lost to idle multiprocessors.

// The input channels that a stage of each kernel takes, in bytes.
constexpr int kMmaDepthBytes = 32, kWgmmaDepthBytes = 64;

// With `transposed`, the output is the input's gradient, which at stride 1 is a convolution of the
// output's gradient.
struct FusedParams {
  Geometry geometry;
  Map input, weight, output;
  const void* bias;
  bool transposed;
};
void mma_conv(const FusedParams& params, Context& context);    // From sm_80 on.
void wgmma_conv(const FusedParams& params, Context& context);  // On sm_90 alone.
double mma_conv_fill(const FusedParams& params);
double wgmma_conv_fill(const FusedParams& params);

// The weight's and the field's gradients, from sm_80 on.
void mma_gradients(const ConvParams& params, Context& context);
double mma_gradients_fill(const ConvParams& params);

// Between contiguous and channels-last, either way.
void change_layout(const Map& source, const Map& target, Context& context);

}  // namespace fracconv
