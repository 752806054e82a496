// SimAM on one channels-last image, with vectors along the channels.
//
// Three channels would leave most of a vector empty, so the image is read as rows of several
// pixels, which have nothing to do with its own rows. Each place in a row has sums of its own, and
// the places of one channel are merged afterwards.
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

  Image later(int64_t images) const {
    const int64_t start = images * pixels * channels;
    return {.x = x + start,
            .dy = dy ? dy + start : nullptr,
            .result = result + start,
            .stats = stats + images * channels,
            .pixels = pixels,
            .channels = channels};
  }

  // The inner loops take steps of four vectors, so a row is best a whole number of steps. Failing
  // that, it is long enough for its ragged end to matter little. The bounds were set by hand.
  int64_t pixels_per_row() const {
    constexpr int64_t kStep = 4 * kLanes<RealOf<T>>;
    constexpr int64_t kLeastRows =
        32;  // With fewer, merging the places would take much of the time.
    constexpr int64_t kLongestExact = 32 * kStep, kLongEnough = 8 * kStep;
    const int64_t exact = kStep / std::gcd(channels, kStep), most = pixels / kLeastRows;
    if (exact <= most && exact * channels <= kLongestExact) return exact;
    return std::max<int64_t>(std::min(most, kLongEnough / channels), 1);
  }
};

// Two numbers for each channel or place. Forward they are its moments (see merge_moments), and
// backward the sums of the pull and of the pull times the deviation.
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

// One thread's pixels, from `begin` to `end`: whole rows, and perhaps a shorter one.
template <typename T>
class ImagePart {
  using Real = RealOf<T>;
  using V = Vec<Real>;
  // Rows are summed into blocks, blocks into subtotals, and those into the total, so that no sum is
  // long enough to lose precision.
  static constexpr int64_t kBlock = 8, kBlocksPerSubtotal = 256;
  // Arrays with a number for each place in a row. Sums take two of them.
  enum Array {
    kOrigin,
    kMean,
    kSharpness,
    kTotal,
    kSubtotal = kTotal + 2,
    kArrays = kSubtotal + 2
  };

 public:
  ImagePart(const Image<T>& image, int64_t begin, int64_t end)
      : image_(image),
        start_(begin * image.channels),
        size_((end - begin) * image.channels),
        pixels_per_row_(image.pixels_per_row()),
        width_(pixels_per_row_ * image.channels),
        padded_(round_up(width_, kLanes<Real>)),
        arrays_(kArrays * padded_) {
    Real* origin = array(kOrigin);
    each_vector<Real>(image.channels,
                      [&](int64_t c, auto part) { store(origin + c, load(image.x + c, part)); });
    repeat(origin);
  }

  // The forward pass is add_moments, then apply.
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
    each_subtotal(rows, true, [&](int64_t start, int64_t end) {
      int64_t first = start;
      for (; first + kBlock <= end; first += kBlock)
        add_block(sums(kSubtotal), first, std::integral_constant<int64_t, kBlock>{}, first - start,
                  width);
      if (first < end) add_block(sums(kSubtotal), first, end - first, first - start, width);
    });
    add_block(sums(kTotal), rows, int64_t{1}, rows, size_ % width);  // The shorter row.
    merge_into(result, true);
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

