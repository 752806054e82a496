// SimAM on a GPU, forward and backward.
//
// A team of threads owns a slab: one plane if the tensor is contiguous, or 32 to 128 bytes of
// channels over all the pixels of an image if it is channels-last. Each thread copies its 16-byte
// packs into shared memory, all in flight at once, and sweeps them there: for the mean, the
// variance and the gate, or for the gradient's two sums and then the gradient. Memory is therefore
// read once and written once, in one launch, as by a copy. Small slabs share a block.
//
// A slab too large for shared memory is cut into pieces, and takes three launches and one more
// read: measure the pieces, merge their sums, apply.
#include <cuda_pipeline.h>

#include "common/cuda_pack.cuh"
#include "common/cuda_reduce.cuh"
#include "simam/simam.h"

namespace fracconv {
namespace {

constexpr int kMaxThreads = 512, kMergeThreads = 128;

enum class Phase { whole, measure, apply };

template <typename Real>
struct PieceSums {
  Real first, second;  // Forward: sum and squared deviations. Backward: sums of t d and t d^2.
  Real count;
};

struct Tiling {
  Team team;
  int steps;                // Packs that a thread holds, of each input.
  int64_t slabs_per_image;  // Planes count as images when the tensor is contiguous.
  int64_t images, pieces;
  void* sums;  // PieceSums, (planes, pieces). Merging leaves a plane's totals in its first.
};

// One thread's share of a slab, and its place in shared memory.
template <typename T, bool kChannelsLast>
struct Share {
  using Real = RealOf<T>;
  static constexpr int kWidth = kPackWidth<T>;
  static constexpr int kPlanes = kChannelsLast ? kWidth : 1;  // Planes that a pack cuts across.

  int64_t offset, stride;  // Of the first pack, and from one to the next, in elements.
  int64_t origin_offset, plane, piece;
  int planes;      // How many of the kPlanes exist.
  int steps;       // How many packs exist.
  int head, tail;  // The first pack counts from `head` on, the last one up to `tail`.
  bool aligned, leads;
  Real piece_pixels;

  __device__ __forceinline__ Share(const Map& map, const Tiling& tiling) {
    const int64_t pixels = map.pixels();
    const int member = threadIdx.x & (tiling.team.size - 1);
    const int column = member & (tiling.team.columns - 1), row = member / tiling.team.columns;
    const int team_rows = tiling.team.size / tiling.team.columns;
    const int piece_rows = team_rows * tiling.steps;
    int64_t image =
        int64_t{blockIdx.x} * (blockDim.x / tiling.team.size) + threadIdx.x / tiling.team.size;
    const int64_t slab = kChannelsLast ? pop_digit(image, tiling.slabs_per_image) : 0;
    piece = tiling.pieces > 1 ? pop_digit(image, tiling.pieces) : 0;
    const int64_t piece_start = piece * piece_rows, first_row = piece_start + row;

    int64_t rows;
    if constexpr (kChannelsLast) {
      const int64_t channel = (slab * tiling.team.columns + column) * kWidth;
      rows = pixels;
      plane = image * map.channels + channel;
      planes = int(larger<int64_t>(smaller<int64_t>(map.channels - channel, kWidth), 0));
      origin_offset = image * map.image_size() + channel;
      offset = origin_offset + first_row * map.channels;
      stride = team_rows * map.channels;
      aligned = map.channels % kWidth == 0;
      head = 0, tail = planes;
      piece_pixels = Real(smaller<int64_t>(pixels - piece_start, piece_rows));
    } else {
      // Packs sit on 16-byte boundaries, so a plane's first and last may reach into its neighbours.
      origin_offset = image * pixels;
      const int skew = int(origin_offset & (kWidth - 1));
      rows = ceil_div(skew + pixels, kWidth);
      plane = image, planes = 1;
      offset = origin_offset - skew + first_row * kWidth;
      stride = team_rows * kWidth;
      aligned = true;
      head = first_row == 0 ? skew : 0, tail = int((skew + pixels - 1) & (kWidth - 1)) + 1;
      const int64_t start = piece_start * kWidth - skew, end = start + piece_rows * kWidth;
      piece_pixels = Real(larger<int64_t>(smaller(end, pixels) - larger<int64_t>(start, 0), 0));
    }
    if (image >= tiling.images) planes = 0;
    const int ahead = int(smaller<int64_t>(rows - first_row, piece_rows + 1));
    steps = planes && ahead > 0 ? smaller((ahead - 1) / team_rows + 1, tiling.steps) : 0;
    if (!kChannelsLast && ahead != (steps - 1) * team_rows + 1) tail = kWidth;
    leads = row == 0;
  }

