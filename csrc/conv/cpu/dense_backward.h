// The dense kernel's backward pass: the forward steps, transposed and in reverse.
//
// No two threads add to the same number at once, and their parts are summed in a fixed order, so
// the bits repeat.
#pragma once

#include "conv/cpu/dense.h"

namespace fracconv::FRACCONV_ISA {

template <typename Real>
class DenseBackward : DensePass<Real> {
  using Pass = DensePass<Real>;
  using Pass::inputs, Pass::outputs, Pass::padded_inputs, Pass::padded_outputs;
  using Pass::layout, Pass::params, Pass::plans, Pass::shares_blocks, Pass::threads;
  using typename Pass::Block, typename Pass::Workspace;
  using Panel = typename WeightLayout<Real>::Panel;

 public:
  DenseBackward(const ConvParams& conv, DenseChoice<Real> choice)
      : Pass(conv, choice, /*backward=*/true,
             conv.grad_input.data ? choice.plans.conflict_distance() : 0),
        // The field's gradient comes with the samples' along an axis that interpolates, and with
        // the packed weights' along any other.
        for_weights_(conv.grad_weight.data ||
                     (conv.grad_field && !(plans.y.interpolates && plans.x.interpolates))),
        for_samples_(conv.grad_input.data ||
                     (conv.grad_field && (plans.y.interpolates || plans.x.interpolates))),
        tiles_at_once_(this->images_at_once * plans.tiles_per_image()),
        lanes_(shares_blocks
                   ? weight_grid(threads, params.groups, first_block(), INT64_MAX).parts(2)
                   : this->lanes_for(tiles_at_once_).parts(1)),
        copies_(shares_blocks ? lanes_ : 1),
        writes_at_once_(copies_ == 1 && unpacks_once()),
        weights_(layout, for_samples_ && !shares_blocks, this->in_pairs, threads),
        sums_(for_weights_ && !shares_blocks ? lanes_ * layout.size(plans.samples()) : 0),
        grad_taps_(conv.grad_weight.data && !writes_at_once_ ? copies_ * layout.size(taps()) : 0) {}

  // False if the gradients are not accurate enough: see cancellation.h.
  bool run() {
    Staged<Real> input =
        this->staged(for_weights_ || params.grad_field ? params.input : Map{}, inputs);
    Staged<Real> grad_input = this->staged(params.grad_input, inputs, /*sums=*/true);
    Staged<Real> grad_output = this->staged(params.output, outputs);
    if (sums_.data()) clear(sums_.data(), lanes_ * layout.size(plans.samples()), threads);
    if (grad_taps_.data()) clear(grad_taps_.data(), copies_ * layout.size(taps()), threads);

    Gradients found;
    int64_t tiles_summed = 0;
    each_piece({0, params.input.batch}, this->images_at_once, [&](IndexRange images) {
      input.read(images);
      grad_output.read(images);
      grad_input.select(images);
      grad_input.clear();
      const int64_t all = images.count * plans.tiles_per_image();
      each_piece({0, all}, piece_size(all, tiles_per_sum()), [&](IndexRange tiles) {
        if (tiles_summed + tiles.count > tiles_per_sum()) found += unpack_sums(), tiles_summed = 0;
        tiles_summed += tiles.count;
        found += this->sum_over_blocks(tiles, lanes_, [&](const Block& block) {
          const int64_t group = block.groups.first;
          const Workspace work(*this, block);
          Gradients own;
          const auto read_grads = [&](Format pairs) {
            work.steps.read_output_gradient(grad_output.images(group),
                                            work.products.fresh(this->summed_over(pairs)));
          };
          if (for_weights_) {
            read_grads(Format::tile_pairs);
            work.steps.gather(input.images(group),
                              work.samples.fresh(this->summed_over(Format::tile_pairs)),
                              /*by_panels=*/true);
            own += multiply_for_weights(block, work);
          }
          if (!for_samples_) return own;
          if (this->in_pairs || !for_weights_) read_grads(Format::channel_pairs);
          multiply_for_samples(block, work);
          const auto grad_samples = work.samples.as(Format::whole);
          if (params.grad_input.data)
            own.of_input += work.steps.scatter(grad_samples, grad_input.images(group));
          if (params.grad_field && (plans.y.interpolates || plans.x.interpolates))
            own.field += work.steps.field_gradient(input.images(group), grad_samples);
          return own;
        });
      });
      grad_input.write_back();
    });
    found += unpack_sums();
    if (grad_taps_.data()) write_weight_gradient();
    write_field_gradient(params, found);
    return this->is_accurate(found.of_input) && this->is_accurate(found.of_weight) &&
           this->is_accurate(found.field.cancellation[0]) &&
           this->is_accurate(found.field.cancellation[1]);
  }

