// SimAM on a GPU, forward and backward. tiling.cuh says what slabs, pieces and teams are.
//
// Both passes sweep a plane twice: for two sums, and then for the result. Each thread copies its
// packs into shared memory, all in flight at once, and sweeps them there. So memory is read once
// and written once, in one launch, as by a copy. Small slabs share a block. From Hopper on, large
// ones are cut into pieces that a cluster of blocks holds, and the blocks trade their sums once.
//
// A slab too large for that takes two launches. The first measures each piece. The second pools
// the pieces' sums and reads the pieces again, last to first, while they are still in the L2 cache.
//
// Sums are added in a fixed order, so repeated runs agree bit for bit.
#include <atomic>

#include "simam/cuda/clusters.h"
#include "simam/cuda/sums.cuh"
#include "simam/simam.h"

namespace fracconv {
namespace {

enum class Phase { whole, measure, apply };

template <typename T, int kInputs>
struct Launch {
  Tensors<T, kInputs> tensors;
  Tiling tiling;
  Phase phase;
  RealOf<T>* piece_sums;  // A PieceTable for each slab of the launch, unless the phase is whole.
  PlaneStats<RealOf<T>>* stats;
  RealOf<T> e_lambda;  // Rounded on the host: a GeForce card is 64 times slower at float64.
};

// Of the largest blocks. Two leave a thread 64 registers, which is enough for one plane in float32.
template <typename T, Packing kPacking>
constexpr int kBlocksThatFit = kPacking == Packing::channels || sizeof(T) == 8 ? 1 : 2;

// A plane's mean, as its first element and the mean of x - that. Half precision leaves float32
// enough spare bits to add the two.
template <typename T>
struct Centre {
  static constexpr bool kAdded = sizeof(T) == 2;
  RealOf<T> large, small;

