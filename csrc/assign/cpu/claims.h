// What both assignments do with their pools on the CPU: rank, claim and settle contests.
#pragma once

#include "assign/cpu/jobs.h"

namespace fracconv::FRACCONV_ISA {

// The best `capacity` entries offered so far, in order.
template <typename Real>
struct Best {
  int capacity, count = 0;
  Ranked<Real> entries[kMaxRanked];

  explicit Best(int wanted) : capacity(wanted) {}
  Ranked<Real> to_beat() const {
    return count < capacity ? Ranked<Real>::last() : entries[count - 1];
  }
  FRACCONV_INLINE void offer(Ranked<Real> entry) {
    if (!(entry < to_beat())) return;
    int place = count < capacity ? count++ : count - 1;
    for (; place > 0 && entry < entries[place - 1]; --place) entries[place] = entries[place - 1];
    entries[place] = entry;
  }
  // The first `lanes` keys. A branch for each would often be mispredicted, so those that cannot
  // win are set aside at once.
  FRACCONV_INLINE void offer_all(Vec<Real> keys, const int* indices, int lanes) {
    using V = Vec<Real>;
    Real numbers[kLanes<Real>];
    store(numbers, choose(first_lanes<Real>(lanes), keys, V(Real(INFINITY))));
    V lower = Real(0);
    for (const Real other : numbers) lower += choose(V(other) < keys, V(Real(1)), V(Real(0)));
    const auto hopeful = (lower < V(Real(capacity))) & (!(keys > V(to_beat().key)));
    each_lane(hopeful & first_lanes<Real>(lanes),
              [&](int lane) { offer({.key = numbers[lane], .index = indices[lane]}); });
  }
  // Returns the end of what it wrote.
  int* write_indices(int* target) const {
    for (int i = 0; i < count; ++i) *target++ = entries[i].index;
    return target;
  }
};

// The highest `capacity` of the positive numbers offered so far, in order, and then zeros. A number
// is inserted into all places at once, without a branch.
template <typename Real>
class Highest {
  using V = Vec<Real>;

 public:
  explicit Highest(int capacity) : capacity_(capacity) {
    for (int i = 0; i < capacity; i += kLanes<Real>) kept_[i / kLanes<Real>] = Real(0);
  }
  Real operator[](int place) const { return kept_[place / kLanes<Real>].raw[place % kLanes<Real>]; }

  FRACCONV_INLINE void offer(V numbers) {
    each_lane(numbers > V((*this)[capacity_ - 1]), [&](int lane) {
      const V number = numbers.raw[lane];
      Real before = INFINITY;
      for (int i = 0; i * kLanes<Real> < capacity_; ++i) {
        const V own = kept_[i];
        const V shifted =
            vector_of<Real>([&](int at) FRACCONV_LAMBDA { return own.raw[at ? at - 1 : 0]; });
        const V higher = choose(first_lanes<Real>(1), V(before), shifted);
        kept_[i] = larger(own, smaller(higher, number));
        before = own.raw[kLanes<Real> - 1];
      }
    });
  }

 private:
  int capacity_;
  V kept_[kMaxRanked / kLanes<Real>];
};

struct Match {
  int prediction, box;
};

// Each box's claims on up to `most` predictions, and from those, each claimed prediction's box.
class Claims {
  static constexpr int kNone = -1, kContested = -2;

 public:
  std::vector<Match> matches;

  Claims(int64_t boxes, int most) : most_(most), claims_(boxes * most, kNone) {}

  // Where a box writes its claims.
  int* of(int64_t box) { return &claims_[box * most_]; }

  // Once all boxes have claimed: lists the matches.
  void gather(int64_t predictions) {
    if (claims_.empty()) return;
    const Scratch<int> match_of(predictions);
    for (const int prediction : claims_) {
      if (prediction != kNone) match_of[prediction] = kNone;
    }
    for (int box = 0; box < int(claims_.size() / most_); ++box) {
      for (int i = 0; i < most_; ++i) {
        const int prediction = of(box)[i];
        if (prediction == kNone) break;
        if (match_of[prediction] == kNone) {
          match_of[prediction] = int(matches.size());
          matches.push_back({.prediction = prediction, .box = box});
        } else {
          int& holder = matches[match_of[prediction]].box;
          if (std::exchange(holder, kContested) != kContested)
            contests_.push_back(match_of[prediction]);
        }
      }
    }
  }

  int64_t contests() const { return contests_.size(); }

  // Gives each of the contests [begin, end) to `best_box(prediction)`.
  template <typename BestBox>
  void settle(int64_t begin, int64_t end, BestBox best_box) {
    for (int64_t i = begin; i < end; ++i) {
      Match& match = matches[contests_[i]];
      match.box = best_box(match.prediction);
    }
  }

 private:
  int most_;
  std::vector<int> claims_, contests_;
};

}  // namespace fracconv::FRACCONV_ISA
