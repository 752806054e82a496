// How SimAM's planes are shared out among the threads of a GPU. The host decides, once a call.
//
// A slab is a table of packs, as a rule of 16 bytes each, that holds whole planes:
//
//   contiguous      one plane, as a single column of packs
//   channels-last   a row for each pixel of an image, and up to 128 bytes of channels across
//
// A slab that is too large for a block is cut between rows into pieces. A team of threads, as wide
// as the slab, owns a slab or a piece, and steps down it by the team's own height.
#pragma once

#include <bit>
#include <optional>

#include "common/cuda/pack.cuh"
#include "common/cuda/reduce.cuh"

namespace fracconv {

// Every launch leaves room for this many threads, 16 warps, on each multiprocessor. It is also the
// largest block.
constexpr int kResidentThreads = 512;

struct Tiling {
  int team_bits, column_bits;  // The team's size and width as powers of two, to spare divisions.
  int steps;                   // Packs of each input that a thread holds at a time.
  int pieces;                  // To a slab.
  int64_t piece_rows;
  int64_t slabs_per_image;       // Channels-last only.
  int64_t first_slab, end_slab;  // Of this launch.

  FRACCONV_INLINE Team team() const { return {.size = 1 << team_bits, .columns = columns()}; }
  FRACCONV_INLINE int columns() const { return 1 << column_bits; }
  FRACCONV_INLINE int row_bits() const { return team_bits - column_bits; }
  // Shared memory opens with these. A thread keeps the pack of its first step in registers, without
  // which maps of 40, 80 and 160 pixels would miss the 99 KB of a GeForce card by 1 KB.
  FRACCONV_INLINE int64_t stashed_packs(int threads, int inputs) const {
    return int64_t{steps - 1} * inputs * threads;
  }
};

struct Plan {
  Tiling tiling;
  Grid grid;
};

// One pass over one tensor, as far as its tiling goes.
struct Workload {
  bool channels_last;
  int64_t images;       // Every plane of a contiguous tensor counts as an image of one channel.
  int64_t rows;         // Of a slab.
  int64_t image_packs;  // Across all the slabs of an image.
  int pack_bytes;
  int inputs;        // Tensors read: x, and in the backward pass its output's gradient.
  int sums;          // Numbers that a thread has for its piece.
  int sums_at_once;  // How many of them go through one team_sum.
  int sum_bytes;

  // Whole lines of memory where there are any.
  int widest_slab() const {
    return next_power_of_two(image_packs, smaller(kLineBytes / pack_bytes, int{kWarp}));
  }

  int narrowest_slab() const { return smaller(widest_slab(), kSectorBytes / pack_bytes); }

  // For the whole tensor. `rows_per_thread` is what a thread holds at a time, if not all its rows.
  Plan plan(Team team, int pieces, bool clustered, int64_t rows_per_thread = INT32_MAX) const {
    constexpr int kLeastThreads = 128;
    const int team_rows = team.size / team.columns;
    const int64_t piece_rows = round_up(ceil_div(rows, pieces), team_rows);
    const int64_t slabs_per_image = ceil_div(image_packs, team.columns);
    const Tiling tiling{
        .team_bits = std::countr_zero(unsigned(team.size)),
        .column_bits = std::countr_zero(unsigned(team.columns)),
        .steps = int(larger<int64_t>(smaller(piece_rows / team_rows, rows_per_thread), 1)),
        .pieces = pieces,
        .piece_rows = piece_rows,
        .slabs_per_image = slabs_per_image,
        .first_slab = 0,
        .end_slab = images * slabs_per_image};
    const int threads = larger(team.size, int{kLeastThreads});
    const int64_t stash = tiling.stashed_packs(threads, inputs) * pack_bytes;
    const int exchanged =
        team.exchange_size(threads, sums_at_once) + (clustered ? pieces * sums * team.columns : 0);
    return {.tiling = tiling,
            .grid = {.blocks = ceil_div(tiling.end_slab * pieces, threads / team.size),
                     .threads = threads,
                     .shared_bytes = stash + exchanged * sum_bytes,
                     .cluster = clustered ? pieces : 1}};
  }