  __device__ __forceinline__ static Centre at(RealOf<T> origin, RealOf<T> mean) {
    return kAdded ? Centre{origin + mean, 0} : Centre{origin, mean};
  }
  __device__ __forceinline__ RealOf<T> deviation(RealOf<T> x) const {
    return kAdded ? x - large : x - large - small;
  }
};

// The sums over the thread's planes, where `measure_round(sums)` adds those over one round of its
// share. In the measure phase they cover only its piece, and are saved. The whole block calls this.
template <typename Sums, typename T, Packing kPacking, int kInputs, typename MeasureRound>
__device__ __forceinline__ Sums plane_sums(const Launch<T, kInputs>& launch, const Seat& seat,
                                           Share<T, kPacking, kInputs>& share,
                                           MeasureRound measure_round) {
  using Real = RealOf<T>;
  const Tiling& tiling = launch.tiling;
  const Team team = tiling.team();
  const bool clustered = launch.phase == Phase::whole && tiling.pieces > 1;
  Real* exchange = reinterpret_cast<Real*>(shared_memory<Pack<T, kElementsPerPack<T, kPacking>>>() +
                                           tiling.stashed_packs(blockDim.x, kInputs));
  // No block may be written to before it has started. The wait passes while the loads are out.
  if (clustered) sync_cluster();

  Sums sums = {};
  if (launch.phase != Phase::apply) {
    do {
      share.finish_loading();
      measure_round(sums);
    } while (share.next_round());
    sums.pool(team, exchange);
  }
  if (launch.phase == Phase::whole && !clustered) return sums;

  const int64_t table_size = tiling.pieces * Sums::kCount * team.columns;
  Real* start = clustered ? exchange + team.exchange_size(blockDim.x, Sums::kAtOnce)
                          : launch.piece_sums + (seat.slab - tiling.first_slab) * table_size;
  const PieceTable<Real, Sums> table{.column = start + seat.column, .columns = team.columns};
  if (launch.phase == Phase::measure) {
    if (seat.row == 0) table.put(seat.piece, sums);
    return sums;
  }
  if (clustered) {
    // Row r of the team tells block r of the cluster.
    if (seat.row < tiling.pieces) {
      PieceTable<Real, Sums>{.column = in_block(table.column, seat.row), .columns = team.columns}
          .put(seat.piece, sums);
    }
    sync_cluster();
  }
  sums = {};
#pragma unroll 1
  for (int piece = seat.row; piece < tiling.pieces; piece += 1 << tiling.row_bits()) {
    sums.add(table.get(piece));
  }
  sums.pool(team, exchange);
  return sums;
}

template <typename T, Packing kPacking>
__global__ void __launch_bounds__(kResidentThreads, kBlocksThatFit<T, kPacking>)
    simam_forward_kernel(Launch<T, 1> launch) {
  using Real = RealOf<T>;
  constexpr int kPlanes = kPlanesPerPack<T, kPacking>;
  using Sums = Moments<Real, kPlanes>;
  const Seat seat = Seat::of(launch.tiling, launch.phase == Phase::apply);
  Share<T, kPacking, 1> share(launch.tensors, launch.tiling, seat);
  Real origin[kPlanes], mean[kPlanes];
  Centre<T> centre[kPlanes];
  share.start_loading();
  share.load_origins(origin);

  const auto find_means = [&](Sums& sums) {
    const Real each = Sums::one_in(sums.count());
#pragma unroll
    for (int p = 0; p < kPlanes; ++p) {
      mean[p] = sums.sum(p) * each;
      centre[p] = Centre<T>::at(origin[p], mean[p]);
    }
  };
  Sums moments = plane_sums<Sums>(launch, seat, share, [&](Sums& sums) {
    Sums round = {};
    round.count() = Real(share.count());
    share.sweep([&](int p, Real x) { round.sum(p) += x - origin[p]; });
    find_means(round);
    share.sweep([&](int p, Real x) {
      const Real deviation = centre[p].deviation(x);
      round.squares(p) += deviation * deviation;
    });
    sums.add(round);
  });
  if (launch.phase == Phase::measure) return;

  find_means(moments);
  Real sharpness[kPlanes];
  const Real factor = variance_factor<Real>(launch.tensors.pixels);
#pragma unroll
  for (int p = 0; p < kPlanes; ++p) {
    sharpness[p] = sharpness_of(moments.squares(p) * factor, launch.e_lambda);
    if (seat.row == 0 && seat.piece == 0 && share.exists) {
      launch.stats[share.first_plane + p] = {.mean = mean[p], .sharpness = sharpness[p]};
    }
  }
  do {
    share.finish_loading();
    share.write(
        [&](int p, Real x) { return x * Gate<Real>(centre[p].deviation(x), sharpness[p]).value; });
  } while (share.next_round());
}

template <typename T, Packing kPacking>
__global__ void __launch_bounds__(kResidentThreads, kBlocksThatFit<T, kPacking>)
    simam_backward_kernel(Launch<T, 2> launch) {
  using Real = RealOf<T>;
  constexpr int kPlanes = kPlanesPerPack<T, kPacking>;
  using Sums = Pulls<Real, kPlanes>;
  const Seat seat = Seat::of(launch.tiling, launch.phase == Phase::apply);
  Share<T, kPacking, 2> share(launch.tensors, launch.tiling, seat);
  Real origin[kPlanes], sharpness[kPlanes];
  Centre<T> centre[kPlanes];
  share.start_loading();
  share.load_origins(origin);
#pragma unroll
  for (int p = 0; p < kPlanes; ++p) {
    const auto stats = share.exists ? launch.stats[share.first_plane + p] : PlaneStats<Real>{};
    centre[p] = Centre<T>::at(origin[p], stats.mean), sharpness[p] = stats.sharpness;
  }

  Sums pulls = plane_sums<Sums>(launch, seat, share, [&](Sums& sums) {
    share.sweep([&](int p, Real x, Real grad) {
      const Real deviation = centre[p].deviation(x);
      const Real pull = pull_of(x, grad, deviation, Gate<Real>(deviation, sharpness[p]));
      sums.sum(p) += pull;
      sums.moment(p) += pull * deviation;
    });
  });
  if (launch.phase == Phase::measure) return;

  StatsGradient<Real> rest[kPlanes];
#pragma unroll
  for (int p = 0; p < kPlanes; ++p) {
    rest[p] = StatsGradient<Real>::template from<Real>(pulls.sum(p), pulls.moment(p), sharpness[p],
                                                       launch.tensors.pixels);
  }
  do {
    share.finish_loading();
    share.write([&](int p, Real x, Real grad) {
      const Real deviation = centre[p].deviation(x);
      const Gate<Real> gate(deviation, sharpness[p]);
      const Real pull = pull_of(x, grad, deviation, gate);
      return rest[p].added_to(direct_gradient(grad, pull, sharpness[p], gate), deviation);
    });
  } while (share.next_round());
}

std::atomic<bool>& clusters_allowed() {
  constexpr int kMaxDevices = 128;  // torch numbers devices with a signed byte.
  static std::atomic<bool> by_device[kMaxDevices];
  return by_device[current_device()];
}

template <typename Sums, typename T, int kInputs>
void run(void (*kernel)(Launch<T, kInputs>), int pack_width, const SimamParams& params,
         Context& context) {
  using Real = RealOf<T>;
  const Map& map = params.input;
  const Workload work{.channels_last = map.channels_last,
                      .images = map.channels_last ? map.batch : map.batch * map.channels,
                      .rows = map.channels_last ? map.pixels() : map.pixels() / pack_width,
                      .image_packs = map.channels_last ? map.channels / pack_width : 1,
                      .pack_bytes = pack_width * int{sizeof(T)},
                      .inputs = kInputs,
                      .sums = Sums::kCount,
                      .sums_at_once = Sums::kAtOnce,
                      .sum_bytes = sizeof(Real)};
  Tensors<T, kInputs> tensors{.inputs = {map.as<T>()},
                              .result = params.result.as<T>(),
                              .channels = map.channels,
                              .pixels = map.pixels()};
  if constexpr (kInputs == 2) tensors.inputs[1] = params.grad_output.as<T>();
  const auto start = [&](const Plan& plan, Phase phase, Real* piece_sums) {
    launch(kernel, plan.grid, context,
           Launch<T, kInputs>{.tensors = tensors,
                              .tiling = plan.tiling,
                              .phase = phase,
                              .piece_sums = piece_sums,
                              .stats = static_cast<PlaneStats<Real>*>(params.stats),
                              .e_lambda = Real(params.e_lambda)});
  };

  const auto on_chip = plan_on_chip(work, [&](const Grid& grid) {
    return clusters_allowed() && can_launch_clusters(kernel, grid);
  });
  if (on_chip) return start(*on_chip, Phase::whole, nullptr);

  auto [plan, batch] = plan_batches(work);
  Tiling& tiling = plan.tiling;
  const int64_t slabs = tiling.end_slab;
  Real* piece_sums = context.scratch<Real>(batch * tiling.pieces * work.sums * tiling.columns());
  for (; tiling.first_slab < slabs; tiling.first_slab += batch) {
    tiling.end_slab = smaller(tiling.first_slab + batch, slabs);
    plan.grid.blocks = (tiling.end_slab - tiling.first_slab) * tiling.pieces;
    start(plan, Phase::measure, piece_sums);
    start(plan, Phase::apply, piece_sums);
  }
}

template <typename T, Packing kPacking>
void run_either_pass(const SimamParams& params, Context& context) {
  constexpr int kPlanes = kPlanesPerPack<T, kPacking>, kWidth = kElementsPerPack<T, kPacking>;
  if (params.grad_output.data) {
    run<Pulls<RealOf<T>, kPlanes>>(simam_backward_kernel<T, kPacking>, kWidth, params, context);
  } else {
    run<Moments<RealOf<T>, kPlanes>>(simam_forward_kernel<T, kPacking>, kWidth, params, context);
  }
}

}  // namespace

void allow_clusters(bool allowed) { clusters_allowed() = allowed; }

template <>
void simam<Target::cuda>(const SimamParams& params, Context& context) {
  with_dtype(params.input.dtype, [&](auto element) {
    using T = decltype(element);
    if (!params.input.channels_last) return run_either_pass<T, Packing::pixels>(params, context);
    if constexpr (!std::is_same_v<T, double>) {  // Two to a pack are not worth more kernels.
      if (params.input.channels % kPackWidth<T> == 0) {
        return run_either_pass<T, Packing::channels>(params, context);
      }
    }
    run_either_pass<T, Packing::one_channel>(params, context);
  });
}

}  // namespace fracconv
