// SimAM on one channels-last image, with vectors along the channels.
//
// When the channels would not fill whole vectors, several pixels make one row. Each lane of a row
// has sums of its own, and those of one channel are merged afterwards.
#pragma once

#include <numeric>

#include "simam/cpu/planes.h"

namespace fracconv::FRACCONV_ISA {

template <typename T>
struct Image {
  const T *x, *dy;  // No dy in the forward pass.
  T* result;
  PlaneStats<RealOf<T>>* stats;
  int64_t pixels, channels;

  int64_t pixels_per_row() const {
    constexpr int64_t kWanted = 4 * kLanes<RealOf<T>>;
    const int64_t exact = kWanted / std::gcd(channels, kWanted), most = pixels / 32;
    if (exact <= most && exact * channels <= 32 * kWanted) return exact;
    return std::max<int64_t>(std::min(most, 8 * kWanted / channels), 1);
  }
};

// Two numbers for each channel: its mean and squared deviations, or its two sums for the gradient.
template <typename Real>
struct Sums {
  Real *first, *second;

  Sums at(int64_t offset) const { return {first + offset, second + offset}; }

  // Takes in `other`, which covers `added` pixels where these cover `seen`.
  void absorb(Sums other, int64_t count, bool are_moments, int64_t seen, int64_t added) const {
    each_vector<Real>(added ? count : 0, [&](int64_t c, auto part) {
      Vec<Real> a = load(first + c, part), b = load(second + c, part);
      const Vec<Real> other_a = load(other.first + c, part), other_b = load(other.second + c, part);
      if (are_moments) {
        merge_moments<Real>(a, b, seen, other_a, other_b, added);
      } else {
        a += other_a, b += other_b;
      }
      store(first + c, a, part), store(second + c, b, part);
    });
  }
};

// The pixels from `begin` to `end`: whole rows, and perhaps a shorter one.
template <typename T>
class Span {
  using Real = RealOf<T>;
  using V = Vec<Real>;
  // Sums climb through levels of this many terms each, so none is long enough to lose precision.
  static constexpr int64_t kBlock = 8, kBlocksPerStretch = 256;
  enum Array { kOrigin, kMean, kSharpness, kTotal, kStretch = kTotal + 2, kArrays = kStretch + 2 };

 public:
  Span(const Image<T>& image, int64_t begin, int64_t end)
      : image_(image),
        start_(begin * image.channels),
        size_((end - begin) * image.channels),
        fold_(image.pixels_per_row()),
        width_(fold_ * image.channels),
        padded_(round_up(width_, kLanes<Real>)),
        arrays_(kArrays * padded_) {
    Real* origin = array(kOrigin);
    each_vector<Real>(image.channels,
                      [&](int64_t c, auto part) { store(origin + c, load(image.x + c, part)); });
    repeat(origin);
  }

  void add_moments(Sums<Real> result) const {
    const T* x = image_.x + start_;
    const int64_t width = width_, rows = size_ / width;
    const Real* origin = array(kOrigin);
    const auto add_block = [=](Sums<Real> sums, int64_t first, auto count, int64_t seen,
                               int64_t lanes) {
      each_vector<Real>(lanes, [&](int64_t c, auto part) {
        V values[kBlock], sum = Real(0), squares = Real(0);
        for (int64_t row = 0; row < count; ++row) {
          __builtin_prefetch(x + (first + kBlock + row) * width + c);
          sum += values[row] = load(x + (first + row) * width + c, part) - load(origin + c);
        }
        const V mean = sum * (Real(1) / Real(count));
        for (int64_t row = 0; row < count; ++row)
          squares += (values[row] - mean) * (values[row] - mean);
        V new_mean = load(sums.first + c), new_squares = load(sums.second + c);
        merge_moments<Real>(new_mean, new_squares, seen, mean, squares, count);
        store(sums.first + c, new_mean, part), store(sums.second + c, new_squares, part);
      });
    };
    each_stretch(rows, true, [&](int64_t start, int64_t end) {
      int64_t first = start;
      for (; first + kBlock <= end; first += kBlock)
        add_block(sums(kStretch), first, std::integral_constant<int64_t, kBlock>{}, first - start,
                  width);
      if (first < end) add_block(sums(kStretch), first, end - first, first - start, width);
    });
    add_block(sums(kTotal), rows, int64_t{1}, rows, size_ % width);
    gather_into(result, true);
  }

  void apply() const {
    read_stats();
    const T* x = image_.x + start_;
    T* y = image_.result + start_;
    const Real *origin = array(kOrigin), *mean = array(kMean), *sharpness = array(kSharpness);
    for (int64_t row = 0, size = size_, width = width_; row < size; row += width) {
      each_vector_overlapped<Real>(
          std::min(width, size - row),
          [=](int64_t c, auto part) {
            const V deviation = load(x + row + c, part) - load(origin + c) - load(mean + c);
            return Gate<V>(deviation, load(sharpness + c)).value;
          },
          [=](int64_t c, V gate, auto part) {
            store(y + row + c, load(x + row + c, part) * gate, part);
          });
    }
  }

