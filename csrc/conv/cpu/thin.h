// The thin kernel, for the few input channels of a network's first layer.
//
// They would fill little of a vector, so here a vector holds neighbouring pixels. Each row of the
// output gets a line of samples for every slot and channel, and one matrix product sums over them.
// It has no gradient for the input, which a first layer does not need.
#pragma once

#include "conv/cpu/costs.h"
#include "conv/cpu/weights.h"

namespace fracconv::FRACCONV_ISA {

// The input's latest rows. Each channel of a row is dealt out into as many lines as the stride, so
// that the pixels which one slot reads are adjacent. Lines have zeros on both sides.
template <typename Real>
class LineRing {
 public:
  LineRing(const Map& map, const Plans& plans)
      : map_(map),
        stride_(plans.x.stride),
        margin_(plans.x.reach() / stride_ + 1),
        line_size_(round_up(plans.x.outputs + 2 * margin_ + kLanes<Real>, kLanes<Real>)),
        held_(std::min<int64_t>(2 * plans.y.reach() + 1, map.height), -1),
        lines_(held_.size() * map.channels * stride_ * line_size_) {}

  int64_t channel_pitch() const { return stride_ * line_size_; }
  // From the start of a row to what the first output reads at this offset.
  int64_t place_of(int64_t offset) const {
    const int64_t shifted = offset + margin_ * stride_;
    return shifted % stride_ * line_size_ + shifted / stride_;
  }

  const Real* row(int64_t image, int64_t y) {
    const int64_t place = y % held_.size(), number = image * map_.height + y;
    Real* lines = &lines_[place * map_.channels * channel_pitch()];
    if (std::exchange(held_[place], number) != number) read(image, y, lines + margin_);
    return lines;
  }

 private:
  void read(int64_t image, int64_t y, Real* line) const {
    const int64_t step = stride_ * map_.pixel_stride();
    with_real_dtype<Real>(map_.dtype, [&](auto element) {
      for (int64_t c = 0; c < map_.channels; ++c) {
        for (int64_t x = 0; x < stride_; ++x, line += line_size_) {
          const auto* first =
              map_.as<decltype(element)>() + map_.index(image, c, y * map_.width + x);
          const int64_t count = ceil_div(map_.width - x, stride_);
          if (step == 1) {
            each_vector<Real>(
                count, [&](int64_t i, auto part) { store(line + i, load(first + i, part)); });
          } else {
#pragma GCC unroll 4
            for (int64_t i = 0; i < count; ++i) line[i] = widen(first[i * step]);
          }
        }
      }
    });
  }

  const Map& map_;
  int64_t stride_, margin_, line_size_;
  std::vector<int64_t> held_;  // For each place in the ring, its row, counted through all images.
  Zeros<Real> lines_;
};

template <typename Real>
class Thin {
  static constexpr int64_t kPixelsAtOnce = 128, kLinePitch = kPixelsAtOnce + 64 / sizeof(Real);

 public:
  static bool serves(const ConvParams& params) {
    constexpr int64_t kMostInputs = 8, kMostSamples = 400;
    return params.groups == 1 && !params.grad_input.data && params.input.channels <= kMostInputs &&
           params.weight.image_size() <= kMostSamples;
  }

  explicit Thin(const ConvParams& params)
      : params_(params),
        plans_{.y = plan_along(0), .x = plan_along(1)},
        slice_(whole_weight<Real>(params.weight)),
        depth_(plans_.slots() * params.input.channels),
        in_place_(
            Staged<Real>::works_in_place(params.output, params.output.channels, /*sums=*/true)),
        cost_(thin_cost<Real>(params, depth_)) {}

  double cost() const { return cost_; }

  void forward() const {
    // The bias is the weight of one more sample, which is always 1.
    const Zeros<Real> weights((depth_ + 1) * slice_.pitch);
    pack_weights<Real>(plans_, params_.weight, slice_,
                       sample_finder(plans_, slice_, weights.data()));
    read_bias(params_, {0, slice_.columns}, &weights[depth_ * slice_.pitch]);
    rows().run([&](const Grid::Cell& cell) {
      each_piece_of(cell[0], [&](const Piece& piece) {
        for (int64_t o = 0; o < slice_.columns; o += kPanel<Real>) {
          multiply<Real>({.a = {.data = piece.samples, .row_step = 1, .depth_step = kLinePitch},
                          .b = {.data = &weights[o], .depth_step = slice_.pitch},
                          .c = {.data = piece.outputs + o, .row_step = piece.output_pitch},
                          .rows = piece.count,
                          .width = slice_.columns - o,
                          .depth = depth_ + (params_.bias != nullptr),
                          .accumulate = false});
        }
        copy_outputs<false>(piece);
      });
    });
  }

