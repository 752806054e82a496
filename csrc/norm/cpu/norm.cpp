// BatchNorm + SiLU on the CPU. Each pass is two sweeps, one for the channels' sums and one to
// write. Backward rebuilds the activation from the input, so nothing else is kept.
//
// The map is read as a flat array whose channels repeat with a period that is a whole number of
// vectors, so 24 channels waste no lanes. It is cut into chunks of periods, and those across into
// slices, which the threads share. The chunks' sums are added in order: the result does not depend
// on the thread count.
#include "norm/norm.h"

#include <algorithm>
#include <numeric>
#include <vector>

#include "common/cpu/sharing.h"
#include "common/cpu/vector.h"

namespace fracconv::FRACCONV_ISA {
namespace {

template <typename Real>
struct Pair {
  Vec<Real> first, second;
};

// To the precision that a map of T needs.
template <typename T, typename Real>
FRACCONV_INLINE Vec<Real> logistic(Vec<Real> z) {
#ifdef __AVX512DQ__
  if constexpr (std::is_same_v<T, BFloat16>) {
    // A minimax fit of 2^r on [0, 1], and the reciprocal, are each within 1e-4.
    const Vec<Real> power = z * Real(-kLog2E);
    const Vec<Real> r = _mm512_reduce_ps(power.raw, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
    const Vec<Real> fraction =
        ((r * 0.07802452f + 0.22606716f) * r + 0.69583354f) * r + 0.99992522f;
    return _mm512_rcp14_ps((Vec<Real>(_mm512_scalef_ps(fraction.raw, power.raw)) + 1.f).raw);
  }
#endif
  return Real(1) / (Real(1) + exp(smaller(-z, Vec<Real>(Real(80)))));
}

template <typename T, typename Real>
FRACCONV_INLINE Vec<Real> silu_slope(Vec<Real> z) {
  const Vec<Real> gate = logistic<T>(z);
  return gate * (Real(1) + z * (Real(1) - gate));
}

template <typename Real>
class Sweeps {
  static constexpr int64_t kSlice = 4 * kLanes<Real>;  // The places of a period that stay together.
  // Short chunks leave more sums to merge on one thread, and long ones lose precision.
  static constexpr int64_t kShortestChunk = 16, kLongestChunk = 256, kWantedSlices = 256;

 public:
  explicit Sweeps(const Map& map)
      : channels_(map.channels),
        size_(map.size()),
        period_(std::lcm<int64_t>(channels_, kSlice)),
        periods_(ceil_div(size_, period_)),
        chunks_(ceil_div(
            periods_, std::clamp(size_ / kSlice / kWantedSlices, kShortestChunk, kLongestChunk))) {}

  // `value(channel)` for each place in a period.
  template <typename Value>
  std::vector<Real> table(Value value) const {
    std::vector<Real> values(period_);
    for (int64_t i = 0; i < period_; ++i)
      values[i] = i < channels_ ? Real(value(i)) : values[i - channels_];
    return values;
  }

  // Each channel's means of the Pair that `terms(element, place, part)` gives: firsts, then
  // seconds.
  template <typename Terms>
  std::vector<double> means(Terms terms) const {
    Scratch<Real> partial(chunks_ * 2 * period_);
    each_piece([&](Piece piece) {
      Real *firsts = &partial[piece.chunk * 2 * period_], *seconds = firsts + period_;
      std::fill(firsts + piece.begin, firsts + piece.end, Real(0));
      std::fill(seconds + piece.begin, seconds + piece.end, Real(0));
      sweep(piece, terms, [=](int64_t, int64_t place, Pair<Real> pair, auto part) {
        store(firsts + place, load(firsts + place) + covered(pair.first, part));
        store(seconds + place, load(seconds + place) + covered(pair.second, part));
      });
    });
    std::vector<double> places(2 * period_);
    for (int64_t chunk = 0, count = 2 * period_; chunk < chunks_; ++chunk) {
      const Real* sums = &partial[chunk * count];
      for (int64_t place = 0; place < count; ++place) places[place] += sums[place];
    }
    std::vector<double> means(2 * channels_);
    for (int64_t row = 0; row < 2 * period_; row += channels_) {
      double* sums = &means[row / period_ * channels_];
      for (int64_t channel = 0; channel < channels_; ++channel)
        sums[channel] += places[row + channel];
    }
    for (double& mean : means) mean /= double(size_ / channels_);
    return means;
  }

  template <typename T, typename Value>
  void write(T* target, Value value) const {
    each_piece([&](Piece piece) {
      sweep(piece, value, [=](int64_t element, int64_t, Vec<Real> result, auto part) {
        store(target + element, result, part);
      });
    });
  }

 private:
  // A thread's slices of one chunk: the places from `begin` to `end`.
  struct Piece {
    int64_t chunk, begin, end;
  };

  template <typename Body>
  void each_piece(Body body) const {
    const int64_t slices = chunks_ * period_ / kSlice;
    share_out(slices, size_ / std::max<int64_t>(slices, 1), [&](int64_t begin, int64_t end) {
      for (int64_t chunk = begin * kSlice / period_; chunk * period_ < end * kSlice; ++chunk) {
        body(Piece{.chunk = chunk,
                   .begin = std::max<int64_t>(begin * kSlice - chunk * period_, 0),
                   .end = std::min(end * kSlice - chunk * period_, period_)});
      }
    });
  }

  template <typename Compute, typename Use>
  FRACCONV_INLINE void sweep(Piece piece, Compute compute, Use use) const {
    const int64_t period = period_, first = piece.begin;
    const int64_t end = std::min(size_, cut(periods_, chunks_, piece.chunk + 1) * period);
    for (int64_t start = cut(periods_, chunks_, piece.chunk) * period + first; start < end;
         start += period) {
      each_vector_overlapped<Real>(
          std::min(piece.end - first, end - start),
          [=](int64_t i, auto part) { return compute(start + i, first + i, part); },
          [=](int64_t i, auto result, auto part) { use(start + i, first + i, result, part); });
    }
  }

  int64_t channels_, size_, period_, periods_, chunks_;
};

template <typename T, typename Real>
void find_statistics(const NormParams& params, const Sweeps<Real>& sweeps) {
  const T* x = params.input.as<T>();
  const int64_t channels = params.input.channels, rows = params.input.size() / channels;
  // Sums are taken about a rough mean, or a large mean would swamp the variance.
  const int64_t samples = std::min<int64_t>(rows, 13);
  const std::vector<Real> origins = sweeps.table([&](int64_t channel) {
    double sum = 0;
    for (int64_t i = 0; i < samples; ++i) sum += widen(x[i * rows / samples * channels + channel]);
    return sum / double(samples);
  });
  const std::vector<double> means =
      sweeps.means([x, origin = origins.data()](int64_t element, int64_t place, auto part) {
        const Vec<Real> offset = load(x + element, part) - load(origin + place);
        return Pair<Real>{offset, offset * offset};
      });
  for (int64_t channel = 0; channel < channels; ++channel) {
    const double offset = means[channel];
    params.mean.as<Real>()[channel] = Real(origins[channel] + offset);
    params.variance.as<Real>()[channel] =
        Real(std::max(means[channels + channel] - offset * offset, 0.0));
  }
}

template <typename T>
void run(const NormParams& params) {
  using Real = RealOf<T>;
  const Sweeps<Real> sweeps(params.input);
  const T *x = params.input.as<T>(), *dy = params.grad_output.as<T>();
  if (!dy) find_statistics<T>(params, sweeps);

  const auto precision = [&](int64_t c) {
    return 1 / std::sqrt(params.variance.as<Real>()[c] + params.eps);
  };
  const auto means = sweeps.table([&](int64_t c) { return params.mean.as<Real>()[c]; });
  const auto scales =
      sweeps.table([&](int64_t c) { return params.weight.as<Real>()[c] * precision(c); });
  const auto biases = sweeps.table([&](int64_t c) { return params.bias.as<Real>()[c]; });
  const Real *mean = means.data(), *scale = scales.data(), *bias = biases.data();
  // The centred input, and what goes into SiLU.
  const auto normalise = [=](int64_t element, int64_t place, auto part) {
    const Vec<Real> centred = load(x + element, part) - load(mean + place);
    return Pair<Real>{centred, centred * load(scale + place) + load(bias + place)};
  };
  if (!dy) {
    return sweeps.write(params.result.as<T>(), [=](int64_t element, int64_t place, auto part) {
      const Vec<Real> z = normalise(element, place, part).second;
      return z * logistic<T>(z);
    });
  }

  // SiLU's slope waits in the result's place for the second sweep. It lies between -0.1 and 1.1,
  // where float16 has three bits more than bfloat16.
  using Slope = std::conditional_t<std::is_same_v<T, BFloat16>, Half, T>;
  constexpr bool kKeepsSlopes =
      !std::is_same_v<T, Half> && (sizeof(T) > 2 || kTarget != Target::baseline);
  Slope* slopes = params.result.as<Slope>();
  const std::vector<double> pulls = sweeps.means([=](int64_t element, int64_t place, auto part) {
    const auto [centred, z] = normalise(element, place, part);
    const Vec<Real> slope = silu_slope<T>(z), dz = load(dy + element, part) * slope;
    if (kKeepsSlopes) store(slopes + element, slope, part);
    return Pair<Real>{dz, dz * centred};
  });
  const int64_t channels = params.input.channels, rows = params.input.size() / channels;
  for (int64_t c = 0; c < channels; ++c) {
    params.grad_bias.as<Real>()[c] = Real(pulls[c] * double(rows));
    params.grad_weight.as<Real>()[c] = Real(pulls[channels + c] * double(rows) * precision(c));
  }
  const auto shifts = sweeps.table([&](int64_t c) { return pulls[c]; });
  const auto tilts =
      sweeps.table([&](int64_t c) { return pulls[channels + c] * precision(c) * precision(c); });
  const Real *shift = shifts.data(), *tilt = tilts.data();
  sweeps.write(params.result.as<T>(), [=](int64_t element, int64_t place, auto part) {
    const auto [centred, z] = normalise(element, place, part);
    const Vec<Real> dz =
        load(dy + element, part) * (kKeepsSlopes ? load(slopes + element, part) : silu_slope<T>(z));
    return load(scale + place) * (dz - load(shift + place) - centred * load(tilt + place));
  });
}

}  // namespace
}  // namespace fracconv::FRACCONV_ISA

template <>
void fracconv::batch_norm_silu<fracconv::FRACCONV_ISA::kTarget>(const NormParams& params,
                                                                Context&) {
  with_dtype(params.input.dtype,
             [&](auto element) { FRACCONV_ISA::run<decltype(element)>(params); });
}
