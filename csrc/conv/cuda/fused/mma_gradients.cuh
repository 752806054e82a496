// The products behind the weight's and the field's gradients, for 3 x 3 taps at stride 1.
//
// Let Sy[a] and Sx[b] sample tap a along y and tap b along x. The transpose of sampling a tap is
// sampling the opposite one, so the two interpolations can be split between the operands:
//
//   grad_weight[o, c, a, b] = sum over pixels of (Sy[2 - a] grad_output)[o] (Sx[b] input)[c]
//
// Three samples of each operand thus feed nine products. With the derivative of Sy or of Sx in its
// place, the same sums, times the weight, add up to the field's gradient along that axis.
//
// A block of eight warps takes 64 x 64 channels, 32 x 16 to a warp, for all nine taps and a part of
// the pixels. It sums in "steps" of a few consecutive posts (mma_posts.cuh). For a step, shared
// memory holds the posts of grad_output made taller, and those of the input with more posts to each
// side, both by as much as the taps reach (Span). Copies run two steps ahead.
#pragma once

#include "common/cuda/pack.cuh"
#include "conv/cuda/fused/mma_posts.cuh"

namespace fracconv {

constexpr int kGradientThreads = 256, kTileChannels = 64;

// Two rows of a step's posts are the 32 bytes of depth that one product takes.
template <typename T>
constexpr int kStepPosts = 16 / sizeof(T);

// Which sums a block makes: the terms of the field's gradient along an axis, which skip that axis's
// centre tap because it does not move, or the weight's gradient.
enum class Gradient { field_y, field_x, weight };

template <typename T>
class GradientBlock {
  static constexpr int kPosts = kStepPosts<T>, kPixelBytes = kTileChannels * sizeof(T);
  static constexpr int kBuffers = 3;
  // Each row of the input's slots ends in one of zeros, for the pixels beyond the map's sides.
  static constexpr int kZeroSlot = Span<kPosts>::kMaxSlots;
  static constexpr int kGradRowBytes = kPosts * kPixelBytes;
  static constexpr int kInputRowBytes = (kZeroSlot + 1) * kPixelBytes;
  static constexpr int kGradBytes = Span<kBandRows>::kMaxSlots * kGradRowBytes;
  static constexpr int kBufferBytes = kGradBytes + kBandRows * kInputRowBytes;
  // For one row of a step's posts, a lane holds a word for every eight of its warp's channels.
  static constexpr int kGradWords = 4, kInputWords = 2;
  // The B operands of a step: [tap][pair of rows][8 input channels, row].
  using Inputs = uint32_t[3][kBandRows / 2][2 * kInputWords];

 public:
  static constexpr int kSharedBytes = kBuffers * kBufferBytes;

  __device__ __forceinline__ GradientBlock(const ConvParams& params, Gradient gradient,
                                           int first_output, int first_input, int first_step)
      : params_(params),
        gradient_(gradient),
        first_output_(first_output),
        first_input_(first_input),
        y_(params.geometry, 0, gradient == Gradient::field_y),
        x_(params.geometry, 1, gradient == Gradient::field_x),
        rows_(y_.whole),
        columns_(x_.whole),
        grad_post_(params.output, first_step * kPosts + copied_slot() % kPosts,
                   first_output + copied_byte() / sizeof(T)),
        input_post_(params.input, first_step * kPosts + columns_.offset_of(copied_slot()),
                    first_input + copied_byte() / sizeof(T)),
        lane_x_((first_step * kPosts + lane_post()) % width()),
        x_step_(kPosts % width()) {
    pin(x_step_);
  }

  __device__ __forceinline__ void sum(int steps) {
    if (copied_slot() == kZeroSlot) {
      for (int row = 0; row < kBuffers * kBandRows; ++row) {
        const int offset = row / kBandRows * kBufferBytes + kGradBytes +
                           row % kBandRows * kInputRowBytes + place(kZeroSlot, copied_byte());
        Pack<float>::at(shared_memory<float>() + offset / 4) = {};
      }
    }
    fetch(0, true);
    fetch(kBufferBytes, steps > 1);
    uint32_t buffer = 0, spare = 2 * kBufferBytes;
    for (int step = 0; step < steps; ++step) {
      __pipeline_wait_prior(1);
      __syncthreads();
      Inputs inputs;
      sample_input(inputs, buffer);
      multiply<0>(inputs, buffer);
      fetch(spare, step + 2 < steps);  // While the tensor cores have work.
      if (gradient_ != Gradient::field_y) multiply<1>(inputs, buffer);
      multiply<2>(inputs, buffer);
      spare = buffer;
      buffer = buffer == 2 * kBufferBytes ? 0 : buffer + kBufferBytes;
    }
  }

