// The formulas of dynamic-k assignment, for both devices. geometry.h explains Real and V.
#pragma once

#include "assign/geometry.h"

namespace fracconv {

// These three are part of the rules: see fracconv/reference/assign.py.
constexpr float kIouWeight = 3;
constexpr float kMostClassCost = 100;  // A logarithm is cut off at -100, as in torch's BCE.
constexpr float kFreeStrides = 3;      // With soft labels, distance costs 10^(strides - 3).

constexpr float kMostPower = 38;  // The largest power of 10 that a float holds.
constexpr double kLn10 = 2.302585092994046;
// Logits are clamped to this. Its sigmoid is exactly 1, so it also serves for absent objectness.
constexpr float kCertain = 1e4f;
// Past this logit, 1 - sigmoid is exp(-logit) to every digit, and still far from underflowing.
constexpr float kSaturated = 60;

template <typename V>
FRACCONV_INLINE auto is_near(const Point<V>& point, const Box<V>& box, V radius) {
  const V reach = point.stride * radius;
  return (fabs(point.x - box.centre_x()) < reach) & (fabs(point.y - box.centre_y()) < reach);
}

// Whether this box puts the point in the pool.
template <typename V>
FRACCONV_INLINE auto is_member(const DynamicK& rule, const Point<V>& point, const Box<V>& box) {
  if (!rule.uses_inside) return is_near(point, box, V(rule.radius));
  if (rule.radius == 0) return box.contains(point);
  return box.contains(point) | is_near(point, box, V(rule.radius));
}

// The pairs that a box tries first. Without soft labels they outrank all others, whatever the
// costs. With soft labels they are only the likely winners, whose costs rule out distant pairs.
template <typename V>
FRACCONV_INLINE auto is_preferred(const DynamicK& rule, const Point<V>& point, const Box<V>& box) {
  if (rule.soft_labels) return is_near(point, box, V(kFreeStrides));
  if (!rule.uses_inside) return is_near(point, box, V(rule.radius));
  return box.contains(point) & is_near(point, box, V(rule.radius));
}

template <typename V>
FRACCONV_INLINE V strides_away(const Point<V>& point, const Box<V>& box) {
  const V dx = point.x - box.centre_x(), dy = point.y - box.centre_y();
  return sqrt(dx * dx + dy * dy) / point.stride;
}

// With soft labels, the distance alone of a pair that is more strides away than this costs more
// than `cost`. An infinite cost gives no limit.
template <typename Real>
FRACCONV_INLINE Real strides_away_limit(Real cost) {
  constexpr float kMargin = 0.01f;  // 2% of the cost: far above any rounding.
  const Real power = log(fabs(cost) + 1) / Real(kLn10);
  return power < kMostPower - 1 ? kFreeStrides + kMargin + power : Real(INFINITY);
}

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
FRACCONV_INLINE V other_class_cost(const DynamicK& rule, V logit, V obj) {
  logit = clamp_logit(logit);
  if (rule.soft_labels) return soft_label_cost(logit, V(0));
  // -ln(1 - p), through 1 - p = (1 - p^2) / (1 + p), which does not cancel. What both logits have
  // beyond saturation is taken off first and added to the logarithm, so that nothing underflows.
  const V excess = larger(smaller(logit, obj) - V(kSaturated), V(0));
  const Sigmoid<V> is_class(logit - excess), is_object(obj - excess);
  const V p = sqrt(is_class.yes * is_object.yes);
  return smaller(excess + log((V(1) + p) / (is_class.no + is_class.yes * is_object.no)),
                 V(kMostClassCost));
}

// What the costs need of a prediction in the pool.
template <typename V>
struct Candidate {
  Box<V> box;
  Point<V> point;
  V obj;
  V class_sum;  // other_class_cost over all the classes. A pair swaps one term for its label's.
};

// Never NaN, so costs can be ordered. `logit` is the candidate's, for the box's class.
template <typename Real, typename V>
FRACCONV_INLINE V pair_cost(const DynamicK& rule, const Candidate<V>& candidate, const Box<V>& box,
                            V logit) {
  const V overlap = iou(candidate.box, box);
  const V others = candidate.class_sum - other_class_cost(rule, logit, candidate.obj);
  const V cost = others - V(kIouWeight) * log(overlap + V(Real(rule.iou_floor)));
  logit = clamp_logit(logit);
  if (!rule.soft_labels) {
    const V label_cost = (softplus(-logit) + softplus(-candidate.obj)) * V(0.5f);
    return cost + smaller(label_cost, V(kMostClassCost));
  }
  const V power = smaller(strides_away(candidate.point, box) - V(kFreeStrides), V(kMostPower));
  return cost + soft_label_cost(logit, overlap) + exp(power * V(Real(kLn10)));
}

// How many predictions a box claims. `best` holds its top IoUs, negated and in order.
template <typename Real>
FRACCONV_INLINE int dynamic_k(const Ranked<Real>* best, int count) {
  Real sum = 0;
  for (int i = 0; i < count; ++i) sum -= best[i].key;
  return larger(smaller(int(sum), count), 1);
}

template <typename Real>
FRACCONV_INLINE Real read_obj(const Scene& scene, int64_t image, int index) {
  return scene.obj_logits.data ? scene.obj_logits.at<Real>(image, index) : Real(kCertain);
}

}  // namespace fracconv
