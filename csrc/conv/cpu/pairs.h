// For bfloat16 tensors, AVX-512 has a multiply-add that takes each 32-bit lane as a pair of
// numbers, and so does two steps of a matrix product's depth in the time of one. Sums stay in
// float32.
//
// Samples and weights are worked out in float32 and rounded as they are stored. From there on a
// pair is handled as if it were one float, a *word*.
#pragma once

#include "common/cpu/vector.h"

#ifdef __AVX512BF16__
#include <cpuid.h>
#endif

namespace fracconv::FRACCONV_ISA {

#ifdef __AVX512BF16__

// Whether the code for pairs is compiled. It only runs behind has_fast_pairs().
template <typename Real>
constexpr bool kCanPair = std::is_same_v<Real, float>;

// Intel's cores issue the instruction at half the rate of a multiply-add, which gains nothing.
inline bool has_fast_pairs() { return kHasBfloat16 && __builtin_cpu_is("amd"); }

// Intel's AMX, which only oneDNN uses.
inline bool has_matrix_units() {
  static const bool found = [] {
    constexpr unsigned kFeatureLeaf = 7, kAmxBfloat16 = 1 << 22;
    unsigned a, b, c, d;
    return __get_cpuid_count(kFeatureLeaf, 0, &a, &b, &c, &d) && (d & kAmxBfloat16);
  }();
  return found;
}

// Lane i of the result pairs low's lane i with high's.
FRACCONV_INLINE __m512i paired(Vec<float> low, Vec<float> high) {
  constexpr Raw<uint16_t, 32> kInterleaved = {0,  16, 1,  17, 2,  18, 3,  19, 4,  20, 5,
                                              21, 6,  22, 7,  23, 8,  24, 9,  25, 10, 26,
                                              11, 27, 12, 28, 13, 29, 14, 30, 15, 31};
  return _mm512_permutexvar_epi16(__m512i(kInterleaved),
                                  __m512i(_mm512_cvtne2ps_pbh(high.raw, low.raw)));
}

// Into half a vector of words, each lane with its neighbour.
FRACCONV_INLINE void store_in_pairs(float* target, Vec<float> value) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(target), __m256i(_mm512_cvtneps_pbh(value.raw)));
}

// Into the first or the second half of each word.
FRACCONV_INLINE void store_in_halves(float* target, Vec<float> value, int64_t half) {
  _mm512_mask_storeu_epi16(target, 0x55555555u << half, paired(value, value));
}

// Pairs each even row with the next, or a last one with zeros. `target` may be `source`.
__attribute__((noinline)) inline void pair_rows(const float* source, int64_t rows, int64_t width,
                                                float* target) {
  for (int64_t row = 0; row < rows; row += 2, source += 2 * width, target += width) {
    for (int64_t i = 0; i < width; i += kLanes<float>) {
      const Vec<float> next = row + 1 < rows ? load(source + width + i) : 0.f;
      _mm512_storeu_si512(target + i, paired(load(source + i), next));
    }
  }
}

#else

template <typename Real>
constexpr bool kCanPair = false;
inline bool has_fast_pairs() { return false; }
inline bool has_matrix_units() { return false; }

#endif

}  // namespace fracconv::FRACCONV_ISA
