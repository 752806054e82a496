// The steps around the dense kernel's matrix products: from pixels to a block's samples, and from
// its products to outputs. The backward pass takes both in the other direction.
#pragma once

#include "conv/cpu/tile_block.h"
#include "conv/cpu/transforms.h"
#include "conv/cpu/weights.h"

namespace fracconv::FRACCONV_ISA {

// Finds the kRows x kColumns pixels that a tile reads or writes.
template <typename Real, int kRows, int kColumns>
struct PixelFinder {
  using Pixels = std::array<std::array<Real*, kColumns>, kRows>;
  // Pixel k of a tile whose first output is p lies at p stride + offset + k step.
  struct Axis {
    int64_t stride, offset, step, side;
  };

  Images<Real> images;
  Axis y, x;
  Real* outside;  // What a pixel off the map gets: zeros to read, or null for nothing to write.

  FRACCONV_INLINE Pixels operator()(Tile tile) const {
    const int64_t top = tile.y * y.stride + y.offset, left = tile.x * x.stride + x.offset;
    const int64_t pitch = images.pitch * sizeof(Real), row_pitch = x.side * pitch;
    // Each address is `outside` plus a distance, which a mask sets to 0 for a pixel off the map. A
    // branch for that would often be mispredicted.
    const intptr_t corner = intptr_t(images.data) - intptr_t(outside) +
                            (tile.image * y.side + top) * row_pitch + left * pitch;
    Pixels pixels;
#pragma GCC unroll 6
    for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 6
      for (int j = 0; j < kColumns; ++j) {
        const intptr_t inside = -intptr_t(uint64_t(top + i * y.step) < uint64_t(y.side)) &
                                -intptr_t(uint64_t(left + j * x.step) < uint64_t(x.side));
        const intptr_t distance = corner + i * y.step * row_pitch + j * x.step * pitch;
        pixels[i][j] = reinterpret_cast<Real*>(intptr_t(outside) + (distance & inside));
      }
    }
    return pixels;
  }

  static FRACCONV_INLINE bool are_all_null(const Pixels& pixels) {
    uintptr_t any = 0;
    for (const auto& row : pixels) {
      for (const Real* pixel : row) any |= uintptr_t(pixel);
    }
    return !any;
  }
};

template <typename Real>
class TileSteps {
  using V = Vec<Real>;
  using W = Winograd<Real>;
  static constexpr int kNoSlope = -1;

 public:
  TileSteps(const Plans& plans, const TileBlock& block, int64_t most_channels)
      : plans_(plans), block_(block), slots_(plans.slots()), zeros_(most_channels) {}

  void gather(Images<Real> input, BlockValues<Real> samples) const {
    for (int64_t slot = 0; slot < slots_; ++slot)
      gather_slot(input, slot, kNoSlope, block_.all(), samples.from_slot(slot));
  }

  // The transpose of gather, added to `grad_input`.
  Cancellation scatter(BlockValues<Real> grad_samples, Images<Real> grad_input) const {
    Cancellation found;
    for (int64_t slot = 0; slot < slots_; ++slot) {
      with_input_transforms<true>(slot, kNoSlope, [&]<typename Y, typename X>(Y y, X x) {
        found +=
            to_pixels(y, x, inputs_of<Y::kOut, X::kOut>(grad_input, slot, nullptr),
                      block_.on_map(slot), grad_samples.from_slot(slot),
                      [](const Real* pixel, int64_t c) FRACCONV_LAMBDA { return load(pixel + c); });
      });
    }
    return found;
  }

