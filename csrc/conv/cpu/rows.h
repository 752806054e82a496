// The rows that the direct kernel reads and writes, as channels-last float32 or float64.
#pragma once

#include <vector>

#include "conv/cpu/staging.h"

namespace fracconv::FRACCONV_ISA {

// Some channels of some whole rows of one image.
struct Region {
  int64_t image;
  IndexRange rows, channels;
};

// Between a region of the map and buffer[pixel pitch + channel].
template <bool kReads, typename Real>
void copy_region(const Map& map, Region region, Real* buffer, int64_t pitch) {
  copy_pixels<kReads>(map, region.image,
                      {region.rows.first * map.width, region.rows.count * map.width},
                      region.channels, buffer, pitch);
}

// A map that is not channels-last is transposed a square of vectors at a time. One short row would
// leave much of its last square empty, so several are copied together.
inline int64_t rows_at_once(const Map& map) {
  constexpr int64_t kLeastPixels = 96;
  return map.channels_last ? 1 : std::min(ceil_div(kLeastPixels, map.width), map.height);
}

// The channels in one group. Each of its targets is a sum over all of its sources.
struct Grouping {
  int64_t sources, targets;

  bool is_depthwise() const { return sources == 1 && targets == 1; }
  int64_t first_source(int64_t target) const { return target / targets * sources; }
  // Whether the groups of one vector of targets begin within two vectors of the source, which is as
  // far as pick() reaches.
  bool fits(int64_t lanes, int64_t groups) const {
    return std::min(ceil_div(lanes - 1, targets), groups - 1) * sources < 2 * lanes;
  }
};

// The source's latest rows.
//
// Its channels are laid out to line up with the target's. For each vector of targets, a pixel holds
// one vector with every lane's first source, one with its second, and so on. With two sources and
// two targets a group, channels a b c d become a a c c and b b d d.
template <typename Real>
class RowRing {
  static constexpr int lanes = kLanes<Real>;

 public:
  struct Extent {
    int64_t rows;     // That must be at hand together.
    int64_t targets;  // The most channels that select() is given.
  };

  RowRing(const Map& map, Grouping grouping, Extent extent)
      : map_(map),
        grouping_(grouping),
        pitch_(odd_pitch<Real>(extent.targets * grouping.sources)),
        row_size_(map.width * pitch_),
        // Room for every group that the targets touch, and for the two vectors that pick() reads.
        plain_pitch_(odd_pitch<Real>((extent.targets / grouping.targets + 2) * grouping.sources +
                                     2 * lanes)),
        at_once_(rows_at_once(map)),
        held_(std::min(ceil_div(extent.rows - 1, at_once_) + 1, ceil_div(map.height, at_once_))),
        ring_(held_.size() * at_once_ * row_size_),
        plain_(grouping.is_depthwise() ? 0 : at_once_ * map.width * plain_pitch_) {}

  int64_t pitch() const { return pitch_; }

  // Moves on to the sources of these channels of the target.
  void select(int64_t image, IndexRange targets) {
    image_ = image, targets_ = targets;
    std::fill(held_.begin(), held_.end(), -1);
  }

  // The row's first pixel on the map. It is read if the ring does not hold it.
  const Real* row(int64_t y) {
    const int64_t copy = y / at_once_, top = copy * at_once_, place = copy % held_.size();
    Real* rows = &ring_[place * at_once_ * row_size_];
    if (std::exchange(held_[place], top) != top) read(top, rows);
    return rows + (y - top) * row_size_;
  }

 private:
  void read(int64_t top, Real* rows) const {
    const int64_t sources = grouping_.sources, count = std::min(at_once_, map_.height - top);
    Region region{.image = image_, .rows = {top, count}, .channels = targets_};
    if (grouping_.is_depthwise()) return copy_region<true>(map_, region, rows, pitch_);
    // Otherwise the rows are first copied to `plain_`, with their channels in the map's order.
    const int64_t first = grouping_.first_source(targets_.first);
    region.channels = {first, grouping_.first_source(targets_.end() - 1) + sources - first};
    copy_region<true>(map_, region, plain_.data(), plain_pitch_);

    for (int64_t c = targets_.first; c < targets_.end(); c += lanes, rows += sources * lanes) {
      const Real* source = &plain_[grouping_.first_source(c) - first];
      const int64_t pitch = pitch_, plain_pitch = plain_pitch_;
      const LaneIndices<Real> indices = first_sources(c);
      Real* pixel = rows;
      for (int64_t left = count * map_.width; left > 0;
           --left, source += plain_pitch, pixel += pitch) {
        for (int64_t i = 0; i < sources; ++i) store(pixel + i * lanes, pick(source + i, indices));
      }
    }
  }

  // For the vector of targets from `channel` on: each lane's first source, counted from lane 0's.
  FRACCONV_INLINE LaneIndices<Real> first_sources(int64_t channel) const {
    LaneIndices<Real> indices{};
    for (int64_t lane = 1, in_group = channel % grouping_.targets; lane < lanes; ++lane) {
      const bool next_group = ++in_group == grouping_.targets && channel + lane < targets_.end();
      indices[lane] = indices[lane - 1] + (next_group ? grouping_.sources : 0);
      if (next_group) in_group = 0;
    }
    return indices;
  }

  const Map& map_;
  Grouping grouping_;
  int64_t pitch_, row_size_, plain_pitch_, at_once_;
  std::vector<int64_t> held_;  // For each place in the ring, the top one of the rows that it holds.
  Scratch<Real> ring_;
  Zeros<Real> plain_;
  int64_t image_ = 0;
  IndexRange targets_{};
};

}  // namespace fracconv::FRACCONV_ISA
