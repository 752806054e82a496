// The pool of one image on the CPU: which predictions may become positives, laid out for SIMD.
#pragma once

#include <algorithm>
#include <bit>
#include <vector>

#include "assign/cpu/predictions.h"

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

// The rank of the k-th highest of the scores from 0 to 1, by bisecting its bits: a few dozen
// vector sweeps, where partitioning would mispredict a branch for every other score.
template <typename Real>
Ranked<Real> last_of_best(const Real* scores, int64_t padded, int k) {
  using Bits = std::conditional_t<sizeof(Real) == 4, int32_t, int64_t>;
  const auto count_above = [&](Real limit) {
    int count = 0;
    for (int64_t i = 0; i < padded; i += kLanes<Real>)
      count += std::popcount((load(scores + i) > Vec<Real>(limit)).bits());
    return count;
  };
  Bits low = 0, high = bit_cast<Bits>(Real(1));
  while (low < high) {
    const Bits middle = low + (high - low) / 2;
    count_above(bit_cast<Real>(middle)) < k ? high = middle : low = middle + 1;
  }
  Ranked<Real> last{-bit_cast<Real>(low), INT32_MAX};
  int ties = k - count_above(-last.key);
  for (int64_t i = 0; i < padded && ties > 0; i += kLanes<Real>) {
    each_lane(load(scores + i) == Vec<Real>(-last.key), [&](int lane) {
      if (--ties == 0) last.index = int(i) + lane;
    });
  }
  return last;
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
        const Predictions<Real> some(params, image, count - first,
                                     [&](int lane) { return indices[first + lane]; });
        const V sums = some.class_sums();
        for (int lane = 0; lane < kWidth && first + lane < count; ++lane) {
          candidates.set(first + lane,
                         {load_box<Real>(params.pred_boxes, image, some.rows[lane]),
                          grid.points.get(some.rows[lane]), some.obj.raw[lane], sums.raw[lane]});
        }
      }
    });
  }

 private:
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
    each_flagged(flags, padded, [&](int a) { members.push_back(a); });
    size_t sound = 0;
    for (size_t first = 0; first < members.size(); first += kWidth) {
      const int count = int(std::min<size_t>(members.size() - first, kWidth));
      const Predictions<Real> some(params, image, count,
                                   [&](int lane) { return members[first + lane]; });
      const V best = some.best_logits();
      each_lane((best == best) & first_lanes<Real>(count),
                [&](int lane) { members[sound++] = some.rows[lane]; });
    }
    members.resize(sound);
    return members;
  }

  template <typename Body>
  static FRACCONV_INLINE void each_flagged(const uint8_t* flags, int64_t padded, Body body) {
    for (int64_t first = 0; first < padded; first += 8) {
      if (load_bytes<uint64_t>(flags + first) == 0) continue;
      for (int a = int(first); a < first + 8; ++a) {
        if (flags[a]) body(a);
      }
    }
  }

  static void prefilter(const AssignParams& params, int64_t image, const Points<Real>& grid,
                        const Truth<Real>& truth, uint8_t* flags) {
    const int count = params.predictions;
    const int64_t padded = round_up(count, kWidth),
                  grain = grain_for(kWidth * (params.classes + 32) / 4);
    const Scratch<Real> scores(padded);
    parallel_for(padded / kWidth, grain, [&](int64_t begin, int64_t end) {
      for (int first = int(begin) * kWidth; first < end * kWidth; first += kWidth) {
        const Predictions<Real> some(params, image, count - first,
                                     [&](int lane) { return first + lane; });
        const V best = some.best_logits();
        const auto counts = (best == best) & first_lanes<Real>(count - first);
        store(&scores[first], choose(counts, confidence(best, some.obj), V(Real(-1))));
      }
    });
    const Ranked<Real> last = last_of_best(scores.data(), padded, params.keep);
    each_flagged(flags, grid.reach.size() * grid.kRun, [&](int a) {
      flags[a] = last < Ranked<Real>{-scores[a], a} ? 0 : kMember | kKept;
    });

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
