// Depthwise convolution on the CPU.
//
// With no channel sum to share an interpolated sample, it is cheapest to fold the taps onto the few
// pixels that they touch: at most 5 x 5 for 3 x 3 taps, whatever the field. Threads share out rows.
// Four pixels go together so that each weight is loaded once for all four, and a table of pointers
// takes care of borders and strides. The input's gradient is the same sum over another table.
#pragma once

#include "conv/cpu_weights.h"

namespace fracconv::FRACCONV_ISA {

template <typename Real>
class Depthwise {
  using V = Vec<Real>;
  static constexpr int kPixels = 4;

 public:
  explicit Depthwise(const ConvParams& params)
      : params_(params),
        plans_{folded_plan(params.geometry, 0, params.grad_field),
               folded_plan(params.geometry, 1, params.grad_field)},
        channels_(params.input.channels),
        run_(round_up(channels_, kLanes<Real>)),
        samples_(int64_t{plans_.y.count()} * plans_.x.count()),
        block_{0, 1, 0, channels_, params.weight.image_size(), run_},
        round_(images_at_once(params.input.batch, 3 * params.input.pixels() * run_ * sizeof(Real),
                              thread_count() * (4 << 20))),
        weights_(samples_ * run_),
        zeros_(run_) {
    plans_.pack<Real>(params.weight, block_, sample_in(weights_.data()));
  }

  void forward() const {
    const Zeros<Real> bias(run_);
    read_bias(params_, 0, channels_, bias.data());
    Staged<Real> input = stage(params_.input), output = stage(params_.output);
    for (int64_t first = 0; first < params_.input.batch; first += round_) {
      const int64_t images = std::min(round_, params_.input.batch - first);
      input.read(first, images);
      output.select(first, images);
      convolve<false>(input, output, params_.output, images, bias.data());
      output.write_back();
    }
  }

  void backward() const {
    const bool needs_weights = params_.grad_weight.data || params_.grad_field;
    const int64_t parts = needs_weights ? thread_count() : 0,
                  taps_size = params_.weight.pixels() * run_;
    const Zeros<double> totals(parts * samples_ * run_);
    Staged<Real> input = stage(needs_weights ? params_.input : Map{});
    Staged<Real> grad_output = stage(params_.output), grad_input = stage(params_.grad_input);
    for (int64_t first = 0; first < params_.input.batch; first += round_) {
      const int64_t images = std::min(round_, params_.input.batch - first),
                    rows = images * params_.output.height;
      grad_output.read(first, images);
      input.read(first, images);
      grad_input.select(first, images);
      if (params_.grad_input.data)
        convolve<true>(grad_output, grad_input, params_.input, images, zeros_.data());
      grad_input.write_back();
      parallel_for(parts, grain_for(rows * row_cost() / thread_count()),
                   [&](int64_t begin, int64_t end) {
                     for (int64_t part = begin; part < end; ++part) {
                       correlate(input, grad_output, cut(rows, parts, part),
                                 cut(rows, parts, part + 1), &totals[part * samples_ * run_]);
                     }
                   });
    }
    if (!needs_weights) return;

    const Scratch<Real> grad_samples(samples_ * run_);
    for (int64_t i = 0; i < samples_ * run_; ++i) {
      for (int64_t part = 1; part < parts; ++part) totals[i] += totals[part * samples_ * run_ + i];
      grad_samples[i] = Real(totals[i]);
    }
    const Zeros<Real> grad_taps(taps_size);
    double grad_field[2] = {};
    plans_.unpack(params_.weight, block_, sample_in(grad_samples.data()), grad_taps.data(),
                  params_.grad_field ? grad_field : nullptr);
    write_gradients(params_, grad_taps.data(), 1, 1, taps_size, grad_field, 1,
                    [&](int64_t) { return block_; });
  }

 private:
  Staged<Real> stage(const Map& map) const { return {map, 0, 1, channels_, round_}; }
  int64_t row_cost() const { return params_.output.width * samples_ * run_ / 4; }
  auto sample_in(Real* runs) const {
    return [=, this](int64_t i, int64_t j) { return runs + (i * plans_.x.count() + j) * run_; };
  }

  // The input pixel that an output reads through a sample, or the reverse; -1 if there is none.
  template <bool kTransposed>
  static FRACCONV_INLINE int64_t linked(const AxisPlan& plan, int sample, int64_t position) {
    const int offset = plan.samples[sample].offset[0];
    int64_t other = kTransposed ? position - offset : position * plan.step + offset;
    if (kTransposed && plan.step > 1) other = other % plan.step ? -1 : other / plan.step;
    return other >= 0 && other < (kTransposed ? plan.outputs : plan.side) ? other : -1;
  }

  struct Link {
    int64_t weights;  // Where the sample's run starts.
    const Real* pixels[kPixels];
  };

