// How the CPU kernels treat one axis of a convolution.
//
// Whatever the plan, a tile of outputs reads a few slots along the axis, and the taps' weights are
// mixed into one weight for each sample of each slot:
//   interpolate   a slot per tap, between two pixels; the weights stay as they are
//   fold          a slot per pixel that any tap touches
//   Winograd      a slot per three evenly spaced pixels of the fold, with six samples for four
//                 outputs that are spaced likewise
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
  double sum_of_squares(int64_t row) const;
  bool is_identity() const;
};

struct AxisPlan {
  bool winograd = false, interpolates = false;
  int side = 0, outputs = 0;  // Of the input and of the output.
  int stride = 1;
  int spacing = 1;                // Between the outputs of one tile.
  std::vector<Tap<double>> taps;  // Each slot's first two pixels. Any others follow evenly.
  // (slots x points, the weight's taps), and its derivative by the field.
  Matrix mixing{0, 0}, mixing_slope{0, 0};

  int slots() const { return int(taps.size()); }
  // Winograd's products stay apart until the output transform. Slots are summed at once.
  int points() const { return winograd ? kWinogradSamples : 1; }
  int outputs_per_tile() const { return winograd ? kWinogradOutputs : 1; }
  int tiles() const {
    const int64_t span = int64_t{outputs_per_tile()} * spacing;
    return int(outputs / span * spacing + smaller<int64_t>(outputs % span, spacing));
  }
  int first_output(int tile) const {
    return spacing == 1 ? tile * outputs_per_tile()
                        : tile / spacing * spacing * outputs_per_tile() + tile % spacing;
  }
  // The share of the slots' reads that fall on the map.
  double coverage() const;
};

// `with_slope` keeps the pixels that only the field's gradient reads.
AxisPlan folded_plan(const Geometry& geometry, int axis, bool with_slope);
// The fold, and whichever of the other two multiply less.
std::vector<AxisPlan> candidate_plans(const Geometry& geometry, int axis, bool with_slope);

}  // namespace fracconv
