// The matrix product for bfloat16 tensors, with two multiplications in each lane.
//
// Both operands arrive in float32 and are rounded here, while they are in cache, so the rest of the
// convolution need not know. Sums stay in float32.
#pragma once

#include <algorithm>

#include "conv/cpu/gemm.h"
#include "conv/cpu/staging.h"

namespace fracconv::FRACCONV_ISA {

template <typename Real>
void multiply_in_pairs(const Product<Real>& product) {
  multiply(product);
}

#ifdef __AVX512BF16__

// Intel's cores issue the instruction at half the rate of a multiply-add, which gains nothing.
inline bool has_fast_pairs() { return kHasBfloat16 && __builtin_cpu_is("amd"); }

FRACCONV_INLINE __m512i rounded(Vec<float> low, Vec<float> high) {
  return __m512i(_mm512_cvtne2ps_pbh(high.raw, low.raw));
}

// Pairs each even row with the next, lane by lane. Rows are read in whole vectors.
FRACCONV_INLINE void pair_rows(const float* source, int64_t source_pitch, int64_t rows,
                               int64_t width, float* target, int64_t target_pitch) {
  constexpr Raw<uint16_t, 32> kInterleaved = {0,  16, 1,  17, 2,  18, 3,  19, 4,  20, 5,
                                              21, 6,  22, 7,  23, 8,  24, 9,  25, 10, 26,
                                              11, 27, 12, 28, 13, 29, 14, 30, 15, 31};
  for (int64_t row = 0; row < rows; row += 2, source += 2 * source_pitch, target += target_pitch) {
    for (int64_t i = 0; i < width; i += 16) {
      const Vec<float> next = row + 1 < rows ? load(source + source_pitch + i) : 0.f;
      _mm512_storeu_si512(target + i, _mm512_permutexvar_epi16(__m512i(kInterleaved),
                                                               rounded(load(source + i), next)));
    }
  }
}

// Pairs neighbours within a row. Writes whole vectors.
FRACCONV_INLINE void pair_columns(const float* source, int64_t count, float* target) {
  for (; count >= 32; count -= 32, source += 32, target += 16) {
    _mm512_storeu_si512(target, rounded(load(source), load(source + 16)));
  }
  if (count == 0) return;
  const Vec<float> high = count > 16 ? load(source + 16, Part{int(count - 16)}) : 0.f;
  _mm512_storeu_si512(target, rounded(load(source, Part{int(std::min<int64_t>(count, 16))}), high));
}

// Never inlined, so that none of it runs ahead of has_fast_pairs().
__attribute__((noinline)) inline void multiply_in_pairs(const Product<float>& product) {
  constexpr int64_t kWidth = kPanel<float>;
  const int64_t half = ceil_div(product.depth, 2), depth = product.segments * half;
  const bool along_rows = product.a_step == 1;
  const int64_t pitch = odd_pitch<float>(along_rows ? depth + 16 : product.rows);
  const Scratch<float> a((along_rows ? product.rows : depth) * pitch), b(depth * kWidth);
  for (int64_t segment = 0; segment < product.segments; ++segment) {
    pair_rows(product.b + segment * product.depth * product.b_step, product.b_step, product.depth,
              std::min(product.width, kWidth), &b[segment * half * kWidth], kWidth);
    const float* source = product.a + segment * product.a_segment;
    if (!along_rows) {
      pair_rows(source, product.a_step, product.depth, product.rows, &a[segment * half * pitch],
                pitch);
    }
    for (int64_t row = 0; along_rows && row < product.rows; ++row) {
      pair_columns(source + row * product.a_row, product.depth, &a[row * pitch + segment * half]);
    }
  }
  multiply<float, true>({a.data(), along_rows ? pitch : 1, along_rows ? 1 : pitch, 0, b.data(),
                         kWidth, product.c, product.c_row, product.rows, product.width, depth, 1,
                         product.accumulate, product.upcoming});
}

#else

inline bool has_fast_pairs() { return false; }

#endif

}  // namespace fracconv::FRACCONV_ISA
