#include "conv/cpu/plan.h"

#include <algorithm>
#include <numeric>

namespace fracconv {
namespace {

AxisPlan empty_plan(const Geometry& geometry, int axis) {
  AxisPlan plan;
  plan.side = geometry.side[axis];
  plan.stride = geometry.stride[axis];
  plan.outputs = int(ceil_div(plan.side, plan.stride));
  return plan;
}

Tap<double> unblended(int first, int second) {
  return {.offset = {first, second}, .fraction = 0, .rate = 0};
}

AxisPlan interpolated_plan(const Geometry& geometry, int axis) {
  AxisPlan plan = empty_plan(geometry, axis);
  const int taps = geometry.taps[axis];
  plan.interpolates = true;
  plan.mixing = Matrix(taps, taps);
  for (int tap = 0; tap < taps; ++tap) {
    plan.reads.push_back(tap_of<double>(geometry, axis, tap));
    plan.mixing(tap, tap) = 1;
  }
  return plan;
}

// Winograd's weight transform. The pixels' weights are the coefficients of a polynomial, which is
// evaluated at each point and divided by the product of its distances to the others.
double winograd_weight(int points, int point, int pixel) {
  // At infinity, the leading coefficient.
  if (point == points - 1) return pixel == points - kWinogradOutputs;
  const auto place = [&](int index) {
    return index == 0 ? 0 : (index % 2 ? 1 : -1) * winograd_place(points, (index - 1) / 2);
  };
  double power = 1, distances = 1;
  for (int step = 0; step < pixel; ++step) power *= place(point);
  for (int other = 0; other < points - 1; ++other)
    distances *= other == point ? 1 : place(point) - place(other);
  return power / distances;
}

// Gives the fold back if a tile would hold only one output.
AxisPlan winograd_plan(const AxisPlan& folded, const Geometry& geometry, int axis, int points) {
  AxisPlan plan = empty_plan(geometry, axis);
  int dilation = 0;
  for (const auto& read : folded.reads) {
    dilation = std::gcd(dilation, read.offset[0] - folded.reads[0].offset[0]);
  }
  // A slot's pixels must be as far apart as the centres of the tile's outputs are, in the input.
  plan.winograd = true, plan.point_count = points;
  plan.spacing = dilation / std::gcd(dilation, plan.stride);
  if (plan.spacing >= plan.outputs) return folded;
  const int gap = plan.spacing * plan.stride;

  // Each pixel of the fold joins the first slot that has a place for it, or starts a new one.
  struct Place {
    int slot, pixel;
  };
  std::vector<Place> places;
  for (const auto& read : folded.reads) {
    const int offset = read.offset[0];
    const auto distance = [&](int slot) { return offset - plan.reads[slot].offset[0]; };
    const auto has_place = [&](int slot) {
      return distance(slot) % gap == 0 && distance(slot) / gap <= points - kWinogradOutputs;
    };
    int slot = 0;
    while (slot < plan.slots() && !has_place(slot)) ++slot;
    if (slot == plan.slots()) plan.reads.push_back(unblended(offset, offset + gap));
    places.push_back({.slot = slot, .pixel = distance(slot) / gap});
  }
  plan.mixing = plan.mixing_slope = Matrix(plan.samples(), folded.mixing.columns);
  for (int pixel = 0; pixel < folded.slots(); ++pixel) {
    for (int point = 0; point < points; ++point) {
      const int64_t sample = plan.sample_at(places[pixel].slot, point);
      const double weight = winograd_weight(points, point, places[pixel].pixel);
      for (int64_t tap = 0; tap < folded.mixing.columns; ++tap) {
        plan.mixing(sample, tap) += weight * folded.mixing(pixel, tap);
        plan.mixing_slope(sample, tap) += weight * folded.mixing_slope(pixel, tap);
      }
    }
  }
  return plan;
}

// For one line of the map and one pair of channels.
int64_t multiplications(const AxisPlan& plan) {
  return int64_t{plan.tiles()} * plan.points() * plan.slots();
}

}  // namespace

Matrix Matrix::transposed() const {
  Matrix result(columns, rows);
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t column = 0; column < columns; ++column) result(column, row) = (*this)(row, column);
  }
  return result;
}

