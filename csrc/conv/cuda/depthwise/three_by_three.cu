// Depthwise convolution with 3 x 3 taps at stride 1. tiling.cuh says who owns what.
//
// A thread walks down its column with the weights in registers, and interpolates along one axis at
// a time. Say that the outer taps along y lie n + f rows from the centre. At row r it
//
//   1. samples the row at the three taps along x, from the words that the block has staged;
//   2. multiplies those by each row of weights, giving top[r], middle[r] and bottom[r];
//   3. finishes output row y = r - n - 1, which is
//
//        f top[y - n - 1] + (1 - f) top[y - n] + middle[y]
//                         + (1 - f) bottom[y + n] + f bottom[y + n + 1].
//
// The earlier terms wait in a delay line. That is 17 multiplications and additions an output at any
// field, and each row is read once, whatever the layout. schedule.cuh says what happens
// when n outgrows the line.
//
// The input's gradient is the same walk over the output's gradient, with the weights flipped. Its
// product with the input x is the loss, to first order. So a weight's gradient is the sum over r of
// a sample from step 1 times x interpolated along y, and the field's follows from the slopes of the
// two interpolations. The backward kernel adds those up on its way, with x in the delay line too.
#include "conv/cuda/depthwise/maths.cuh"
#include "conv/cuda/depthwise/three_by_three.h"

