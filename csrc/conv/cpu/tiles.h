// The steps around the dense kernel's matrix products: from pixels to a block's samples, and from
// its products to outputs. The backward pass takes both in the other direction.
#pragma once

#include "conv/cpu/gemm.h"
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
    const intptr_t corner =
        intptr_t(images.data) + (tile.image * y.side + top) * row_pitch + left * pitch;
    const auto row_is_inside = [&](int i) { return uint64_t(top + i * y.step) < uint64_t(y.side); };
    const auto column_is_inside = [&](int j) {
      return uint64_t(left + j * x.step) < uint64_t(x.side);
    };
    Pixels pixels;
    const auto fill = [&](auto is_inside) FRACCONV_LAMBDA {
#pragma GCC unroll 8
      for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 8
        for (int j = 0; j < kColumns; ++j) {
          // The address is `outside` plus a distance, which a mask sets to 0 for a pixel off the
          // map. A branch for each would often be mispredicted.
          const intptr_t distance =
              corner + i * y.step * row_pitch + j * x.step * pitch - intptr_t(outside);
          pixels[i][j] =
              reinterpret_cast<Real*>(intptr_t(outside) + (distance & -intptr_t(is_inside(i, j))));
        }
      }
    };
    if (row_is_inside(0) && row_is_inside(kRows - 1) && column_is_inside(0) &&
        column_is_inside(kColumns - 1)) {
      fill([](int, int) FRACCONV_LAMBDA { return true; });
    } else {
      fill([&](int i, int j)
               FRACCONV_LAMBDA { return int(row_is_inside(i)) & column_is_inside(j); });
    }
    return pixels;
  }

  FRACCONV_INLINE bool are_all_outside(const Pixels& pixels) const {
    uintptr_t any = 0;
    for (const auto& row : pixels) {
      for (const Real* pixel : row) any |= uintptr_t(pixel) ^ uintptr_t(outside);
    }
    return !any;
  }

  // The row of a tile's i-th pixels, counted through all the images.
  FRACCONV_INLINE int64_t row(Tile tile, int i) const {
    return tile.image * y.side + tile.y * y.stride + y.offset + i * y.step;
  }
};

template <typename Real>
class TileSteps {
  using V = Vec<Real>;
  static constexpr int lanes = kLanes<Real>;

  // Who does what in a step of the backward pass.
  struct Scattering {
    IndexRange rows;        // This thread adds only to these, and measures the tiles in them.
    ptrdiff_t to_gradient;  // In bytes, from a pixel that is found to its gradient.
    bool has_all_rows, for_input, for_field;
  };

 public:
  // Each step is shared among `threads`.
  TileSteps(const Plans& plans, const TileBlock& block, int64_t threads, int64_t most_channels)
      : plans_(plans), block_(block), threads_(threads), zeros_(most_channels) {}

  // If threads go on to take a panel of these channels each, they should gather that same panel.
  void gather(Images<Real> input, BlockValues<Real> samples, bool by_panels = false) const {
    const int64_t tiles = block_.all().count;
    const Grid grid =
        by_panels && samples.channels > kPanel<Real>
            ? Grid(threads_, {.total = tiles, .overhead = tiles / 4}, {samples.channels, lanes})
            : by_tiles(samples);
    grid.run([&](const Grid::Cell& cell) {
      each_slot([&](int64_t slot, const Tap<double>& down, const Tap<double>& across) {
        with_input_transforms<false>(down, across, false, [&]<typename Y, typename X>(Y y, X x) {
          from_pixels(y, x,
                      inputs_of<Y::kIn, X::kIn>(input.from_channel(cell[1].first), down, across),
                      cell[0], samples.from_slot(slot).only(cell[1]));
        });
      });
    });
  }