  // Calls `use(output channel, first input channel, tap, sums)` for this thread's sums, a few
  // neighbouring input channels at a time.
  template <typename Use>
  __device__ __forceinline__ void for_each_sum(Use use) const {
    constexpr int kRun = sizeof(T) == 4 ? 4 : 2;
    const int lane = threadIdx.x % kWarp;
#pragma unroll
    for (int word = 0; word < kGradWords; ++word) {
      const int output = first_output_ + warp_output() + channel_of<kGradWords>(word, lane / 4);
#pragma unroll
      for (int first = 0; first < 4; first += kRun) {
        const int input =
            first_input_ + warp_input() + channel_of<kInputWords>(first / 2, lane % 4 * 2);
        if (output >= params_.output.channels || input >= params_.input.channels) continue;
#pragma unroll
        for (int tap = 0; tap < 9; ++tap) {
          float run[kRun];
#pragma unroll
          for (int i = 0; i < kRun; ++i) {
            const int input_word = kRun == 4 ? i % 2 : first / 2, column = kRun == 4 ? i / 2 : i;
            run[i] = sums_[tap][word / 2][input_word][word % 2 * 2 + column];
          }
          use(output, input, tap, run);
        }
      }
    }
  }

 private:
  // The first of this warp's channels within the tile.
  __device__ __forceinline__ static int warp_output() { return threadIdx.x / kWarp / 4 * 32; }
  __device__ __forceinline__ static int warp_input() { return threadIdx.x / kWarp % 4 * 16; }

  // What this thread copies: 16 bytes of one pixel in every 16 or 32.
  __device__ __forceinline__ static int copied_slot() { return threadIdx.x * 16 / kPixelBytes; }
  __device__ __forceinline__ static int copied_byte() { return threadIdx.x * 16 % kPixelBytes; }

  // Where a byte of a slot's pixel is within its row. The XOR spreads the same channels of a step's
  // posts over all the banks.
  __device__ __forceinline__ static uint32_t place(int slot, int byte) {
    return slot * kPixelBytes + (byte ^ unsigned(slot) % kPosts * (128 / kPosts));
  }

  // Starts the copies of the next step, if there is one, as one group.
  __device__ __forceinline__ void fetch(uint32_t buffer, bool wanted) {
    if (wanted) {
      const int slot = copied_slot();
      const uint32_t target = buffer + place(slot, copied_byte());
#pragma unroll
      for (int first = 0; first < Span<kBandRows>::kMaxSlots; first += kBandRows) {
        const int row = first + slot / kPosts;
        if (first == 0 || row < rows_.slots()) {
          grad_post_.copy(target + first * kGradRowBytes, rows_.offset_of(row));
        }
      }
      if (slot < columns_.slots()) {
#pragma unroll
        for (int row = 0; row < kBandRows; ++row) {
          input_post_.copy(target + kGradBytes + row * kInputRowBytes, row);
        }
      }
      grad_post_.advance(kPosts), input_post_.advance(kPosts);
    }
    __pipeline_commit();
  }

  // Tensor cores want a lane's word to hold neighbours in depth, which here are pixels. For half
  // precision load_transposed does that. A float is a word by itself, so a plain vector load does,
  // and leaves the channels in another order. `index` is the row or column of the product, 0 to 7.
  template <int kWords>
  __device__ __forceinline__ static int channel_of(int word, int index) {
    return sizeof(T) == 4 ? index * kWords + word : word * 8 + index;
  }

  // The post of a step whose addresses this lane gives, and the byte of its pixel for `word`.
  __device__ __forceinline__ static int lane_post() { return threadIdx.x % kPosts; }
  __device__ __forceinline__ static int lane_matrix() { return threadIdx.x % kWarp / 8; }
  template <int kWords>
  __device__ __forceinline__ static int loaded_byte(int first_channel, int word) {
    const int channel = sizeof(T) == 4 ? channel_of<kWords>(0, threadIdx.x % kWarp / 4)
                                       : channel_of<kWords>(word, 0);
    return (first_channel + channel) * sizeof(T);
  }

  template <int kWords>
  __device__ __forceinline__ static void load_floats(uint32_t* words, int step, uint32_t offset) {
    const auto pack = Pack<float, kWords>::at(shared_memory<const float>() + offset / 4);
#pragma unroll
    for (int i = 0; i < kWords; ++i) words[i * step] = bit_cast<uint32_t>(pack[i]);
  }

  // Two rows of the input, in the order of Inputs.
  __device__ __forceinline__ static void load_inputs(uint32_t (&words)[4], uint32_t offset) {
    if constexpr (sizeof(T) == 4) {
      load_floats<kInputWords>(words, 2, offset);
      load_floats<kInputWords>(words + 1, 2, offset + kInputRowBytes);
    } else {
      load_transposed(words, offset + lane_matrix() % 2 * kInputRowBytes);
    }
  }

