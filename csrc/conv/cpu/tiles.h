// A block of tiles of the CPU convolution: pixels to samples, products to outputs, and both
// transposes.
#pragma once

#include "conv/cpu/transforms.h"
#include "conv/cpu/weights.h"

namespace fracconv::FRACCONV_ISA {

struct Tile {
  int64_t image;
  int y, x;  // Its first output.
};

// The tiles that are multiplied together, in order of x. A tap that falls off the map for the tiles
// near one side then gives zeros in a run of rows at one end, which the products leave out.
class TileBlock {
 public:
  static constexpr int kMostTiles = 96;
  struct Rows {
    int64_t first, count;
  };

  explicit TileBlock(const Plans& plans)
      : y_(plans.y), x_(plans.x), y_rows_(y_.slots()), x_rows_(x_.slots()) {}

  // Tiles are numbered along x, then y, then the images.
  void select(int64_t first, int64_t count) {
    const int64_t across = x_.tiles(), down = y_.tiles();
    size_ = 0;
    const auto add_columns = [&](int64_t begin, int64_t end) {
      for (int64_t offset = begin; offset < end; ++offset) {
        const int x = x_.first_output(int((first + offset) % across));
        const int64_t row = (first + offset) / across;
        int64_t image = row / down, y = row % down;
        for (int64_t index = offset; index < count; index += across) {
          tiles_[size_++] = {image, y_.first_output(int(y)), x};
          if (++y == down) y = 0, ++image;
        }
      }
    };
    const int64_t columns = std::min(across, count),
                  to_edge = std::min(across - first % across, columns);
    add_columns(to_edge, columns), add_columns(0, to_edge);
    find_rows(y_, &Tile::y, y_rows_), find_rows(x_, &Tile::x, x_rows_);
  }

  int64_t size() const { return size_; }
  Tile operator[](int64_t index) const { return tiles_[index]; }

  // Outside these rows, the samples in `slot` are zero.
  Rows rows_of(int64_t slot) const {
    const Rows y = y_rows_[slot / x_.slots()], x = x_rows_[slot % x_.slots()];
    const int64_t first = std::max(y.first, x.first);
    return {first, std::max<int64_t>(std::min(y.first + y.count, x.first + x.count) - first, 0)};
  }

 private:
  void find_rows(const AxisPlan& plan, int Tile::* position, std::vector<Rows>& rows) const {
    for (int slot = 0; slot < plan.slots(); ++slot) {
      const auto is_outside = [&](int64_t row) {
        const int centre = tiles_[row].*position * plan.stride;
        const int* offset = plan.taps[slot].offset;
        return !plan.winograd && unsigned(centre + offset[0]) >= unsigned(plan.side) &&
               unsigned(centre + offset[1]) >= unsigned(plan.side);
      };
      int64_t first = 0, end = size_;
      while (first < end && is_outside(first)) ++first;
      while (first < end && is_outside(end - 1)) --end;
      rows[slot] = {first, end - first};
    }
  }

  const AxisPlan &y_, &x_;
  std::vector<Rows> y_rows_, x_rows_;
  int64_t size_ = 0;
  Tile tiles_[kMostTiles];
};

// Runs of `length` channels, as (tile, point, slot) for samples and (tile, point) for products.
template <typename Real>
struct Runs {
  Real* data;
  int64_t tile_pitch, length;

  Runs from(int64_t run) const { return {data + run * length, tile_pitch, length}; }
};

template <typename Real>
class Tiles {
  using V = Vec<Real>;
  using W = Winograd<Real>;
  static constexpr int kNoSlope = -1;

 public:
  Tiles(const Plans& plans, const TileBlock& block, int64_t longest_run)
      : y_(plans.y), x_(plans.x), block_(block), slots_(plans.slots()), zeros_(longest_run) {}

  void gather(Images<Real> input, Runs<Real> samples) const {
    for (int64_t slot = 0; slot < slots_; ++slot) {
      gather_slot(input, slot, kNoSlope, {0, block_.size()}, samples.from(slot),
                  slots_ * samples.length);
    }
  }

  // The transpose of gather, added to `grad_input`.
  Cancellation scatter(Runs<Real> samples, Images<Real> grad_input) const {
    Cancellation found;
    for (int64_t slot = 0; slot < slots_; ++slot) {
      with_maps<true>(slot, kNoSlope, [&]<typename Y, typename X>(Y y, X x) {
        found +=
            to_pixels(y, x, inputs_of<Y::kOut, X::kOut>(grad_input, slot, nullptr),
                      block_.rows_of(slot), samples.from(slot), slots_ * samples.length,
                      [](const Real* pixel, int64_t c) FRACCONV_LAMBDA { return load(pixel + c); });
      });
    }
    return found;
  }

