// The steps around the dense kernel's matrix products: from pixels to a block's samples, and from
// its products to outputs. The backward pass takes both in the other direction.
#pragma once

#include "conv/cpu/gemm.h"
#include "conv/cpu/stretches.h"
#include "conv/cpu/weights.h"

namespace fracconv::FRACCONV_ISA {

template <typename Real>
class TileSteps {
  using V = Vec<Real>;
  static constexpr int lanes = kLanes<Real>;
  static constexpr bool kInputs = false, kOutputs = true;

 public:
  // Each step is shared among `threads`.
  TileSteps(const Plans& plans, const TileBlock& block, int64_t threads)
      : plans_(plans), block_(block), threads_(threads) {}

  // If threads go on to take a panel of these channels each, they should gather that same panel.
  void gather(Images<Real> input, BlockValues<Real> samples, bool by_panels = false) const {
    const int64_t tiles = block_.all().count;
    const Grid grid =
        by_panels && samples.channels > kPanel<Real>
            ? Grid(threads_, {.total = tiles, .overhead = tiles / 4}, {samples.channels, lanes})
            : by_tiles(samples);
    grid.run([&](const Grid::Cell& cell) { from_pixels<kInputs>(input, cell, samples); });
  }

  // The transpose of gather, added to `grad_input`.
  Cancellation scatter(BlockValues<Real> grad_samples, Images<Real> grad_input) const {
    // Tiles overlap, so threads share out the rows. A tile that straddles two is transformed twice.
    const IndexRange rows = threads_ > 1 ? block_.rows() : IndexRange{0, 1};
    const Grid grid(threads_, {grad_samples.channels, lanes, lanes},
                    {rows.count, plans_.y.outputs_per_tile(), plans_.y.points()});
    return grid.sum([&](const Grid::Cell& cell) {
      const int64_t top = cell[1].first == 0 ? 0 : rows.first + cell[1].first;
      const int64_t end = cell[1].end() == rows.count ? INT64_MAX : rows.first + cell[1].end();
      return to_pixels<kInputs>(grad_samples, block_.all(), cell[0], grad_input, {top, end - top},
                                nullptr);
    });
  }

  // The field's gradient along the axes that interpolate.
  FieldGradient field_gradient(Images<Real> input, BlockValues<Real> grad_samples) const {
    return by_tiles(grad_samples).sum([&](const Grid::Cell& cell) {
      FieldGradient found;
      each_of<kInputs>(input, cell[0], cell[1], [&](const Stretch<Real>& stretch) {
        if (plans_.x.interpolates) add_slopes<1>(stretch, grad_samples, found);
        if (plans_.y.interpolates && stretch.down().rate != 0)
          add_slopes<0>(stretch, grad_samples, found);
      });
      return found;
    });
  }

  Cancellation write_outputs(BlockValues<Real> products, const Real* bias,
                             Images<Real> output) const {
    return by_tiles(products).sum([&](const Grid::Cell& cell) {
      return to_pixels<kOutputs>(products, cell[0], cell[1], output, {0, INT64_MAX}, bias);
    });
  }

  // The transpose of write_outputs.
  void read_output_gradient(Images<Real> grad_output, BlockValues<Real> grad_products) const {
    by_tiles(grad_products).run([&](const Grid::Cell& cell) {
      from_pixels<kOutputs>(grad_output, cell, grad_products);
    });
  }

 private:
  Grid by_tiles(BlockValues<Real> values) const {
    return Grid(threads_, {block_.all().count}, {values.channels, lanes, lanes});
  }

  template <bool kSide, typename Body>
  void each_of(Images<Real> images, IndexRange tiles, IndexRange channels, Body body) const {
    each_stretch(block_, PixelAxis(plans_.y, kSide), PixelAxis(plans_.x, kSide), images, tiles,
                 channels, body);
  }

  template <typename Along>
  static FRACCONV_INLINE void fill_lines(Along along, const Stretch<Real>& stretch) {
    const IndexRange on_map = stretch.on_map;
    stretch.lines.clear(on_map.first);
    stretch.images.with_element([&]<typename T>(T) {
      read_rows(along, stretch.template rows<T>(Along::kIn),
                stretch.lines.from_column(on_map.first));
    });
    stretch.lines.from_column(on_map.end()).clear(stretch.columns - on_map.end());
  }

  template <bool kSide>
  void from_pixels(Images<Real> images, const Grid::Cell& cell, BlockValues<Real> values) const {
    each_of<kSide>(images, cell[0], cell[1], [&](const Stretch<Real>& stretch) {
      with_transform<kSide, false>(plans_.y, stretch.down(),
                                   [&](auto along) { fill_lines(along, stretch); });
      for (int64_t j = stretch.strip.slots.first; j < stretch.strip.slots.end(); ++j) {
        const SlotInLines<Real> slot = stretch.slot(j, values);
        with_transform<kSide, false>(plans_.x, stretch.x.read(j), [&]<typename X>(X along) {
          if constexpr (kCanPair<Real> && X::kOut <= kMostPointsInPairs) {
            if (values.format == Format::channel_pairs)
              return to_values<Format::channel_pairs>(along, slot);
            if (values.format == Format::tile_pairs)
              return to_values<Format::tile_pairs>(along, slot);
          }
          to_values<Format::whole>(along, slot);
        });
      }
    });
  }

