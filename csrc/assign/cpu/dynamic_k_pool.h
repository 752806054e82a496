// The dynamic-k pool of one image on the CPU: the predictions that may become positives, packed
// for SIMD. A prediction's place in it is its slot.
#pragma once

#include <bit>

#include "assign/cpu/pool.h"
#include "assign/cpu/predictions.h"
#include "assign/cpu/selection.h"

namespace fracconv::FRACCONV_ISA {

// Finds the indices of the pool's members. Each run of points has a word, with a bit for each.
template <typename Real>
class MemberFinder {
  using V = Vec<Real>;
  static constexpr int kWidth = kLanes<Real>, kRun = Points<Real>::kRun;
  static_assert(kRun == 64);

 public:
  MemberFinder(const Scene& scene, const DynamicK& rule, int64_t image, const Points<Real>& grid,
               const Truth<Box, Real>& truth)
      : scene_(scene),
        rule_(rule),
        image_(image),
        grid_(grid),
        truth_(truth),
        runs_(truth.rows.empty() ? 0 : grid.runs.size()),
        members_(runs_),
        scores_(filters() ? runs_ * kRun : 0) {}

  // The first step, for runs [begin, end): marks the members that are free of NaN.
  void mark(int64_t begin, int64_t end) {
    end = std::min(end, runs_);
    for (int64_t run = begin; run < end; ++run) {
      const Box<V> bounds = grid_.runs.repeated(run);
      const auto meets = [&](const Box<V>& box) { return bounds.meets(upright(box)); };
      uint64_t members = 0;
      each_passing(truth_.boxes, 0, truth_.boxes.size(), meets,
                   [&](int g) { members |= members_of(truth_.boxes.repeated(g), run); });
      members_[run] = filters() ? members & score(run) : members;
    }
    if (filters()) return;
    const auto drop_unsound = [&](const int* indices, int count) {
      const V best = Predictions<Real>(scene_, image_, count, [&](int lane) {
                       return indices[lane];
                     }).best_logits();
      each_lane(!(best == best), [&](int lane) {
        const int a = indices[std::min(lane, count - 1)];
        members_[a / kRun] &= ~(uint64_t{1} << a % kRun);
      });
    };
    in_full_vectors<Real>([&](auto add) { each_member(begin, end, add); }, drop_unsound);
  }

  // The second step. The indices ascend.
  std::vector<int> list() {
    if (filters() && runs_ > 0) prefilter();
    std::vector<int> indices;
    each_member(0, runs_, [&](int a) { indices.push_back(a); });
    return indices;
  }

 private:
  bool filters() const { return rule_.keep >= 0; }

  // An inverted box still has points near its centre.
  static FRACCONV_INLINE Box<V> upright(const Box<V>& box) {
    return box.joined({.x1 = box.x2, .y1 = box.y2, .x2 = box.x1, .y2 = box.y1});
  }

  // The bits that `test(first index)` gives for the vectors of a run.
  template <typename Test>
  FRACCONV_INLINE uint64_t bits_of(int64_t run, Test test) const {
    uint64_t bits = 0;
    const int start = int(run * kRun), count = std::min(kRun, scene_.predictions - start);
    for (int i = 0; i < count; i += kWidth) bits |= uint64_t{test(start + i).bits()} << i;
    return bits;
  }

  FRACCONV_INLINE uint64_t members_of(const Box<V>& box, int64_t run) const {
    return bits_of(run, [&](int first) FRACCONV_LAMBDA {
      return is_member(rule_, grid_.points.from(first), box);
    });
  }

  template <typename Body>
  FRACCONV_INLINE void each_member(int64_t begin, int64_t end, Body body) const {
    for (int64_t run = begin; run < end; ++run) {
      for (uint64_t bits = members_[run]; bits; bits &= bits - 1)
        body(int(run * kRun) + std::countr_zero(bits));
    }
  }

