// SimAM on the CPU: one sweep for a plane's sums, and a second, from cache, for the result.
//
// Contiguous: a thread takes whole planes, with vectors along the pixels.
// Channels-last: a thread takes an image, or a run of its channels when images are few, with
// vectors along the channels.
//
// Sums are taken over cache-sized blocks and then merged. For the variance a block is centred
// on its own mean wherever E[x^2] - E[x]^2 would cancel.
#include <algorithm>

#include "common/cpu_vector.h"
#include "simam/simam.h"

namespace fracconv::FRACCONV_ISA {
namespace {

// Adds a block of `added` values to the mean and squared deviations of `seen` earlier ones.
template <typename Real, typename V>
FRACCONV_INLINE void merge_moments(V& mean, V& squares, int64_t seen, V block_mean, V block_squares,
                                   int64_t added) {
  const Real share = Real(added) / Real(seen + added);
  const V gap = block_mean - mean;
  mean += gap * share;
  squares += block_squares + gap * gap * (share * Real(seen));
}

template <typename T>
struct Planes {
  using Real = RealOf<T>;
  using V = Vec<Real>;
  static constexpr int64_t kBlock = 4096;
  // A full-precision result can hold the direct gradient between the sweeps, which saves an exp.
  static constexpr bool kKeepsDirect = std::is_same_v<T, Real>;

  // The sum of x - origin - centre and of its square, in several chains to hide their latency.
  static FRACCONV_INLINE std::pair<Real, Real> sums_about(const T* x, int64_t count, V origin,
                                                          V centre) {
    constexpr int lanes = kLanes<Real>;
    V sums[4] = {Real(0), Real(0), Real(0), Real(0)},
      squares[4] = {Real(0), Real(0), Real(0), Real(0)};
    const auto add = [&](int chain, V value) {
      sums[chain] += value, squares[chain] += value * value;
    };
    int64_t done = 0;
    for (; done + 4 * lanes <= count; done += 4 * lanes) {
      for (int chain = 0; chain < 4; ++chain)
        add(chain, load(x + done + chain * lanes) - origin - centre);
    }
    each_vector<Real>(count - done, [&](int64_t i, auto part) {
      add(0, covered(load(x + done + i, part) - origin - centre, part));
    });
    return {(sums[0] + sums[1] + (sums[2] + sums[3])).sum(),
            (squares[0] + squares[1] + (squares[2] + squares[3])).sum()};
  }

  static FRACCONV_INLINE PlaneStats<Real> measure(const T* x, int64_t pixels, double e_lambda) {
    const V origin = widen(x[0]);
    double mean = 0, squares = 0;
    for (int64_t first = 0; first < pixels; first += kBlock) {
      const int64_t count = std::min(kBlock, pixels - first);
      auto [sum, block_squares] = sums_about(x + first, count, origin, Real(0));
      const Real block_mean = sum * (1 / Real(count));
      // One sweep does unless the subtraction would cancel more than three bits.
      block_squares = 8 * sum * block_mean < 7 * block_squares
                          ? block_squares - sum * block_mean
                          : sums_about(x + first, count, origin, block_mean).second;
      merge_moments<double, double>(mean, squares, first, block_mean, block_squares, count);
    }
    return {Real(mean), Real(sharpness_of(squares * variance_factor<double>(pixels), e_lambda))};
  }

  // `ahead` elements on is what will be measured next.
  static FRACCONV_INLINE void apply(const T* x, T* y, int64_t pixels, PlaneStats<Real> stats,
                                    int64_t ahead) {
    const V origin = widen(x[0]);
    const V centre = stats.mean, sharpness = stats.sharpness;
    each_vector_overlapped<Real>(
        pixels,
        [=](int64_t i, auto part) {
          return Gate<V>(load(x + i, part) - origin - centre, sharpness).value;
        },
        [=](int64_t i, V gate, auto part) {
          __builtin_prefetch(x + ahead + i);
          store(y + i, load(x + i, part) * gate, part);
        });
  }

