// Dynamic-k assignment on the CPU.
//
// Each box sweeps the nearby parts of the pool with SIMD, for its top IoUs and for its preferred
// pairs. Costs, which need logarithms, are taken only for pairs that can win. Memory is a few
// numbers per prediction, and top_m per box.
#include <optional>

#include "assign/cpu/claims.h"
#include "assign/cpu/dynamic_k_pool.h"

namespace fracconv::FRACCONV_ISA {
namespace {

template <typename Real>
class ImageAssigner {
  using V = Vec<Real>;
  static constexpr int kWidth = kLanes<Real>;

 public:
  ImageAssigner(const Scene& scene, int64_t image, const DynamicK& rule, const Points<Real>& grid)
      : scene_(scene),
        rule_(rule),
        image_(image),
        grid_(grid),
        outputs_(scene, image),
        truth_(scene, image),
        finder_(scene, rule, image, grid, truth_),
        claims_(truth_.boxes.size(), rule.top_m) {}

  static void run(std::deque<ImageAssigner>& jobs) {
    using Job = ImageAssigner;
    constexpr int64_t kRun = Points<Real>::kRun;
    const Scene& scene = jobs[0].scene_;
    const int64_t reading = jobs[0].rule_.keep >= 0 ? kReadCost + scene.classes / 4 : 1;
    each_item(
        jobs, kRun * reading + kReadCost * scene.boxes,
        [](const Job& job) { return job.grid_.runs.size(); },
        [&](Job& job, int64_t begin, int64_t end) {
          job.outputs_.mark_background(begin * kRun,
                                       std::min<int64_t>(end * kRun, scene.predictions));
          job.finder_.mark(begin, end);
        });
    each_job(jobs, scene.predictions, [](Job& job) { job.pool_.emplace(job.finder_.list()); });
    each_item(
        jobs, kWidth * kReadCost * (scene.classes + 4) / 2,
        [](const Job& job) { return job.pool_->bounds.size(); },
        [&](Job& job, int64_t begin, int64_t end) {
          for (int64_t vector = begin; vector < end; ++vector)
            job.pool_->fill(vector, scene, job.rule_, job.image_, job.grid_);
        });
    each_item(
        jobs, 2 * kBoxCost, [](const Job& job) { return job.truth_.boxes.size(); },
        [](Job& job, int64_t begin, int64_t end) {
          for (int g = int(begin); g < end; ++g)
            job.choose_cheapest({.fixed = g}, job.k_of(g), job.claims_.of(g));
        });
    each_job(jobs, kMatchCost * scene.boxes,
             [](Job& job) { job.claims_.gather(job.pool_->candidates.size()); });
    each_item(
        jobs, kBoxCost / 2 + scene.boxes, [](const Job& job) { return job.claims_.contests(); },
        [](Job& job, int64_t begin, int64_t end) {
          job.claims_.settle(begin, end, [&](int slot) {
            int g = 0;
            job.choose_cheapest({.over_boxes = true, .fixed = slot}, 1, &g);
            return g;
          });
        });
    each_job(jobs, kMatchCost * scene.boxes, [](Job& job) { job.write(); });
  }

 private:
  // One box against every slot, or one slot against every box: the same search either way.
  struct Pairs {
    bool over_boxes = false;
    int fixed;
  };

  void write() const {
    for (const auto [slot, g] : claims_.matches) {
      const int a = pool_->indices[slot];
      outputs_.gt_index[a] = truth_.rows[g];
      outputs_.values[a] = iou(pool_->candidates.get(slot).box, truth_.boxes.get(g));
    }
  }

  static FRACCONV_INLINE auto may_overlap(const SlotBounds<V>& bounds, const Box<V>& box) {
    return box.meets(bounds.boxes);
  }

  int k_of(int g) const {
    const Box<V> box = truth_.boxes.repeated(g);
    Highest<Real> overlaps(rule_.top_m);
    const auto nearby = [&](const SlotBounds<V>& bounds) { return may_overlap(bounds, box); };
    each_passing(pool_->bounds, 0, pool_->bounds.size(), nearby, [&](int vector) {
      overlaps.offer(iou(pool_->candidates.from(vector * kWidth).box, box));
    });
    Ranked<Real> best[kMaxRanked];
    for (int i = 0; i < rule_.top_m; ++i) best[i].key = -overlaps[i];
    return dynamic_k(best, rule_.top_m);
  }

