// 3 x 3 taps at stride 1 on Hopper, with no columns: samples go from shared memory, through the
// interpolation in registers, straight into the tensor cores.
//
// Rows of the map are cut into strips of four pixels. A block stays on its multiprocessor and takes
// tiles of 64 strips by 96 or 128 output channels. For each 64 bytes of input channels and each row
// of taps, it copies in the weights and the strips that the row reads, one stage ahead. That is the
// tile moved by the taps' offset, plus at most three rows of the map whatever the field.
//
// A thread's four rows of the product are one strip, so five loads serve its four samples. The
// tensor cores do the work of an ordinary 3 x 3, and memory moves the input and the output once.
// Half precision interpolates in half precision, and float32 multiplies in TF32.
#include <cuda_pipeline.h>

#include "common/cuda/launch.cuh"
#include "common/cuda/pack.cuh"
#include "conv/cuda/hopper.cuh"
#include "conv/cuda/steps.h"

namespace fracconv {
namespace {

constexpr int kThreads = 256, kStrip = 4, kTileStrips = 64, kDepthBytes = 64;
// The spare 16 bytes spread eight strips over all the banks.
constexpr int kStripBytes = kStrip * kDepthBytes + 16;
constexpr int kZeroBytes = 128;

template <int kColumns>
constexpr int kTapBytes = kColumns * kDepthBytes;

struct Tiling {
  int row_strips, strips;  // To a row of the map, and in all.
  int chunks;              // Of input channels.
  int column_tiles, tiles;
  int window_bytes;
  int pixels;
  int step_pixels, step_strips;  // A tile further on, unless that crosses the end of one more row.
};

// Which output channel a column of the product is. Each thread ends up with 16 bytes of neighbours.
template <typename T>
__device__ __forceinline__ constexpr int channel_of_column(int column) {
  constexpr int kWidth = kPackWidth<T>, kSpan = 4 * kWidth;
  return column / kSpan * kSpan + column % 8 / 2 * kWidth + column % kSpan / 8 * 2 + column % 2;
}

// Weights as (column tile, chunk, tap, 16-byte run, column, element), which is how stages hold
// them.
template <typename T, int kColumns>
__global__ void __launch_bounds__(kThreads)
    conv_fused_pack_kernel(FusedParams params, Tiling tiling, T* packed) {
  constexpr int kWidth = kPackWidth<T>;
  int64_t rest = global_thread();
  const int element = int(pop_digit(rest, kWidth)), column = int(pop_digit(rest, kColumns));
  const int run = int(pop_digit(rest, 4)), tap = int(pop_digit(rest, 9));
  const int64_t input = (pop_digit(rest, tiling.chunks) * 4 + run) * kWidth + element;
  const int64_t output = rest * kColumns + channel_of_column<T>(column);
  T value = {};
  if (output < params.output.channels) {
    const Map& weight = params.weight;
    value = weight.as<T>()[params.transposed ? weight.index(input, output, 8 - tap)
                                             : weight.index(output, input, tap)];
  }
  if constexpr (sizeof(T) == 4) value = bit_cast<float>(round_to_tf32(bit_cast<uint32_t>(value)));
  packed[global_thread()] = value;
}

// The outer taps of one axis: `whole` pixels out, and a fraction of the way to the next.
template <typename T>
struct Reach {
  int whole;
  uint32_t near_scale, far_scale;

  __device__ __forceinline__ Reach(const Geometry& geometry, int axis) {
    const Tap<float> tap = tap_of<float>(geometry, axis, 2);
    whole = tap.offset[0];
    near_scale = repeated(tap.weight(0)), far_scale = repeated(tap.weight(1));
  }
  __device__ __forceinline__ static uint32_t repeated(float value) {
    if constexpr (sizeof(T) == 4) {
      return bit_cast<uint32_t>(value);
    } else {
      return narrow<T>(value).bits * 0x10001u;
    }
  }
  // The lowest offset that tap 0, 1 or 2 reads.
  __device__ __forceinline__ int lowest(int tap) const {
    return tap == 0 ? -whole - 1 : tap == 1 ? 0 : whole;
  }

  __device__ __forceinline__ uint32_t mix(int tap, uint32_t lower, uint32_t upper) const {
    return blend<T>(far_scale, tap == 0 ? lower : upper, near_scale, tap == 0 ? upper : lower);
  }
};

template <typename T, int kColumns>
class FusedBlock {
  static constexpr int kWeightBytes = 3 * kTapBytes<kColumns>, kWidth = kPackWidth<T>;