namespace fracconv::depthwise_3x3 {
namespace {

template <typename T>
struct Launch {
  Tiling tiling;
  Geometry geometry;
  Map source;  // The input, or in the backward pass the output's gradient.
  T* result;   // The output, or the input's gradient if that is wanted.
  const T *weight, *bias;
  bool flipped;
  const T* input;  // These two are for the gradients of the weight and the field.
  BlockSums sums;
  bool with_field;  // Its gradient is a quarter of the backward pass's arithmetic.
};

// `kWithSums` is for the backward pass when it is to give the weight's or the field's gradient.
template <typename Words, bool kWithSums>
constexpr int kSlotBytes = sizeof(typename OutputRows<Words>::Waiting) +
                           (kWithSums ? sizeof(typename InputRows<Words>::Waiting) : 0);

// Shared memory holds the stage, the schedule, and then the delay lines, slot by slot.
template <typename Words>
constexpr int kLinesAt = Stage<Words>::kBytes + round_up(sizeof(Schedule), kLineBytes);

// The thread's part in the schedule's current walk. The whole block must call this. Rows are
// numbered as the walk's Window numbers them, and an output is finished `lag` rows late.
template <bool kWithSums, typename Words, typename T>
__device__ __forceinline__ void walk_down(const Launch<T>& launch, const Schedule& schedule,
                                          const Filter<Words>& filter,
                                          ThreadSums<Words::kChannels>& sums) {
  const T* source = launch.source.template as<const T>();
  const Seat seat = Seat::of<Words>(launch.tiling.groups_are_planes, schedule.group_threads);
  const Walk& walk = schedule.walk;
  const Window &rows = walk.rows, &columns = walk.columns;
  const int rank = int(threadIdx.x) - walk.first_thread, column = seat.column - walk.first_column;
  const bool has_channel = seat.channel < schedule.tile.channels;
  const bool works = has_channel && rank >= 0 && int(threadIdx.x) < walk.end_thread;
  // The margins are the window's columns before and after the turn's own. The tile's first threads
  // load them, whether it is their turn or not.
  const int before = columns.begin + seat.column;
  const int margin_column = before < 0 ? before : before + columns.length;
  const bool loads_margin = has_channel && margin_column < columns.end;
  const Stage<Words> stage(schedule.in_stage, seat.channel, columns, column, margin_column);

  const int lag = rows.reach + 1;
  const auto first_byte = [&](int column, int row) {
    return walk.start + schedule.in_tensor.to(seat.channel, column) +
           int64_t{row} * int(walk.read.bytes);
  };
  const Column<Words, const T> own(source, first_byte(column, walk.top));
  const Column<Words, const T> margin(source,
                                      first_byte(columns.with_gaps(margin_column), walk.top));
  // Each product with x is counted once, by the walk that owns x's row. To the others it is zero.
  const Column<Words, const T> input(launch.input, first_byte(column, 0));
  const Column<Words, T> result(launch.result, first_byte(column, 0));

  Word<Words> next_own[kChunkRows] = {}, next_margin[kChunkRows] = {}, next_input[kChunkRows] = {};
  const auto load_chunk = [&](int row) {
    const unsigned first = rows.with_gaps(row) - walk.top;  // No chunk straddles a gap.
#pragma unroll
    for (int i = 0; works && i < kChunkRows; ++i) {
      next_own[i] = own.read(walk.read, first + i);
      if (kWithSums) next_input[i] = input.read(walk.own, row + lag + i);
    }
#pragma unroll
    for (int i = 0; loads_margin && i < kChunkRows; ++i) {
      next_margin[i] = margin.read(walk.read, first + i);
    }
  };
  int row = rows.begin & -kChunkRows;
  load_chunk(row);

  // A slot holds every thread's part of an output, and then every thread's rows of x.
  using Outputs = typename OutputRows<Words>::Waiting;
  using Inputs = typename InputRows<Words>::Waiting;
  const int threads = schedule.line_threads;
  DelayLine line(kLinesAt<Words> + rank * int{sizeof(Outputs)},
                 threads * kSlotBytes<Words, kWithSums>, rows.reach);
  OutputRows<Words> outputs;
  InputRows<Words> inputs{.offset =
                              (threads - rank) * int{sizeof(Outputs)} + rank * int{sizeof(Inputs)}};
  // Fills the line as the rows before the first would have.
  if (kWithSums && works) inputs.here = input.read(walk.own, row);
#pragma unroll 1
  for (int filled = 0; works && filled < lag; filled += kChunkRows) {
    Word<Words> ahead[kChunkRows];
#pragma unroll
    for (int i = 0; kWithSums && i < kChunkRows; ++i) {
      ahead[i] = input.read(walk.own, filled + i < lag ? row + filled + i : -1);
    }
#pragma unroll
    for (int i = 0; i < kChunkRows && filled + i < lag; ++i) {
      line.step();
      line.put(outputs.blank(filter));
      if constexpr (kWithSums) {
        inputs.near_ahead = ahead[i];
        line.put(Inputs{.first = ahead[i], .second = {}}, inputs.offset);
      }
    }
  }

  const float x_fraction = schedule.x.fraction, y_fraction = schedule.y.fraction;
  const Rows written = {.count = launch.result ? walk.own.count : 0, .bytes = walk.own.bytes};
  const auto finish_row = [&](int row, const RowProducts<Words::kWidth>& products) {
    line.step();
    const Word<Words> word = outputs.next(products, filter, y_fraction, line);
    result.write(written, row - lag, word);
  };
  // The compiler interleaves all the rows between two tests of the end. With more than four
  // elements under way, it runs out of registers.
  constexpr int kRowsAtOnce = kChunkRows / Words::kWidth;
  const int end = (rows.end + kRowsAtOnce - 1) & -kRowsAtOnce;
  for (; row < end; row += kChunkRows) {
    if (works) stage.put_own(next_own);
    if (loads_margin) stage.put_margin(next_margin);
    Word<Words> input_words[kChunkRows];
#pragma unroll
    for (int i = 0; kWithSums && i < kChunkRows; ++i) input_words[i] = next_input[i];
    load_chunk(row + kChunkRows);  // It arrives while this one is worked on.
    __syncthreads();
    const auto work = [&](auto with_field) {
#pragma unroll
      for (int i = 0; i < kChunkRows; ++i) {
        if (i == kRowsAtOnce && row + i == end) break;
        const auto samples = stage.sample(i, x_fraction);
        const auto products = multiply(filter, samples);
        finish_row(row + i, products);
        if constexpr (kWithSums) {
          inputs.template next<with_field.value>(input_words[i], samples, products, filter,
                                                 y_fraction, line, sums);
        }
      }
    };
    if (works && kWithSums && launch.with_field) {
      work(std::true_type{});
    } else if (works) {
      work(std::false_type{});
    }
    __syncthreads();
  }
  // The last outputs are still in the line, waiting for rows below the map.
#pragma unroll 1
  for (row = end; works && row < int(written.count) + lag; ++row) finish_row(row, {});
}

// A thread then has 128 registers with the sums, and else 96 for two elements or 64 for one.
template <bool kWithSums>
constexpr int kMostThreads = kWithSums ? 256 : kMaxThreads;
template <typename Words, bool kWithSums>
constexpr int kBlocksThatFit = kWithSums || Words::kWidth == 2 ? 2 : 3;

template <typename Words, bool kWithSums>
__global__ void __launch_bounds__(kMostThreads<kWithSums>, kBlocksThatFit<Words, kWithSums>)
    depthwise_3x3_kernel(Launch<typename Words::Element> launch) {
  const Tiling& tiling = launch.tiling;
  const Map& map = launch.source;
  const int channel = Tile::first_channel(tiling) +
                      Seat::of<Words>(tiling.groups_are_planes, tiling.group_threads).channel;
  const Filter<Words> filter(launch.weight, kWithSums ? nullptr : launch.bias,
                             smaller(channel, int(map.channels) - Words::kChannels),
                             kWithSums || launch.flipped);
  // The schedule stays in shared memory, where what only the next walk needs takes up no registers.
  auto& schedule = *reinterpret_cast<Schedule*>(shared_memory<char>() + Stage<Words>::kBytes);
  if (threadIdx.x == 0) {
    schedule = Schedule::of<Words>(tiling, launch.geometry, map);
    schedule.next_walk<Words>(tiling, map);
  }
  Stage<Words>::write_zeros();
  __syncthreads();

  ThreadSums<Words::kChannels> sums = {};
  while (true) {
    walk_down<kWithSums>(launch, schedule, filter, sums);
    if (schedule.walk.is_last) break;
    __syncthreads();
    if (threadIdx.x == 0) schedule.next_walk<Words>(tiling, map);
    __syncthreads();
  }
  if constexpr (kWithSums) {
    sums.field[0] *= schedule.y.rate, sums.field[1] *= schedule.x.rate;
    sums.add_up(tiling, schedule.tile, int(map.channels), launch.sums);
  }
}

template <typename Words, bool kWithSums>
void run(const ConvParams& params, bool is_backward, Context& context) {
  using T = typename Words::Element;
  // For a field that only the device knows: the tiles suit one of 9, and the lines one of under 17.
  constexpr int kLikelyReach = 4, kSlotsForAnyField = 8;
  const Map& map = params.input;
  const bool known = !params.geometry.field.data;
  const int reach = known ? OuterTaps::of(params.geometry, 0).reach : kLikelyReach;
  Tiling tiling = tile_across<Words>(map, kMostThreads<kWithSums>);
  tile_down(tiling, map, reach);

  // The lines leave room for two or three blocks, but can always delay by a chunk.
  const int threads = tiling.threads(), slot_bytes = threads * kSlotBytes<Words, kWithSums>;
  const int room =
      (shared_memory_for_each_of(threads > kMaxThreads / 2 ? 2 : 3) - kLinesAt<Words>) / slot_bytes;
  const int slots = smaller(smaller(known ? reach + 1 : kSlotsForAnyField, tiling.rows + 1),
                            larger(room, kChunkRows + 1));
  tiling.delay_slots = slots * threads;

  const int64_t pixel_tiles = map.batch * tiling.row_tiles * tiling.column_tiles;
  Grid grid{.blocks = pixel_tiles * tiling.channel_tiles,
            .threads = threads,
            .shared_bytes = kLinesAt<Words> + slots * slot_bytes};
  BlockSums sums{};
  if (kWithSums) {
    grid.shared_bytes =
        larger<int64_t>(grid.shared_bytes, ThreadSums<Words::kChannels>::shared_bytes(threads));
    sums.weight = context.scratch<float>(pixel_tiles * params.weight.size() + 2 * grid.blocks);
    sums.field = sums.weight + pixel_tiles * params.weight.size();
  }
  launch(depthwise_3x3_kernel<Words, kWithSums>, grid, context,
         Launch<T>{.tiling = tiling,
                   .geometry = params.geometry,
                   .source = is_backward ? params.output : map,
                   .result = (is_backward ? params.grad_input : params.output).template as<T>(),
                   .weight = params.weight.as<const T>(),
                   .bias = is_backward ? nullptr : static_cast<const T*>(params.bias),
                   .flipped = is_backward,
                   .input = map.as<const T>(),
                   .sums = sums,
                   .with_field = params.grad_field != nullptr});
  if (!kWithSums) return;
  add_blocks({.table = sums.weight,
              .rows = pixel_tiles,
              .columns = params.grad_weight.data ? params.weight.size() : 0,
              .result = params.grad_weight.data,
              .dtype = map.dtype},
             {.table = sums.field,
              .rows = grid.blocks,
              .columns = params.grad_field ? 2 : 0,
              .result = params.grad_field,
              .dtype = DType::float64},
             context);
}

// Half-precision elements go in pairs, if the innermost axis of memory divides into them.
template <bool kWithSums>
void run_packed(const ConvParams& params, bool is_backward, Context& context) {
  const Map& map = params.input;
  with_dtype(map.dtype, [&](auto element) {
    using T = decltype(element);
    if constexpr (sizeof(T) == 2) {
      if (map.channels_last && map.channels % 2 == 0) {
        return run<Packing<T, 2, 1>, kWithSums>(params, is_backward, context);
      }
      if (!map.channels_last && map.width % 2 == 0) {
        return run<Packing<T, 1, 2>, kWithSums>(params, is_backward, context);
      }
    }
    if constexpr (sizeof(T) <= 4) run<Packing<T, 1, 1>, kWithSums>(params, is_backward, context);
  });
}

}  // namespace

bool takes(const ConvParams& params) {
  const Geometry& geometry = params.geometry;
  const Map& map = params.input;
  // The bytes of a row, and the count of the weights, must fit 32 bits.
  constexpr int64_t kLimit = int64_t{1} << 27;
  return geometry.taps[0] == 3 && geometry.taps[1] == 3 && geometry.stride[0] == 1 &&
         geometry.stride[1] == 1 && map.dtype != DType::float64 && map.channels < kLimit &&
         map.width * map.pixel_stride() < kLimit;
}

void forward(const ConvParams& params, Context& context) {
  run_packed<false>(params, false, context);
}

void backward(const ConvParams& params, Context& context) {
  if (params.grad_weight.data || params.grad_field) return run_packed<true>(params, true, context);
  if (params.grad_input.data) run_packed<false>(params, true, context);
}

}  // namespace fracconv::depthwise_3x3
