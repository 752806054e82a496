// The dense kernel's forward pass: pack the weights, then gather, multiply and write each block.
#pragma once

#include <numeric>

#include "conv/cpu/dense.h"

namespace fracconv::FRACCONV_ISA {

template <typename Real>
class DenseForward : DenseShape<Real> {
  using Shape = DenseShape<Real>;
  using Shape::inputs, Shape::outputs, Shape::params, Shape::plans, Shape::points, Shape::slots;
  static constexpr int64_t kWidth = kPanel<Real>;

 public:
  explicit DenseForward(Shape shape)
      : Shape(std::move(shape)),
        panels_(ceil_div(outputs, kWidth)),
        padded_inputs_(round_up(inputs, kLanes<Real>)),
        padded_outputs_(round_up(outputs, kLanes<Real>)),
        group_size_(points * panels_ * slots * inputs * kWidth),
        packed_(params.groups * group_size_),
        bias_(params.groups * padded_outputs_) {}

  // False if the outputs are not accurate enough: see cancellation.h.
  bool run() {
    constexpr int64_t kStagedBytesPerThread = 4 << 20;  // About a core's share of the last cache.
    pack();
    const Map &in = params.input, &out = params.output;
    const bool in_place =
        Staged<Real>::works_in_place(in, inputs) && Staged<Real>::works_in_place(out, outputs);
    const int64_t bytes_each = params.groups * sizeof(Real) *
                               (in.pixels() * padded_inputs_ + out.pixels() * padded_outputs_);
    const int64_t at_once =
        in_place ? in.batch
                 : images_at_once(in.batch, bytes_each, thread_count() * kStagedBytesPerThread);
    Staged<Real> input(in, {.groups = params.groups, .per_group = inputs}, at_once);
    Staged<Real> output(out, {.groups = params.groups, .per_group = outputs}, at_once);
    Cancellation found;
    for (int64_t first = 0; first < in.batch; first += at_once) {
      const IndexRange images{.first = first, .count = std::min(at_once, in.batch - first)};
      input.read(images);
      output.select(images);
      found += convolve(input, output, images.count);
      output.write_back();
    }
    return this->is_accurate(found);
  }

 private:
  PackedWeights<Real> weights_of(int64_t group) const {
    return {
        .data = &packed_[group * group_size_], .panels = panels_, .slots = slots, .rows = inputs};
  }

  void pack() {
    const Map& weight = params.weight;
    const int64_t grain = grain_for(points * slots * inputs * kWidth);
    parallel_for(params.groups * panels_, grain, [&](int64_t begin, int64_t end) {
      for (int64_t item = begin; item < end; ++item) {
        const auto [group, panel] = unravel(item, {params.groups, panels_});
        const IndexRange channels{.first = group * outputs + panel * kWidth,
                                  .count = std::min(kWidth, outputs - panel * kWidth)};
        const WeightSlice slice{.first = weight.index(channels.first, 0, 0),
                                .rows = inputs,
                                .row_stride = weight.channel_stride(),
                                .columns = channels.count,
                                .column_stride = weight.image_size(),
                                .pitch = kWidth};
        pack_weights<Real>(plans, weight, slice, weights_of(group).sample_finder(plans, panel));
        read_bias(params, channels, &bias_[group * padded_outputs_ + panel * kWidth]);
      }
    });
  }

  // Narrow groups are gathered and written several at a time, since finding a tile's pixels would
  // otherwise cost as much as moving their few channels.
  int64_t groups_at_once() const {
    constexpr int64_t kChannelsAtOnce = 128;
    return panels_ > 1 ? 1
                       : std::clamp<int64_t>(kChannelsAtOnce / padded_inputs_, 1, params.groups);
  }