  __device__ __forceinline__ int begin(int step) const { return step == 0 ? head : 0; }
  __device__ __forceinline__ int end(int step) const {
    return kChannelsLast || step == steps - 1 ? tail : kWidth;
  }
  __device__ __forceinline__ bool is_whole(int step) const {
    return kChannelsLast ? aligned : end(step) - begin(step) == kWidth;
  }
  // Elements of a plane's outer packs that are not its own.
  __device__ __forceinline__ int strangers() const {
    return kChannelsLast || steps == 0 ? 0 : head + kWidth - tail;
  }

  __device__ __forceinline__ void start_loading(const T* source, Pack<T>* stash) const {
    for (int step = 0; step < steps; ++step) {
      if (!is_whole(step)) continue;
      __pipeline_memcpy_async(stash + step * blockDim.x, source + offset + step * stride, 16);
    }
  }

  // Loads the packs that start_loading left out, with `filler` in place of strangers.
  __device__ __forceinline__ void load_partial(const T* source, Pack<T>* stash, Real filler) const {
    if (kChannelsLast && aligned) return;
    for (int step = 0; step < steps; step += kChannelsLast ? 1 : larger(steps - 1, 1)) {
      if (is_whole(step)) continue;
      Real values[kWidth];
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        const bool own = i >= begin(step) && i < end(step);
        values[i] = own ? widen(source[offset + step * stride + i]) : filler;
      }
      stash[step * blockDim.x] = Pack<T>::from(values);
    }
  }

  __device__ __forceinline__ void store(T* target, int step, const Real (&values)[kWidth]) const {
    T* address = target + offset + step * stride;
    if (is_whole(step)) {
      Pack<T>::at(address) = Pack<T>::from(values);
      return;
    }
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      if (i >= begin(step) && i < end(step)) address[i] = narrow<T>(values[i]);
    }
  }

  __device__ __forceinline__ void load_origins(const T* x, Real (&origin)[kPlanes]) const {
#pragma unroll
    for (int p = 0; p < kPlanes; ++p) origin[p] = p < planes ? widen(x[origin_offset + p]) : 0;
  }

  __device__ __forceinline__ void save_sums(const Tiling& tiling, const Real (&first)[kPlanes],
                                            const Real (&second)[kPlanes]) const {
    auto* sums = static_cast<PieceSums<Real>*>(tiling.sums);
#pragma unroll
    for (int p = 0; p < kPlanes; ++p) {
      if (!leads || p >= planes) continue;
      sums[(plane + p) * tiling.pieces + piece] = {first[p], second[p], piece_pixels};
    }
  }

  __device__ __forceinline__ void load_totals(const Tiling& tiling, Real (&first)[kPlanes],
                                              Real (&second)[kPlanes]) const {
    const auto* sums = static_cast<const PieceSums<Real>*>(tiling.sums);
#pragma unroll
    for (int p = 0; p < kPlanes; ++p) {
      if (p >= planes) continue;
      first[p] = sums[(plane + p) * tiling.pieces].first;
      second[p] = sums[(plane + p) * tiling.pieces].second;
    }
  }
};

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
  __pipeline_wait_prior(0);

  if (phase != Phase::apply) {
    for (int step = 0; step < share.steps; ++step) {
      const Pack<T> pack = stash[step * blockDim.x];
#pragma unroll
      for (int i = 0; i < kWidth; ++i) sum[i % kPlanes] += pack[i] - origin[i % kPlanes];
    }
    team_sum(sum, tiling.team, exchange);
  }
  const Real pixels = phase == Phase::measure ? share.piece_pixels : Real(params.input.pixels());
  const Real per_pixel = 1 / larger(pixels, Real(1));
