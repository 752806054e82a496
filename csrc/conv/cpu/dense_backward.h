// The dense kernel's backward pass: the forward steps, transposed and in reverse.
//
// Threads own input channels or whole images, so none adds to another's part of the input's
// gradient. Their parts of the other gradients are summed in a fixed order, so the bits repeat.
#pragma once

#include "conv/cpu/dense.h"

namespace fracconv::FRACCONV_ISA {

template <typename Real>
class DenseBackward : DenseShape<Real> {
  using Shape = DenseShape<Real>;
  using Shape::inputs, Shape::outputs, Shape::params, Shape::plans, Shape::points, Shape::slots;
  static constexpr int64_t kWidth = kPanel<Real>;

  // What one thread does at a time. The field's gradient needs both kinds of matrix product.
  struct Task {
    int64_t group;
    IndexRange channels, images;  // The channels are the input's, within the group.
    bool for_weights, for_samples;
    Real* grad_taps;  // Its result for the weight, as a WeightSlice for each panel, or null.
  };

  struct Totals {
    FieldGradient field;
    Cancellation of_input, of_weight;
  };

 public:
  explicit DenseBackward(Shape shape)
      : Shape(std::move(shape)),
        panels_(ceil_div(inputs, kWidth)),
        slice_size_(params.weight.pixels() * outputs * kWidth) {}

  // False if the gradients are not accurate enough: see cancellation.h.
  bool run() {
    const bool for_weights = params.grad_weight.data || params.grad_field;
    const bool for_samples = params.grad_input.data || params.grad_field;
    const int64_t threads = this->threads_for_images(params.input.batch);
    const BackwardParts parts = cut_backward<Real>(params, plans, ceil_div(threads, params.groups),
                                                   for_weights + for_samples);
    // Each part of the images has a whole weight's gradient of its own.
    const Scratch<Real> grad_taps(params.grad_weight.data ? parts.images * weight_size() : 0);
    const auto task_at = [&](int64_t item) {
      const auto [group, channel_part, image_part, gradient] =
          unravel(item, {params.groups, parts.channels, parts.images, parts.gradients});
      const bool apart = parts.gradients == 2;
      Task task{.group = group,
                .channels = part_of(inputs, parts.channels, channel_part, kWidth),
                .images = part_of(params.input.batch, parts.images, image_part),
                .for_weights = apart ? gradient == 0 : for_weights,
                .for_samples = apart ? gradient == 1 : for_samples,
                .grad_taps = nullptr};
      const int64_t first_slice = group * panels_ + task.channels.first / kWidth;
      if (params.grad_weight.data && task.for_weights)
        task.grad_taps = &grad_taps[image_part * weight_size() + first_slice * slice_size_];
      return task;
    };

    const int64_t items = params.groups * parts.channels * parts.images * parts.gradients;
    std::vector<Totals> totals(items);
    parallel_for(items, items / threads, [&](int64_t begin, int64_t end) {
      for (int64_t item = begin; item < end; ++item) totals[item] = run_task(task_at(item));
    });
    Totals all;
    for (const Totals& part : totals)
      all.field += part.field, all.of_input += part.of_input, all.of_weight += part.of_weight;
    if (params.grad_field) std::copy_n(all.field.values, 2, params.grad_field);
    if (params.grad_weight.data) write_weight_gradient(grad_taps.data(), parts.images);
    return this->is_accurate(all.of_input) && this->is_accurate(all.of_weight) &&
           this->is_accurate(all.field.cancellation[0]) &&
           this->is_accurate(all.field.cancellation[1]);
  }

 private:
  int64_t weight_size() const { return params.groups * panels_ * slice_size_; }

  WeightSlice slice_at(int64_t group, int64_t panel) const {
    const Map& weight = params.weight;
    return {.first = weight.index(group * outputs, panel * kWidth, 0),
            .rows = outputs,
            .row_stride = weight.image_size(),
            .columns = std::min(kWidth, inputs - panel * kWidth),
            .column_stride = weight.channel_stride(),
            .pitch = kWidth};
  }