  // The transpose of gather, added to `grad_input`. With the `input`, it finds the field's gradient
  // along the axes that interpolate. Either may be absent.
  Gradients scatter(BlockValues<Real> grad_samples, Images<Real> grad_input,
                    Images<Real> input) const {
    // Tiles overlap, so threads share out the rows. A tile that straddles two is transformed twice.
    const IndexRange rows = threads_ > 1 ? block_.rows() : IndexRange{0, 1};
    const Grid grid(threads_, {grad_samples.channels, lanes, lanes},
                    {rows.count, plans_.y.outputs_per_tile(), plans_.y.points()});
    const Images<Real> found_in = input.data ? input : grad_input;
    return grid.sum([&](const Grid::Cell& cell) {
      constexpr int64_t kFar = INT64_MAX / 4;
      const int64_t top = cell[1].first == 0 ? -kFar : rows.first + cell[1].first;
      const int64_t end = cell[1].end() == rows.count ? kFar : rows.first + cell[1].end();
      const Scattering task{.rows = {top, end - top},
                            .to_gradient = intptr_t(grad_input.data) - intptr_t(found_in.data),
                            .has_all_rows = grid.parts(1) == 1,
                            .for_input = grad_input.data != nullptr,
                            .for_field = input.data != nullptr};
      Gradients found;
      each_slot([&](int64_t slot, const Tap<double>& down, const Tap<double>& across) {
        const IndexRange tiles =
            block_.on_map(&down - plans_.y.reads.data(), &across - plans_.x.reads.data());
        with_input_transforms<true>(
            down, across, task.for_field, [&]<typename Y, typename X>(Y y, X x) {
              Gradients own = scatter_slot(
                  y, x,
                  inputs_of<Y::kOut, X::kOut>(found_in.from_channel(cell[0].first), down, across),
                  tiles, grad_samples.from_slot(slot).only(cell[0]), task);
              if (Y::kOut == 2) own.field.values[0] *= down.rate;
              if (X::kOut == 2) own.field.values[1] *= across.rate;
              found += own;
            });
      });
      return found;
    });
  }

  Cancellation write_outputs(BlockValues<Real> products, const Real* bias,
                             Images<Real> output) const {
    return by_tiles(products).sum([&](const Grid::Cell& cell) {
      Cancellation found;
      with_output_transforms<false>([&]<typename Y, typename X>(Y y, X x) {
        found = to_outputs(
            y, x, outputs_of<Y::kOut, X::kOut>(output.from_channel(cell[1].first), nullptr),
            cell[0], products.only(cell[1]), bias + cell[1].first);
      });
      return found;
    });
  }

  // The transpose of write_outputs.
  void read_output_gradient(Images<Real> grad_output, BlockValues<Real> grad_products) const {
    by_tiles(grad_products).run([&](const Grid::Cell& cell) {
      with_output_transforms<true>([&]<typename Y, typename X>(Y y, X x) {
        from_pixels(
            y, x,
            outputs_of<Y::kIn, X::kIn>(grad_output.from_channel(cell[1].first), zeros_.data()),
            cell[0], grad_products.only(cell[1]));
      });
    });
  }

 private:
  Grid by_tiles(BlockValues<Real> values) const {
    return Grid(threads_, {block_.all().count}, {values.channels, lanes, lanes});
  }

  template <typename Body>
  FRACCONV_INLINE void each_slot(Body body) const {
    int64_t slot = 0;
    for (const Tap<double>& down : plans_.y.reads) {
      for (const Tap<double>& across : plans_.x.reads) body(slot++, down, across);
    }
  }

  // The inner loops take their arguments by value. Behind a reference, the compiler would read them
  // again after every store, in case that had changed them.
  template <typename Y, typename X, typename Finder>
  __attribute__((noinline)) void from_pixels(const Y y, const X x, const Finder find,
                                             const IndexRange tiles,
                                             const BlockValues<Real> values) const {
    const Tile* const all = block_.tiles();
    const int64_t point_pitch = values.point_pitch;
    for (int64_t tile = tiles.first; tile < tiles.end(); ++tile) {
      const auto pixels = find(all[tile]);
      Real* target = values.at(tile, 0);
      for (int64_t c = 0; c < values.used; c += lanes) {
        Real* place = target + c;
        transform<Real>(
            y, x, [&](int i, int j) FRACCONV_LAMBDA { return load(pixels[i][j] + c); },
            [&](int, int, V value) FRACCONV_LAMBDA {
              store(place, value);
              place += point_pitch;
              asm("" : "+r"(place));  // Or the compiler would keep every address on the stack.
            });
      }
    }
  }

