// The direct kernel, for depthwise convolution and for groups too narrow for a matrix product.
//
// With few channels to share an interpolated sample, it is cheapest to fold both axes: at most
// 5 x 5 slots for 3 x 3 taps, whatever the field. A vector holds adjacent channels of the target,
// even of different groups, and threads share out the target's rows.
//
// Forward, the source is the input and the target the output. Backward, the source is the output's
// gradient: convolved it gives the input's gradient, and correlated with the input, the weight's.
#pragma once

#include <optional>

#include "conv/cpu/costs.h"
#include "conv/cpu/rows.h"
#include "conv/cpu/weights.h"
#include "conv/cpu/window.h"

namespace fracconv::FRACCONV_ISA {

template <typename Real>
class Direct {
  static constexpr int lanes = kLanes<Real>;

 public:
  Direct(const ConvParams& params, bool backward)
      : params_(params),
        backward_(backward),
        source_(backward ? params.output : params.input),
        target_(backward ? params.input : params.output),
        plans_{.y = folded_plan(params.geometry, 0, params.grad_field),
               .x = folded_plan(params.geometry, 1, params.grad_field)},
        grouping_{.sources = source_.channels / params.groups,
                  .targets = target_.channels / params.groups},
        slice_{.first = 0,
               .rows = params.weight.channels,
               .row_stride = params.weight.channel_stride(),
               .columns = params.weight.batch,
               .column_stride = params.weight.image_size(),
               .pitch = odd_pitch<Real>(params.weight.batch)},
        weight_pitch_(odd_pitch<Real>(target_.channels)),
        weights_size_(plans_.slots() * grouping_.sources * weight_pitch_),
        cost_(direct_cost<Real>(params, plans_, source_, target_, weights_size_, backward)) {}

  double cost() const {
    return grouping_.fits(lanes, params_.groups) ? cost_.rows + cost_.weights : INFINITY;
  }

  void forward() {
    const Scratch<Real> weights(weights_size_);
    pack_weights<Real>(plans_, params_.weight, slice_, sample_finder(weights.data()));
    const Zeros<Real> bias(weight_pitch_);
    read_bias(params_, {0, target_.channels}, bias.data());
    run(target_, weights.data(), bias.data(), nullptr);
  }

  void backward() {
    const bool correlates = params_.grad_weight.data || params_.grad_field;
    const Scratch<Real> packed(plans_.slots() * slice_.matrix_size());
    const Zeros<Real> weights(weights_size_), no_bias(weight_pitch_);
    const Zeros<double> totals(correlates ? weights_size_ : 0);
    pack_weights<Real>(plans_, params_.weight, slice_, sample_finder(packed.data()));
    each_weight([&](int64_t forward, int64_t backward) { weights[backward] = packed[forward]; });
    run(params_.grad_input, weights.data(), no_bias.data(), correlates ? totals.data() : nullptr);
    if (!correlates) return;

    each_weight([&](int64_t forward, int64_t backward) { packed[forward] = totals[backward]; });
    const Zeros<Real> grad_taps(params_.weight.pixels() * slice_.matrix_size());
    FieldGradient field;
    unpack_gradient(plans_, params_.weight, slice_, sample_finder(packed.data()), grad_taps.data(),
                    params_.grad_field ? &field : nullptr);
    if (params_.grad_field) std::copy_n(field.values, 2, params_.grad_field);
    if (params_.grad_weight.data) slice_.write(params_.grad_weight, grad_taps.data());
  }

 private:
  // Backward at stride 2, the even and the odd pixels of a row are reached by different slots. A
  // phase is one such set of the target's pixels. Forward, or at stride 1, there is only one.
  struct Phase {
    int64_t first, count;
    std::vector<AdjacentSlots> slots;
  };

  auto sample_finder(Real* packed) const {
    return [=, this](int64_t i, int64_t j) {
      return packed + plans_.slot_at(i, j) * slice_.matrix_size();
    };
  }

  // The weights that a window reads are (slot, source within the group, target's channel).
  int64_t weight_index(int64_t slot, int64_t source, int64_t target) const {
    return (slot * grouping_.sources + source) * weight_pitch_ + target;
  }

  // Sources and targets change places in the backward pass. There, this calls `body` with each
  // weight's index as it is packed for the forward pass, and with its weight_index.
  template <typename Body>
  void each_weight(Body body) const {
    if (grouping_.is_depthwise()) {
      for (int64_t index = 0; index < weights_size_; ++index) body(index, index);
      return;
    }
    const int64_t inputs = grouping_.targets, outputs = grouping_.sources;
    for (int64_t slot = 0; slot < plans_.slots(); ++slot) {
      for (int64_t i = 0; i < inputs; ++i) {
        for (int64_t o = 0; o < outputs; ++o) {
          const int64_t forward = slot * slice_.matrix_size() + i * slice_.pitch + o;
          const int64_t backward = weight_index(slot, o, i);
          for (int64_t group = 0; group < params_.groups; ++group)
            body(forward + group * outputs, backward + group * inputs);
        }
      }
    }
  }

