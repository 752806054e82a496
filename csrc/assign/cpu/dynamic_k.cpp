// Dynamic-k assignment on the CPU.
//
// Each box sweeps the pool with SIMD, for its top IoUs and for its preferred pairs. Costs, which
// need logarithms, are taken only for pairs that can win. Memory is a few numbers per prediction,
// and top_m per box.
#include "assign/cpu/claims.h"
#include "assign/cpu/dynamic_k_pool.h"

namespace fracconv::FRACCONV_ISA {
namespace {

template <typename Real>
class ImageAssigner {
  using V = Vec<Real>;
  static constexpr int kWidth = kLanes<Real>;

 public:
  ImageAssigner(const Scene& scene, const DynamicK& rule, int64_t image, const Points<Real>& grid,
                const Truth<Box, Real>& truth)
      : scene_(scene),
        rule_(rule),
        image_(image),
        truth_(truth),
        pool_(scene, rule, image, grid, truth) {}

  void write(int64_t* gt_index, Real* overlap) const {
    const int64_t slots = pool_.candidates.size();
    const auto matches = settle_claims(
        slots, truth_.boxes.size(), rule_.top_m, slots + kBoxCost,
        [&](int g, int* claims) { choose_cheapest({.fixed = g}, k_of(g), claims); },
        [&](int slot) {
          int g = 0;
          choose_cheapest({.over_boxes = true, .fixed = slot}, 1, &g);
          return g;
        });
    for (const auto [slot, g] : matches) {
      gt_index[pool_.indices[slot]] = truth_.rows[g];
      overlap[pool_.indices[slot]] = iou(pool_.candidates.get(slot).box, truth_.boxes.get(g));
    }
  }

 private:
  // One box against every slot, or one slot against every box: the same search either way.
  struct Pairs {
    bool over_boxes = false;
    int fixed;
  };

  int k_of(int g) const {
    const Box<V> box = truth_.boxes.repeated(g);
    Best<Real> overlaps(rule_.top_m);
    V lowest = Real(0);
    for (int64_t first = 0; first < pool_.candidates.size(); first += kWidth) {
      const Box<V> other = pool_.candidates.from(first).box;
      if (!box.meets(other).bits()) continue;  // Most pairs are apart, and need no division.
      const V overlap = iou(other, box);
      each_lane(overlap > lowest, [&](int lane) {
        overlaps.offer({.key = -overlap.raw[lane], .index = int(first) + lane});
        lowest = std::max(-overlaps.to_beat().key, Real(0));
      });
    }
    return dynamic_k(overlaps.entries, overlaps.count);
  }

  // Writes the k best of the pairs: the preferred ones by cost, then the others by cost.
  void choose_cheapest(Pairs pairs, int k, int* chosen) const {
    const DynamicK rule = rule_;
    Best<Real> best(k);
    offer_where(pairs, best, [&](const Point<V>& point, const Box<V>& box) {
      return is_preferred(rule, point, box);
    });
    if (!rule.soft_labels) {  // The others only fill the places that are left.
      chosen = best.write_indices(chosen);
      if (best.count == k) return;
      best = Best<Real>(k - best.count);
    }
    const V limit = strides_away_limit(best.to_beat().key);
    offer_where(pairs, best, [&](const Point<V>& point, const Box<V>& box) {
      return (!is_preferred(rule, point, box)) & (!(strides_away(point, box) > limit));
    });
    best.write_indices(chosen);
  }

  // Offers the cost of every pair that `test` accepts.
  template <typename Test>
  void offer_where(Pairs pairs, Best<Real>& best, Test test) const {
    const auto each_accepted = [&](auto add) {
      if (pairs.over_boxes) {
        const Point<V> point = pool_.candidates.repeated(pairs.fixed).point;
        const auto accepts = [&](const Box<V>& box) { return test(point, box); };
        each_passing(truth_.boxes, 0, truth_.boxes.size(), accepts, add);
      } else {
        const Box<V> box = truth_.boxes.repeated(pairs.fixed);
        const auto accepts = [&](const Candidate<V>& other) { return test(other.point, box); };
        each_passing(pool_.candidates, 0, pool_.candidates.size(), accepts, add);
      }
    };
    in_full_vectors<Real>(each_accepted, [&](const int* others, int count) {
      offer_costs(pairs, others, count, best);
    });
  }

  void offer_costs(Pairs pairs, const int* others, int count, Best<Real>& best) const {
    int fixed[kWidth];
    std::fill_n(fixed, kWidth, pairs.fixed);
    const int* slots = pairs.over_boxes ? fixed : others;
    const int* boxes = pairs.over_boxes ? others : fixed;
    const V logits = vector_of<Real>([&](int lane) {
      const int64_t label = scene_.label(image_, truth_.rows[boxes[lane]]);
      return scene_.pred_classes.template at<Real>(image_, pool_.indices[slots[lane]], label);
    });
    const V costs = pair_cost<Real>(rule_, pool_.candidates.gathered(slots),
                                    truth_.boxes.gathered(boxes), logits);
    for (int lane = 0; lane < count; ++lane) {
      best.offer({.key = costs.raw[lane], .index = others[lane]});
    }
  }

  const Scene& scene_;
  const DynamicK& rule_;
  int64_t image_;
  const Truth<Box, Real>& truth_;
  Pool<Real> pool_;
};

template <typename Real>
void run(const Scene& scene, const DynamicK& rule) {
  const Points<Real> grid(scene, Real(rule.radius));
  each_image<Box, Real>(scene, [&](int64_t image, const auto& truth, int64_t* rows, Real* ious) {
    ImageAssigner<Real>(scene, rule, image, grid, truth).write(rows, ious);
  });
}

}  // namespace
}  // namespace fracconv::FRACCONV_ISA

template <>
void fracconv::dynamic_k_assign<fracconv::FRACCONV_ISA::kTarget>(const Scene& scene,
                                                                 const DynamicK& rule, Context&) {
  scene.in_double ? FRACCONV_ISA::run<double>(scene, rule) : FRACCONV_ISA::run<float>(scene, rule);
}
