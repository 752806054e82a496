// The fused convolution (fused.cuh) on mma.sync, from sm_80 on.
//
// A block of four warps takes one tile. It needs at most 74 KB of shared memory at any width and
// field, and usually under half of a GeForce card's 99 KB, so that two blocks share a
// multiprocessor and one multiplies while the other waits at a barrier or writes. One kernel serves
// tiles of 32 to 128 columns, by skipping groups of 32.
//
// Architectures: from sm_80
#include "conv/cuda/fused/fused.cuh"

namespace fracconv {
namespace {

struct MmaCores {
  static constexpr int kThreads = 128, kDepthBytes = kMmaDepthBytes, kWeightBuffers = 2;
  static constexpr int kColumns = 128, kGroupColumns = 32;

  __device__ __forceinline__ static void publish() {}
  __device__ __forceinline__ static void await() {}

  // All three taps are sampled first, so that each group's 24 products stand between two branches.
  template <typename T>
  __device__ __forceinline__ static void stage(float (&sums)[2][kColumns / 2], auto sample,
                                               auto fetch_next, uint32_t weights, int columns) {
    fetch_next();
    uint32_t operands[3][1][2][4];
    sample(Column<0>{}, operands[0]);
    sample(Column<1>{}, operands[1]);
    sample(Column<2>{}, operands[2]);

    constexpr int kRunBytes = kGroupColumns * 16, kTapBytes = kGroupColumns * kDepthBytes;
    // One load brings both runs of eight columns, and both runs of the next eight.
    const int matrix = threadIdx.x % kWarp / 8;
    weights += matrix % 2 * kRunBytes + (matrix / 2 * 8 + threadIdx.x % 8) * 16;
#pragma unroll
    for (int group = 0; group < kColumns / kGroupColumns; ++group) {
      if (group > 0 && group * kGroupColumns >= columns) break;
#pragma unroll
      for (int tap = 0; tap < 3; ++tap) {
#pragma unroll
        for (int column = 0; column < kGroupColumns; column += 16) {
          uint32_t b[4];
          load_matrices(b, weights + (3 * group + tap) * kTapBytes + column * 16);
#pragma unroll
          for (int pair = 0; pair < 2; ++pair) {
            float* own = &sums[pair][(group * kGroupColumns + column) / 2];
            multiply_in_warp<T>(own, operands[tap][0][pair], b[0], b[1]);
            multiply_in_warp<T>(own + 4, operands[tap][0][pair], b[2], b[3]);
          }
        }
      }
    }
  }
};

// What sampling a tile's pixels costs, in columns' worth of products. An estimate, not a timing.
constexpr int kSamplingColumns = 32;

// The width that finishes soonest. Narrow tiles pad less and spread a small call over more
// multiprocessors, but each samples its pixels anew.
int best_columns(const FusedParams& params) {
  const int multiprocessors = multiprocessor_count();
  const auto cost = [&](int columns) {
    const int tiles = FusedLaunch<MmaCores>(params, columns).tiles();
    return ceil_div(tiles, multiprocessors) * (columns + kSamplingColumns);
  };
  int best = MmaCores::kColumns;
  for (int columns = best; (columns -= MmaCores::kGroupColumns) > 0;) {
    if (cost(columns) < cost(best)) best = columns;
  }
  return best;
}

}  // namespace

void mma_conv(const FusedParams& params, Context& context) {
  const FusedLaunch<MmaCores> fused(params, best_columns(params));
  fused.run(fused.tiles(), context);
}

double mma_conv_fill(const FusedParams& params) {
  return FusedLaunch<MmaCores>(params, best_columns(params)).fill();
}

}  // namespace fracconv