  void add_pulls(Sums<Real> result) const {
    read_stats();
    const T *x = image_.x + start_, *dy = image_.dy + start_;
    T* dx = image_.result + start_;
    const int64_t width = width_, size = size_;
    const Real *origin = array(kOrigin), *mean = array(kMean), *sharpness = array(kSharpness);
    const Sums<Real> stretch = sums(kStretch);
    each_stretch(ceil_div(size, width), false, [=](int64_t start, int64_t end) {
      for (int64_t row = start * width; row < end * width; row += width) {
        const auto deviation_at = [=](int64_t c, auto part) {
          return covered(load(x + row + c, part) - load(origin + c) - load(mean + c), part);
        };
        each_vector_overlapped<Real>(
            std::min(width, size - row),
            [=](int64_t c, auto part) {
              return Gate<V>(deviation_at(c, part), load(sharpness + c));
            },
            [=](int64_t c, Gate<V> gate, auto part) {
              const V grad = load(dy + row + c, part), deviation = deviation_at(c, part);
              const V pull = pull_of(load(x + row + c, part), grad, deviation, gate);
              store(stretch.first + c, load(stretch.first + c) + pull);
              store(stretch.second + c, load(stretch.second + c) + pull * deviation);
              if constexpr (Planes<T>::kKeepsDirect)
                store(dx + row + c, direct_gradient(grad, pull, load(sharpness + c), gate), part);
            });
      }
    });
    gather_into(result, false);
  }

  // `pulls` are the whole image's.
  void finish_gradient(Sums<Real> pulls) const {
    read_stats();
    const T *x = image_.x + start_, *dy = image_.dy + start_;
    T* dx = image_.result + start_;
    const Real *origin = array(kOrigin), *mean = array(kMean), *sharpness = array(kSharpness);
    const Sums<Real> rest = sums(kTotal);
    each_vector<Real>(image_.channels, [&](int64_t c, auto part) {
      const auto terms = StatsGradient<V>::template from<Real>(load(pulls.first + c, part),
                                                               load(pulls.second + c, part),
                                                               load(sharpness + c), image_.pixels);
      store(rest.first + c, terms.through_mean), store(rest.second + c, terms.through_variance);
    });
    repeat(rest.first), repeat(rest.second);
    for (int64_t row = 0, size = size_, width = width_; row < size; row += width) {
      each_vector<Real>(std::min(width, size - row), [=](int64_t c, auto part) {
        Planes<T>::finish_gradient(x + row + c, dy + row + c, dx + row + c, load(origin + c),
                                   load(mean + c), load(sharpness + c),
                                   {load(rest.first + c), load(rest.second + c)}, part);
      });
    }
  }

 private:
  Real* array(int index) const { return arrays_.data() + index * padded_; }
  Sums<Real> sums(int index) const { return {array(index), array(index + 1)}; }

  // From the row's first pixel to its others.
  void repeat(Real* row) const {
    for (int64_t lane = image_.channels; lane < width_; ++lane)
      row[lane] = row[lane - image_.channels];
  }

  void read_stats() const {
    Real *mean = array(kMean), *sharpness = array(kSharpness);
    for (int64_t c = 0; c < image_.channels; ++c)
      mean[c] = image_.stats[c].mean, sharpness[c] = image_.stats[c].sharpness;
    repeat(mean), repeat(sharpness);
  }

  // Calls `body(first row, end)`, and moves the sums that it leaves in kStretch into kTotal.
  template <typename Body>
  FRACCONV_INLINE void each_stretch(int64_t rows, bool are_moments, Body body) const {
    for (int64_t start = 0; start < rows; start += kBlock * kBlocksPerStretch) {
      const int64_t end = std::min(start + kBlock * kBlocksPerStretch, rows);
      body(start, end);
      sums(kTotal).absorb(sums(kStretch), width_, are_moments, start, end - start);
      std::fill_n(array(kStretch), 2 * padded_, Real(0));
    }
  }

  void gather_into(Sums<Real> result, bool are_moments) const {
    const int64_t pixels = size_ / image_.channels;
    for (int64_t place = 0, seen = 0; place < fold_; ++place) {
      const int64_t added = pixels / fold_ + (place < pixels % fold_);
      result.absorb(sums(kTotal).at(place * image_.channels), image_.channels, are_moments, seen,
                    added);
      seen += added;
    }
  }

  const Image<T>& image_;
  int64_t start_, size_, fold_, width_, padded_;
  Zeros<Real> arrays_;
};

// Threads take a span each, before and after the sums are complete.
template <typename T>
void run_image(const Image<T>& image, int64_t spans, double e_lambda) {
  using Real = RealOf<T>;
  const int64_t pitch = round_up(image.channels, 64);
  const Zeros<Real> partial(2 * spans * pitch);
  const Sums<Real> total{partial.data(), partial.data() + pitch};
  const auto start_of = [&](int64_t span) { return cut(image.pixels, spans, span); };
  const auto each_span = [&](auto body) {
    parallel_for(spans, 1, [&](int64_t begin, int64_t end) {
      for (int64_t span = begin; span < end; ++span)
        body(Span<T>(image, start_of(span), start_of(span + 1)), total.at(2 * span * pitch));
    });
  };
  each_span([&](const Span<T>& span, Sums<Real> sums) {
    image.dy ? span.add_pulls(sums) : span.add_moments(sums);
  });
  for (int64_t span = 1; span < spans; ++span) {
    total.absorb(total.at(2 * span * pitch), image.channels, !image.dy, start_of(span),
                 start_of(span + 1) - start_of(span));
  }
  const Real factor = variance_factor<Real>(image.pixels);
  for (int64_t c = 0; c < image.channels && !image.dy; ++c)
    image.stats[c] = {total.first[c],
                      Real(sharpness_of<double>(total.second[c] * factor, e_lambda))};
  each_span([&](const Span<T>& span, Sums<Real>) {
    image.dy ? span.finish_gradient(total) : span.apply();
  });
}

}  // namespace fracconv::FRACCONV_ISA
