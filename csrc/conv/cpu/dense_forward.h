// The forward pass of cpu/dense.h.
#pragma once

#include <numeric>

#include "conv/cpu/dense.h"

namespace fracconv::FRACCONV_ISA {

template <typename Real>
class DenseForward : DenseShape<Real> {
  using Shape = DenseShape<Real>;
  using Shape::inputs, Shape::outputs, Shape::params, Shape::points, Shape::slots, Shape::kWidth;

 public:
  explicit DenseForward(Shape shape)
      : Shape(std::move(shape)),
        panels_(ceil_div(outputs, kWidth)),
        run_(round_up(inputs, kLanes<Real>)),
        output_run_(round_up(outputs, kLanes<Real>)),
        group_size_(points * panels_ * slots * inputs * kWidth),
        packed_(params.groups * group_size_),
        bias_(params.groups * output_run_) {}

  // False if the outputs are not accurate enough: see cancellation.h.
  bool run() {
    pack();
    const Map &in = params.input, &out = params.output;
    const bool ready = Staged<Real>::is_ready(in, inputs) && Staged<Real>::is_ready(out, outputs);
    const int64_t bytes_each =
        params.groups * sizeof(Real) * (in.pixels() * run_ + out.pixels() * output_run_);
    const int64_t round =
        ready ? in.batch : images_at_once(in.batch, bytes_each, thread_count() * (4 << 20));
    Staged<Real> input(in, 0, params.groups, inputs, round),
        output(out, 0, params.groups, outputs, round);
    Cancellation found;
    for (int64_t first = 0; first < in.batch; first += round) {
      const int64_t images = std::min(round, in.batch - first);
      input.read(first, images);
      output.select(first, images);
      found += convolve(input, output, images);
      output.write_back();
    }
    return this->is_accurate(found);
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
                     read_bias(params, first, count, &bias_[group * output_run_ + panel * kWidth]);
                   }
                 });
  }

  // Threads share out blocks of tiles, and panels of output channels too when tiles are few. Narrow
  // groups go in bundles, whose channels are gathered and written together.
  Cancellation convolve(const Staged<Real>& input, const Staged<Real>& output,
                        int64_t images) const {
    const int64_t count = images * this->tiles_per_image, threads = this->threads_for(images);
    const int64_t bundle = panels_ > 1 ? 1 : std::clamp<int64_t>(128 / run_, 1, params.groups),
                  bundles = ceil_div(params.groups, bundle);
    const int64_t sample_pitch = odd_pitch<Real>(points * slots * bundle * run_);
    const int64_t most = this->tiles_per_block(sample_pitch + points * bundle * outputs);
    const int64_t sharers = threads / std::gcd(threads, bundles),
                  full_blocks = ceil_div(count, most);
    const int64_t splits =
        full_blocks >= 2 * sharers ? 1 : std::min(panels_, ceil_div(sharers, full_blocks));
    const int64_t blocks = round_up(full_blocks, splits == 1 ? sharers : 1);
    const int64_t items = bundles * splits * blocks;

    std::vector<Cancellation> found(items);
    parallel_for(items, items / threads, [&](int64_t begin, int64_t end) {
      const int64_t widest = std::min(ceil_div(panels_, splits) * kWidth, output_run_),
                    product_pitch = odd_pitch<Real>(points * bundle * widest);
      const Scratch<Real> samples(most * sample_pitch), products(most * product_pitch);
      TileBlock block(this->plans);
      const Tiles<Real> tiles(this->plans, block, bundle * run_);
      for (int64_t item = begin; item < end; ++item) {
        const int64_t split = item / blocks % splits, first = item / blocks / splits * bundle;
        const int64_t groups = std::min(bundle, params.groups - first);
        Shape::select(block, count, blocks, item % blocks);
        const int64_t left = cut(output_run_, splits, split, kWidth);
        const int64_t width = cut(output_run_, splits, split + 1, kWidth) - left;
        const Runs<Real> in{samples.data(), sample_pitch, groups * run_},
            out{products.data(), product_pitch, groups * width};
        tiles.gather(input.images(first), in);
        for (int64_t point = 0; point < points; ++point) {
          const Real* weights = &packed_[(point * panels_ * kWidth + left) * slots * inputs];
          for (int64_t group = 0; group < groups; ++group) {
            multiply_point(in.from(point * slots).data + group * run_, sample_pitch, in.length,
                           block, weights + (first + group) * group_size_,
                           out.from(point).data + group * width, product_pitch, width);
          }
        }
        found[item] = tiles.write_outputs(out, &bias_[first * output_run_ + left],
                                          output.images(first, left));
      }
    });
    for (int64_t item = 1; item < items; ++item) found[0] += found[item];
    return found[0];
  }

  void multiply_point(const Real* samples, int64_t sample_pitch, int64_t slot_pitch,
                      const TileBlock& block, const Real* weights, Real* products,
                      int64_t product_pitch, int64_t width) const {
    const int64_t slots_at_once = inputs < 48 ? this->max_depth() / inputs : 1;
    const int64_t depth = ceil_div(inputs, ceil_div(inputs, this->max_depth()));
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
          this->multiply({samples + first * sample_pitch + slot * slot_pitch + c, sample_pitch, 1,
                          slot_pitch, panel, kWidth, products + first * product_pitch + left,
                          product_pitch, rows, width - left, std::min(depth, inputs - c), segments,
                          pass + c > 0, panel + panel_size});
        }
      }
    }
  }

  int64_t panels_, run_, output_run_, group_size_;
  Scratch<Real> packed_;
  Zeros<Real> bias_;
};

}  // namespace fracconv::FRACCONV_ISA
