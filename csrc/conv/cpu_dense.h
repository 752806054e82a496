// Convolution with a channel sum, on the CPU: transform each axis, multiply, transform back.
//
// A thread gathers a cache-sized block of tiles, multiplies it by the packed weights at each
// Winograd point, and writes the outputs. That is the taps' work at any field, halved by each axis
// that takes Winograd's route, with no full-size column buffer.
//
// Backward is the same pipeline transposed. Threads own input channels or whole images there, so
// none adds to another's gradient, and partial weight gradients are summed in a fixed order.
#pragma once

#include "conv/cpu_gemm.h"
#include "conv/cpu_tiles.h"

namespace fracconv::FRACCONV_ISA {

template <typename Real>
struct DenseShape {
  static constexpr int64_t kWidth = kPanel<Real>;
  const ConvParams& params;
  Plans plans;
  int64_t inputs, outputs;  // Channels in a group.
  int64_t points, slots, tiles_per_image;

  explicit DenseShape(const ConvParams& conv)
      : params(conv),
        plans{cheapest_plan(conv.geometry, 0, conv.grad_field),
              cheapest_plan(conv.geometry, 1, conv.grad_field)},
        inputs(conv.weight.channels),
        outputs(conv.weight.batch / conv.groups),
        points(plans.y.points() * plans.x.points()),
        slots(int64_t{plans.y.slots()} * plans.x.slots()),
        tiles_per_image(int64_t{plans.y.tiles()} * plans.x.tiles()) {}

  // Packed weights are (point, panel, slot, row, lane), the order in which they are multiplied.
  auto panel_in(Real* packed, int64_t panels, int64_t panel, int64_t rows) const {
    return [=, this](int64_t i, int64_t j) {
      const int64_t sample = Tiles<Real>::sample_index(plans, i, j);
      return packed + ((sample / slots * panels + panel) * slots + sample % slots) * rows * kWidth;
    };
  }

  // Enough tiles to pay for streaming the weights past them, within a few megabytes.
  static int64_t tiles_per_block(int64_t numbers_each) {
    const int64_t fitting = (4 << 20) / (numbers_each * int64_t{sizeof(Real)});
    return std::clamp<int64_t>(fitting / kTileRows * kTileRows, 2 * kTileRows,
                               TileBlock::kMostTiles);
  }
  // Of `parts` near-equal blocks of `count` tiles.
  static void select(TileBlock& block, int64_t count, int64_t parts, int64_t index) {
    const int64_t first = cut(count, parts, index, kTileRows);
    block.select(first, cut(count, parts, index + 1, kTileRows) - first);
  }
  int64_t multiply_adds(int64_t images) const {
    return images * params.groups * tiles_per_image * points * slots * inputs *
           std::max(outputs, kWidth);
  }
  // Fewer threads than torch has, if the work would not pay for waking them.
  int64_t threads_for(int64_t images) const {
    return std::clamp<int64_t>(multiply_adds(images) >> 18, 1, thread_count());
  }
};

template <typename Real>
class DenseForward : DenseShape<Real> {
  using Shape = DenseShape<Real>;
  using Shape::inputs, Shape::outputs, Shape::params, Shape::points, Shape::slots, Shape::kWidth;

 public:
  explicit DenseForward(const ConvParams& conv)
      : Shape(conv),
        panels_(ceil_div(outputs, kWidth)),
        run_(round_up(inputs, kLanes<Real>)),
        group_size_(points * panels_ * slots * inputs * kWidth),
        packed_(params.groups * group_size_),
        bias_(params.groups * panels_ * kWidth) {}

  void run() {
    pack();
    const Map &in = params.input, &out = params.output;
    const bool ready = Staged<Real>::is_ready(in, inputs) && Staged<Real>::is_ready(out, outputs);
    const int64_t bytes_each =
        params.groups * sizeof(Real) * (in.pixels() * run_ + out.pixels() * panels_ * kWidth);
    const int64_t round =
        ready ? in.batch : images_at_once(in.batch, bytes_each, thread_count() * (4 << 20));
    Staged<Real> input(in, 0, params.groups, inputs, round),
        output(out, 0, params.groups, outputs, round);
    for (int64_t first = 0; first < in.batch; first += round) {
      const int64_t images = std::min(round, in.batch - first);
      input.read(first, images);
      output.select(first, images);
      convolve(input, output, images);
      output.write_back();
    }
  }