 public:
  // Three buffers of weights, since products still read one after their stage has ended.
  static int64_t shared_bytes(const Tiling& tiling) {
    return kZeroBytes + 3 * kWeightBytes + 2 * int64_t{tiling.window_bytes};
  }

  __device__ __forceinline__ FusedBlock(const FusedParams& params, const Tiling& tiling,
                                        const T* packed)
      : params_(params),
        tiling_(tiling),
        packed_(packed),
        y_(params.geometry, 0),
        x_(params.geometry, 1),
        height_(params.geometry.side[0]),
        width_(params.geometry.side[1]),
        margin_(smaller(x_.whole / kStrip + 1, tiling.row_strips)) {}

  __device__ __forceinline__ void run() {
    if (threadIdx.x < kZeroBytes / 4) shared_memory<uint32_t>()[threadIdx.x] = 0;
    next_ = source_of(blockIdx.x);
    fetch<0>();
    for (int tile = blockIdx.x; tile < tiling_.tiles; tile += gridDim.x) {
      // The strip whose addresses this lane gives to load_matrices.
      const int strip = first_strip(tile) + threadIdx.x / kWarp * 8 + threadIdx.x % 8;
      const int x = strip % tiling_.row_strips * kStrip;
      const int y =
          strip < tiling_.strips ? strip / tiling_.row_strips % height_ : -2 * height_ - 2;
      float sums[2][kColumns / 2] = {};
      for (int chunk = 0; chunk < tiling_.chunks; ++chunk) {
        stage<0>(sums, y, x, true);
        stage<1>(sums, y, x, true);
        const bool last = chunk + 1 == tiling_.chunks;
        if (last) next_ = source_of(tile + gridDim.x);
        stage<2>(sums, y, x, !last || tile + int(gridDim.x) < tiling_.tiles);
      }
      await_products();
      pin(sums[0]), pin(sums[1]);
      write(sums, tile);
    }
  }

 private:
  __device__ __forceinline__ int first_strip(int tile) const {
    return tile / tiling_.column_tiles * kTileStrips;
  }
  __device__ __forceinline__ char* weights(int row) const {
    return shared_memory<char>() + kZeroBytes + row * kWeightBytes;
  }
  __device__ __forceinline__ char* window(int buffer) const {
    return weights(3) + buffer * tiling_.window_bytes;
  }

  // Where this thread's copies for a tile start. Four threads copy a strip.
  struct Source {
    int pixel, strip_in_row;  // Of its first strip, before the taps' offset along y.
    const char *input, *weights;
  };

  __device__ __forceinline__ Source source_of(int tile) const {
    const int strip = first_strip(tile) - margin_ + threadIdx.x / 4 + tiling_.row_strips;
    const int strip_in_row = strip % tiling_.row_strips;
    const int64_t weights =
        int64_t{tile % tiling_.column_tiles} * tiling_.chunks * 3 * kWeightBytes;
    return {(strip / tiling_.row_strips - 1) * width_ + strip_in_row * kStrip, strip_in_row,
            params_.input.as<char>() + threadIdx.x % 4 * 16,
            reinterpret_cast<const char*>(packed_) + weights + threadIdx.x * 16};
  }

  // Starts the copies for one row of taps, into the window that is not in use. A strip that hangs
  // over the end of its row gets pixels of the next, which are never read.
  template <int kRow>
  __device__ __forceinline__ void fetch() {
    const int count = kTileStrips + 2 * margin_ + (kRow == 1 ? 0 : tiling_.row_strips);
    const unsigned pitch = tiling_.chunks * kDepthBytes;
    int pixel = next_.pixel + y_.lowest(kRow) * width_, strip_in_row = next_.strip_in_row;
#pragma unroll 1
    for (int slot = threadIdx.x / 4; slot < count; slot += kTileStrips) {
      char* target = window(buffer_ ^ 1) + slot * kStripBytes + threadIdx.x % 4 * 16;
      if (unsigned(pixel) < unsigned(tiling_.pixels)) {
#pragma unroll
        for (int i = 0; i < kStrip; ++i) {
          const uint64_t source = unsigned(smaller(pixel + i, tiling_.pixels - 1));
          __pipeline_memcpy_async(target + i * kDepthBytes, next_.input + source * pitch, 16);
        }
      }
      pixel += tiling_.step_pixels, strip_in_row += tiling_.step_strips;
      if (strip_in_row >= tiling_.row_strips) {
        pixel -= tiling_.row_strips * kStrip - width_, strip_in_row -= tiling_.row_strips;
      }
    }
#pragma unroll
    for (int done = 0; done < kWeightBytes; done += kThreads * 16) {
      if (done + kThreads * 16 > kWeightBytes && done + int(threadIdx.x) * 16 >= kWeightBytes)
        break;
      __pipeline_memcpy_async(weights(kRow) + threadIdx.x * 16 + done, next_.weights + done, 16);
    }
    __pipeline_commit();
    next_.weights += kWeightBytes;
    if (kRow == 2) next_.input += kDepthBytes;
  }

