// Where the taps of a fractional convolution fall. Defined in fracconv/reference/conv.py.
#pragma once

#include "common/kernel.h"

namespace fracconv {

// Offsets along an axis are 32-bit, and a position plus an offset must fit as well.
constexpr int64_t kMaxSide = int64_t{1} << 29;

// (height, width) in pixels: the two numbers, or the tensor that `data` points to if there is one.
struct Field {
  double fixed[2];
  const void* data = nullptr;
  DType dtype = DType::float32;
  int64_t stride = 1;

  FRACCONV_INLINE double along(int axis) const {
    return data ? load_as<double>(data, dtype, axis * stride) : fixed[axis];
  }
};

// Axis 0 is y and axis 1 is x.
struct Geometry {
  int taps[2];
  int stride[2];
  int side[2];  // Of the input.
  Field field;
};

// A tap reads (1 - fraction) of the pixel at offset[0] and `fraction` of the one at offset[1],
// which is the next one away from the centre. So on a pixel, `rate` times their difference is the
// derivative as the field grows.
template <typename Real>
struct Tap {
  int offset[2];
  Real fraction;
  Real rate;  // d fraction / d field

  FRACCONV_INLINE Real weight(int end) const { return end ? fraction : 1 - fraction; }
  FRACCONV_INLINE Real slope(int end) const { return end ? rate : -rate; }
  // An end that adds nothing is not read, so an infinity there does not become NaN.
  FRACCONV_INLINE bool uses(int end, bool with_slope) const {
    return end == 0 || fraction != 0 || (with_slope && rate != 0);
  }
};

// The position is split into whole and fraction once, in double: x + p in float32 would lose the
// fraction on a wide map.
template <typename Real>
FRACCONV_INLINE Tap<Real> tap_of(const Geometry& geometry, int axis, int index) {
  for (int any = 0; any < 2; ++any) {
    if (geometry.taps[any] > 1 && !is_finite(geometry.field.along(any))) {
      return {{0, 0}, Real(NAN), Real(NAN)};
    }
  }
  const int gaps = geometry.taps[axis] - 1, steps = 2 * index - gaps;
  if (steps == 0) return {{0, 0}, 0, 0};
  const double field = geometry.field.along(axis), size = fabs(double(steps));
  const double reach = size * (larger(field, 1.0) - 1) / (2 * gaps);
  // Past the side of the map, every offset reads zeros alike.
  const double limited = smaller(reach, double(geometry.side[axis]));
  const int whole = int(limited), sign = steps < 0 ? -1 : 1;
  return {{sign * whole, sign * (whole + 1)},
          Real(limited - whole),
          Real(field < 1 ? 0 : size / (2 * gaps))};
}

}  // namespace fracconv