 private:
  void pack() {
    const Map& weight = params.weight;
    parallel_for(params.groups * panels_, grain_for(points * slots * inputs * kWidth),
                 [&](int64_t begin, int64_t end) {
                   for (int64_t item = begin; item < end; ++item) {
                     const int64_t group = item / panels_, panel = item % panels_;
                     const int64_t first = group * outputs + panel * kWidth,
                                   count = std::min(kWidth, outputs - panel * kWidth);
                     const WeightBlock block{first * weight.image_size(), inputs,
                                             weight.channel_stride(),     count,
                                             weight.image_size(),         kWidth};
                     this->plans.template pack<Real>(
                         weight, block,
                         this->panel_in(&packed_[group * group_size_], panels_, panel, inputs));
                     read_bias(params, first, count, &bias_[item * kWidth]);
                   }
                 });
  }

  // Threads share out blocks of tiles, and panels of output channels too when tiles are few.
  void convolve(const Staged<Real>& input, const Staged<Real>& output, int64_t images) const {
    const int64_t count = images * this->tiles_per_image, threads = this->threads_for(images);
    const int64_t sample_pitch = odd_pitch<Real>(points * slots * run_);
    const int64_t most = this->tiles_per_block(sample_pitch + points * outputs);
    const int64_t sharers = ceil_div(threads, params.groups), full_blocks = ceil_div(count, most);
    const int64_t splits =
        full_blocks >= 2 * sharers ? 1 : std::min(panels_, ceil_div(sharers, full_blocks));
    const int64_t blocks = round_up(full_blocks, splits == 1 ? sharers : 1);
    const int64_t items = params.groups * splits * blocks;

    parallel_for(items, items / threads, [&](int64_t begin, int64_t end) {
      const int64_t widest = ceil_div(panels_, splits) * kWidth,
                    product_pitch = odd_pitch<Real>(points * widest);
      const Tiles<Real> tiles(this->plans, std::max(run_, widest));
      const Scratch<Real> samples(most * sample_pitch), products(most * product_pitch);
      TileBlock block(this->plans);
      for (int64_t item = begin; item < end; ++item) {
        const int64_t split = item / blocks % splits, group = item / blocks / splits;
        Shape::select(block, count, blocks, item % blocks);
        const int64_t left = cut(outputs, splits, split, kWidth);
        const int64_t width =
            round_up(cut(outputs, splits, split + 1, kWidth) - left, kLanes<Real>);
        for (int64_t t = 0; t < block.size(); ++t) {
          const Tile tile = block[t];
          tiles.gather(input.image(tile.image, group), input.pitch(), tile,
                       &samples[t * sample_pitch], run_);
        }
        for (int64_t point = 0; point < points; ++point) {
          multiply_point(
              &samples[point * slots * run_], sample_pitch, block,
              &packed_[group * group_size_ + (point * panels_ * kWidth + left) * slots * inputs],
              &products[point * width], product_pitch, width);
        }
        const Real* bias = params.bias ? &bias_[group * panels_ * kWidth + left] : nullptr;
        for (int64_t t = 0; t < block.size(); ++t) {
          const Tile tile = block[t];
          tiles.write_outputs(&products[t * product_pitch], width, tile, bias,
                              output.image(tile.image, group) + left, output.pitch());
        }
      }
    });
  }

  void multiply_point(const Real* samples, int64_t sample_pitch, const TileBlock& block,
                      const Real* weights, Real* products, int64_t product_pitch,
                      int64_t width) const {
    const int64_t slots_at_once = inputs < 48 ? kMaxDepth / inputs : 1;
    const int64_t depth = ceil_div(inputs, ceil_div(inputs, kMaxDepth));
    const int64_t panel_size = slots * inputs * kWidth;
    // The middle slot goes first and takes every row, so that all the products get written.
    const int64_t passes = ceil_div(slots, slots_at_once);
    for (int64_t pass = 0; pass < passes; ++pass) {
      const int64_t slot = (pass + passes / 2) % passes * slots_at_once;
      const int64_t segments = std::min(slots_at_once, slots - slot);
      const auto [first, rows] =
          pass > 0 && segments == 1 ? block.rows_of(slot) : TileBlock::Rows{0, block.size()};
      for (int64_t c = 0; c < inputs && rows > 0; c += depth) {
        const Real* panel = weights + (slot * inputs + c) * kWidth;
        for (int64_t left = 0; left < width; left += kWidth, panel += panel_size) {
          multiply<Real>({samples + first * sample_pitch + slot * run_ + c, sample_pitch, 1, run_,
                          panel, kWidth, products + first * product_pitch + left, product_pitch,
                          rows, width - left, std::min(depth, inputs - c), segments, pass + c > 0,
                          panel + panel_size});
        }
      }
    }
  }

