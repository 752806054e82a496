// The backward pass of cpu/dense.h: the same pipeline transposed.
//
// Threads own input channels or whole images, so none adds to another's gradient, and partial
// weight gradients are summed in a fixed order.
#pragma once

#include "conv/cpu/dense.h"

namespace fracconv::FRACCONV_ISA {

template <typename Real>
class DenseBackward : DenseShape<Real> {
  using Shape = DenseShape<Real>;
  using Shape::inputs, Shape::outputs, Shape::params, Shape::points, Shape::slots, Shape::kWidth;
  // The weight's gradient is added up in stretches: one running sum would lose precision.
  static constexpr int kBlocksPerStretch = 64;

  // Which of the two products are taken: for the weights' gradient, and for the samples'.
  struct Products {
    bool weights, samples;
  };

  struct Totals {
    FieldGradient field;
    Cancellation of_input, of_weight;
  };

 public:
  explicit DenseBackward(Shape shape)
      : Shape(std::move(shape)),
        panels_(ceil_div(inputs, kWidth)),
        block_size_(params.weight.pixels() * outputs * kWidth),
        products_{params.grad_weight.data || params.grad_field,
                  params.grad_input.data || params.grad_field} {}

  // False if the gradients are not accurate enough: see cancellation.h.
  bool run() {
    const int64_t threads = this->threads_for(params.input.batch), blocks = params.groups * panels_;
    share_out(ceil_div(threads, params.groups));
    const int64_t items = params.groups * channel_parts_ * image_parts_ * roles_;
    const Scratch<Real> grad_taps(params.grad_weight.data ? image_parts_ * blocks * block_size_
                                                          : 0);
    std::vector<Totals> totals(items);
    parallel_for(items, items / threads, [&](int64_t begin, int64_t end) {
      for (int64_t item = begin; item < end; ++item) {
        const int64_t role = item % roles_, images = item / roles_ % image_parts_,
                      rest = item / roles_ / image_parts_;
        const Products products = roles_ == 1 ? products_ : Products{role == 0, role == 1};
        const bool writes_taps = params.grad_weight.data && products.weights;
        totals[item] = run_part(rest / channel_parts_, rest % channel_parts_, images, products,
                                writes_taps ? &grad_taps[images * blocks * block_size_] : nullptr);
      }
    });
    Totals all;
    for (const Totals& part : totals)
      all.field += part.field, all.of_input += part.of_input, all.of_weight += part.of_weight;
    write_gradients(params, grad_taps.data(), image_parts_, blocks, block_size_, all.field,
                    [&](int64_t block) { return weight_block(block / panels_, block % panels_); });
    return this->is_accurate(all.of_input) && this->is_accurate(all.of_weight) &&
           this->is_accurate(all.field.cancellation[0]) &&
           this->is_accurate(all.field.cancellation[1]);
  }

 private:
  // Splitting channels, or the two products, repeats the work on the output's gradient; splitting
  // images, that on the weights. Both are counted here as if they were extra channels or tiles.
  void share_out(int64_t threads) {
    const int64_t batch = params.input.batch;
    int64_t best = INT64_MAX;
    for (int64_t roles = 1; roles <= products_.weights + products_.samples; ++roles) {
      for (int64_t parts = 1; parts <= std::min(threads / roles, panels_); ++parts) {
        const int64_t images = std::min(batch, threads / roles / parts);
        const int64_t channels = std::min(ceil_div(panels_, parts) * kWidth, inputs);
        const int64_t time =
            (channels / roles + 16) * (ceil_div(batch, images) * this->tiles_per_image + 32);
        if (time < best) best = time, roles_ = roles, channel_parts_ = parts, image_parts_ = images;
      }
    }
  }

  WeightBlock weight_block(int64_t group, int64_t panel) const {
    const Map& weight = params.weight;
    return {weight.index(group * outputs, panel * kWidth, 0),
            outputs,
            weight.image_size(),
            std::min(kWidth, inputs - panel * kWidth),
            weight.channel_stride(),
            kWidth};
  }

