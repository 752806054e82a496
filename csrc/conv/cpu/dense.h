// What the two passes of the dense kernel share: the choice of plans, and how the tiles are cut
// into blocks. README.md takes an example through its steps.
#pragma once

#include "conv/cpu/costs.h"
#include "conv/cpu/packed_weights.h"
#include "conv/cpu/tiles.h"

namespace fracconv::FRACCONV_ISA {

template <typename Real>
struct DenseChoice {
  Plans plans;
  bool in_pairs = false;   // Whether it multiplies in bfloat16: see pairs.h.
  double cost = INFINITY;  // Of one pass: see costs.h.

  DenseChoice(const ConvParams& params, bool backward, bool allow_winograd) {
    constexpr int64_t kLeastToPair = 8;  // Channels. Fewer do not repay the rounding.
    const bool can_pair =
        params.input.dtype == DType::bfloat16 && has_fast_pairs() &&
        std::min(params.weight.channels, params.weight.batch / params.groups) >= kLeastToPair;
    const int most_points = allow_winograd ? kMostPoints<Real> : 1;
    auto along_y = candidate_plans(params.geometry, 0, params.grad_field, most_points),
         along_x = candidate_plans(params.geometry, 1, params.grad_field, most_points);
    AxisPlan *best_y = &along_y[0], *best_x = &along_x[0];
    for (AxisPlan& y : along_y) {
      for (AxisPlan& x : along_x) {
        const bool pairs = can_pair && y.points() * x.points() <= kMostPointsInPairs;
        if (const double estimate = dense_cost<Real>(params, y, x, pairs, backward);
            estimate < cost)
          cost = estimate, in_pairs = pairs, best_y = &y, best_x = &x;
      }
    }
    plans = {.y = std::move(*best_y), .x = std::move(*best_x)};
  }
};

template <typename Real>
class DensePass : protected DenseChoice<Real> {
 protected:
  using Choice = DenseChoice<Real>;
  using Choice::plans;

  struct Block {
    IndexRange groups, tiles;
    int64_t threads;  // That share its steps.
    int64_t lane;     // Blocks that run at the same time on the same groups differ in this.
  };

  // Two tiles whose numbers differ by `conflict` or less may add to the same pixel.
  DensePass(const ConvParams& conv, Choice choice, bool backward, int64_t conflict)
      : Choice(std::move(choice)),
        params(conv),
        inputs(conv.weight.channels),
        outputs(conv.weight.batch / conv.groups),
        padded_inputs(round_up(inputs, kLanes<Real>)),
        padded_outputs(round_up(outputs, kLanes<Real>)),
        per_word(this->in_pairs ? 2 : 1),
        threads(threads_for(this->cost)),
        layout{.params = conv,
               .plans = plans,
               .backward = backward,
               .rows = backward ? outputs : inputs,
               .columns = backward ? inputs : outputs,
               .most_rows =
                   round_up(piece_size(backward ? outputs : inputs, max_depth()), kLanes<Real>)},
        conflict_(conflict) {
    constexpr int64_t kStagedBytesPerThread = 4 << 20;  // About a core's share of the last cache.
    const int64_t bytes_each = conv.groups * sizeof(Real) *
                               ((1 + backward) * conv.input.pixels() * padded_inputs +
                                conv.output.pixels() * padded_outputs);
    const bool in_place = !backward && Staged<Real>::works_in_place(conv.input, inputs) &&
                          Staged<Real>::works_in_place(conv.output, outputs);
    // Enough images to fill a block, since each block reads all the weights.
    const int64_t budget =
        std::max(threads * kStagedBytesPerThread,
                 bytes_each * ceil_div(kLeastSharedTiles, plans.tiles_per_image()));
    images_at_once = in_place
                         ? conv.input.batch
                         : piece_size(conv.input.batch, std::max<int64_t>(budget / bytes_each, 1));
    shares_blocks = should_share_blocks(images_at_once * plans.tiles_per_image());
  }

  bool is_accurate(const Cancellation& found) const {
    return !plans.uses_winograd() ||
           found.is_within(allowed_growth(params.input.dtype, this->in_pairs));
  }

  int64_t max_depth() const { return per_word * kMaxDepth; }
  // The format of an operand that is summed over these.
  Format summed_over(Format pairs) const { return this->in_pairs ? pairs : Format::whole; }
  // Its depth is in words.
  void multiply(const Product<Real>& product) const {
    this->in_pairs ? FRACCONV_ISA::multiply<Real, kCanPair<Real>>(product)
                   : FRACCONV_ISA::multiply(product);
  }

  Staged<Real> staged(const Map& map, int64_t per_group, bool sums = false) const {
    return Staged<Real>(map, per_group, images_at_once, threads, sums);
  }

  // When threads take blocks of their own: by runs of groups, and by lanes of tiles.
  Grid lanes_for(int64_t tiles, int64_t most = INT64_MAX) const {
    if (conflict_) most = std::min(most, tiles / (2 * (conflict_ + 2 * kRegisterRows)));
    return Grid(threads, {.total = params.groups, .unit = groups_at_once()},
                {.total = tiles, .unit = kRegisterRows, .most_parts = most});
  }