  int64_t panels_, run_, group_size_;
  Scratch<Real> packed_;
  Zeros<Real> bias_;
};

template <typename Real>
class DenseBackward : DenseShape<Real> {
  using Shape = DenseShape<Real>;
  using Shape::inputs, Shape::outputs, Shape::params, Shape::points, Shape::slots, Shape::kWidth;
  // The weight's gradient is added up in stretches: one running sum would lose precision.
  static constexpr int kBlocksPerStretch = 64;

 public:
  explicit DenseBackward(const ConvParams& conv)
      : Shape(conv),
        panels_(ceil_div(inputs, kWidth)),
        block_size_(params.weight.pixels() * outputs * kWidth),
        needs_samples_(params.grad_weight.data || params.grad_field),
        needs_spread_(params.grad_input.data || params.grad_field) {}

  void run() {
    const int64_t threads = this->threads_for(params.input.batch), blocks = params.groups * panels_;
    share_out(ceil_div(threads, params.groups));
    const int64_t items = params.groups * channel_parts_ * image_parts_;
    const Scratch<Real> grad_taps(params.grad_weight.data ? image_parts_ * blocks * block_size_
                                                          : 0);
    const Zeros<double> grad_fields(2 * items);
    parallel_for(items, items / threads, [&](int64_t begin, int64_t end) {
      for (int64_t item = begin; item < end; ++item) {
        const int64_t images = item % image_parts_, channels = item / image_parts_ % channel_parts_;
        double grad_field[2] = {};
        run_part(item / image_parts_ / channel_parts_, channels, images,
                 params.grad_weight.data ? &grad_taps[images * blocks * block_size_] : nullptr,
                 params.grad_field ? grad_field : nullptr);
        std::copy_n(grad_field, 2, &grad_fields[2 * item]);
      }
    });
    write_gradients(params, grad_taps.data(), image_parts_, blocks, block_size_, grad_fields.data(),
                    items,
                    [&](int64_t block) { return weight_block(block / panels_, block % panels_); });
  }

