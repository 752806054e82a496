// SimAM's kernel interface and formulas. Defined by simam() in fracconv/reference/simam.py.
//
// Everything is computed on x - origin, where the origin is the plane's first element. A plane of
// mean 1000 and deviation 1 then loses nothing to the rounding of its saved mean.
#pragma once

#include "common/kernel.h"

namespace fracconv {

// What backward needs of a plane besides the input.
template <typename Real>
struct PlaneStats {
  Real mean;       // of x - origin
  Real sharpness;  // 1 / (4 (variance + e_lambda))
};

struct SimamParams {
  Map input;
  Map grad_output;  // Absent in the forward pass.
  Map result;       // The output, or the input's gradient. All three have one layout.
  void* stats;      // A PlaneStats per (n, c): forward writes them, backward reads them.
  double e_lambda;
};

template <Target target>
void simam(const SimamParams& params, Context& context);

template <typename Real>
FRACCONV_INLINE Real variance_factor(int64_t pixels) {
  return Real(1) / Real(larger<int64_t>(pixels - 1, 1));
}

template <typename V>
FRACCONV_INLINE V sharpness_of(V variance, V e_lambda) {
  return V(0.25f) / (variance + e_lambda);
}

template <typename V>
struct Gate {
  V value, slope;  // sigmoid(z) and its derivative, at z = d^2 sharpness + 1/2

  FRACCONV_INLINE Gate(V deviation, V sharpness) {
    const V odds = quick_exp2(V(-0.5 * kLog2E) - deviation * deviation * (sharpness * V(kLog2E)));
    value = quick_reciprocal(V(1) + odds);
    slope = odds * value * value;
  }
};

// With t = grad x slope, the gradient needs the plane's sums of t d and of t d^2.
template <typename V>
FRACCONV_INLINE V pull_of(V x, V grad, V deviation, const Gate<V>& gate) {
  return grad * x * gate.slope * deviation;
}

// The part of the gradient that does not pass through the plane's statistics.
template <typename V>
FRACCONV_INLINE V direct_gradient(V grad, V pull, V sharpness, const Gate<V>& gate) {
  return grad * gate.value + (sharpness + sharpness) * pull;
}

// The rest: -(through_mean + through_variance d).
template <typename V>
struct StatsGradient {
  V through_mean, through_variance;

  template <typename Real>
  FRACCONV_INLINE static StatsGradient from(V pull_sum, V pull_moment, V sharpness,
                                            int64_t pixels) {
    return {V(Real(2) / Real(pixels)) * sharpness * pull_sum,
            V(8 * variance_factor<Real>(pixels)) * sharpness * (sharpness * pull_moment)};
  }
  FRACCONV_INLINE V added_to(V direct, V deviation) const {
    return direct - through_mean - through_variance * deviation;
  }
};

}  // namespace fracconv
