// A block's samples and products in memory.
#pragma once

#include "conv/cpu/indices.h"
#include "conv/cpu/pairs.h"

namespace fracconv::FRACCONV_ISA {

// What one word, the size of a Real, holds. A product in pairs sums over what is paired.
enum class Format { whole, channel_pairs, tile_pairs };

// Samples are (point, tile's place, slot, channel). Products are the same with one slot.
template <typename Real>
struct BlockValues {
  Real* data;
  Format format;
  int64_t point_pitch, tile_pitch, slot_pitch;  // In words.
  int64_t channels;                             // Of a slot: a whole number of vectors.

  FRACCONV_INLINE Real* at(int64_t place, int64_t point, int64_t slot = 0) const {
    return data + (place >> (format == Format::tile_pairs)) * tile_pitch + point * point_pitch +
           slot * slot_pitch;
  }
  // The same layout, starting at another slot and channel.
  FRACCONV_INLINE BlockValues from(int64_t slot, int64_t channel) const {
    BlockValues shifted = *this;
    shifted.data += slot * slot_pitch + (channel >> (format == Format::channel_pairs));
    return shifted;
  }

  // Sets `width` words of a point to zero, at those of `places` that are not among `kept`.
  void clear_outside(IndexRange places, IndexRange kept, int64_t point, int64_t width) const {
    for (int64_t place = places.first; place < places.end(); ++place) {
      if (place == kept.first) place = kept.end();
      for (int64_t c = 0; c < width && place < places.end(); c += kLanes<Real>)
        store(at(place, point) + c, Vec<Real>(Real(0)));
    }
  }
};

// Room for values in any format, one at a time.
template <typename Real>
class ValueMemory {
 public:
  ValueMemory(int64_t points, int64_t tiles, int64_t slots, int64_t channels)
      : points_(points),
        tiles_(tiles),
        slots_(slots),
        channels_(channels),
        memory_(points * odd_pitch<Real>(tiles * odd_pitch<Real>(slots * channels))) {}

  BlockValues<Real> as(Format format) const {
    const int64_t slot_pitch = format == Format::channel_pairs ? channels_ / 2 : channels_;
    const int64_t tile_pitch = odd_pitch<Real>(slots_ * slot_pitch);
    const int64_t rows = format == Format::tile_pairs ? ceil_div(tiles_, 2) : tiles_;
    return {.data = memory_.data(),
            .format = format,
            .point_pitch = odd_pitch<Real>(rows * tile_pitch),
            .tile_pitch = tile_pitch,
            .slot_pitch = slot_pitch,
            .channels = channels_};
  }

  // As `as`, for values that are about to be written. An odd last tile gets a partner of zeros.
  BlockValues<Real> fresh(Format format) const {
    const BlockValues<Real> values = as(format);
    for (int64_t point = 0; format == Format::tile_pairs && tiles_ % 2 && point < points_; ++point)
      std::fill_n(values.at(tiles_, point), values.tile_pitch, Real(0));
    return values;
  }

 private:
  int64_t points_, tiles_, slots_, channels_;
  Scratch<Real> memory_;
};

}  // namespace fracconv::FRACCONV_ISA
