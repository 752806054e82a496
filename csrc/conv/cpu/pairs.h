// The matrix product for bfloat16 tensors. AVX-512 has an instruction that takes each 32-bit lane
// as a pair of bfloat16 numbers, and so does two steps along the depth in the time of one.
//
// Both operands arrive in float32 and are rounded here, while they are in cache, so the rest of the
// convolution need not know. Sums stay in float32.
#pragma once

#include <algorithm>

#include "conv/cpu/gemm.h"
#include "conv/cpu/indices.h"

#ifdef __AVX512BF16__
#include <cpuid.h>
#endif

namespace fracconv::FRACCONV_ISA {

// For the types and processors that have no pairs. It compiles, but is never chosen.
template <typename Real>
void multiply_in_pairs(const Product<Real>& product) {
  multiply(product);
}

#ifdef __AVX512BF16__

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
  const int64_t half = ceil_div(product.depth, 2), depth = product.slots * half;
  // A keeps its orientation. The extra vector is room for pair_columns' last, whole store.
  const bool by_rows = product.a.depth_step == 1;
  const int64_t pitch = odd_pitch<float>(by_rows ? depth + kLanes<float> : product.rows);
  const Scratch<float> a((by_rows ? product.rows : depth) * pitch), b(depth * kWidth);
  for (int64_t slot = 0; slot < product.slots; ++slot) {
    pair_rows(product.b.data + slot * product.depth * product.b.depth_step, product.b.depth_step,
              product.depth, std::min(product.width, kWidth), &b[slot * half * kWidth], kWidth);
    const float* source = product.a.data + slot * product.a.slot_step;
    if (!by_rows) {
      pair_rows(source, product.a.depth_step, product.depth, product.rows, &a[slot * half * pitch],
                pitch);
    }
    for (int64_t row = 0; by_rows && row < product.rows; ++row) {
      pair_columns(source + row * product.a.row_step, product.depth, &a[row * pitch + slot * half]);
    }
  }
  multiply<float, true>(
      {.a = {.data = a.data(), .row_step = by_rows ? pitch : 1, .depth_step = by_rows ? 1 : pitch},
       .b = {.data = b.data(), .depth_step = kWidth},
       .c = product.c,
       .rows = product.rows,
       .width = product.width,
       .depth = depth,
       .accumulate = product.accumulate,
       .next_b = product.next_b});
}

#else

inline bool has_fast_pairs() { return false; }
inline bool has_matrix_units() { return false; }

#endif

}  // namespace fracconv::FRACCONV_ISA