  // Along one axis, the source's pixel that a target's pixel reads through a slot. Backward there
  // is none if the stride skipped that output.
  std::optional<int64_t> source_of(const AxisPlan& plan, int slot, int64_t target) const {
    const int offset = plan.reads[slot].offset[0];
    if (!backward_) return target * plan.stride + offset;
    if ((target - offset) % plan.stride) return std::nullopt;
    return (target - offset) / plan.stride;
  }
  // In pixels, from one of a phase's pixels to the next.
  int64_t source_step() const { return backward_ ? 1 : plans_.x.stride; }
  int64_t target_step() const { return backward_ ? plans_.x.stride : 1; }

  Phase phase_from(int64_t first) const {
    std::vector<AdjacentSlots> found;
    for (int index = 0, slots = plans_.x.slots(); index < slots; ++index) {
      const int slot = backward_ ? slots - 1 - index : index;  // From left to right in the source.
      const auto offset = source_of(plans_.x, slot, first);
      if (!offset) continue;
      auto joined = std::find_if(found.begin(), found.end(), [&](const AdjacentSlots& some) {
        return some.count < AdjacentSlots::kMost &&
               some.offset + some.count * source_step() == *offset;
      });
      if (joined == found.end())
        joined = found.insert(joined, {.offset = *offset, .count = 0, .weights = {}});
      joined->weights[joined->count++] = weight_index(plans_.slot_at(0, slot), 0, 0);
    }
    return {.first = first,
            .count = ceil_div(target_.width - first, target_step()),
            .slots = std::move(found)};
  }

  typename RowRing<Real>::Extent ring_extent() const {
    constexpr int64_t kRingBytes = 640 << 10;  // Within a core's L2 cache.
    constexpr int64_t kLeastStream = 64;       // Pixels of a plane.
    const auto reach = [](const AxisPlan& plan) {
      return std::max(-plan.reads.front().offset[0], plan.reads.back().offset[0]);
    };
    const int64_t rows = std::min<int64_t>(2 * reach(plans_.y) + 1, source_.height);
    const int64_t left = reach(plans_.x) / target_step() + 1;
    const int64_t right = left + kWindowOverrun * source_step();
    // Every plane is a stream through memory, and the processor can only fetch ahead in a few, so
    // they are taken one vector at a time. Otherwise it takes as many channels as fit the cache.
    int64_t targets = lanes;
    if (source_.channels_last || target_.channels_last || source_.pixels() < kLeastStream) {
      constexpr int64_t kTargetRows = 2;  // One that is written, and one that is read.
      const int64_t bytes_each =
          (rows * grouping_.sources + kTargetRows) * sizeof(Real) * (left + source_.width + right);
      const int64_t most =
          std::max<int64_t>({kRingBytes / bytes_each, 4 * lanes / grouping_.sources, lanes});
      targets = round_up(piece_size(target_.channels, most), lanes);
    }
    return {.rows = rows, .left = left, .right = right, .targets = targets};
  }
  // The target's channels are taken in this many pieces.
  int64_t pieces() const { return ceil_div(target_.channels, extent_.targets); }

  // Convolves into `result` if that is present, and correlates into `totals` if those are.
  void run(const Map& result, const Real* weights, const Real* bias, double* totals) {
    for (int64_t first = 0; first < target_step(); ++first) phases_.push_back(phase_from(first));
    extent_ = ring_extent();
    const int64_t rows = target_.batch * pieces() * target_.height;
    const int64_t parts = threads_for(cost_.rows);
    // The first thread adds to `totals` itself, and each other one to a copy.
    const Zeros<double> copies(totals ? (parts - 1) * weights_size_ : 0);
    parallel_for(parts, 1, [&](int64_t begin, int64_t end) {
      for (int64_t part = begin; part < end; ++part) {
        run_rows(part_of(rows, parts, part), result, weights, bias,
                 totals && part > 0 ? &copies[(part - 1) * weights_size_] : totals);
      }
    });
    for (int64_t copy = 0; totals && copy < parts - 1; ++copy)
      add_to(totals, &copies[copy * weights_size_], weights_size_);
  }

  // Lists the rows on the map that row y of the target reads, and returns their number.
  size_t find_rows(RowRing<Real>& ring, int64_t y, int64_t first_channel,
                   SourceRow<Real>* found) const {
    size_t count = 0;
    for (int slot = 0; slot < plans_.y.slots(); ++slot) {
      const int64_t source_y = source_of(plans_.y, slot, y).value_or(-1);
      if (source_y < 0 || source_y >= source_.height) continue;
      const Real* pixels = ring.row(source_y);
      for (int64_t i = 0; i < grouping_.sources; ++i) {
        found[count++] = {.pixels = pixels + i * lanes,
                          .weights = weight_index(plans_.slot_at(slot, 0), i, first_channel)};
      }
    }
    return count;
  }

