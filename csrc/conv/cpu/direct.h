// Depthwise convolution on the CPU, and groups too small to fill a matrix product.
//
// With few channels to share an interpolated sample, it is cheapest to fold the taps onto the
// pixels that they touch: at most 5 x 5 for 3 x 3 taps, whatever the field. Lanes are the target's
// channels, across groups, and threads share out its rows.
//
// Forward, the source is the input and the target the output. Backward, the source is the output's
// gradient: convolved it gives the input's gradient, and correlated with the input, the weight's.
#pragma once

#include <optional>

#include "conv/cpu/rows.h"
#include "conv/cpu/weights.h"
#include "conv/cpu/window.h"

namespace fracconv::FRACCONV_ISA {

template <typename Real>
class Direct {
  static constexpr int lanes = kLanes<Real>;
  static constexpr int64_t kOverrun = 3;
  // The weight's gradient moves into double after this many windows, or it would lose precision.
  static constexpr int kWindowsPerStretch = 256;

 public:
  Direct(const ConvParams& params, bool backward)
      : params_(params),
        backward_(backward),
        source_(backward ? params.output : params.input),
        target_(backward ? params.input : params.output),
        plans_{folded_plan(params.geometry, 0, params.grad_field),
               folded_plan(params.geometry, 1, params.grad_field)},
        grouping_{source_.channels / params.groups, target_.channels / params.groups},
        block_{0,
               params.weight.channels,
               params.weight.channel_stride(),
               params.weight.batch,
               params.weight.image_size(),
               odd_pitch<Real>(params.weight.batch)},
        weight_pitch_(odd_pitch<Real>(target_.channels)),
        weights_size_(plans_.slots() * grouping_.depth * weight_pitch_) {}

  // As DenseShape::cycles.
  double cycles() const {
    if (!grouping_.fits(lanes, params_.groups)) return INFINITY;
    // Backward, the weights are rearranged one by one.
    return row_cycles() + (backward_ ? 3.0 : 1.0) * weights_size_;
  }
  double row_cycles() const {
    const double products = 1.25 * plans_.slots() * plans_.y.coverage() * params_.output.pixels();
    return (products + 4.0 * source_.pixels()) * target_.batch * grouping_.depth *
           ceil_div(target_.channels, lanes);
  }

  void forward() {
    const Scratch<Real> weights(weights_size_);
    plans_.pack<Real>(params_.weight, block_, sample_in(weights.data()));
    const Zeros<Real> bias(weight_pitch_);
    read_bias(params_, 0, target_.channels, bias.data());
    run(target_, weights.data(), bias.data(), nullptr);
  }

  void backward() {
    const bool correlates = params_.grad_weight.data || params_.grad_field;
    const Scratch<Real> samples(plans_.slots() * block_.run());
    const Zeros<Real> weights(weights_size_), bias(weight_pitch_);
    const Zeros<double> totals(correlates ? weights_size_ : 0);
    plans_.pack<Real>(params_.weight, block_, sample_in(samples.data()));
    each_weight([&](int64_t forward, int64_t backward) { weights[backward] = samples[forward]; });
    run(params_.grad_input, weights.data(), bias.data(), correlates ? totals.data() : nullptr);
    if (!correlates) return;

    each_weight([&](int64_t forward, int64_t backward) { samples[forward] = totals[backward]; });
    const int64_t taps_size = params_.weight.pixels() * block_.run();
    const Zeros<Real> grad_taps(taps_size);
    FieldGradient field;
    plans_.unpack(params_.weight, block_, sample_in(samples.data()), grad_taps.data(),
                  params_.grad_field ? &field : nullptr);
    write_gradients(params_, grad_taps.data(), 1, 1, taps_size, field,
                    [&](int64_t) { return block_; });
  }

 private:
  // The target's pixels first, first + step and so on, which all read the source alike.
  struct Phase {
    int64_t first, count;
    std::vector<Run> runs;
  };

  auto sample_in(Real* runs) const {
    return [=, this](int64_t i, int64_t j) {
      return runs + (i * plans_.x.slots() + j) * block_.run();
    };
  }