  // The interpolated axes' share of the field's gradient.
  void add_field_gradient(Images<Real> input, Runs<Real> grads, FieldGradient& field) const {
    const int64_t points = y_.points() * x_.points(), length = grads.length;
    const Scratch<Real> slopes(block_.size() * points * length);
    for (int axis = 0; axis < 2; ++axis) {
      for (int64_t slot = 0; slot < slots_; ++slot) {
        if (tap_of_slot(axis, slot).rate == 0) continue;
        const auto rows = block_.rows_of(slot);
        gather_slot(input, slot, axis, rows, {slopes.data(), points * length, length}, length);
        V terms = Real(0), results = Real(0);
        for (int64_t t = rows.first; t < rows.first + rows.count; ++t) {
          V sum = Real(0);
          for (int64_t point = 0; point < points; ++point) {
            const V term = Plans::dot(
                &slopes[(t * points + point) * length],
                grads.data + t * grads.tile_pitch + (point * slots_ + slot) * length, length);
            sum += term, terms += term * term;
          }
          field.values[axis] += sum.sum(), results += sum * sum;
        }
        field.cancellation[axis] += {terms.sum(), results.sum()};
      }
    }
  }

  Cancellation write_outputs(Runs<Real> products, const Real* bias, Images<Real> output) const {
    Cancellation found;
    with_output_maps<typename W::Output>([&]<typename Y, typename X>(Y y, X x) {
      found = to_pixels(y, x, outputs_of<Y::kOut, X::kOut>(output, nullptr), {0, block_.size()},
                        products, products.length,
                        [bias](const Real*, int64_t c) FRACCONV_LAMBDA { return load(bias + c); });
    });
    return found;
  }

  void read_output_gradient(Images<Real> grad_output, Runs<Real> products) const {
    with_output_maps<typename W::OutputTransposed>([&]<typename Y, typename X>(Y y, X x) {
      from_pixels(y, x, outputs_of<Y::kIn, X::kIn>(grad_output, zeros_.data()), {0, block_.size()},
                  products, products.length);
    });
  }

 private:
  template <int kRows, int kColumns>
  using Pixels = std::array<std::array<Real*, kColumns>, kRows>;

  template <typename Pixels>
  static FRACCONV_INLINE bool is_off_map(const Pixels& pixels) {
    uintptr_t any = 0;
    for (const auto& row : pixels) {
      for (const Real* pixel : row) any |= uintptr_t(pixel);
    }
    return !any;
  }

  FRACCONV_INLINE const Tap<double>& tap_of_slot(int axis, int64_t slot) const {
    return axis ? x_.taps[slot % x_.slots()] : y_.taps[slot / x_.slots()];
  }

  // With an axis for `slope`, the samples' derivatives by the field along it.
  void gather_slot(Images<Real> input, int64_t slot, int slope, TileBlock::Rows rows,
                   Runs<Real> samples, int64_t point_pitch) const {
    with_maps<false>(slot, slope, [&]<typename Y, typename X>(Y y, X x) {
      from_pixels(y, x, inputs_of<Y::kIn, X::kIn>(input, slot, zeros_.data()), rows, samples,
                  point_pitch);
    });
  }

  template <typename Y, typename X, typename Find>
  __attribute__((noinline)) void from_pixels(const Y y, const X x, const Find find,
                                             const TileBlock::Rows rows, const Runs<Real> runs,
                                             const int64_t point_pitch) const {
    const TileBlock& block = block_;
    for (int64_t t = rows.first; t < rows.first + rows.count; ++t) {
      const auto pixels = find(block[t]);
      Real* target = runs.data + t * runs.tile_pitch;
      for (int64_t c = 0; c < runs.length; c += kLanes<Real>) {
        transform<Real>(
            y, x, [&](int i, int j) FRACCONV_LAMBDA { return load(pixels[i][j] + c); },
            [&](int i, int j, V value)
                FRACCONV_LAMBDA { store(target + (i * X::kOut + j) * point_pitch + c, value); });
      }
    }
  }