  // Writes the k best of the pairs: the preferred ones by cost, then the others by cost.
  void choose_cheapest(Pairs pairs, int k, int* chosen) const {
    const DynamicK rule = rule_;
    Best<Real> best(k);
    const auto within = [](Real strides) {
      return [=](const SlotBounds<V>& bounds, const Box<V>& box) {
        return bounds.may_be_within(strides, box);
      };
    };
    const auto preferred = [&](const Candidate<V>& slot, const Box<V>& box)
                               FRACCONV_LAMBDA { return is_preferred(rule, slot.point, box); };
    offer_where(pairs, best, within(rule.soft_labels ? kFreeStrides : Real(rule.radius)),
                preferred);
    if (rule.soft_labels) {
      const Real limit = strides_away_limit(best.to_beat().key);
      offer_where(pairs, best, within(limit), [&](const Candidate<V>& slot, const Box<V>& box) {
        return (!preferred(slot, box)) & (!(strides_away(slot.point, box) > V(limit)));
      });
    } else if (best.count < k) {  // The others only fill the places that are left.
      chosen = best.write_indices(chosen);
      best = Best<Real>(k - best.count);
      offer_where(pairs, best, may_overlap, [&](const Candidate<V>& slot, const Box<V>& box) {
        return (!preferred(slot, box)) & box.meets(slot.box);
      });
      // The IoU's term alone makes a pair that is apart this dear. The other terms are not
      // negative, but for their rounding.
      const Real least = -kIouWeight * log(Real(rule.iou_floor)) - 1 - kSlack * scene_.classes;
      if (!(best.to_beat().key < least)) {
        offer_where(pairs, best, within(INFINITY),
                    [&](const Candidate<V>& slot, const Box<V>& box) {
                      return (!preferred(slot, box)) & (!box.meets(slot.box));
                    });
      }
    }
    best.write_indices(chosen);
  }

  // Offers the cost of every pair that `test` accepts. It accepts none where `nearby` fails.
  template <typename Nearby, typename Test>
  void offer_where(Pairs pairs, Best<Real>& best, Nearby nearby, Test test) const {
    const auto& slots = pool_->candidates;
    const auto each_accepted = [&](auto add) {
      if (pairs.over_boxes) {
        const Candidate<V> slot = slots.repeated(pairs.fixed);
        const auto accepts = [&](const Box<V>& box) { return test(slot, box); };
        return each_passing(truth_.boxes, 0, truth_.boxes.size(), accepts, add);
      }
      const Box<V> box = truth_.boxes.repeated(pairs.fixed);
      const auto is_nearby = [&](const SlotBounds<V>& bounds) { return nearby(bounds, box); };
      const auto accepts = [&](const Candidate<V>& slot) { return test(slot, box); };
      each_passing(pool_->bounds, 0, pool_->bounds.size(), is_nearby, [&](int64_t vector) {
        each_passing(slots, vector * kWidth, std::min((vector + 1) * kWidth, slots.size()), accepts,
                     add);
      });
    };
    in_full_vectors<Real>(each_accepted, [&](const int* others, int count) {
      offer_costs(pairs, others, count, best);
    });
  }

  void offer_costs(Pairs pairs, const int* others, int count, Best<Real>& best) const {
    const auto [over_boxes, fixed] = pairs;
    const View& classes = scene_.pred_classes;
    const auto label_of = [&](int g) { return scene_.label(image_, truth_.rows[g]); };
    V logits;
    with_dtype(classes.dtype, [&, fixed = fixed, over_boxes = over_boxes](auto element) {
      const auto at = [&](int slot, int64_t label) FRACCONV_LAMBDA {
        return static_cast<const decltype(element)*>(classes.data) + image_ * classes.strides[0] +
               pool_->indices[slot] * classes.strides[1] + label * classes.strides[2];
      };
      logits = over_boxes ? gather<Real>([&](int lane) FRACCONV_LAMBDA {
        return at(fixed, label_of(others[lane]));
      })
                          : gather<Real>([&](int lane) FRACCONV_LAMBDA {
                              return at(others[lane], label_of(fixed));
                            });
    });
    const auto& slots = pool_->candidates;
    const V costs = pair_cost<Real>(
        rule_, over_boxes ? slots.repeated(fixed) : slots.gathered(others),
        over_boxes ? truth_.boxes.gathered(others) : truth_.boxes.repeated(fixed), logits);
    best.offer_all(costs, others, count);
  }

  const Scene& scene_;
  const DynamicK& rule_;
  int64_t image_;
  const Points<Real>& grid_;
  Outputs<Real> outputs_;
  Truth<Box, Real> truth_;
  MemberFinder<Real> finder_;
  std::optional<Pool<Real>> pool_;
  Claims claims_;
};

template <typename Real>
void run(const Scene& scene, const DynamicK& rule) {
  Truth<Box, Real>::check(scene);
  const Points<Real> grid(scene, Real(rule.radius));
  run_jobs<ImageAssigner<Real>>(scene, rule, grid);
}

}  // namespace
}  // namespace fracconv::FRACCONV_ISA

template <>
void fracconv::dynamic_k_assign<fracconv::FRACCONV_ISA::kTarget>(const Scene& scene,
                                                                 const DynamicK& rule, Context&) {
  scene.in_double ? FRACCONV_ISA::run<double>(scene, rule) : FRACCONV_ISA::run<float>(scene, rule);
}
