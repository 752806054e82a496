// The tiles that one thread takes through the dense kernel together.
#pragma once

#include "common/cpu/vector.h"
#include "conv/cpu/indices.h"
#include "conv/cpu/plan.h"

namespace fracconv::FRACCONV_ISA {

struct Tile {
  int64_t image;
  int y, x;  // Its first output.
};

// The block holds its tiles in order of x. So the tiles for which a wide tap falls off the left or
// the right of the map are all at one end, and the matrix products can leave them out.
class TileBlock {
 public:
  // Tiles are numbered along x, then down y, then over the images.
  TileBlock(const Plans& plans, IndexRange numbers)
      : plans_(plans), on_map_(plans.y.slots() + plans.x.slots()), tiles_(numbers.count) {
    const int64_t across = plans_.x.tiles(), down = plans_.y.tiles();
    // Adds a tile, and all the selected ones below it.
    const auto add_column = [&](int64_t top) {
      auto [image, y, x] = unravel(top, {/*images=*/0, down, across});
      const int first_x = plans_.x.first_output(int(x));
      for (int64_t number = top; number < numbers.end(); number += across) {
        tiles_[size_++] = {.image = image, .y = plans_.y.first_output(int(y)), .x = first_x};
        if (++y == down) y = 0, ++image;
      }
    };
    // The selection may begin within a row. Its leftmost columns then begin in the next one.
    const int64_t tops_end = numbers.first + std::min(across, numbers.count);
    const int64_t next_row = std::min(round_up(numbers.first + 1, across), tops_end);
    for (int64_t top = next_row; top < tops_end; ++top) add_column(top);
    for (int64_t top = numbers.first; top < next_row; ++top) add_column(top);
    find_on_map(plans_.y, &Tile::y, &on_map_[0]);
    find_on_map(plans_.x, &Tile::x, &on_map_[plans.y.slots()]);
  }

  const Tile* tiles() const { return tiles_.data(); }
  IndexRange all() const { return {.first = 0, .count = size_}; }

  // For the block's other tiles, this slot reads only the zeros outside the map.
  IndexRange on_map(int64_t y_slot, int64_t x_slot) const {
    return overlap(on_map_[y_slot], on_map_[plans_.y.slots() + x_slot]);
  }

  // The input's row at the tile's first output, counted through all the images.
  int64_t row_of(Tile tile) const { return tile.image * plans_.y.side + tile.y * plans_.y.stride; }
  // From the first tile's such row to the last's.
  IndexRange rows() const {
    int64_t top = INT64_MAX, bottom = 0;
    for (int64_t i = 0; i < size_; ++i)
      top = std::min(top, row_of(tiles_[i])), bottom = std::max(bottom, row_of(tiles_[i]));
    return {top, bottom - top + plans_.y.outputs_per_tile() * plans_.y.stride};
  }

 private:
  void find_on_map(const AxisPlan& plan, int Tile::* position, IndexRange* found) const {
    for (int slot = 0; slot < plan.slots(); ++slot) {
      const auto is_outside = [&](int64_t tile) {
        const int centre = tiles_[tile].*position * plan.stride;
        const int* offset = plan.reads[slot].offset;
        // As unsigned numbers, negative positions lie past the far side too.
        return !plan.winograd && unsigned(centre + offset[0]) >= unsigned(plan.side) &&
               unsigned(centre + offset[1]) >= unsigned(plan.side);
      };
      int64_t first = 0, end = size_;
      while (first < end && is_outside(first)) ++first;
      while (first < end && is_outside(end - 1)) --end;
      found[slot] = {.first = first, .count = end - first};
    }
  }

  const Plans& plans_;
  Scratch<IndexRange> on_map_;  // For each slot along y, and then for each along x.
  Scratch<Tile> tiles_;
  int64_t size_ = 0;
};

// A block's samples, as (point, tile, slot, channel). Its products are the same with one slot.
template <typename Real>
struct BlockValues {
  Real* data;
  int64_t point_pitch, tile_pitch;
  int64_t channels;         // A whole number of vectors.
  int64_t used = channels;  // By the step at hand.

  FRACCONV_INLINE Real* at(int64_t tile, int64_t point, int64_t slot = 0) const {
    return data + tile * tile_pitch + point * point_pitch + slot * channels;
  }
  // The same layout, starting at another slot or channel.
  FRACCONV_INLINE BlockValues from_slot(int64_t slot) const {
    return from_channel(slot * channels);
  }
  FRACCONV_INLINE BlockValues from_channel(int64_t channel) const {
    BlockValues shifted = *this;
    shifted.data += channel;
    return shifted;
  }
  FRACCONV_INLINE BlockValues only(IndexRange some_channels) const {
    BlockValues part = from_channel(some_channels.first);
    part.used = some_channels.count;
    return part;
  }

  // Sets `width` channels of a point to zero, in those of `tiles` that are not among `kept`.
  void clear_outside(IndexRange tiles, IndexRange kept, int64_t point, int64_t width) const {
    for (int64_t tile = tiles.first; tile < tiles.end(); ++tile) {
      if (tile == kept.first) tile = kept.end();
      for (int64_t c = 0; c < width && tile < tiles.end(); c += kLanes<Real>)
        store(at(tile, point) + c, Vec<Real>(Real(0)));
    }
  }
};

template <typename Real>
class ValueMemory : public BlockValues<Real> {
 public:
  ValueMemory(int64_t points, int64_t tiles, int64_t slots, int64_t width)
      : BlockValues<Real>{.data = nullptr,
                          .point_pitch = odd_pitch<Real>(tiles * odd_pitch<Real>(slots * width)),
                          .tile_pitch = odd_pitch<Real>(slots * width),
                          .channels = width},
        memory_(points * this->point_pitch) {
    this->data = memory_.data();
  }

 private:
  Scratch<Real> memory_;
};

}  // namespace fracconv::FRACCONV_ISA
