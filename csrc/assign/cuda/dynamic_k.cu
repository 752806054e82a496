// Dynamic-k assignment on a GPU: four launches, six with the pre-filter, whatever the sizes.
//
//   survey   a thread per prediction   pool membership, class sums
//   filter   a block per image         the most confident predictions     (pre-filter only)
//   rescue   a block per box           members that come back             (pre-filter only)
//   gather   a thread per prediction   the pool, packed
//   claim    a block per box           top IoUs, then the k cheapest
//   resolve  a thread per prediction   the outputs; a warp settles each contested prediction
//
// The work is boxes x predictions comparisons, but costs are taken only for pairs that can win.
// Memory is about 50 bytes a prediction.
#include "assign/cuda/dynamic_k_pool.cuh"

namespace fracconv {
namespace {

// A prediction's logits are shared out among up to a warp of threads, at about this many each, so
// that summing across the threads is a small part of the work. Chosen by that reasoning, not timed.
constexpr int kLogitsPerThread = 12;

// Pairs are searched in two rounds: the preferred ones, then the others within `limit` strides.
template <typename Real>
__device__ __forceinline__ bool is_in_round(int round, const DynamicK& rule,
                                            const Point<Real>& point, const Box<Real>& box,
                                            Real limit) {
  const bool preferred = is_preferred(rule, point, box);
  return round == 0 ? preferred : !preferred && !(strides_away(point, box) > limit);
}

template <typename Real>
__global__ void __launch_bounds__(kThreads, 2)
    assign_claim_kernel(Scene scene, DynamicK rule, Workspace<Real> work) {
  const BoxBlock self(scene);
  if (self.label < 0) return;
  const Box<Real> box = Box<Real>::read(scene.gt_boxes, self.image, self.row);
  const Candidate<Real>* pool = work.pool + self.start;
  const int size = work.pool_sizes[self.image];

  Selection<Real> selection(rule.top_m);
  for (int first = 0; first < size; first += kThreads) {
    const int slot = first + threadIdx.x;
    const Real overlap = slot < size ? iou(pool[slot].box, box) : 0;
    selection.offer(overlap > 0 ? Ranked<Real>{.key = -overlap, .index = slot}
                                : Ranked<Real>::last());
  }
  selection.settle();
  int wanted = dynamic_k(selection.best(), selection.count());

  // With soft labels both rounds compete in one ranking. Otherwise the second only fills the places
  // that the first has left.
  for (int round = 0; round < 2 && wanted > 0; ++round) {
    if (round == 0 || !rule.soft_labels) selection.restart(wanted);
    const Real limit = strides_away_limit(selection.to_beat().key);
    for (int first = 0; first < size; first += kThreads) {
      const int slot = first + threadIdx.x;
      Ranked<Real> entry = Ranked<Real>::last();
      if (slot < size && is_in_round(round, rule, pool[slot].point, box, limit)) {
        entry.index = work.pool_indices[self.start + slot];
        const Real logit = scene.pred_classes.at<Real>(self.image, entry.index, self.label);
        entry.key = pair_cost<Real>(rule, pool[slot], box, logit);
      }
      selection.offer(entry);
    }
    selection.settle();
    if (round == 0 && rule.soft_labels) continue;
    claim(selection, self, work.claimants);
    wanted -= selection.count();
  }
}

// The row of the cheapest of all boxes for one prediction. A whole warp calls this.
template <typename Real>
__device__ __forceinline__ int cheapest_row(const Scene& scene, const DynamicK& rule,
                                            const Workspace<Real>& work, int64_t image, int index) {
  const Candidate<Real> candidate = read_candidate(scene, work, image, index);
  Ranked<Real> best = Ranked<Real>::last();
  for (int round = 0; round < 2; ++round) {
    const Real limit = strides_away_limit(best.key);
    best = best_of_boxes(scene, image, best, [&](int row, int64_t label) {
      const Box<Real> box = Box<Real>::read(scene.gt_boxes, image, row);
      if (!is_in_round(round, rule, candidate.point, box, limit)) return Ranked<Real>::last();
      const Real logit = scene.pred_classes.at<Real>(image, index, label);
      return Ranked<Real>{.key = pair_cost<Real>(rule, candidate, box, logit), .index = row};
    });
    if (!rule.soft_labels && best < Ranked<Real>::last()) break;
  }
  return best.index;
}

template <typename Real>
__global__ void __launch_bounds__(kThreads, 2)
    assign_resolve_kernel(Scene scene, DynamicK rule, Workspace<Real> work) {
  const PredictionThread self(scene);
  const int row = settle_claims(self, work.claimants, [&](int index) {
    return cheapest_row(scene, rule, work, self.image, index);
  });
  if (!self.exists) return;
  scene.gt_index[self.flat] = row;
  static_cast<Real*>(scene.values)[self.flat] =
      row < 0 ? 0
              : iou(Box<Real>::read(scene.pred_boxes, self.image, self.index),
                    Box<Real>::read(scene.gt_boxes, self.image, row));
}

template <typename Real>
void run(const Scene& scene, const DynamicK& rule, Context& context) {
  const int64_t count = scene.batch * scene.predictions;
  Workspace<Real> work;
  allocate_together(context, [&](auto carve) {
    carve(work.flags, count), carve(work.rescued, count), carve(work.scores, count);
    carve(work.class_sums, count), carve(work.claimants, count);
    carve(work.pool_sizes, scene.batch), carve(work.pool_indices, count), carve(work.pool, count);
  });
  const auto start = [&](auto kernel, int64_t blocks, int threads, int64_t shared_bytes,
                         auto... more) {
    launch(kernel, {.blocks = blocks, .threads = threads, .shared_bytes = shared_bytes}, context,
           scene, rule, work, more...);
  };
  const int64_t per_prediction = PredictionThread::blocks(scene), per_box = BoxBlock::blocks(scene);
  const int group = next_power_of_two(ceil_div(scene.classes, kLogitsPerThread), kWarp);
  start(assign_survey_kernel<Real>, per_prediction, kThreads, sizeof(SurveyMemory<Real>), group);
  if (rule.keep >= 0) {
    start(assign_filter_kernel<Real>, scene.batch, kFilterThreads, sizeof(FilterMemory));
    start(assign_rescue_kernel<Real>, per_box, kThreads, 0);
  }
  start(assign_gather_kernel<Real>, per_prediction, kThreads, 0);
  start(assign_claim_kernel<Real>, per_box, kThreads, sizeof(SelectionMemory<Real>));
  start(assign_resolve_kernel<Real>, per_prediction, kThreads, sizeof(ContestMemory));
}

}  // namespace

template <>
void dynamic_k_assign<Target::cuda>(const Scene& scene, const DynamicK& rule, Context& context) {
  scene.in_double ? run<double>(scene, rule, context) : run<float>(scene, rule, context);
}

}  // namespace fracconv