  // The input, sampled along x at each tap.
  __device__ __forceinline__ void sample_input(Inputs& samples, uint32_t buffer) {
    // Beyond the map's sides this is the zeros, in the same bank.
    const auto offset_of = [&](int tap, int end) {
      const uint32_t own = place(columns_.first_slot(tap) + lane_post() + end,
                                 loaded_byte<kInputWords>(warp_input(), lane_matrix() / 2));
      const bool inside = within(lane_x_ + x_.lowest(tap) + end, width());
      return buffer + kGradBytes + (inside ? own : kZeroSlot * kPixelBytes + own % kPixelBytes);
    };
#pragma unroll
    for (int tap = 0; tap < 3; ++tap) {
#pragma unroll
      for (int pair = 0; pair < kBandRows / 2; ++pair) {
        uint32_t (&words)[4] = samples[tap][pair];
        uint32_t upper[4];
        load_inputs(words, offset_of(tap, 0) + 2 * pair * kInputRowBytes);
        if (tap != 1) load_inputs(upper, offset_of(tap, 1) + 2 * pair * kInputRowBytes);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          words[i] = as_operand<T>(tap == 1 ? words[i] : x_.mix(tap, words[i], upper[i]));
        }
      }
    }
    lane_x_ += x_step_;
    if (lane_x_ >= width()) lane_x_ -= width();
  }

  // grad_output, sampled along y at kTap, as A operands: [pair of rows][16 output channels][word].
  template <int kTap>
  __device__ __forceinline__ void sample_grad(uint32_t (&operands)[kBandRows / 2][2][4],
                                              uint32_t buffer) const {
    const auto offset_of = [&](int row, int word) {
      return buffer + (rows_.first_slot(kTap) + row) * kGradRowBytes +
             place(lane_post(), loaded_byte<kGradWords>(warp_output(), word));
    };
    if constexpr (kTap == 1 && sizeof(T) == 2) {  // Straight into place, which saves moves.
#pragma unroll
      for (int i = 0; i < kBandRows; ++i) {
        const int pair = i / 2, half = i % 2;
        load_transposed(operands[pair][half],
                        offset_of(2 * pair + lane_matrix() / 2, 2 * half + lane_matrix() % 2));
      }
    } else {
      uint32_t rows[kBandRows + 1][kGradWords];
#pragma unroll
      for (int row = 0; row < kBandRows + (kTap != 1); ++row) {
        if constexpr (sizeof(T) == 4) {
          load_floats<kGradWords>(rows[row], 1, offset_of(row, 0));
        } else {
          load_transposed(rows[row], offset_of(row, lane_matrix()));
        }
      }
#pragma unroll
      for (int row = 0; row < kBandRows; ++row) {
#pragma unroll
        for (int i = 0; i < kGradWords; ++i) {
          operands[row / 2][i / 2][row % 2 * 2 + i % 2] = as_operand<T>(
              kTap == 1 ? rows[row][i] : y_.mix(kTap, rows[row][i], rows[row + 1][i]));
        }
      }
    }
  }

  // Adds the products of grad_output's sample at kTap with the three of the input.
  template <int kTap>
  __device__ __forceinline__ void multiply(const Inputs& inputs, uint32_t buffer) {
    uint32_t grads[kBandRows / 2][2][4];
    sample_grad<kTap>(grads, buffer);
#pragma unroll
    for (int turn = 0; turn < 3; ++turn) {
      const int tap = (turn + 2) % 3;  // The centre comes last, for the branch.
      if (tap == 1 && gradient_ == Gradient::field_x) break;
#pragma unroll
      for (int pair = 0; pair < kBandRows / 2; ++pair) {
#pragma unroll
        for (int i = 0; i < 2 * kInputWords; ++i) {
          const int half = i / kInputWords, word = i % kInputWords;
          multiply_in_warp<T>(sums_[(2 - kTap) * 3 + tap][half][word], grads[pair][half],
                              inputs[tap][pair][2 * word], inputs[tap][pair][2 * word + 1]);
        }
      }
    }
  }

  __device__ __forceinline__ int width() const { return int(params_.input.width); }

  const ConvParams& params_;
  const Gradient gradient_;
  const int first_output_, first_input_;
  const Reach<T> y_, x_;
  const Span<kBandRows> rows_;
  const Span<kPosts> columns_;
  Post<T> grad_post_, input_post_;  // What this thread copies next.
  int lane_x_, x_step_;             // Of lane_post() in the current step, and from step to step.
  float sums_[9][2][kInputWords][4] = {};  // [tap][16 output channels][8 input channels][sum]
};

}  // namespace fracconv
