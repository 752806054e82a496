// Finds out whether Winograd's method was accurate enough on the data of one call.
//
// The method multiplies pixels that the convolution itself never brings together, and relies on
// those products cancelling in its last step, a short weighted sum. Their rounding errors do not
// cancel. So next to a far brighter pixel that should not count, the errors can swamp the result.
//
// The last step therefore adds up the squares of its terms and the squares of its results. Their
// ratio says how much the rounding errors have grown. If that is too much for the tensor's type,
// or not a number, conv.cpp repeats the pass without Winograd's method.
#pragma once

#include "common/scalar.h"

namespace fracconv {

struct Cancellation {
  double terms = 0, results = 0;  // Sums of squares.

  void operator+=(const Cancellation& other) { terms += other.terms, results += other.results; }

  // Whether the errors grew at most `growth` times.
  bool is_within(double growth) const {
    return is_finite(terms) && terms <= growth * growth * results;
  }
};

// How much the rounding errors may grow before the result misses docs/operators.md's accuracy.
inline double allowed_growth(DType dtype, bool in_pairs) {
  // The relative error of one term, rounded up. Dividing the error against float64 by the growth
  // gave about 2.3e-3 in pairs, and 1.2e-7 to 2e-7 in float32. F(4, 5) on both axes has a growth
  // of up to 25 on noise. float64's is float32's, scaled by their precisions.
  constexpr double kPairError = 2.4e-3, kFloatError = 2e-7, kDoubleError = 1e-15;
  // The rest is for rounding the result to its type, and for chance.
  constexpr double kShare = 0.8;
  switch (dtype) {
    case DType::bfloat16: return kShare * 1e-2 / (in_pairs ? kPairError : kFloatError);
    case DType::float16: return kShare * 2e-3 / kFloatError;
    case DType::float32: return kShare * 1e-5 / kFloatError;
    default: return kShare * 1e-11 / kDoubleError;
  }
}

}  // namespace fracconv