  void write_weight_gradient(Real* grad_taps, int64_t image_parts) const {
    parallel_for(params.groups * panels_, grain_for(slice_size_), [&](int64_t begin, int64_t end) {
      for (int64_t slice = begin; slice < end; ++slice) {
        Real* total = grad_taps + slice * slice_size_;
        for (int64_t part = 1; part < image_parts; ++part)
          add_to(total, total + part * weight_size(), slice_size_);
        const auto [group, panel] = unravel(slice, {params.groups, panels_});
        slice_at(group, panel).write(params.grad_weight, total);
      }
    });
  }

  Totals run_task(const Task& task) const {
    constexpr int64_t kStagedBytes = 6 << 20;  // About a core's share of the last cache.
    // The packed weights' gradient is unpacked and begun afresh after this many blocks. One running
    // sum over a large batch would lose precision.
    constexpr int kBlocksPerSum = 64;

    Totals totals;
    FieldGradient* const field = params.grad_field ? &totals.field : nullptr;
    const int64_t padded_inputs = round_up(task.channels.count, kLanes<Real>);
    const int64_t padded_outputs = round_up(outputs, kLanes<Real>);

    // The packed weights, and their gradient.
    const int64_t panels = ceil_div(task.channels.count, kWidth);
    const int64_t packed_size = points * panels * slots * outputs * kWidth;
    const Scratch<Real> weight_memory(task.for_samples ? packed_size : 0);
    const Scratch<Real> grad_weight_memory(task.for_weights ? packed_size : 0);
    const auto packed_in = [&](const Scratch<Real>& memory) -> PackedWeights<Real> {
      return {.data = memory.data(), .panels = panels, .slots = slots, .rows = outputs};
    };
    const PackedWeights<Real> weights = packed_in(weight_memory);
    const PackedWeights<Real> grad_weights = packed_in(grad_weight_memory);
    const auto slice_of = [&](int64_t panel) {
      return slice_at(task.group, task.channels.first / kWidth + panel);
    };
    for (int64_t panel = 0; panel < panels && task.for_samples; ++panel)
      pack_weights<Real>(plans, params.weight, slice_of(panel),
                         weights.sample_finder(plans, panel));
    if (task.grad_taps) std::fill_n(task.grad_taps, panels * slice_size_, Real(0));
    // Unpacking reads whole panels, but the products never write past the last channel's vector.
    if (task.for_weights && padded_inputs % kWidth)
      std::fill_n(grad_weights.data, packed_size, Real(0));
    int blocks_summed = 0;
    const auto unpack = [&] {
      for (int64_t panel = 0; panel < panels && task.for_weights; ++panel) {
        totals.of_weight += unpack_gradient(
            plans, params.weight, slice_of(panel), grad_weights.sample_finder(plans, panel),
            task.grad_taps ? task.grad_taps + panel * slice_size_ : nullptr, field);
      }
      blocks_summed = 0;
    };

    // The images.
    const int64_t bytes_each = sizeof(Real) * (2 * params.input.pixels() * padded_inputs +
                                               params.output.pixels() * padded_outputs);
    const int64_t at_once = images_at_once(task.images.count, bytes_each, kStagedBytes);
    const bool scatters = task.for_samples && params.grad_input.data;
    const Channels own{.first = task.group * inputs + task.channels.first,
                       .per_group = task.channels.count};
    Staged<Real> input(task.for_weights || field ? params.input : Map{}, own, at_once);
    Staged<Real> grad_input(scatters ? params.grad_input : Map{}, own, at_once);
    Staged<Real> grad_output(params.output, {.first = task.group * outputs, .per_group = outputs},
                             at_once);

    // One block's values.
    const int64_t sample_pitch = odd_pitch<Real>(points * slots * padded_inputs);
    const int64_t product_pitch = odd_pitch<Real>(points * padded_outputs);
    const int64_t most_tiles = this->tiles_per_block(sample_pitch + product_pitch);
    const Scratch<Real> sample_memory(most_tiles * sample_pitch);
    const Scratch<Real> product_memory(most_tiles * product_pitch);
    const BlockValues<Real> samples{.data = sample_memory.data(),
                                    .tile_pitch = sample_pitch,
                                    .slots = slots,
                                    .channels = padded_inputs};
    const BlockValues<Real> grad_products{
        .data = product_memory.data(), .tile_pitch = product_pitch, .channels = padded_outputs};
    TileBlock block(plans);
    const TileSteps<Real> steps(plans, block, std::max(padded_inputs, padded_outputs));

    for (int64_t first = task.images.first; first < task.images.end(); first += at_once) {
      const IndexRange images{.first = first,
                              .count = std::min(at_once, task.images.end() - first)};
      input.read(images);
      grad_output.read(images);
      grad_input.select(images);
      if (scatters) grad_input.clear();
      const int64_t tiles = images.count * plans.tiles_per_image();
      for (int64_t index = 0, blocks = ceil_div(tiles, most_tiles); index < blocks; ++index) {
        block.select(part_of(tiles, blocks, index, kRegisterRows));
        steps.read_output_gradient(grad_output.images(), grad_products);
        if (task.for_weights) steps.gather(input.images(), samples);
        multiply_block(block, grad_products, samples, weights, grad_weights, blocks_summed > 0);
        if (scatters) totals.of_input += steps.scatter(samples, grad_input.images());
        if (field && task.for_samples) steps.add_field_gradient(input.images(), samples, *field);
        if (++blocks_summed == kBlocksPerSum) unpack();
      }
      grad_input.write_back();
    }
    if (blocks_summed > 0) unpack();
    return totals;
  }