double Matrix::sum_of_squares(int64_t row) const {
  const double* first = &values[row * columns];
  return std::inner_product(first, first + columns, first, 0.0);
}

bool Matrix::is_identity() const {
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t column = 0; column < columns; ++column) {
      if ((*this)(row, column) != (row == column)) return false;
    }
  }
  return rows == columns;
}

AxisPlan folded_plan(const Geometry& geometry, int axis, bool with_slope) {
  AxisPlan plan = empty_plan(geometry, axis);
  const int taps = geometry.taps[axis];
  // Visits both pixels of every tap, unless they count for nothing or can never lie on the map.
  const auto each_end = [&](auto body) {
    for (int index = 0; index < taps; ++index) {
      const Tap<double> tap = tap_of<double>(geometry, axis, index);
      for (int end = 0; end < 2; ++end) {
        if (tap.uses(end, with_slope) && std::abs(tap.offset[end]) < plan.side)
          body(index, tap, end);
      }
    }
  };
  std::vector<int> offsets;
  each_end([&](int, const Tap<double>& tap, int end) { offsets.push_back(tap.offset[end]); });
  if (offsets.empty()) offsets.push_back(plan.side);  // The kernels need a slot. It reads zeros.
  std::sort(offsets.begin(), offsets.end());
  offsets.erase(std::unique(offsets.begin(), offsets.end()), offsets.end());

  for (const int offset : offsets) plan.reads.push_back(unblended(offset, offset));
  plan.mixing = plan.mixing_slope = Matrix(plan.slots(), taps);
  each_end([&](int index, const Tap<double>& tap, int end) {
    const auto slot =
        std::lower_bound(offsets.begin(), offsets.end(), tap.offset[end]) - offsets.begin();
    plan.mixing(slot, index) += tap.weight(end);
    plan.mixing_slope(slot, index) += tap.slope(end);
  });
  return plan;
}

double AxisPlan::coverage() const {
  if (winograd) return 1;
  double total = 0;
  for (const auto& read : reads) total += side - smaller(std::abs(read.offset[0]), side);
  return total / (double(side) * slots());
}

int64_t Plans::conflict_distance() const {
  int64_t top = 0, bottom = 0;
  for (const auto& read : y.reads) {
    const int64_t step = read.offset[1] - read.offset[0];
    const int64_t last = read.offset[0] + std::max(y.points() - 1, 1) * step;
    top = std::min({top, int64_t{read.offset[0]}, last});
    bottom = std::max({bottom, int64_t{read.offset[0]}, last});
  }
  const int64_t rows = (bottom - top) / (int64_t{y.stride} * y.outputs_per_tile()) + y.spacing;
  return std::min<int64_t>(rows, y.tiles()) * x.tiles();
}

std::vector<AxisPlan> candidate_plans(const Geometry& geometry, int axis, bool with_slope,
                                      int most_points) {
  std::vector<AxisPlan> plans;
  plans.reserve(4);  // So that `folded` stays valid.
  const AxisPlan& folded = plans.emplace_back(folded_plan(geometry, axis, with_slope));
  if (folded.slots() > geometry.taps[axis]) plans.push_back(interpolated_plan(geometry, axis));
  for (const int points : {kShortPoints, kLongPoints}) {
    // Unless the plans so far need more than this for four outputs, it cannot gain.
    const int64_t to_beat =
        plans.back().samples() * kWinogradOutputs / plans.back().outputs_per_tile();
    if (points > most_points || points >= to_beat) break;
    AxisPlan plan = winograd_plan(folded, geometry, axis, points);
    if (multiplications(plan) < multiplications(plans.back())) plans.push_back(std::move(plan));
  }
  return plans;
}

}  // namespace fracconv
