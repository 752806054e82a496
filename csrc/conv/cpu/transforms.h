// The small linear maps that the dense kernel applies along an axis, a vector at a time.
//
// Each takes kIn values to kOut. For cancellation.h, those that end a pass have a `gain(i)`: the
// sum of the squares of the factors with which value i enters the results.
#pragma once

#include <array>

#include "common/cpu/vector.h"
#include "conv/cpu/plan.h"

namespace fracconv::FRACCONV_ISA {

template <typename Real>
struct Identity {
  static constexpr int kIn = 1, kOut = 1;
  static FRACCONV_INLINE std::array<Vec<Real>, 1> apply(const Vec<Real>* x) { return {x[0]}; }
  static constexpr Real gain(int) { return 1; }
};

// Linear interpolation between two pixels.
template <typename Real, bool kTransposed>
struct Blend {
  static constexpr int kIn = kTransposed ? 1 : 2, kOut = kTransposed ? 2 : 1;
  Real near, far;

  FRACCONV_INLINE Real gain(int) const { return near * near + far * far; }
  FRACCONV_INLINE std::array<Vec<Real>, kOut> apply(const Vec<Real>* x) const {
    if constexpr (kTransposed) {
      return {x[0] * near, x[0] * far};
    } else {
      return {x[0] * near + x[1] * far};
    }
  }
};

template <typename Real>
struct Difference {
  static constexpr int kIn = 2, kOut = 1;
  static FRACCONV_INLINE std::array<Vec<Real>, 1> apply(const Vec<Real>* x) {
    return {x[1] - x[0]};
  }
};

// Of both axes together. F(4, 3) on one doubles the error of rounding to bfloat16, and more would
// be too much.
constexpr int kMostPointsInPairs = kShortPoints;

// float64 is for checking results, which does not repay the time to compile F(4, 5) for it.
template <typename Real>
constexpr int kMostPoints = sizeof(Real) == 4 ? kLongPoints : kShortPoints;

// The factors of Winograd's transforms. Opposite points make a pair, which shares its even and its
// odd powers, so the polynomials here are in z squared.
template <int kPoints>
struct WinogradFactors {
  static constexpr int kPairs = kPoints / 2 - 1;
  // Row k is the polynomial whose roots are all the pairs but k. The last row has them all.
  double roots[kPairs + 1][kPairs + 1] = {};
  double powers[kPairs][kWinogradOutputs] = {};  // Of each pair's positive point.
  double input_gains[kPoints] = {}, output_gains[kPoints] = {};

  constexpr WinogradFactors() {
    for (int k = 0; k <= kPairs; ++k) {
      roots[k][0] = 1;
      for (int pair = 0; pair < kPairs; ++pair) {
        const double square = winograd_place(kPoints, pair) * winograd_place(kPoints, pair);
        for (int m = kPairs; pair != k && m >= 0; --m)
          roots[k][m] = (m ? roots[k][m - 1] : 0) - square * roots[k][m];
      }
    }
    for (const double factor : roots[kPairs]) input_gains[0] += factor * factor;
    input_gains[kPoints - 1] = input_gains[0], output_gains[0] = output_gains[kPoints - 1] = 1;
    for (int k = 0; k < kPairs; ++k) {
      const double place = winograd_place(kPoints, k);
      for (int m = 0; m < kWinogradOutputs; ++m) powers[k][m] = m ? powers[k][m - 1] * place : 1;
      for (const int point : {2 * k + 1, 2 * k + 2}) {
        for (const double factor : roots[k])
          input_gains[point] += factor * factor * (1 + place * place);
        for (const double power : powers[k]) output_gains[point] += power * power;
      }
    }
  }
};

// Winograd's method along one axis: Output(weights x Input(kPoints pixels)) is four outputs of a
// kernel of kPoints - 3. See Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks",
// CVPR 2016.
template <typename Real, int kPoints>
struct Winograd {
  using V = Vec<Real>;
  static constexpr WinogradFactors<kPoints> kFactors{};
  static constexpr int kPairs = kFactors.kPairs, kLast = kPoints - 1;

