// The gradients of the 3 x 3 depthwise kernel's weights and field: from each thread's running sums
// to the block's, and from the blocks' to the result. The order is fixed, and there are no atomics.
#pragma once

#include "common/cuda/reduce.cuh"
#include "conv/cuda/depthwise/tiling.cuh"

namespace fracconv::depthwise_3x3 {

constexpr int kTaps = 9;

// What the blocks leave for add_blocks_kernel.
struct BlockSums {
  float* weight;  // (pixel tiles, channels, 9)
  float* field;   // (blocks, 2)
};

// One thread's sums. The weight's are for the flipped taps, which the backward pass works with.
template <int kChannels>
struct ThreadSums {
  float weight[kChannels][3][3];
  float field[2];

  // An odd pitch keeps the lanes of a warp in different banks.
  static constexpr int kPitch = kChannels * kTaps | 1;
  static int shared_bytes(int threads) {
    return (threads * kPitch + 2 * threads / kWarp) * sizeof(float);
  }

  // The whole block must call this, and it overwrites shared memory.
  __device__ __forceinline__ void add_up(const Tiling& tiling, const Tile tile, int channels,
                                         BlockSums result) {
    float *by_thread = shared_memory<float>(), *by_warp = by_thread + blockDim.x * kPitch;
    butterfly_sum(field, 1, kWarp);
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kChannels * kTaps; ++i) {
      by_thread[threadIdx.x * kPitch + i] = weight[i / kTaps][2 - i % kTaps / 3][2 - i % 3];
    }
    if (threadIdx.x % kWarp == 0) {
      by_warp[threadIdx.x / kWarp * 2] = field[0], by_warp[threadIdx.x / kWarp * 2 + 1] = field[1];
    }
    __syncthreads();

    // The threads that share a channel are one group, or else one member of every group.
    const bool planes = tiling.groups_are_planes;
    const int terms = planes ? tiling.group_threads : tiling.groups;
    const int term_step = planes ? 1 : tiling.group_threads;
    const int count = tile.channels * kTaps;
    float* target = result.weight + (int64_t{tile.pixel_tile} * channels + tile.channel) * kTaps;
    for (int i = threadIdx.x; i < count; i += blockDim.x) {
      const int word = i / (kChannels * kTaps), thread = planes ? word * terms : word;
      target[i] =
          sum_of(by_thread + thread * kPitch + i % (kChannels * kTaps), terms, term_step * kPitch);
    }
    if (threadIdx.x < 2) {
      result.field[2 * int64_t{blockIdx.x} + threadIdx.x] =
          sum_of(by_warp + threadIdx.x, blockDim.x / kWarp, 2);
    }
  }

 private:
  __device__ __forceinline__ static float sum_of(const float* first, int terms, int step) {
    float sum = 0;
#pragma unroll 4
    for (int term = 0; term < terms; ++term) sum += first[term * step];
    return sum;
  }
};

// result[column] = the sum of table[:, column].
struct ColumnSums {
  const float* table;
  int64_t rows, columns;  // No columns, if the result is not wanted.
  void* result;
  DType dtype;
};

constexpr int kAddingThreads = 512;

// Each block takes 32 of the weights, and one after those takes the field.
static __global__ void __launch_bounds__(kAddingThreads)
    add_blocks_kernel(ColumnSums weight, ColumnSums field) {
  const bool is_field = blockIdx.x * int64_t{kWarp} >= weight.columns;
  const ColumnSums sums = is_field ? field : weight;
  const int column_bits = is_field ? 1 : 5, row_step = kAddingThreads >> column_bits;
  const Team block{.size = kAddingThreads, .columns = 1 << column_bits};
  const int64_t column =
      (is_field ? 0 : blockIdx.x * int64_t{kWarp}) + (threadIdx.x & (block.columns - 1));
  const int first_row = threadIdx.x >> column_bits;
  double sum[1] = {};
  if (column < sums.columns) {
#pragma unroll 4
    for (int64_t row = first_row; row < sums.rows; row += row_step) {
      sum[0] += sums.table[row * sums.columns + column];
    }
  }
  team_sum(sum, block, shared_memory<double>());
  if (first_row == 0 && column < sums.columns) store_as(sums.result, sums.dtype, column, sum[0]);
}

inline void add_blocks(const ColumnSums& weight, const ColumnSums& field, Context& context) {
  launch(add_blocks_kernel,
         {.blocks = ceil_div(weight.columns, kWarp) + (field.columns > 0),
          .threads = kAddingThreads,
          .shared_bytes = kAddingThreads * sizeof(double)},
         context, weight, field);
}

}  // namespace fracconv::depthwise_3x3
