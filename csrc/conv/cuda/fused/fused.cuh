// 3 x 3 taps at stride 1, with no columns: samples go from shared memory, through the interpolation
// in registers, straight into the tensor cores. Those do the work of an ordinary 3 x 3 at any
// field, and memory moves the input and the output once.
//
// The product has a row for each pixel and a column for each output channel. A block takes a tile
// of it: 32 pixels for each warp, by up to 128 columns. It sums in "stages", each one row of taps
// over a few input channels. During a stage, the next one's weights and window (window.cuh)
// are copied in. Half precision interpolates in half precision, and float32 multiplies in TF32.
//
// mma.cu and wgmma.cu each supply a `Cores`, which multiplies with that generation's instructions:
//
//   kThreads, kDepthBytes      the block, and a stage's input channels
//   kColumns, kGroupColumns    the widest tile, and the step by which tiles may be narrower
//   kWeightBuffers             2, or 3 if products still read weights after their stage has ended
//   publish()                  before the barrier that starts a stage
//   stage(...)                 samples three taps, multiplies them, and starts the next copies
//   await()                    until all products are in the sums
#pragma once

#include "common/cuda/pack.cuh"
#include "conv/cuda/fused/window.cuh"

namespace fracconv {

// Weights are packed as (column tile, chunk, row of taps) stages, each of which is copied to shared
// memory as it is: (group of columns, tap, run, column, element).
struct WeightLayout {
  int column_tiles, columns, group_columns;
  int chunks, runs;  // Input channels are cut into chunks, and those into runs of 16 bytes.

  FRACCONV_INLINE int stage_bytes() const { return 3 * columns * runs * 16; }
};
const char* pack_weights(const FusedParams& params, const WeightLayout& layout, Context& context);

// Which output channel a column of the product is. Each thread ends up with 16 bytes of neighbours.
template <typename T>
__device__ __forceinline__ constexpr int channel_of_column(int column) {
  constexpr int kWidth = kPackWidth<T>, kQuad = 4 * kWidth;
  const int lane = column % 8 / 2, element = column % kQuad / 8 * 2 + column % 2;
  return column / kQuad * kQuad + lane * kWidth + element;
}

// Names a column of taps at compile time.
template <int kIndex>
struct Column {};

struct Tiling {
  int row_strips, strips;  // To a row of the map, and in all.
  int tiles;
  int slots;  // The most that a window needs.
  WeightLayout weights;
};

template <typename T, typename Cores>
class FusedBlock {
  using Input = Window<T, Cores::kThreads, Cores::kDepthBytes>;
  // [pair of pixels][four sums for every eight columns], as multiply_in_warp leaves them.
  using Sums = float[2][Cores::kColumns / 2];

 public:
  __device__ __forceinline__ FusedBlock(const FusedParams& params, const Tiling& tiling,
                                        const char* packed)
      : params_(params), tiling_(tiling), packed_(packed), input_(params, tiling.row_strips) {}

  __device__ __forceinline__ void run() {
    if (threadIdx.x < kZeroBytes / 4) shared_memory<uint32_t>()[threadIdx.x] = 0;
    input_.list_pixels(table(0), first_strip(blockIdx.x));
    __syncthreads();
    move_to(blockIdx.x);
    fetch<0>();
    for (int tile = blockIdx.x; tile < tiling_.tiles; tile += gridDim.x) {
      const int next_tile = tile + gridDim.x;
      if (next_tile < tiling_.tiles) input_.list_pixels(table(table_ ^ 1), first_strip(next_tile));
      const Position at = position_of(first_strip(tile) + Input::lane_strip());
      Sums sums = {};
      for (int chunk = 0; chunk < tiling_.weights.chunks; ++chunk) {
        stage<0>(sums, at, true);
        stage<1>(sums, at, true);
        const bool last = chunk + 1 == tiling_.weights.chunks;
        if (last) move_to(next_tile);
        stage<2>(sums, at, !last || next_tile < tiling_.tiles);
      }
      Cores::await();
#pragma unroll
      for (int i = 0; i < Cores::kColumns / 2; ++i) pin(sums[0][i]), pin(sums[1][i]);
      write(sums, tile);
    }
  }

