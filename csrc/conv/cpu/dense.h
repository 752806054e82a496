// What the two passes of the dense kernel share: the choice of plans, and the sizes that follow.
// README.md takes an example through its steps.
#pragma once

#include "conv/cpu/costs.h"
#include "conv/cpu/pairs.h"
#include "conv/cpu/tiles.h"

namespace fracconv::FRACCONV_ISA {

template <typename Real>
struct DenseShape {
  const ConvParams& params;
  int64_t inputs, outputs;  // Channels in a group.
  Plans plans;
  bool in_pairs = false;   // Whether it multiplies in bfloat16: see pairs.h.
  double cost = INFINITY;  // Of one pass: see costs.h.
  int64_t points, slots;

  DenseShape(const ConvParams& conv, bool allow_winograd)
      : params(conv), inputs(conv.weight.channels), outputs(conv.weight.batch / conv.groups) {
    constexpr int64_t kLeastToPair = 16;  // Channels. Fewer do not repay the rounding.
    const bool can_pair = conv.input.dtype == DType::bfloat16 && has_fast_pairs() &&
                          std::min(inputs, outputs) >= kLeastToPair;
    auto along_y = candidate_plans(conv.geometry, 0, conv.grad_field),
         along_x = candidate_plans(conv.geometry, 1, conv.grad_field);
    AxisPlan *best_y = &along_y[0], *best_x = &along_x[0];
    for (AxisPlan& y : along_y) {
      for (AxisPlan& x : along_x) {
        if (!allow_winograd && (y.winograd || x.winograd)) continue;
        // Winograd on one axis doubles the error of rounding to bfloat16. On two it is too much.
        const bool pairs = can_pair && !(y.winograd && x.winograd);
        if (const double estimate = dense_cost<Real>(conv, y, x, pairs); estimate < cost)
          cost = estimate, in_pairs = pairs, best_y = &y, best_x = &x;
      }
    }
    plans = {.y = std::move(*best_y), .x = std::move(*best_x)};
    points = plans.points(), slots = plans.slots();
  }

  bool is_accurate(const Cancellation& found) const {
    return !plans.uses_winograd() || found.is_within(allowed_growth(params.input.dtype, in_pairs));
  }

  int64_t threads_for_images(int64_t images) const {
    return threads_for(cost * images / params.input.batch);
  }

  int64_t max_depth() const { return in_pairs ? 2 * kMaxDepth : kMaxDepth; }
  void multiply(const Product<Real>& product) const {
    in_pairs ? multiply_in_pairs(product) : FRACCONV_ISA::multiply(product);
  }

  // Every block reads all the packed weights, so larger weights want more tiles to share that cost.
  // But the block should stay in cache. The bounds were set by hand.
  int64_t tiles_per_block(int64_t numbers_per_tile) const {
    constexpr int64_t kLeastBytes = 256 << 10, kMostBytes = 4 << 20;
    constexpr int64_t kLeastTiles = 4 * kRegisterRows;
    const int64_t weight_bytes = points * slots * inputs * outputs * sizeof(Real);
    const int64_t bytes = std::clamp(2 * weight_bytes, kLeastBytes, kMostBytes);
    const int64_t fitting = bytes / (numbers_per_tile * int64_t{sizeof(Real)});
    return std::clamp<int64_t>(fitting - fitting % kRegisterRows, kLeastTiles,
                               TileBlock::kMostTiles);
  }
};

// Packed weights as (point, panel, slot, row, column): the order in which the products read them.
template <typename Real>
struct PackedWeights {
  Real* data;
  int64_t panels, slots, rows;

  int64_t panel_pitch() const { return slots * rows * kPanel<Real>; }
  Real* at(int64_t point, int64_t panel, int64_t slot, int64_t row = 0) const {
    return data + (point * panels + panel) * panel_pitch() + (slot * rows + row) * kPanel<Real>;
  }
  // One panel's matrices, as pack_weights and unpack_gradient look them up.
  auto sample_finder(const Plans& plans, int64_t panel) const {
    return [weights = *this, &plans, panel](int64_t i, int64_t j) {
      return weights.at(plans.point_at(plans.y.point_of(i), plans.x.point_of(j)), panel,
                        plans.slot_at(plans.y.slot_of(i), plans.x.slot_of(j)));
    };
  }
};

}  // namespace fracconv::FRACCONV_ISA
