// SimAM on a GPU, forward and backward.
//
// A team of threads owns a slab: one plane if the tensor is contiguous, or 128 bytes of channels
// over all the pixels of an image if it is channels-last. Each thread copies its 16-byte packs into
// shared memory, all in flight at once, and sweeps them there: for the statistics and the gate, or
// for the gradient's two sums and then the gradient. Memory is therefore read once and written
// once, in one launch, as by a copy. Small slabs share a block, and from Hopper on, large ones are
// cut into pieces that a cluster of blocks holds.
//
// A slab too large even for that takes three launches and one more read: measure the pieces, merge
// their sums, apply.
#include <bit>

#include "simam/cuda/share.cuh"
#include "simam/simam.h"

namespace fracconv {
namespace {

constexpr int kMaxThreads = 512, kMergeThreads = 128;

// Whether float32 leaves so many bits to spare that the mean needs no care.
template <typename T>
constexpr bool kIsHalf = sizeof(T) == 2;

template <typename T, typename Real>
__device__ __forceinline__ Real deviation_of(Real x, Real origin, Real mean) {
  return kIsHalf<T> ? x - (origin + mean) : x - origin - mean;
}

template <typename T, bool kChannelsLast>
__global__ void __launch_bounds__(kMaxThreads, 1)
    simam_forward_kernel(SimamParams params, Tiling tiling, Phase phase) {
  using Real = RealOf<T>;
  const Share<T, kChannelsLast> share(params.input, tiling);
  constexpr int kWidth = share.kWidth, kPlanes = share.kPlanes;
  Pack<T>* stash = shared_memory<Pack<T>>() + threadIdx.x;
  Real* exchange = reinterpret_cast<Real*>(shared_memory<Pack<T>>() + tiling.steps * blockDim.x);

  const T* x = params.input.as<T>();
  Real origin[kPlanes], sum[kPlanes] = {}, squares[kPlanes] = {}, mean[kPlanes];
  share.start_loading(x, stash);
  __pipeline_commit();
  share.load_origins(x, origin);
  share.load_partial(x, stash, origin[0]);
  if (phase == Phase::apply) share.load_totals(tiling, sum, squares);
  if (tiling.cluster > 1) sync_cluster();
  __pipeline_wait_prior(0);

  if (phase != Phase::apply) {
    for (int step = 0; step < share.steps; ++step) {
      const Pack<T> pack = stash[step * blockDim.x];
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        const Real shifted = pack[i] - origin[i % kPlanes];
        sum[i % kPlanes] += shifted;
        if constexpr (kIsHalf<T>) squares[i % kPlanes] += shifted * shifted;
      }
    }
    share.sum(sum, tiling, exchange, 0);
  }
  const Real pixels = phase == Phase::measure ? share.piece_pixels : Real(params.input.pixels());
  const Real per_pixel = 1 / larger(pixels, Real(1));
#pragma unroll
  for (int p = 0; p < kPlanes; ++p) mean[p] = sum[p] * per_pixel;

  // E[x^2] - E[x]^2 about the origin loses at most as many bits as the pixel count has.
  if (kIsHalf<T> && params.input.pixels() <= 1 << 15 && phase == Phase::whole) {
    share.sum(squares, tiling, exchange, 1);
#pragma unroll
    for (int p = 0; p < kPlanes; ++p) squares[p] -= sum[p] * mean[p];
  } else if (phase != Phase::apply) {
#pragma unroll
    for (int p = 0; p < kPlanes; ++p) squares[p] = 0;
    for (int step = 0; step < share.steps; ++step) {
      const Pack<T> pack = stash[step * blockDim.x];
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        const Real deviation = pack[i] - origin[i % kPlanes] - mean[i % kPlanes];
        squares[i % kPlanes] += deviation * deviation;
      }
    }
    // Strangers stood in as the origin. It is one of the plane's values, so little cancels.
    squares[0] -= share.strangers() * mean[0] * mean[0];
    share.sum(squares, tiling, exchange, 1);
  }
  if (phase == Phase::measure) return share.save_sums(tiling, sum, squares);

  Real sharpness[kPlanes];
  const Real factor = variance_factor<Real>(params.input.pixels());
#pragma unroll
  for (int p = 0; p < kPlanes; ++p) {
    sharpness[p] = sharpness_of(squares[p] * factor, Real(params.e_lambda));
    if (share.leads && share.piece == 0 && p < share.planes) {
      static_cast<PlaneStats<Real>*>(params.stats)[share.plane + p] = {mean[p], sharpness[p]};
    }
  }
  for (int step = 0; step < share.steps; ++step) {
    const Pack<T> pack = stash[step * blockDim.x];
    Real result[kWidth];
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      const int p = i % kPlanes;
      result[i] =
          pack[i] * Gate<Real>(deviation_of<T>(pack[i], origin[p], mean[p]), sharpness[p]).value;
    }
    share.store(params.result.as<T>(), step, result);
  }
}