 private:
  // Constants, where tiles have only one width.
  __device__ __forceinline__ int columns() const {
    return Cores::kGroupColumns == Cores::kColumns ? Cores::kColumns : tiling_.weights.columns;
  }
  __device__ __forceinline__ int weight_bytes() const { return 3 * columns() * Cores::kDepthBytes; }

  // Shared memory holds the zeros, the buffers of weights, two windows, and the tables of pixels
  // for this tile and the next.
  __device__ __forceinline__ uint32_t weights(int row, int parity) const {
    return kZeroBytes + (Cores::kWeightBuffers == 3 ? row : parity) * weight_bytes();
  }
  __device__ __forceinline__ uint32_t window(int parity) const {
    return kZeroBytes + Cores::kWeightBuffers * weight_bytes() +
           parity * tiling_.slots * Input::kStripBytes;
  }
  __device__ __forceinline__ int* table(int parity) const {
    return shared_memory<int>() + window(2) / sizeof(int) + parity * tiling_.slots;
  }

  // Tiles that share their pixels are neighbours, so that all but the first read them from L2.
  __device__ __forceinline__ int first_strip(int tile) const {
    return tile / tiling_.weights.column_tiles * Input::kStrips;
  }
  __device__ __forceinline__ int column_tile(int tile) const {
    return tile % tiling_.weights.column_tiles;
  }

  // A strip past the last is put so far above the map that its taps read only zeros.
  __device__ __forceinline__ Position position_of(int strip) const {
    const int height = int(params_.input.height);
    return {.y = strip < tiling_.strips ? strip / tiling_.row_strips % height : -height - 2,
            .x = strip % tiling_.row_strips * kStrip};
  }

  // The next copies are for the first stage of `tile`.
  __device__ __forceinline__ void move_to(int tile) {
    table_ ^= 1, depth_offset_ = 0;
    const int64_t stages_before = int64_t{column_tile(tile)} * tiling_.weights.chunks * 3;
    next_weights_ = packed_ + stages_before * weight_bytes() + threadIdx.x * 16;
  }

  // Starts the next stage's copies, into the buffers that are not in use.
  template <int kRow>
  __device__ __forceinline__ void fetch() {
    input_.template fetch<kRow>(window(parity_ ^ 1), table(table_), depth_offset_);
    if (kRow == 2) depth_offset_ += Cores::kDepthBytes;
    pin(next_weights_);
    constexpr int kStep = Cores::kThreads * 16;
    const int own = threadIdx.x % Cores::kThreads * 16;
#pragma unroll
    for (int done = 0; done < 3 * Cores::kColumns * Cores::kDepthBytes; done += kStep) {
      copy_async_if(done + own < weight_bytes(), weights(kRow, parity_ ^ 1) + own + done,
                    next_weights_ + done);
    }
    __pipeline_commit();
    next_weights_ += weight_bytes();
  }

  template <int kRow>
  __device__ __forceinline__ void stage(Sums& sums, Position at, bool has_next) {
    __pipeline_wait_prior(0);
    Cores::publish();
    __syncthreads();
    parity_ ^= 1;
    input_.forget_addresses();
    const auto sample = [&]<int kColumn>(Column<kColumn>, typename Input::Operands& operands) {
      input_.template sample<kRow, kColumn>(operands, window(parity_), at, [] { Cores::await(); });
    };
    const auto fetch_next = [&] {
      if (has_next) fetch<(kRow + 1) % 3>();
    };
    Cores::template stage<T>(sums, sample, fetch_next, weights(kRow, parity_), columns());
  }

