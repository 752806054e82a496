// The assignment's geometry and costs. V is float, double, or a SIMD vector of either.
#pragma once

#include "assign/assign.h"

namespace fracconv {

template <typename V>
struct Box {
  V x1, y1, x2, y2;

  FRACCONV_INLINE V centre_x() const { return (x1 + x2) * V(0.5f); }
  FRACCONV_INLINE V centre_y() const { return (y1 + y2) * V(0.5f); }
  FRACCONV_INLINE V area() const { return (x2 - x1) * (y2 - y1); }
  FRACCONV_INLINE bool finite() const {
    return is_finite(x1) && is_finite(y1) && is_finite(x2) && is_finite(y2);
  }
};

template <typename V>
struct Point {
  V x, y, stride;
};

template <typename V>
FRACCONV_INLINE V iou(const Box<V>& a, const Box<V>& b) {
  const V width = larger(smaller(a.x2, b.x2) - larger(a.x1, b.x1), V(0));
  const V height = larger(smaller(a.y2, b.y2) - larger(a.y1, b.y1), V(0));
  const V shared = width * height, joint = a.area() + b.area() - shared;
  return choose(joint > V(0), shared / joint, V(0));
}

template <typename V>
FRACCONV_INLINE auto is_inside(const Point<V>& point, const Box<V>& box) {
  return (point.x > box.x1) & (point.x < box.x2) & (point.y > box.y1) & (point.y < box.y2);
}

template <typename V>
FRACCONV_INLINE auto is_near(const Point<V>& point, const Box<V>& box, float radius) {
  const V reach = point.stride * V(radius);
  return (fabs(point.x - box.centre_x()) < reach) & (fabs(point.y - box.centre_y()) < reach);
}

// Whether this box puts the point in the pool.
template <typename V>
FRACCONV_INLINE auto is_member(Rule rule, const Point<V>& point, const Box<V>& box) {
  if (rule == Rule::yolox) return is_near(point, box, 1.5f);
  if (rule == Rule::mmdet) return is_inside(point, box) | is_near(point, box, 2.5f);
  return is_inside(point, box);
}

// The pairs that a box tries first. Under two rules these are its Own, which outrank all others.
// Under rtmdet all pairs are Own, and these are merely the likely winners.
template <typename V>
FRACCONV_INLINE auto is_favourite(Rule rule, const Point<V>& point, const Box<V>& box) {
  if (rule == Rule::yolox) return is_near(point, box, 1.5f);
  if (rule == Rule::mmdet) return is_inside(point, box) & is_near(point, box, 2.5f);
  return is_near(point, box, 3.f);
}

template <typename V>
FRACCONV_INLINE V strides_away(const Point<V>& point, const Box<V>& box) {
  const V dx = point.x - box.centre_x(), dy = point.y - box.centre_y();
  return sqrt(dx * dx + dy * dy) / point.stride;
}

// Under rtmdet, a pair that is more strides away than this costs more than `cost`. The margins
// are far above any rounding.
template <typename Real>
FRACCONV_INLINE Real strides_away_limit(Real cost) {
  return cost < Real(1e37f) ? Real(3.01f) + log(fabs(cost) + 1) * Real(0.4342945f) : Real(INFINITY);
}

// Stands in for an absent objectness logit: its sigmoid is exactly 1.
constexpr float kCertain = 1e4f;

template <typename V>
FRACCONV_INLINE V clamp_logit(V logit) {
  return larger(V(-kCertain), smaller(V(kCertain), logit));
}

template <typename V>
struct Sigmoid {
  V yes, no;  // sigmoid(z) and sigmoid(-z), each precise however small