  // Saves the confidences of a run, or -1 where there is a NaN. Returns the bits of the others.
  uint64_t score(int64_t run) {
    // All the reading comes first, so that the long chains of arithmetic after it overlap.
    V best[kRun / kWidth], obj[kRun / kWidth];
    const int start = int(run * kRun), count = scene_.predictions;
    for (int i = 0, first = start; i < kRun / kWidth && first < count; ++i, first += kWidth) {
      const Predictions<Real> some(scene_, image_, count - first,
                                   [&](int lane) { return first + lane; });
      best[i] = some.best_logits(), obj[i] = some.obj;
    }
    return bits_of(run, [&](int first) FRACCONV_LAMBDA {
      const int i = (first - start) / kWidth;
      const auto sound = (best[i] == best[i]) & first_lanes<Real>(count - first);
      store(&scores_[first], choose(sound, confidence(best[i], obj[i]), V(Real(-1))));
      return sound;
    });
  }

  // Keeps the most confident predictions. A box that would lose all its members gets them back.
  void prefilter() {
    const Ranked<Real> last =
        last_of_best(scores_.data(), round_up(scene_.predictions, kWidth), rule_.keep);
    const Scratch<uint64_t> kept(runs_), sound(runs_);
    for (int64_t run = 0; run < runs_; ++run) {
      sound[run] = kept[run] = members_[run];
      if (!members_[run]) continue;
      members_[run] = kept[run] &= bits_of(run, [&](int first) FRACCONV_LAMBDA {
        const V scores = load(&scores_[first]), lowest = -last.key;
        const auto wins_tie = first_lanes<Real>(int64_t{last.index} - first + 1);
        return (scores > lowest) | ((scores == lowest) & wins_tie);
      });
    }
    for (int64_t g = 0; g < truth_.boxes.size(); ++g) {
      const Box<V> box = truth_.boxes.repeated(g), bounds = upright(box);
      const auto each_run = [&](auto body) {
        each_passing(
            grid_.runs, 0, runs_, [&](const Box<V>& run) { return run.meets(bounds); }, body);
      };
      bool has_one = false;
      each_run([&](int run) { has_one = has_one || (kept[run] & members_of(box, run)); });
      if (!has_one) each_run([&](int run) { members_[run] |= sound[run] & members_of(box, run); });
    }
  }

  const Scene& scene_;
  const DynamicK& rule_;
  int64_t image_;
  const Points<Real>& grid_;
  const Truth<Box, Real>& truth_;
  int64_t runs_;
  Scratch<uint64_t> members_;
  Scratch<Real> scores_;
};

// Bounds on a vector's worth of slots, by which a box skips most of them.
template <typename V>
struct SlotBounds {
  Box<V> boxes, points;
  V stride;  // The largest, or infinity if one is not positive.

  // False only if every point is further from the box's centre than this, on one axis.
  FRACCONV_INLINE auto may_be_within(V strides, const Box<V>& box) const {
    const V x = box.centre_x(), y = box.centre_y();
    const V gap =
        larger(larger(points.x1 - x, x - points.x2), larger(points.y1 - y, y - points.y2));
    return !(gap > stride * strides * V(1 + kSlack) + V(kSlack));
  }
};

template <typename Real>
struct Pool {
  using V = Vec<Real>;
  static constexpr int kWidth = kLanes<Real>;

  std::vector<int> indices;  // Ascending, so the lower slot is the lower index.
  Columns<Candidate, Real> candidates;
  Columns<SlotBounds, Real> bounds;

  explicit Pool(std::vector<int> members)
      : indices(std::move(members)),
        candidates(indices.size()),
        bounds(ceil_div(indices.size(), kWidth)) {}

  // Fills one vector's worth of slots.
  void fill(int64_t vector, const Scene& scene, const DynamicK& rule, int64_t image,
            const Points<Real>& grid) {
    const int64_t first = vector * kWidth, count = candidates.size() - first;
    const Predictions<Real> some(scene, image, count,
                                 [&](int lane) { return indices[first + lane]; });
    const Candidate<V> slots{.box = some.boxes(),
                             .point = grid.points.gathered(some.rows),
                             .obj = some.obj,
                             .class_sum = some.class_sums(rule)};
    candidates.set_from(first, slots);
    const auto& [x, y, stride] = slots.point;
    bounds.set(vector, {.boxes = around_all<Real>(slots.box),
                        .points = around_all<Real>({.x1 = x, .y1 = y, .x2 = x, .y2 = y}),
                        .stride = choose(stride > V(Real(0)), stride, V(Real(INFINITY))).max()});
  }
};

}  // namespace fracconv::FRACCONV_ISA
