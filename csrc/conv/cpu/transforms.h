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

// Winograd's F(4, 3) along one axis: Output(weights x Input(six pixels)) is four outputs of a
// kernel of three. See Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks", CVPR
// 2016. The points are 0, a, -a, b, -b and infinity. Opposite points share their even and their odd
// powers.
template <typename Real>
struct Winograd {
  using V = Vec<Real>;
  static constexpr Real a = kNearPoint, b = kFarPoint, aa = a * a, bb = b * b;

  struct Input {
    static constexpr int kIn = 6, kOut = 6;
    static FRACCONV_INLINE std::array<V, 6> apply(const V* d) {
      const V near_even = d[4] - d[2] * bb, near_odd = d[3] - d[1] * bb;
      const V far_even = d[4] - d[2] * aa, far_odd = d[3] - d[1] * aa;
      return {d[4] - d[2] * (aa + bb) + d[0] * (aa * bb),
              near_even + near_odd * a,
              near_even - near_odd * a,
              far_even + far_odd * b,
              far_even - far_odd * b,
              d[5] - d[3] * (aa + bb) + d[1] * (aa * bb)};
    }
  };
  struct InputTransposed {
    static constexpr int kIn = 6, kOut = 6;
    static constexpr Real gain(int i) {
      if (i == 0 || i == 5) return 1 + (aa + bb) * (aa + bb) + aa * bb * aa * bb;
      return i < 3 ? (1 + aa) * (1 + bb * bb) : (1 + bb) * (1 + aa * aa);
    }
    static FRACCONV_INLINE std::array<V, 6> apply(const V* t) {
      const V near_even = t[1] + t[2], near_odd = (t[1] - t[2]) * a;
      const V far_even = t[3] + t[4], far_odd = (t[3] - t[4]) * b;
      return {t[0] * (aa * bb),
              t[5] * (aa * bb) - near_odd * bb - far_odd * aa,
              t[0] * -(aa + bb) - near_even * bb - far_even * aa,
              near_odd + far_odd - t[5] * (aa + bb),
              t[0] + near_even + far_even,
              t[5]};
    }
  };
  struct Output {
    static constexpr int kIn = 6, kOut = 4;
    static constexpr Real gain(int i) {
      if (i == 0 || i == 5) return 1;
      return i < 3 ? (1 + aa) * (1 + aa * aa) : (1 + bb) * (1 + bb * bb);
    }
    static FRACCONV_INLINE std::array<V, 4> apply(const V* m) {
      const V near_even = m[1] + m[2], near_odd = m[1] - m[2];
      const V far_even = m[3] + m[4], far_odd = m[3] - m[4];
      return {m[0] + near_even + far_even, near_odd * a + far_odd * b,
              near_even * aa + far_even * bb, m[5] + near_odd * (aa * a) + far_odd * (bb * b)};
    }
  };
  struct OutputTransposed {
    static constexpr int kIn = 4, kOut = 6;
    static FRACCONV_INLINE std::array<V, 6> apply(const V* y) {
      const V near_even = y[0] + y[2] * aa, near_odd = y[1] + y[3] * aa;
      const V far_even = y[0] + y[2] * bb, far_odd = y[1] + y[3] * bb;
      return {y[0],
              near_even + near_odd * a,
              near_even - near_odd * a,
              far_even + far_odd * b,
              far_even - far_odd * b,
              y[3]};
    }
  };
};

// Transforms the grid `in(row, column)` along y and then along x, and calls `out(row, column,
// value)`. The grid is read one column after another, from the top.
template <typename Real, typename AlongY, typename AlongX, typename In, typename Out>
FRACCONV_INLINE void transform(const AlongY& along_y, const AlongX& along_x, In in, Out out) {
  Vec<Real> between[AlongY::kOut][AlongX::kIn];
#pragma GCC unroll 6
  for (int j = 0; j < AlongX::kIn; ++j) {
    Vec<Real> column[AlongY::kIn];
#pragma GCC unroll 6
    for (int i = 0; i < AlongY::kIn; ++i) column[i] = in(i, j);
    const auto results = along_y.apply(column);
#pragma GCC unroll 6
    for (int i = 0; i < AlongY::kOut; ++i) between[i][j] = results[i];
  }
#pragma GCC unroll 6
  for (int i = 0; i < AlongY::kOut; ++i) {
    const auto results = along_x.apply(between[i]);
#pragma GCC unroll 6
    for (int j = 0; j < AlongX::kOut; ++j) out(i, j, results[j]);
  }
}

}  // namespace fracconv::FRACCONV_ISA
