// The pool of one image on the CPU: which predictions may become positives, laid out for SIMD.
#pragma once

#include <algorithm>
#include <vector>

#include "assign/formulas.h"
#include "common/cpu_vector.h"

namespace fracconv::FRACCONV_ISA {

// Records of numbers, stored field by field so that a vector holds one field of several records.
// Rows past the end are NaN, which no geometric test accepts.
template <template <typename> class Record, typename Real>
class Columns {
  static constexpr int kFields = sizeof(Record<Real>) / sizeof(Real);

 public:
  explicit Columns(int64_t count)
      : count_(count), pitch_(round_up(count, kLanes<Real>)), data_(kFields * pitch_) {
    for (int field = 0; field < kFields; ++field) {
      std::fill_n(data_.data() + field * pitch_ + count, pitch_ - count, Real(NAN));
    }
  }
  int64_t size() const { return count_; }

  FRACCONV_INLINE void set(int64_t row, const Record<Real>& record) {
    const auto fields = bit_cast<Fields<Real>>(record);
    for (int field = 0; field < kFields; ++field) data_[field * pitch_ + row] = fields.of[field];
  }
  FRACCONV_INLINE Record<Real> get(int64_t row) const {
    return build<Real>([&](const Real* column) { return column[row]; });
  }
  FRACCONV_INLINE Record<Vec<Real>> from(int64_t first_row) const {
    return build<Vec<Real>>([&](const Real* column) { return load(column + first_row); });
  }
  FRACCONV_INLINE Record<Vec<Real>> repeated(int64_t row) const {
    return build<Vec<Real>>([&](const Real* column) { return column[row]; });
  }
  FRACCONV_INLINE Record<Vec<Real>> gathered(const int* rows) const {
    return build<Vec<Real>>([&](const Real* column) {
      return vector_of<Real>([&](int lane) { return column[rows[lane]]; });
    });
  }

 private:
  template <typename V>
  struct Fields {
    V of[kFields];
  };
  template <typename V, typename Read>
  FRACCONV_INLINE Record<V> build(Read read) const {
    return build<V>(read, std::make_index_sequence<kFields>{});
  }
  template <typename V, typename Read, size_t... kField>
  FRACCONV_INLINE Record<V> build(Read read, std::index_sequence<kField...>) const {
    return {V(read(data_.data() + kField * pitch_))...};
  }

  int64_t count_, pitch_;
  Scratch<Real> data_;
};

// The boxes of one image, without the padding rows.
template <typename Real>
struct Truth {
  std::vector<int> rows;
  Columns<Box, Real> boxes;

  Truth(const AssignParams& params, int64_t image)
      : rows(real_rows(params, image)), boxes(rows.size()) {
    for (size_t g = 0; g < rows.size(); ++g) {
      boxes.set(g, load_box<Real>(params.gt_boxes, image, rows[g]));
    }
  }

 private:
  static std::vector<int> real_rows(const AssignParams& params, int64_t image) {
    std::vector<int> rows;
    for (int row = 0; row < params.boxes; ++row) {
      if (params.label(image, row) >= 0) rows.push_back(row);
    }
    return rows;
  }
};

// The predictions' points, shared by the whole batch, in runs that a box can skip at one glance.
template <typename Real>
struct Points {
  static constexpr int kRun = 64;
  Columns<Point, Real> points;
  // Around each run, with a margin for the largest radius that any rule uses, and for rounding.
  Columns<Box, Real> reach;

  explicit Points(const AssignParams& params)
      : points(params.predictions), reach(ceil_div(params.predictions, kRun)) {
    using V = Vec<Real>;
    parallel_for(reach.size(), grain_for(kRun * 8), [&](int64_t begin, int64_t end) {
      for (int64_t run = begin; run < end; ++run) {
        const int first = int(run * kRun), last = std::min(first + kRun, params.predictions);
        for (int a = first; a < last; ++a) points.set(a, load_point<Real>(params, a));
        const V far = Real(INFINITY);
        Box<V> around{far, far, -far, -far};
        for (int a = first; a < last; a += kLanes<Real>) {
          const Point<V> point = points.from(a);
          const V margin = larger(point.stride, V(0)) * Real(2.6) +
                           (fabs(point.x) + fabs(point.y) + Real(1)) * Real(1e-5);
          around = {smaller(point.x - margin, around.x1), smaller(point.y - margin, around.y1),
                    larger(point.x + margin, around.x2), larger(point.y + margin, around.y2)};
        }
        reach.set(run,
                  {-(-around.x1).max(), -(-around.y1).max(), around.x2.max(), around.y2.max()});
      }
    });
  }

