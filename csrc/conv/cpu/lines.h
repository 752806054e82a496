// The inner loops between pixels and a block's values. They take one axis at a time, through a
// few *lines*: a piece of a row for each point along y.
//
//     rows of pixels  --read_rows-->   lines  --to_values-->    values
//                     <--write_rows--         <--from_values--
//
// They copy their arguments first. Behind a reference, the compiler would read them again after
// every store, in case that had changed them. Passed by value, they would wait for all earlier
// stores.
#pragma once

#include "conv/cpu/cancellation.h"
#include "conv/cpu/tile_block.h"
#include "conv/cpu/transforms.h"
#include "conv/cpu/values.h"

namespace fracconv::FRACCONV_ISA {

constexpr int64_t kMostLineChannels = 256;

// (line, column, channel)
template <typename Real>
struct Lines {
  Real* data;
  int64_t count, pitch;
  int64_t channels;  // A whole number of vectors.

  FRACCONV_INLINE Lines from_column(int64_t column) const {
    return {data + column * channels, count, pitch, channels};
  }
  FRACCONV_INLINE void clear(int64_t columns) const {
    for (int64_t i = 0; i < count && columns > 0; ++i)
      std::fill_n(data + i * pitch, columns * channels, Real(0));
  }
};

// The pixels that go with some columns of the lines.
template <typename T>
struct Rows {
  std::array<T*, kLongPoints> first;  // Null for a row that is off the map, or another thread's.
  int64_t step, columns;
};

// With few channels, one long loop is much faster than one for each column.
template <typename T, typename Real>
FRACCONV_INLINE void join_columns(Rows<T>& rows, Lines<Real>& lines) {
  if (rows.step == lines.channels && rows.columns > 0)
    lines.channels *= std::exchange(rows.columns, 1);
}

template <typename Along, typename T, typename Real>
__attribute__((noinline)) void read_rows(const Along along, const Rows<T>& source,
                                         const Lines<Real>& target_lines) {
  alignas(64) static constexpr T kZeros[kMostLineChannels] = {};
  Rows<T> rows = source;
  Lines<Real> lines = target_lines;
  const T* pixels[Along::kIn];
  int64_t steps[Along::kIn];
  bool all_on_map = true;
#pragma GCC unroll 8
  for (int i = 0; i < Along::kIn; ++i) {
    const T* first = source.first[i];
    pixels[i] = first ? first : kZeros, steps[i] = first ? rows.step : 0, all_on_map &= !!first;
  }
  if (all_on_map) join_columns(rows, lines);
  Real* target = lines.data;
  for (int64_t left = rows.columns; left > 0; --left) {
    for (int64_t c = 0; c < lines.channels; c += kLanes<Real>, target += kLanes<Real>) {
      transform<Real>(
          along, [&](int i) FRACCONV_LAMBDA { return load(pixels[i] + c); },
          [&](int i, Vec<Real> value) FRACCONV_LAMBDA { store(target + i * lines.pitch, value); });
    }
#pragma GCC unroll 8
    for (int i = 0; i < Along::kIn; ++i) pixels[i] += steps[i];
  }
}

// Adds to the pixels, or else sets them, plus the bias. With kMeasures, it returns the sum of the
// squares of what it found.
template <bool kAdds, bool kMeasures, typename Along, typename T, typename Real>
__attribute__((noinline)) Vec<Real> write_rows(const Along along, const Lines<Real>& source_lines,
                                               const Rows<T>& target, const Real* bias) {
  Rows<T> rows = target;
  Lines<Real> lines = source_lines;
  T* pixels[Along::kOut];
#pragma GCC unroll 8
  for (int i = 0; i < Along::kOut; ++i) pixels[i] = target.first[i];
  if (kAdds && !kMeasures) join_columns(rows, lines);
  Vec<Real> total = Real(0);
  const Real* source = lines.data;
  for (int64_t left = rows.columns, start = 0; left > 0; --left, start += rows.step) {
    Vec<Real> squares[2] = {Real(0), Real(0)};  // So that an addition need not wait for the last.
    for (int64_t c = 0; c < lines.channels; c += kLanes<Real>, source += kLanes<Real>) {
      transform<Real>(
          along, [&](int i) FRACCONV_LAMBDA { return load(source + i * lines.pitch); },
          [&](int i, Vec<Real> value) FRACCONV_LAMBDA {
            if (!pixels[i]) return;
            T* pixel = pixels[i] + start + c;
            store(pixel, value + (kAdds ? load(pixel) : load(bias + c)));
            if (kMeasures) squares[i % 2] += value * value;
          });
    }
    if (kMeasures) total += squares[0] + squares[1];
  }
  return total;
}

// What one slot along x makes of the lines, for some tiles of a run.
template <typename Real>
struct SlotInLines {
  Lines<Real> lines;  // From the column of tile 0's first pixel.
  int64_t advance;    // In numbers, from one tile to the next,
  int64_t step;       // and from one of a tile's pixels to the next.
  const int32_t* places;
  int64_t place_step;
  IndexRange tiles;
  BlockValues<Real> values;  // From the slot, and from the lines' first channel.

