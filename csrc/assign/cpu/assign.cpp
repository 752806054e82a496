// Dynamic-k assignment on the CPU.
//
// Each box sweeps the pool once with SIMD, for its top IoUs and its favourites. Costs, which need
// logarithms, are taken only for pairs that can win. Threads share out the images, or the work
// within an image when images are few. Memory is a few numbers per prediction and top_m per box.
#include <stdexcept>
#include <string>

#include "assign/cpu/pool.h"

namespace fracconv::FRACCONV_ISA {
namespace {

// The best `capacity` entries offered so far, in order.
template <typename Real>
struct Best {
  int capacity, count = 0;
  Ranked<Real> entries[kMaxTopM];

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
};

template <typename Real>
class ImageAssigner {
  using V = Vec<Real>;
  static constexpr int kWidth = kLanes<Real>;
  static constexpr int kUnclaimed = -1, kContested = -2;

 public:
  ImageAssigner(const AssignParams& params, int64_t image, const Points<Real>& grid,
                const Truth<Real>& truth)
      : params_(params), image_(image), truth_(truth), pool_(params, image, grid, truth) {}

  void write(int64_t* gt_index, Real* overlap) const {
    const int64_t boxes = truth_.boxes.size(), slots = pool_.candidates.size();
    std::vector<int> claims(boxes * params_.top_m, kUnclaimed), owners(slots, kUnclaimed);
    parallel_for(boxes, grain_for(slots + 1000), [&](int64_t begin, int64_t end) {
      for (int64_t g = begin; g < end; ++g) claim(int(g), &claims[g * params_.top_m]);
    });
    for (size_t i = 0; i < claims.size(); ++i) {
      if (claims[i] == kUnclaimed) continue;
      owners[claims[i]] = owners[claims[i]] == kUnclaimed ? int(i / params_.top_m) : kContested;
    }
    parallel_for(slots, grain_for(boxes / 16), [&](int64_t begin, int64_t end) {
      for (int64_t slot = begin; slot < end; ++slot) {
        if (owners[slot] == kUnclaimed) continue;
        const int g = owners[slot] == kContested ? best_box(int(slot)) : owners[slot];
        gt_index[pool_.indices[slot]] = truth_.rows[g];
        overlap[pool_.indices[slot]] = iou(pool_.candidates.get(slot).box, truth_.boxes.get(g));
      }
    });
  }

 private:
  // One box against every pool slot, or one slot against every box: the same search either way.
  struct Pairs {
    bool over_boxes;
    int fixed;
  };

  void claim(int g, int* claims) const {
    const Box<V> box = truth_.boxes.repeated(g);
    Best<Real> overlaps(params_.top_m);
    V lowest = Real(0);
    for (int64_t first = 0; first < pool_.candidates.size(); first += kWidth) {
      const Box<V> other = pool_.candidates.from(first).box;
      // Most pairs are apart, and need no division.
      if (!((other.x1 < box.x2) & (other.x2 > box.x1) & (other.y1 < box.y2) & (other.y2 > box.y1))
               .bits())
        continue;
      const V overlap = iou(other, box);
      each_lane(overlap > lowest, [&](int lane) {
        overlaps.offer({-overlap.raw[lane], int(first) + lane});
        lowest = std::max(-overlaps.to_beat().key, Real(0));
      });
    }
    choose_cheapest({false, g}, dynamic_k(overlaps.entries, overlaps.count), claims);
  }

  int best_box(int slot) const {
    int g = 0;
    choose_cheapest({true, slot}, 1, &g);
    return g;
  }

  // Writes the k best of the pairs by (not Own, cost, index).
  void choose_cheapest(Pairs pairs, int k, int* chosen) const {
    const Rule rule = params_.rule;
    Best<Real> best(k);
    offer_where(pairs, best, [&](const Point<V>& point, const Box<V>& box) {
      return is_favourite(rule, point, box);
    });
    if (rule != Rule::rtmdet) {
      for (int i = 0; i < best.count; ++i) *chosen++ = best.entries[i].index;
      if (best.count == k) return;
      best = Best<Real>(k - best.count);
    }
    const V limit = strides_away_limit(best.to_beat().key);
    offer_where(pairs, best, [&](const Point<V>& point, const Box<V>& box) {
      return (!is_favourite(rule, point, box)) & (!(strides_away(point, box) > limit));
    });
    for (int i = 0; i < best.count; ++i) *chosen++ = best.entries[i].index;
  }

