// The CPU convolution works on channels-last, full-precision images whose channels fill whole
// vectors. A tensor that is already so is used in place; any other passes through a copy of a few
// images at a time.
#pragma once

#include <algorithm>

#include "common/cpu/transpose.h"

namespace fracconv::FRACCONV_ISA {

// As with_dtype, among the element types that are computed in Real.
template <typename Real, typename Body>
void with_real_dtype(DType dtype, Body body) {
  with_dtype(dtype, [&](auto element) {
    if constexpr (std::is_same_v<RealOf<decltype(element)>, Real>) body(element);
  });
}

// Channels-last images.
template <typename Real>
struct Images {
  Real* data;
  int64_t pitch;
};

// `groups` runs of `channels` channels each, from `first_channel` on, of up to `capacity` images.
template <typename Real>
class Staged {
 public:
  Staged(const Map& map, int64_t first_channel, int64_t groups, int64_t channels, int64_t capacity)
      : map_(map),
        first_channel_(first_channel),
        groups_(groups),
        channels_(channels),
        padded_(round_up(channels, kLanes<Real>)),
        in_place_(!map.data || is_ready(map, channels)),
        pitch_(in_place_ ? map.channels : groups * padded_),
        copy_(in_place_ ? 0 : capacity * map.pixels() * pitch_) {}

  static bool is_ready(const Map& map, int64_t channels) {
    const bool full_precision = map.dtype == DType::float32 || map.dtype == DType::float64;
    return full_precision && (map.channels_last || map.pixels() == 1) &&
           channels % kLanes<Real> == 0;
  }

  // Moves on to these images, leaving their contents undefined.
  void select(int64_t first_image, int64_t count) {
    first_image_ = first_image, count_ = count;
    data_ = copy_.data();
    if (in_place_ && map_.data)
      data_ = map_.as<Real>() + map_.index(first_image, first_channel_, 0);
  }
  void read(int64_t first_image, int64_t count) {
    select(first_image, count);
    copy<true>();
  }
  void write_back() const { copy<false>(); }

  void clear() const {
    for (int64_t pixel = 0; pixel < count_ * map_.pixels(); ++pixel) {
      std::fill_n(data_ + pixel * pitch_, groups_ * padded_, Real(0));
    }
  }

  Images<Real> images(int64_t group = 0, int64_t channel = 0) const {
    return {image(0, group) + channel, pitch_};
  }

 private:
  // `image` counts from the first one selected.
  Real* image(int64_t image, int64_t group = 0) const {
    return data_ + image * map_.pixels() * pitch_ + group * padded_;
  }

  template <bool kReads>
  void copy() const {
    if (in_place_) return;
    constexpr int64_t kSpan = 128;
    const int64_t pixels = map_.pixels(), spans = ceil_div(pixels, kSpan);
    const int64_t grain = grain_for(std::min(kSpan, pixels) * pitch_);
    with_real_dtype<Real>(map_.dtype, [&](auto element) {
      parallel_for(count_ * spans, grain, [&](int64_t begin, int64_t end) {
        for (int64_t item = begin; item < end; ++item) {
          const int64_t index = item / spans, first = item % spans * kSpan;
          for (int64_t group = 0; group < groups_; ++group) {
            const int64_t start =
                map_.index(first_image_ + index, first_channel_ + group * channels_, first);
            copy_lanes<kReads>(map_.as<decltype(element)>() + start, map_.channel_stride(),
                               map_.pixel_stride(), image(index, group) + first * pitch_, pitch_,
                               channels_, std::min(kSpan, pixels - first));
          }
        }
      });
    });
  }

  Map map_;
  int64_t first_channel_, groups_, channels_, padded_;
  bool in_place_;
  int64_t pitch_;
  Scratch<Real> copy_;
  int64_t first_image_ = 0, count_ = 0;
  Real* data_ = nullptr;
};

// A row pitch of an odd number of cache lines, so that rows do not evict each other.
template <typename Real>
int64_t odd_pitch(int64_t count) {
  constexpr int64_t kLine = 64 / sizeof(Real);
  return (ceil_div(count, kLine) | 1) * kLine;
}

// As many images as stay in the last-level cache, in rounds of equal size.
inline int64_t images_at_once(int64_t batch, int64_t bytes_each, int64_t budget) {
  return ceil_div(batch, ceil_div(batch, std::max<int64_t>(budget / bytes_each, 1)));
}

}  // namespace fracconv::FRACCONV_ISA
