// How the CPU kernels treat one axis of a convolution.
//
// Whatever the plan, a tile of outputs reads a few samples along the axis, and the taps' weights
// are mixed into one weight per sample:
//   interpolate   a sample per tap, between two pixels; the weights stay as they are
//   fold          a sample per pixel that any tap touches, when those are no more than the taps
//   Winograd      a fold onto three adjacent pixels, with six samples for four outputs
#pragma once

#include <vector>

#include "conv/taps.h"

namespace fracconv {

// F(4, 3) on the points 0, +-5/8, +-3/2 and infinity, which err less than the usual +-1 and +-2.
constexpr double kNearPoint = 0.625, kFarPoint = 1.5;
constexpr int kWinogradOutputs = 4, kWinogradSamples = 6;

struct Matrix {
  int64_t rows = 0, columns = 0;
  std::vector<double> values;

  Matrix(int64_t height, int64_t width) : rows(height), columns(width), values(height * width) {}
  double& operator()(int64_t row, int64_t column) { return values[row * columns + column]; }
  double operator()(int64_t row, int64_t column) const { return values[row * columns + column]; }
  Matrix transposed() const;
};

struct AxisPlan {
  bool winograd = false, interpolates = false;
  int side = 0, outputs = 0;  // Of the input and of the output.
  int step = 1;               // Input pixels from one tile to the next.
  std::vector<Tap<double>> samples;
  Matrix mixing{0, 0}, mixing_slope{0, 0};  // (samples, taps), and its derivative by the field.

  int count() const { return int(samples.size()); }
  int outputs_per_tile() const { return winograd ? kWinogradOutputs : 1; }
  int tiles() const { return int(ceil_div(outputs, outputs_per_tile())); }
  // Winograd's products stay apart until the output transform. Other samples are summed at once.
  int points() const { return winograd ? kWinogradSamples : 1; }
  int slots() const { return winograd ? 1 : count(); }
};

// `with_slope` keeps the pixels that only the field's gradient reads.
AxisPlan folded_plan(const Geometry& geometry, int axis, bool with_slope);
AxisPlan cheapest_plan(const Geometry& geometry, int axis, bool with_slope);

}  // namespace fracconv
