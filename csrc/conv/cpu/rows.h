// The rows that the direct CPU convolution reads and writes, as runs of full-precision vectors.
#pragma once

#include <vector>

#include "conv/cpu/staging.h"

namespace fracconv::FRACCONV_ISA {

// Between some channels of `count` rows of a map and rows[pixel pitch + channel].
template <bool kReads, typename Real>
void copy_rows(const Map& map, int64_t image, int64_t y, int64_t count, int64_t first_channel,
               int64_t channels, Real* rows, int64_t pitch) {
  with_real_dtype<Real>(map.dtype, [&](auto element) {
    copy_lanes<kReads>(map.as<decltype(element)>() + map.index(image, first_channel, y * map.width),
                       map.channel_stride(), map.pixel_stride(), rows, pitch, channels,
                       count * map.width);
  });
}

// Planes are transposed in squares, which one short row would leave partly empty.
inline int64_t rows_at_once(const Map& map) {
  return map.channels_last ? 1 : std::min(ceil_div(96, map.width), map.height);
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
        plain_pitch_(grouping.is_depthwise()
                         ? pitch_
                         : odd_pitch<Real>((extent.channels / grouping.width + 2) * grouping.depth +
                                           2 * lanes)),
        batch_(rows_at_once(map)),
        held_(std::min(ceil_div(extent.rows - 1, batch_) + 1, ceil_div(map.height, batch_))),
        ring_(held_.size() * batch_ * row_size_),
        plain_(reads_in_place() ? 0 : batch_ * map.width * plain_pitch_) {
    for (int64_t slot = 0; slot < int64_t(held_.size()) * batch_; ++slot) {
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
    const int64_t top = y / batch_ * batch_, slot = y / batch_ % held_.size();
    Real* rows = &ring_[slot * batch_ * row_size_ + left_ * pitch_];
    if (std::exchange(held_[slot], top) != top) read(top, rows);
    return rows + (y - top) * row_size_;
  }

 private:
  bool reads_in_place() const { return grouping_.is_depthwise() && batch_ == 1; }

  void read(int64_t top, Real* rows) const {
    if (reads_in_place())
      return copy_rows<true>(map_, image_, top, 1, first_, channels_, rows, pitch_);
    const int64_t depth = grouping_.depth, last = first_ + channels_ - 1;
    const int64_t start = grouping_.first_source(first_),
                  count = std::min(batch_, map_.height - top);
    copy_rows<true>(map_, image_, top, count, start, grouping_.first_source(last) + depth - start,
                    plain_.data(), plain_pitch_);
    for (int64_t channel = first_; channel <= last; channel += lanes, rows += depth * lanes) {
      LaneIndices<Real> indices{};
      for (int64_t lane = 1, place = channel % grouping_.width; lane < lanes; ++lane) {
        const bool next_group = ++place == grouping_.width && channel + lane <= last;
        indices[lane] = indices[lane - 1] + (next_group ? depth : 0);
        if (next_group) place = 0;
      }
      const Real* source = &plain_[grouping_.first_source(channel) - start];
      const int64_t pitch = pitch_, plain_pitch = plain_pitch_, width = map_.width;
      const auto spread = [&](int64_t vectors, auto fetch) FRACCONV_LAMBDA {
        for (int64_t y = 0; y < count; ++y) {
          Real* pixel = rows + y * row_size_;
          for (int64_t x = 0; x < width; ++x, source += plain_pitch, pixel += pitch) {
            for (int64_t i = 0; i < vectors; ++i) store(pixel + i * lanes, fetch(source + i));
          }
        }
      };
      if (grouping_.is_depthwise()) {
        spread(1, [](const Real* from) FRACCONV_LAMBDA { return load(from); });
      } else {
        spread(depth, [indices](const Real* from) FRACCONV_LAMBDA { return pick(from, indices); });
      }
    }
  }

  const Map& map_;
  Grouping grouping_;
  int64_t left_, pitch_, row_size_, plain_pitch_, batch_;
  std::vector<int64_t> held_;  // The top row of each batch in the ring.
  Scratch<Real> ring_;
  Zeros<Real> plain_;
  int64_t image_ = 0, first_ = 0, channels_ = 0;
};

}  // namespace fracconv::FRACCONV_ISA