  // Along the axes that interpolate: the samples' gradient times their derivative by the field.
  void add_field_gradient(Images<Real> input, BlockValues<Real> grad_samples,
                          FieldGradient& field) const {
    const int64_t points = plans_.points(), channels = grad_samples.channels;
    const Scratch<Real> memory(block_.all().count * points * channels);
    const BlockValues<Real> slopes{
        .data = memory.data(), .tile_pitch = points * channels, .channels = channels};
    for (int axis = 0; axis < 2; ++axis) {
      for (int64_t slot = 0; slot < slots_; ++slot) {
        if (plans_.read_along(axis, slot).rate == 0) continue;
        const IndexRange tiles = block_.on_map(slot);
        gather_slot(input, slot, axis, tiles, slopes);
        V terms = Real(0), results = Real(0);
        for (int64_t tile = tiles.first; tile < tiles.end(); ++tile) {
          V sum = Real(0);
          for (int64_t point = 0; point < points; ++point) {
            const V term =
                dot_by_lane(slopes.at(tile, point), grad_samples.at(tile, point, slot), channels);
            sum += term, terms += term * term;
          }
          field.values[axis] += sum.sum(), results += sum * sum;
        }
        field.cancellation[axis] += {.terms = terms.sum(), .results = results.sum()};
      }
    }
  }

  Cancellation write_outputs(BlockValues<Real> products, const Real* bias,
                             Images<Real> output) const {
    Cancellation found;
    with_output_transforms<typename W::Output>([&]<typename Y, typename X>(Y y, X x) {
      found = to_pixels(y, x, outputs_of<Y::kOut, X::kOut>(output, nullptr), block_.all(), products,
                        [bias](const Real*, int64_t c) FRACCONV_LAMBDA { return load(bias + c); });
    });
    return found;
  }

  // The transpose of write_outputs.
  void read_output_gradient(Images<Real> grad_output, BlockValues<Real> grad_products) const {
    with_output_transforms<typename W::OutputTransposed>([&]<typename Y, typename X>(Y y, X x) {
      from_pixels(y, x, outputs_of<Y::kIn, X::kIn>(grad_output, zeros_.data()), block_.all(),
                  grad_products);
    });
  }

 private:
  // Given a `slope_axis`, it gathers the samples' derivatives by the field along that axis.
  void gather_slot(Images<Real> input, int64_t slot, int slope_axis, IndexRange tiles,
                   BlockValues<Real> samples) const {
    with_input_transforms<false>(slot, slope_axis, [&]<typename Y, typename X>(Y y, X x) {
      from_pixels(y, x, inputs_of<Y::kIn, X::kIn>(input, slot, zeros_.data()), tiles, samples);
    });
  }

  // The two inner loops take their arguments by value. Behind a reference, the compiler would read
  // them again after every store, in case that had changed them.
  template <typename Y, typename X, typename Finder>
  __attribute__((noinline)) void from_pixels(const Y y, const X x, const Finder find,
                                             const IndexRange tiles,
                                             const BlockValues<Real> values) const {
    const TileBlock& block = block_;
    const int64_t point_pitch = values.point_pitch();
    for (int64_t tile = tiles.first; tile < tiles.end(); ++tile) {
      const auto pixels = find(block[tile]);
      Real* target = values.at(tile, 0);
      for (int64_t c = 0; c < values.channels; c += kLanes<Real>) {
        transform<Real>(
            y, x, [&](int i, int j) FRACCONV_LAMBDA { return load(pixels[i][j] + c); },
            [&](int i, int j, V value)
                FRACCONV_LAMBDA { store(target + (i * X::kOut + j) * point_pitch + c, value); });
      }
    }
  }

