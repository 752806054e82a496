// The rows that the direct CPU convolution reads and writes, as runs of full-precision vectors.
#pragma once

#include <vector>

#include "conv/cpu_staging.h"

namespace fracconv::FRACCONV_ISA {

// Between some channels of one row of a map and row[x pitch + channel].
template <bool kReads, typename Real>
void copy_row(const Map& map, int64_t image, int64_t y, int64_t first_channel, int64_t channels,
              Real* row, int64_t pitch) {
  with_real_dtype<Real>(map.dtype, [&](auto element) {
    copy_lanes<kReads>(map.as<decltype(element)>() + map.index(image, first_channel, y * map.width),
                       map.channel_stride(), map.pixel_stride(), row, pitch, channels, map.width);
  });
}

// Each channel of the target sums `depth` channels of the source, those of its group.
struct Grouping {
  int64_t depth, width;  // Channels in a group of the source, and of the target.

  bool is_depthwise() const { return depth == 1 && width == 1; }
  int64_t first_source(int64_t channel) const { return channel / width * depth; }
  // Whether the channels that one vector needs at once lie within two vectors of the source.
  bool fits(int64_t lanes, int64_t groups) const {
    return std::min(ceil_div(lanes - 1, width), groups - 1) * depth < 2 * lanes;
  }
};

// A ring of the source's latest rows, with zeros on both sides. For each vector of the target's
// channels, a pixel holds `depth` vectors whose lanes line up with the target's.
template <typename Real>
class SourceRows {
  static constexpr int lanes = kLanes<Real>;

 public:
  struct Extent {
    int64_t rows, left, right, channels;
  };

  SourceRows(const Map& map, Grouping grouping, Extent extent)
      : map_(map),
        grouping_(grouping),
        left_(extent.left),
        pitch_(odd_pitch<Real>(extent.channels * grouping.depth)),
        row_size_((extent.left + map.width + extent.right) * pitch_),
        // Any group that the channels touch, and the two vectors that pick() reads.
        plain_pitch_(
            odd_pitch<Real>((extent.channels / grouping.width + 2) * grouping.depth + 2 * lanes)),
        held_(extent.rows),
        ring_(extent.rows * row_size_),
        plain_(grouping.is_depthwise() ? 0 : map.width * plain_pitch_) {
    for (int64_t slot = 0; slot < extent.rows; ++slot) {
      std::fill_n(&ring_[slot * row_size_], left_ * pitch_, Real(0));
      std::fill_n(&ring_[(slot + 1) * row_size_ - extent.right * pitch_], extent.right * pitch_,
                  Real(0));
    }
  }

  int64_t pitch() const { return pitch_; }

  // Moves on to the sources of these channels of the target.
  void select(int64_t image, int64_t first_channel, int64_t channels) {
    image_ = image, first_ = first_channel, channels_ = channels;
    std::fill(held_.begin(), held_.end(), -1);
  }

  const Real* row(int64_t y) {
    const int64_t slot = y % held_.size();
    Real* row = &ring_[slot * row_size_ + left_ * pitch_];
    if (std::exchange(held_[slot], y) == y) return row;
    grouping_.is_depthwise() ? copy_row<true>(map_, image_, y, first_, channels_, row, pitch_)
                             : spread(y, row);
    return row;
  }

 private:
  void spread(int64_t y, Real* row) const {
    const int64_t depth = grouping_.depth, last = first_ + channels_ - 1;
    const int64_t start = grouping_.first_source(first_);
    copy_row<true>(map_, image_, y, start, grouping_.first_source(last) + depth - start,
                   plain_.data(), plain_pitch_);
    for (int64_t channel = first_; channel <= last; channel += lanes, row += depth * lanes) {
      LaneIndices<Real> indices{};
      for (int64_t lane = 1, place = channel % grouping_.width; lane < lanes; ++lane) {
        const bool next_group = ++place == grouping_.width && channel + lane <= last;
        indices[lane] = indices[lane - 1] + (next_group ? depth : 0);
        if (next_group) place = 0;
      }
      const Real* source = &plain_[grouping_.first_source(channel) - start];
      const int64_t pitch = pitch_, plain_pitch = plain_pitch_, width = map_.width;
      for (int64_t x = 0; x < width; ++x) {
        for (int64_t i = 0; i < depth; ++i)
          store(row + x * pitch + i * lanes, pick(source + x * plain_pitch + i, indices));
      }
    }
  }

  const Map& map_;
  Grouping grouping_;
  int64_t left_, pitch_, row_size_, plain_pitch_;
  std::vector<int64_t> held_;
  Scratch<Real> ring_;
  Zeros<Real> plain_;
  int64_t image_ = 0, first_ = 0, channels_ = 0;
};

}  // namespace fracconv::FRACCONV_ISA