  static void backward(const T* x, const T* dy, T* dx, int64_t pixels, PlaneStats<Real> stats) {
    const V origin = widen(x[0]), centre = stats.mean, sharpness = stats.sharpness;
    double pull_sum = 0, pull_moment = 0;
    for (int64_t first = 0; first < pixels; first += kBlock) {
      V sum = Real(0), moment = Real(0);
      const auto deviation_at = [=](int64_t i, auto part) {
        return covered(load(x + first + i, part) - origin - centre, part);
      };
      each_vector_overlapped<Real>(
          std::min(kBlock, pixels - first),
          [=](int64_t i, auto part) { return Gate<V>(deviation_at(i, part), sharpness); },
          [&](int64_t offset, Gate<V> gate, auto part) {
            const int64_t i = first + offset;
            const V grad = load(dy + i, part), deviation = deviation_at(offset, part);
            const V pull = pull_of(load(x + i, part), grad, deviation, gate);
            sum += pull;
            moment += pull * deviation;
            if constexpr (kKeepsDirect)
              store(dx + i, direct_gradient(grad, pull, sharpness, gate), part);
          });
      pull_sum += sum.sum();
      pull_moment += moment.sum();
    }
    const auto rest =
        StatsGradient<V>::template from<Real>(Real(pull_sum), Real(pull_moment), sharpness, pixels);
    each_vector<Real>(pixels, [&](int64_t i, auto part) {
      __builtin_prefetch(x + pixels + i);
      __builtin_prefetch(dy + pixels + i);
      finish_gradient(x + i, dy + i, dx + i, origin, centre, sharpness, rest, part);
    });
  }

  template <typename Coverage>
  static FRACCONV_INLINE void finish_gradient(const T* x, const T* dy, T* dx, V origin, V centre,
                                              V sharpness, StatsGradient<V> rest, Coverage part) {
    const V value = load(x, part), deviation = value - origin - centre;
    V direct;
    if constexpr (kKeepsDirect) {
      direct = load(dx, part);
    } else {
      const V grad = load(dy, part);
      const Gate<V> gate(deviation, sharpness);
      direct = direct_gradient(grad, pull_of(value, grad, deviation, gate), sharpness, gate);
    }
    store(dx, rest.added_to(direct, deviation), part);
  }
};

// A run of the channels of one channels-last image.
template <typename T>
class Channels {
  using Real = RealOf<T>;
  using V = Vec<Real>;
  // Sums climb through levels of this many terms each, so none is long enough to lose precision.
  static constexpr int64_t kBlock = 8, kBlocksPerStretch = 256;

 public:
  Channels(const SimamParams& params, int64_t image, int64_t first_channel, int64_t count)
      : x_(params.input.as<T>() + params.input.index(image, first_channel, 0)),
        result_(params.result.as<T>() + params.input.index(image, first_channel, 0)),
        stats_(static_cast<PlaneStats<Real>*>(params.stats) + image * params.input.channels +
               first_channel),
        pixels_(params.input.pixels()),
        pitch_(params.input.channels),
        count_(count),
        padded_(round_up(count, kLanes<Real>)),
        arrays_(7 * padded_) {
    std::fill_n(arrays_.data(), 7 * padded_, Real(0));
    for (int64_t c = 0; c < count_; ++c) origin()[c] = widen(x_[c]);
  }

