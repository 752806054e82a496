// Task-aligned assignment on the CPU.
//
// A box looks only at the points in its region, and reads their predicted boxes and one score each
// in place. So time follows the boxes' areas, not boxes x predictions, and the classes cost
// nothing.
#include "assign/task_aligned.h"

#include <atomic>
#include <numeric>

#include "assign/cpu/claims.h"

namespace fracconv::FRACCONV_ISA {

template <typename Real>
FRACCONV_INLINE Vec<Real> atan(Vec<Real> x) {
  using V = Vec<Real>;
  if constexpr (sizeof(Real) == 8) {
    return vector_of<Real>([&](int lane) { return std::atan(x.raw[lane]); });
  } else {
    // Measured from the nearest multiple of pi / 4, the tangent is at most tan(pi / 8). There, the
    // ninth term of Taylor's series is below 2e-8.
    constexpr float kTanOfEighth = 0.41421356f;
    const V size = fabs(x);
    const auto steep = size > V(1 / kTanOfEighth), middling = size > V(kTanOfEighth);
    const V rest = choose(steep, V(-1), choose(middling, size - V(1), size)) /
                   choose(steep, size, choose(middling, size + V(1), V(1)));
    V series = 0.f;
#pragma GCC unroll 8
    for (int n = 15; n >= 1; n -= 2) series = V(1.f / n) - series * (rest * rest);
    const V start = choose(steep, V(float(kPi / 2)), choose(middling, V(float(kPi / 4)), V(0)));
    return choose(x < V(0), -(start + series * rest), start + series * rest);
  }
}

namespace {

template <template <typename> class Shape, typename Real>
class ImageAssigner {
  using V = Vec<Real>;

 public:
  ImageAssigner(const Scene& scene, int64_t image, const TaskAligned& options,
                const Points<Real>& grid, std::atomic<bool>& saw_bad_score)
      : scene_(scene),
        options_(options),
        image_(image),
        grid_(grid),
        outputs_(scene, image),
        truth_(scene, image),
        regions_(truth_.boxes.size()),
        claims_(regions_.size(), options.top_k),
        saw_bad_score_(saw_bad_score) {
    for (int64_t g = 0; g < regions_.size(); ++g) {
      regions_.set(g, region_of(truth_.boxes.get(g), Real(options.min_side)));
    }
  }

  static void run(std::deque<ImageAssigner>& jobs) {
    using Job = ImageAssigner;
    const Scene& scene = jobs[0].scene_;
    const auto boxes_of = [](const Job& job) { return job.regions_.size(); };
    each_item(
        jobs, 1, [&](const Job&) { return int64_t{scene.predictions}; },
        [](Job& job, int64_t begin, int64_t end) { job.outputs_.mark_background(begin, end); });
    each_item(jobs, kBoxCost, boxes_of, [](Job& job, int64_t begin, int64_t end) {
      for (int g = int(begin); g < end; ++g) job.claim(g, job.claims_.of(g));
    });
    each_job(jobs, kMatchCost * scene.boxes,
             [&](Job& job) { job.claims_.gather(scene.predictions); });
    each_item(
        jobs, kBoxCost / 2 + scene.boxes, [](const Job& job) { return job.claims_.contests(); },
        [](Job& job, int64_t begin, int64_t end) {
          job.claims_.settle(begin, end, [&](int a) { return job.best_box(a); });
        });
    each_job(jobs, kMatchCost * scene.boxes, [](Job& job) { job.group_by_box(); });
    each_item(jobs, kBoxCost, boxes_of, [](Job& job, int64_t begin, int64_t end) {
      for (int g = int(begin); g < end; ++g) job.finish(g);
    });
  }

 private:
  void group_by_box() {
    starts_.resize(regions_.size() + 1);
    positives_.resize(claims_.matches.size()), fits_.resize(claims_.matches.size());
    for (const Match match : claims_.matches) ++starts_[match.box];
    std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
    for (const Match match : claims_.matches) positives_[--starts_[match.box]] = match.prediction;
  }

  void claim(int g, int* claims) const {
    const Shape<V> region = regions_.repeated(g);
    const auto each_candidate = [&](auto add) {
      const auto test = [&](const Point<V>& point) { return region.contains(point); };
      grid_.find(bounds_of(region), test, add);
    };
    Best<Real> best(options_.top_k);
    in_full_vectors<Real>(each_candidate, [&](const int* indices, int count) {
      const V log_metric = fits_to_box(g, indices, count).log_metric;
      const V lowest = std::max(-best.to_beat().key, Real(kLogOfZero));
      // Indices ascend, so a metric that only equals the lowest one kept has lost the tie.
      each_lane((log_metric > lowest) & first_lanes<Real>(count), [&](int lane) {
        best.offer({.key = -log_metric.raw[lane], .index = indices[lane]});
      });
    });
    best.write_indices(claims);
  }