  static constexpr Real root(int k, int m) { return Real(kFactors.roots[k][m]); }
  static constexpr Real power(int k, int m) { return Real(kFactors.powers[k][m]); }

  struct Input {
    static constexpr int kIn = kPoints, kOut = kPoints;
    static FRACCONV_INLINE std::array<V, kOut> apply(const V* d) {
      const auto weighted = [](int k, int degree, const V* pixels) FRACCONV_LAMBDA {
        V sum = pixels[2 * degree];
#pragma GCC unroll 3
        for (int m = degree - 1; m >= 0; --m) sum += pixels[2 * m] * root(k, m);
        return sum;
      };
      std::array<V, kOut> t;
      t[0] = weighted(kPairs, kPairs, d), t[kLast] = weighted(kPairs, kPairs, d + 1);
#pragma GCC unroll 3
      for (int k = 0; k < kPairs; ++k) {
        const V even = weighted(k, kPairs - 1, d + 2), odd = weighted(k, kPairs - 1, d + 1);
        t[2 * k + 1] = even + odd * power(k, 1), t[2 * k + 2] = even + odd * -power(k, 1);
      }
      return t;
    }
  };
  struct InputTransposed {
    static constexpr int kIn = kPoints, kOut = kPoints;
    static constexpr Real gain(int i) { return Real(kFactors.input_gains[i]); }
    static FRACCONV_INLINE std::array<V, kOut> apply(const V* t) {
      std::array<V, kOut> d;
#pragma GCC unroll 4
      for (int m = 0; m <= kPairs; ++m)
        d[2 * m] = t[0] * root(kPairs, m), d[2 * m + 1] = t[kLast] * root(kPairs, m);
#pragma GCC unroll 3
      for (int k = 0; k < kPairs; ++k) {
        const V even = t[2 * k + 1] + t[2 * k + 2], odd = t[2 * k + 1] - t[2 * k + 2];
#pragma GCC unroll 3
        for (int m = 0; m < kPairs; ++m)
          d[2 * m + 2] += even * root(k, m), d[2 * m + 1] += odd * (root(k, m) * power(k, 1));
      }
      return d;
    }
  };
  struct Output {
    static constexpr int kIn = kPoints, kOut = kWinogradOutputs;
    static constexpr Real gain(int i) { return Real(kFactors.output_gains[i]); }
    static FRACCONV_INLINE std::array<V, kOut> apply(const V* t) {
      std::array<V, kOut> y{t[0], Real(-0.0), Real(-0.0), t[kLast]};  // Adding -0 compiles away.
#pragma GCC unroll 3
      for (int k = 0; k < kPairs; ++k) {
        const V even = t[2 * k + 1] + t[2 * k + 2], odd = t[2 * k + 1] - t[2 * k + 2];
        y[0] += even, y[1] += odd * power(k, 1);
        y[2] += even * power(k, 2), y[3] += odd * power(k, 3);
      }
      return y;
    }
  };
  struct OutputTransposed {
    static constexpr int kIn = kWinogradOutputs, kOut = kPoints;
    static FRACCONV_INLINE std::array<V, kOut> apply(const V* y) {
      std::array<V, kOut> t;
      t[0] = y[0], t[kLast] = y[3];
#pragma GCC unroll 3
      for (int k = 0; k < kPairs; ++k) {
        const V even = y[0] + y[2] * power(k, 2), odd = y[1] + y[3] * power(k, 2);
        t[2 * k + 1] = even + odd * power(k, 1), t[2 * k + 2] = even + odd * -power(k, 1);
      }
      return t;
    }
  };
};

// Calls `out(j, value)` with each result of transforming `in(0)`, `in(1)` and so on.
template <typename Real, typename Along, typename In, typename Out>
FRACCONV_INLINE void transform(const Along& along, In in, Out out) {
  Vec<Real> values[Along::kIn];
#pragma GCC unroll 8
  for (int i = 0; i < Along::kIn; ++i) values[i] = in(i);
  const auto results = along.apply(values);
#pragma GCC unroll 8
  for (int j = 0; j < Along::kOut; ++j) out(j, results[j]);
}

}  // namespace fracconv::FRACCONV_ISA