  // Takes the packed weights' gradient from the samples, then overwrites the samples with their own
  // gradient. It goes panel by panel, so that the second product finds them in cache. A product is
  // left out if its packed weights are null.
  void multiply_block(const TileBlock& block, const BlockValues<Real>& grad_products,
                      const BlockValues<Real>& samples, const PackedWeights<Real>& weights,
                      const PackedWeights<Real>& grad_weights, bool accumulate) const {
    const int64_t most_depth = piece_size(outputs, this->max_depth());
    for (int64_t item = 0; item < points * weights.panels * slots; ++item) {
      const auto [point, panel, slot] = unravel(item, {points, weights.panels, slots});
      const IndexRange tiles = block.on_map(slot);
      const Real* grads = grad_products.at(tiles.first, point);
      Real* sample = samples.at(tiles.first, point, slot) + panel * kWidth;
      const int64_t width = samples.channels - panel * kWidth;
      if (grad_weights.data) {
        this->multiply({.a = {.data = grads, .row_step = 1, .depth_step = grad_products.tile_pitch},
                        .b = {.data = sample, .depth_step = samples.tile_pitch},
                        .c = {.data = grad_weights.at(point, panel, slot), .row_step = kWidth},
                        .rows = outputs,
                        .width = width,
                        .depth = tiles.count,
                        .accumulate = accumulate});
      }
      for (int64_t o = 0; weights.data && o < outputs; o += most_depth) {
        const int64_t depth = std::min(most_depth, outputs - o);
        this->multiply(
            {.a = {.data = grads + o, .row_step = grad_products.tile_pitch, .depth_step = 1},
             .b = {.data = weights.at(point, panel, slot, o), .depth_step = kWidth},
             .c = {.data = sample, .row_step = samples.tile_pitch},
             .rows = tiles.count,
             .width = width,
             .depth = depth,
             .accumulate = o > 0,
             .next_b = weights.at(point, panel, slot, o + depth)});
      }
    }
  }

  int64_t panels_;      // Of a group's input channels.
  int64_t slice_size_;  // The taps of one panel.
};

}  // namespace fracconv::FRACCONV_ISA
