// SimAM on one contiguous plane, with vectors along the pixels.
//
// Sums are taken over blocks that fit L1, and the blocks are merged in double. simam/simam.h has
// the formulas, and explains the origin and the pull.
#pragma once

#include <algorithm>

#include "common/cpu/vector.h"
#include "simam/simam.h"

namespace fracconv::FRACCONV_ISA {

// Adds a block of `added` values to the moments of `seen` earlier ones. The moments are the mean
// and the sum of the squared deviations from it. Unlike a sum of x^2, they do not cancel.
template <typename Real, typename V>
FRACCONV_INLINE void merge_moments(V& mean, V& squares, int64_t seen, V block_mean, V block_squares,
                                   int64_t added) {
  const Real share = Real(added) / Real(seen + added);
  const V gap = block_mean - mean;
  mean += gap * share;
  squares += block_squares + gap * gap * (share * Real(seen));
}

template <typename T>
struct Planes {
  using Real = RealOf<T>;
  using V = Vec<Real>;
  static constexpr int64_t kBlock = 4096;
  // Backward sweeps twice. In float32 or float64, the first sweep leaves direct_gradient in the
  // result for the second, which saves an exp. Half precision would round it, so there it is
  // redone.
  static constexpr bool kKeepsDirect = std::is_same_v<T, Real>;

  struct BlockSums {
    Real sum, squares;
  };

  // The sum of x - origin - centre and of its square, each in four independent parts, so that
  // an addition need not wait for the one before.
  static FRACCONV_INLINE BlockSums sums_about(const T* x, int64_t count, V origin, V centre) {
    constexpr int lanes = kLanes<Real>;
    V sums[4] = {Real(0), Real(0), Real(0), Real(0)},
      squares[4] = {Real(0), Real(0), Real(0), Real(0)};
    const auto add = [&](int chain, V value) {
      sums[chain] += value, squares[chain] += value * value;
    };
    int64_t done = 0;
    for (; done + 4 * lanes <= count; done += 4 * lanes) {
      for (int chain = 0; chain < 4; ++chain)
        add(chain, load(x + done + chain * lanes) - origin - centre);
    }
    each_vector<Real>(count - done, [&](int64_t i, auto part) {
      add(0, covered(load(x + done + i, part) - origin - centre, part));
    });
    return {.sum = (sums[0] + sums[1] + (sums[2] + sums[3])).sum(),
            .squares = (squares[0] + squares[1] + (squares[2] + squares[3])).sum()};
  }

  static FRACCONV_INLINE PlaneStats<Real> measure(const T* x, int64_t pixels, double e_lambda) {
    const V origin = widen(x[0]);
    double mean = 0, squares = 0;
    for (int64_t first = 0; first < pixels; first += kBlock) {
      const int64_t count = std::min(kBlock, pixels - first);
      auto [sum, block_squares] = sums_about(x + first, count, origin, Real(0));
      const Real block_mean = sum * (1 / Real(count));
      // The squared deviations are sum(x^2) - sum(x) mean. If that leaves less than an eighth, it
      // has lost over three bits, and the block is swept again about its mean.
      block_squares = 8 * sum * block_mean < 7 * block_squares
                          ? block_squares - sum * block_mean
                          : sums_about(x + first, count, origin, block_mean).squares;
      merge_moments<double, double>(mean, squares, first, block_mean, block_squares, count);
    }
    return {Real(mean), Real(sharpness_of(squares * variance_factor<double>(pixels), e_lambda))};
  }

  // Meanwhile it fetches the plane that will be measured next, which is `ahead` elements on.
  static FRACCONV_INLINE void apply(const T* x, T* y, int64_t pixels, PlaneStats<Real> stats,
                                    int64_t ahead) {
    const V origin = widen(x[0]);
    const V centre = stats.mean, sharpness = stats.sharpness;
    each_vector_overlapped<Real>(
        pixels,
        [=](int64_t i, auto part) {
          return Gate<V>(load(x + i, part) - origin - centre, sharpness).value;
        },
        [=](int64_t i, V gate, auto part) {
          __builtin_prefetch(x + ahead + i);
          store(y + i, load(x + i, part) * gate, part);
        });
  }

  static void backward(const T* x, const T* dy, T* dx, int64_t pixels, PlaneStats<Real> stats) {
    const V origin = widen(x[0]), centre = stats.mean, sharpness = stats.sharpness;
    double pull_sum = 0, pull_moment = 0;
    for (int64_t first = 0; first < pixels; first += kBlock) {
      V sum = Real(0), moment = Real(0);
      const auto deviation_at = [=](int64_t i, auto part) {
        return covered(load(x + first + i, part) - origin - centre, part);
      };
      each_vector_overlapped<Real>(
          std::min(kBlock, pixels - first),
          [=](int64_t i, auto part) { return Gate<V>(deviation_at(i, part), sharpness); },
          [&](int64_t offset, Gate<V> gate, auto part) {
            const int64_t i = first + offset;
            const V grad = load(dy + i, part), deviation = deviation_at(offset, part);
            const V pull = pull_of(load(x + i, part), grad, deviation, gate);
            sum += pull;
            moment += pull * deviation;
            if constexpr (kKeepsDirect)
              store(dx + i, direct_gradient(grad, pull, sharpness, gate), part);
          });
      pull_sum += sum.sum();
      pull_moment += moment.sum();
    }
    const auto rest =
        StatsGradient<V>::template from<Real>(Real(pull_sum), Real(pull_moment), sharpness, pixels);
    each_vector<Real>(pixels, [&](int64_t i, auto part) {
      __builtin_prefetch(x + pixels + i);
      __builtin_prefetch(dy + pixels + i);
      finish_gradient(x + i, dy + i, dx + i, origin, centre, sharpness, rest, part);
    });
  }

  // One vector of the second backward sweep. `part` is Whole or Part.
  template <typename Coverage>
  static FRACCONV_INLINE void finish_gradient(const T* x, const T* dy, T* dx, V origin, V centre,
                                              V sharpness, StatsGradient<V> rest, Coverage part) {
    const V value = load(x, part), deviation = value - origin - centre;
    V direct;
    if constexpr (kKeepsDirect) {
      direct = load(dx, part);
    } else {
      const V grad = load(dy, part);
      const Gate<V> gate(deviation, sharpness);
      direct = direct_gradient(grad, pull_of(value, grad, deviation, gate), sharpness, gate);
    }
    store(dx, rest.added_to(direct, deviation), part);
  }
};

}  // namespace fracconv::FRACCONV_ISA
