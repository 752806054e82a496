// The matrix product behind all three passes of the dense kernel.
//
// It keeps six rows of the result, a panel wide, in registers. For each step along the depth it
// loads one row of B, and multiplies it by six numbers of A that are each copied to all lanes.
#pragma once

#include "common/cpu/vector.h"

namespace fracconv::FRACCONV_ISA {

// That makes 24 sums for AVX-512's 32 registers, and 12 for the others' 16.
constexpr int kRegisterRows = 6, kPanelVectors = kTarget == Target::avx512 ? 4 : 2;
template <typename Real>
constexpr int kPanel = kPanelVectors * kLanes<Real>;

// The depth of one product: a panel of B this deep stays in L1.
constexpr int64_t kMaxDepth = kTarget == Target::avx512 ? 96 : 256;

// C[rows, width] = A[rows, slots x depth] B[slots x depth, width], or += with `accumulate`. Of a
// greater width, only the first panel is made. Rows of B and C are contiguous, in whole vectors.
template <typename Real>
struct Product {
  struct A {
    const Real* data;
    int64_t row_step, depth_step, slot_step = 0;
  } a;
  struct B {
    const Real* data;
    int64_t depth_step;
  } b;
  struct C {
    Real* data;
    int64_t row_step;
  } c;
  int64_t rows, width, depth;
  int64_t slots = 1;
  bool accumulate;
  const Real* next_b = nullptr;  // Fetched into the cache meanwhile, as much of it as B holds.
  bool fetches_a = false;        // Whether A's next rows are too. They must run along the depth.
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
FRACCONV_INLINE void multiply_rows(const Product<Real>& product, int64_t first_row) {
  constexpr int lanes = kLanes<Real>;
  const int64_t a_row = product.a.row_step, a_step = product.a.depth_step;
  const int64_t b_step = product.b.depth_step;
  Real* c = product.c.data + first_row * product.c.row_step;
  Vec<Real> sums[kRows][kVectors];
#pragma GCC unroll 12
  for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) sums[row][v] = Real(0);
    for (int line = 0; line < kVectors * lanes; line += 64 / sizeof(Real)) {
      __builtin_prefetch(c + row * product.c.row_step + line);
    }
  }
  const Real* b = product.b.data;
  for (int64_t slot = 0; slot < product.slots; ++slot) {
    const Real* a = product.a.data + first_row * a_row + slot * product.a.slot_step;
#pragma GCC unroll 4
    for (int64_t k = product.depth; k > 0; --k, a += a_step, b += b_step) {
      Vec<Real> columns[kVectors];
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) columns[v] = load(b + v * lanes);
#pragma GCC unroll 12
      for (int row = 0; row < kRows; ++row) {
        const Vec<Real> value = a[row * a_row];
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v) add_product<kPairs>(sums[row][v], value, columns[v]);
      }
    }
  }
  const int64_t c_row = product.c.row_step;
  const bool accumulate = product.accumulate;
#pragma GCC unroll 12
  for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      store(c + v * lanes, accumulate ? sums[row][v] + load(c + v * lanes) : sums[row][v]);
    }
    c += c_row;
    // Hides the pointer's value. Otherwise the compiler works out all the addresses beforehand, and
    // has to keep them on the stack.
    asm("" : "+r"(c));
  }
}

// The last rows, of which there are at most kRows.
template <int kRows, int kVectors, bool kPairs, typename Real>
FRACCONV_INLINE void multiply_rest(const Product<Real>& product, int64_t first_row) {
  if (product.rows - first_row == kRows)
    return multiply_rows<kRows, kVectors, kPairs>(product, first_row);
  if constexpr (kRows > 1) multiply_rest<kRows - 1, kVectors, kPairs>(product, first_row);
}

template <typename Real, bool kPairs = false, int kVectors = kPanelVectors>
__attribute__((noinline)) void multiply(const Product<Real>& product) {
  if constexpr (kVectors > 1) {
    if (product.width <= (kVectors - 1) * kLanes<Real>)
      return multiply<Real, kPairs, kVectors - 1>(product);
  }
  // The next B is fetched a little at each step.
  constexpr int kLine = 64 / sizeof(Real);
  const int64_t steps = product.rows / kRegisterRows;
  const int64_t next_size = product.slots * product.depth * kVectors * kLanes<Real>;
  const int64_t lines_each = product.next_b ? next_size / kLine / (steps + 1) : 0;
  const Real* next = product.next_b;
  int64_t step = 0;
  // Six sums of one vector each would leave the processor waiting for them.
  for (; kVectors == 1 && step + 2 <= steps; step += 2) {
    if constexpr (kVectors == 1)
      multiply_rows<2 * kRegisterRows, 1, kPairs>(product, step * kRegisterRows);
  }
  for (; step < steps; ++step) {
    for (int64_t line = 0; line < lines_each; ++line, next += kLine) __builtin_prefetch(next, 0, 2);
    if (product.fetches_a) {
      const Real* row = product.a.data + (step + 1) * kRegisterRows * product.a.row_step;
      for (int i = 0; i < kRegisterRows; ++i, row += product.a.row_step) {
        for (int64_t k = 0; k < product.depth; k += kLine) __builtin_prefetch(row + k);
      }
    }
    multiply_rows<kRegisterRows, kVectors, kPairs>(product, step * kRegisterRows);
  }
  multiply_rest<kRegisterRows - 1, kVectors, kPairs>(product, steps * kRegisterRows);
}

}  // namespace fracconv::FRACCONV_ISA