  // Fills `links` for the pixels from (y, x) on, and returns how many there are.
  template <bool kTransposed>
  FRACCONV_INLINE int64_t link(const Real* image, int64_t pitch, int64_t y, int64_t x,
                               Link* links) const {
    const int64_t width = kTransposed ? plans_.x.outputs : plans_.x.side;
    const int64_t end = kTransposed ? plans_.x.side : plans_.x.outputs;
    int64_t count = 0;
    for (int j = 0; j < plans_.x.count(); ++j) {
      int64_t columns[kPixels];
      for (int p = 0; p < kPixels; ++p)
        columns[p] = x + p < end ? linked<kTransposed>(plans_.x, j, x + p) : -1;
      for (int i = 0; i < plans_.y.count(); ++i) {
        const int64_t row = linked<kTransposed>(plans_.y, i, y);
        if (row < 0) continue;
        Link& entry = links[count++];
        entry.weights = (i * plans_.x.count() + j) * run_;
        for (int p = 0; p < kPixels; ++p) {
          entry.pixels[p] =
              columns[p] < 0 ? zeros_.data() : image + (row * width + columns[p]) * pitch;
        }
      }
    }
    return count;
  }

  // Calls `body(channel, vectors)` over the run, three vectors at a time where they fit.
  template <typename Body>
  FRACCONV_INLINE void each_strip(Body body) const {
    int64_t c = 0;
    for (; c + 3 * kLanes<Real> <= run_; c += 3 * kLanes<Real>)
      body(c, std::integral_constant<int, 3>{});
    if (run_ - c == 2 * kLanes<Real>) body(c, std::integral_constant<int, 2>{});
    if (run_ - c == kLanes<Real>) body(c, std::integral_constant<int, 1>{});
  }

  template <bool kTransposed>
  void convolve(const Staged<Real>& source, const Staged<Real>& target, const Map& shape,
                int64_t images, const Real* bias) const {
    parallel_for(images * shape.height, grain_for(row_cost()), [&](int64_t begin, int64_t end) {
      const Scratch<Link> links(samples_);
      for (int64_t row = begin; row < end; ++row) {
        for (int64_t x = 0; x < shape.width; x += kPixels) {
          const int64_t count = link<kTransposed>(source.image(row / shape.height), source.pitch(),
                                                  row % shape.height, x, links.data());
          Real* result = target.image(0) + (row * shape.width + x) * target.pitch();
          each_strip([&](int64_t c, auto vectors) {
            V sums[kPixels][vectors.value];
            for (int v = 0; v < vectors; ++v) {
              for (int p = 0; p < kPixels; ++p) sums[p][v] = load(bias + c + v * kLanes<Real>);
            }
            for (const Link* entry = links.data(); entry < links.data() + count; ++entry) {
#pragma GCC unroll 3
              for (int v = 0; v < vectors.value; ++v) {
                const V weight = load(&weights_[entry->weights + c + v * kLanes<Real>]);
                for (int p = 0; p < kPixels; ++p)
                  sums[p][v] += weight * load(entry->pixels[p] + c + v * kLanes<Real>);
              }
            }
#pragma GCC unroll 4
            for (int p = 0; p < kPixels; ++p) {
              if (x + p >= shape.width) break;
              for (int v = 0; v < vectors; ++v)
                store(result + p * target.pitch() + c + v * kLanes<Real>, sums[p][v]);
            }
          });
        }
      }
    });
  }

  // Adds the gradient of the samples' weights, over output rows [begin, end), to `totals`.
  void correlate(const Staged<Real>& input, const Staged<Real>& grad_output, int64_t begin,
                 int64_t end, double* totals) const {
    const Map& shape = params_.output;
    const Scratch<Link> links(samples_);
    const Zeros<Real> sums(samples_ * run_);
    int pending = 0;
    // Into double now and then: one running sum would lose precision.
    const auto flush = [&] {
      for (int64_t i = 0; i < samples_ * run_; ++i) totals[i] += std::exchange(sums[i], Real(0));
      pending = 0;
    };
    for (int64_t row = begin; row < end; ++row) {
      for (int64_t x = 0; x < shape.width; x += kPixels) {
        const int64_t count = link<false>(input.image(row / shape.height), input.pitch(),
                                          row % shape.height, x, links.data());
        const Real* grad = grad_output.image(0) + (row * shape.width + x) * grad_output.pitch();
        each_strip([&](int64_t c, auto vectors) {
          V grads[kPixels][vectors.value];
#pragma GCC unroll 4
          for (int p = 0; p < kPixels; ++p) {
            const Real* pixel =
                x + p < shape.width ? grad + p * grad_output.pitch() : zeros_.data();
            for (int v = 0; v < vectors; ++v) grads[p][v] = load(pixel + c + v * kLanes<Real>);
          }
          for (const Link* entry = links.data(); entry < links.data() + count; ++entry) {
            const Link held = *entry;
            Real* address = &sums[held.weights + c];
#pragma GCC unroll 3
            for (int v = 0; v < vectors.value; ++v) {
              V sum = load(address + v * kLanes<Real>);
              for (int p = 0; p < kPixels; ++p)
                sum += grads[p][v] * load(held.pixels[p] + c + v * kLanes<Real>);
              store(address + v * kLanes<Real>, sum);
            }
          }
        });
        if (++pending == 128) flush();
      }
    }
    flush();
  }

  const ConvParams& params_;
  Plans plans_;
  int64_t channels_, run_, samples_;
  WeightBlock block_;
  int64_t round_;
  Scratch<Real> weights_;
  Zeros<Real> zeros_;
};

}  // namespace fracconv::FRACCONV_ISA