  // Each pixel on the map becomes its transformed value plus `base(pixel, channel)`.
  template <typename Y, typename X, typename Finder, typename Base>
  __attribute__((noinline)) Cancellation to_pixels(const Y y, const X x, const Finder find,
                                                   const IndexRange tiles,
                                                   const BlockValues<Real> values,
                                                   const Base base) const {
    constexpr int kWinogradAxes = (Y::kIn > 1) + (X::kIn > 1);
    const TileBlock& block = block_;
    const int64_t point_pitch = values.point_pitch();
    // There are several sums, so that an addition need not wait for the one before.
    V terms = Real(0), results[3] = {Real(0), Real(0), Real(0)};
    for (int64_t tile = tiles.first; tile < tiles.end(); ++tile) {
      const auto pixels = find(block[tile]);
      // A tap off the map has terms but no results, which would look like cancellation.
      if (kWinogradAxes == 1 && Finder::are_all_null(pixels)) continue;
      const Real* source = values.at(tile, 0);
      for (int64_t c = 0; c < values.channels; c += kLanes<Real>) {
        V column_terms;
        transform<Real>(
            y, x,
            [&](int i, int j) FRACCONV_LAMBDA {
              const V value = load(source + (i * X::kIn + j) * point_pitch + c);
              const V square = value * y.gain(i) * value;
              column_terms = i == 0 ? square : column_terms + square;
              if (i == Y::kIn - 1) terms += column_terms * x.gain(j);
              return value;
            },
            [&](int i, int j, V value) FRACCONV_LAMBDA {
              if (Real* pixel = pixels[i][j]) {
                store(pixel + c, value + base(pixel, c));
                results[(i + j) % 3] += value * value;
              }
            });
      }
    }
    if (kWinogradAxes == 0) return {};  // The compiler then drops the sums.
    return {.terms = terms.sum(), .results = (results[0] + results[1] + results[2]).sum()};
  }

  // Calls `body(along y, along x)` with the transforms from a slot's pixels to its samples. Each
  // pair of types compiles to a loop of its own.
  template <bool kTransposed, typename Body>
  FRACCONV_INLINE void with_input_transforms(int64_t slot, int slope_axis, Body body) const {
    const auto with_transform = [&](int axis, auto next) {
      using Input = std::conditional_t<kTransposed, typename W::InputTransposed, typename W::Input>;
      const Tap<double>& tap = plans_.read_along(axis, slot);
      const bool slope = axis == slope_axis;
      if (plans_.along(axis).winograd) return next(Input{});
      if (!tap.uses(1, slope)) return next(Identity<Real>{});
      const auto factor = [&](int end) { return Real(slope ? tap.slope(end) : tap.weight(end)); };
      next(Blend<Real, kTransposed>{.near = factor(0), .far = factor(1)});
    };
    with_transform(0, [&](auto y) { with_transform(1, [&](auto x) { body(y, x); }); });
  }

  // Likewise between products and outputs, where only a Winograd axis has anything to do.
  template <typename Transform, typename Body>
  FRACCONV_INLINE void with_output_transforms(Body body) const {
    const auto with_transform = [](const AxisPlan& plan, auto next) {
      plan.winograd ? next(Transform{}) : next(Identity<Real>{});
    };
    with_transform(plans_.y,
                   [&](auto y) { with_transform(plans_.x, [&](auto x) { body(y, x); }); });
  }

  template <int kRows, int kColumns, typename Finder = PixelFinder<Real, kRows, kColumns>>
  Finder inputs_of(Images<Real> images, int64_t slot, Real* outside) const {
    const auto along = [&](int axis) -> typename Finder::Axis {
      const AxisPlan& plan = plans_.along(axis);
      const int* offset = plans_.read_along(axis, slot).offset;
      return {.stride = plan.stride,
              .offset = offset[0],
              .step = offset[1] - offset[0],
              .side = plan.side};
    };
    return {.images = images, .y = along(0), .x = along(1), .outside = outside};
  }

  template <int kRows, int kColumns, typename Finder = PixelFinder<Real, kRows, kColumns>>
  Finder outputs_of(Images<Real> images, Real* outside) const {
    const auto along = [](const AxisPlan& plan) -> typename Finder::Axis {
      return {.stride = 1, .offset = 0, .step = plan.spacing, .side = plan.outputs};
    };
    return {.images = images, .y = along(plans_.y), .x = along(plans_.x), .outside = outside};
  }

  const Plans& plans_;
  const TileBlock& block_;
  int64_t slots_;
  Zeros<Real> zeros_;
};

}  // namespace fracconv::FRACCONV_ISA
