// The tiles that one thread takes through the dense kernel together.
#pragma once

#include "conv/cpu/indices.h"
#include "conv/cpu/plan.h"

namespace fracconv::FRACCONV_ISA {

// Tiles of one row whose outputs follow each other at the plan's spacing.
struct TileRun {
  int64_t image, y, x;  // The first tile's first output.
  int64_t count;
  const int32_t* places;  // In the block's samples and products.
  int64_t place_step;
};

// Of the `count` ranges [first + k advance, first + k advance + width), those that meet `target`.
FRACCONV_INLINE IndexRange those_that_meet(IndexRange target, int64_t first, int64_t advance,
                                           int64_t width, int64_t count) {
  const auto before = [&](int64_t distance) {
    return distance <= 0 ? 0
                         : std::min(advance > 1 ? ceil_div(distance, advance) : distance, count);
  };
  const int64_t start = before(target.first - first - width + 1);
  return {start, target.count > 0 ? before(target.end() - first) - start : 0};
}

// Tiles are numbered along x, then down y, then over the images, and mostly take their places in
// that order. Where many reads fall off the sides of the map, they take them in order of x. Either
// way, tiles for which a slot reads only zeros gather at the ends, and the products leave them out.
class TileBlock {
 public:
  TileBlock(const Plans& plans, IndexRange numbers)
      : plans_(plans),
        numbers_(numbers),
        across_(plans.x.tiles()),
        on_map_(plans.y.slots() + plans.x.slots()),
        places_(numbers.count) {
    constexpr double kMostCoverage = 0.97;
    std::fill_n(on_map_.data(), plans.y.slots() + plans.x.slots(), all());
    plans.x.coverage() < kMostCoverage ? order_by_columns() : order_by_rows();
  }

  IndexRange all() const { return {.first = 0, .count = numbers_.count}; }

  // At the block's other places, a slot reads only the zeros outside the map.
  IndexRange on_map_along_y(int64_t y_slot) const { return on_map_[y_slot]; }
  IndexRange on_map(int64_t y_slot, int64_t x_slot) const {
    return overlap(on_map_[y_slot], on_map_[plans_.y.slots() + x_slot]);
  }

  // Calls `body(run)` over some of the block's tiles, with at most `most` in a run.
  template <typename Body>
  FRACCONV_INLINE void each_run(IndexRange some, int64_t most, Body body) const {
    const int64_t spacing = plans_.x.spacing;
    for (int64_t next = some.first, count; next < some.end(); next += count) {
      TileRun run = run_at(next);
      const int64_t left = (numbers_.first + next) % across_;
      count = std::min(across_ - left, some.end() - next);
      for (int64_t shift = 0; shift < std::min(spacing, count); ++shift) {
        const int64_t tiles = ceil_div(count - shift, spacing);
        each_piece({0, tiles}, piece_size(tiles, most), [&](IndexRange piece) {
          const int64_t skipped = shift + piece.first * spacing;
          run.x = plans_.x.first_output(int(left + skipped));
          run.count = piece.count, run.places = &places_[next + skipped];
          body(run);
        });
      }
    }
  }

  // The input's row at the run's first output, counted through all the images.
  int64_t row_of(const TileRun& run) const {
    return run.image * plans_.y.side + run.y * plans_.y.stride;
  }
  // From the first tile's such row to the last's.
  IndexRange rows() const {
    const int64_t top = row_of(run_at(0)), bottom = row_of(run_at(numbers_.count - 1));
    return {top, bottom - top + plans_.y.outputs_per_tile() * plans_.y.stride};
  }

 private:
  FRACCONV_INLINE TileRun run_at(int64_t tile) const {
    const int64_t row = (numbers_.first + tile) / across_, down = plans_.y.tiles();
    return {.image = row / down,
            .y = plans_.y.first_output(int(row % down)),
            .place_step = plans_.x.spacing};
  }

  // The tiles along an axis for which the slot reads any of the map.
  static IndexRange reading(const AxisPlan& plan, int slot) {
    if (plan.winograd) return {0, plan.tiles()};
    const auto [low, high] = std::minmax(plan.reads[slot].offset[0], plan.reads[slot].offset[1]);
    return those_that_meet({0, plan.side}, low, plan.stride, high - low + 1, plan.tiles());
  }

  void order_by_rows() {
    for (int64_t tile = 0; tile < numbers_.count; ++tile) places_[tile] = int32_t(tile);
    const int64_t image = plans_.tiles_per_image();
    const int64_t first = numbers_.first / image * image - numbers_.first;
    const int64_t last = (numbers_.end() - 1) / image * image - numbers_.first;
    for (int slot = 0; slot < plans_.y.slots(); ++slot) {
      const IndexRange rows = reading(plans_.y, slot);
      const int64_t start = first + rows.first * across_, end = last + rows.end() * across_;
      on_map_[slot] = overlap(all(), {start, end - start});
    }
  }

  void order_by_columns() {
    int32_t place = 0;
    const auto add_columns = [&](int64_t first_top, int64_t end) {
      for (int64_t top = first_top; top < end; ++top) {
        for (int64_t tile = top; tile < numbers_.count; tile += across_) places_[tile] = place++;
      }
    };
    // The block may begin within a row. Its leftmost columns then begin in the next one.
    const int64_t tops = std::min(across_, numbers_.count);
    const int64_t next_row = std::min(across_ - numbers_.first % across_, tops);
    add_columns(next_row, tops), add_columns(0, next_row);

    const auto places_before = [&](int64_t column) {
      const auto below = [&](int64_t number) {
        return number / across_ * column + std::min(number % across_, column);
      };
      return below(numbers_.end()) - below(numbers_.first);
    };
    for (int slot = 0; slot < plans_.x.slots(); ++slot) {
      const IndexRange columns = reading(plans_.x, slot);
      const int64_t start = places_before(columns.first);
      on_map_[plans_.y.slots() + slot] = {start, places_before(columns.end()) - start};
    }
  }

  const Plans& plans_;
  IndexRange numbers_;
  int64_t across_;
  Scratch<IndexRange> on_map_;  // For each slot along y, and then for each along x.
  Scratch<int32_t> places_;
};

}  // namespace fracconv::FRACCONV_ISA
