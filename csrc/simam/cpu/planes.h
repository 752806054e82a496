// SimAM on contiguous planes, with vectors along the pixels.
//
// Sums are taken over blocks that fit L1, and the blocks are merged in double. simam/simam.h has
// the formulas, and explains the origin and the pull.
#pragma once

#include <algorithm>

#include "common/cpu/sharing.h"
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

// Backward sweeps twice. The first sweep can leave direct_gradient for the second, which saves an
// exp. In float32 or float64 it lies in the result. Half precision would round it there.
template <typename T>
constexpr bool kResultHoldsDirect = std::is_same_v<T, RealOf<T>>;

// One vector of the second backward sweep, which reads `direct` only if it was kept. `part` is
// Whole or Part.
template <bool kKept, typename T, typename V, typename Coverage>
FRACCONV_INLINE V input_gradient(const T* x, const T* dy, const RealOf<T>* direct, V origin,
                                 V centre, V sharpness, StatsGradient<V> rest, Coverage part) {
  const V value = load(x, part), deviation = value - origin - centre;
  if constexpr (kKept) return rest.added_to(load(direct, part), deviation);
  const V grad = load(dy, part);
  const Gate<V> gate(deviation, sharpness);
  const V pull = pull_of(value, grad, deviation, gate);
  return rest.added_to(direct_gradient(grad, pull, sharpness, gate), deviation);
}

// Two numbers for a block or a plane. Forward they are its moments, and backward the sums of the
// pull and of the pull times the deviation.
struct Totals {
  double first = 0, second = 0;
};

// A block of a plane: `count` elements from `start`, in a plane whose first element is `origin`.
template <typename T>
struct PlaneBlock {
  using Real = RealOf<T>;
  using V = Vec<Real>;

  int64_t start, count;
  V origin;

  FRACCONV_INLINE Totals moments(const T* x) const {
    const auto [sum, squares] = sums_about(x + start, Real(0));
    const Real mean = sum * (1 / Real(count));
    // The squared deviations are sum(x^2) - sum(x) mean. If that leaves less than an eighth, it has
    // lost over three bits, and the block is swept again about its mean.
    const bool precise = 8 * sum * mean < 7 * squares;
    return {mean, precise ? squares - sum * mean : sums_about(x + start, mean).squares};
  }

  // Meanwhile it fetches what will be measured next, which is `ahead` elements on.
  FRACCONV_INLINE void apply(const T* x, T* y, PlaneStats<Real> stats, int64_t ahead) const {
    x += start, y += start;
    const V first = origin, centre = stats.mean, sharpness = stats.sharpness;
    each_vector_overlapped<Real>(
        count,
        [=](int64_t i, auto part) FRACCONV_LAMBDA {
          return Gate<V>(load(x + i, part) - first - centre, sharpness).value;
        },
        [=](int64_t i, V gate, auto part) FRACCONV_LAMBDA {
          __builtin_prefetch(x + ahead + i);
          store(y + i, load(x + i, part) * gate, part);
        });
  }

  // `direct` is the block's own.
  template <bool kKeeps>
  FRACCONV_INLINE Totals pulls(const T* x, const T* dy, Real* direct,
                               PlaneStats<Real> stats) const {
    x += start, dy += start;
    const V first = origin, centre = stats.mean, sharpness = stats.sharpness;
    V sum = Real(0), moment = Real(0);
    const auto deviation_at = [=](int64_t i, auto part) FRACCONV_LAMBDA {
      return covered(load(x + i, part) - first - centre, part);
    };
    each_vector_overlapped<Real>(
        count,
        [=](int64_t i, auto part)
            FRACCONV_LAMBDA { return Gate<V>(deviation_at(i, part), sharpness); },
        [&](int64_t i, Gate<V> gate, auto part) FRACCONV_LAMBDA {
          const V grad = load(dy + i, part), deviation = deviation_at(i, part);
          const V pull = pull_of(load(x + i, part), grad, deviation, gate);
          sum += pull;
          moment += pull * deviation;
          if constexpr (kKeeps)
            store(direct + i, direct_gradient(grad, pull, sharpness, gate), part);
        });
    return {sum.sum(), moment.sum()};
  }

  template <bool kKept>
  FRACCONV_INLINE void write_gradient(const T* x, const T* dy, const Real* direct, T* dx,
                                      PlaneStats<Real> stats, StatsGradient<V> rest,
                                      int64_t ahead) const {
    x += start, dy += start, dx += start;
    const V first = origin, centre = stats.mean, sharpness = stats.sharpness;
    each_vector<Real>(count, [=](int64_t i, auto part) FRACCONV_LAMBDA {
      __builtin_prefetch(x + ahead + i);
      __builtin_prefetch(dy + ahead + i);
      const Real* kept = kKept ? direct + i : nullptr;
      store(dx + i,
            input_gradient<kKept>(x + i, dy + i, kept, first, centre, sharpness, rest, part), part);
    });
  }

 private:
  struct BlockSums {
    Real sum, squares;
  };

  // The sum of x - origin - centre and of its square, each in four independent parts, so that
  // an addition need not wait for the one before.
  FRACCONV_INLINE BlockSums sums_about(const T* x, V centre) const {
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
};

constexpr int64_t kLongestBlock = 4096;

// One pass over all planes. Both ways through it cut the same blocks and merge them in the same
// order, so the result does not depend on the number of threads.
template <typename T, bool kBackward, bool kKeepsDirect>
class Planes {
  using Real = RealOf<T>;
  using V = Vec<Real>;