  // Each pixel on the map becomes its value plus `base(pixel, channel)`.
  template <typename Y, typename X, typename Find, typename Base>
  __attribute__((noinline)) Cancellation to_pixels(const Y y, const X x, const Find find,
                                                   const TileBlock::Rows rows,
                                                   const Runs<Real> runs, const int64_t point_pitch,
                                                   const Base base) const {
    constexpr bool kWinograd = Y::kIn * X::kIn > 1;
    const TileBlock& block = block_;
    // Several sums, so that no addition waits for the one before.
    V terms = Real(0), results[3] = {Real(0), Real(0), Real(0)};
    for (int64_t t = rows.first; t < rows.first + rows.count; ++t) {
      const auto pixels = find(block[t]);
      if ((Y::kIn == 1) != (X::kIn == 1) && is_off_map(pixels)) continue;
      const Real* source = runs.data + t * runs.tile_pitch;
      for (int64_t c = 0; c < runs.length; c += kLanes<Real>) {
        V column;
        transform<Real>(
            y, x,
            [&](int i, int j) FRACCONV_LAMBDA {
              const V value = load(source + (i * X::kIn + j) * point_pitch + c);
              const V square = value * y.gain(i) * value;
              column = i == 0 ? square : column + square;
              if (i == Y::kIn - 1) terms += column * x.gain(j);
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
    if (!kWinograd) return {};
    return {terms.sum(), (results[0] + results[1] + results[2]).sum()};
  }

  // Calls `body(along y, along x)` with the maps from a slot's pixels to its samples.
  template <bool kTransposed, typename Body>
  FRACCONV_INLINE void with_maps(int64_t slot, int slope, Body body) const {
    const auto with_map = [&](int axis, auto next) {
      using Input = std::conditional_t<kTransposed, typename W::InputTransposed, typename W::Input>;
      const Tap<double>& tap = tap_of_slot(axis, slot);
      if ((axis ? x_ : y_).winograd) return next(Input{});
      if (!tap.uses(1, axis == slope)) return next(Identity<Real>{});
      const auto weight = [&](int end) { return axis == slope ? tap.slope(end) : tap.weight(end); };
      next(Blend<Real, kTransposed>{Real(weight(0)), Real(weight(1))});
    };
    with_map(0, [&](auto y) { with_map(1, [&](auto x) { body(y, x); }); });
  }

  template <typename Transform, typename Body>
  FRACCONV_INLINE void with_output_maps(Body body) const {
    const auto with_map = [](const AxisPlan& plan, auto next) {
      plan.winograd ? next(Transform{}) : next(Identity<Real>{});
    };
    with_map(y_, [&](auto y) { with_map(x_, [&](auto x) { body(y, x); }); });
  }

  // Along one axis, a tile whose first output is at p touches p stride + first + k step.
  struct Line {
    int64_t stride, first, step, end;
  };

  // Finds a tile's pixels. It is passed by value, since every store could alias a member.
  template <int kRows, int kColumns>
  struct Grid {
    Images<Real> images;
    Line y, x;
    Real* outside;

    FRACCONV_INLINE Pixels<kRows, kColumns> operator()(Tile tile) const {
      const int64_t top = tile.y * y.stride + y.first, left = tile.x * x.stride + x.first;
      const int64_t pitch = images.pitch * sizeof(Real), row_pitch = x.end * pitch;
      // As distances from `outside` under a mask: a branch would often be mispredicted.
      const intptr_t corner = intptr_t(images.data) - intptr_t(outside) +
                              (tile.image * y.end + top) * row_pitch + left * pitch;
      Pixels<kRows, kColumns> pixels;
#pragma GCC unroll 6
      for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 6
        for (int j = 0; j < kColumns; ++j) {
          const intptr_t inside = -intptr_t(uint64_t(top + i * y.step) < uint64_t(y.end)) &
                                  -intptr_t(uint64_t(left + j * x.step) < uint64_t(x.end));
          const intptr_t distance = corner + i * y.step * row_pitch + j * x.step * pitch;
          pixels[i][j] = reinterpret_cast<Real*>(intptr_t(outside) + (distance & inside));
        }
      }
      return pixels;
    }
  };

  template <int kRows, int kColumns>
  Grid<kRows, kColumns> inputs_of(Images<Real> images, int64_t slot, Real* outside) const {
    const int *y = tap_of_slot(0, slot).offset, *x = tap_of_slot(1, slot).offset;
    return {images,
            {y_.stride, y[0], y[1] - y[0], y_.side},
            {x_.stride, x[0], x[1] - x[0], x_.side},
            outside};
  }

  template <int kRows, int kColumns>
  Grid<kRows, kColumns> outputs_of(Images<Real> images, Real* outside) const {
    return {images, {1, 0, y_.spacing, y_.outputs}, {1, 0, x_.spacing, x_.outputs}, outside};
  }

  const AxisPlan &y_, &x_;
  const TileBlock& block_;
  int64_t slots_;
  Zeros<Real> zeros_;
};

}  // namespace fracconv::FRACCONV_ISA