  void backward() const {
    constexpr int kPiecesPerSum = 256;  // One running sum would lose precision.
    const int64_t size = depth_ * slice_.pitch;
    const Grid grid = rows();
    const Zeros<Real> totals(grid.size() * size);
    grid.run([&](const Grid::Cell& cell) {
      const Zeros<Real> sums(size);
      Real* total = &totals[cell.place[0] * size];
      int summed = 0;
      each_piece_of(cell[0], [&](const Piece& piece) {
        copy_outputs<true>(piece);
        for (int64_t o = 0; o < slice_.columns; o += kPanel<Real>) {
          multiply<Real>({.a = {.data = piece.samples, .row_step = kLinePitch, .depth_step = 1},
                          .b = {.data = piece.outputs + o, .depth_step = piece.output_pitch},
                          .c = {.data = &sums[o], .row_step = slice_.pitch},
                          .rows = depth_,
                          .width = slice_.columns - o,
                          .depth = piece.count,
                          .accumulate = summed > 0});
        }
        if (++summed == kPiecesPerSum) add_to(total, sums.data(), size), summed = 0;
      });
      if (summed > 0) add_to(total, sums.data(), size);
    });
    for (int64_t part = 1; part < grid.size(); ++part)
      add_to(totals.data(), &totals[part * size], size);
    write_field_gradient(params_, write_unpacked_gradient(plans_, params_, slice_, totals.data()));
  }

 private:
  // Up to kPixelsAtOnce outputs of one row.
  struct Piece {
    int64_t image, first, count;
    const Real* samples;  // (slot, channel, pixel)
    Real* outputs;        // Or their gradient: (pixel, channel)
    int64_t output_pitch;
  };

  // The field's gradient comes from the folded weights'. Otherwise it takes the fewest slots.
  AxisPlan plan_along(int axis) const {
    auto plans = candidate_plans(params_.geometry, axis, params_.grad_field, /*most_points=*/1);
    return std::move(params_.grad_field ? plans.front() : plans.back());
  }

  Grid rows() const {
    return Grid(threads_for(cost_), {params_.output.batch * params_.output.height});
  }

  template <bool kReads>
  void copy_outputs(const Piece& piece) const {
    if (in_place_) return;
    copy_pixels<kReads>(params_.output, piece.image, {piece.first, piece.count},
                        {0, slice_.columns}, piece.outputs, piece.output_pitch);
  }

  // Rows are counted through all the images.
  template <typename Body>
  void each_piece_of(IndexRange rows, Body body) const {
    const Map &input = params_.input, &output = params_.output;
    LineRing<Real> ring(input, plans_);
    const Scratch<Real> samples((depth_ + 1) * kLinePitch);
    const Scratch<Real> outputs(in_place_ ? 0 : kPixelsAtOnce * slice_.pitch);
    std::fill_n(&samples[depth_ * kLinePitch], kLinePitch, Real(1));
    std::vector<std::array<int64_t, 2>> places;
    for (const auto& read : plans_.x.reads)
      places.push_back({ring.place_of(read.offset[0]), ring.place_of(read.offset[1])});

    const auto gather = [&](int64_t image, int64_t y, IndexRange pixels) {
      Real* line = samples.data();
      for (const Tap<double>& down : plans_.y.reads) {
        const Real* lines[2] = {};
        for (int end = 0; end < 2; ++end) {
          const int64_t source = y * plans_.y.stride + down.offset[end];
          if (down.uses(end, false) && source >= 0 && source < input.height)
            lines[end] = ring.row(image, source) + pixels.first;
        }
        for (int slot = 0; slot < plans_.x.slots(); ++slot) {
          const Tap<double>& across = plans_.x.reads[slot];
          Term<Real> terms[4];
          int count = 0;
          for (int i = 0; i < 2; ++i) {
            for (int j = 0; j < 2 && lines[i] && across.uses(j, false); ++j)
              terms[count++] = {lines[i] + places[slot][j],
                                Real(down.weight(i) * across.weight(j))};
          }
          for (int64_t c = 0; c < input.channels; ++c, line += kLinePitch) {
            combine(line, round_up(pixels.count, kLanes<Real>), terms, count);
            for (int i = 0; i < count; ++i) terms[i].source += ring.channel_pitch();
          }
        }
      }
    };
    for (int64_t row = rows.first; row < rows.end(); ++row) {
      const int64_t image = row / output.height, y = row % output.height;
      each_piece({0, output.width}, kPixelsAtOnce, [&](IndexRange pixels) {
        gather(image, y, pixels);
        const int64_t first = y * output.width + pixels.first;
        body(Piece{.image = image,
                   .first = first,
                   .count = pixels.count,
                   .samples = samples.data(),
                   .outputs = in_place_ ? output.as<Real>() + output.index(image, 0, first)
                                        : outputs.data(),
                   .output_pitch = in_place_ ? output.channels : slice_.pitch});
      });
    }
  }

  const ConvParams& params_;
  Plans plans_;
  WeightSlice slice_;
  int64_t depth_;  // The samples of one output.
  bool in_place_;
  double cost_;
};

}  // namespace fracconv::FRACCONV_ISA
