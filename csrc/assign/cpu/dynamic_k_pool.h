// The dynamic-k pool of one image on the CPU: the predictions that may become positives, packed
// for SIMD. A prediction's place in it is its slot.
#pragma once

#include <bit>

#include "assign/cpu/pool.h"
#include "assign/cpu/predictions.h"

namespace fracconv::FRACCONV_ISA {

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
  Ranked<Real> last{.key = -bit_cast<Real>(low), .index = INT32_MAX};
  int ties = k - count_above(-last.key);
  for (int64_t i = 0; i < padded && ties > 0; i += kLanes<Real>) {
    each_lane(load(scores + i) == Vec<Real>(-last.key), [&](int lane) {
      if (--ties == 0) last.index = int(i) + lane;
    });
  }
  return last;
}

// Finds the indices of the pool's members, through a byte of flags for each prediction.
template <typename Real>
class MemberFinder {
  using V = Vec<Real>;
  static constexpr int kWidth = kLanes<Real>;
  enum Flag : uint8_t { kMember = 1, kKept = 2 };

 public:
  MemberFinder(const Scene& scene, const DynamicK& rule, int64_t image, const Points<Real>& grid,
               const Truth<Box, Real>& truth)
      : scene_(scene),
        rule_(rule),
        image_(image),
        grid_(grid),
        truth_(truth),
        runs_(grid.runs.size()),
        flags_(runs_ * grid.kRun) {}

  std::vector<int> find() {
    // A thread takes a range of the points, so no two write to one flag.
    const int64_t boxes = truth_.boxes.size(), cost = boxes * grid_.kRun;
    parallel_for(ceil_div(runs_, kWidth), grain_for(cost), [&](int64_t begin, int64_t end) {
      uint8_t* flags = flags_.data();
      for (int64_t g = 0; g < boxes; ++g) {
        each_member(g, begin * kWidth, end * kWidth, [flags](int a) { flags[a] = kMember; });
      }
    });
    if (rule_.keep >= 0) prefilter();

    std::vector<int> members;
    const auto keep_sound = [&](const int* indices, int count) {
      const V best = Predictions<Real>(scene_, image_, count, [&](int lane) {
                       return indices[lane];
                     }).best_logits();
      each_lane((best == best) & first_lanes<Real>(count),
                [&](int lane) { members.push_back(indices[lane]); });
    };
    in_full_vectors<Real>([&](auto add) { each_flagged(add); }, keep_sound);
    return members;
  }

 private:
  // Calls `body(index)` for each prediction that box g puts in the pool, among runs [begin, end).
  template <typename Body>
  FRACCONV_INLINE void each_member(int64_t g, int64_t begin, int64_t end, Body body) const {
    const DynamicK rule = rule_;
    const Box<V> box = truth_.boxes.repeated(g);
    // An inverted box still has points near its centre.
    const Box<V> flipped{.x1 = box.x2, .y1 = box.y2, .x2 = box.x1, .y2 = box.y1};
    const auto test = [&](const Point<V>& point) { return is_member(rule, point, box); };
    grid_.find(box.joined(flipped), begin, end, test, body);
  }

  template <typename Body>
  FRACCONV_INLINE void each_flagged(Body body) const {
    for (int64_t first = 0; first < runs_ * grid_.kRun; first += sizeof(uint64_t)) {
      if (load_bytes<uint64_t>(&flags_[first]) == 0) continue;
      for (int a = int(first); a < first + int{sizeof(uint64_t)}; ++a) {
        if (flags_[a]) body(a);
      }
    }
  }

  // Keeps the most confident predictions. A box that would lose all its members gets them back.
  void prefilter() {
    const int count = scene_.predictions;
    const int64_t padded = round_up(count, kWidth), cost = kWidth * kReadCost + scene_.classes * 4;
    const Scratch<Real> scores(padded);
    parallel_for(padded / kWidth, grain_for(cost), [&](int64_t begin, int64_t end) {
      for (int first = int(begin) * kWidth; first < end * kWidth; first += kWidth) {
        const Predictions<Real> some(scene_, image_, count - first,
                                     [&](int lane) { return first + lane; });
        const V best = some.best_logits();
        const auto takes_part = (best == best) & first_lanes<Real>(count - first);
        store(&scores[first], choose(takes_part, confidence(best, some.obj), V(Real(-1))));
      }
    });
    const Ranked<Real> last = last_of_best(scores.data(), padded, rule_.keep);
    uint8_t* flags = flags_.data();
    each_flagged([&](int a) {
      flags[a] = last < Ranked<Real>{.key = -scores[a], .index = a} ? 0 : kMember | kKept;
    });

    for (int64_t g = 0; g < truth_.boxes.size(); ++g) {
      uint8_t seen = 0;
      each_member(g, 0, runs_, [&](int a) { seen |= flags[a]; });
      if (!(seen & kKept)) each_member(g, 0, runs_, [flags](int a) { flags[a] = kMember; });
    }
  }

  const Scene& scene_;
  const DynamicK& rule_;
  int64_t image_;
  const Points<Real>& grid_;
  const Truth<Box, Real>& truth_;
  int64_t runs_;
  Zeros<uint8_t> flags_;
};

template <typename Real>
struct Pool {
  std::vector<int> indices;  // Ascending, so the lower slot is the lower index.
  Columns<Candidate, Real> candidates;

  Pool(const Scene& scene, const DynamicK& rule, int64_t image, const Points<Real>& grid,
       const Truth<Box, Real>& truth)
      : indices(MemberFinder<Real>(scene, rule, image, grid, truth).find()),
        candidates(indices.size()) {
    constexpr int kWidth = kLanes<Real>;
    const int64_t count = indices.size(), cost = kWidth * kReadCost * (scene.classes + 4);
    parallel_for(ceil_div(count, kWidth), grain_for(cost), [&](int64_t begin, int64_t end) {
      for (int64_t first = begin * kWidth; first < end * kWidth; first += kWidth) {
        const Predictions<Real> some(scene, image, count - first,
                                     [&](int lane) { return indices[first + lane]; });
        const Vec<Real> sums = some.class_sums(rule);
        for (int lane = 0; lane < kWidth && first + lane < count; ++lane) {
          const int index = some.rows[lane];
          candidates.set(first + lane, {.box = Box<Real>::read(scene.pred_boxes, image, index),
                                        .point = grid.points.get(index),
                                        .obj = some.obj.raw[lane],
                                        .class_sum = sums.raw[lane]});
        }
      }
    });
  }
};

}  // namespace fracconv::FRACCONV_ISA