  // Calls `body(a)` for each prediction that box g puts in the pool, among runs [begin, end).
  template <typename Body>
  FRACCONV_INLINE void each_member(Rule rule, const Truth<Real>& truth, int64_t g, int64_t begin,
                                   int64_t end, Body body) const {
    using V = Vec<Real>;
    const Box<V> box = truth.boxes.repeated(g);
    const V left = smaller(box.x1, box.x2), right = larger(box.x1, box.x2);
    const V top = smaller(box.y1, box.y2), bottom = larger(box.y1, box.y2);
    for (int64_t runs = begin; runs < end; runs += kLanes<Real>) {
      const Box<V> run = reach.from(runs);
      each_lane(
          (run.x1 < right) & (run.x2 > left) & (run.y1 < bottom) & (run.y2 > top), [&](int r) {
            const int64_t first = (runs + r) * kRun, last = std::min(first + kRun, points.size());
            for (int64_t a = first; a < last; a += kLanes<Real>) {
              each_lane(is_member(rule, points.from(a), box),
                        [&](int lane) { body(int(a) + lane); });
            }
          });
    }
  }
};

// The largest of a prediction's class logits, or NaN if any is.
template <typename Real, typename T>
FRACCONV_INLINE Real best_logit(const T* logits, int classes, int64_t stride) {
  using Wide = RealOf<T>;
  constexpr int lanes = kLanes<Wide>;
  const auto keep = [](auto best, auto logit) {
    return choose(logit == logit, larger(logit, best), logit);
  };
  if (stride == 1 && classes >= lanes) {
    Vec<Wide> best = load(logits + classes - lanes);
    for (int c = 0; c + lanes < classes; c += lanes) best = keep(best, load(logits + c));
    return (!(best == best)).bits() ? Real(NAN) : Real(best.max());
  }
  Wide best = widen(logits[0]);
  for (int c = 1; c < classes; ++c) best = keep(best, widen(logits[c * stride]));
  return Real(best);
}

template <typename Real>
class Pool {
  using V = Vec<Real>;
  static constexpr int kWidth = kLanes<Real>;
  enum Flag : uint8_t { kMember = 1, kKept = 2 };

 public:
  std::vector<int> indices;  // Ascending.
  Columns<Candidate, Real> candidates;

  Pool(const AssignParams& params, int64_t image, const Points<Real>& grid,
       const Truth<Real>& truth)
      : indices(find_members(params, image, grid, truth)), candidates(indices.size()) {
    const int64_t count = indices.size(), cost = 8 * kWidth * (params.classes + 4);
    parallel_for(ceil_div(count, kWidth), grain_for(cost), [&](int64_t begin, int64_t end) {
      for (int64_t first = begin * kWidth; first < end * kWidth; first += kWidth) {
        int rows[kWidth];
        for (int lane = 0; lane < kWidth; ++lane)
          rows[lane] = indices[std::min(first + lane, count - 1)];
        const V obj =
            vector_of<Real>([&](int lane) { return load_obj<Real>(params, image, rows[lane]); });
        const V sums = class_sums(params, image, rows, obj);
        for (int lane = 0; lane < kWidth && first + lane < count; ++lane) {
          candidates.set(first + lane,
                         {load_box<Real>(params.pred_boxes, image, rows[lane]),
                          grid.points.get(rows[lane]), obj.raw[lane], sums.raw[lane]});
        }
      }
    });
  }

 private:
  template <typename Body>
  static FRACCONV_INLINE void with_logits(const AssignParams& params, int64_t image, Body body) {
    const View& view = params.cls_logits;
    with_dtype(view.dtype, [&](auto element) {
      body(static_cast<const decltype(element)*>(view.data) + image * view.strides[0],
           view.strides[1], view.strides[2]);
    });
  }