  void forward(double e_lambda) {
    const T* x = x_;
    const int64_t pitch = pitch_;
    Real *origin = this->origin(), *mean = this->mean(), *sharpness = this->sharpness();
    Real *squares = array(3), *stretch_mean = array(4), *stretch_squares = array(5);
    const auto add_block = [&](int64_t first, auto rows, int64_t seen) {
      each_vector<Real>(count_, [&](int64_t c, auto part) {
        V values[kBlock], sum = Real(0), block_squares = Real(0);
        for (int64_t row = 0; row < rows; ++row) {
          __builtin_prefetch(x + (first + kBlock + row) * pitch + c);
          sum += values[row] = load(x + (first + row) * pitch + c, part) - load(origin + c);
        }
        const V block_mean = sum * (Real(1) / Real(rows));
        for (int64_t row = 0; row < rows; ++row) {
          block_squares += (values[row] - block_mean) * (values[row] - block_mean);
        }
        merge(stretch_mean + c, stretch_squares + c, seen, block_mean, block_squares, rows);
      });
    };
    each_block(add_block, [&](int64_t c, int64_t seen, int64_t added) {
      merge(mean + c, squares + c, seen, take(stretch_mean + c), take(stretch_squares + c), added);
    });
    for (int64_t c = 0; c < count_; ++c) {
      sharpness[c] = Real(sharpness_of(squares[c] * variance_factor<double>(pixels_), e_lambda));
      stats_[c] = {mean[c], sharpness[c]};
    }

    for (int64_t row = 0; row < pixels_ * pitch; row += pitch) {
      T* y = result_;
      each_vector_overlapped<Real>(
          count_,
          [=](int64_t c, auto part) {
            const V deviation = load(x + row + c, part) - load(origin + c) - load(mean + c);
            return Gate<V>(deviation, load(sharpness + c)).value;
          },
          [=](int64_t c, V gate, auto part) {
            store(y + row + c, load(x + row + c, part) * gate, part);
          });
    }
  }

  void backward(const T* dy) {
    const T* x = x_;
    T* dx = result_;
    const int64_t pitch = pitch_;
    Real *origin = this->origin(), *mean = this->mean(), *sharpness = this->sharpness();
    Real *sums = array(3), *moments = array(4);
    Real *stretch_sums = array(5), *stretch_moments = array(6);
    for (int64_t c = 0; c < count_; ++c)
      mean[c] = stats_[c].mean, sharpness[c] = stats_[c].sharpness;

    const auto add_block = [&](int64_t first, int64_t rows, int64_t) {
      for (int64_t row = first; row < first + rows; ++row) {
        const auto deviation_at = [=](int64_t c, auto part) {
          return load(x + row * pitch + c, part) - load(origin + c) - load(mean + c);
        };
        const auto gate_at = [=](int64_t c, auto part) {
          return Gate<V>(deviation_at(c, part), load(sharpness + c));
        };
        each_vector_overlapped<Real>(count_, gate_at, [=](int64_t c, Gate<V> gate, auto part) {
          const int64_t i = row * pitch + c;
          const V grad = load(dy + i, part), sharp = load(sharpness + c),
                  deviation = deviation_at(c, part);
          const V pull = pull_of(load(x + i, part), grad, deviation, gate);
          store(stretch_sums + c, load(stretch_sums + c) + pull);
          store(stretch_moments + c, load(stretch_moments + c) + pull * deviation);
          if constexpr (Planes<T>::kKeepsDirect) {
            store(dx + i, direct_gradient(grad, pull, sharp, gate), part);
          }
        });
      }
    };
    each_block(add_block, [&](int64_t c, int64_t, int64_t) {
      store(sums + c, load(sums + c) + take(stretch_sums + c));
      store(moments + c, load(moments + c) + take(stretch_moments + c));
    });
    for (int64_t c = 0; c < padded_; c += kLanes<Real>) {
      const auto rest = StatsGradient<V>::template from<Real>(load(sums + c), load(moments + c),
                                                              load(sharpness + c), pixels_);
      store(sums + c, rest.through_mean);
      store(moments + c, rest.through_variance);
    }
    each_element([=](int64_t i, int64_t c, auto part) {
      Planes<T>::finish_gradient(x + i, dy + i, dx + i, load(origin + c), load(mean + c),
                                 load(sharpness + c), {load(sums + c), load(moments + c)}, part);
    });
  }

 private:
  Real* array(int index) const { return arrays_.data() + index * padded_; }
  Real* origin() const { return array(0); }
  Real* mean() const { return array(1); }
  Real* sharpness() const { return array(2); }

  static FRACCONV_INLINE V take(Real* source) {
    const V value = load(source);
    store(source, V(Real(0)));
    return value;
  }

  static FRACCONV_INLINE void merge(Real* mean, Real* squares, int64_t seen, V block_mean,
                                    V block_squares, int64_t added) {
    V new_mean = load(mean), new_squares = load(squares);
    merge_moments<Real>(new_mean, new_squares, seen, block_mean, block_squares, added);
    store(mean, new_mean);
    store(squares, new_squares);
  }