template <typename T, bool kChannelsLast>
__global__ void __launch_bounds__(kMaxThreads, 1)
    simam_backward_kernel(SimamParams params, Tiling tiling, Phase phase) {
  using Real = RealOf<T>;
  const Share<T, kChannelsLast> share(params.input, tiling);
  constexpr int kWidth = share.kWidth, kPlanes = share.kPlanes;
  const int stash_size = tiling.steps * blockDim.x;
  Pack<T>*inputs = shared_memory<Pack<T>>() + threadIdx.x, *grads = inputs + stash_size;
  Real* exchange = reinterpret_cast<Real*>(shared_memory<Pack<T>>() + 2 * stash_size);

  const T *x = params.input.as<T>(), *dy = params.grad_output.as<T>();
  Real origin[kPlanes], pull_sum[kPlanes] = {}, pull_moment[kPlanes] = {};
  PlaneStats<Real> stats[kPlanes] = {};
  share.start_loading(x, inputs);
  share.start_loading(dy, grads);
  __pipeline_commit();
  share.load_origins(x, origin);
#pragma unroll
  for (int p = 0; p < kPlanes; ++p) {
    if (p < share.planes) stats[p] = static_cast<PlaneStats<Real>*>(params.stats)[share.plane + p];
  }
  share.load_partial(x, inputs, origin[0]);
  share.load_partial(dy, grads, 0);
  if (phase == Phase::apply) share.load_totals(tiling, pull_sum, pull_moment);
  if (tiling.cluster > 1) sync_cluster();
  __pipeline_wait_prior(0);

  if (phase != Phase::apply) {
    for (int step = 0; step < share.steps; ++step) {
      const Pack<T> value = inputs[step * blockDim.x], grad = grads[step * blockDim.x];
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        const int p = i % kPlanes;
        const Real deviation = deviation_of<T>(value[i], origin[p], stats[p].mean);
        const Gate<Real> gate(deviation, stats[p].sharpness);
        const Real pull = pull_of(value[i], grad[i], deviation, gate);
        pull_sum[p] += pull;
        pull_moment[p] += pull * deviation;
      }
    }
    share.sum(pull_sum, tiling, exchange, 0);
    share.sum(pull_moment, tiling, exchange, 1);
  }
  if (phase == Phase::measure) return share.save_sums(tiling, pull_sum, pull_moment);

  StatsGradient<Real> rest[kPlanes];
#pragma unroll
  for (int p = 0; p < kPlanes; ++p) {
    rest[p] = StatsGradient<Real>::template from<Real>(pull_sum[p], pull_moment[p],
                                                       stats[p].sharpness, params.input.pixels());
  }
  for (int step = 0; step < share.steps; ++step) {
    const Pack<T> value = inputs[step * blockDim.x], grad = grads[step * blockDim.x];
    Real result[kWidth];
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      const int p = i % kPlanes;
      const Real deviation = deviation_of<T>(value[i], origin[p], stats[p].mean);
      const Gate<Real> gate(deviation, stats[p].sharpness);
      const Real pull = pull_of(value[i], grad[i], deviation, gate);
      result[i] =
          rest[p].added_to(direct_gradient(grad[i], pull, stats[p].sharpness, gate), deviation);
    }
    share.store(params.result.as<T>(), step, result);
  }
}

// A block per plane. In the forward pass, the spread between the pieces joins that within them.
template <typename Real>
__global__ void __launch_bounds__(kMergeThreads, 2)
    simam_merge_kernel(PieceSums<Real>* all_sums, int64_t pieces, int64_t pixels, bool forward) {
  PieceSums<Real>* sums = all_sums + blockIdx.x * pieces;
  const Team block{kMergeThreads, 1};
  double first[1] = {}, second[1] = {};
  for (int64_t i = threadIdx.x; i < pieces; i += kMergeThreads) first[0] += sums[i].first;
  team_sum(first, block, shared_memory<double>());
  for (int64_t i = threadIdx.x; i < pieces; i += kMergeThreads) {
    second[0] += sums[i].second;
    if (!forward || sums[i].count == 0) continue;
    const double gap = double(sums[i].first) / sums[i].count - first[0] / double(pixels);
    second[0] += gap * gap * sums[i].count;
  }
  team_sum(second, block, shared_memory<double>());
  if (threadIdx.x == 0) sums[0] = {Real(first[0]), Real(second[0]), Real(pixels)};
}