  // Sets outputs, or adds to inputs. It writes only `own_rows`, and measures the tiles in them.
  template <bool kSide>
  Cancellation to_pixels(BlockValues<Real> values, IndexRange tiles, IndexRange channels,
                         Images<Real> images, IndexRange own_rows, const Real* bias) const {
    constexpr bool kAdds = kSide == kInputs;
    const bool measures = plans_.uses_winograd();
    Squares<Real> squares;
    const auto find_lines = [&](const Stretch<Real>& stretch, const Real* gains) {
      if (kAdds) stretch.lines.clear(stretch.columns);
      V found = Real(0);
      for (int64_t j = stretch.strip.slots.first; j < stretch.strip.slots.end(); ++j) {
        with_transform<kSide, true>(plans_.x, stretch.x.read(j), [&]<typename X>(X along) {
          // A slot off the map has no values, and its terms would look like cancellation.
          const SlotInLines<Real> slot = stretch.slot(j, values, kAdds ? X::kOut : 0);
          found += X::kIn > 1 || measures ? from_values<kAdds, true>(along, slot, gains)
                                          : from_values<kAdds, false>(along, slot, gains);
        });
      }
      return found;
    };
    each_of<kSide>(images, tiles, channels, [&](const Stretch<Real>& stretch) {
      with_transform<kSide, true>(plans_.y, stretch.down(), [&]<typename Y>(Y along) {
        if (!stretch.meets_map(Y::kOut)) return;
        Real gains[Y::kIn];
        for (int i = 0; i < Y::kIn; ++i) gains[i] = along.gain(i);
        const auto write = [&]<typename T>(T) {
          const Rows<T> rows = stretch.template rows<T>(Y::kOut, own_rows);
          const Real* shift = kAdds ? nullptr : bias + stretch.first_channel;
          if constexpr (!kAdds) {
            if (!plans_.x.winograd)
              return squares += values_to_rows(along, stretch.slot(0, values), rows, shift);
          }
          const bool is_own = own_rows.holds(block_.row_of(stretch.run));
          if (!is_own && rows.first == decltype(rows.first){}) return;
          const V found = find_lines(stretch, gains);
          if (is_own) squares.terms += found;
          const Lines<Real> lines = stretch.lines.from_column(stretch.on_map.first);
          squares.results += Y::kIn > 1 || measures
                                 ? write_rows<kAdds, true>(along, lines, rows, shift)
                                 : write_rows<kAdds, false>(along, lines, rows, shift);
        };
        if constexpr (kAdds) {
          write(Real{});
        } else {
          images.with_element(write);
        }
      });
    });
    return {.terms = squares.terms.sum(), .results = squares.results.sum()};
  }

  // A blend's derivative by its fraction is the difference of its pixels. So this gathers with that
  // difference in place of the blend along kAxis, and multiplies by the samples' gradient.
  template <int kAxis>
  void add_slopes(const Stretch<Real>& stretch, BlockValues<Real> grad_samples,
                  FieldGradient& found) const {
    const auto with_slope = [&]<int kAlong>(const Tap<double>& tap, auto next) {
      if constexpr (kAlong == kAxis) {
        if (tap.rate != 0) next(Difference<Real>{});
      } else {
        with_transform<kInputs, false>(plans_.along(kAlong), tap, next);
      }
    };
    bool meets_map = false;
    with_slope.template operator()<0>(stretch.down(), [&]<typename Y>(Y along) {
      if ((meets_map = stretch.meets_map(Y::kIn))) fill_lines(along, stretch);
    });
    for (int64_t j = stretch.strip.slots.first; meets_map && j < stretch.strip.slots.end(); ++j) {
      with_slope.template operator()<1>(stretch.x.read(j), [&]<typename X>(X along) {
        const SlotInLines<Real> slot = stretch.slot(j, grad_samples, X::kIn);
        const MeasuredSum sum = X::kOut > 1 || plans_.uses_winograd()
                                    ? dot_with_values<true>(along, slot)
                                    : dot_with_values<false>(along, slot);
        found.values[kAxis] += sum.value * (kAxis ? stretch.x.read(j) : stretch.down()).rate;
        found.cancellation[kAxis] += sum.cancellation;
      });
    }
  }

  // Calls `next` with the transform between a slot's pixels and its points, along one axis. Each
  // type compiles to loops of its own.
  template <bool kSide, bool kToPixels, typename Next>
  static FRACCONV_INLINE void with_transform(const AxisPlan& plan, const Tap<double>& tap,
                                             Next next) {
    const auto with_winograd = [&]<typename W>(W) {
      if constexpr (kSide == kInputs) {
        next(std::conditional_t<kToPixels, typename W::InputTransposed, typename W::Input>{});
      } else {
        next(std::conditional_t<kToPixels, typename W::Output, typename W::OutputTransposed>{});
      }
    };
    if (plan.points() == kShortPoints) return with_winograd(Winograd<Real, kShortPoints>{});
    if (plan.winograd) return with_winograd(Winograd<Real, kMostPoints<Real>>{});
    if constexpr (kSide == kInputs) {
      if (tap.uses(1, /*with_slope=*/false))
        return next(
            Blend<Real, kToPixels>{.near = Real(tap.weight(0)), .far = Real(tap.weight(1))});
    }
    next(Identity<Real>{});
  }

  const Plans& plans_;
  const TileBlock& block_;
  int64_t threads_;
};

}  // namespace fracconv::FRACCONV_ISA
