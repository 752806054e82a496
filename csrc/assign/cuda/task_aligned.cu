// Task-aligned assignment on a GPU: four launches, whatever the sizes.
//
//   prepare  a thread per prediction   the bounds of each run of points
//   claim    a block per box           its top_k candidates
//   resolve  a thread per prediction   its box and its fit; a warp settles each contested one
//   finish   a block per box           its best keep_k positives, and their targets
//
// A run is a block's worth of consecutive points. Heads list their points row by row, so a run lies
// close together, and a box skips most runs by their bounds. Memory is 12 bytes a prediction.
#include "assign/cuda/claims.cuh"
#include "assign/task_aligned.h"

namespace fracconv {
namespace {

template <typename Real>
struct Workspace {
  Box<Real>* runs;  // The whole batch shares them.
  // (image, prediction) arrays. Once resolved, a claimant is a row or -1, and a row has its fit.
  int* claimants;
  Fit<Real>* fits;
};

template <typename Real>
struct PrepareMemory {
  Box<Real> warps[kThreads / kWarp];
};

template <template <typename> class Shape, typename Real>
__global__ void __launch_bounds__(kThreads, 2)
    aligned_prepare_kernel(Scene scene, TaskAligned, Workspace<Real> work) {
  auto& shared = *shared_memory<PrepareMemory<Real>>();
  const PredictionThread self(scene);
  check_truth<Shape, Real>(scene, self);
  if (self.exists) work.claimants[self.flat] = kUnclaimed;
  if (self.image > 0) return;

  Box<Real> run = Box<Real>::nothing();
  if (self.exists) run = run.joined(reach_of(Point<Real>::read(scene, self.index), Real(0)));
  for (int distance = 1; distance < kWarp; distance *= 2) {
    run = run.joined({.x1 = __shfl_xor_sync(kAllLanes, run.x1, distance),
                      .y1 = __shfl_xor_sync(kAllLanes, run.y1, distance),
                      .x2 = __shfl_xor_sync(kAllLanes, run.x2, distance),
                      .y2 = __shfl_xor_sync(kAllLanes, run.y2, distance)});
  }
  if (threadIdx.x % kWarp == 0) shared.warps[threadIdx.x / kWarp] = run;
  __syncthreads();
  if (threadIdx.x > 0) return;
  for (const Box<Real>& warp : shared.warps) run = run.joined(warp);
  work.runs[self.first / kThreads] = run;
}

// The whole block calls `body(index, exists)` for each run that meets `bounds`, a point to a
// thread.
template <typename Real, typename Body>
__device__ __forceinline__ void each_run(const Scene& scene, const Workspace<Real>& work,
                                         const Box<Real>& bounds, Body body) {
  for (int first = 0; first < scene.predictions; first += kThreads) {
    const int index = first + threadIdx.x;
    if (work.runs[first / kThreads].meets(bounds)) body(index, index < scene.predictions);
  }
}

template <template <typename> class Shape, typename Real>
__device__ __forceinline__ Fit<Real> fit_to_box(const Scene& scene, const TaskAligned& options,
                                                int64_t image, int index, const Shape<Real>& box,
                                                int64_t label) {
  const Real score = scene.pred_classes.at<Real>(image, index, label);
  assert(!is_bad_score(score) && "cls_scores must be from 0 to 1: pass the sigmoid of the logits");
  return fit_of<Real>(options, Shape<Real>::read(scene.pred_boxes, image, index), box, score);
}

template <template <typename> class Shape, typename Real>
__global__ void __launch_bounds__(kThreads, 2)
    aligned_claim_kernel(Scene scene, TaskAligned options, Workspace<Real> work) {
  const BoxBlock self(scene);
  if (self.label < 0) return;
  const Shape<Real> box = Shape<Real>::read(scene.gt_boxes, self.image, self.row);
  const Shape<Real> region = region_of(box, Real(options.min_side));
  Selection<Real> selection(options.top_k);
  each_run(scene, work, bounds_of(region), [&](int index, bool exists) {
    Ranked<Real> entry = Ranked<Real>::last();
    if (exists && region.contains(Point<Real>::read(scene, index))) {
      const Fit<Real> fit = fit_to_box(scene, options, self.image, index, box, self.label);
      if (fit.log_metric > kLogOfZero) entry = {.key = -fit.log_metric, .index = index};
    }
    selection.offer(entry);
  });
  selection.settle();
  claim(selection, self, work.claimants);
}

// In float64 it needs more registers than two blocks to a multiprocessor would leave it.
template <template <typename> class Shape, typename Real>
__global__ void __launch_bounds__(kThreads, sizeof(Real) == 4 ? 2 : 1)
    aligned_resolve_kernel(Scene scene, TaskAligned options, Workspace<Real> work) {
  const PredictionThread self(scene);
  const int owner = settle_claims(self, work.claimants, [&](int index) {
    const Point<Real> point = Point<Real>::read(scene, index);
    const auto by_overlap = [&](int row, int64_t label) {
      const Shape<Real> box = Shape<Real>::read(scene.gt_boxes, self.image, row);
      if (!region_of(box, Real(options.min_side)).contains(point)) return Ranked<Real>::last();
      const Fit<Real> fit = fit_to_box(scene, options, self.image, index, box, label);
      return Ranked<Real>{.key = -fit.overlap, .index = row};
    };
    return best_of_boxes(scene, self.image, Ranked<Real>::last(), by_overlap).index;
  });
  if (!self.exists) return;
  // All start as background. The last kernel writes the positives that stay.
  scene.gt_index[self.flat] = -1;
  static_cast<Real*>(scene.values)[self.flat] = 0;
  work.claimants[self.flat] = owner;
  if (owner < 0) return;
  const Shape<Real> box = Shape<Real>::read(scene.gt_boxes, self.image, owner);
  work.fits[self.flat] =
      fit_to_box(scene, options, self.image, self.index, box, scene.label(self.image, owner));
}

template <template <typename> class Shape, typename Real>
__global__ void __launch_bounds__(kThreads, 2)
    aligned_finish_kernel(Scene scene, TaskAligned options, Workspace<Real> work) {
  const BoxBlock self(scene);
  if (self.label < 0) return;
  const Box<Real> bounds = bounds_of(
      region_of(Shape<Real>::read(scene.gt_boxes, self.image, self.row), Real(options.min_side)));
  const Fit<Real>* fits = work.fits + self.start;
  const auto by_metric = [&](int index) {
    return Ranked<Real>{.key = -fits[index].log_metric, .index = index};
  };
  Ranked<Real> last_kept = Ranked<Real>::last();
  const auto is_kept = [&](int index, bool exists) {
    return exists && work.claimants[self.start + index] == self.row &&
           !(last_kept < by_metric(index));
  };

  Selection<Real> selection(larger(options.keep_k, 1));
  each_run(scene, work, bounds, [&](int index, bool exists) {
    selection.offer(is_kept(index, exists) ? by_metric(index) : Ranked<Real>::last());
  });
  selection.settle();
  if (selection.count() == 0) return;
  if (options.keep_k > 0) last_kept = selection.to_beat();
  const Real best_log_metric = -selection.best()[0].key;

  selection.restart(1);
  each_run(scene, work, bounds, [&](int index, bool exists) {
    selection.offer(is_kept(index, exists)
                        ? Ranked<Real>{.key = -fits[index].overlap, .index = index}
                        : Ranked<Real>::last());
  });
  selection.settle();
  const Fit<Real> best{.overlap = -selection.best()[0].key, .log_metric = best_log_metric};

  each_run(scene, work, bounds, [&](int index, bool exists) {
    if (!is_kept(index, exists)) return;
    scene.gt_index[self.start + index] = self.row;
    static_cast<Real*>(scene.values)[self.start + index] =
        target_of(options, fits[index].log_metric, best);
  });
}

template <template <typename> class Shape, typename Real>
void run(const Scene& scene, const TaskAligned& options, Context& context) {
  const int64_t count = scene.batch * scene.predictions;
  Workspace<Real> work;
  allocate_together(context, [&](auto carve) {
    carve(work.runs, ceil_div(scene.predictions, kThreads));
    carve(work.claimants, count), carve(work.fits, count);
  });
  const auto start = [&](auto kernel, int64_t blocks, int64_t shared_bytes) {
    launch(kernel, {.blocks = blocks, .threads = kThreads, .shared_bytes = shared_bytes}, context,
           scene, options, work);
  };
  const int64_t per_prediction = PredictionThread::blocks(scene), per_box = BoxBlock::blocks(scene);
  start(aligned_prepare_kernel<Shape, Real>, per_prediction, sizeof(PrepareMemory<Real>));
  start(aligned_claim_kernel<Shape, Real>, per_box, sizeof(SelectionMemory<Real>));
  start(aligned_resolve_kernel<Shape, Real>, per_prediction, sizeof(ContestMemory));
  start(aligned_finish_kernel<Shape, Real>, per_box, sizeof(SelectionMemory<Real>));
}

template <typename Real>
void run(const Scene& scene, const TaskAligned& options, Context& context) {
  options.rotated ? run<RotatedBox, Real>(scene, options, context)
                  : run<Box, Real>(scene, options, context);
}

}  // namespace

template <>
void task_aligned_assign<Target::cuda>(const Scene& scene, const TaskAligned& options,
                                       Context& context) {
  scene.in_double ? run<double>(scene, options, context) : run<float>(scene, options, context);
}

}  // namespace fracconv