  // Offers the cost of every pair that `test` accepts, a full vector of pairs at a time.
  template <typename Test>
  void offer_where(Pairs pairs, Best<Real>& best, Test test) const {
    int waiting[kWidth], count = 0;
    const auto sweep = [&](int64_t total, auto test_from) {
      for (int64_t first = 0; first < total; first += kWidth) {
        each_lane(test_from(first), [&](int lane) {
          if (first + lane < total) waiting[count++] = int(first) + lane;
          if (count == kWidth) offer_costs(pairs, waiting, std::exchange(count, 0), best);
        });
      }
    };
    if (pairs.over_boxes) {
      const Point<V> point = pool_.candidates.repeated(pairs.fixed).point;
      sweep(truth_.boxes.size(),
            [&](int64_t first) { return test(point, truth_.boxes.from(first)); });
    } else {
      const Box<V> box = truth_.boxes.repeated(pairs.fixed);
      sweep(pool_.candidates.size(),
            [&](int64_t first) { return test(pool_.candidates.from(first).point, box); });
    }
    if (count > 0) offer_costs(pairs, waiting, count, best);
  }

  void offer_costs(Pairs pairs, const int* others, int count, Best<Real>& best) const {
    int slots[kWidth], boxes[kWidth];
    for (int lane = 0; lane < kWidth; ++lane) {
      const int other = others[std::min(lane, count - 1)];
      slots[lane] = pairs.over_boxes ? pairs.fixed : other;
      boxes[lane] = pairs.over_boxes ? other : pairs.fixed;
    }
    const V logits = vector_of<Real>([&](int lane) {
      const int64_t label = params_.label(image_, truth_.rows[boxes[lane]]);
      return params_.cls_logits.template at<Real>(image_, pool_.indices[slots[lane]], label);
    });
    const V costs = pair_cost<Real>(params_.rule, pool_.candidates.gathered(slots),
                                    truth_.boxes.gathered(boxes), logits);
    for (int lane = 0; lane < count; ++lane) best.offer({costs.raw[lane], others[lane]});
  }

  const AssignParams& params_;
  int64_t image_;
  const Truth<Real>& truth_;
  Pool<Real> pool_;
};

template <typename Real>
void check_truth(const AssignParams& params) {
  for (int64_t image = 0; image < params.batch; ++image) {
    for (int row = 0; row < params.boxes; ++row) {
      const int64_t label = params.label(image, row);
      if (label < 0) continue;
      const auto place = [&] {
        return "[" + std::to_string(image) + ", " + std::to_string(row) + "]";
      };
      if (label >= params.classes) {
        throw std::invalid_argument("gt_labels must be below the number of classes, " +
                                    std::to_string(params.classes) + ", got " +
                                    std::to_string(label) + " at " + place());
      }
      if (!load_box<Real>(params.gt_boxes, image, row).finite()) {
        throw std::invalid_argument(
            "gt_boxes must be finite in rows that are not padding, got NaN or infinity at " +
            place());
      }
    }
  }
}

template <typename Real>
void run(const AssignParams& params) {
  check_truth<Real>(params);
  const Points<Real> grid(params);
  const auto assign_images = [&](int64_t begin, int64_t end) {
    for (int64_t image = begin; image < end; ++image) {
      int64_t* gt_index = params.gt_index + image * params.predictions;
      Real* overlap = static_cast<Real*>(params.iou) + image * params.predictions;
      std::fill_n(gt_index, params.predictions, -1);
      std::fill_n(overlap, params.predictions, Real(0));
      const Truth<Real> truth(params, image);
      if (!truth.rows.empty())
        ImageAssigner<Real>(params, image, grid, truth).write(gt_index, overlap);
    }
  };
  if (params.batch < thread_count()) return assign_images(0, params.batch);
  parallel_for(params.batch, grain_for(params.predictions + 1000 * int64_t{params.boxes}),
               assign_images);
}

}  // namespace
}  // namespace fracconv::FRACCONV_ISA

template <>
void fracconv::dynamic_k_assign<fracconv::FRACCONV_ISA::kTarget>(const AssignParams& params,
                                                                 Context&) {
  params.in_double ? FRACCONV_ISA::run<double>(params) : FRACCONV_ISA::run<float>(params);
}