  Totals run_part(int64_t group, int64_t channel_part, int64_t image_part, Products wanted,
                  Real* grad_taps) const {
    Totals totals;
    FieldGradient* const grad_field = params.grad_field ? &totals.field : nullptr;
    const int64_t left = cut(inputs, channel_parts_, channel_part, kWidth);
    const int64_t channels = cut(inputs, channel_parts_, channel_part + 1, kWidth) - left;
    const int64_t panels = ceil_div(channels, kWidth), first_panel = left / kWidth;
    const int64_t run = round_up(channels, kLanes<Real>),
                  grad_run = round_up(outputs, kLanes<Real>);
    const int64_t packed_size = points * panels * slots * outputs * kWidth;
    const Scratch<Real> packed(wanted.samples ? packed_size : 0),
        grad_packed(wanted.weights ? packed_size : 0);
    for (int64_t panel = 0; panel < panels && wanted.samples; ++panel) {
      this->plans.template pack<Real>(params.weight, weight_block(group, first_panel + panel),
                                      this->panel_in(packed.data(), panels, panel, outputs));
    }
    if (grad_taps) {
      grad_taps += (group * panels_ + first_panel) * block_size_;
      std::fill_n(grad_taps, panels * block_size_, Real(0));
    }
    // The products leave the lanes past the last channel alone.
    if (wanted.weights && run % kWidth) std::fill_n(grad_packed.data(), packed_size, Real(0));
    int blocks_in_stretch = 0;
    const auto end_stretch = [&] {
      for (int64_t panel = 0; panel < panels && wanted.weights && blocks_in_stretch > 0; ++panel) {
        totals.of_weight +=
            this->plans.unpack(params.weight, weight_block(group, first_panel + panel),
                               this->panel_in(grad_packed.data(), panels, panel, outputs),
                               grad_taps ? grad_taps + panel * block_size_ : nullptr, grad_field);
      }
      blocks_in_stretch = 0;
    };

    const int64_t begin = cut(params.input.batch, image_parts_, image_part);
    const int64_t end = cut(params.input.batch, image_parts_, image_part + 1);
    const int64_t bytes_each =
        (2 * params.input.pixels() * run + params.output.pixels() * grad_run) * sizeof(Real);
    const int64_t round = images_at_once(end - begin, bytes_each, 6 << 20);
    const bool scatters = wanted.samples && params.grad_input.data;
    Staged<Real> input(wanted.weights || grad_field ? params.input : Map{}, group * inputs + left,
                       1, channels, round);
    Staged<Real> grad_input(scatters ? params.grad_input : Map{}, group * inputs + left, 1,
                            channels, round);
    Staged<Real> grad_output(params.output, group * outputs, 1, outputs, round);

    const int64_t sample_pitch = odd_pitch<Real>(points * slots * run),
                  product_pitch = odd_pitch<Real>(points * grad_run);
    const int64_t most = this->tiles_per_block(sample_pitch + product_pitch);
    const Scratch<Real> samples(most * sample_pitch), products(most * product_pitch);
    const Runs<Real> runs{samples.data(), sample_pitch, run};
    TileBlock block(this->plans);
    const Tiles<Real> tiles(this->plans, block, std::max(run, grad_run));
    for (int64_t first_image = begin; first_image < end; first_image += round) {
      const int64_t images = std::min(round, end - first_image),
                    count = images * this->tiles_per_image;
      input.read(first_image, images);
      grad_output.read(first_image, images);
      grad_input.select(first_image, images);
      if (scatters) grad_input.clear();
      const int64_t blocks = ceil_div(count, most);
      for (int64_t index = 0; index < blocks; ++index) {
        Shape::select(block, count, blocks, index);
        tiles.read_output_gradient(grad_output.images(),
                                   {products.data(), product_pitch, grad_run});
        if (wanted.weights) tiles.gather(input.images(), runs);
        for (int64_t part = 0; part < points * panels * slots; ++part) {
          const int64_t point = part / slots / panels, column = part / slots % panels * kWidth,
                        offset = part * outputs * kWidth;
          const auto [first, size] = block.rows_of(part % slots);
          multiply_panel(
              &products[first * product_pitch + point * grad_run], product_pitch, size,
              &samples[first * sample_pitch + (point * slots + part % slots) * run + column],
              sample_pitch, run - column, wanted.samples ? &packed[offset] : nullptr,
              wanted.weights ? &grad_packed[offset] : nullptr, blocks_in_stretch > 0);
        }
        if (scatters) totals.of_input += tiles.scatter(runs, grad_input.images());
        if (grad_field && wanted.samples)
          tiles.add_field_gradient(input.images(), runs, totals.field);
        if (++blocks_in_stretch == kBlocksPerStretch) end_stretch();
      }
      grad_input.write_back();
    }
    end_stretch();
    return totals;
  }

  // The weights' gradient from a panel of the samples, then the samples' gradient in their place.
  void multiply_panel(const Real* products, int64_t product_pitch, int64_t tiles, Real* samples,
                      int64_t sample_pitch, int64_t width, const Real* weights, Real* grad_weights,
                      bool accumulate) const {
    if (grad_weights) {
      this->multiply({products, 1, product_pitch, 0, samples, sample_pitch, grad_weights, kWidth,
                      outputs, width, tiles, 1, accumulate, nullptr});
    }
    const int64_t depth = ceil_div(outputs, ceil_div(outputs, this->max_depth()));
    for (int64_t o = 0; weights && o < outputs; o += depth) {
      const int64_t deep = std::min(depth, outputs - o);
      this->multiply({products + o, product_pitch, 1, 0, weights + o * kWidth, kWidth, samples,
                      sample_pitch, tiles, width, deep, 1, o > 0, weights + (o + deep) * kWidth});
    }
  }

  int64_t panels_, block_size_;
  Products products_;
  int64_t roles_ = 1, channel_parts_ = 1, image_parts_ = 1;
};

}  // namespace fracconv::FRACCONV_ISA
