// The fused convolution's input: from the map into shared memory, and from there, interpolated,
// into the registers that the tensor cores read. fused.cuh has the overall plan.
//
// Rows of the map are cut into "strips" of four pixels, numbered through all rows and images. A
// tile is a run of consecutive strips. A "window" holds the strips that one row of taps reads for a
// tile: the tile moved up or down by the taps' offset, with a margin for the offsets along x, and
// for the outer rows of taps the same again one row of the map further down.
#pragma once

#include "conv/cuda/fused/reach.cuh"

namespace fracconv {

constexpr int kStrip = 4;
// Shared memory starts with this many zeros, which stand in for every pixel outside the map. It
// is a whole number of strips, so that windows start on one, as swizzle() needs.
constexpr int kZeroBytes = 256;

// How a window's strips are numbered, for tiles of kStrips.
template <int kStrips>
struct WindowShape {
  Span<kStrips> span;  // Of one row, in strips.
  int row_step;        // Slots from a strip to the one below it.

  // `whole` is the outer taps' offset along x, in pixels.
  FRACCONV_INLINE WindowShape(int whole, int row_strips)
      : span(smaller(whole / kStrip, row_strips - 1)),
        // On a narrow map the two rows overlap, and share their slots.
        row_step(span.gap == 0 ? smaller(row_strips, span.slots()) : span.slots()) {}

  FRACCONV_INLINE int slots(bool two_rows) const {
    return span.slots() + (two_rows ? row_step : 0);
  }
};

// The first pixel of a strip.
struct Position {
  int y, x;
};

template <int kPairs, typename Use>
__device__ __forceinline__ void for_each_word(uint32_t (&operands)[kPairs][2][4], Use use) {
#pragma unroll
  for (int i = 0; i < kPairs * 8; ++i) use(operands[i / 8][i / 4 % 2][i % 4]);
}

template <typename T, int kThreads, int kDepthBytes>
class Window {
 public:
  static constexpr int kStrips = kThreads / kStrip, kStripBytes = kStrip * kDepthBytes;
  // A "run" is 16 bytes of a pixel's channels. One product is two runs deep.
  static constexpr int kRuns = kDepthBytes / 16;

  // The A operands of one tap: [pair of runs][pair of pixels][word]. A thread's four rows of the
  // product are the pixels of one strip, so five pixels serve its four samples.
  using Operands = uint32_t[kRuns / 2][2][4];

  __device__ __forceinline__ Window(const FusedParams& params, int row_strips)
      : input_(params.input),
        row_strips_(row_strips),
        y_(params.geometry, 0),
        x_(params.geometry, 1),
        shape_(x_.whole, row_strips) {}

  // The strip of the tile whose addresses this lane gives to load_matrices.
  __device__ __forceinline__ static int lane_strip() {
    return threadIdx.x / kWarp * 8 + threadIdx.x % 8;
  }

  // Fills `table` with the first pixel of each slot, for the tile at `first_strip` and before the
  // taps' offset along y. Some slots get pixels of other rows or images, or none: offset_of() never
  // points at those.
  __device__ __forceinline__ void list_pixels(int* table, int first_strip) const {
#pragma unroll 1
    for (int slot = threadIdx.x; slot < shape_.slots(true); slot += kThreads) {
      const bool below = slot >= shape_.span.slots();
      const int strip = first_strip + shape_.span.offset_of(below ? slot - shape_.row_step : slot) +
                        (below ? row_strips_ : 0);
      const int row = strip / row_strips_, x = strip % row_strips_ * kStrip;
      table[slot] = strip < 0 ? kNoPixel : row * int(input_.width) + x;
    }
  }

  // Starts copying into `buffer` what tap row kRow reads, from `depth_offset` bytes into each
  // pixel. Eight threads copy a strip.
  template <int kRow>
  __device__ __forceinline__ void fetch(uint32_t buffer, const int* table, int depth_offset) const {
    constexpr int kSlotsAtOnce = kThreads / 8, kRounds = kRow == 1 ? 3 : 4;
    const int byte = threadIdx.x % 8 * 16, slots = shape_.slots(kRow != 1);
    const int moved = y_.lowest(kRow) * int(input_.width) + byte / kDepthBytes;
    const int pixel_count = int(input_.batch * input_.pixels());
    const uint32_t pitch = uint32_t(input_.channels) * uint32_t{sizeof(T)};
    const char* channels = input_.as<char>() + (depth_offset + byte % kDepthBytes);
    pin(channels);
#pragma unroll 1
    for (int first = threadIdx.x / 8; first < slots; first += kRounds * kSlotsAtOnce) {
      int pixels[kRounds];
#pragma unroll
      for (int round = 0; round < kRounds; ++round) {
        const int slot = first + round * kSlotsAtOnce;
        pixels[round] = (slot < slots ? table[slot] : kNoPixel) + moved;
      }
      const uint32_t target = swizzle(buffer + first * kStripBytes + byte);
#pragma unroll
      for (int round = 0; round < kRounds; ++round) {
#pragma unroll
        for (int line = 0; line < kStripBytes; line += kLineBytes) {
          const int pixel = pixels[round] + line / kDepthBytes;
          copy_async_if(within(pixel, pixel_count),
                        target + round * kSlotsAtOnce * kStripBytes + line,
                        channels + uint64_t{pitch} * uint32_t(pixel));
        }
      }
    }
  }

