// How the 3 x 3 depthwise kernel divides a map among blocks and threads. The host decides this.
//
// A block owns a tile: some channels, columns and rows of one image. Each thread owns one word, at
// most four bytes, of every row of the tile, and the threads are in the order of memory. A tile has
// all the map's columns and rows where it can, because it must also read its neighbours' edges.
#pragma once

#include "common/cuda/launch.cuh"
#include "common/cuda/pack.cuh"

namespace fracconv::depthwise_3x3 {

constexpr int kMaxThreads = 320;  // Rows of 20, 40, 80 and 160 pixels fill such a block.
constexpr int kChunkRows = 4;     // A thread has this many rows' loads in flight.

// What a thread's word holds.
template <typename T, int kChannelCount, int kPixelCount>
struct Packing {
  using Element = T;
  static constexpr int kChannels = kChannelCount, kPixels = kPixelCount;
  static constexpr int kWidth = kChannels * kPixels;
  // What an element is in shared memory. A lone one is widened once, not by each of its readers.
  using Staged = std::conditional_t<kWidth == 1, float, T>;
};

template <typename Words>
using Word = Pack<typename Words::Element, Words::kWidth>;

struct Tiling {
  int channels, columns, rows;                 // Of a tile. The rows are whole chunks.
  int channel_tiles, column_tiles, row_tiles;  // To an image.
  // A block's threads come in groups. Each has a plane's row if the tile is several contiguous
  // planes, and else a column, or two if a word has two pixels.
  bool groups_are_planes;
  int groups, group_threads;
  int delay_slots;  // What the delay lines of all the threads have together.

  int threads() const { return int(round_up(groups * group_threads, kWarp)); }
};

// Chooses a tile's channels and columns.
template <typename Words>
Tiling tile_across(const Map& map, int most_threads) {
  const auto evenly = [](int64_t count, int64_t most) {
    return int(ceil_div(count, ceil_div(count, most)));
  };
  Tiling tiling{};
  if (map.channels_last) {
    // At least a sector of channels, and more while the whole row still fits the block.
    int channels =
        int(smaller<int64_t>(kSectorBytes / sizeof(typename Words::Element), map.channels));
    tiling.columns = evenly(map.width, most_threads / (channels / Words::kChannels));
    while (channels < map.channels && map.width * 2 * channels / Words::kChannels <= most_threads) {
      channels *= 2;
    }
    tiling.channels = int(smaller<int64_t>(channels, map.channels));
    tiling.groups = tiling.columns, tiling.group_threads = tiling.channels / Words::kChannels;
  } else {
    const int words = evenly(map.width / Words::kPixels, most_threads);
    tiling.columns = words * Words::kPixels;
    tiling.channels = evenly(map.channels, most_threads / words);
    tiling.groups_are_planes = tiling.channels > 1;
    tiling.groups = tiling.groups_are_planes ? tiling.channels : words;
    tiling.group_threads = tiling.groups_are_planes ? words : 1;
  }
  tiling.channel_tiles = int(ceil_div(map.channels, tiling.channels));
  tiling.column_tiles = int(ceil_div(map.width, tiling.columns));
  return tiling;
}

// Cuts the rows too, if the GPU would otherwise be short of blocks. The outer taps lie `reach`
// whole rows from the centre.
inline void tile_down(Tiling& tiling, const Map& map, int reach) {
  constexpr int kBlocksEach = 2;
  constexpr int kOwnToBorrowedRows = 4;  // A tile also reads reach + 1 rows of each neighbour.
  constexpr int kLeastRows = 16;
  constexpr int kMostRows = 1024;  // Bounds the rounding error of a thread's running sums.
  const int64_t blocks = map.batch * tiling.channel_tiles * tiling.column_tiles;
  const int64_t least = larger<int64_t>(kOwnToBorrowedRows * 2 * (reach + int64_t{1}), kLeastRows);
  const int64_t wanted =
      smaller(ceil_div(kBlocksEach * multiprocessor_count(), blocks), map.height / least);
  const int64_t tiles = larger(wanted, ceil_div(map.height, kMostRows));
  tiling.rows = int(round_up(ceil_div(map.height, tiles), kChunkRows));
  tiling.row_tiles = int(ceil_div(map.height, tiling.rows));
}

// A block's place in a launch.
struct Tile {
  int image, channel, column, row;  // Where it starts.
  int channels;                     // Fewer than the tiling's at the end of an image.
  int pixel_tile;                   // Counts the tiles of the batch that have these channels.

  // Channels come first: in a channels-last tensor, those blocks share lines of memory.
  __device__ __forceinline__ static int first_channel(const Tiling& tiling) {
    return int(blockIdx.x % tiling.channel_tiles) * tiling.channels;
  }

  __device__ __forceinline__ static Tile of(const Tiling& tiling, const Map& map) {
    const unsigned pixel_tile = blockIdx.x / tiling.channel_tiles;
    const unsigned row_of_tiles = pixel_tile / tiling.column_tiles;
    const int channel = first_channel(tiling);
    return {.image = int(row_of_tiles / tiling.row_tiles),
            .channel = channel,
            .column = int(pixel_tile % tiling.column_tiles) * tiling.columns,
            .row = int(row_of_tiles % tiling.row_tiles) * tiling.rows,
            .channels = smaller(tiling.channels, int(map.channels) - channel),
            .pixel_tile = int(pixel_tile)};
  }
};

// A thread's place in its tile. The last few of a block may lie outside it.
struct Seat {
  int channel, column;

  template <typename Words>
  __device__ __forceinline__ static Seat of(bool planes, int group_threads) {
    const int group = threadIdx.x / group_threads, member = threadIdx.x % group_threads;
    return {.channel = planes ? group : member * Words::kChannels,
            .column = (planes ? member : group) * Words::kPixels};
  }
};

}  // namespace fracconv::depthwise_3x3