  // Weights are (sample, channel of the source's group, channel of the target). Calls `body` with
  // each one's index for the forward pass and for the backward pass.
  template <typename Body>
  void each_weight(Body body) const {
    if (grouping_.is_depthwise()) {
      for (int64_t index = 0; index < weights_size_; ++index) body(index, index);
      return;
    }
    const int64_t inputs = grouping_.width, outputs = grouping_.depth;
    for (int64_t sample = 0; sample < plans_.slots(); ++sample) {
      for (int64_t i = 0; i < inputs; ++i) {
        for (int64_t o = 0; o < outputs; ++o) {
          const int64_t forward = (sample * inputs + i) * block_.width + o,
                        backward = (sample * outputs + o) * weight_pitch_ + i;
          for (int64_t group = 0; group < params_.groups; ++group)
            body(forward + group * outputs, backward + group * inputs);
        }
      }
    }
  }

  // The source's pixel that a pixel of the target reads through a slot, if the stride skips none.
  std::optional<int64_t> linked(const AxisPlan& plan, int slot, int64_t position) const {
    const int offset = plan.taps[slot].offset[0];
    if (!backward_) return position * plan.stride + offset;
    if ((position - offset) % plan.stride) return std::nullopt;
    return (position - offset) / plan.stride;
  }
  int64_t source_step() const { return backward_ ? 1 : plans_.x.stride; }
  int64_t target_step() const { return backward_ ? plans_.x.stride : 1; }

  Phase phase(int64_t first) const {
    Phase phase{first, ceil_div(target_.width - first, target_step()), {}};
    for (int index = 0, slots = plans_.x.slots(); index < slots; ++index) {
      const int slot = backward_ ? slots - 1 - index : index;  // From left to right in the source.
      const auto offset = linked(plans_.x, slot, first);
      if (!offset) continue;
      auto run = std::find_if(phase.runs.begin(), phase.runs.end(), [&](const Run& run) {
        return run.length < kLongestRun && run.offset + run.length * source_step() == *offset;
      });
      if (run == phase.runs.end()) run = phase.runs.insert(run, {*offset, 0, {}});
      run->weights[run->length++] = slot * grouping_.depth * weight_pitch_;
    }
    return phase;
  }

  // Convolves into `result` if that is present, and correlates into `totals` if those are.
  void run(const Map& result, const Real* weights, const Real* bias, double* totals) {
    for (int64_t first = 0; first < target_step(); ++first) phases_.push_back(phase(first));
    const auto reach = [](const AxisPlan& plan) {
      return std::max(-plan.taps.front().offset[0], plan.taps.back().offset[0]);
    };
    const int64_t margin = reach(plans_.x) / target_step() + 1;
    extent_ = {std::min<int64_t>(2 * reach(plans_.y) + 1, source_.height), margin,
               margin + kOverrun * source_step(), lanes};
    // Channels-last rows are read in long pieces, as far as the ring stays in L2. Planes are read
    // a few at a time, so that each is one stream.
    const int64_t bytes_each = (extent_.rows * grouping_.depth + 2) * sizeof(Real) *
                               (source_.width + extent_.left + extent_.right);
    if (source_.channels_last || target_.channels_last || source_.pixels() < 64) {
      const int64_t most = std::max<int64_t>((640 << 10) / bytes_each, 4 * lanes / grouping_.depth);
      extent_.channels = round_up(
          ceil_div(target_.channels, ceil_div(target_.channels, std::max<int64_t>(most, lanes))),
          lanes);
    }
    const int64_t rows =
        target_.batch * ceil_div(target_.channels, extent_.channels) * target_.height;
    const int64_t parts = int64_t(std::clamp<double>(row_cycles() / 16384, 1, thread_count()));
    const Zeros<double> partial(totals ? (parts - 1) * weights_size_ : 0);
    parallel_for(parts, 1, [&](int64_t begin, int64_t end) {
      for (int64_t part = begin; part < end; ++part) {
        run_rows(cut(rows, parts, part), cut(rows, parts, part + 1), result, weights, bias,
                 totals && part > 0 ? &partial[(part - 1) * weights_size_] : totals);
      }
    });
    for (int64_t part = 0; totals && part < parts - 1; ++part)
      add_to(totals, &partial[part * weights_size_], weights_size_);
  }

