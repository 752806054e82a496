// Three taps along one axis, as the fused kernels see them: where they read, and how the part of
// the map that they read is laid out in shared memory.
#pragma once

#include "conv/cuda/fused/tensor_cores.cuh"
#include "conv/cuda/steps.h"

namespace fracconv {

// Tap 1 is the centre pixel. Taps 0 and 2 lie to either side, `whole` pixels out and a fraction of
// the way to the next.
FRACCONV_INLINE Tap<float> outer_tap(Geometry geometry, int axis) {
  geometry.taps[0] = geometry.taps[1] = 3;  // As constants, they save a division in float64.
  return tap_of<float>(geometry, axis, 2);
}

// The lower of the two offsets that a tap reads.
FRACCONV_INLINE int lowest_offset(int tap, int whole) {
  return tap == 0 ? -whole - 1 : tap == 1 ? 0 : whole;
}

// Interpolates for the outer taps, in the precision of T.
template <typename T>
struct Reach {
  int whole;
  uint32_t near_scale, far_scale;

  // With `slope`, mix() gives the sample's derivative by the field, and not the sample.
  __device__ __forceinline__ Reach(const Geometry& geometry, int axis, bool slope = false) {
    const Tap<float> tap = outer_tap(geometry, axis);
    whole = tap.offset[0];
    near_scale = as_word(slope ? tap.slope(0) : tap.weight(0));
    far_scale = as_word(slope ? tap.slope(1) : tap.weight(1));
  }

  __device__ __forceinline__ int lowest(int tap) const { return lowest_offset(tap, whole); }

  // `lower` is the word at the tap's lowest offset, and `upper` the one a pixel further on.
  __device__ __forceinline__ uint32_t mix(int tap, uint32_t lower, uint32_t upper) const {
    return blend<T>(far_scale, tap == 0 ? lower : upper, near_scale, tap == 0 ? upper : lower);
  }

 private:
  __device__ __forceinline__ static uint32_t as_word(float value) {
    if constexpr (sizeof(T) == 4) {
      return bit_cast<uint32_t>(value);
    } else {
      return narrow<T>(value).bits * 0x10001u;
    }
  }
};

// The positions that the three taps of `kLength` neighbouring outputs read, numbered as "slots".
// While the taps' ranges overlap, the slots are one unbroken range. Once they part, the gaps are
// left out, so no field needs more than 3 kLength + 2 slots. For kLength = 4:
//
//   whole = 1   the slots hold offsets  -2 -1  0 1 2 3  4 5
//   whole = 9                           -10 -9 -8 -7 -6   0 1 2 3   9 10 11 12 13
template <int kLength>
struct Span {
  static constexpr int kMaxSlots = 3 * kLength + 2;
  int margin;  // Slots on each side of the outputs' own.
  int gap;     // Positions left out on each side.

  FRACCONV_INLINE explicit Span(int whole)
      : margin(smaller(whole, int{kLength}) + 1), gap(whole + 1 - margin) {}

  FRACCONV_INLINE int slots() const { return kLength + 2 * margin; }

  // The slot of the lowest offset that a tap of the first output reads.
  FRACCONV_INLINE int first_slot(int tap) const { return margin + lowest_offset(tap, margin - 1); }

  // From the first output's position.
  FRACCONV_INLINE int offset_of(int slot) const {
    const int offset = slot - margin;
    return offset < 0 ? offset - gap : offset < kLength ? offset : offset + gap;
  }
};

// Whether 0 <= index < size.
FRACCONV_INLINE bool within(int index, int size) { return unsigned(index) < unsigned(size); }

}  // namespace fracconv
