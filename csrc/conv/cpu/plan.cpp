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

Tap<double> on_pixel(int offset) { return {{offset, offset}, 0, 0}; }

AxisPlan interpolated_plan(const Geometry& geometry, int axis) {
  AxisPlan plan = empty_plan(geometry, axis);
  const int taps = geometry.taps[axis];
  plan.interpolates = true;
  plan.mixing = Matrix(taps, taps);
  for (int tap = 0; tap < taps; ++tap) {
    plan.taps.push_back(tap_of<double>(geometry, axis, tap));
    plan.mixing(tap, tap) = 1;
  }
  return plan;
}

// The weights of Winograd's six samples, for a unit weight on the first, second or third pixel.
double winograd_weight(int sample, int pixel) {
  if (sample == 5) return pixel == 2;
  const double near2 = kNearPoint * kNearPoint, far2 = kFarPoint * kFarPoint;
  const double points[] = {0, kNearPoint, -kNearPoint, kFarPoint, -kFarPoint};
  const double near_scale = 2 * near2 * (near2 - far2), far_scale = 2 * far2 * (far2 - near2);
  const double scales[] = {near2 * far2, near_scale, near_scale, far_scale, far_scale};
  const double powers[] = {1, points[sample], points[sample] * points[sample]};
  return powers[pixel] / scales[sample];
}

AxisPlan winograd_plan(const AxisPlan& folded, const Geometry& geometry, int axis) {
  AxisPlan plan = empty_plan(geometry, axis);
  int common = 0;
  for (const auto& tap : folded.taps) {
    common = std::gcd(common, tap.offset[0] - folded.taps[0].offset[0]);
  }
  plan.winograd = true;
  plan.spacing = common / std::gcd(common, plan.stride);
  if (plan.spacing >= plan.outputs) return folded;
  const int gap = plan.spacing * plan.stride;

  // Each pixel of the fold joins the first slot that has a place for it.
  std::vector<std::pair<int, int>> places;
  for (const auto& tap : folded.taps) {
    const auto distance = [&](int slot) { return tap.offset[0] - plan.taps[slot].offset[0]; };
    int slot = 0;
    while (slot < plan.slots() && (distance(slot) % gap || distance(slot) / gap > 2)) ++slot;
    if (slot == plan.slots()) plan.taps.push_back({{tap.offset[0], tap.offset[0] + gap}, 0, 0});
    places.emplace_back(slot, distance(slot) / gap);
  }
  plan.mixing = plan.mixing_slope = Matrix(plan.slots() * kWinogradSamples, folded.mixing.columns);
  for (int pixel = 0; pixel < folded.slots(); ++pixel) {
    for (int sample = 0; sample < kWinogradSamples; ++sample) {
      const int row = places[pixel].first * kWinogradSamples + sample;
      const double weight = winograd_weight(sample, places[pixel].second);
      for (int64_t tap = 0; tap < folded.mixing.columns; ++tap) {
        plan.mixing(row, tap) += weight * folded.mixing(pixel, tap);
        plan.mixing_slope(row, tap) += weight * folded.mixing_slope(pixel, tap);
      }
    }
  }
  return plan;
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
  for (int64_t index = 0; index < rows * columns; ++index) {
    if (values[index] != (index / columns == index % columns)) return false;
  }
  return rows == columns;
}

AxisPlan folded_plan(const Geometry& geometry, int axis, bool with_slope) {
  AxisPlan plan = empty_plan(geometry, axis);
  const int taps = geometry.taps[axis];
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
  if (offsets.empty()) offsets.push_back(plan.side);
  std::sort(offsets.begin(), offsets.end());
  offsets.erase(std::unique(offsets.begin(), offsets.end()), offsets.end());

  for (const int offset : offsets) plan.taps.push_back(on_pixel(offset));
  plan.mixing = plan.mixing_slope = Matrix(plan.slots(), taps);
  each_end([&](int index, const Tap<double>& tap, int end) {
    const auto sample =
        std::lower_bound(offsets.begin(), offsets.end(), tap.offset[end]) - offsets.begin();
    plan.mixing(sample, index) += tap.weight(end);
    plan.mixing_slope(sample, index) += tap.slope(end);
  });
  return plan;
}

double AxisPlan::coverage() const {
  if (winograd) return 1;
  double total = 0;
  for (const auto& tap : taps) total += side - smaller(std::abs(tap.offset[0]), side);
  return total / (double(side) * slots());
}

std::vector<AxisPlan> candidate_plans(const Geometry& geometry, int axis, bool with_slope) {
  std::vector<AxisPlan> plans;
  plans.reserve(3);
  const AxisPlan& folded = plans.emplace_back(folded_plan(geometry, axis, with_slope));
  if (folded.slots() > geometry.taps[axis]) plans.push_back(interpolated_plan(geometry, axis));
  if (folded.slots() > 1) {
    AxisPlan plan = winograd_plan(folded, geometry, axis);
    if (int64_t{plan.tiles()} * plan.points() * plan.slots() <
        int64_t{plan.outputs} * plans.back().slots()) {
      plans.push_back(std::move(plan));
    }
  }
  return plans;
}

}  // namespace fracconv