  // Transforms one vector of a tile's values. Returns the sum of the squares of the terms.
  template <typename Y, typename X, typename Out>
  static FRACCONV_INLINE V transform_back(const Y& y, const X& x, const Real* source,
                                          int64_t point_pitch, Out out) {
    V terms = Real(-0.0), column_terms;
    const Real* place;
    transform<Real>(
        y, x,
        [&](int i, int j) FRACCONV_LAMBDA {
          place = i == 0 ? source + j * point_pitch : place + X::kIn * point_pitch;
          asm("" : "+r"(place));
          const V value = load(place), square = value * y.gain(i) * value;
          column_terms = i == 0 ? square : column_terms + square;
          if (i == Y::kIn - 1) terms += column_terms * x.gain(j);
          return value;
        },
        out);
    return terms;
  }

  template <typename Y, typename X, typename Finder>
  __attribute__((noinline)) Cancellation to_outputs(const Y y, const X x, const Finder find,
                                                    const IndexRange tiles,
                                                    const BlockValues<Real> values,
                                                    const Real* bias) const {
    const Tile* const all = block_.tiles();
    // There are several sums, so that an addition need not wait for the one before.
    V terms = Real(0), results[3] = {Real(0), Real(0), Real(0)};
    for (int64_t tile = tiles.first; tile < tiles.end(); ++tile) {
      const auto pixels = find(all[tile]);
      for (int64_t c = 0; c < values.used; c += lanes) {
        const V shift = load(bias + c);
        terms += transform_back(y, x, values.at(tile, 0) + c, values.point_pitch,
                                [&](int i, int j, V value) FRACCONV_LAMBDA {
                                  if (!pixels[i][j]) return;
                                  store(pixels[i][j] + c, value + shift);
                                  results[(i + j) % 3] += value * value;
                                });
      }
    }
    if (Y::kIn * X::kIn == 1) return {};  // The compiler then drops the sums.
    return {.terms = terms.sum(), .results = (results[0] + results[1] + results[2]).sum()};
  }

  // The field's gradient comes back without the taps' rates.
  template <typename Y, typename X, typename Finder>
  __attribute__((noinline)) Gradients scatter_slot(const Y y, const X x, const Finder find,
                                                   const IndexRange tiles,
                                                   const BlockValues<Real> values,
                                                   const Scattering task) const {
    constexpr int kRows = Y::kOut, kColumns = X::kOut, kPoints = Y::kIn * X::kIn;
    constexpr bool kBlends[] = {kRows == 2, kColumns == 2};
    const Tile* const all = block_.tiles();
    V terms = Real(0), results[3] = {Real(0), Real(0), Real(0)};
    V slopes[2] = {Real(0), Real(0)}, slope_terms = Real(0), slope_results = Real(0);
    for (int64_t tile = tiles.first; tile < tiles.end(); ++tile) {
      const bool measures = task.has_all_rows || task.rows.holds(block_.row_of(all[tile]));
      unsigned own_rows = task.has_all_rows && task.for_input ? ~0u : 0;
      for (int i = 0; i < kRows && !task.has_all_rows; ++i)
        own_rows |= unsigned(task.for_input && task.rows.holds(find.row(all[tile], i))) << i;
      if (!own_rows && !measures) continue;
      const auto pixels = find(all[tile]);
      // A tap off the map has terms but no results, which would look like cancellation.
      if (kPoints > 1 && kPoints <= kLongPoints && find.are_all_outside(pixels)) continue;
      V tile_slopes[2] = {Real(0), Real(0)};
      for (int64_t c = 0; c < values.used; c += lanes) {
        V shares[kRows][kColumns];
        const V own_terms = transform_back(
            y, x, values.at(tile, 0) + c, values.point_pitch,
            [&](int i, int j, V value) FRACCONV_LAMBDA {
              shares[i][j] = value;
              if (pixels[i][j] == find.outside || !(own_rows >> i & 1)) return;
              Real* gradient =
                  reinterpret_cast<Real*>(intptr_t(pixels[i][j] + c) + task.to_gradient);
              store(gradient, value + load(gradient));
              results[(i + j) % 3] += value * value;
            });
        if (!measures) continue;
        if (task.for_input) terms += own_terms;
        if (!(kBlends[0] || kBlends[1]) || !task.for_field) continue;
        // The two pixels' shares add up to the blend's gradient. The slope is their difference.
        V steps = Real(0);
        const auto add_slope = [&](int axis, int i, int j) FRACCONV_LAMBDA {
          const int next_i = i + (axis == 0), next_j = j + (axis == 1);
          const V step = load(pixels[next_i][next_j] + c) - load(pixels[i][j] + c);
          const V product = (shares[i][j] + shares[next_i][next_j]) * step;
          tile_slopes[axis] += product, steps += step * step, slope_results += product * product;
        };
#pragma GCC unroll 8
        for (int j = 0; j < (kBlends[0] ? kColumns : 0); ++j) add_slope(0, 0, j);
#pragma GCC unroll 8
        for (int i = 0; i < (kBlends[1] ? kRows : 0); ++i) add_slope(1, i, 0);
        slope_terms += own_terms * steps;
      }
      slopes[0] += tile_slopes[0], slopes[1] += tile_slopes[1];
    }
    Gradients found;
    for (int axis = 0; axis < 2; ++axis) {
      if (!kBlends[axis]) continue;
      found.field.values[axis] = slopes[axis].sum();
      const double blending = axis ? x.gain(0) : y.gain(0);
      if (kPoints > 1)
        found.field.cancellation[axis] = {slope_terms.sum() / (kPoints * blending),
                                          slope_results.sum()};
    }
    if (kPoints > 1) found.of_input = {terms.sum(), (results[0] + results[1] + results[2]).sum()};
    return found;
  }

