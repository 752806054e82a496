// The inner loops of the direct CPU convolution: a window of up to twelve pixels along a row.
#pragma once

#include <span>

#include "common/cpu/vector.h"

namespace fracconv::FRACCONV_ISA {

constexpr int kWidestWindow = 12, kLongestRun = 3;

// Up to three weights whose pixels are as far apart as the window's. They share their loads.
struct Run {
  int64_t offset;  // Of its first pixel in the source, from the window's.
  int length;
  int64_t weights[kLongestRun];
};

// A row of the source, for one channel of the group.
template <typename Real>
struct Link {
  const Real* pixels;
  int64_t weights;
};

template <typename Real>
struct Window {
  std::span<const Run> runs;
  std::span<const Link<Real>> links;
  int64_t source, source_pitch, source_step;  // Its start in a link, and the gaps between pixels.
  Real* target;
  int64_t target_step;

  // Calls `body(pixels, the link's weights, run, length)` for every run of every link.
  template <typename Body>
  FRACCONV_INLINE void each_run(Body body) const {
    for (const Run run : runs) {
      const auto over_links = [&](auto length) FRACCONV_LAMBDA {
        for (const Link<Real>& link : links)
          body(link.pixels + source + run.offset * source_pitch, link.weights, run, length);
      };
      if (run.length == 1) over_links(std::integral_constant<int, 1>{});
      if (run.length == 2) over_links(std::integral_constant<int, 2>{});
      if (run.length == 3) over_links(std::integral_constant<int, 3>{});
    }
  }

  // Calls `body(pixel of the window, weight of the run, the source's value)`.
  template <int kPixels, int kLength, typename Body>
  FRACCONV_INLINE void slide(const Real* pixels, Body body) const {
#pragma GCC unroll 16
    for (int k = 0; k < kPixels + kLength - 1; ++k, pixels += source_step) {
      // Or the compiler keeps every address on the stack, and loads each value once a weight.
      asm("" : "+r"(pixels));
      Vec<Real> value = load(pixels);
#ifdef __AVX2__
      if constexpr (kLength > 1) asm("" : "+v"(value.raw));
#endif
#pragma GCC unroll 3
      for (int l = 0; l < kLength; ++l) {
        if (k - l >= 0 && k - l < kPixels) body(k - l, l, value);
      }
    }
  }

  template <int kPixels>
  FRACCONV_INLINE void convolve(const Real* weights, Vec<Real> bias) const {
    Vec<Real> sums[kPixels];
#pragma GCC unroll 12
    for (int p = 0; p < kPixels; ++p) sums[p] = bias;
    each_run([&](const Real* pixels, int64_t link, const Run& run, auto length) FRACCONV_LAMBDA {
      Vec<Real> held[length.value];
      for (int l = 0; l < length.value; ++l) held[l] = load(weights + link + run.weights[l]);
      slide<kPixels, length.value>(pixels, [&](int p, int l, Vec<Real> value)
                                               FRACCONV_LAMBDA { sums[p] += held[l] * value; });
    });
#pragma GCC unroll 12
    for (int p = 0; p < kPixels; ++p) store(target + p * target_step, sums[p]);
  }

  // Adds the products of the target's pixels and the source's to each weight's place in `sums`.
  template <int kPixels>
  FRACCONV_INLINE void correlate(Real* sums) const {
    Vec<Real> held[kPixels];
#pragma GCC unroll 12
    for (int p = 0; p < kPixels; ++p) held[p] = load(target + p * target_step);
    each_run([&](const Real* pixels, int64_t link, const Run& run, auto length) FRACCONV_LAMBDA {
      constexpr int kChains = kVectorBytes == 64 || length.value == 1 ? 2 : 1;
      Vec<Real> chains[length.value][2];
      for (int l = 0; l < length.value; ++l)
        chains[l][0] = load(sums + link + run.weights[l]), chains[l][1] = Real(0);
      slide<kPixels, length.value>(pixels, [&](int p, int l, Vec<Real> value) FRACCONV_LAMBDA {
        chains[l][p % kChains] += held[p] * value;
      });
      for (int l = 0; l < length.value; ++l)
        store(sums + link + run.weights[l],
              kChains > 1 ? chains[l][0] + chains[l][1] : chains[l][0]);
    });
  }
};

// Calls `body(first, pixels)` with windows that cover [0, count). The last may overrun by three.
template <typename Body>
FRACCONV_INLINE void each_window(int64_t count, Body body) {
  int64_t first = 0;
  while (first < count) {
    const auto take = [&](auto pixels) FRACCONV_LAMBDA { body(first, pixels), first += pixels; };
    const int64_t left = count - first;
    // Two windows of eight hide more latency than one of twelve and one of four.
    if (left > 16 || (left > 8 && left <= 14)) {
      take(std::integral_constant<int, kWidestWindow>{});
    } else if (left > 4) {
      take(std::integral_constant<int, 8>{});
    } else {
      left > 2 ? take(std::integral_constant<int, 4>{}) : take(std::integral_constant<int, 2>{});
    }
  }
}

}  // namespace fracconv::FRACCONV_ISA