  // The samples of one tap for this lane's strip. `before_writing()` comes between the loads and
  // the first write to `operands`.
  template <int kRow, int kColumn, typename Hook>
  __device__ __forceinline__ void sample(Operands& operands, uint32_t buffer, Position at,
                                         Hook before_writing) const {
    const int matrix = threadIdx.x % kWarp / 8;
    const auto offset = [&](int row, int pixel, int run) {
      return offset_of<kRow, kColumn>(buffer, at, row, pixel, run);
    };
    if constexpr (kRow == 1 && kColumn == 1) {
      before_writing();
#pragma unroll
      for (int runs = 0; runs < kRuns / 2; ++runs) {
#pragma unroll
        for (int pair = 0; pair < 2; ++pair) {
          load_matrices(operands[runs][pair],
                        offset(0, 2 * pair + matrix % 2, 2 * runs + matrix / 2));
        }
      }
    } else {
      uint32_t above[kStrip + 1][kRuns], below[kStrip + 1][kRuns];
#pragma unroll
      for (int pixel = 0; pixel < kStrip + (kColumn != 1); ++pixel) {
        if constexpr (kRow != 1 && kRuns == 2) {  // One load has room for both rows.
          uint32_t both[4];
          load_matrices(both, offset(matrix / 2, pixel, matrix % 2));
          above[pixel][0] = both[0], above[pixel][1] = both[1];
          below[pixel][0] = both[2], below[pixel][1] = both[3];
        } else {
          load_matrices(above[pixel], offset(0, pixel, matrix % kRuns));
          if constexpr (kRow != 1) load_matrices(below[pixel], offset(1, pixel, matrix));
        }
        if constexpr (kRow != 1 && kColumn != 1) {
#pragma unroll
          for (int run = 0; run < kRuns; ++run) {
            above[pixel][run] = y_.mix(kRow, above[pixel][run], below[pixel][run]);
            pin(above[pixel][run]);  // So that this comes before the hook.
          }
        }
      }
      before_writing();
#pragma unroll
      for (int pixel = 0; pixel < kStrip; ++pixel) {
#pragma unroll
        for (int run = 0; run < kRuns; ++run) {
          operands[run / 2][pixel / 2][run % 2 * 2 + pixel % 2] =
              kColumn == 1 ? y_.mix(kRow, above[pixel][run], below[pixel][run])
                           : x_.mix(kColumn, above[pixel][run], above[pixel + 1][run]);
        }
      }
    }
    for_each_word(operands, [](uint32_t& word) { word = as_operand<T>(word); });
  }

  // Or the compiler works out every tap's addresses once and keeps them, which spills.
  __device__ __forceinline__ void forget_addresses() { pin(x_.whole); }

 private:
  static_assert(kZeroBytes % kStripBytes == 0);
  static constexpr int kNoPixel = -int(kMaxSide) - 8;  // Still negative after any tap's offset.

  // Moves a run within its 128 bytes, so that the same run of eight strips covers all the banks.
  __device__ __forceinline__ static uint32_t swizzle(uint32_t offset) {
    return offset ^ (offset / (kStripBytes / 16) & 0x70);
  }

  // Where a run is of what a tap reads for this lane's strip: `row` rows and `pixel` pixels on from
  // its lowest offsets. Outside the map that is the zeros, in the same bank.
  template <int kRow, int kColumn>
  __device__ __forceinline__ uint32_t offset_of(uint32_t buffer, Position at, int row, int pixel,
                                                int run) const {
    const int slot = shape_.span.margin + lane_strip() + row * shape_.row_step;
    const int shift = lowest_offset(kColumn, x_.whole - kStrip * shape_.span.gap) + pixel;
    const uint32_t offset =
        swizzle(buffer + slot * kStripBytes + uint32_t(shift) * kDepthBytes + run * 16);
    const bool inside = within(at.x + x_.lowest(kColumn) + pixel, int(input_.width)) &&
                        within(at.y + y_.lowest(kRow) + row, int(input_.height));
    return inside ? offset : offset % kZeroBytes;
  }

  const Map& input_;
  const int row_strips_;
  Reach<T> y_, x_;
  const WindowShape<kStrips> shape_;
};

}  // namespace fracconv