  // Calls `next(W{})` with the Winograd type of a plan that has one.
  template <typename Next>
  static FRACCONV_INLINE void with_winograd(const AxisPlan& plan, Next next) {
    plan.points() == kShortPoints ? next(Winograd<Real, kShortPoints>{})
                                  : next(Winograd<Real, kMostPoints<Real>>{});
  }

  // Calls `body(along y, along x)` with the transforms from a slot's pixels to its samples. Each
  // pair of types compiles to a loop of its own.
  template <bool kTransposed, typename Body>
  void with_input_transforms(const Tap<double>& down, const Tap<double>& across, bool with_slope,
                             Body body) const {
    const auto with_transform = [&](const AxisPlan& plan, const Tap<double>& tap, auto next) {
      if (plan.winograd) {
        return with_winograd(plan, [&]<typename W>(W) {
          next(std::conditional_t<kTransposed, typename W::InputTransposed, typename W::Input>{});
        });
      }
      if (!tap.uses(1, with_slope)) return next(Identity<Real>{});
      next(Blend<Real, kTransposed>{.near = Real(tap.weight(0)), .far = Real(tap.weight(1))});
    };
    with_transform(plans_.y, down,
                   [&](auto y) { with_transform(plans_.x, across, [&](auto x) { body(y, x); }); });
  }

  // Likewise between products and outputs, where only a Winograd axis has anything to do.
  template <bool kTransposed, typename Body>
  void with_output_transforms(Body body) const {
    const auto with_transform = [](const AxisPlan& plan, auto next) {
      if (!plan.winograd) return next(Identity<Real>{});
      with_winograd(plan, [&]<typename W>(W) {
        next(std::conditional_t<kTransposed, typename W::OutputTransposed, typename W::Output>{});
      });
    };
    with_transform(plans_.y,
                   [&](auto y) { with_transform(plans_.x, [&](auto x) { body(y, x); }); });
  }

  template <int kRows, int kColumns, typename Finder = PixelFinder<Real, kRows, kColumns>>
  Finder inputs_of(Images<Real> images, const Tap<double>& down, const Tap<double>& across) const {
    const auto along = [](const AxisPlan& plan, const Tap<double>& tap) -> typename Finder::Axis {
      return {.stride = plan.stride,
              .offset = tap.offset[0],
              .step = tap.offset[1] - tap.offset[0],
              .side = plan.side};
    };
    return {.images = images,
            .y = along(plans_.y, down),
            .x = along(plans_.x, across),
            .outside = zeros_.data()};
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
  int64_t threads_;
  Zeros<Real> zeros_;
};

}  // namespace fracconv::FRACCONV_ISA