  // The smallest team worth having: its threads have enough packs to pay for their part in the
  // sums, of which channels-last has many more, and together they cover a line of memory.
  int smallest_team(int columns, int largest) const {
    const int wanted_steps = channels_last ? 16 : 8;
    const int64_t line_rows = smaller<int64_t>(rows / 2, kLineBytes / pack_bytes / columns);
    return columns *
           next_power_of_two(larger(ceil_div(rows, wanted_steps), line_rows), largest / columns);
  }
};

// A plan that keeps each slab on the chip between its two sweeps, if there is one. In order of
// importance, it has two or more blocks on a multiprocessor, so that the loads of one overlap the
// arithmetic of another; wide slabs; and small clusters. `launchable(grid)` vouches for a cluster.
template <typename Launchable>
std::optional<Plan> plan_on_chip(const Workload& work, Launchable launchable) {
  constexpr int kLargestCluster = 8;
  const auto fits = [](const Plan& plan) {
    return plan.grid.shared_bytes <=
           shared_memory_for_each_of(kResidentThreads / plan.grid.threads);
  };
  for (const int largest : {kResidentThreads / 2, kResidentThreads}) {
    for (int columns = work.widest_slab(); columns >= work.narrowest_slab(); columns /= 2) {
      for (int size = work.smallest_team(columns, largest); size <= largest; size *= 2) {
        const Plan plan = work.plan({.size = size, .columns = columns}, 1, false);
        if (fits(plan)) return plan;
      }
      for (int cluster = 2; cluster <= kLargestCluster; cluster *= 2) {
        const Plan plan = work.plan({.size = largest, .columns = columns}, cluster, true);
        if (fits(plan) && launchable(plan.grid)) return plan;
      }
    }
  }
  return std::nullopt;
}

// A plan for slabs that must be read twice.
inline Plan plan_in_pieces(const Workload& work, int columns) {
  // With these, two blocks fit the 64 KB of the smallest GPU.
  constexpr int kThreads = kResidentThreads / 2, kBytesPerThread = 128;
  // Each piece reads the sums of all the others. It must be this many times larger than they are.
  constexpr int kPieceToSums = 4;
  const int steps = kBytesPerThread / work.pack_bytes / work.inputs;
  const double most_pieces =
      sqrt(double(work.rows) * work.pack_bytes / (kPieceToSums * work.sums * work.sum_bytes));
  const int64_t full_pieces = ceil_div(work.rows, kThreads / columns * steps);
  return work.plan({.size = kThreads, .columns = columns},
                   int(smaller(full_pieces, int64_t(most_pieces) + 1)), false, steps);
}

struct Batches {
  Plan plan;
  int64_t slabs_each;
};

// Slabs that are read twice go in batches, so that the second read comes from the L2 cache. They go
// all at once if so few fit that the launches would cost more than a second read from memory.
inline Batches plan_batches(const Workload& work) {
  // Memory feeds a multiprocessor about 10 KB a microsecond, and two launches idle it for about 6.
  constexpr int64_t kLeastBytesEach = 64 * 1024;
  constexpr int kLeastBlocksEach = 2;
  // The inputs get a third of the cache: the result passes through it too.
  const int64_t room = device_attribute(cudaDevAttrL2CacheSize) / 3;
  const int multiprocessors = multiprocessor_count(), widest = work.widest_slab();
  // Slabs half as wide give twice the blocks.
  for (const int columns : {widest, larger(widest / 2, work.narrowest_slab())}) {
    const Plan plan = plan_in_pieces(work, columns);
    const int64_t slabs = plan.tiling.end_slab;
    const int64_t fitting = room / (work.rows * columns * work.pack_bytes * work.inputs);
    if (room >= kLeastBytesEach * multiprocessors &&
        fitting * plan.tiling.pieces >= kLeastBlocksEach * multiprocessors) {
      return {.plan = plan, .slabs_each = ceil_div(slabs, ceil_div(slabs, fitting))};
    }
  }
  const Plan plan = plan_in_pieces(work, widest);
  return {.plan = plan, .slabs_each = plan.tiling.end_slab};
}

}  // namespace fracconv
