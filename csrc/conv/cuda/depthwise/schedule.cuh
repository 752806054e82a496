// How a block of the 3 x 3 depthwise kernel gets through its tile. That depends on the field, which
// only the device may know, so one thread of each block works it out.
//
// As a rule there is one walk: all the threads go down all the rows. When the field is too wide for
// that, the groups of threads take turns, which leaves each a longer delay line, and the block
// fewer columns to stage. When it is wider still, a walk takes only some of the rows.
#pragma once

#include "conv/cuda/depthwise/tiling.cuh"
#include "conv/taps.h"

namespace fracconv::depthwise_3x3 {

// The outer taps of one axis. Each reads the pixel `reach` from the centre, and the next one out.
struct OuterTaps {
  int reach;
  float fraction;  // The weight of the farther pixel.
  float rate;      // d fraction / d field

  FRACCONV_INLINE static OuterTaps of(Geometry geometry, int axis) {
    geometry.taps[0] = geometry.taps[1] = 3;  // As constants, they spare tap_of its divisions.
    const Tap<float> last = tap_of<float>(geometry, axis, 2);
    return {.reach = last.offset[0], .fraction = last.fraction, .rate = last.rate};
  }
};

// The pixels along one axis that `length` outputs read. They are numbered from the first output, so
// those before it are negative. Taps that reach farther than `length` read three separate runs.
// The numbering leaves out the gaps between those, so that no field needs more than three lengths.
struct Window {
  int length;
  int gap;
  int reach;       // The taps', less the gap.
  int begin, end;  // The pixels that are read and lie inside the map.

  // For outputs from `first` on, in a map of `side` pixels. The gap and the bounds are multiples of
  // `grain`, 1 or 2, if `first`, `length` and `side` are.
  __device__ __forceinline__ static Window of(int first, int length, int reach, int side,
                                              int grain = 1) {
    const int gap = larger(reach - length, 0) & -grain, margin = (reach - gap + grain) & -grain;
    const int ahead = side - first;
    return {.length = length,
            .gap = gap,
            .reach = reach - gap,
            .begin = larger(-margin, smaller(gap - first, 0)),
            .end = smaller(length + margin, larger(smaller(length, ahead), ahead - gap))};
  }

  __device__ __forceinline__ bool has(int pixel) const { return pixel >= begin && pixel < end; }
  // How far `pixel` lies from the first output in the map.
  __device__ __forceinline__ int with_gaps(int pixel) const {
    return pixel + (pixel < 0 ? -gap : pixel < length ? 0 : gap);
  }
};

// Bytes from one channel, or column, to the next.
template <typename Int>
struct Strides {
  Int channel;
  int column;

  __device__ __forceinline__ Int to(int channels, int columns) const {
    return channels * channel + columns * column;
  }
};

// How many rows may be touched, and how far apart they are. Unsigned, so that one comparison tests
// both ends.
struct Rows {
  unsigned count, bytes;
};

struct Walk {
  int64_t start;  // Bytes from a tensor's start to the first output of the tile's first channel.
  Window rows, columns;
  int top;                       // The first row that is read, from the first output.
  Rows read, own;                // From `top` on, and from the first output on.
  int first_column;              // Within the tile.
  int first_thread, end_thread;  // Those whose turn it is.
  bool is_last;
};

class Schedule {
 public:
  Tile tile;
  OuterTaps y, x;
  int group_threads;  // The tiling's. Read from here, a Seat is not kept from walk to walk.
  int line_threads;   // How many threads the delay lines are divided among.
  Strides<int64_t> in_tensor;
  Strides<int> in_stage;
  Walk walk;  // The current one.

  template <typename Words>
  __device__ __forceinline__ static Schedule of(const Tiling& tiling, const Geometry& geometry,
                                                const Map& map) {
    constexpr int kMostTurns = 4;  // For the delay lines' sake. Reading rows again is no dearer.
    constexpr int kSize = sizeof(typename Words::Element);
    constexpr int kStagedSize = sizeof(typename Words::Staged);
    Schedule schedule{};
    schedule.group_threads = tiling.group_threads;
    schedule.tile = Tile::of(tiling, map);
    schedule.y = OuterTaps::of(geometry, 0), schedule.x = OuterTaps::of(geometry, 1);
    schedule.in_tensor = {.channel = map.channel_stride() * kSize,
                          .column = int(map.pixel_stride()) * kSize};
    schedule.in_stage = {.channel = (map.channels_last ? 1 : tiling.columns) * kStagedSize,
                         .column = (map.channels_last ? tiling.channels : 1) * kStagedSize};

    int groups = tiling.groups;
    // Even, to keep the slots aligned.
    const auto line_threads = [&] { return (groups * tiling.group_threads + 1) & -2; };
    const auto lines_fit = [&] {
      return (smaller(schedule.y.reach, tiling.rows) + 1) * line_threads() <= tiling.delay_slots;
    };
    // Each thread loads at most one word from beside the turn's columns.
    const auto margins_fit = [&] {
      const int words = smaller(schedule.x.reach / Words::kPixels, groups) + 1;
      return tiling.column_tiles == 1 || 2 * words <= tiling.groups;
    };
    for (int turns = 1; !margins_fit() || (!lines_fit() && turns < kMostTurns); turns *= 2) {
      groups = (groups + 1) / 2;
    }
    schedule.turn_groups_ = groups, schedule.line_threads = line_threads();
    schedule.walk_rows_ =
        lines_fit() ? tiling.rows : (tiling.delay_slots / line_threads() - 1) & -kChunkRows;
    return schedule;
  }

  // Sets `walk` to the first one, and then to each of the others.
  template <typename Words>
  __device__ __forceinline__ void next_walk(const Tiling& tiling, const Map& map) {
    const bool planes = tiling.groups_are_planes;
    const int height = int(map.height), width = int(map.width);
    const int tile_groups =
        planes ? tile.channels : smaller(tiling.columns, width - tile.column) / Words::kPixels;
    const int groups = smaller(turn_groups_, tile_groups - next_group_);
    const int skipped = planes ? 0 : next_group_ * Words::kPixels;
    const int row = tile.row + next_row_, column = tile.column + skipped;
    const Window rows =
        Window::of(row, smaller(walk_rows_, tiling.rows - next_row_), y.reach, height);
    const int top = rows.with_gaps(rows.begin);
    const unsigned row_bytes = width * in_tensor.column;
    walk = {.start = map.index(tile.image, tile.channel, int64_t{row} * width + column) *
                     int{sizeof(typename Words::Element)},
            .rows = rows,
            .columns = Window::of(column, planes ? width : groups * Words::kPixels, x.reach, width,
                                  Words::kPixels),
            .top = top,
            .read = {.count = unsigned(rows.with_gaps(rows.end - 1) + 1 - top), .bytes = row_bytes},
            .own = {.count = unsigned(smaller(rows.length, rows.end)), .bytes = row_bytes},
            .first_column = skipped,
            .first_thread = next_group_ * tiling.group_threads,
            .end_thread = (next_group_ + groups) * tiling.group_threads};
    next_row_ += walk_rows_;
    if (next_row_ >= smaller(tiling.rows, height - tile.row)) next_row_ = 0, next_group_ += groups;
    walk.is_last = next_group_ == tile_groups;
  }

 private:
  int turn_groups_, walk_rows_;  // The rows are whole chunks.
  int next_group_, next_row_;
};

}  // namespace fracconv::depthwise_3x3
