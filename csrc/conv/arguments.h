// Checks that the convolution's bindings share.
#pragma once

#include "common/binding.h"
#include "conv/conv.h"

namespace fracconv {

struct Pair {
  int64_t height, width;
};

inline Field field_of(const OptionalTensor& field, double height, double width,
                      const Tensor& like) {
  if (!field) {
    require(height >= 1 && width >= 1 && is_finite(height) && is_finite(width),
            "field must be finite and at least 1, got (", height, ", ", width, ")");
    return {.fixed = {height, width}};
  }
  require_device(*field, "field", like);
  require_shape(*field, "field", {2});
  return {.fixed = {},
          .data = field->data_ptr(),
          .dtype = dtype_of(*field, "field"),
          .stride = field->stride(0)};
}

inline Geometry geometry_of(Pair side, Pair taps, Pair stride, const Field& field) {
  require(side.height <= kMaxSide && side.width <= kMaxSide,
          "input must be at most 2^29 pixels a side, got ", side.height, " x ", side.width);
  require(taps.height >= 1 && taps.width >= 1 && taps.height <= kMaxSide / taps.width,
          "weight must have 1 to 2^29 taps, got ", taps.height, " x ", taps.width);
  require(stride.height >= 1 && stride.width >= 1, "stride must be at least 1, got (",
          stride.height, ", ", stride.width, ")");
  // A stride past the side gives one output, as the side itself does.
  const auto limit = [](int64_t step, int64_t size) {
    return int(smaller(step, larger<int64_t>(size, 1)));
  };
  return {.taps = {int(taps.height), int(taps.width)},
          .stride = {limit(stride.height, side.height), limit(stride.width, side.width)},
          .side = {int(side.height), int(side.width)},
          .field = field};
}

inline void require_groups(int64_t groups, int64_t channels, const char* name) {
  require(groups >= 1 && channels % groups == 0, "groups must be positive and divide the ",
          channels, " channels of ", name, ", got ", groups);
}

// May replace `bias` by a contiguous copy.
inline const void* bias_data(OptionalTensor& bias, const Tensor& like, int64_t outputs) {
  if (!bias) return nullptr;
  require_like(*bias, "bias", like, {outputs});
  if (!bias->is_contiguous()) bias = torch::stable::contiguous(*bias);
  return bias->data_ptr();
}

// The gradient of the field comes back in float64, whatever the field's dtype.
inline Tensor empty_field_gradient(const Tensor& like, bool wanted) {
  return empty(like, {wanted ? 2 : 0}, ScalarType::Double);
}

}  // namespace fracconv
