// Packing turns the taps' weights into the samples', and unpacking takes their gradient back.
//
// Weights are packed anew on every call. A cache could go stale unnoticed.
#pragma once

#include "conv/conv.h"
#include "conv/cpu/arrays.h"
#include "conv/cpu/cancellation.h"
#include "conv/cpu/staging.h"

namespace fracconv::FRACCONV_ISA {

// Some of the weight's channels, as one matrix for each tap. Vectors run along the columns: those
// are the output channels in the forward pass, and the input channels in the dense backward pass.
struct WeightSlice {
  int64_t first;  // The index in the weight of tap, row and column 0.
  int64_t rows, row_stride;
  int64_t columns, column_stride;
  int64_t pitch;  // The length of a row in a copy, where it is padded with zeros.

  int64_t matrix_size() const { return rows * pitch; }

  // Between the weight and a copy of (tap, row, pitch).
  template <typename Real>
  void read(const Map& weight, Real* taps) const {
    if (columns < pitch) std::fill_n(taps, weight.pixels() * matrix_size(), Real(0));
    copy<true>(weight, taps);
  }
  template <typename Real>
  void write(const Map& weight, Real* taps) const {
    copy<false>(weight, taps);
  }

 private:
  // One of rows, taps and columns is contiguous in the weight. Its vectors are read along that one.
  template <bool kReads, typename Real>
  void copy(const Map& weight, Real* buffer) const {
    with_real_dtype<Real>(weight.dtype, [&](auto element) {
      auto* start = weight.as<decltype(element)>() + first;
      const int64_t taps = weight.pixels(), tap_stride = weight.pixel_stride();
      if (row_stride == 1 && column_stride != 1) {
        for (int64_t tap = 0; tap < taps; ++tap) {
          copy_lanes<kReads>(start + tap * tap_stride, buffer + tap * matrix_size(),
                             {.lanes = columns,
                              .items = rows,
                              .lane_stride = column_stride,
                              .item_stride = 1,
                              .buffer_pitch = pitch});
        }
        return;
      }
      if (kReads && tap_stride == 1 && row_stride == taps && rows > 1) {
        // Nine taps would fill little of a vector, but here the next row's follow at once.
        const Scratch<Real*> targets(rows * taps);
        for (int64_t row = 0; row < rows; ++row) {
          for (int64_t tap = 0; tap < taps; ++tap)
            targets[row * taps + tap] = buffer + tap * matrix_size() + row * pitch;
        }
        const auto target_of = [table = targets.data()](int64_t i)
                                   FRACCONV_LAMBDA { return table[i]; };
        return transpose_into<true>(start, column_stride, target_of, columns, rows * taps);
      }
      for (int64_t row = 0; row < rows; ++row) {
        copy_lanes<kReads>(start + row * row_stride, buffer + row * pitch,
                           {.lanes = columns,
                            .items = taps,
                            .lane_stride = column_stride,
                            .item_stride = tap_stride,
                            .buffer_pitch = matrix_size()});
      }
    });
  }
};

// With the output channels as its columns.
template <typename Real>
WeightSlice whole_weight(const Map& weight) {
  return {.first = 0,
          .rows = weight.channels,
          .row_stride = weight.channel_stride(),
          .columns = weight.batch,
          .column_stride = weight.image_size(),
          .pitch = odd_pitch<Real>(weight.batch)};
}

// Gives the address of tap (a, b)'s matrix in a copy of the slice.
template <typename Real>
auto tap_finder(const Map& weight, const WeightSlice& slice, Real* taps) {
  return [taps, size = slice.matrix_size(), width = weight.width](int64_t a, int64_t b) {
    return taps + (a * width + b) * size;
  };
}

// Likewise for the matrices of the samples, if they follow each other.
template <typename Real>
auto sample_finder(const Plans& plans, const WeightSlice& slice, Real* first) {
  return [first, size = slice.matrix_size(), across = plans.x.samples()](int64_t i, int64_t j) {
    return first + (i * across + j) * size;
  };
}

// Whether the samples' matrices are the taps', in the order of a copy of the slice.
template <typename Sample>
bool holds_taps(const Plans& plans, const WeightSlice& slice, Sample sample) {
  const auto* last = sample(plans.y.samples() - 1, plans.x.samples() - 1);
  return plans.keeps_taps() && last - sample(0, 0) == (plans.samples() - 1) * slice.matrix_size();
}

// `sample(i, j)` is where the matrix of the i-th sample along y and j-th along x goes.
template <typename Real, typename Sample>
void pack_weights(const Plans& plans, const Map& weight, const WeightSlice& slice, Sample sample) {
  if (holds_taps(plans, slice, sample)) return slice.read(weight, sample(0, 0));
  const Scratch<Real> taps(weight.pixels() * slice.matrix_size());
  slice.read(weight, taps.data());
  mix<Real>(plans.y.mixing, {0, plans.y.samples()}, plans.x.mixing, slice.matrix_size(),
            tap_finder(weight, slice, taps.data()), sample);
}

// The field's gradient, or a thread's part of it, by axis.
struct FieldGradient {
  double values[2] = {};
  Cancellation cancellation[2];