  FRACCONV_INLINE explicit Sigmoid(V z) {
    const V odds = exp(-fabs(z)), likely = V(1) / (V(1) + odds), unlikely = odds * likely;
    yes = choose(z > V(0), likely, unlikely);
    no = choose(z > V(0), unlikely, likely);
  }
};

template <typename V>
FRACCONV_INLINE V softplus(V z) {
  return larger(z, V(0)) + log(V(1) + exp(-fabs(z)));
}

template <typename V>
FRACCONV_INLINE V confidence(V best_logit, V obj) {
  return Sigmoid<V>(obj).yes * Sigmoid<V>(clamp_logit(best_logit)).yes;
}

template <typename V>
FRACCONV_INLINE V soft_label_cost(V logit, V target) {
  const V gap = target - Sigmoid<V>(logit).yes;
  return (softplus(logit) - logit * target) * gap * gap;
}

// What one class adds to a prediction's cost when it is not the box's class.
template <typename V>
FRACCONV_INLINE V other_class_cost(Rule rule, V logit, V obj) {
  logit = clamp_logit(logit);
  if (rule == Rule::rtmdet) return soft_label_cost(logit, V(0));
  // -ln(1 - p), through 1 - p = (1 - p^2) / (1 + p), which does not cancel. Once both logits pass
  // 60, 1 - p falls as their exponential, so the excess is added afterwards and nothing underflows.
  const V excess = larger(smaller(logit, obj) - V(60), V(0));
  const Sigmoid<V> is_class(logit - excess), is_object(obj - excess);
  const V p = sqrt(is_class.yes * is_object.yes);
  return smaller(excess + log((V(1) + p) / (is_class.no + is_class.yes * is_object.no)), V(100));
}

template <typename V>
struct Candidate {
  Box<V> box;
  Point<V> point;
  V obj;
  V class_sum;  // other_class_cost over all the classes
};

// Never NaN, so costs can be ordered. `logit` is the candidate's, for the box's class.
template <typename Real, typename V>
FRACCONV_INLINE V pair_cost(Rule rule, const Candidate<V>& candidate, const Box<V>& box, V logit) {
  const V overlap = iou(candidate.box, box);
  const V others = candidate.class_sum - other_class_cost(rule, logit, candidate.obj);
  const V cost = others - V(3) * log(overlap + V(Real(rule == Rule::yolox ? 1e-8 : 1e-7)));
  logit = clamp_logit(logit);
  if (rule != Rule::rtmdet) {
    return cost + smaller((softplus(-logit) + softplus(-candidate.obj)) * V(0.5f), V(100));
  }
  const V power = smaller(strides_away(candidate.point, box) - V(3), V(38));
  return cost + soft_label_cost(logit, overlap) + exp(power * V(Real(2.302585092994046)));
}

// A place in a ranking: the lower key wins, then the lower index.
template <typename Real>
struct Ranked {
  Real key;
  int index;

  FRACCONV_INLINE static Ranked last() { return {Real(INFINITY), INT32_MAX}; }
  FRACCONV_INLINE bool operator<(const Ranked& other) const {
    return key < other.key || (key == other.key && index < other.index);
  }
};

// `best` holds the negated top IoUs of a box, in order.
template <typename Real>
FRACCONV_INLINE int dynamic_k(const Ranked<Real>* best, int count) {
  Real sum = 0;
  for (int i = 0; i < count; ++i) sum -= best[i].key;
  return larger(smaller(int(sum), count), 1);
}

template <typename Real>
FRACCONV_INLINE Box<Real> load_box(const View& boxes, int64_t image, int row) {
  return {boxes.at<Real>(image, row, 0), boxes.at<Real>(image, row, 1),
          boxes.at<Real>(image, row, 2), boxes.at<Real>(image, row, 3)};
}

template <typename Real>
FRACCONV_INLINE Point<Real> load_point(const AssignParams& params, int index) {
  return {params.points.at<Real>(index, 0), params.points.at<Real>(index, 1),
          params.strides.at<Real>(index)};
}

template <typename Real>
FRACCONV_INLINE Real load_obj(const AssignParams& params, int64_t image, int index) {
  return params.obj_logits.data ? params.obj_logits.at<Real>(image, index) : Real(kCertain);
}

}  // namespace fracconv
