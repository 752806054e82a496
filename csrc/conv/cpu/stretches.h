// Cuts a block into the pieces that pass through the lines of lines.h, and finds their pixels.
#pragma once

#include "conv/cpu/lines.h"
#include "conv/cpu/staging.h"

namespace fracconv::FRACCONV_ISA {

// How the tiles lie along one axis of the input, or of the output.
class PixelAxis {
 public:
  static constexpr int64_t kMostWidth = 16;  // Of a strip.

  PixelAxis(const AxisPlan& of, bool outputs)
      : plan(of),
        side(outputs ? plan.outputs : plan.side),
        stride(outputs ? 1 : plan.stride),
        slots(outputs ? 1 : plan.slots()),
        column_step(plan.winograd ? plan.spacing * stride : 1),
        advance(plan.winograd ? kWinogradOutputs : stride),
        outputs_(outputs),
        own_output_{.offset = {0, plan.spacing}, .fraction = 0, .rate = 0} {}

  const Tap<double>& read(int64_t slot) const { return outputs_ ? own_output_ : plan.reads[slot]; }

  // Some neighbouring slots, which share their lines.
  struct Strip {
    IndexRange slots;
    int64_t offset, width;  // Of one tile's columns: the first in pixels, and their count.
  };
  FRACCONV_INLINE Strip strip_from(int64_t first) const {
    int64_t low = read(first).offset[0], high = low, slot = first;
    if (plan.winograd) return {{first, 1}, low, outputs_ ? kWinogradOutputs : plan.points()};
    for (; slot < slots; ++slot) {
      const Tap<double>& tap = read(slot);
      const int64_t near = tap.offset[0], far = tap.offset[tap.uses(1, /*with_slope=*/true)];
      const auto [lowest, highest] = std::minmax({low, high, near, far});
      if (highest - lowest >= kMostWidth) break;
      low = lowest, high = highest;
    }
    return {{first, slot - first}, low, high - low + 1};
  }

  const AxisPlan& plan;
  const int64_t side, stride, slots;
  const int64_t column_step;  // In pixels, from one column of a line to the next.
  const int64_t advance;      // In columns, from one tile to the next.

 private:
  bool outputs_;
  Tap<double> own_output_;
};

// Some channels of a run of tiles, for one slot along y and one strip along x.
template <typename Real>
struct Stretch {
  const PixelAxis &y, &x;
  const Images<Real>& images;
  const TileRun& run;
  int64_t first_channel, y_slot;
  PixelAxis::Strip strip;
  Lines<Real> lines;
  int64_t columns = (run.count - 1) * x.advance + strip.width;
  int64_t left = run.x * x.stride + strip.offset;  // The first column's pixel.
  IndexRange on_map = those_that_meet({0, x.side}, left, x.column_step, 1, columns);

  const Tap<double>& down() const { return y.read(y_slot); }

  // The first `count` rows that the slot reads. Those outside `wanted`, which counts through all
  // the images, are left out.
  template <typename T>
  FRACCONV_INLINE Rows<T> rows(int count, IndexRange wanted = {0, INT64_MAX}) const {
    Rows<T> found{.first = {}, .step = x.column_step * images.pitch, .columns = on_map.count};
    for (int i = 0; i < count && on_map.count > 0; ++i) {
      const int64_t row = run.image * y.side + row_in_image(i);
      if (!IndexRange{0, y.side}.holds(row_in_image(i)) || !wanted.holds(row)) continue;
      const int64_t pixel = row * x.side + left + on_map.first * x.column_step;
      found.first[i] = static_cast<T*>(images.data) + pixel * images.pitch + first_channel;
    }
    return found;
  }
  bool meets_map(int rows) const {
    bool any = false;
    for (int i = 0; i < rows; ++i) any |= IndexRange{0, y.side}.holds(row_in_image(i));
    return any && on_map.count > 0;
  }

  // For every tile of the run, or only for those of which one of `pixels` is on the map.
  FRACCONV_INLINE SlotInLines<Real> slot(int64_t x_slot, const BlockValues<Real>& values,
                                         int pixels = 0) const {
    const Tap<double>& across = x.read(x_slot);
    const int64_t column = across.offset[0] - strip.offset;
    const int64_t step = x.plan.winograd ? 1 : across.offset[1] - across.offset[0];
    const int64_t lowest = column + std::min<int64_t>((pixels - 1) * step, 0);
    return {.lines = lines.from_column(column),
            .advance = x.advance * lines.channels,
            .step = step * lines.channels,
            .places = run.places,
            .place_step = run.place_step,
            .tiles = pixels ? those_that_meet(on_map, lowest, x.advance, pixels, run.count)
                            : IndexRange{0, run.count},
            .values = values.from(y_slot * x.slots + x_slot, first_channel)};
  }

 private:
  int64_t row_in_image(int i) const {
    const int* offset = down().offset;
    return run.y * y.stride + offset[0] + i * int64_t{offset[1] - offset[0]};
  }
};

// Calls `body(stretch)` until these tiles and channels of the block are covered.
template <typename Real, typename Body>
void each_stretch(const TileBlock& block, const PixelAxis& y, const PixelAxis& x,
                  Images<Real> images, IndexRange tiles, IndexRange channels, Body body) {
  // Long lines are faster than short ones, even where they do not all fit L1.
  constexpr int64_t kLineSize = 2 * PixelAxis::kMostWidth * kMostLineChannels;
  constexpr int64_t lanes = kLanes<Real>;
  const int64_t points = y.plan.points(), pitch = odd_pitch<Real>(kLineSize);
  const Scratch<Real> memory(points * pitch);
  const int64_t at_once = piece_size(channels.count / lanes, kMostLineChannels / lanes) * lanes;
  const int64_t most_tiles = (kLineSize / at_once - PixelAxis::kMostWidth) / x.advance + 1;
  block.each_run(tiles, most_tiles, [&](const TileRun& run) {
    each_piece(channels, at_once, [&](IndexRange some) {
      const Lines<Real> lines{memory.data(), points, pitch, some.count};
      for (int64_t slot = 0; slot < x.slots;) {
        const PixelAxis::Strip strip = x.strip_from(slot);
        Stretch<Real> stretch{y, x, images, run, some.first, 0, strip, lines};
        for (; stretch.y_slot < y.slots; ++stretch.y_slot) body(stretch);
        slot = strip.slots.end();
      }
    });
  });
}

}  // namespace fracconv::FRACCONV_ISA
