// The direct kernel's inner loops. A window is up to twelve of the target's pixels along a row, by
// one vector of channels, held in registers while every slot is added to them.
#pragma once

#include <span>

#include "common/cpu/vector.h"

namespace fracconv::FRACCONV_ISA {

// Windows come in fixed widths, so the last of a row may reach this many pixels past its end.
constexpr int kWindowOverrun = 3;

// Up to three slots along x that are as far apart as the window's pixels. What one reads for a
// pixel, the one before reads for the next pixel, so they can share their loads.
struct AdjacentSlots {
  static constexpr int kMost = 3;
  int64_t offset;  // Of the first one's pixel in the source, from the window's own.
  int count;
  int64_t weights[kMost];  // Added to a SourceRow's, each gives the index of a slot's weights.
};

// The row that one slot along y reads, of one of the group's source channels.
template <typename Real>
struct SourceRow {
  const Real* pixels;
  int64_t weights;
};

template <typename Real>
struct Window {
  std::span<const AdjacentSlots> along_x;
  std::span<const SourceRow<Real>> rows;
  int64_t source_start;  // The window's place in each of those rows.
  int64_t source_pitch;  // From one of the source's pixels to the next.
  int64_t source_step;   // In the source, from one of the window's pixels to the next.
  Real* target;
  int64_t target_step;

  // Sets the window's pixels to the bias plus the weighted source.
  template <int kPixels>
  FRACCONV_INLINE void convolve(const Real* weights, Vec<Real> bias) const {
    Vec<Real> sums[kPixels];
#pragma GCC unroll 12
    for (int p = 0; p < kPixels; ++p) sums[p] = bias;
    each_read([&](const Real* pixels, int64_t row_weights, const AdjacentSlots& slots,
                  auto count) FRACCONV_LAMBDA {
      Vec<Real> held[count.value];
      for (int s = 0; s < count.value; ++s)
        held[s] = load(weights + row_weights + slots.weights[s]);
      slide<kPixels, count.value>(pixels, [&](int p, int s, Vec<Real> value)
                                              FRACCONV_LAMBDA { sums[p] += held[s] * value; });
    });
#pragma GCC unroll 12
    for (int p = 0; p < kPixels; ++p) store(target + p * target_step, sums[p]);
  }

  // Adds the products of the window's pixels and the source's to each weight's place in `sums`.
  template <int kPixels>
  FRACCONV_INLINE void correlate(Real* sums) const {
    Vec<Real> held[kPixels];
#pragma GCC unroll 12
    for (int p = 0; p < kPixels; ++p) held[p] = load(target + p * target_step);
    each_read([&](const Real* pixels, int64_t row_weights, const AdjacentSlots& slots,
                  auto count) FRACCONV_LAMBDA {
      // Where registers allow, even and odd pixels are summed apart, which halves the waiting.
      constexpr int kSums = kVectorBytes == 64 || count.value == 1 ? 2 : 1;
      Vec<Real> partial[count.value][2];
      for (int s = 0; s < count.value; ++s)
        partial[s][0] = load(sums + row_weights + slots.weights[s]), partial[s][1] = Real(0);
      slide<kPixels, count.value>(pixels, [&](int p, int s, Vec<Real> value) FRACCONV_LAMBDA {
        partial[s][p % kSums] += held[p] * value;
      });
      for (int s = 0; s < count.value; ++s)
        store(sums + row_weights + slots.weights[s],
              kSums > 1 ? partial[s][0] + partial[s][1] : partial[s][0]);
    });
  }

  // Calls `body(first pixel, the row's weights, slots, their count as a type)` for every pairing of
  // a row with adjacent slots.
  template <typename Body>
  FRACCONV_INLINE void each_read(Body body) const {
    for (const AdjacentSlots slots : along_x) {
      const auto over_rows = [&](auto count) FRACCONV_LAMBDA {
        for (const SourceRow<Real>& row : rows)
          body(row.pixels + source_start + slots.offset * source_pitch, row.weights, slots, count);
      };
      if (slots.count == 1) over_rows(std::integral_constant<int, 1>{});
      if (slots.count == 2) over_rows(std::integral_constant<int, 2>{});
      if (slots.count == 3) over_rows(std::integral_constant<int, 3>{});
    }
  }

  // Loads each source pixel once, and calls `body(window's pixel, slot, value)` for all its uses.
  template <int kPixels, int kSlots, typename Body>
  FRACCONV_INLINE void slide(const Real* pixels, Body body) const {
#pragma GCC unroll 16
    for (int k = 0; k < kPixels + kSlots - 1; ++k, pixels += source_step) {
      // The empty statements hide a value's origin from the compiler. Without them it would keep
      // every address on the stack, and load each pixel again for every slot.
      asm("" : "+r"(pixels));
      Vec<Real> value = load(pixels);
#ifdef __AVX2__
      if constexpr (kSlots > 1) asm("" : "+v"(value.raw));
#endif
#pragma GCC unroll 3
      for (int s = 0; s < kSlots; ++s) {
        if (k - s >= 0 && k - s < kPixels) body(k - s, s, value);
      }
    }
  }
};

// Calls `body(first pixel, width as a type)` with windows that cover [0, count).
template <typename Body>
FRACCONV_INLINE void each_window(int64_t count, Body body) {
  int64_t first = 0;
  while (first < count) {
    const auto take = [&](auto pixels) FRACCONV_LAMBDA { body(first, pixels), first += pixels; };
    const int64_t left = count - first;
    // For 15 or 16 pixels, two windows of eight beat one of twelve and one of four, which has too
    // few independent sums to keep the processor busy.
    if (left > 16 || (left > 8 && left <= 14)) {
      take(std::integral_constant<int, 12>{});
    } else if (left > 4) {
      take(std::integral_constant<int, 8>{});
    } else {
      left > 2 ? take(std::integral_constant<int, 4>{}) : take(std::integral_constant<int, 2>{});
    }
  }
}

}  // namespace fracconv::FRACCONV_ISA
