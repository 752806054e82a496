// How the CPU kernels treat each axis of a convolution. README.md defines the terms.
//
//   fold          A slot for each pixel that any tap touches. The taps' weights are shared out
//                 among those pixels.
//   interpolate   A slot for each tap, which blends two pixels. The weights stay as they are.
//   Winograd      A slot for every three evenly spaced pixels of the fold. It reads six pixels, for
//                 a tile of four outputs that are spaced likewise.
#pragma once

#include <vector>

#include "conv/taps.h"

namespace fracconv {

// F(4, 3) on the points 0, +-5/8, +-3/2 and infinity, which err less than the usual +-1 and +-2.
constexpr double kNearPoint = 0.625, kFarPoint = 1.5;
constexpr int kWinogradOutputs = 4, kWinogradPixels = 3, kWinogradPoints = 6;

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
  bool winograd = false, interpolates = false;  // With neither, it folds.
  int side = 0, outputs = 0;                    // The lengths of the input and of the output.
  int stride = 1;
  int spacing = 1;  // Between the outputs of one tile: over 1 for a dilated kernel.
  // For each slot, its first two pixels and their blend. Winograd's other four follow evenly.
  std::vector<Tap<double>> reads;
  // mixing(sample, tap) is the tap's share in the sample's weight, and mixing_slope is its
  // derivative by the field.
  Matrix mixing{0, 0}, mixing_slope{0, 0};

  int slots() const { return int(reads.size()); }
  int points() const { return winograd ? kWinogradPoints : 1; }
  int64_t sample_at(int64_t slot, int64_t point) const { return slot * points() + point; }
  int64_t slot_of(int64_t sample) const { return sample / points(); }
  int64_t point_of(int64_t sample) const { return sample % points(); }

  // Tiles with a spacing interleave: at 2, the first two hold outputs 0, 2, 4, 6 and 1, 3, 5, 7.
  int outputs_per_tile() const { return winograd ? kWinogradOutputs : 1; }
  int tiles() const {
    const int64_t period = int64_t{outputs_per_tile()} * spacing;
    const int64_t whole_periods = outputs / period, left_over = outputs % period;
    return int(whole_periods * spacing + smaller<int64_t>(left_over, spacing));
  }
  int first_output(int tile) const {
    if (spacing == 1) return tile * outputs_per_tile();
    const int periods_before = tile / spacing, shift = tile % spacing;
    return periods_before * spacing * outputs_per_tile() + shift;
  }

  // The share of the slots' reads that fall on the map.
  double coverage() const;
};

// Both axes together. Their slots, and likewise their points, are numbered with x fastest.
struct Plans {
  AxisPlan y, x;

  const AxisPlan& along(int axis) const { return axis ? x : y; }
  int64_t points() const { return y.points() * x.points(); }
  int64_t slots() const { return int64_t{y.slots()} * x.slots(); }
  int64_t tiles_per_image() const { return int64_t{y.tiles()} * x.tiles(); }

  int64_t point_at(int64_t along_y, int64_t along_x) const {
    return along_y * x.points() + along_x;
  }
  int64_t slot_at(int64_t along_y, int64_t along_x) const { return along_y * x.slots() + along_x; }
  int64_t slot_along(int axis, int64_t slot) const {
    return axis ? slot % x.slots() : slot / x.slots();
  }
  const Tap<double>& read_along(int axis, int64_t slot) const {
    return along(axis).reads[slot_along(axis, slot)];
  }

  bool uses_winograd() const { return y.winograd || x.winograd; }
  // Whether the samples' weights are simply the taps'.
  bool keeps_taps() const { return y.mixing.is_identity() && x.mixing.is_identity(); }
};

// `with_slope` keeps the pixels that only the field's gradient reads.
AxisPlan folded_plan(const Geometry& geometry, int axis, bool with_slope);
// The fold, and whichever of the other two multiply less.
std::vector<AxisPlan> candidate_plans(const Geometry& geometry, int axis, bool with_slope);

}  // namespace fracconv
