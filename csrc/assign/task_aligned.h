// The formulas of task-aligned assignment, for both devices. geometry.h explains Real and V.
// A Shape is a Box or a RotatedBox.
#pragma once

#include <cfloat>

#include "assign/geometry.h"

namespace fracconv {

using std::atan;

constexpr double kPi = 3.141592653589793;
// What CIoU and ProbIoU are customarily given to keep divisions, roots and logarithms finite.
constexpr double kGuard = 1e-7;
constexpr float kMostDistance = 100;
// Metrics are ranked by their logarithms. One under exp(-87), near the smallest float, counts as 0.
constexpr float kLogOfZero = -87;

template <typename V>
struct RotatedBox {
  V x, y, width, height, cos, sin;

  FRACCONV_INLINE static RotatedBox read(const View& boxes, int64_t image, int row) {
    const V angle = boxes.at<V>(image, row, 4);
    return {.x = boxes.at<V>(image, row, 0),
            .y = boxes.at<V>(image, row, 1),
            .width = boxes.at<V>(image, row, 2),
            .height = boxes.at<V>(image, row, 3),
            .cos = std::cos(angle),
            .sin = std::sin(angle)};
  }
  FRACCONV_INLINE auto finite() const {
    return is_finite(x) & is_finite(y) & is_finite(width) & is_finite(height) & is_finite(cos);
  }
  // How far a place is from the centre, along the box's width and along its height.
  FRACCONV_INLINE V along(V px, V py) const { return (px - x) * cos + (py - y) * sin; }
  FRACCONV_INLINE V across(V px, V py) const { return (py - y) * cos - (px - x) * sin; }
  // Unlike a Box, it includes its edge.
  FRACCONV_INLINE auto contains(const Point<V>& point) const {
    const auto within = [](V offset, V side) {
      return (fabs(offset) < side * V(0.5f)) | (fabs(offset) == side * V(0.5f));
    };
    return within(along(point.x, point.y), width) & within(across(point.x, point.y), height);
  }
};

// A box's region holds its candidates: it is the box with its sides raised to `least`.
template <typename Real>
FRACCONV_INLINE Box<Real> region_of(const Box<Real>& box, Real least) {
  return box_around(box.centre_x(), box.centre_y(), larger(box.width(), least) / 2,
                    larger(box.height(), least) / 2);
}
template <typename Real>
FRACCONV_INLINE RotatedBox<Real> region_of(RotatedBox<Real> box, Real least) {
  box.width = larger(box.width, least), box.height = larger(box.height, least);
  return box;
}

// An upright box around a region.
template <typename V>
FRACCONV_INLINE Box<V> bounds_of(const Box<V>& region) {
  return region;
}
template <typename V>
FRACCONV_INLINE Box<V> bounds_of(const RotatedBox<V>& region) {
  const V cos = fabs(region.cos), sin = fabs(region.sin);
  const V slack = (region.width + region.height) * V(kSlack);
  return box_around(region.x, region.y,
                    (region.width * cos + region.height * sin) * V(0.5f) + slack,
                    (region.width * sin + region.height * cos) * V(0.5f) + slack);
}

template <typename V>
FRACCONV_INLINE V square(V x) {
  return x * x;
}

// CIoU (Zheng et al., 2020), or 0 if that is not positive.
template <typename Real, typename V>
FRACCONV_INLINE V overlap_of(const Box<V>& a, const Box<V>& b) {
  const V plain = iou(a, b);
  const Box<V> both = a.joined(b);
  const V distance = (square(a.centre_x() - b.centre_x()) + square(a.centre_y() - b.centre_y())) /
                     (square(both.width()) + square(both.height()));
  // The angle between the two boxes' diagonals, from their cross and dot products.
  const V angle = atan((a.width() * b.height() - b.width() * a.height()) /
                       (a.width() * b.width() + a.height() * b.height()));
  const V shape = square(angle) * V(Real(4 / (kPi * kPi)));
  return larger(plain - distance - square(shape) / (V(1) - plain + shape + V(Real(kGuard))), V(0));
}

// ProbIoU (Llerena et al., 2021), or 0 if that is not positive. A box stands for a Gaussian with
// variances side^2 / 12. Written in the boxes' own axes, the determinant and the quadratic form are
// sums of positive terms, where the covariance matrices' entries would cancel for thin boxes.
template <typename Real, typename V>
FRACCONV_INLINE V overlap_of(const RotatedBox<V>& a, const RotatedBox<V>& b) {
  const V guard = V(Real(kGuard)), twelfth = V(Real(1. / 12));
  const V aw = square(a.width) * twelfth, ah = square(a.height) * twelfth;
  const V bw = square(b.width) * twelfth, bh = square(b.height) * twelfth;
  const V cos = a.cos * b.cos + a.sin * b.sin, sin = a.sin * b.cos - a.cos * b.sin;
  const V determinant =
      aw * ah + bw * bh + square(cos) * (aw * bh + ah * bw) + square(sin) * (aw * bw + ah * bh);
  const V form = ah * square(a.along(b.x, b.y)) + aw * square(a.across(b.x, b.y)) +
                 bh * square(b.along(a.x, a.y)) + bw * square(b.across(a.x, a.y));
  const V areas = fabs(a.width * a.height * twelfth * (b.width * b.height * twelfth));
  const V bhattacharyya = form / (determinant + guard) * V(0.25f) +
                          log(determinant / (areas * V(4) + guard) + guard) * V(0.5f);
  // 1 - sqrt(1 - likeness), in a form that keeps its precision as the likeness nears 0.
  const V likeness = exp(-larger(smaller(bhattacharyya, V(kMostDistance)), guard)) - guard;
  const V overlap = larger(likeness / (V(1) + sqrt(V(1) - likeness)), V(0));
  return choose(areas > V(0), overlap, V(0));  // Two flat boxes would match at any distance.
}

// ln(base^power), for a base from 0 to 1. 0^0 is 1.
template <typename Real, typename V>
FRACCONV_INLINE V log_of_power(V base, double power) {
  return choose(base > V(0), log(larger(base, V(FLT_MIN))), V(-FLT_MAX)) * V(Real(power));
}

// How well a prediction fits a box whose region holds its point.
template <typename V>
struct Fit {
  V overlap;     // -1 for a prediction that takes no part: its box is not finite, or its score NaN.
  V log_metric;  // kLogOfZero for such a one, and never less.
};

template <typename Real, template <typename> class Shape, typename V>
FRACCONV_INLINE Fit<V> fit_of(const TaskAligned& options, const Shape<V>& predicted,
                              const Shape<V>& box, V score) {
  const auto sound = predicted.finite() & (score == score);
  const V overlap = overlap_of<Real>(predicted, box);
  const V log_metric =
      log_of_power<Real>(score, options.alpha) + log_of_power<Real>(overlap, options.beta);
  return {.overlap = choose(sound, overlap, V(-1)),
          .log_metric = choose(sound, larger(log_metric, V(kLogOfZero)), V(kLogOfZero))};
}

template <typename V>
FRACCONV_INLINE auto is_bad_score(V score) {
  return (score < V(0)) | (score > V(1));
}

// `best` holds the highest overlap and the highest metric among the box's positives.
template <typename Real>
FRACCONV_INLINE Real target_of(const TaskAligned& options, Real log_metric, const Fit<Real>& best) {
  if (!(log_metric > kLogOfZero)) return 0;
  return exp(log_metric) / (exp(best.log_metric) + Real(options.eps)) * best.overlap;
}

}  // namespace fracconv
