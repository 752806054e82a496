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
// Memory is about 50 bytes a prediction. Atomics are on integers, and no result depends on their
// order. Nothing is read back by the host.
#undef NDEBUG  // The assertions report the caller's bad labels, in every build.
#include "assign/cuda/pool.cuh"

namespace fracconv {
namespace {

constexpr int kContested = -1;  // In Workspace::claimants, beside 0 for none and row + 1.

template <typename Real>
struct SelectionMemory {
  Ranked<Real> entries[2 * kThreads];
  Ranked<Real> best[kMaxTopM];
  int count;
};

// The best `capacity` of what a block's threads offer. Offers that beat the last known bound pile
// up in shared memory, and are ranked only when the pile could overflow.
template <typename Real>
class Selection {
 public:
  __device__ __forceinline__ explicit Selection(int capacity) { restart(capacity); }

  __device__ __forceinline__ void restart(int capacity) {
    capacity_ = capacity, count_ = 0, to_beat_ = Ranked<Real>::last();
    if (threadIdx.x == 0) memory().count = 0;
    __syncthreads();
  }

  // The whole block calls this. A thread with nothing to offer passes Ranked::last().
  __device__ __forceinline__ void offer(Ranked<Real> entry) {
    const bool accepted = entry < to_beat_;
    if (accepted) memory().entries[atomicAdd(&memory().count, 1)] = entry;
    count_ += __syncthreads_count(accepted);
    if (count_ > kThreads) settle();
  }

  // Afterwards best() holds count() entries, in order.
  __device__ __forceinline__ void settle() {
    auto& shared = memory();
    for (int mine = threadIdx.x; mine < count_; mine += kThreads) {
      const Ranked<Real> entry = shared.entries[mine];
      int rank = 0;
      for (int other = 0; other < count_ && rank < capacity_; ++other) {
        rank += shared.entries[other] < entry;
      }
      if (rank < capacity_) shared.best[rank] = entry;
    }
    __syncthreads();
    count_ = smaller(count_, capacity_);
    if (int(threadIdx.x) < count_) shared.entries[threadIdx.x] = shared.best[threadIdx.x];
    if (threadIdx.x == 0) shared.count = count_;
    if (count_ == capacity_) to_beat_ = shared.best[count_ - 1];
    __syncthreads();
  }

  __device__ __forceinline__ const Ranked<Real>* best() const { return memory().best; }
  __device__ __forceinline__ int count() const { return count_; }
  __device__ __forceinline__ Real key_to_beat() const { return to_beat_.key; }

