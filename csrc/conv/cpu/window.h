// The direct kernel's inner loops. A window is up to twelve of the target's pixels along a row, by
// one vector of channels, held in registers while every slot is added to them.
#pragma once

#include <span>

#include "common/cpu/vector.h"

namespace fracconv::FRACCONV_ISA {

// Some slots along x that are as far apart as the window's pixels. What one reads for a pixel, the
// one before reads for the next pixel, so they can share their loads.
struct AdjacentSlots {
  static constexpr int kMost = kVectorBytes == 64 ? 5 : 3;  // Their weights need registers.
  int64_t offset;  // Of the first one's pixel in the source, from the window's own.
  int count;
  int64_t weights[kMost];  // Added to a SourceRow's, each gives the index of a slot's weights.
  uint32_t on_map = 0;     // For one window: bit k says whether its k-th load is.
};

// The row that one slot along y reads, of one of the group's source channels.
template <typename T>
struct SourceRow {
  const T* pixels;
  int64_t weights;
};

template <typename T>
struct Window {
  using Real = RealOf<T>;

  std::span<const AdjacentSlots> along_x;
  std::span<const SourceRow<T>> rows;
  int64_t source_start;  // The window's place in each of those rows.
  int64_t source_pitch;  // From one of the source's pixels to the next.
  int64_t source_step;   // In the source, from one of the window's pixels to the next.
  T* target;
  int64_t target_step;
  int count;  // Windows come in fixed widths, so the last of a row may have fewer pixels than that.

  // Sets the window's pixels to the bias plus the weighted source.
  template <int kPixels>
  FRACCONV_INLINE void convolve(const Real* weights, Vec<Real> bias) const {
    Vec<Real> sums[kPixels];
#pragma GCC unroll 12
    for (int p = 0; p < kPixels; ++p) sums[p] = bias;
    each_read([&](const T* pixels, int64_t row_weights, const AdjacentSlots& slots, auto size)
                  FRACCONV_LAMBDA {
                    Vec<Real> held[size.value];
                    for (int s = 0; s < size.value; ++s)
                      held[s] = load(weights + row_weights + slots.weights[s]);
                    slide<kPixels, size.value>(pixels, slots.on_map,
                                               [&](int p, int s, Vec<Real> value)
                                                   FRACCONV_LAMBDA { sums[p] += held[s] * value; });
                  });
#pragma GCC unroll 12
    for (int p = 0; p < kPixels; ++p) {
      if (p < kPixels - 3 || p < count) store(target + p * target_step, sums[p]);
    }
  }

  // Adds the products of the window's pixels and the source's to each weight's place in `sums`,
  // but for the first `lanes_done`.
  template <int kPixels>
  FRACCONV_INLINE void correlate(Real* sums, int64_t lanes_done) const {
    Vec<Real> held[kPixels];
#pragma GCC unroll 12
    for (int p = 0; p < kPixels; ++p)
      held[p] = p < kPixels - 3 || p < count ? load(target + p * target_step) : Real(0);
    if (lanes_done > 0) {
#pragma GCC unroll 12
      for (int p = 0; p < kPixels; ++p)
        held[p] = choose(first_lanes<Real>(lanes_done), Vec<Real>(Real(0)), held[p]);
    }
    each_read([&](const T* pixels, int64_t row_weights, const AdjacentSlots& slots,
                  auto size) FRACCONV_LAMBDA {
      // Where registers allow, even and odd pixels are summed apart, which halves the waiting.
      constexpr int kSums = kVectorBytes == 64 || size.value == 1 ? 2 : 1;
      Vec<Real> partial[size.value][2];
      for (int s = 0; s < size.value; ++s)
        partial[s][0] = load(sums + row_weights + slots.weights[s]), partial[s][1] = Real(0);
      slide<kPixels, size.value>(pixels, slots.on_map,
                                 [&](int p, int s, Vec<Real> value)
                                     FRACCONV_LAMBDA { partial[s][p % kSums] += held[p] * value; });
      for (int s = 0; s < size.value; ++s)
        store(sums + row_weights + slots.weights[s],
              kSums > 1 ? partial[s][0] + partial[s][1] : partial[s][0]);
    });
  }

  // Calls `body(first pixel, the row's weights, slots, their count as a type)` for every pairing of
  // a row with adjacent slots.
  template <typename Body>
  FRACCONV_INLINE void each_read(Body body) const {
    for (const AdjacentSlots& slots : along_x) {
      const auto over_rows = [&](auto size) FRACCONV_LAMBDA {
        for (const SourceRow<T>& row : rows)
          body(row.pixels + source_start + slots.offset * source_pitch, row.weights, slots, size);
      };
      if (slots.count == 1) over_rows(std::integral_constant<int, 1>{});
      if (slots.count == 2) over_rows(std::integral_constant<int, 2>{});
      if (slots.count == 3) over_rows(std::integral_constant<int, 3>{});
      if constexpr (AdjacentSlots::kMost == 5) {
        if (slots.count == 4) over_rows(std::integral_constant<int, 4>{});
        if (slots.count == 5) over_rows(std::integral_constant<int, 5>{});
      }
    }
  }

  // Loads each source pixel once, and calls `body(window's pixel, slot, value)` for all its uses.
  template <int kPixels, int kSlots, typename Body>
  FRACCONV_INLINE void slide(const T* pixels, uint32_t on_map, Body body) const {
#pragma GCC unroll 16
    for (int k = 0; k < kPixels + kSlots - 1; ++k, pixels += source_step) {
      // The empty statements hide a value's origin from the compiler. Without them it would keep
      // every address on the stack, and load each pixel again for every slot.
      asm("" : "+r"(pixels));
      if (__builtin_expect(!(on_map >> k & 1), 0)) continue;
      Vec<Real> value = load(pixels);
#ifdef __AVX2__
      if constexpr (kSlots > 1) asm("" : "+v"(value.raw));
#endif
#pragma GCC unroll 5
      for (int s = 0; s < kSlots; ++s) {
        if (k - s >= 0 && k - s < kPixels) body(k - s, s, value);
      }
    }
  }
};

// How many pixels the next window takes. For 13 to 16, two windows of eight beat one of twelve and
// one of four, which has too few independent sums to keep the processor busy.
inline int64_t window_size(int64_t left) { return left > 16 ? 12 : left > 12 ? 8 : left; }

// Calls `body(width as a type)`.
template <typename Body>
FRACCONV_INLINE void with_window_width(int count, Body body) {
  if (count > 8) return body(std::integral_constant<int, 12>{});
  count > 4 ? body(std::integral_constant<int, 8>{}) : body(std::integral_constant<int, 4>{});
}

// Brings some memory into the cache, over a number of calls.
class Fetcher {
  static constexpr int64_t kLine = 64;

 public:
  Fetcher(std::span<const std::byte> memory, int64_t calls)
      : next_(intptr_t(memory.data())), lines_each_(ceil_div(memory.size(), kLine * calls)) {}

  FRACCONV_INLINE void fetch_some() {
#pragma GCC unroll 4
    for (int64_t line = 0; line < lines_each_; ++line, next_ += kLine)
      __builtin_prefetch(reinterpret_cast<const void*>(next_), 0, 2);
  }

 private:
  intptr_t next_;
  int64_t lines_each_;
};

}  // namespace fracconv::FRACCONV_ISA
