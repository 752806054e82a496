// Points, boxes and rankings, for both assignments and both devices.
//
// Real is float or double. V is a Real, or on the CPU a SIMD vector of them, so conditions are
// joined with & and |, and choose() takes the place of a branch.
#pragma once

#include "assign/assign.h"

namespace fracconv {

template <typename V>
struct Point {
  V x, y, stride;

  FRACCONV_INLINE static Point read(const Scene& scene, int index) {
    return {.x = scene.points.at<V>(index, 0),
            .y = scene.points.at<V>(index, 1),
            .stride = scene.strides.data ? scene.strides.at<V>(index) : V(0)};
  }
};

template <typename V>
struct Box {
  V x1, y1, x2, y2;

  FRACCONV_INLINE static Box read(const View& boxes, int64_t image, int row) {
    return {.x1 = boxes.at<V>(image, row, 0),
            .y1 = boxes.at<V>(image, row, 1),
            .x2 = boxes.at<V>(image, row, 2),
            .y2 = boxes.at<V>(image, row, 3)};
  }
  FRACCONV_INLINE V centre_x() const { return (x1 + x2) * V(0.5f); }
  FRACCONV_INLINE V centre_y() const { return (y1 + y2) * V(0.5f); }
  FRACCONV_INLINE V width() const { return x2 - x1; }
  FRACCONV_INLINE V height() const { return y2 - y1; }
  FRACCONV_INLINE V area() const { return width() * height(); }
  FRACCONV_INLINE auto finite() const {
    return is_finite(x1) & is_finite(y1) & is_finite(x2) & is_finite(y2);
  }
  FRACCONV_INLINE auto contains(const Point<V>& point) const {
    return (point.x > x1) & (point.x < x2) & (point.y > y1) & (point.y < y2);
  }
  FRACCONV_INLINE auto meets(const Box& other) const {
    return (other.x1 < x2) & (other.x2 > x1) & (other.y1 < y2) & (other.y2 > y1);
  }
  // The box around this one and `other`, which is passed over if it is NaN.
  FRACCONV_INLINE Box joined(const Box& other) const {
    return {.x1 = smaller(other.x1, x1),
            .y1 = smaller(other.y1, y1),
            .x2 = larger(other.x2, x2),
            .y2 = larger(other.y2, y2)};
  }
  // Joining it to a box changes nothing.
  FRACCONV_INLINE static Box nothing() {
    return {.x1 = V(INFINITY), .y1 = V(INFINITY), .x2 = V(-INFINITY), .y2 = V(-INFINITY)};
  }
};

template <typename V>
FRACCONV_INLINE Box<V> box_around(V x, V y, V half_width, V half_height) {
  return {.x1 = x - half_width, .y1 = y - half_height, .x2 = x + half_width, .y2 = y + half_height};
}

// Boxes that only serve to skip work are grown by this share of the numbers that they come from.
// It is about 100 roundings of a float, so that they never cut off a point that the exact test
// takes.
constexpr float kSlack = 1e-5f;

// Whatever is within `radius` strides of the point on both axes meets this box.
template <typename V>
FRACCONV_INLINE Box<V> reach_of(const Point<V>& point, V radius) {
  const V reach = larger(point.stride, V(0)) * radius;
  const V safe = reach + (reach + fabs(point.x) + fabs(point.y) + V(1)) * V(kSlack);
  return box_around(point.x, point.y, safe, safe);
}

// 0 for an inverted box.
template <typename V>
FRACCONV_INLINE V iou(const Box<V>& a, const Box<V>& b) {
  const V width = larger(smaller(a.x2, b.x2) - larger(a.x1, b.x1), V(0));
  const V height = larger(smaller(a.y2, b.y2) - larger(a.y1, b.y1), V(0));
  const V shared = width * height, joint = a.area() + b.area() - shared;
  return choose(joint > V(0), shared / joint, V(0));
}

// A place in a ranking: the lower key wins, then the lower index.
template <typename Real>
struct Ranked {
  Real key;
  int index;

  FRACCONV_INLINE static Ranked last() { return {.key = Real(INFINITY), .index = INT32_MAX}; }
  FRACCONV_INLINE bool operator<(const Ranked& other) const {
    return key < other.key || (key == other.key && index < other.index);
  }
};

}  // namespace fracconv