 private:
  __device__ __forceinline__ static SelectionMemory<Real>& memory() {
    return *shared_memory<SelectionMemory<Real>>();
  }
  int capacity_, count_;
  Ranked<Real> to_beat_;
};

// Round 0 takes the favourites, round 1 the others that are not too far away to win.
template <typename Real>
__device__ __forceinline__ bool is_in_round(int round, Rule rule, const Point<Real>& point,
                                            const Box<Real>& box, Real limit) {
  const bool favourite = is_favourite(rule, point, box);
  return round == 0 ? favourite : !favourite && !(strides_away(point, box) > limit);
}

template <typename Real>
__global__ void __launch_bounds__(kThreads, 2)
    assign_claim_kernel(AssignParams params, Workspace<Real> work) {
  int64_t image = blockIdx.x;
  const int row = int(pop_digit(image, params.boxes));
  const int64_t label = params.label(image, row), start = image * params.predictions;
  if (label < 0) return;
  const Box<Real> box = load_box<Real>(params.gt_boxes, image, row);
  const Candidate<Real>* pool = work.pool + start;
  const int size = work.pool_sizes[image];

  Selection<Real> selection(params.top_m);
  for (int first = 0; first < size; first += kThreads) {
    const int slot = first + threadIdx.x;
    const Real overlap = slot < size ? iou(pool[slot].box, box) : 0;
    selection.offer(overlap > 0 ? Ranked<Real>{-overlap, slot} : Ranked<Real>::last());
  }
  selection.settle();
  int wanted = dynamic_k(selection.best(), selection.count());

  const bool all_own = params.rule == Rule::rtmdet;
  for (int round = 0; round < 2 && wanted > 0; ++round) {
    if (round == 0 || !all_own) selection.restart(wanted);
    const Real limit = strides_away_limit(selection.key_to_beat());
    for (int first = 0; first < size; first += kThreads) {
      const int slot = first + threadIdx.x;
      Ranked<Real> entry = Ranked<Real>::last();
      if (slot < size && is_in_round(round, params.rule, pool[slot].point, box, limit)) {
        entry.index = work.pool_indices[start + slot];
        const Real logit = params.cls_logits.at<Real>(image, entry.index, label);
        entry.key = pair_cost<Real>(params.rule, pool[slot], box, logit);
      }
      selection.offer(entry);
    }
    selection.settle();
    if (round == 0 && all_own) continue;
    if (int(threadIdx.x) < selection.count()) {
      int* claimant = work.claimants + start + selection.best()[threadIdx.x].index;
      if (atomicCAS(claimant, 0, row + 1) != 0) atomicExch(claimant, kContested);
    }
    wanted -= selection.count();
  }
}

// The row of the best of all boxes for one prediction. A whole warp calls this, a box to a lane.
template <typename Real>
__device__ __forceinline__ int best_row(const AssignParams& params, const Workspace<Real>& work,
                                        int64_t image, int index) {
  const Candidate<Real> candidate{
      load_box<Real>(params.pred_boxes, image, index), load_point<Real>(params, index),
      load_obj<Real>(params, image, index), work.class_sums[image * params.predictions + index]};
  Ranked<Real> best = Ranked<Real>::last();
  for (int round = 0; round < 2; ++round) {
    const Real limit = strides_away_limit(best.key);
    for (int row = threadIdx.x % kWarp; row < params.boxes; row += kWarp) {
      const int64_t label = params.label(image, row);
      const Box<Real> box = load_box<Real>(params.gt_boxes, image, row);
      if (label < 0 || !is_in_round(round, params.rule, candidate.point, box, limit)) continue;
      const Real logit = params.cls_logits.at<Real>(image, index, label);
      const Ranked<Real> entry{pair_cost<Real>(params.rule, candidate, box, logit), row};
      if (entry < best) best = entry;
    }
    for (int distance = 1; distance < kWarp; distance *= 2) {
      const Ranked<Real> other{__shfl_xor_sync(kAllLanes, best.key, distance),
                               __shfl_xor_sync(kAllLanes, best.index, distance)};
      if (other < best) best = other;
    }
    if (params.rule != Rule::rtmdet && best < Ranked<Real>::last()) break;
  }
  return best.index;
}

struct ResolveMemory {
  int contested[kThreads], rows[kThreads];
  int count;
};

template <typename Real>
__global__ void __launch_bounds__(kThreads, 2)
    assign_resolve_kernel(AssignParams params, Workspace<Real> work) {
  auto& shared = *shared_memory<ResolveMemory>();
  const PredictionThread self(params);
  const int claimant = self.exists ? work.claimants[self.flat] : 0;
  if (threadIdx.x == 0) shared.count = 0;
  __syncthreads();
  if (claimant == kContested) shared.contested[atomicAdd(&shared.count, 1)] = threadIdx.x;
  __syncthreads();
  for (int entry = threadIdx.x / kWarp; entry < shared.count; entry += kThreads / kWarp) {
    const int owner = shared.contested[entry];
    const int row = best_row(params, work, self.image, self.first + owner);
    if (threadIdx.x % kWarp == 0) shared.rows[owner] = row;
  }
  __syncthreads();

  if (!self.exists) return;
  const int row = claimant == kContested ? shared.rows[threadIdx.x] : claimant - 1;
  params.gt_index[self.flat] = row;
  static_cast<Real*>(params.iou)[self.flat] =
      row < 0 ? 0
              : iou(load_box<Real>(params.pred_boxes, self.image, self.index),
                    load_box<Real>(params.gt_boxes, self.image, row));
}

template <typename Real>
void run(const AssignParams& params, Context& context) {
  const int64_t count = params.batch * params.predictions;
  const bool filters = params.keep >= 0;
  // One allocation, carved from the widest type to the narrowest so that all stay aligned.
  const int64_t bytes_each = sizeof(Candidate<Real>) + 2 * sizeof(Real) + 2 * sizeof(int) + 2;
  char* memory = context.scratch<char>(count * bytes_each + params.batch * int64_t{sizeof(int)});
  const auto carve = [&](auto*& array, int64_t length) {
    array = reinterpret_cast<std::remove_reference_t<decltype(array)>>(memory);
    memory += length * sizeof(*array);
  };
  Workspace<Real> work;
  carve(work.pool, count), carve(work.scores, count), carve(work.class_sums, count);
  carve(work.claimants, count), carve(work.pool_indices, count),
      carve(work.pool_sizes, params.batch);
  carve(work.flags, count), carve(work.rescued, count);

  const int64_t per_prediction = params.batch * ceil_div(params.predictions, kThreads);
  const int64_t per_box = params.batch * params.boxes;
  const int group = next_power_of_two(ceil_div(params.classes, 12), kWarp);
  launch(assign_survey_kernel<Real>, {per_prediction, kThreads, sizeof(SurveyMemory<Real>)},
         context, params, work, group);
  if (filters) {
    launch(assign_filter_kernel<Real>, {params.batch, kFilterThreads, sizeof(FilterMemory)},
           context, params, work);
    launch(assign_rescue_kernel<Real>, {per_box, kThreads}, context, params, work);
  }
  launch(assign_gather_kernel<Real>, {per_prediction, kThreads}, context, params, work);
  launch(assign_claim_kernel<Real>, {per_box, kThreads, sizeof(SelectionMemory<Real>)}, context,
         params, work);
  launch(assign_resolve_kernel<Real>, {per_prediction, kThreads, sizeof(ResolveMemory)}, context,
         params, work);
}

}  // namespace

template <>
void dynamic_k_assign<Target::cuda>(const AssignParams& params, Context& context) {
  params.in_double ? run<double>(params, context) : run<float>(params, context);
}

}  // namespace fracconv