  // Rows are numbered down an image, then over the pieces of its channels, then over the images.
  void run_rows(IndexRange rows, const Map& result, const Real* weights, const Real* bias,
                double* totals) const {
    // The weight's gradient is summed in Real for this many windows, and then added to the totals
    // in double. One running sum would lose precision.
    constexpr int kWindowsPerSum = 256;

    const int64_t pieces = this->pieces(), pitch = odd_pitch<Real>(extent_.targets);
    const int64_t vector_pitch = grouping_.sources * lanes;  // In the ring, by vector of targets.
    const int64_t row_size = (target_.width + kWindowOverrun * target_step()) * pitch;
    const int64_t write_at_once = result.data ? rows_at_once(result) : 1;
    RowRing<Real> ring(source_, grouping_, extent_);
    const Scratch<Real> result_rows(result.data ? write_at_once * row_size : 0);
    const Zeros<Real> input_row(totals ? row_size : 0), sums(totals ? weights_size_ : 0);
    const Scratch<SourceRow<Real>> source_rows(plans_.y.slots() * grouping_.sources);
    const Scratch<AdjacentSlots> on_map(plans_.x.slots());
    std::vector<int> windows_summed(pieces);
    const auto move_sums = [&](IndexRange channels) {
      for (int64_t start = channels.first; start < weights_size_; start += weight_pitch_) {
        for (int64_t i = start; i < start + channels.count; ++i) totals[i] += sums[i], sums[i] = 0;
      }
    };

    for (int64_t row = rows.first, unwritten = 0; row < rows.end(); ++row) {
      const auto [image, piece, y] = unravel(row, {target_.batch, pieces, target_.height});
      const int64_t first = piece * extent_.targets;
      const IndexRange channels{first, std::min(extent_.targets, target_.channels - first)};
      int& summed = windows_summed[piece];
      if (row == rows.first || y == 0) ring.select(image, channels);
      const size_t row_count = find_rows(ring, y, first, source_rows.data());
      if (totals) {
        copy_region<true>(target_, {.image = image, .rows = {y, 1}, .channels = channels},
                          input_row.data(), pitch);
      }

      for (const Phase& phase : phases_) {
        each_window(phase.count, [&](int64_t start, auto pixels) {
          const int64_t x = start * source_step();
          const auto touches_map = [&](const AdjacentSlots& slots) {
            const int64_t leftmost = x + slots.offset, loads = pixels + slots.count - 1;
            return leftmost < source_.width && leftmost + (loads - 1) * source_step() >= 0;
          };
          const AdjacentSlots* on_map_end =
              std::copy_if(phase.slots.begin(), phase.slots.end(), on_map.data(), touches_map);
          Window<Real> window{.along_x = {on_map.data(), on_map_end},
                              .rows = {source_rows.data(), row_count},
                              .source_start = x * ring.pitch(),
                              .source_pitch = ring.pitch(),
                              .source_step = source_step() * ring.pitch(),
                              .target = nullptr,
                              .target_step = target_step() * pitch};
          const int64_t place = (phase.first + start * target_step()) * pitch;
          for (int64_t c = 0; c < channels.count; c += lanes, window.source_start += vector_pitch) {
            if (result.data) {
              window.target = &result_rows[unwritten * target_.width * pitch + place + c];
              window.template convolve<pixels.value>(weights + c, load(bias + first + c));
            }
            if (totals) {
              window.target = &input_row[place + c];
              window.template correlate<pixels.value>(&sums[c]);
            }
          }
          if (totals && ++summed == kWindowsPerSum) move_sums(channels), summed = 0;
        });
      }

      const bool is_last = y + 1 == target_.height || row + 1 == rows.end();
      if (result.data && (++unwritten == write_at_once || is_last)) {
        const IndexRange finished{.first = y + 1 - unwritten, .count = unwritten};
        copy_region<false>(result, {.image = image, .rows = finished, .channels = channels},
                           result_rows.data(), pitch);
        unwritten = 0;
      }
    }
    if (totals) move_sums({0, target_.channels});
  }

  const ConvParams& params_;
  bool backward_;
  const Map &source_, &target_;
  Plans plans_;
  Grouping grouping_;
  WeightSlice slice_;  // The whole weight.
  int64_t weight_pitch_, weights_size_;
  DirectCost cost_;
  std::vector<Phase> phases_;
  typename RowRing<Real>::Extent extent_;
};

}  // namespace fracconv::FRACCONV_ISA
