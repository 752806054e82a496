// How the CPU kernels treat each axis of a convolution. README.md defines the terms.
//
//   fold          A slot for each pixel that any tap touches. The taps' weights are shared out
//                 among those pixels.
//   interpolate   A slot for each tap, which blends two pixels. The weights stay as they are.
//   Winograd      A slot for every three, or five, evenly spaced pixels of the fold. It reads six
//                 pixels, or eight, for a tile of four outputs that are spaced likewise.
#pragma once

#include <vector>

#include "conv/taps.h"

namespace fracconv {

// Winograd's F(4, 3) has six points and F(4, 5) eight: 0, these numbers with both signs, and
// infinity. Of all multiples of 1/16, they let rounding errors grow least: 2.2 and 5 times.
constexpr int kWinogradOutputs = 4, kShortPoints = 6, kLongPoints = 8;
constexpr double winograd_place(int points, int pair) {
  constexpr double kShort[] = {0.625, 1.5}, kLong[] = {0.5, 1, 2};
  return points == kShortPoints ? kShort[pair] : kLong[pair];
}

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
  int point_count = 1;
  int spacing = 1;  // Between the outputs of one tile: over 1 for a dilated kernel.
  // For each slot, its first two pixels and their blend. Winograd's others follow evenly.
  std::vector<Tap<double>> reads;
  // mixing(sample, tap) is the tap's share in the sample's weight, and mixing_slope is its
  // derivative by the field.
  Matrix mixing{0, 0}, mixing_slope{0, 0};

  int slots() const { return int(reads.size()); }
  int points() const { return point_count; }
  int64_t samples() const { return int64_t{slots()} * points(); }
  int64_t sample_at(int64_t slot, int64_t point) const { return point * slots() + slot; }
  int64_t slot_of(int64_t sample) const { return sample % slots(); }
  int64_t point_of(int64_t sample) const { return sample / slots(); }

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

  // The farthest from the centre that a slot's first two pixels lie.
  int64_t reach() const {
    const auto farthest = [](const Tap<double>& read) {
      return larger(std::abs(read.offset[0]), std::abs(read.offset[1]));
    };
    return larger(farthest(reads.front()), farthest(reads.back()));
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
  int64_t samples() const { return points() * slots(); }
  int64_t tiles_per_image() const { return int64_t{y.tiles()} * x.tiles(); }

  int64_t point_at(int64_t along_y, int64_t along_x) const {
    return along_y * x.points() + along_x;
  }
  int64_t slot_at(int64_t along_y, int64_t along_x) const { return along_y * x.slots() + along_x; }

  // Tiles whose numbers differ by more than this read no pixel in common.
  int64_t conflict_distance() const;

  bool uses_winograd() const { return y.winograd || x.winograd; }
  // Whether the samples' weights are simply the taps'.
  bool keeps_taps() const { return y.mixing.is_identity() && x.mixing.is_identity(); }
};

// `with_slope` keeps the pixels that only the field's gradient reads.
AxisPlan folded_plan(const Geometry& geometry, int axis, bool with_slope);
// The fold, and whichever of the others multiply less.
std::vector<AxisPlan> candidate_plans(const Geometry& geometry, int axis, bool with_slope,
                                      int most_points);

}  // namespace fracconv