  // The box that prediction `a` overlaps most, of those that it is a candidate of.
  int best_box(int a) const {
    const Point<V> point = grid_.points.repeated(a);
    const Shape<Real> own = Shape<Real>::read(scene_.pred_boxes, image_, a);
    const auto each_box = [&](auto add) {
      const auto test = [&](const Shape<V>& region) { return region.contains(point); };
      each_passing(regions_, 0, regions_.size(), test, add);
    };
    Best<Real> best(1);
    in_full_vectors<Real>(each_box, [&](const int* boxes, int count) {
      const auto predicted = in_lanes<Shape, Real>(count, [&](int) { return own; });
      const V scores = scores_of(count, [&](int lane) { return score(a, label_of(boxes[lane])); });
      const V overlap = fit(predicted, truth_.boxes.gathered(boxes), scores).overlap;
      for (int lane = 0; lane < count; ++lane) {
        best.offer({.key = -overlap.raw[lane], .index = boxes[lane]});
      }
    });
    return best.entries[0].index;
  }

  // Cuts a box's positives to its best keep_k, and writes them out.
  void finish(int g) {
    const int count = starts_[g + 1] - starts_[g];
    if (count == 0) return;
    const int* positives = &positives_[starts_[g]];
    Fit<Real>* fits = &fits_[starts_[g]];
    for (int first = 0; first < count; first += kLanes<Real>) {
      const int lanes = std::min(count - first, kLanes<Real>);
      const Fit<V> some = fits_to_box(g, positives + first, lanes);
      for (int lane = 0; lane < lanes; ++lane) {
        fits[first + lane] = {.overlap = some.overlap.raw[lane],
                              .log_metric = some.log_metric.raw[lane]};
      }
    }
    const auto rank = [&](int i) {
      return Ranked<Real>{.key = -fits[i].log_metric, .index = positives[i]};
    };
    Best<Real> ranking(std::max(options_.keep_k, 1));
    for (int i = 0; i < count; ++i) ranking.offer(rank(i));
    const Ranked<Real> last_kept = options_.keep_k ? ranking.to_beat() : Ranked<Real>::last();

    Fit<Real> best{.overlap = 0, .log_metric = -ranking.entries[0].key};
    for (int i = 0; i < count; ++i) {
      if (!(last_kept < rank(i))) best.overlap = std::max(best.overlap, fits[i].overlap);
    }
    for (int i = 0; i < count; ++i) {
      if (last_kept < rank(i)) continue;
      outputs_.gt_index[positives[i]] = truth_.rows[g];
      outputs_.values[positives[i]] = target_of(options_, fits[i].log_metric, best);
    }
  }

  Fit<V> fits_to_box(int g, const int* indices, int count) const {
    const int64_t label = label_of(g);
    const V scores = scores_of(count, [&](int lane) { return score(indices[lane], label); });
    const auto predicted = in_lanes<Shape, Real>(count, [&](int lane) FRACCONV_LAMBDA {
      return Shape<Real>::read(scene_.pred_boxes, image_, indices[lane]);
    });
    return fit(predicted, truth_.boxes.repeated(g), scores);
  }

  Fit<V> fit(const Shape<V>& predicted, const Shape<V>& boxes, V scores) const {
    if (is_bad_score(scores).bits()) saw_bad_score_.store(true, std::memory_order_relaxed);
    return fit_of<Real>(options_, predicted, boxes, scores);
  }

  int64_t label_of(int g) const { return scene_.label(image_, truth_.rows[g]); }
  FRACCONV_INLINE Real score(int a, int64_t label) const {
    return scene_.pred_classes.template at<Real>(image_, a, label);
  }
  template <typename Score>
  static FRACCONV_INLINE V scores_of(int count, Score score) {
    Real lanes[kLanes<Real>] = {};
    for (int lane = 0; lane < count; ++lane) lanes[lane] = score(lane);
    return load(lanes);
  }

  const Scene& scene_;
  const TaskAligned& options_;
  int64_t image_;
  const Points<Real>& grid_;
  Outputs<Real> outputs_;
  Truth<Shape, Real> truth_;
  Columns<Shape, Real> regions_;
  Claims claims_;
  // The positives of box g, and their fits, are at [starts_[g], starts_[g + 1]).
  std::vector<int> starts_, positives_;
  std::vector<Fit<Real>> fits_;
  std::atomic<bool>& saw_bad_score_;
};

template <template <typename> class Shape, typename Real>
void run(const Scene& scene, const TaskAligned& options) {
  Truth<Shape, Real>::check(scene);
  const Points<Real> grid(scene, 0);
  std::atomic<bool> saw_bad_score = false;
  run_jobs<ImageAssigner<Shape, Real>>(scene, options, grid, saw_bad_score);
  if (saw_bad_score) {
    throw std::invalid_argument("cls_scores must be from 0 to 1: pass the sigmoid of the logits");
  }
}

template <typename Real>
void run(const Scene& scene, const TaskAligned& options) {
  options.rotated ? run<RotatedBox, Real>(scene, options) : run<Box, Real>(scene, options);
}

}  // namespace
}  // namespace fracconv::FRACCONV_ISA

template <>
void fracconv::task_aligned_assign<fracconv::FRACCONV_ISA::kTarget>(const Scene& scene,
                                                                    const TaskAligned& options,
                                                                    Context&) {
  scene.in_double ? FRACCONV_ISA::run<double>(scene, options)
                  : FRACCONV_ISA::run<float>(scene, options);
}