 private:
  int64_t taps() const { return params.weight.pixels(); }
  int64_t first_block() const { return piece_size(tiles_at_once_, this->tiles_per_block()); }
  // One running sum over a large batch would lose precision, and Winograd's method magnifies that.
  // But a sum that ends within the staged images hands threads pixels that another has in cache.
  int64_t tiles_per_sum() const {
    const int64_t blocks = plans.points() > kShortPoints ? 24 : plans.uses_winograd() ? 64 : 256;
    return shares_blocks ? INT64_MAX / 2 : lanes_ * blocks * this->tiles_per_block();
  }
  bool unpacks_once() const {
    return params.input.batch * plans.tiles_per_image() <=
           (shares_blocks ? std::min(tiles_at_once_, this->tiles_per_block()) : tiles_per_sum());
  }

  // By panels, by output channels and by tiles. Each part of the tiles unpacks on its own.
  Grid weight_grid(int64_t sharing, int64_t groups, int64_t tiles, int64_t most_lanes) const {
    return Grid(sharing, {groups * layout.group_panels},
                {.total = outputs, .unit = kRegisterRows, .overhead = 6},
                {.total = tiles, .unit = this->per_word, .overhead = 24, .most_parts = most_lanes});
  }

  // The packed weights' gradient: added to the lane's sums, or in a shared block unpacked at once.
  Gradients multiply_for_weights(const Block& block, const Workspace& work) const {
    const Grid grid = weight_grid(block.threads, block.groups.count, block.tiles.count, lanes_);
    return grid.sum([&](const Grid::Cell& cell) {
      constexpr int64_t kRowsAtOnce = 6 * kRegisterRows;  // Their matrices stay in L2.
      const Scratch<Real> own(shares_blocks ? plans.samples() * kRowsAtOnce * kPanel<Real> : 0);
      Gradients found;
      const IndexRange panels = cell[0].shifted(block.groups.first * layout.group_panels);
      for (int64_t index = panels.first; index < panels.end(); ++index) {
        const Panel panel = layout.panel(index);
        layout.each_slice(cell[1], [&](IndexRange whole, IndexRange wanted) {
          each_piece(wanted, shares_blocks ? kRowsAtOnce : whole.count, [&](IndexRange rows) {
            Real* target = shares_blocks ? own.data() : sums_at(block.lane, panel, whole, rows);
            multiply_slice(block, work, panel, rows, cell[2], target);
            if (shares_blocks)
              found += unpack(panel, whole, rows, target, rows.count, cell.place[2]);
          });
        });
      }
      return found;
    });
  }

  void multiply_slice(const Block& block, const Workspace& work, Panel panel, IndexRange rows,
                      IndexRange tiles, Real* target) const {
    const int64_t group = panel.group - block.groups.first;
    const Format format = this->summed_over(Format::tile_pairs);
    const auto samples =
        work.samples.as(format).from(0, group * padded_inputs + panel.first_column);
    const auto grads = work.products.as(format).from(0, group * padded_outputs + rows.first);
    const int64_t per_word = this->per_word;
    for (int64_t i = 0; i < plans.y.samples(); ++i) {
      each_along_x(work, i, tiles, [&](int64_t point, int64_t slot, IndexRange on_map) {
        // Where the range ends within a pair, the other tile's samples are zeros.
        const int64_t depth =
            on_map.count ? ceil_div(on_map.end(), per_word) - on_map.first / per_word : 0;
        // A product's depth is limited so that its samples stay in L1.
        const int64_t most = piece_size(std::max<int64_t>(depth, 1), kMaxDepth * 4 / 3);
        int64_t done = 0;
        do {
          const int64_t first = on_map.first + done * per_word;
          this->multiply(
              {.a = {.data = grads.at(first, point), .row_step = 1, .depth_step = grads.tile_pitch},
               .b = {.data = samples.at(first, point, slot), .depth_step = samples.tile_pitch},
               .c = {.data = target, .row_step = panel.width},
               .rows = rows.count,
               .width = panel.width,
               .depth = std::min(most, depth - done),
               .accumulate = !shares_blocks || done > 0});
        } while ((done += most) < depth);
        target += rows.count * panel.width;
      });
    }
  }

  // Overwrites the samples with their own gradient.
  void multiply_for_samples(const Block& block, const Workspace& work) const {
    this->each_panel(block, plans.y.samples(), [&](Panel panel, IndexRange ys, IndexRange tiles) {
      const int64_t group = panel.group - block.groups.first;
      const auto samples =
          work.samples.as(Format::whole).from(0, group * padded_inputs + panel.first_column);
      const auto grads = work.products.as(this->summed_over(Format::channel_pairs))
                             .from(0, group * padded_outputs);
      weights_.each_row(panel, ys, [&](IndexRange rows, int64_t i, const Real* matrices) {
        const int64_t depth = ceil_div(rows.count, this->per_word);
        each_along_x(work, i, tiles, [&](int64_t point, int64_t slot, IndexRange on_map) {
          const Real* weights = matrices;
          matrices += depth * panel.width;
          this->multiply(
              {.a = {.data = grads.from(0, rows.first).at(on_map.first, point),
                     .row_step = grads.tile_pitch,
                     .depth_step = 1},
               .b = {.data = weights, .depth_step = panel.width},
               .c = {.data = samples.at(on_map.first, point, slot), .row_step = samples.tile_pitch},
               .rows = on_map.count,
               .width = panel.width,
               .depth = depth,
               .accumulate = rows.first > 0,
               .next_b = matrices,
               .fetches_a = plans.uses_winograd()});
        });
      });
    });
  }