  // Every block reads all the weights, so larger weights want more tiles to share that cost. But
  // the block should stay in cache. The bounds were set by hand.
  int64_t tiles_per_block() const {
    constexpr int64_t kLeastBytes = 512 << 10, kMostBytes = 1536 << 10, kSharedBytes = 8 << 20;
    constexpr int64_t kLeastTiles = 4 * kRegisterRows, kMostTiles = 384;
    const int64_t tile_bytes = sizeof(Real) * (shares_blocks ? params.groups : groups_at_once()) *
                               (plans.samples() * padded_inputs / (layout.backward ? 1 : per_word) +
                                plans.points() * padded_outputs);
    if (shares_blocks)
      return std::max(kLeastSharedTiles,
                      std::max(kSharedBytes, threads * kLeastBytes) / tile_bytes);
    const int64_t bytes = std::clamp(2 * packed_bytes() / params.groups, kLeastBytes, kMostBytes);
    return std::clamp(bytes / tile_bytes / kRegisterRows * kRegisterRows, kLeastTiles, kMostTiles);
  }

  // The sum of `body(block)` over blocks that cover these tiles of every group.
  template <typename Body>
  auto sum_over_blocks(IndexRange tiles, int64_t most_lanes, Body body) const {
    decltype(body(Block{})) total{};
    const int64_t most_tiles = tiles_per_block();
    const auto add_blocks = [&](auto& sum, Block all) {
      const int64_t blocks = ceil_div(all.tiles.count, most_tiles);
      for (int64_t index = 0; index < blocks; ++index) {
        Block block = all;
        block.tiles = part_of(all.tiles, blocks, index, kRegisterRows);
        sum += body(block);
      }
    };
    if (shares_blocks) {
      add_blocks(total, {{0, params.groups}, tiles, threads, 0});
      return total;
    }
    // The lanes' first halves lie too far apart to touch the same pixel, and so do their second.
    const Grid grid = lanes_for(tiles.count, most_lanes);
    const int64_t rounds = conflict_ && grid.parts(1) > 1 ? 2 : 1;
    for (int64_t round = 0; round < rounds; ++round) {
      total += grid.sum([&](const Grid::Cell& cell) {
        decltype(total) sum{};
        const IndexRange own = part_of(cell[1].shifted(tiles.first), rounds, round);
        for (int64_t group = cell[0].first; group < cell[0].end(); group += groups_at_once())
          add_blocks(sum, {overlap({group, groups_at_once()}, cell[0]), own, 1, cell.place[1]});
        return sum;
      });
    }
    return total;
  }

  // A block's tiles, and memory for its samples and products, or for their gradients.
  struct Workspace {
    TileBlock tiles;
    TileSteps<Real> steps;
    ValueMemory<Real> samples, products;

    Workspace(const DensePass& pass, const Block& block)
        : tiles(pass.plans, block.tiles),
          steps(pass.plans, tiles, block.threads),
          samples(pass.plans.points(), block.tiles.count, pass.plans.slots(),
                  block.groups.count * pass.padded_inputs),
          products(pass.plans.points(), block.tiles.count, 1,
                   block.groups.count * pass.padded_outputs) {}
  };

  // Shares out a block's products with the weights: by panels, by points or samples along y, and
  // by tiles. Calls `body(panel, the part along y, tiles)`.
  template <typename Body>
  void each_panel(const Block& block, int64_t along_y, Body body) const {
    // Cutting along y repeats the reading of the taps, and cutting the tiles their mixing too.
    const Grid grid(block.threads, {block.groups.count * layout.group_panels},
                    {.total = along_y, .overhead = 1},
                    {.total = block.tiles.count, .unit = kRegisterRows, .overhead = 16});
    grid.run([&](const Grid::Cell& cell) {
      const IndexRange panels = cell[0].shifted(block.groups.first * layout.group_panels);
      for (int64_t index = panels.first; index < panels.end(); ++index)
        body(layout.panel(index), cell[1], cell[2]);
    });
  }

  const ConvParams& params;
  const int64_t inputs, outputs;                // Channels in a group.
  const int64_t padded_inputs, padded_outputs;  // The same, rounded up to whole vectors.
  const int64_t per_word;                       // Of the operands of a product.
  const int64_t threads;
  const WeightLayout<Real> layout;
  int64_t images_at_once;
  // Whether all threads work on one block after another, and pack its weights as they go.
  bool shares_blocks = false;

 private:
  static constexpr int64_t kLeastSharedTiles = 128;

  int64_t packed_bytes() const {
    return layout.size(plans.samples()) * sizeof(Real) / (layout.backward ? 1 : per_word);
  }

  // Narrow groups are gathered and written several at a time, since finding a tile's pixels would
  // otherwise cost as much as moving their few channels.
  int64_t groups_at_once() const {
    constexpr int64_t kChannelsAtOnce = 128;
    return std::clamp<int64_t>(kChannelsAtOnce / std::max(padded_inputs, padded_outputs), 1,
                               params.groups);
  }

  // With too few tiles for blocks of their own, or with weights that would not stay in cache.
  bool should_share_blocks(int64_t tiles) const {
    constexpr int64_t kSecondCache = 1536 << 10, kLastCache = 6 << 20;
    constexpr int64_t kLeastTilesEach = 24;
    const Grid grid = lanes_for(tiles);
    if (grid.size() < threads || tiles < grid.parts(1) * kLeastTilesEach) return true;
    const bool one_block = params.input.batch * plans.tiles_per_image() <= 2 * kLeastSharedTiles;
    return one_block ? packed_bytes() / params.groups > kSecondCache
                     : packed_bytes() / params.groups > kLastCache && plans.uses_winograd();
  }

  int64_t conflict_;
};

}  // namespace fracconv::FRACCONV_ISA
