// What both assignments do with their pools on the CPU: rank, claim and settle contests.
#pragma once

#include "assign/cpu/pool.h"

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
  // Returns the end of what it wrote.
  int* write_indices(int* target) const {
    for (int i = 0; i < count; ++i) *target++ = entries[i].index;
    return target;
  }
};

struct Match {
  int prediction, box;
};

// Lets each box claim up to `most` predictions, and returns each claimed prediction with its box.
// `claim(box, target)` writes a box's claims. `best_box(prediction)` settles a contested one.
template <typename Claim, typename BestBox>
std::vector<Match> settle_claims(int64_t predictions, int64_t boxes, int most, int64_t claim_cost,
                                 Claim claim, BestBox best_box) {
  constexpr int kNone = -1, kContested = -2;
  std::vector<int> claims(boxes * most, kNone);
  parallel_for(boxes, grain_for(claim_cost), [&](int64_t begin, int64_t end) {
    for (int64_t box = begin; box < end; ++box) claim(int(box), &claims[box * most]);
  });

  std::vector<Match> matches;
  const Scratch<int> match_of(predictions);
  std::fill_n(match_of.data(), predictions, kNone);
  for (int box = 0; box < boxes; ++box) {
    for (int i = 0; i < most; ++i) {
      const int prediction = claims[int64_t{box} * most + i];
      if (prediction == kNone) break;
      if (match_of[prediction] == kNone) {
        match_of[prediction] = int(matches.size());
        matches.push_back({.prediction = prediction, .box = box});
      } else {
        matches[match_of[prediction]].box = kContested;
      }
    }
  }
  const int64_t contest_cost = boxes / kLanes<float>;
  parallel_for(matches.size(), grain_for(contest_cost), [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      if (matches[i].box == kContested) matches[i].box = best_box(matches[i].prediction);
    }
  });
  return matches;
}

// Marks all predictions as background, and calls `assign(image, truth, gt_index, values)` for each
// image that has boxes. Threads share out the images, or the work within one when images are few.
template <template <typename> class Shape, typename Real, typename Assign>
void each_image(const Scene& scene, Assign assign) {
  Truth<Shape, Real>::check(scene);
  const auto assign_images = [&](int64_t begin, int64_t end) {
    for (int64_t image = begin; image < end; ++image) {
      int64_t* gt_index = scene.gt_index + image * scene.predictions;
      Real* values = static_cast<Real*>(scene.values) + image * scene.predictions;
      std::fill_n(gt_index, scene.predictions, -1);
      std::fill_n(values, scene.predictions, Real(0));
      const Truth<Shape, Real> truth(scene, image);
      if (!truth.rows.empty()) assign(image, truth, gt_index, values);
    }
  };
  if (scene.batch < thread_count()) return assign_images(0, scene.batch);
  parallel_for(scene.batch, grain_for(scene.predictions + kBoxCost * scene.boxes), assign_images);
}

}  // namespace fracconv::FRACCONV_ISA
