// The tiles that one thread takes through the dense kernel together.
#pragma once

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
  static constexpr int kMostTiles = 96;

  explicit TileBlock(const Plans& plans)
      : plans_(plans),
        on_map_{std::vector<IndexRange>(plans.y.slots()),
                std::vector<IndexRange>(plans.x.slots())} {}

  // Tiles are numbered along x, then down y, then over the images.
  void select(IndexRange numbers) {
    const int64_t across = plans_.x.tiles(), down = plans_.y.tiles();
    size_ = 0;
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
    find_on_map(plans_.y, &Tile::y, on_map_[0]), find_on_map(plans_.x, &Tile::x, on_map_[1]);
  }

  Tile operator[](int64_t index) const { return tiles_[index]; }
  IndexRange all() const { return {.first = 0, .count = size_}; }

  // For the block's other tiles, this slot reads only the zeros outside the map.
  IndexRange on_map(int64_t slot) const {
    const IndexRange y = on_map_[0][plans_.slot_along(0, slot)];
    const IndexRange x = on_map_[1][plans_.slot_along(1, slot)];
    const int64_t first = std::max(y.first, x.first), end = std::min(y.end(), x.end());
    return {.first = first, .count = std::max<int64_t>(end - first, 0)};
  }

 private:
  void find_on_map(const AxisPlan& plan, int Tile::* position,
                   std::vector<IndexRange>& found) const {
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
  std::vector<IndexRange> on_map_[2];  // For each axis and each of its slots.
  int64_t size_ = 0;
  Tile tiles_[kMostTiles];
};

// A block's samples, as (tile, point, slot, channel). Its products are the same with one slot.
template <typename Real>
struct BlockValues {
  Real* data;
  int64_t tile_pitch;
  int64_t slots = 1;
  int64_t channels;  // A whole number of vectors.

  FRACCONV_INLINE int64_t point_pitch() const { return slots * channels; }
  FRACCONV_INLINE Real* at(int64_t tile, int64_t point, int64_t slot = 0) const {
    return data + tile * tile_pitch + point * point_pitch() + slot * channels;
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
};

}  // namespace fracconv::FRACCONV_ISA