template <typename T, bool kChannelsLast>
void run(const SimamParams& params, Context& context) {
  using Real = RealOf<T>;
  constexpr int kWidth = kPackWidth<T>;
  const Map& map = params.input;
  const bool forward = params.grad_output.data == nullptr;
  const int64_t planes = map.batch * map.channels, bytes_per_pack = forward ? 16 : 32;
  const auto kernel =
      forward ? simam_forward_kernel<T, kChannelsLast> : simam_backward_kernel<T, kChannelsLast>;
  const int64_t skew = map.pixels() % kWidth ? kWidth - 1 : 0;
  const int64_t rows = kChannelsLast ? map.pixels() : ceil_div(map.pixels() + skew, kWidth);
  const int64_t packs_per_row = kChannelsLast ? ceil_div(map.channels, kWidth) : 1;
  // Whole 128-byte lines where there are any: memory serves part of a line no faster.
  const int columns = next_power_of_two(packs_per_row, 8), least_rows = kChannelsLast ? 1 : 8;
  // Enough packs a thread to pay for its share of the sums.
  const int wanted_steps = kChannelsLast || rows > 256 ? 384 / bytes_per_pack : 6;

  Tiling tiling{};
  Grid grid{};
  const auto tile = [&](int64_t piece_rows, int cluster) {
    const int64_t wanted_rows =
        larger(ceil_div(piece_rows, wanted_steps), smaller<int64_t>(rows / 2, least_rows));
    const int size =
        next_power_of_two(cluster > 1 ? larger<int64_t>(wanted_rows, 128 / columns) : wanted_rows,
                          kMaxThreads / columns);
    tiling.team = {size * columns, columns};
    tiling.team_bits = std::countr_zero(unsigned(size * columns));
    tiling.column_bits = std::countr_zero(unsigned(columns));
    tiling.cluster = grid.cluster = cluster;
    tiling.steps = int(ceil_div(piece_rows, size));
    tiling.slabs_per_image = ceil_div(packs_per_row, columns);
    tiling.images = kChannelsLast ? map.batch : planes;
    tiling.pieces = larger<int64_t>(ceil_div(rows, int64_t{size} * tiling.steps), cluster);
    grid.threads = larger(tiling.team.size, 64);
    grid.blocks = ceil_div(tiling.images * tiling.slabs_per_image * tiling.pieces,
                           grid.threads / tiling.team.size);
    constexpr int kPlanes = kChannelsLast ? kWidth : 1;
    const int64_t sums =
        tiling.team.exchange_size(grid.threads, kPlanes) + 2 * cluster * columns * kPlanes;
    grid.shared_bytes = tiling.steps * bytes_per_pack * grid.threads + sums * int64_t{sizeof(Real)};
  };

  // Pieces small enough for two blocks to share a multiprocessor, so that one's loads overlap the
  // other's arithmetic.
  const int64_t bytes = rows * columns * bytes_per_pack, limit = shared_memory_limit();
  const int64_t wanted_blocks = ceil_div(bytes, limit * 48 / 100);
  const int cluster =
      wanted_blocks > 1 ? next_power_of_two(wanted_blocks, largest_cluster(kernel)) : 1;
  if (bytes <= cluster * limit) {
    tile(ceil_div(rows, cluster), cluster);
    if (grid.shared_bytes <= limit)
      return launch(kernel, grid, context, params, tiling, Phase::whole);
  }

  tile(smaller<int64_t>(rows, 24 * 1024 / bytes_per_pack / columns * 2), 1);
  auto* sums = context.scratch<PieceSums<Real>>(planes * tiling.pieces);
  tiling.sums = sums;
  launch(kernel, grid, context, params, tiling, Phase::measure);
  launch(simam_merge_kernel<Real>, {planes, kMergeThreads, kMergeThreads / kWarp * sizeof(double)},
         context, sums, tiling.pieces, map.pixels(), forward);
  launch(kernel, grid, context, params, tiling, Phase::apply);
}

}  // namespace

template <>
void simam<Target::cuda>(const SimamParams& params, Context& context) {
  with_dtype(params.input.dtype, [&](auto element) {
    using T = decltype(element);
    params.input.channels_last ? run<T, true>(params, context) : run<T, false>(params, context);
  });
}

}  // namespace fracconv