  // The backward pass is add_pulls, then finish_gradient.
  void add_pulls(Sums<Real> result) const {
    read_stats();
    const T *x = image_.x + start_, *dy = image_.dy + start_;
    T* dx = image_.result + start_;
    const int64_t width = width_, size = size_;
    const Real *origin = array(kOrigin), *mean = array(kMean), *sharpness = array(kSharpness);
    const Sums<Real> subtotal = sums(kSubtotal);
    each_subtotal(ceil_div(size, width), false, [=](int64_t start, int64_t end) {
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
              store(subtotal.first + c, load(subtotal.first + c) + pull);
              store(subtotal.second + c, load(subtotal.second + c) + pull * deviation);
              if constexpr (kResultHoldsDirect<T>)
                store(dx + row + c, direct_gradient(grad, pull, load(sharpness + c), gate), part);
            });
      }
    });
    merge_into(result, false);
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
        const Real* direct = nullptr;
        if constexpr (kResultHoldsDirect<T>) direct = dx + row + c;
        const V gradient = input_gradient<kResultHoldsDirect<T>, T, V>(
            x + row + c, dy + row + c, direct, load(origin + c), load(mean + c),
            load(sharpness + c), {load(rest.first + c), load(rest.second + c)}, part);
        store(dx + row + c, gradient, part);
      });
    }
  }

 private:
  Real* array(int index) const { return arrays_.data() + index * padded_; }
  Sums<Real> sums(int index) const { return {array(index), array(index + 1)}; }

  // Copies the numbers of a row's first pixel to its other pixels.
  void repeat(Real* row) const {
    for (int64_t done = image_.channels; done < width_; done *= 2)
      std::copy_n(row, std::min(done, width_ - done), row + done);
  }

  void read_stats() const {
    Real *mean = array(kMean), *sharpness = array(kSharpness);
    for (int64_t c = 0; c < image_.channels; ++c)
      mean[c] = image_.stats[c].mean, sharpness[c] = image_.stats[c].sharpness;
    repeat(mean), repeat(sharpness);
  }

  // Calls `body(first row, end)`, and moves the sums that it leaves in kSubtotal into kTotal.
  template <typename Body>
  FRACCONV_INLINE void each_subtotal(int64_t rows, bool are_moments, Body body) const {
    for (int64_t start = 0; start < rows; start += kBlock * kBlocksPerSubtotal) {
      const int64_t end = std::min(start + kBlock * kBlocksPerSubtotal, rows);
      body(start, end);
      sums(kTotal).absorb(sums(kSubtotal), width_, are_moments, start, end - start);
      std::fill_n(array(kSubtotal), 2 * padded_, Real(0));
    }
  }

  // From the places to their channels. The shorter row gave the first places one pixel more.
  void merge_into(Sums<Real> result, bool are_moments) const {
    const int64_t pixels = size_ / image_.channels;
    for (int64_t place = 0, seen = 0; place < pixels_per_row_; ++place) {
      const int64_t added = pixels / pixels_per_row_ + (place < pixels % pixels_per_row_);
      result.absorb(sums(kTotal).at(place * image_.channels), image_.channels, are_moments, seen,
                    added);
      seen += added;
    }
  }

  Image<T> image_;
  int64_t start_, size_, pixels_per_row_, width_, padded_;
  Zeros<Real> arrays_;
};

// Two sweeps over `count` images that lie one after another, with a thread for each part of each.
// Between the sweeps, the parts' sums are merged.
template <typename T>
void run_images(const Image<T>& first, int64_t count, int64_t parts, double e_lambda) {
  using Real = RealOf<T>;
  const int64_t pitch = round_up(first.channels, 64);  // So that threads share no cache line.
  const Zeros<Real> partial(2 * count * parts * pitch);
  const auto sums_of = [&](int64_t image, int64_t part) {
    Real* start = partial.data() + 2 * (image * parts + part) * pitch;
    return Sums<Real>{.first = start, .second = start + pitch};
  };
  const auto start_of = [&](int64_t part) { return cut(first.pixels, parts, part); };
  const auto each_part = [&](auto body) {
    parallel_for(count * parts, 1, [&](int64_t begin, int64_t end) {
      for (int64_t item = begin; item < end; ++item) {
        const int64_t image = item / parts, part = item % parts;
        body(ImagePart<T>(first.later(image), start_of(part), start_of(part + 1)), image, part);
      }
    });
  };
  each_part([&](const ImagePart<T>& pixels, int64_t image, int64_t part) {
    first.dy ? pixels.add_pulls(sums_of(image, part)) : pixels.add_moments(sums_of(image, part));
  });
  const double factor = variance_factor<double>(first.pixels);
  for (int64_t image = 0; image < count; ++image) {
    const Sums<Real> total = sums_of(image, 0);
    for (int64_t part = 1; part < parts; ++part) {
      total.absorb(sums_of(image, part), first.channels, !first.dy, start_of(part),
                   start_of(part + 1) - start_of(part));
    }
    if (first.dy) continue;
    PlaneStats<Real>* stats = first.later(image).stats;
    for (int64_t c = 0, channels = first.channels; c < channels; ++c)
      stats[c] = {total.first[c], Real(sharpness_of(total.second[c] * factor, e_lambda))};
  }
  each_part([&](const ImagePart<T>& pixels, int64_t image, int64_t) {
    first.dy ? pixels.finish_gradient(sums_of(image, 0)) : pixels.apply();
  });
}

}  // namespace fracconv::FRACCONV_ISA
