// The logits of as many predictions as a vector has lanes, for dynamic-k assignment on the CPU.
#pragma once

#include "assign/cpu/columns.h"
#include "assign/dynamic_k.h"
#include "common/cpu/transpose.h"

namespace fracconv::FRACCONV_ISA {

template <typename Real>
class Predictions {
  using V = Vec<Real>;
  static constexpr int kWidth = kLanes<Real>;

 public:
  int rows[kWidth];
  V obj;

  // Lanes from `count` on repeat the last prediction.
  template <typename RowOf>
  FRACCONV_INLINE Predictions(const Scene& scene, int64_t image, int64_t count, RowOf row_of)
      : obj(Real(kCertain)), scene_(scene), image_(image) {
    for (int lane = 0; lane < kWidth; ++lane)
      rows[lane] = row_of(int(std::min<int64_t>(lane, count - 1)));
    if (!scene.obj_logits.data) return;
    with_rows(scene.obj_logits, [&](auto row, int64_t) { obj = gather<Real>(row); });
  }

  Box<V> boxes() const {
    Box<V> found;
    with_rows(scene_.pred_boxes, [&](auto row, int64_t stride) {
      found = record_of<Box, Real, V>([&](int corner) FRACCONV_LAMBDA {
        return gather<Real>([&](int lane) FRACCONV_LAMBDA { return row(lane) + corner * stride; });
      });
    });
    return found;
  }

  // The largest class logit, or NaN for a prediction with a NaN logit or a non-finite box.
  V best_logits() const {
    V best, sum = obj;  // The sum of all that is read shows whether any of it is not finite.
    with_rows(scene_.pred_classes, [&](auto row, int64_t stride) {
      const auto [largest, total] = stride == 1 ? scan(row, Adjacent{}) : scan(row, stride);
      best = largest, sum += total;
    });
    with_rows(scene_.pred_boxes, [&](auto row, int64_t stride) {
      sum += stride == 1 ? sum_of_corners(row, Adjacent{}) : sum_of_corners(row, stride);
    });
    if (!(!is_finite(sum)).bits()) return best;
    for (int lane = 0; lane < kWidth; ++lane) {
      if (!is_sound(lane)) best.raw[lane] = Real(NAN);
    }
    return best;
  }

  // Each prediction is summed in a lane of its own, so equal logits give equal sums anywhere.
  V class_sums(const DynamicK& rule) const {
    V total = Real(0), logits[kWidth];
    for (int first = 0; first < scene_.classes; first += kWidth) {
      const int count = std::min(kWidth, scene_.classes - first);
      with_rows(scene_.pred_classes, [&](auto row, int64_t stride) {
        for (int lane = 0; lane < kWidth; ++lane)
          logits[lane] = read(row(lane) + first * stride, stride, Part{count});
      });
      transpose<Real>(logits);
      V sum = Real(0);
      for (int c = 0; c < count; ++c) sum += other_class_cost(rule, logits[c], obj);
      total += sum;
    }
    return total;
  }

 private:
  using Adjacent = std::integral_constant<int64_t, 1>;

  bool is_sound(int lane) const {
    for (int c = 0; c < scene_.classes; ++c) {
      if (std::isnan(scene_.pred_classes.template at<Real>(image_, rows[lane], c))) return false;
    }
    return !std::isnan(obj.raw[lane]) &&
           Box<Real>::read(scene_.pred_boxes, image_, rows[lane]).finite();
  }

  // Each prediction's largest logit, and all logits summed in no set lanes.
  template <typename Row, typename Stride>
  FRACCONV_INLINE std::pair<V, V> scan(Row row, Stride stride) const {
    const int classes = scene_.classes;
    if (classes == 1) return {gather<Real>(row), gather<Real>(row)};
    // Consecutive rows stream from memory, which would stand idle during the arithmetic.
    constexpr int64_t kAhead = 8192 / sizeof(*row(0));
    const int64_t ahead = rows[kWidth - 1] - rows[0] == kWidth - 1 ? kAhead : 0;
    const auto fetch = [&](int lane, int c, auto part) FRACCONV_LAMBDA {
      __builtin_prefetch(row(lane) + c * stride + ahead);
      return read(row(lane) + c * stride, stride, part);
    };
    V best[kWidth], sum = Real(0);
    if (classes < kWidth) {
      const auto inside = first_lanes<Real>(classes);
#pragma GCC unroll 16
      for (int lane = 0; lane < kWidth; ++lane) {
        const V logits = fetch(lane, 0, Part{classes});
        sum += logits, best[lane] = choose(inside, logits, V(Real(-INFINITY)));
      }
    } else {
      for (int lane = 0; lane < kWidth; ++lane) {
        // The last vector overlaps the one before.
        V highest = fetch(lane, classes - kWidth, Whole{}), own = highest;
        for (int c = 0; c < classes - kWidth; c += kWidth) {
          const V logits = fetch(lane, c, Whole{});
          highest = larger(logits, highest), own += logits;
        }
        __builtin_prefetch(row(lane) + classes * stride + ahead);
        sum += own, best[lane] = highest;
      }
    }
    return {largest_of_each<kWidth / 2>(best), sum};
  }

  // Lane i is the largest number in vectors[i]. It is a transpose that halves its data every round.
  template <int kHalf>
  static FRACCONV_INLINE V largest_of_each(V* vectors) {
#pragma GCC unroll 8
    for (int i = 0; i < kHalf; ++i) {
      V low = vectors[i], high = vectors[i + kHalf];
      swap_blocks<kHalf>(low, high, std::make_index_sequence<kWidth>{});
      vectors[i] = larger(low, high);
    }
    if constexpr (kHalf > 1) return largest_of_each<kHalf / 2>(vectors);
    return vectors[0];
  }

  template <typename Row, typename Stride>
  static FRACCONV_INLINE V sum_of_corners(Row row, Stride stride) {
    V sum = Real(0);
    for (int lane = 0; lane < kWidth; ++lane) {
      for (int first = 0; first < 4; first += kWidth)
        sum += read(row(lane) + first * stride, stride, Part{std::min(4, kWidth)});
    }
    return sum;
  }

  // Calls `body(row, stride)`, where `row(lane)` points to that prediction's numbers.
  template <typename Body>
  FRACCONV_INLINE void with_rows(const View& view, Body body) const {
    with_dtype(view.dtype, [&](auto element) {
      const auto* data =
          static_cast<const decltype(element)*>(view.data) + image_ * view.strides[0];
      const auto row = [data, pitch = view.strides[1], this](int lane)
                           FRACCONV_LAMBDA { return data + rows[lane] * pitch; };
      body(row, view.strides[2]);
    });
  }

  template <typename T, typename Coverage>
  static FRACCONV_INLINE V read(const T* numbers, int64_t stride, Coverage part) {
    if constexpr (std::is_same_v<RealOf<T>, Real>) {
      if (stride == 1) return load(numbers, part);
    }
    Real lanes[kWidth] = {};
    for (int lane = 0; lane < kWidth && covers(part, lane); ++lane)
      lanes[lane] = Real(widen(numbers[lane * stride]));
    return load(lanes);
  }

  const Scene& scene_;
  int64_t image_;
};

}  // namespace fracconv::FRACCONV_ISA
