// The register-tiled matrix product behind all three passes of the CPU convolution.
#pragma once

#include "common/cpu/vector.h"

namespace fracconv::FRACCONV_ISA {

// 12 or 24 accumulators, of 16 or 32 registers.
constexpr int kTileRows = 6, kTileVectors = kTarget == Target::avx512 ? 4 : 2;
template <typename Real>
constexpr int kPanel = kTileVectors * kLanes<Real>;

// The depth of one product: a panel of B this deep stays in L1.
constexpr int64_t kMaxDepth = kTarget == Target::avx512 ? 96 : 256;

// C[rows, width] (+)= A[rows, segments x depth] B[segments x depth, width], at most a panel wide.
template <typename Real>
struct Product {
  const Real* a;
  int64_t a_row, a_step, a_segment;  // From row to row, along the depth, and between segments.
  const Real* b;
  int64_t b_step;
  Real* c;
  int64_t c_row;
  int64_t rows, width, depth, segments;
  bool accumulate;
  const Real* upcoming;  // As much memory from here on as B holds is fetched meanwhile.
};

// With kPairs, each lane holds two bfloat16 numbers that are adjacent along the depth.
template <bool kPairs, typename Real>
FRACCONV_INLINE void add_product(Vec<Real>& sum, Vec<Real> a, Vec<Real> b) {
#ifdef __AVX512BF16__
  if constexpr (kPairs) {
    sum = _mm512_dpbf16_ps(sum.raw, __m512bh(a.raw), __m512bh(b.raw));
    return;
  }
#endif
  sum += a * b;
}

template <int kRows, int kVectors, bool kPairs, typename Real>
FRACCONV_INLINE void multiply_tile(const Product<Real>& product, int64_t first_row) {
  constexpr int lanes = kLanes<Real>;
  const int64_t a_row = product.a_row, a_step = product.a_step, b_step = product.b_step;
  Real* c = product.c + first_row * product.c_row;
  Vec<Real> sums[kRows][kVectors];
#pragma GCC unroll 8
  for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) sums[row][v] = Real(0);
    for (int line = 0; line < kVectors * lanes; line += 64 / sizeof(Real)) {
      __builtin_prefetch(c + row * product.c_row + line);
    }
  }
  const Real* b = product.b;
  for (int64_t segment = 0; segment < product.segments; ++segment) {
    const Real* a = product.a + first_row * a_row + segment * product.a_segment;
#pragma GCC unroll 4
    for (int64_t k = product.depth; k > 0; --k, a += a_step, b += b_step) {
      Vec<Real> columns[kVectors];
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) columns[v] = load(b + v * lanes);
#pragma GCC unroll 8
      for (int row = 0; row < kRows; ++row) {
        const Vec<Real> value = a[row * a_row];
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v) add_product<kPairs>(sums[row][v], value, columns[v]);
      }
    }
  }
  const int64_t c_row = product.c_row;
  const bool accumulate = product.accumulate;
#pragma GCC unroll 8
  for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      store(c + v * lanes, accumulate ? sums[row][v] + load(c + v * lanes) : sums[row][v]);
    }
    c += c_row;
    asm("" : "+r"(c));  // Or the compiler keeps every address of the tile on the stack.
  }
}

template <int kRows, int kVectors, bool kPairs, typename Real>
FRACCONV_INLINE void multiply_rest(const Product<Real>& product, int64_t first_row) {
  if (product.rows - first_row == kRows)
    return multiply_tile<kRows, kVectors, kPairs>(product, first_row);
  if constexpr (kRows > 1) multiply_rest<kRows - 1, kVectors, kPairs>(product, first_row);
}

template <typename Real, bool kPairs = false, int kVectors = kTileVectors>
__attribute__((noinline)) void multiply(const Product<Real>& product) {
  if constexpr (kVectors > 1) {
    if (product.width <= (kVectors - 1) * kLanes<Real>)
      return multiply<Real, kPairs, kVectors - 1>(product);
  }
  constexpr int kLine = 64 / sizeof(Real);
  const int64_t tiles = product.rows / kTileRows;
  const int64_t lines =
      product.upcoming ? (1 + kPairs) * product.segments * product.depth * kPanel<Real> / kLine : 0;
  const int64_t lines_each = lines / (tiles + 1);
  const Real* upcoming = product.upcoming;
  for (int64_t tile = 0; tile < tiles; ++tile) {
    for (int64_t line = 0; line < lines_each; ++line, upcoming += kLine)
      __builtin_prefetch(upcoming, 0, 2);
    multiply_tile<kTileRows, kVectors, kPairs>(product, tile * kTileRows);
  }
  multiply_rest<kTileRows - 1, kVectors, kPairs>(product, tiles * kTileRows);
}

}  // namespace fracconv::FRACCONV_ISA