  // The work is cut three ways: by groups, by output channels and by blocks of tiles.
  Cancellation convolve(const Staged<Real>& input, const Staged<Real>& output,
                        int64_t images) const {
    const int64_t tiles = images * plans.tiles_per_image();
    const int64_t threads = this->threads_for_images(images);
    const int64_t most_groups = groups_at_once();
    const int64_t group_parts = ceil_div(params.groups, most_groups);
    const int64_t sample_pitch = odd_pitch<Real>(points * slots * most_groups * padded_inputs_);
    const int64_t most_tiles = this->tiles_per_block(sample_pitch + points * most_groups * outputs);
    // For equal shares, the other two cuts should make a multiple of this many parts. Cutting the
    // channels repeats the gathering, so it is only done when blocks are few.
    const int64_t wanted = threads / std::gcd(threads, group_parts);
    const int64_t least_blocks = ceil_div(tiles, most_tiles);
    const int64_t channel_parts =
        least_blocks >= 2 * wanted ? 1 : std::min(panels_, ceil_div(wanted, least_blocks));
    const int64_t blocks = round_up(least_blocks, channel_parts == 1 ? wanted : 1);
    const int64_t most_channels =
        std::min(ceil_div(panels_, channel_parts) * kWidth, padded_outputs_);
    const int64_t product_pitch = odd_pitch<Real>(points * most_groups * most_channels);

    const int64_t items = group_parts * channel_parts * blocks;
    std::vector<Cancellation> found(items);
    parallel_for(items, items / threads, [&](int64_t begin, int64_t end) {
      const Scratch<Real> sample_memory(most_tiles * sample_pitch);
      const Scratch<Real> product_memory(most_tiles * product_pitch);
      TileBlock block(plans);
      const TileSteps<Real> steps(plans, block, most_groups * padded_inputs_);
      for (int64_t item = begin; item < end; ++item) {
        const auto [group_part, channel_part, block_index] =
            unravel(item, {group_parts, channel_parts, blocks});
        const int64_t first_group = group_part * most_groups;
        const int64_t groups = std::min(most_groups, params.groups - first_group);
        const IndexRange channels = part_of(padded_outputs_, channel_parts, channel_part, kWidth);
        const BlockValues<Real> samples{.data = sample_memory.data(),
                                        .tile_pitch = sample_pitch,
                                        .slots = slots,
                                        .channels = groups * padded_inputs_};
        const BlockValues<Real> products{.data = product_memory.data(),
                                         .tile_pitch = product_pitch,
                                         .channels = groups * channels.count};

        block.select(part_of(tiles, blocks, block_index, kRegisterRows));
        steps.gather(input.images(first_group), samples);
        for (int64_t point = 0; point < points; ++point) {
          for (int64_t group = 0; group < groups; ++group) {
            multiply_point(block, point, samples.from_channel(group * padded_inputs_),
                           weights_of(first_group + group), channels,
                           products.from_channel(group * channels.count));
          }
        }
        found[item] =
            steps.write_outputs(products, &bias_[first_group * padded_outputs_ + channels.first],
                                output.images(first_group, channels.first));
      }
    });
    for (int64_t item = 1; item < items; ++item) found[0] += found[item];
    return found[0];
  }

  // One point's products for these output channels, summed over the slots and the input channels.
  void multiply_point(const TileBlock& block, int64_t point, const BlockValues<Real>& samples,
                      const PackedWeights<Real>& weights, IndexRange channels,
                      const BlockValues<Real>& products) const {
    // With fewer input channels, one slot would make too shallow a product, so several share one.
    constexpr int64_t kDeepEnough = 48;
    const int64_t slots_at_once = inputs < kDeepEnough ? this->max_depth() / inputs : 1;
    const int64_t depth = piece_size(inputs, this->max_depth());
    const int64_t passes = ceil_div(slots, slots_at_once);
    for (int64_t pass = 0; pass < passes; ++pass) {
      // The first pass must write every tile's products, and later ones can skip the tiles that are
      // off the map. So the middle slot, which has the fewest of those, goes first.
      const int64_t turn = (passes / 2 + pass) % passes;
      const int64_t slot = turn * slots_at_once, count = std::min(slots_at_once, slots - slot);
      const IndexRange tiles = pass > 0 && count == 1 ? block.on_map(slot) : block.all();
      for (int64_t c = 0; c < inputs && tiles.count > 0; c += depth) {
        const Real* panel = weights.at(point, channels.first / kWidth, slot, c);
        for (int64_t o = 0; o < channels.count; o += kWidth, panel += weights.panel_pitch()) {
          this->multiply(
              {.a = {.data = samples.at(tiles.first, point, slot) + c,
                     .row_step = samples.tile_pitch,
                     .depth_step = 1,
                     .slot_step = samples.channels},
               .b = {.data = panel, .depth_step = kWidth},
               .c = {.data = products.at(tiles.first, point) + o, .row_step = products.tile_pitch},
               .rows = tiles.count,
               .width = channels.count - o,
               .depth = std::min(depth, inputs - c),
               .slots = count,
               .accumulate = pass > 0 || c > 0,
               .next_b = panel + weights.panel_pitch()});
        }
      }
    }
  }

  int64_t panels_;                          // Of a group's output channels.
  int64_t padded_inputs_, padded_outputs_;  // A group's channels, rounded up to whole vectors.
  int64_t group_size_;                      // Of the packed weights.
  Scratch<Real> packed_;
  Zeros<Real> bias_;
};

}  // namespace fracconv::FRACCONV_ISA
