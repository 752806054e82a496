#include "conv/cpu_plan.h"

#include <algorithm>

namespace fracconv {
namespace {

AxisPlan empty_plan(const Geometry& geometry, int axis) {
  AxisPlan plan;
  plan.side = geometry.side[axis];
  plan.step = geometry.stride[axis];
  plan.outputs = int(ceil_div(plan.side, plan.step));
  return plan;
}

Tap<double> on_pixel(int offset) { return {{offset, offset}, 0, 0}; }

AxisPlan interpolated_plan(const Geometry& geometry, int axis) {
  AxisPlan plan = empty_plan(geometry, axis);
  const int taps = geometry.taps[axis];
  plan.interpolates = true;
  plan.mixing = Matrix(taps, taps);
  for (int tap = 0; tap < taps; ++tap) {
    plan.samples.push_back(tap_of<double>(geometry, axis, tap));
    plan.mixing(tap, tap) = 1;
  }
  return plan;
}

// From the weights of three adjacent pixels to those of Winograd's six samples.
Matrix winograd_weights(const Matrix& folded) {
  const double near2 = kNearPoint * kNearPoint, far2 = kFarPoint * kFarPoint;
  const double points[] = {0, kNearPoint, -kNearPoint, kFarPoint, -kFarPoint};
  const double near_scale = 2 * near2 * (near2 - far2), far_scale = 2 * far2 * (far2 - near2);
  const double scales[] = {near2 * far2, near_scale, near_scale, far_scale, far_scale};
  Matrix result(kWinogradSamples, folded.columns);
  for (int64_t tap = 0; tap < folded.columns; ++tap) {
    for (int i = 0; i < 5; ++i) {
      result(i, tap) =
          (folded(0, tap) + points[i] * (folded(1, tap) + points[i] * folded(2, tap))) / scales[i];
    }
    result(5, tap) = folded(2, tap);
  }
  return result;
}

}  // namespace

Matrix Matrix::transposed() const {
  Matrix result(columns, rows);
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t column = 0; column < columns; ++column) result(column, row) = (*this)(row, column);
  }
  return result;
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

  for (const int offset : offsets) plan.samples.push_back(on_pixel(offset));
  plan.mixing = plan.mixing_slope = Matrix(plan.count(), taps);
  each_end([&](int index, const Tap<double>& tap, int end) {
    const auto sample =
        std::lower_bound(offsets.begin(), offsets.end(), tap.offset[end]) - offsets.begin();
    plan.mixing(sample, index) += tap.weight(end);
    plan.mixing_slope(sample, index) += tap.slope(end);
  });
  return plan;
}

AxisPlan cheapest_plan(const Geometry& geometry, int axis, bool with_slope) {
  AxisPlan plan = folded_plan(geometry, axis, with_slope);
  const bool adjacent = plan.count() == 3 && plan.samples[2].offset[0] == 1;
  if (adjacent && plan.step == 1 && plan.side > 2) {
    plan.winograd = true;
    plan.step = kWinogradOutputs;
    for (int offset = 2; offset <= kWinogradOutputs; ++offset)
      plan.samples.push_back(on_pixel(offset));
    plan.mixing = winograd_weights(plan.mixing);
    plan.mixing_slope = winograd_weights(plan.mixing_slope);
    return plan;
  }
  return plan.count() <= geometry.taps[axis] ? plan : interpolated_plan(geometry, axis);
}

}  // namespace fracconv