  // One row of taps.
  template <int kRow>
  __device__ __forceinline__ void stage(float (&sums)[2][kColumns / 2], int y, int x,
                                        bool has_next) {
    __pipeline_wait_prior(0);
    publish_operands();
    __syncthreads();
    buffer_ ^= 1;
    pin(x_.whole);  // Or every tap's addresses are worked out once and kept, which spills.
    tap<kRow, 1>(sums, y, x);
    if (has_next) fetch<(kRow + 1) % 3>();
    tap<kRow, 0>(sums, y, x);
    tap<kRow, 2>(sums, y, x);
  }

  // Where 16 bytes of a pixel of this lane's strip are, `shift` pixels along and `row` rows down
  // the window. Outside the map, that is the zeros.
  template <int kRow>
  __device__ __forceinline__ uint32_t address_of(int y, int x, int row, int shift, int run) const {
    const int slot = margin_ + threadIdx.x / kWarp * 8 + threadIdx.x % 8 +
                     row * tiling_.row_strips + (shift >> 2);
    const bool inside = unsigned(x + shift) < unsigned(width_) &&
                        unsigned(y + y_.lowest(kRow) + row) < unsigned(height_);
    return inside ? shared_address(window(buffer_)) + slot * kStripBytes +
                        (shift & 3) * kDepthBytes + run * 16
                  : shared_address(shared_memory<char>());
  }

  // The samples of one tap as operands of multiply: [pair of runs][pair of pixels]. The previous
  // products must finish before these are written, or ptxas makes every product wait for the last.
  template <int kRow, int kColumn>
  __device__ __forceinline__ void sample(uint32_t (&operands)[2][2][4], int y, int x) const {
    const int matrix = threadIdx.x % kWarp / 8;
    if constexpr (kRow == 1 && kColumn == 1) {
      await_products();
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        load_matrices(operands[i / 2][i % 2],
                      address_of<kRow>(y, x, 0, i % 2 * 2 + matrix % 2, i / 2 * 2 + matrix / 2));
      }
    } else {
      uint32_t pixels[kStrip + 1][4], below[kStrip + 1][4];
#pragma unroll
      for (int pixel = 0; pixel < kStrip + (kColumn != 1); ++pixel) {
        load_matrices(pixels[pixel], address_of<kRow>(y, x, 0, x_.lowest(kColumn) + pixel, matrix));
        if constexpr (kRow == 1) continue;
        load_matrices(below[pixel], address_of<kRow>(y, x, 1, x_.lowest(kColumn) + pixel, matrix));
#pragma unroll
        for (int run = 0; run < 4 && kColumn != 1; ++run) {
          pixels[pixel][run] = y_.mix(kRow, pixels[pixel][run], below[pixel][run]);
          pin(pixels[pixel][run]);
        }
      }
      await_products();
#pragma unroll
      for (int i = 0; i < 4 * kStrip; ++i) {
        const int pixel = i / 4, run = i % 4;
        operands[run / 2][pixel / 2][run % 2 * 2 + pixel % 2] =
            kColumn == 1 ? y_.mix(kRow, pixels[pixel][run], below[pixel][run])
                         : x_.mix(kColumn, pixels[pixel][run], pixels[pixel + 1][run]);
      }
    }
  }