  // Calls `add_block(first pixel, pixels, pixels before it in its stretch)` down the image, and
  // `add_stretch(channel, pixels before it, pixels)` for every vector at the end of each stretch.
  template <typename AddBlock, typename AddStretch>
  FRACCONV_INLINE void each_block(AddBlock add_block, AddStretch add_stretch) const {
    for (int64_t start = 0; start < pixels_; start += kBlock * kBlocksPerStretch) {
      const int64_t end = std::min(start + kBlock * kBlocksPerStretch, pixels_);
      int64_t first = start;
      for (; first + kBlock <= end; first += kBlock) {
        add_block(first, std::integral_constant<int64_t, kBlock>{}, first - start);
      }
      if (first < end) add_block(first, end - first, first - start);
      for (int64_t c = 0; c < padded_; c += kLanes<Real>) add_stretch(c, start, end - start);
    }
  }

  template <typename Body>
  FRACCONV_INLINE void each_element(Body body) const {
    const int64_t count = count_, pitch = pitch_, end = pixels_ * pitch;
    for (int64_t row = 0; row < end; row += pitch) {
      each_vector<Real>(count, [&](int64_t c, auto part) { body(row + c, c, part); });
    }
  }

  const T* x_;
  T* result_;
  PlaneStats<Real>* stats_;
  int64_t pixels_, pitch_, count_, padded_;
  Scratch<Real> arrays_;
};

template <typename T>
void run_contiguous(const SimamParams& params) {
  const int64_t pixels = params.input.pixels();
  auto* stats = static_cast<PlaneStats<RealOf<T>>*>(params.stats);
  parallel_for(params.input.size() / pixels, grain_for(pixels), [&](int64_t begin, int64_t end) {
    const T *x = params.input.as<T>(), *dy = params.grad_output.as<T>();
    T* result = params.result.as<T>();
    for (int64_t plane = begin; dy && plane < end; ++plane) {
      const int64_t start = plane * pixels;
      Planes<T>::backward(x + start, dy + start, result + start, pixels, stats[plane]);
    }
    // Small planes are measured several at a time, so that one's divisions overlap the next's sums.
    const int64_t at_once = ceil_div(1024, pixels);
    for (int64_t first = begin; !dy && first < end; first += at_once) {
      const int64_t last = std::min(first + at_once, end);
      for (int64_t plane = first; plane < last; ++plane) {
        stats[plane] = Planes<T>::measure(x + plane * pixels, pixels, params.e_lambda);
      }
      for (int64_t plane = first; plane < last; ++plane) {
        Planes<T>::apply(x + plane * pixels, result + plane * pixels, pixels, stats[plane],
                         at_once * pixels);
      }
    }
  });
}

template <typename T>
void run_channels_last(const SimamParams& params) {
  // Threads share out cache lines of channels, so that no two write to the same one.
  constexpr int64_t kLine = 64 / sizeof(T);
  const Map& input = params.input;
  const int64_t lines = ceil_div(input.channels, kLine);
  parallel_for(
      input.batch * lines, grain_for(input.pixels() * kLine), [&](int64_t begin, int64_t end) {
        while (begin < end) {
          const int64_t image = begin / lines, taken = std::min(end - begin, lines - begin % lines);
          const int64_t first = begin % lines * kLine;
          Channels<T> channels(params, image, first,
                               std::min(taken * kLine, input.channels - first));
          if (const T* dy = params.grad_output.as<T>()) {
            channels.backward(dy + input.index(image, first, 0));
          } else {
            channels.forward(params.e_lambda);
          }
          begin += taken;
        }
      });
}

}  // namespace
}  // namespace fracconv::FRACCONV_ISA

template <>
void fracconv::simam<fracconv::FRACCONV_ISA::kTarget>(const SimamParams& params, Context&) {
  with_dtype(params.input.dtype, [&](auto element) {
    using T = decltype(element);
    if (params.input.channels_last) return FRACCONV_ISA::run_channels_last<T>(params);
    FRACCONV_ISA::run_contiguous<T>(params);
  });
}
