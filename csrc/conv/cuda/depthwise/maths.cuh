// The arithmetic of the 3 x 3 depthwise kernel, row by row. The steps, and r and n, are those at
// the top of three_by_three.cu.
#pragma once

#include "conv/cuda/depthwise/rows.cuh"
#include "conv/cuda/depthwise/sums.cuh"

namespace fracconv::depthwise_3x3 {

template <typename Words>
struct Filter {
  float weight[Words::kChannels][3][3], bias[Words::kChannels];

  // `biases` may be null.
  template <typename T>
  __device__ __forceinline__ Filter(const T* weights, const T* biases, int channel, bool flipped) {
#pragma unroll
    for (int c = 0; c < Words::kChannels; ++c) {
      float taps[kTaps];
#pragma unroll
      for (int tap = 0; tap < kTaps; ++tap) taps[tap] = widen(weights[(channel + c) * kTaps + tap]);
#pragma unroll
      for (int tap = 0; tap < kTaps; ++tap) {
        weight[c][tap / 3][tap % 3] = flipped ? taps[kTaps - 1 - tap] : taps[tap];
      }
      bias[c] = biases ? widen(biases[channel + c]) : 0;
    }
  }
};

// Step 2's results: by row of weights, and by element of the word.
template <int kWidth>
struct RowProducts {
  float of[3][kWidth];
};

template <typename Words>
__device__ __forceinline__ RowProducts<Words::kWidth> multiply(
    const Filter<Words>& filter, const RowSamples<Words::kWidth>& samples) {
  RowProducts<Words::kWidth> products;
#pragma unroll
  for (int i = 0; i < Words::kWidth; ++i) {
#pragma unroll
    for (int a = 0; a < 3; ++a) {
      const float (&weights)[3] = filter.weight[i % Words::kChannels][a];
      products.of[a][i] = weights[0] * samples.value[0][i] + weights[1] * samples.value[1][i] +
                          weights[2] * samples.value[2][i];
    }
  }
  return products;
}

// Step 3. The top taps' part of an output goes through the delay line, gains the middle taps' part,
// and goes through again.
template <typename Words>
struct OutputRows {
  static constexpr int kWidth = Words::kWidth;
  using Waiting = Both<Pack<float, kWidth>>;  // The top's part, and the top's and middle's.

  float last_top[kWidth] = {}, last_bottom[kWidth] = {};
  Pack<float, kWidth> last_two_parts = {};

  // What rows of zeros leave in the line.
  __device__ __forceinline__ static Waiting blank(const Filter<Words>& filter) {
    float top[kWidth];
#pragma unroll
    for (int i = 0; i < kWidth; ++i) top[i] = filter.bias[i % Words::kChannels];
    return {.first = Pack<float, kWidth>::from(top), .second = {}};
  }

  // Takes row r's products, and gives output row r - n - 1.
  __device__ __forceinline__ Word<Words> next(const RowProducts<kWidth>& products,
                                              const Filter<Words>& filter, float fraction,
                                              const DelayLine& line) {
    const float rest = 1 - fraction;
    float top[kWidth], two_parts[kWidth], output[kWidth];
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      top[i] =
          filter.bias[i % Words::kChannels] + fraction * last_top[i] + rest * products.of[0][i];
    }
    const Waiting waited = line.exchange(Waiting{Pack<float, kWidth>::from(top), last_two_parts});
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      two_parts[i] = waited.first[i] + products.of[1][i];
      output[i] = waited.second[i] + rest * last_bottom[i] + fraction * products.of[2][i];
      last_top[i] = products.of[0][i], last_bottom[i] = products.of[2][i];
    }
    last_two_parts = Pack<float, kWidth>::from(two_parts);
    return Word<Words>::from(output);
  }
};

// The backward pass's view of x from row r: the rows r + n + 1, r + n, r, r - n and r - n - 1. A
// row goes through the delay line twice, as a part of an output does.
template <typename Words>
struct InputRows {
  static constexpr int kWidth = Words::kWidth;
  using Waiting = Both<Word<Words>>;

  int offset;  // Of its part of a slot of the line.
  Word<Words> near_ahead = {}, here = {}, far_behind = {};

  // Takes row r + n + 1 of x, and adds row r's terms to `sums`.
  template <bool kWithField>
  __device__ __forceinline__ void next(Word<Words> far_ahead, const RowSamples<kWidth>& samples,
                                       const RowProducts<kWidth>& products,
                                       const Filter<Words>& filter, float fraction,
                                       const DelayLine& line, ThreadSums<Words::kChannels>& sums) {
    const Waiting waited = line.exchange(Waiting{far_ahead, here}, offset);
    const Word<Words> near_behind = waited.second;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      const int c = i % Words::kChannels;
      const float slope_ahead = far_ahead[i] - near_ahead[i];
      const float slope_behind = far_behind[i] - near_behind[i];
      // The top taps carry row r down to the rows ahead, so it is those of x that they meet.
      const float met[3] = {near_ahead[i] + fraction * slope_ahead, here[i],
                            near_behind[i] + fraction * slope_behind};
      if (kWithField) {
        sums.field[0] += slope_ahead * products.of[0][i];
        sums.field[0] += slope_behind * products.of[2][i];
      }
#pragma unroll
      for (int b = 0; b < 3; ++b) {
#pragma unroll
        for (int a = 0; a < 3; ++a) sums.weight[c][a][b] += met[a] * samples.value[b][i];
        if (!kWithField || b == 1) continue;
        const auto& weights = filter.weight[c];
        sums.field[1] += samples.slope[b][i] *
                         (weights[0][b] * met[0] + weights[1][b] * met[1] + weights[2][b] * met[2]);
      }
    }
    near_ahead = far_ahead, here = waited.first, far_behind = near_behind;
  }
};

}  // namespace fracconv::depthwise_3x3