#pragma unroll
  for (int p = 0; p < kPlanes; ++p) mean[p] = sum[p] * per_pixel;

  if (phase != Phase::apply) {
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
    team_sum(squares, tiling.team, exchange);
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
      result[i] = pack[i] * Gate<Real>(pack[i] - origin[p] - mean[p], sharpness[p]).value;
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
  __pipeline_wait_prior(0);

  if (phase != Phase::apply) {
    for (int step = 0; step < share.steps; ++step) {
      const Pack<T> value = inputs[step * blockDim.x], grad = grads[step * blockDim.x];
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        const int p = i % kPlanes;
        const Real deviation = value[i] - origin[p] - stats[p].mean;
        const Gate<Real> gate(deviation, stats[p].sharpness);
        const Real pull = pull_of(value[i], grad[i], deviation, gate);
        pull_sum[p] += pull;
        pull_moment[p] += pull * deviation;
      }
    }
    team_sum(pull_sum, tiling.team, exchange);
    team_sum(pull_moment, tiling.team, exchange);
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
      const Real deviation = value[i] - origin[p] - stats[p].mean;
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
__global__ void __launch_bounds__(kMergeThreads)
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
  // Enough packs a thread to pay for its share of the sums, and small enough slabs for several
  // blocks to share a multiprocessor, so that one's loads overlap another's arithmetic.
  const int wanted_steps = TUNE("STEPS", kChannelsLast ? 12 : 6);
  const int64_t wanted_bytes = TUNE("BYTES", 56) * 1024;

  const int64_t skew = map.pixels() % kWidth ? kWidth - 1 : 0;
  const int64_t rows = kChannelsLast ? map.pixels() : ceil_div(map.pixels() + skew, kWidth);
  const int64_t packs_per_row = kChannelsLast ? ceil_div(map.channels, kWidth) : 1;
  const int widest = next_power_of_two(packs_per_row, TUNE("WIDEST", 8));

  Tiling tiling{};
  Grid grid{};
  const auto tile = [&](int columns, int64_t piece_rows) {
    const int size = next_power_of_two(ceil_div(piece_rows, wanted_steps), kMaxThreads / columns);
    tiling.team = {size * columns, columns};
    tiling.steps = int(ceil_div(piece_rows, size));
    tiling.slabs_per_image = ceil_div(packs_per_row, columns);
    tiling.images = kChannelsLast ? map.batch : planes;
    tiling.pieces = ceil_div(rows, int64_t{size} * tiling.steps);
    grid.threads = larger(tiling.team.size, TUNE("BLOCK", 128));
    grid.blocks = ceil_div(tiling.images * tiling.slabs_per_image * tiling.pieces,
                           grid.threads / tiling.team.size);
    grid.shared_bytes =
        tiling.steps * bytes_per_pack * grid.threads +
        tiling.team.exchange_size(grid.threads, kChannelsLast ? kWidth : 1) * int64_t{sizeof(Real)};
  };
  const auto kernel =
      forward ? simam_forward_kernel<T, kChannelsLast> : simam_backward_kernel<T, kChannelsLast>;

  // No narrower than 32 bytes, which is the least that memory delivers.
  int columns = widest;
  while (columns > TUNE("NARROW", 2) && rows * columns * bytes_per_pack > wanted_bytes)
    columns /= 2;
  const int limit = smaller(shared_memory_limit(), TUNE("LIMIT", 300) * 1024);
  if (rows * columns * bytes_per_pack <= limit) {
    tile(columns, rows);
    if (grid.shared_bytes <= limit)
      return launch(kernel, grid, context, params, tiling, Phase::whole);
  }

  tile(widest, smaller<int64_t>(rows, 32 * 1024 / bytes_per_pack / widest));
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