  // Rows are numbered down an image, then over the pieces of its channels, then over the images.
  void run_rows(int64_t begin, int64_t end, const Map& result, const Real* weights,
                const Real* bias, double* totals) const {
    const int64_t pieces = ceil_div(target_.channels, extent_.channels);
    const int64_t pitch = odd_pitch<Real>(extent_.channels), depth = grouping_.depth;
    const int64_t row_size = (target_.width + kOverrun * target_step()) * pitch;
    const int64_t batch = result.data ? rows_at_once(result) : 1;
    SourceRows<Real> source(source_, grouping_, extent_);
    const Scratch<Real> written(result.data ? batch * row_size : 0);
    const Zeros<Real> read(totals ? row_size : 0), sums(totals ? weights_size_ : 0);
    const Scratch<Link<Real>> links(plans_.y.slots() * depth);
    const Scratch<Run> runs(plans_.x.slots());
    std::vector<int> pending(pieces);
    const auto flush = [&](int64_t first, int64_t count) {
      for (int64_t start = first; start < weights_size_; start += weight_pitch_) {
        for (int64_t i = start; i < start + count; ++i) totals[i] += sums[i], sums[i] = 0;
      }
    };

    for (int64_t row = begin, waiting = 0; row < end; ++row) {
      const int64_t y = row % target_.height, piece = row / target_.height % pieces,
                    image = row / target_.height / pieces, first = piece * extent_.channels;
      const int64_t channels = std::min(extent_.channels, target_.channels - first);
      if (row == begin || y == 0) source.select(image, first, channels);
      size_t link_count = 0;
      for (int slot = 0; slot < plans_.y.slots(); ++slot) {
        const int64_t other = linked(plans_.y, slot, y).value_or(-1);
        if (other < 0 || other >= source_.height) continue;
        const Real* pixels = source.row(other);
        for (int64_t i = 0; i < depth; ++i) {
          links[link_count++] = {pixels + i * lanes,
                                 (slot * plans_.x.slots() * depth + i) * weight_pitch_ + first};
        }
      }
      if (totals) copy_rows<true>(target_, image, y, 1, first, channels, read.data(), pitch);

      for (const Phase& phase : phases_) {
        each_window(phase.count, [&](int64_t start, auto pixels) {
          const int64_t x = start * source_step();
          const Run* last =
              std::copy_if(phase.runs.begin(), phase.runs.end(), runs.data(), [&](const Run& run) {
                return x + run.offset < source_.width &&
                       x + run.offset + (pixels + run.length - 2) * source_step() >= 0;
              });
          Window<Real> window{
              {runs.data(), last},  {links.data(), link_count},     x * source.pitch(),
              source.pitch(),       source_step() * source.pitch(), nullptr,
              target_step() * pitch};
          const int64_t place = (phase.first + start * target_step()) * pitch;
          for (int64_t c = 0; c < channels; c += lanes, window.source += depth * lanes) {
            if (result.data) {
              window.target = &written[waiting * target_.width * pitch + place + c];
              window.template convolve<pixels.value>(weights + c, load(bias + first + c));
            }
            if (totals) {
              window.target = &read[place + c];
              window.template correlate<pixels.value>(&sums[c]);
            }
          }
          if (totals && ++pending[piece] % kWindowsPerStretch == 0) flush(first, channels);
        });
      }
      if (result.data && (++waiting == batch || y + 1 == target_.height || row + 1 == end)) {
        copy_rows<false>(result, image, y + 1 - waiting, waiting, first, channels, written.data(),
                         pitch);
        waiting = 0;
      }
    }
    if (totals) flush(0, target_.channels);
  }

  const ConvParams& params_;
  bool backward_;
  const Map &source_, &target_;
  Plans plans_;
  Grouping grouping_;
  WeightBlock block_;
  int64_t weight_pitch_, weights_size_;
  std::vector<Phase> phases_;
  typename SourceRows<Real>::Extent extent_;
};

}  // namespace fracconv::FRACCONV_ISA
