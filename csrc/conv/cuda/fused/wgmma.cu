// The fused convolution (fused.cuh) on Hopper, whose products run while the warps sample the next
// tap. A block of eight warps stays on its multiprocessor, and takes tiles of 96 or 128 columns.
//
// Architectures: sm_90a
#include "conv/cuda/fused/fused.cuh"
#include "conv/cuda/fused/hopper.cuh"

namespace fracconv {
namespace {

template <int kTileColumns>
struct WgmmaCores {
  static constexpr int kThreads = 256, kDepthBytes = kWgmmaDepthBytes, kWeightBuffers = 3;
  static constexpr int kColumns = kTileColumns, kGroupColumns = kTileColumns;

  __device__ __forceinline__ static void publish() { publish_operands(); }
  __device__ __forceinline__ static void await() { await_products(); }

  // The centre tap is ready soonest, and keeps the tensor cores busy while the copies start.
  template <typename T>
  __device__ __forceinline__ static void stage(float (&sums)[2][kColumns / 2], auto sample,
                                               auto fetch_next, uint32_t weights, int) {
    tap<T, 1>(sums, sample, weights);
    fetch_next();
    tap<T, 0>(sums, sample, weights);
    tap<T, 2>(sums, sample, weights);
  }

  // `sample` awaits the last tap's products before it writes the operands. Otherwise ptxas makes
  // every product wait for the one before it.
  template <typename T, int kColumn>
  __device__ __forceinline__ static void tap(float (&sums)[2][kColumns / 2], auto sample,
                                             uint32_t weights) {
    uint32_t operands[2][2][4];
    sample(Column<kColumn>{}, operands);
    for_each_word(operands, [](uint32_t& word) { pin(word); });
    constexpr int kRunBytes = kColumns * 16, kTapBytes = kColumns * kDepthBytes;
    begin_products();
#pragma unroll
    for (int runs = 0; runs < 2; ++runs) {
      const uint32_t b = weights + kColumn * kTapBytes + 2 * runs * kRunBytes;
#pragma unroll
      for (int pair = 0; pair < 2; ++pair) {
        multiply_in_group<T>(sums[pair], operands[runs][pair], describe_operand(b, kRunBytes));
      }
    }
    commit_products();
  }
};

// Calls `body` with the launch whose width pads the output channels less.
template <typename Body>
auto with_launch(const FusedParams& params, Body body) {
  const int64_t outputs = params.output.channels;
  return round_up(outputs, 96) < round_up(outputs, 128)
             ? body(FusedLaunch<WgmmaCores<96>>(params, 96))
             : body(FusedLaunch<WgmmaCores<128>>(params, 128));
}

}  // namespace

void wgmma_conv(const FusedParams& params, Context& context) {
  with_launch(params, [&](const auto& fused) {
    fused.run(smaller(fused.tiles(), multiprocessor_count()), context);
  });
}

double wgmma_conv_fill(const FusedParams& params) {
  return with_launch(params, [](const auto& fused) { return fused.fill(); });
}

}  // namespace fracconv