 public:
  explicit Planes(const SimamParams& params)
      : x_(params.input.as<T>()),
        dy_(params.grad_output.as<T>()),
        result_(params.result.as<T>()),
        stats_(static_cast<PlaneStats<Real>*>(params.stats)),
        e_lambda_(params.e_lambda),
        pixels_(params.input.pixels()),
        planes_(params.input.size() / pixels_),
        length_(round_up(ceil_div(pixels_, ceil_div(pixels_, kLongestBlock)), 4 * kLanes<Real>)),
        blocks_(ceil_div(pixels_, length_)) {}

  // A thread takes whole planes, whose second sweep finds them in its cache.
  void by_planes() const {
    // Small planes go several at a time, so that one's divisions overlap the next's sums.
    constexpr int64_t kPixelsAtOnce = 1024, kMostAtOnce = 16;
    const int64_t at_once = std::min(ceil_div(kPixelsAtOnce, pixels_), kMostAtOnce);
    share_out(planes_, pixels_, [&](int64_t begin, int64_t end) {
      const Planes own = *this;  // A copy stays in registers, since no store can touch it.
      const int64_t pitch = round_up(pixels_, kLanes<Real>);
      const Scratch<Real> kept(kKeepsDirect && !kResultHoldsDirect<T> ? at_once * pitch : 0);
      Totals totals[kMostAtOnce];
      for (int64_t first = begin; first < end; first += at_once) {
        const int64_t count = std::min(at_once, end - first);
        const auto direct_of = [&](int64_t i) {
          return kept.data() ? kept.data() + i * pitch : own.direct_in_result(first + i);
        };
        for (int64_t i = 0; i < count; ++i) {
          totals[i] = own.merged(first + i, [&](int64_t index) FRACCONV_LAMBDA {
            return own.sum(first + i, index, direct_of(i));
          });
        }
        for (int64_t i = 0; i < count; ++i) {
          for (int64_t index = 0; index < own.blocks_; ++index)
            own.write(first + i, index, totals[i], direct_of(i), at_once * own.pixels_);
        }
      }
    });
  }

  // A thread takes blocks, for planes that are too few to go round.
  void by_blocks() const {
    const Scratch<Totals> sums(planes_ * blocks_), totals(planes_);
    const auto each_block = [&](auto body) {
      share_out(planes_ * blocks_, length_, [&](int64_t begin, int64_t end) {
        for (int64_t item = begin; item < end; ++item) body(item / blocks_, item % blocks_);
      });
    };
    each_block([&](int64_t plane, int64_t index) {
      sums[plane * blocks_ + index] = sum(plane, index, direct_in_result(plane));
    });
    for (int64_t plane = 0; plane < planes_; ++plane)
      totals[plane] = merged(plane, [&](int64_t index) { return sums[plane * blocks_ + index]; });
    each_block([&](int64_t plane, int64_t index) {
      write(plane, index, totals[plane], direct_in_result(plane), length_);
    });
  }

 private:
  FRACCONV_INLINE Real* direct_in_result(int64_t plane) const {
    if constexpr (kResultHoldsDirect<T>) return result_ + plane * pixels_;
    return nullptr;
  }

  FRACCONV_INLINE PlaneBlock<T> block(int64_t plane, int64_t index) const {
    return {.start = plane * pixels_ + index * length_,
            .count = std::min(length_, pixels_ - index * length_),
            .origin = widen(x_[plane * pixels_])};
  }

  // The first sweep of a block. `direct` is its plane's.
  FRACCONV_INLINE Totals sum(int64_t plane, int64_t index, Real* direct) const {
    if constexpr (!kBackward) return block(plane, index).moments(x_);
    if constexpr (kKeepsDirect) direct += index * length_;
    return block(plane, index).template pulls<kKeepsDirect>(x_, dy_, direct, stats_[plane]);
  }

  // A plane's totals from its blocks'. Forward, it also saves the statistics.
  template <typename OfBlock>
  FRACCONV_INLINE Totals merged(int64_t plane, OfBlock of_block) const {
    Totals totals;
    for (int64_t index = 0; index < blocks_; ++index) {
      const Totals next = of_block(index);
      if (kBackward || index == 0) {
        totals.first += next.first, totals.second += next.second;
      } else {
        merge_moments<double, double>(totals.first, totals.second, index * length_, next.first,
                                      next.second, block(plane, index).count);
      }
    }
    if constexpr (!kBackward) {
      const double variance = totals.second * variance_factor<double>(pixels_);
      stats_[plane] = {Real(totals.first), Real(sharpness_of(variance, e_lambda_))};
    }
    return totals;
  }

  // The second sweep.
  FRACCONV_INLINE void write(int64_t plane, int64_t index, Totals totals, const Real* direct,
                             int64_t ahead) const {
    const PlaneStats<Real> stats = stats_[plane];
    if constexpr (!kBackward) return block(plane, index).apply(x_, result_, stats, ahead);
    if constexpr (kKeepsDirect) direct += index * length_;
    const auto rest = StatsGradient<V>::template from<Real>(Real(totals.first), Real(totals.second),
                                                            stats.sharpness, pixels_);
    block(plane, index)
        .template write_gradient<kKeepsDirect>(x_, dy_, direct, result_, stats, rest, ahead);
  }

  const T *x_, *dy_;
  T* result_;
  PlaneStats<Real>* stats_;
  double e_lambda_;
  int64_t pixels_, planes_, length_, blocks_;
};

}  // namespace fracconv::FRACCONV_ISA
