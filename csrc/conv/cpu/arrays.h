// Weighted sums and dot products of arrays. Every length is a whole number of vectors.
#pragma once

#include "common/cpu/vector.h"
#include "conv/cpu/grid.h"
#include "conv/cpu/plan.h"

namespace fracconv::FRACCONV_ISA {

template <typename Real>
struct Term {
  const Real* source;
  Real scale;
};

template <int kCount, typename Real>
FRACCONV_INLINE void combine_few(Real* target, int64_t length, const Term<Real>* terms,
                                 bool accumulate) {
  const Real* sources[kCount];
  Vec<Real> scales[kCount];
  for (int i = 0; i < kCount; ++i) sources[i] = terms[i].source, scales[i] = terms[i].scale;
  for (int64_t offset = 0; offset < length; offset += kLanes<Real>) {
    Vec<Real> sum = scales[0] * load(sources[0] + offset);
    for (int i = 1; i < kCount; ++i) sum += scales[i] * load(sources[i] + offset);
    store(target + offset, accumulate ? sum + load(target + offset) : sum);
  }
}

template <typename Real>
FRACCONV_INLINE void add_to(Real* target, const Real* source, int64_t length) {
  const Term<Real> term{.source = source, .scale = 1};
  combine_few<1>(target, length, &term, true);
}

template <typename Real>
void clear(Real* target, int64_t length, int64_t threads) {
  Grid(threads, {length, kLanes<Real>}).run([=](const Grid::Cell& cell) {
    std::fill_n(target + cell[0].first, cell[0].count, Real(0));
  });
}

// target = the sum of the scaled terms, taken four in a sweep.
template <typename Real>
FRACCONV_INLINE void combine(Real* target, int64_t length, const Term<Real>* terms, int64_t count) {
  const int64_t odd_ones = count % 4;
  if (count == 0) std::fill_n(target, length, Real(0));
  if (odd_ones == 1) combine_few<1>(target, length, terms, false);
  if (odd_ones == 2) combine_few<2>(target, length, terms, false);
  if (odd_ones == 3) combine_few<3>(target, length, terms, false);
  for (int64_t done = odd_ones; done < count; done += 4)
    combine_few<4>(target, length, terms + done, done > 0);
}

// out(i, j) = the sum over a and b of along_y(i, a) along_x(j, b) in(a, b) for i in `rows`, where
// `in` and `out` give the addresses of arrays of `length`. It sums over a first, a piece that fits
// L1 at a time.
template <typename Real, typename In, typename Out>
void mix(const Matrix& along_y, IndexRange rows, const Matrix& along_x, int64_t length, In in,
         Out out) {
  constexpr int64_t kPiece = 512;
  const Scratch<Real> half_mixed(along_x.columns * kPiece);
  const Scratch<Term<Real>> terms(std::max(along_y.columns, along_x.columns));
  const auto apply = [&](const Matrix& matrix, int64_t row, Real* target, int64_t count,
                         auto source) {
    int64_t used = 0;
    for (int64_t column = 0; column < matrix.columns; ++column) {
      if (matrix(row, column) != 0)
        terms[used++] = {.source = source(column), .scale = Real(matrix(row, column))};
    }
    combine(target, count, terms.data(), used);
  };
  for (int64_t first = 0; first < length; first += kPiece) {
    const int64_t count = std::min(kPiece, length - first);
    for (int64_t i = rows.first; i < rows.end(); ++i) {
      for (int64_t b = 0; b < along_x.columns; ++b) {
        apply(along_y, i, &half_mixed[b * kPiece], count,
              [&](int64_t a) { return in(a, b) + first; });
      }
      for (int64_t j = 0; j < along_x.rows; ++j) {
        apply(along_x, j, out(i, j) + first, count,
              [&](int64_t b) { return &half_mixed[b * kPiece]; });
      }
    }
  }
}

// A dot product, but for the last sum across the lanes.
template <typename Real>
FRACCONV_INLINE Vec<Real> dot_by_lane(const Real* a, const Real* b, int64_t length) {
  Vec<Real> sum = Real(0);
  for (int64_t i = 0; i < length; i += kLanes<Real>) sum += load(a + i) * load(b + i);
  return sum;
}

// In pieces, which keeps its precision and lets the processor work on several at once.
template <typename Real>
double dot(const Real* a, const Real* b, int64_t length) {
  constexpr int64_t kPiece = 16 * kLanes<Real>;
  double sum = 0;
  for (int64_t first = 0; first < length; first += kPiece)
    sum += dot_by_lane(a + first, b + first, std::min(kPiece, length - first)).sum();
  return sum;
}

}  // namespace fracconv::FRACCONV_ISA