  FRACCONV_INLINE int64_t place(int64_t tile) const { return places[tile * place_step]; }
  FRACCONV_INLINE Real* pixels(int64_t line, int64_t tile) const {
    return lines.data + line * lines.pitch + tile * advance;
  }
};

template <Format kFormat, typename Along, typename Real>
__attribute__((noinline)) void to_values(const Along along, const SlotInLines<Real>& given) {
  SlotInLines<Real> slot = given;
  slot.values.format = kFormat;
  for (int64_t line = 0; line < slot.lines.count; ++line) {
    for (int64_t tile = slot.tiles.first; tile < slot.tiles.end(); ++tile) {
      const int64_t place = slot.place(tile);
      const Real *source = slot.pixels(line, tile), *end = source + slot.lines.channels;
      Real* target = slot.values.at(place, line * Along::kOut);
      do {
        transform<Real>(
            along, [&](int j) FRACCONV_LAMBDA { return load(source + j * slot.step); },
            [&](int j, Vec<Real> value) FRACCONV_LAMBDA {
              Real* words = target + j * slot.values.point_pitch;
              if constexpr (kFormat == Format::whole) store(words, value);
              if constexpr (kFormat == Format::channel_pairs) store_in_pairs(words, value);
              if constexpr (kFormat == Format::tile_pairs) store_in_halves(words, value, place & 1);
            });
        target += kFormat == Format::channel_pairs ? kLanes<Real> / 2 : kLanes<Real>;
      } while ((source += kLanes<Real>) < end);
    }
  }
}

// Adds to the lines, or else sets them. With kMeasures, it returns the sum of the squares of the
// terms, given the gain that each line has yet to get along y.
template <bool kAdds, bool kMeasures, typename Along, typename Real>
__attribute__((noinline)) Vec<Real> from_values(const Along along, const SlotInLines<Real>& given,
                                                const Real* line_gains) {
  SlotInLines<Real> slot = given;
  slot.values.format = Format::whole;
  Vec<Real> total = Real(0);
  for (int64_t line = 0; line < slot.lines.count; ++line) {
    for (int64_t tile = slot.tiles.first; tile < slot.tiles.end(); ++tile) {
      const Real* source = slot.values.at(slot.place(tile), line * Along::kIn);
      Real *target = slot.pixels(line, tile), *end = target + slot.lines.channels;
      Vec<Real> tile_terms = Real(0);
      do {
        Vec<Real> terms = Real(-0.0);  // Adding -0 compiles away.
        transform<Real>(
            along,
            [&](int j) FRACCONV_LAMBDA {
              const Vec<Real> value = load(source + j * slot.values.point_pitch);
              terms += value * along.gain(j) * value;
              return value;
            },
            [&](int j, Vec<Real> value) FRACCONV_LAMBDA {
              Real* pixel = target + j * slot.step;
              store(pixel, kAdds ? value + load(pixel) : value);
            });
        tile_terms += terms, source += kLanes<Real>;
      } while ((target += kLanes<Real>) < end);
      if (kMeasures) total += tile_terms * line_gains[line];
    }
  }
  return total;
}

// The sums of squares that make a Cancellation, by lane.
template <typename Real>
struct Squares {
  Vec<Real> terms = Real(0), results = Real(0);

  void operator+=(const Squares& other) { terms += other.terms, results += other.results; }
};

// from_values and write_rows in one, for outputs that need no transform along x.
template <typename Along, typename T, typename Real>
__attribute__((noinline)) Squares<Real> values_to_rows(const Along along,
                                                       const SlotInLines<Real>& given,
                                                       const Rows<T>& rows, const Real* bias) {
  SlotInLines<Real> slot = given;
  slot.values.format = Format::whole;
  T* pixels[Along::kOut];
#pragma GCC unroll 8
  for (int i = 0; i < Along::kOut; ++i) pixels[i] = rows.first[i];
  Squares<Real> total;
  for (int64_t tile = 0, step = rows.step; tile < slot.tiles.count; ++tile) {
    const Real* source = slot.values.at(slot.place(tile), 0);
    for (int64_t c = 0; c < slot.lines.channels; c += kLanes<Real>) {
      Squares<Real> own{Real(-0.0), Real(-0.0)};
      transform<Real>(
          along,
          [&](int i) FRACCONV_LAMBDA {
            const Vec<Real> value = load(source + i * slot.values.point_pitch + c);
            own.terms += value * along.gain(i) * value;
            return value;
          },
          [&](int i, Vec<Real> value) FRACCONV_LAMBDA {
            if (!pixels[i]) return;
            store(pixels[i] + tile * step + c, value + load(bias + c));
            own.results += value * value;
          });
      if (Along::kIn > 1) total += own;
    }
  }
  return total;
}

struct MeasuredSum {
  double value;
  Cancellation cancellation;  // Among the points of each tile. Only with kMeasures.
};

// The dot product of the values with what to_values would put in their place.
template <bool kMeasures, typename Along, typename Real>
__attribute__((noinline)) MeasuredSum dot_with_values(const Along along,
                                                      const SlotInLines<Real>& given) {
  SlotInLines<Real> slot = given;
  slot.values.format = Format::whole;
  Vec<Real> total = Real(0), terms = Real(0), results = Real(0);
  for (int64_t tile = slot.tiles.first; tile < slot.tiles.end(); ++tile) {
    Vec<Real> tile_sum = Real(0);
    for (int64_t line = 0; line < slot.lines.count; ++line) {
      const Real* source = slot.pixels(line, tile);
      const Real* values = slot.values.at(slot.place(tile), line * Along::kOut);
      Vec<Real> sum = Real(0), squares = Real(0);
      for (int64_t c = 0; c < slot.lines.channels; c += kLanes<Real>) {
        transform<Real>(
            along, [&](int j) FRACCONV_LAMBDA { return load(source + j * slot.step + c); },
            [&](int j, Vec<Real> value) FRACCONV_LAMBDA {
              const Vec<Real> product = value * load(values + j * slot.values.point_pitch + c);
              sum += product, squares += product * product;
            });
      }
      tile_sum += sum;
      if (kMeasures) terms += squares;
    }
    total += tile_sum, results += tile_sum * tile_sum;
  }
  return {total.sum(), kMeasures ? Cancellation{terms.sum(), results.sum()} : Cancellation{}};
}

}  // namespace fracconv::FRACCONV_ISA