  // Four neighbouring threads hold a strip, each with 16 bytes of every 64 of its channels.
  __device__ __forceinline__ void write(const Sums& sums, int tile) const {
    constexpr int kWidth = kPackWidth<T>;
    const Map& output = params_.output;
    const int strip = first_strip(tile) + threadIdx.x / 4;
    if (strip >= tiling_.strips) return;
    const Position at = position_of(strip);
    const int image = strip / tiling_.row_strips / int(output.height);
    const int first_channel = column_tile(tile) * columns() + threadIdx.x % 4 * kWidth;
    T* target = output.as<T>() + output.index(image, first_channel, at.y * output.width + at.x);
    const T* bias = static_cast<const T*>(params_.bias);
#pragma unroll
    for (int column = 0; column < Cores::kColumns; column += 4 * kWidth) {
      if (column >= columns() || first_channel + column >= output.channels) break;
      float by_pixel[kStrip][kWidth], by_channel[kWidth][kStrip];
#pragma unroll
      for (int c = 0; c < kWidth; ++c) {
        const float offset = bias ? widen(bias[first_channel + column + c]) : 0;
        const int eight_columns = column / 8 + c / 2;
#pragma unroll
        for (int pixel = 0; pixel < kStrip; ++pixel) {
          by_pixel[pixel][c] = by_channel[c][pixel] =
              sums[pixel / 2][4 * eight_columns + pixel % 2 * 2 + c % 2] + offset;
        }
      }
      if (output.channels_last) {
#pragma unroll
        for (int pixel = 0; pixel < kStrip; ++pixel) {
          if (at.x + pixel >= output.width) break;
          Pack<T>::from(by_pixel[pixel]).store(target + pixel * output.channels + column);
        }
      } else {
#pragma unroll
        for (int c = 0; c < kWidth; ++c) {
          Pack<T, kStrip>::from(by_channel[c]).store(target + (column + c) * output.pixels());
        }
      }
    }
  }

  const FusedParams& params_;
  const Tiling& tiling_;
  const char* packed_;
  Input input_;
  int parity_ = 1;  // Which of two buffers the current stage reads.
  // What the next copies read: the table, the input's channels, and this thread's first weights.
  int table_ = 1, depth_offset_;
  const char* next_weights_;
};

template <typename T, typename Cores>
__global__ void __launch_bounds__(Cores::kThreads, 1)
    conv_fused_kernel(FusedParams params, Tiling tiling, const char* packed) {
  FusedBlock<T, Cores>(params, tiling, packed).run();
}

// A call cut into tiles of `columns`, on the host.
template <typename Cores>
class FusedLaunch {
  static constexpr int kStrips = Cores::kThreads / kStrip;

 public:
  FusedLaunch(const FusedParams& params, int columns) : params_(params) {
    const Map& input = params.input;
    const int row_strips = int(ceil_div(input.width, kStrip));
    const int strips = int(input.batch * input.height * row_strips);
    const int column_tiles = int(ceil_div(params.output.channels, columns));
    const int element_bytes = input.dtype == DType::float32 ? 4 : 2;
    // Only the device knows a field that is a tensor, so that gets room for any.
    const int whole =
        params.geometry.field.data ? int(input.width) : outer_tap(params.geometry, 1).offset[0];
    const int slots = WindowShape<kStrips>(whole, row_strips).slots(true);
    tiling_ = {.row_strips = row_strips,
               .strips = strips,
               .tiles = int(ceil_div(strips, kStrips) * column_tiles),
               .slots = slots,
               .weights = {.column_tiles = column_tiles,
                           .columns = columns,
                           .group_columns = Cores::kGroupColumns,
                           .chunks = int(input.channels * element_bytes / Cores::kDepthBytes),
                           .runs = Cores::kDepthBytes / 16}};
  }

  int tiles() const { return tiling_.tiles; }
  int columns() const { return tiling_.weights.columns; }

  double fill() const {
    require_shared_bytes(shared_bytes());
    const double slots = double(round_up(tiles(), multiprocessor_count())) * kStrips * kStrip;
    return double(params_.output.size()) / (slots * columns());
  }

  // A block takes every tile that is a multiple of `blocks` on from its first.
  void run(int blocks, Context& context) const {
    require_shared_bytes(shared_bytes());
    const char* packed = pack_weights(params_, tiling_.weights, context);
    with_tensor_core_dtype(params_.input.dtype, [&](auto element) {
      launch(conv_fused_kernel<decltype(element), Cores>,
             {.blocks = blocks, .threads = Cores::kThreads, .shared_bytes = shared_bytes()},
             context, params_, tiling_, packed);
    });
  }

 private:
  int shared_bytes() const {
    return kZeroBytes + Cores::kWeightBuffers * tiling_.weights.stage_bytes() +
           2 * tiling_.slots * (kStrip * Cores::kDepthBytes + int{sizeof(int)});
  }

  const FusedParams& params_;
  Tiling tiling_;
};

}  // namespace fracconv
