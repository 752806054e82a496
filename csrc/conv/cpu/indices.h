// Index arithmetic for the CPU convolution.
#pragma once

#include <array>

#include "common/cpu/runtime.h"

namespace fracconv {

struct IndexRange {
  int64_t first, count;

  FRACCONV_INLINE int64_t end() const { return first + count; }
  FRACCONV_INLINE IndexRange shifted(int64_t by) const { return {first + by, count}; }
  FRACCONV_INLINE bool holds(int64_t index) const {
    return uint64_t(index - first) < uint64_t(count);
  }
};

// If it is empty, it still starts within `a`, or at its end.
FRACCONV_INLINE IndexRange overlap(IndexRange a, IndexRange b) {
  const int64_t first = std::clamp(b.first, a.first, a.end());
  return {.first = first, .count = std::clamp(b.end(), first, a.end()) - first};
}

// Calls `body(piece)` over the range, with pieces of `most` and a shorter last one.
template <typename Body>
FRACCONV_INLINE void each_piece(IndexRange range, int64_t most, Body body) {
  for (int64_t first = range.first; first < range.end(); first += most)
    body(IndexRange{first, std::min(most, range.end() - first)});
}

// Part `index`, when [0, total) is cut into near-equal `parts` at multiples of `unit`.
FRACCONV_INLINE IndexRange part_of(int64_t total, int64_t parts, int64_t index, int64_t unit = 1) {
  const int64_t first = cut(total, parts, index, unit);
  return {.first = first, .count = cut(total, parts, index + 1, unit) - first};
}

FRACCONV_INLINE IndexRange part_of(IndexRange range, int64_t parts, int64_t index,
                                   int64_t unit = 1) {
  return part_of(range.count, parts, index, unit).shifted(range.first);
}

// The size of the pieces, when `total` is cut into the fewest near-equal ones of at most `most`.
FRACCONV_INLINE int64_t piece_size(int64_t total, int64_t most) {
  return ceil_div(total, ceil_div(total, most));
}

// The coordinates of element `index` in an array of this shape, whose last axis changes fastest.
template <size_t kAxes>
FRACCONV_INLINE std::array<int64_t, kAxes> unravel(int64_t index, const int64_t (&shape)[kAxes]) {
  std::array<int64_t, kAxes> coordinates;
  for (size_t axis = kAxes - 1; axis > 0; --axis) {
    coordinates[axis] = index % shape[axis];
    index /= shape[axis];
  }
  coordinates[0] = index;
  return coordinates;
}

// A distance between rows of at least `count` elements. It is an odd number of cache lines, since
// rows that lie a power of two apart would compete for the same few places in the cache.
template <typename Real>
FRACCONV_INLINE int64_t odd_pitch(int64_t count) {
  constexpr int64_t kLine = 64 / sizeof(Real);
  return (ceil_div(count, kLine) | 1) * kLine;
}

}  // namespace fracconv
