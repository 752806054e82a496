// Convolution with a channel sum, on the CPU: transform each axis, multiply, transform back.
//
// A thread gathers a cache-sized block of tiles, multiplies it by the packed weights at each
// Winograd point, and writes the outputs. That is the taps' work at any field, halved by each axis
// that takes Winograd's route, with no full-size column buffer.
#pragma once

#include "conv/cpu/pairs.h"
#include "conv/cpu/tiles.h"

namespace fracconv::FRACCONV_ISA {

template <typename Real>
struct DenseShape {
  static constexpr int64_t kWidth = kPanel<Real>;
  const ConvParams& params;
  int64_t inputs, outputs;  // Channels in a group.
  Plans plans;
  bool in_pairs = false;
  double cycles = INFINITY;  // An estimate for one pass.
  int64_t points, slots, tiles_per_image;

  DenseShape(const ConvParams& conv, bool allow_winograd)
      : params(conv), inputs(conv.weight.channels), outputs(conv.weight.batch / conv.groups) {
    auto along_y = candidate_plans(conv.geometry, 0, conv.grad_field),
         along_x = candidate_plans(conv.geometry, 1, conv.grad_field);
    const bool can_pair =
        conv.input.dtype == DType::bfloat16 && has_fast_pairs() && std::min(inputs, outputs) >= 16;
    AxisPlan *best_y = &along_y[0], *best_x = &along_x[0];
    for (AxisPlan& y : along_y) {
      for (AxisPlan& x : along_x) {
        if (!allow_winograd && (y.winograd || x.winograd)) continue;
        // Winograd on one axis doubles the error of rounding to bfloat16. On two it is too much.
        const bool pairs = can_pair && !(y.winograd && x.winograd);
        if (const double cost = cycles_for(y, x, pairs); cost < cycles)
          cycles = cost, in_pairs = pairs, best_y = &y, best_x = &x;
      }
    }
    plans = {std::move(*best_y), std::move(*best_x)};
    points = plans.points(), slots = plans.slots();
    tiles_per_image = int64_t{plans.y.tiles()} * plans.x.tiles();
  }

  // In units of one vector multiply-add. The constants are estimates from profiles on Zen 4.
  double cycles_for(const AxisPlan& y, const AxisPlan& x, bool pairs) const {
    const double tiles = double(params.input.batch) * y.tiles() * x.tiles();
    const double each = y.points() * x.points(), samples = each * y.slots() * x.slots();
    const double reads = ceil_div(inputs, kLanes<Real>), writes = ceil_div(outputs, kLanes<Real>);
    const double products = inputs * (writes + 0.3) * (pairs ? 0.58 : 1) * x.coverage();
    const double gathering = (4 + 3 * reads) * (1 + 0.7 * (y.interpolates + x.interpolates));
    const double packing = (y.mixing.is_identity() && x.mixing.is_identity() ? 10.0 : 20.0) *
                           inputs * round_up(outputs, kWidth) / kLanes<Real>;
    return params.groups *
           (samples * (tiles * (products + gathering) + packing) + tiles * each * (8 + 5 * writes));
  }

  bool is_accurate(const Cancellation& found) const {
    return !plans.uses_winograd() || found.is_within(allowed_growth(params.input.dtype, in_pairs));
  }

  int64_t max_depth() const { return in_pairs ? 2 * kMaxDepth : kMaxDepth; }
  void multiply(const Product<Real>& product) const {
    in_pairs ? multiply_in_pairs(product) : FRACCONV_ISA::multiply(product);
  }

  // Packed weights are (point, panel, slot, row, lane), the order in which they are multiplied.
  auto panel_in(Real* packed, int64_t panels, int64_t panel, int64_t rows) const {
    return [=, this](int64_t i, int64_t j) {
      const int along_y = plans.y.points(), along_x = plans.x.points();
      const int64_t point = i % along_y * along_x + j % along_x,
                    slot = i / along_y * plans.x.slots() + j / along_x;
      return packed + ((point * panels + panel) * slots + slot) * rows * kWidth;
    };
  }

  // Enough tiles to pay for streaming the weights past them, and no more: they should stay in
  // cache.
  int64_t tiles_per_block(int64_t numbers_each) const {
    const int64_t weights = points * slots * inputs * outputs * sizeof(Real);
    const int64_t budget = std::clamp<int64_t>(2 * weights, 256 << 10, 4 << 20);
    const int64_t fitting = budget / (numbers_each * int64_t{sizeof(Real)});
    return std::clamp<int64_t>(fitting / kTileRows * kTileRows, 4 * kTileRows,
                               TileBlock::kMostTiles);
  }
  // Of `parts` near-equal blocks of `count` tiles.
  static void select(TileBlock& block, int64_t count, int64_t parts, int64_t index) {
    const int64_t first = cut(count, parts, index, kTileRows);
    block.select(first, cut(count, parts, index + 1, kTileRows) - first);
  }
  // Fewer threads than torch has, if the work would not pay for waking them.
  int64_t threads_for(int64_t images) const {
    return int64_t(
        std::clamp<double>(cycles * images / params.input.batch / 16384, 1, thread_count()));
  }
};

}  // namespace fracconv::FRACCONV_ISA
