// The dense kernel works on channels-last images whose channels fill whole vectors. A tensor that
// is already so is used in place, unless it is float16, or bfloat16 that is to be added to. Any
// other is staged: it passes through a float32 or float64 copy, a few images at a time.
#pragma once

#include <algorithm>

#include "common/cpu/transpose.h"
#include "conv/cpu/arrays.h"

namespace fracconv::FRACCONV_ISA {

// As with_dtype, among the element types that are computed in Real.
template <typename Real, typename Body>
void with_real_dtype(DType dtype, Body body) {
  with_dtype(dtype, [&](auto element) {
    if constexpr (std::is_same_v<RealOf<decltype(element)>, Real>) body(element);
  });
}

// Between some pixels and channels of one image and buffer[pixel pitch + channel].
template <bool kReads, typename Real>
void copy_pixels(const Map& map, int64_t image, IndexRange pixels, IndexRange channels,
                 Real* buffer, int64_t pitch) {
  with_real_dtype<Real>(map.dtype, [&](auto element) {
    copy_lanes<kReads>(map.as<decltype(element)>() + map.index(image, channels.first, pixels.first),
                       buffer,
                       {.lanes = channels.count,
                        .items = pixels.count,
                        .lane_stride = map.channel_stride(),
                        .item_stride = map.pixel_stride(),
                        .buffer_pitch = pitch});
  });
}

// Channels-last images of Real, or of bfloat16.
template <typename Real>
struct Images {
  void* data = nullptr;
  int64_t pitch = 0;  // From one pixel to the next.
  bool halves = false;

  // Calls `body(element)`.
  template <typename Body>
  FRACCONV_INLINE void with_element(Body body) const {
    if constexpr (std::is_same_v<Real, float>) {
      if (halves) return body(BFloat16{});
    }
    body(Real{});
  }
};

// Up to `capacity` images of a map, with each group's channels padded to whole vectors. For an
// absent map it does nothing.
template <typename Real>
class Staged {
  static constexpr int64_t lanes = kLanes<Real>;

 public:
  Staged(const Map& map, int64_t per_group, int64_t capacity, int64_t threads, bool sums)
      : map_(map),
        per_group_(per_group),
        padded_(round_up(per_group, lanes)),
        pitch_(map.channels / per_group * padded_),
        threads_(threads),
        in_place_(!map.data || works_in_place(map, per_group, sums)),
        copy_(in_place_ ? 0 : capacity * map.pixels() * pitch_) {}

  static bool works_in_place(const Map& map, int64_t channels_per_group, bool sums = false) {
    return map.dtype != DType::float16 && !(sums && map.dtype == DType::bfloat16) &&
           (map.channels_last || map.pixels() == 1) && channels_per_group % lanes == 0;
  }

  // Moves on to these images, leaving their contents undefined.
  void select(IndexRange images) { images_ = images; }
  void read(IndexRange images) {
    select(images);
    copy<true>();
  }
  void write_back() const { copy<false>(); }
  // Only with `sums`.
  void clear() const {
    if (!map_.data) return;
    FRACCONV_ISA::clear(static_cast<Real*>(images().data), images_.count * map_.pixels() * pitch_,
                        threads_);
  }

  // The selected images, from this group on.
  Images<Real> images(int64_t group = 0) const {
    if (!in_place_) return {.data = &copy_[group * padded_], .pitch = pitch_};
    Images<Real> found{.pitch = pitch_, .halves = map_.dtype == DType::bfloat16};
    found.with_element([&]<typename T>(T) {
      if (map_.data) found.data = map_.as<T>() + map_.index(images_.first, 0, 0) + group * padded_;
    });
    return found;
  }

 private:
  template <bool kReads>
  void copy() const {
    if (in_place_) return;
    constexpr int64_t kPixelsAtOnce = 128;
    const int64_t pixels = map_.pixels();
    // Channels are copied in runs that have no padding within them.
    const int64_t run = padded_ == per_group_ ? pitch_ : padded_;
    const int64_t filled = padded_ == per_group_ ? pitch_ : per_group_;
    const Grid grid(threads_, {images_.count * pixels, lanes}, {pitch_, lanes});
    grid.run([&](const Grid::Cell& cell) {
      for (int64_t next = cell[0].first, count; next < cell[0].end(); next += count) {
        const int64_t image = images_.first + next / pixels, pixel = next % pixels;
        count = std::min({kPixelsAtOnce, pixels - pixel, cell[0].end() - next});
        for (int64_t index = cell[1].first / run; index * run < cell[1].end(); ++index) {
          const IndexRange own = overlap({index * run, filled}, cell[1]);
          const int64_t channel = own.first - index * (run - filled);
          copy_pixels<kReads>(map_, image, {pixel, count}, {channel, own.count},
                              &copy_[next * pitch_ + own.first], pitch_);
        }
      }
    });
  }

  Map map_;
  int64_t per_group_, padded_, pitch_, threads_;
  bool in_place_;
  Scratch<Real> copy_;
  IndexRange images_{};
};

}  // namespace fracconv::FRACCONV_ISA
