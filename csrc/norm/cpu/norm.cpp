// BatchNorm + SiLU on the CPU. Each pass is two sweeps, one for the channels' sums and one to
// write. Backward rebuilds the activation from the input, so nothing else is kept.
//
// The map is read as a flat array whose channels repeat with a period that is a whole number of
// vectors, so 24 channels waste no lanes. Threads take chunks of periods, and the chunks' sums are
// added in order: the result does not depend on the thread count.
#include "norm/norm.h"

#include <algorithm>
#include <numeric>
#include <vector>

#include "common/cpu/vector.h"

namespace fracconv::FRACCONV_ISA {
namespace {

using Floats = Vec<float>;

struct Pair {
  Floats first, second;
};

FRACCONV_INLINE Floats logistic(Floats z) { return 1.f / (1.f + exp(smaller(-z, Floats(80.f)))); }

FRACCONV_INLINE Floats silu_slope(Floats z) {
  const Floats gate = logistic(z);
  return gate * (1.f + z * (1.f - gate));
}

class Sweeps {
 public:
  explicit Sweeps(const Map& map)
      : channels_(map.channels),
        size_(map.size()),
        period_(std::lcm<int64_t>(channels_, 4 * kLanes<float>)),
        chunk_(period_ * std::max<int64_t>(32, 16384 / period_)),
        chunks_((size_ + chunk_ - 1) / chunk_) {}

  // `value(channel)` for each place in a period.
  template <typename Value>
  std::vector<float> table(Value value) const {
    std::vector<float> values(period_);
    for (int64_t i = 0; i < period_; ++i)
      values[i] = i < channels_ ? float(value(i)) : values[i - channels_];
    return values;
  }

  // Each channel's means of the Pair that `terms(element, place, part)` gives: firsts, then
  // seconds.
  template <typename Terms>
  std::vector<double> means(Terms terms) const {
    Scratch<float> partial(chunks_ * 2 * period_);
    parallel_for(chunks_, 1, [&](int64_t begin, int64_t end) {
      std::fill(&partial[begin * 2 * period_], &partial[0] + end * 2 * period_, 0.f);
      for (int64_t chunk = begin; chunk < end; ++chunk) {
        float *firsts = &partial[chunk * 2 * period_], *seconds = firsts + period_;
        sweep(chunk, terms, [&](int64_t, int64_t place, Pair pair, auto part) {
          store(firsts + place, load(firsts + place) + covered(pair.first, part));
          store(seconds + place, load(seconds + place) + covered(pair.second, part));
        });
      }
    });
    std::vector<double> means(2 * channels_);
    for (int64_t row = 0; row < chunks_ * 2 * period_; row += channels_) {
      double* sums = &means[row / period_ % 2 * channels_];
      for (int64_t channel = 0; channel < channels_; ++channel)
        sums[channel] += partial[row + channel];
    }
    for (double& mean : means) mean /= double(size_ / channels_);
    return means;
  }

  template <typename T, typename Value>
  void write(T* target, Value value) const {
    parallel_for(chunks_, 1, [&](int64_t begin, int64_t end) {
      for (int64_t chunk = begin; chunk < end; ++chunk) {
        sweep(chunk, value, [=](int64_t element, int64_t, Floats result, auto part) {
          store(target + element, result, part);
        });
      }
    });
  }

 private:
  template <typename Compute, typename Use>
  FRACCONV_INLINE void sweep(int64_t chunk, Compute compute, Use use) const {
    const int64_t end = std::min(size_, (chunk + 1) * chunk_);
    for (int64_t start = chunk * chunk_; start < end; start += period_) {
      each_vector_overlapped<float>(
          std::min(period_, end - start),
          [=](int64_t place, auto part) { return compute(start + place, place, part); },
          [=](int64_t place, auto result, auto part) { use(start + place, place, result, part); });
    }
  }

  int64_t channels_, size_, period_, chunk_, chunks_;
};

template <typename T>
void find_statistics(const NormParams& params, const Sweeps& sweeps) {
  const T* x = params.input.as<T>();
  const int64_t channels = params.input.channels, rows = params.input.size() / channels;
  // Sums are taken about a rough mean, or a large mean would swamp the variance.
  const int64_t samples = std::min<int64_t>(rows, 13);
  const std::vector<float> origins = sweeps.table([&](int64_t channel) {
    double sum = 0;
    for (int64_t i = 0; i < samples; ++i) sum += widen(x[i * rows / samples * channels + channel]);
    return sum / double(samples);
  });
  const std::vector<double> means =
      sweeps.means([x, origin = origins.data()](int64_t element, int64_t place, auto part) {
        const Floats offset = load(x + element, part) - load(origin + place);
        return Pair{offset, offset * offset};
      });
  for (int64_t channel = 0; channel < channels; ++channel) {
    const double offset = means[channel];
    params.mean[channel] = float(origins[channel] + offset);
    params.variance[channel] = float(std::max(means[channels + channel] - offset * offset, 0.0));
  }
}

template <typename T>
void run(const NormParams& params) {
  const Sweeps sweeps(params.input);
  const T *x = params.input.as<T>(), *dy = params.grad_output.as<T>();
  if (!dy) find_statistics<T>(params, sweeps);

  const auto precision = [&](int64_t c) { return 1 / std::sqrt(params.variance[c] + params.eps); };
  const auto means = sweeps.table([&](int64_t c) { return params.mean[c]; });
  const auto scales = sweeps.table([&](int64_t c) { return params.weight[c] * precision(c); });
  const auto biases = sweeps.table([&](int64_t c) { return params.bias[c]; });
  const float *mean = means.data(), *scale = scales.data(), *bias = biases.data();
  // The centred input, and what goes into SiLU.
  const auto normalise = [=](int64_t element, int64_t place, auto part) {
    const Floats centred = load(x + element, part) - load(mean + place);
    return Pair{centred, centred * load(scale + place) + load(bias + place)};
  };
  if (!dy) {
    return sweeps.write(params.result.as<T>(), [=](int64_t element, int64_t place, auto part) {
      const Floats z = normalise(element, place, part).second;
      return z * logistic(z);
    });
  }

  const std::vector<double> pulls = sweeps.means([=](int64_t element, int64_t place, auto part) {
    const auto [centred, z] = normalise(element, place, part);
    const Floats dz = load(dy + element, part) * silu_slope(z);
    return Pair{dz, dz * centred};
  });
  const int64_t channels = params.input.channels, rows = params.input.size() / channels;
  for (int64_t c = 0; c < channels; ++c) {
    params.grad_bias[c] = float(pulls[c] * double(rows));
    params.grad_weight[c] = float(pulls[channels + c] * double(rows) * precision(c));
  }
  const auto shifts = sweeps.table([&](int64_t c) { return pulls[c]; });
  const auto tilts =
      sweeps.table([&](int64_t c) { return pulls[channels + c] * precision(c) * precision(c); });
  const float *shift = shifts.data(), *tilt = tilts.data();
  sweeps.write(params.result.as<T>(), [=](int64_t element, int64_t place, auto part) {
    const auto [centred, z] = normalise(element, place, part);
    const Floats dz = load(dy + element, part) * silu_slope(z);
    return load(scale + place) * (dz - load(shift + place) - centred * load(tilt + place));
  });
}

}  // namespace
}  // namespace fracconv::FRACCONV_ISA

template <>
void fracconv::batch_norm_silu<fracconv::FRACCONV_ISA::kTarget>(const NormParams& params,
                                                                Context&) {
  if (params.input.dtype == DType::bfloat16) return FRACCONV_ISA::run<BFloat16>(params);
  FRACCONV_ISA::run<float>(params);
}