  // A lane per prediction: equal logits give equal sums wherever they stand, so ties stay ties.
  static V class_sums(const AssignParams& params, int64_t image, const int* rows, V obj) {
    constexpr int kChunk = 32;
    V total = Real(0), chunk[kChunk];
    for (int first = 0; first < params.classes; first += kChunk) {
      const int count = std::min(kChunk, params.classes - first);
      with_logits(params, image, [&](const auto* logits, int64_t row_stride, int64_t stride) {
        for (int lane = 0; lane < kWidth; ++lane) {
          const auto* row = logits + rows[lane] * row_stride + first * stride;
          for (int c = 0; c < count; ++c) chunk[c].raw[lane] = Real(widen(row[c * stride]));
        }
      });
      V sum = Real(0);
      for (int c = 0; c < count; ++c) sum += other_class_cost(params.rule, chunk[c], obj);
      total += sum;
    }
    return total;
  }

  // NaN for a prediction that takes no part: one with a NaN logit or a non-finite box.
  static Real checked_best_logit(const AssignParams& params, int64_t image, int a) {
    const Real obj = load_obj<Real>(params, image, a);
    if (obj != obj || !load_box<Real>(params.pred_boxes, image, a).finite()) return Real(NAN);
    Real best = 0;
    with_logits(params, image, [&](const auto* logits, int64_t row_stride, int64_t stride) {
      best = best_logit<Real>(logits + a * row_stride, params.classes, stride);
    });
    return best;
  }

  static std::vector<int> find_members(const AssignParams& params, int64_t image,
                                       const Points<Real>& grid, const Truth<Real>& truth) {
    const int64_t runs = grid.reach.size(), padded = runs * grid.kRun, boxes = truth.boxes.size();
    Scratch<uint8_t> storage(padded);
    uint8_t* flags = storage.data();
    std::fill_n(flags, padded, 0);
    parallel_for(ceil_div(runs, kWidth), grain_for(boxes * 64), [&](int64_t begin, int64_t end) {
      for (int64_t g = 0; g < boxes; ++g) {
        grid.each_member(params.rule, truth, g, begin * kWidth, end * kWidth,
                         [&](int a) { flags[a] = kMember; });
      }
    });
    if (params.keep >= 0) prefilter(params, image, grid, truth, flags);

    std::vector<int> members;
    for (int64_t first = 0; first < padded; first += 8) {
      if (load_bytes<uint64_t>(flags + first) == 0) continue;
      for (int a = int(first); a < first + 8; ++a) {
        if (flags[a] & kMember) members.push_back(a);
      }
    }
    const auto is_broken = [&](int a) { return std::isnan(checked_best_logit(params, image, a)); };
    members.erase(std::remove_if(members.begin(), members.end(), is_broken), members.end());
    return members;
  }

  static void prefilter(const AssignParams& params, int64_t image, const Points<Real>& grid,
                        const Truth<Real>& truth, uint8_t* flags) {
    const int count = params.predictions;
    Scratch<Real> scores(round_up(count, kWidth)), sorted(count);
    const int64_t grain = grain_for(kWidth * (params.classes + 32));
    parallel_for(ceil_div(count, kWidth), grain, [&](int64_t begin, int64_t end) {
      for (int first = int(begin) * kWidth; first < end * kWidth; first += kWidth) {
        Real best[kWidth] = {}, obj[kWidth] = {};
        for (int lane = 0; lane < kWidth && first + lane < count; ++lane) {
          best[lane] = checked_best_logit(params, image, first + lane);
          obj[lane] = load_obj<Real>(params, image, first + lane);
        }
        const V logit = load(best);
        store(&scores[first], choose(logit == logit, confidence(logit, load(obj)), V(Real(-1))));
      }
    });
    std::copy_n(scores.data(), count, sorted.data());
    Real* cut = sorted.data() + params.keep - 1;
    std::nth_element(sorted.data(), cut, sorted.data() + count, std::greater<Real>());
    int ties = 1 + int(std::count(sorted.data(), cut, *cut));
    for (int a = 0; a < count; ++a) {
      const bool kept = scores[a] > *cut || (scores[a] == *cut && scores[a] >= 0 && ties-- > 0);
      flags[a] = kept && flags[a] ? kMember | kKept : 0;
    }

    for (int64_t g = 0; g < truth.boxes.size(); ++g) {
      uint8_t seen = 0;
      grid.each_member(params.rule, truth, g, 0, grid.reach.size(),
                       [&](int a) { seen |= flags[a]; });
      if (seen & kKept) continue;
      grid.each_member(params.rule, truth, g, 0, grid.reach.size(),
                       [&](int a) { flags[a] = kMember; });
    }
  }
};

}  // namespace fracconv::FRACCONV_ISA
