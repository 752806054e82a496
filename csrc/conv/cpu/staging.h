// The dense kernel works on channels-last float32 or float64 images whose channels fill whole
// vectors. A tensor that is already so is used in place. Any other is staged: it passes through
// such a copy, a few images at a time.
#pragma once

#include <algorithm>

#include "common/cpu/transpose.h"
#include "conv/cpu/indices.h"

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
  int64_t pitch;  // From one pixel to the next.
};

// Some adjacent groups of a tensor's channels, or a part of one group.
struct Channels {
  int64_t first = 0, groups = 1, per_group;
};

// Those channels of up to `capacity` images. For an absent map it does nothing.
template <typename Real>
class Staged {
 public:
  Staged(const Map& map, Channels channels, int64_t capacity)
      : map_(map),
        channels_(channels),
        padded_(round_up(channels.per_group, kLanes<Real>)),
        in_place_(!map.data || works_in_place(map, channels.per_group)),
        pitch_(in_place_ ? map.channels : channels.groups * padded_),
        copy_(in_place_ ? 0 : capacity * map.pixels() * pitch_) {}

  static bool works_in_place(const Map& map, int64_t channels_per_group) {
    const bool full_precision = map.dtype == DType::float32 || map.dtype == DType::float64;
    return full_precision && (map.channels_last || map.pixels() == 1) &&
           channels_per_group % kLanes<Real> == 0;
  }

  // Moves on to these images, leaving their contents undefined.
  void select(IndexRange images) {
    images_ = images;
    data_ = copy_.data();
    if (in_place_ && map_.data)
      data_ = map_.as<Real>() + map_.index(images.first, channels_.first, 0);
  }
  void read(IndexRange images) {
    select(images);
    copy<true>();
  }
  void write_back() const { copy<false>(); }

  void clear() const {
    for (int64_t pixel = 0; pixel < images_.count * map_.pixels(); ++pixel) {
      std::fill_n(data_ + pixel * pitch_, channels_.groups * padded_, Real(0));
    }
  }

  // The selected images, from this channel of this group on.
  Images<Real> images(int64_t group = 0, int64_t channel = 0) const {
    return {.data = address(0, 0, group) + channel, .pitch = pitch_};
  }

 private:
  // `image` counts from the first one selected.
  Real* address(int64_t image, int64_t pixel, int64_t group) const {
    return data_ + (image * map_.pixels() + pixel) * pitch_ + group * padded_;
  }

  template <bool kReads>
  void copy() const {
    if (in_place_) return;
    constexpr int64_t kPixelsAtOnce = 128;
    const int64_t pixels = map_.pixels(), pieces = ceil_div(pixels, kPixelsAtOnce);
    const int64_t grain = grain_for(std::min(kPixelsAtOnce, pixels) * pitch_);
    with_real_dtype<Real>(map_.dtype, [&](auto element) {
      parallel_for(images_.count * pieces, grain, [&](int64_t begin, int64_t end) {
        for (int64_t item = begin; item < end; ++item) {
          const auto [image, piece] = unravel(item, {images_.count, pieces});
          const int64_t pixel = piece * kPixelsAtOnce;
          for (int64_t group = 0; group < channels_.groups; ++group) {
            const int64_t channel = channels_.first + group * channels_.per_group;
            copy_lanes<kReads>(
                map_.as<decltype(element)>() + map_.index(images_.first + image, channel, pixel),
                address(image, pixel, group),
                {.lanes = channels_.per_group,
                 .items = std::min(kPixelsAtOnce, pixels - pixel),
                 .lane_stride = map_.channel_stride(),
                 .item_stride = map_.pixel_stride(),
                 .buffer_pitch = pitch_});
          }
        }
      });
    });
  }

  Map map_;
  Channels channels_;
  int64_t padded_;  // A group's channels, rounded up to whole vectors.
  bool in_place_;
  int64_t pitch_;
  Scratch<Real> copy_;
  IndexRange images_{};
  Real* data_ = nullptr;
};

// How many images to stage at once, so that their copies stay within `budget` bytes of cache.
inline int64_t images_at_once(int64_t batch, int64_t bytes_each, int64_t budget) {
  return piece_size(batch, std::max<int64_t>(budget / bytes_each, 1));
}

}  // namespace fracconv::FRACCONV_ISA