  // With sample i along y, calls `body(point, slot, tiles on the map)` for each sample along x.
  template <typename Body>
  void each_along_x(const Workspace& work, int64_t i, IndexRange tiles, Body body) const {
    const int64_t y_point = plans.y.point_of(i), y_slot = plans.y.slot_of(i);
    for (int64_t x_point = 0; x_point < plans.x.points(); ++x_point) {
      for (int64_t x_slot = 0; x_slot < plans.x.slots(); ++x_slot) {
        body(plans.point_at(y_point, x_point), plans.slot_at(y_slot, x_slot),
             overlap(tiles, work.tiles.on_map(y_slot, x_slot)));
      }
    }
  }

  Real* sums_at(int64_t lane, Panel panel, IndexRange whole, IndexRange rows) const {
    const int64_t samples = plans.samples();
    return &sums_[lane * layout.size(samples) + layout.index(panel, whole, rows.first, samples)];
  }
  Real* grad_taps_at(int64_t copy, Panel panel, IndexRange whole, IndexRange rows) const {
    return &grad_taps_[copy * layout.size(taps()) + layout.index(panel, whole, rows.first, taps())];
  }

  // From the gradient of some rows of the slice `whole`, whose matrices are `spacing` rows apart.
  Gradients unpack(Panel panel, IndexRange whole, IndexRange rows, Real* packed, int64_t spacing,
                   int64_t copy) const {
    const WeightSlice slice = layout.slice(panel, rows);
    const auto take = [&](Real* grad) {
      if (!params.grad_weight.data) return;
      if (writes_at_once_) return slice.write(params.grad_weight, grad);
      for (int64_t tap = 0; tap < taps(); ++tap) {
        add_to(grad_taps_at(copy, panel, whole, rows) + tap * whole.count * panel.width,
               grad + tap * slice.matrix_size(), slice.matrix_size());
      }
    };
    return unpack_gradient<Real>(plans, params, slice,
                                 layout.sample_finder(packed, spacing * panel.width), take);
  }

  // The sum of `body(panel, a slice's rows, some of them)` over the whole weight.
  template <typename Body>
  Gradients sum_over_weight(Body body) const {
    return Grid(threads, {layout.panels()}, {outputs}).sum([&](const Grid::Cell& cell) {
      Gradients found;
      for (int64_t index = cell[0].first; index < cell[0].end(); ++index) {
        layout.each_slice(cell[1], [&](IndexRange whole, IndexRange rows) {
          found += body(layout.panel(index), whole, rows);
        });
      }
      return found;
    });
  }

  // Leaves the sums at zero.
  Gradients unpack_sums() const {
    if (!sums_.data()) return {};
    return sum_over_weight([&](Panel panel, IndexRange whole, IndexRange rows) {
      const int64_t size = rows.count * panel.width, step = whole.count * panel.width;
      Real* total = sums_at(0, panel, whole, rows);
      const auto each_matrix = [&](auto body) {
        for (int64_t sample = 0; sample < plans.samples(); ++sample) body(sample * step);
      };
      for (int64_t lane = 1; lane < lanes_; ++lane) {
        each_matrix([&, other = sums_at(lane, panel, whole, rows)](int64_t start) {
          add_to(total + start, other + start, size);
          if (!writes_at_once_) std::fill_n(other + start, size, Real(0));
        });
      }
      const Gradients found = unpack(panel, whole, rows, total, whole.count, 0);
      if (!writes_at_once_)
        each_matrix([&](int64_t start) { std::fill_n(total + start, size, Real(0)); });
      return found;
    });
  }

  void write_weight_gradient() const {
    sum_over_weight([&](Panel panel, IndexRange whole, IndexRange rows) {
      const WeightSlice slice = layout.slice(panel, rows);
      const Zeros<Real> total(taps() * slice.matrix_size());
      for (int64_t copy = 0; copy < copies_; ++copy) {
        for (int64_t tap = 0; tap < taps(); ++tap) {
          add_to(&total[tap * slice.matrix_size()],
                 grad_taps_at(copy, panel, whole, rows) + tap * whole.count * panel.width,
                 slice.matrix_size());
        }
      }
      slice.write(params.grad_weight, total.data());
      return Gradients{};
    });
  }

  const bool for_weights_, for_samples_;  // Which of the two kinds of matrix product are needed.
  const int64_t tiles_at_once_;           // Of the staged images.
  const int64_t lanes_;                   // Parts of the tiles, each with a gradient of its own.
  const int64_t copies_;                  // In grad_taps_.
  const bool writes_at_once_;             // Whether one unpacking gives the weight's gradient.
  const PackedWeights<Real> weights_;
  const Scratch<Real> sums_;       // Each lane's gradient of the packed weights.
  const Scratch<Real> grad_taps_;  // What has been unpacked so far.
};

}  // namespace fracconv::FRACCONV_ISA
