// The dense kernel's forward pass: gather, multiply and write each block.
#pragma once

#include "conv/cpu/dense.h"

namespace fracconv::FRACCONV_ISA {

template <typename Real>
class DenseForward : DensePass<Real> {
  using Pass = DensePass<Real>;
  using Pass::inputs, Pass::outputs, Pass::padded_inputs, Pass::padded_outputs;
  using Pass::layout, Pass::params, Pass::plans;
  using typename Pass::Block, typename Pass::Workspace;

 public:
  DenseForward(const ConvParams& conv, DenseChoice<Real> choice)
      : Pass(conv, std::move(choice), /*backward=*/false, /*conflict=*/0),
        weights_(layout, !this->shares_blocks, this->in_pairs, this->threads),
        bias_(params.groups * padded_outputs) {
    for (int64_t group = 0; group < params.groups; ++group)
      read_bias(params, {group * outputs, outputs}, &bias_[group * padded_outputs]);
  }

  // False if the outputs are not accurate enough: see cancellation.h.
  bool run() {
    Staged<Real> input = this->staged(params.input, inputs);
    Staged<Real> output = this->staged(params.output, outputs);
    Cancellation found;
    each_piece({0, params.input.batch}, this->images_at_once, [&](IndexRange images) {
      input.read(images);
      output.select(images);
      const IndexRange tiles{0, images.count * plans.tiles_per_image()};
      found += this->sum_over_blocks(tiles, this->threads, [&](const Block& block) {
        const Workspace work(*this, block);
        const auto samples = work.samples.fresh(this->summed_over(Format::channel_pairs));
        const auto products = work.products.fresh(Format::whole);
        work.steps.gather(input.images(block.groups.first), samples);
        multiply_block(block, work.tiles, samples, products);
        return work.steps.write_outputs(products, &bias_[block.groups.first * padded_outputs],
                                        output.images(block.groups.first));
      });
      output.write_back();
    });
    return this->is_accurate(found);
  }

 private:
  // Each point's products are summed over the slots and the input channels.
  void multiply_block(const Block& block, const TileBlock& places, BlockValues<Real> all_samples,
                      BlockValues<Real> all_products) const {
    const AxisPlan &y = plans.y, &x = plans.x;
    // With few input channels, one slot would make too shallow a product, so several share one.
    const int64_t slots_at_once = std::max<int64_t>(this->max_depth() / inputs, 1);
    this->each_panel(block, y.points(), [&](auto panel, IndexRange points, IndexRange tiles) {
      const int64_t group = panel.group - block.groups.first;
      const auto samples = all_samples.from(0, group * padded_inputs);
      const auto products = all_products.from(0, group * padded_outputs + panel.first_column);
      const IndexRange along_y{y.sample_at(0, points.first), points.count * y.slots()};
      weights_.each_row(panel, along_y, [&](IndexRange rows, int64_t i, const Real* matrices) {
        const int64_t y_point = y.point_of(i), y_slot = y.slot_of(i);
        const int64_t depth = ceil_div(rows.count, this->per_word);
        for (int64_t x_point = 0; x_point < x.points(); ++x_point) {
          for (int64_t x_slot = 0; x_slot < x.slots(); x_slot += slots_at_once) {
            const int64_t point = plans.point_at(y_point, x_point);
            const int64_t slot = plans.slot_at(y_slot, x_slot);
            const int64_t slots = std::min(slots_at_once, x.slots() - x_slot);
            const IndexRange on_map = overlap(
                tiles, slots == 1 ? places.on_map(y_slot, x_slot) : places.on_map_along_y(y_slot));
            const bool is_first = slot == 0 && rows.first == 0;
            if (is_first) products.clear_outside(tiles, on_map, point, panel.width);
            const Real* weights = matrices;
            matrices += slots * depth * panel.width;
            this->multiply(
                {.a = {.data = samples.from(slot, rows.first).at(on_map.first, point),
                       .row_step = samples.tile_pitch,
                       .depth_step = 1,
                       .slot_step = samples.slot_pitch},
                 .b = {.data = weights, .depth_step = panel.width},
                 .c = {.data = products.at(on_map.first, point), .row_step = products.tile_pitch},
                 .rows = on_map.count,
                 .width = panel.width,
                 .depth = depth,
                 .slots = slots,
                 .accumulate = !is_first,
                 .next_b = matrices,
                 .fetches_a = plans.uses_winograd()});
          }
        }
      });
    });
  }

  PackedWeights<Real> weights_;
  Zeros<Real> bias_;
};

}  // namespace fracconv::FRACCONV_ISA