  template <int kRow, int kColumn>
  __device__ __forceinline__ void tap(float (&sums)[2][kColumns / 2], int y, int x) const {
    uint32_t operands[2][2][4];
    sample<kRow, kColumn>(operands, y, x);
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      uint32_t& word = operands[i / 8][i / 4 % 2][i % 4];
      if constexpr (sizeof(T) == 4) word = round_to_tf32(word);
      pin(word);
    }
    begin_products();
    const uint32_t weights_of_tap = shared_address(weights(kRow)) + kColumn * kTapBytes<kColumns>;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t (&a)[4] = operands[i / 2][i % 2];
      multiply<T>(sums[i % 2], a[0], a[1], a[2], a[3],
                  describe_operand(weights_of_tap + i / 2 * kColumns * 32, kColumns * 16));
    }
    commit_products();
  }

  __device__ __forceinline__ void write(const float (&sums)[2][kColumns / 2], int tile) const {
    const Map& output = params_.output;
    const int strip = first_strip(tile) + threadIdx.x / 4;
    if (strip >= tiling_.strips) return;
    const int x = strip % tiling_.row_strips * kStrip, map_row = strip / tiling_.row_strips;
    const int first_channel = tile % tiling_.column_tiles * kColumns + threadIdx.x % 4 * kWidth;
    T* target = output.as<T>() + output.index(map_row / height_, first_channel,
                                              int64_t{map_row % height_} * width_ + x);
    const T* bias = static_cast<const T*>(params_.bias);
#pragma unroll
    for (int span = 0; span < kColumns; span += 4 * kWidth) {
      if (first_channel + span >= output.channels) break;
      float by_pixel[kStrip][kWidth], by_channel[kWidth][kStrip];
#pragma unroll
      for (int c = 0; c < kWidth; ++c) {
        const float offset = bias ? widen(bias[first_channel + span + c]) : 0;
#pragma unroll
        for (int pixel = 0; pixel < kStrip; ++pixel) {
          by_pixel[pixel][c] = by_channel[c][pixel] =
              sums[pixel / 2][span / 2 + c / 2 * 4 + pixel % 2 * 2 + c % 2] + offset;
        }
      }
      if (output.channels_last) {
#pragma unroll
        for (int pixel = 0; pixel < kStrip; ++pixel) {
          if (x + pixel < width_)
            Pack<T>::at(target + pixel * output.channels + span) = Pack<T>::from(by_pixel[pixel]);
        }
      } else {
#pragma unroll
        for (int c = 0; c < kWidth; ++c) {
          Pack<T, kStrip>::at(target + (span + c) * output.pixels()) =
              Pack<T, kStrip>::from(by_channel[c]);
        }
      }
    }
  }

  const FusedParams& params_;
  const Tiling& tiling_;
  const T* packed_;
  Reach<T> y_, x_;
  const int height_, width_;
  const int margin_;  // Strips on each side of the tile that the taps can reach along x.
  int buffer_ = 1;
  Source next_;
};

template <typename T, int kColumns>
__global__ void __launch_bounds__(kThreads, 1)
    conv_fused_kernel(FusedParams params, Tiling tiling, const T* packed) {
  FusedBlock<T, kColumns>(params, tiling, packed).run();
}

template <typename T, int kColumns>
void run(const FusedParams& params, Context& context) {
  const Map& input = params.input;
  Tiling tiling;
  tiling.row_strips = int(ceil_div(input.width, kStrip));
  tiling.strips = int(input.batch * input.height * tiling.row_strips);
  tiling.chunks = int(input.channels * sizeof(T) / kDepthBytes);
  tiling.column_tiles = int(ceil_div(params.output.channels, kColumns));
  tiling.tiles = int(ceil_div(tiling.strips, kTileStrips) * tiling.column_tiles);
  tiling.window_bytes = (kTileStrips + 3 * tiling.row_strips) * kStripBytes;
  tiling.pixels = int(input.batch * input.pixels());
  tiling.step_strips = kTileStrips % tiling.row_strips;
  tiling.step_pixels =
      kTileStrips / tiling.row_strips * int(input.width) + tiling.step_strips * kStrip;

  const int64_t count = tiling.column_tiles * input.channels * 9 * kColumns;
  T* packed = context.scratch<T>(count);
  launch(conv_fused_pack_kernel<T, kColumns>, {count / kThreads, kThreads}, context, params, tiling,
         packed);
  launch(conv_fused_kernel<T, kColumns>,
         {smaller(tiling.tiles, multiprocessor_count()), kThreads,
          FusedBlock<T, kColumns>::shared_bytes(tiling)},
         context, params, tiling, static_cast<const T*>(packed));
}

}  // namespace

void fused_conv(const FusedParams& params, Context& context) {
  with_dtype(params.input.dtype, [&](auto element) {
    using T = decltype(element);
    if constexpr (sizeof(T) < 8) {
      const int64_t outputs = params.output.channels;
      round_up(outputs, 96) < round_up(outputs, 128) ? run<T, 96>(params, context)
                                                     : run<T, 128>(params, context);
    }
  });
}

}  // namespace fracconv
