// The logits of as many predictions as a vector has lanes, for dynamic-k assignment on the CPU.
#pragma once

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
    with_rows(scene.obj_logits, [&](auto row, int64_t) {
      obj = vector_of<Real>([&](int lane) FRACCONV_LAMBDA { return Real(widen(*row(lane))); });
    });
  }

  // The largest class logit, or NaN for a prediction with a NaN logit or a non-finite box.
  V best_logits() const {
    const auto keep = [](V best, V logit) FRACCONV_LAMBDA {
      return choose(logit == logit, larger(logit, best), logit);
    };
    V best[kWidth];
    const int classes = scene_.classes, tail = (classes - 1) % kWidth + 1;
    with_rows(scene_.pred_classes, [&](auto row, int64_t stride) {
      for (int lane = 0; lane < kWidth; ++lane) {
        V highest = choose(first_lanes<Real>(tail),
                           read(row(lane) + (classes - tail) * stride, stride, Part{tail}),
                           V(Real(-INFINITY)));
        for (int c = 0; c < classes - tail; c += kWidth)
          highest = keep(highest, read(row(lane) + c * stride, stride, Whole{}));
        best[lane] = highest;
      }
    });
    with_rows(scene_.pred_boxes, [&](auto row, int64_t stride) {
      for (int lane = 0; lane < kWidth; ++lane) {
        for (int first = 0; first < 4; first += kWidth) {
          const V corners = read(row(lane) + first * stride, stride, Part{std::min(4, kWidth)});
          best[lane] += corners - corners;  // 0, or NaN if one is not finite.
        }
      }
    });
    transpose<Real>(best);
#pragma GCC unroll 4
    for (int half = kWidth / 2; half > 0; half /= 2) {
      for (int i = 0; i < half; ++i) best[i] = keep(best[i], best[i + half]);
    }
    return choose(obj == obj, best[0], obj);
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