  void operator+=(const FieldGradient& other) {
    for (int axis = 0; axis < 2; ++axis)
      values[axis] += other.values[axis], cancellation[axis] += other.cancellation[axis];
  }
};

// What a backward pass, or a part of it, finds besides the gradients of the input and the weight.
struct Gradients {
  FieldGradient field;
  Cancellation of_input, of_weight;

  void operator+=(const Gradients& other) {
    field += other.field, of_input += other.of_input, of_weight += other.of_weight;
  }
};

// `sample(i, j)` holds the gradient of the packed weights. Calls `take` with the taps' gradient, as
// a copy of the slice. The field's follows too, along the axes that do not interpolate.
template <typename Real, typename Sample, typename Take>
Gradients unpack_gradient(const Plans& plans, const ConvParams& params, const WeightSlice& slice,
                          Sample sample, Take take) {
  const Map& weight = params.weight;
  const AxisPlan &y = plans.y, &x = plans.x;
  const bool for_field = params.grad_field && !(y.interpolates && x.interpolates);
  const bool mixes = !holds_taps(plans, slice, sample);
  const int64_t size = weight.pixels() * slice.matrix_size();
  const Scratch<Real> mixed(mixes || for_field ? size : 0), taps(for_field ? size : 0);
  Matrix squares(plans.uses_winograd() ? y.mixing.rows : 0, x.mixing.rows);
  for (int64_t i = 0; i < squares.rows; ++i) {
    for (int64_t j = 0; j < squares.columns; ++j)
      squares(i, j) = dot(sample(i, j), sample(i, j), slice.matrix_size());
  }
  const auto mix_back = [&](const Matrix& along_y, const Matrix& along_x) {
    mix<Real>(along_y.transposed(), {0, along_y.columns}, along_x.transposed(), slice.matrix_size(),
              sample, tap_finder(weight, slice, mixed.data()));
    Cancellation found;
    if (!plans.uses_winograd()) return found;
    for (int64_t i = 0; i < squares.rows; ++i) {
      for (int64_t j = 0; j < squares.columns; ++j)
        found.terms += squares(i, j) * along_y.sum_of_squares(i) * along_x.sum_of_squares(j);
    }
    found.results = dot(mixed.data(), mixed.data(), size);
    return found;
  };

  Gradients found;
  if (mixes) found.of_weight = mix_back(y.mixing, x.mixing);
  take(mixes ? mixed.data() : sample(0, 0));
  if (!for_field) return found;

  slice.read(weight, taps.data());
  for (int axis = 0; axis < 2; ++axis) {
    if (plans.along(axis).interpolates) continue;
    Cancellation& cancelled = found.field.cancellation[axis];
    cancelled = axis ? mix_back(y.mixing, x.mixing_slope) : mix_back(y.mixing_slope, x.mixing);
    // A slope is a difference of neighbours, which on a smooth map cancels by any method. Its error
    // need only be small beside the neighbours themselves.
    cancelled.results += found.of_weight.results;
    found.field.values[axis] = dot(taps.data(), mixed.data(), size);
  }
  return found;
}

// For a slice whose gradient is complete in `packed`.
template <typename Real>
Gradients write_unpacked_gradient(const Plans& plans, const ConvParams& params,
                                  const WeightSlice& slice, Real* packed) {
  return unpack_gradient<Real>(plans, params, slice, sample_finder(plans, slice, packed),
                               [&](Real* grad_taps) {
                                 if (params.grad_weight.data)
                                   slice.write(params.grad_weight, grad_taps);
                               });
}

inline void write_field_gradient(const ConvParams& params, const Gradients& found) {
  if (params.grad_field) std::copy_n(found.field.values, 2, params.grad_field);
}

template <typename Real>
void read_bias(const ConvParams& params, IndexRange channels, Real* target) {
  for (int64_t i = 0; params.bias && i < channels.count; ++i) {
    target[i] = load_as<Real>(params.bias, params.weight.dtype, channels.first + i);
  }
}

}  // namespace fracconv::FRACCONV_ISA