 private:
  // Splitting channels repeats the work on the output's gradient; splitting images, that on the
  // weights. Both are counted here as if they were extra channels or tiles.
  void share_out(int64_t threads) {
    const int64_t batch = params.input.batch;
    int64_t best = INT64_MAX;
    for (int64_t parts = 1; parts <= std::min(threads, panels_); ++parts) {
      const int64_t images = std::min(batch, threads / parts);
      const int64_t time = (ceil_div(panels_, parts) * kWidth + 48) *
                           (ceil_div(batch, images) * this->tiles_per_image + 48);
      if (time < best) best = time, channel_parts_ = parts, image_parts_ = images;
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

  void run_part(int64_t group, int64_t channel_part, int64_t image_part, Real* grad_taps,
                double* grad_field) const {
    const int64_t left = cut(inputs, channel_parts_, channel_part, kWidth);
    const int64_t channels = cut(inputs, channel_parts_, channel_part + 1, kWidth) - left;
    const int64_t panels = ceil_div(channels, kWidth), first_panel = left / kWidth;
    const int64_t run = round_up(channels, kLanes<Real>),
                  grad_run = round_up(outputs, kLanes<Real>);
    const int64_t packed_size = points * panels * slots * outputs * kWidth;
    const Scratch<Real> packed(needs_spread_ ? packed_size : 0),
        grad_packed(needs_samples_ ? packed_size : 0);
    for (int64_t panel = 0; panel < panels && needs_spread_; ++panel) {
      this->plans.template pack<Real>(params.weight, weight_block(group, first_panel + panel),
                                      this->panel_in(packed.data(), panels, panel, outputs));
    }
    if (grad_taps) {
      grad_taps += (group * panels_ + first_panel) * block_size_;
      std::fill_n(grad_taps, panels * block_size_, Real(0));
    }
    // The products leave the lanes past the last channel alone.
    if (needs_samples_ && run % kWidth) std::fill_n(grad_packed.data(), packed_size, Real(0));
    int blocks_in_stretch = 0;
    const auto end_stretch = [&] {
      for (int64_t panel = 0; panel < panels && needs_samples_ && blocks_in_stretch > 0; ++panel) {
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
    Staged<Real> input(needs_samples_ ? params.input : Map{}, group * inputs + left, 1, channels,
                       round);
    Staged<Real> grad_input(params.grad_input, group * inputs + left, 1, channels, round);
    Staged<Real> grad_output(params.output, group * outputs, 1, outputs, round);

    const int64_t sample_pitch = odd_pitch<Real>(points * slots * run),
                  product_pitch = odd_pitch<Real>(points * grad_run);
    const int64_t most = this->tiles_per_block(sample_pitch + product_pitch);
    const Tiles<Real> tiles(this->plans, std::max(run, grad_run));
    const Scratch<Real> samples(most * sample_pitch), products(most * product_pitch);
    TileBlock block(this->plans);
    for (int64_t first_image = begin; first_image < end; first_image += round) {
      const int64_t images = std::min(round, end - first_image),
                    count = images * this->tiles_per_image;
      input.read(first_image, images);
      grad_output.read(first_image, images);
      grad_input.select(first_image, images);
      if (params.grad_input.data) grad_input.clear();
      const int64_t blocks = ceil_div(count, most);
      for (int64_t index = 0; index < blocks; ++index) {
        Shape::select(block, count, blocks, index);
        for (int64_t t = 0; t < block.size(); ++t) {
          const Tile tile = block[t];
          tiles.read_output_gradient(grad_output.image(tile.image), grad_output.pitch(), tile,
                                     &products[t * product_pitch], grad_run);
          if (needs_samples_)
            tiles.gather(input.image(tile.image), input.pitch(), tile, &samples[t * sample_pitch],
                         run);
        }
        for (int64_t part = 0; part < points * panels * slots; ++part) {
          const int64_t point = part / slots / panels, column = part / slots % panels * kWidth,
                        offset = part * outputs * kWidth;
          const auto [first, size] = block.rows_of(part % slots);
          multiply_panel(
              &products[first * product_pitch + point * grad_run], product_pitch, size,
              &samples[first * sample_pitch + (point * slots + part % slots) * run + column],
              sample_pitch, run - column, needs_spread_ ? &packed[offset] : nullptr,
              needs_samples_ ? &grad_packed[offset] : nullptr, blocks_in_stretch > 0);
        }
        for (int64_t t = 0; t < block.size() && needs_spread_; ++t) {
          const Tile tile = block[t];
          tiles.scatter(&samples[t * sample_pitch], run, tile,
                        params.grad_input.data ? grad_input.image(tile.image) : nullptr,
                        grad_input.pitch(), grad_field ? input.image(tile.image) : nullptr,
                        input.pitch(), grad_field);
        }
        if (++blocks_in_stretch == kBlocksPerStretch) end_stretch();
      }
      grad_input.write_back();
    }
    end_stretch();
  }

  // The weights' gradient from a panel of the samples, then the samples' gradient in their place.
  void multiply_panel(const Real* products, int64_t product_pitch, int64_t tiles, Real* samples,
                      int64_t sample_pitch, int64_t width, const Real* weights, Real* grad_weights,
                      bool accumulate) const {
    if (grad_weights) {
      multiply<Real>({products, 1, product_pitch, 0, samples, sample_pitch, grad_weights, kWidth,
                      outputs, width, tiles, 1, accumulate, nullptr});
    }
    const int64_t depth = ceil_div(outputs, ceil_div(outputs, kMaxDepth));
    for (int64_t o = 0; weights && o < outputs; o += depth) {
      const int64_t deep = std::min(depth, outputs - o);
      multiply<Real>({products + o, product_pitch, 1, 0, weights + o * kWidth, kWidth, samples,
                      sample_pitch, tiles, width, deep, 1, o > 0, weights + (o + deep) * kWidth});
    }
  }

  int64_t panels_, block_size_;
  bool needs_samples_, needs_spread_;
  int64_t channel_parts_ = 1, image_parts_ = 1;
};

}  // namespace fracconv::FRACCONV_ISA
