// Depthwise convolution with 3 x 3 taps at stride 1. depthwise_tiling.cuh says who owns what.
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
// field, and each row is read once, whatever the layout.
//
// The input's gradient is the same walk over the output's gradient, with the weights flipped. Its
// product with the input x is the loss, to first order. So a weight's gradient is the sum over r of
// a sample from step 1 times x interpolated along y, and the field's follows from the slopes of the
// two interpolations. The backward kernel adds those up on its way, with x in the delay line too.
#include "conv/cuda/depthwise_3x3.h"
#include "conv/cuda/depthwise_rows.cuh"
#include "conv/cuda/depthwise_sums.cuh"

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
};

template <typename Words>
struct Filter {
  float weight[Words::kChannels][3][3], bias[Words::kChannels];

  template <typename T>
  __device__ __forceinline__ Filter(const Launch<T>& launch, int channel) {
#pragma unroll
    for (int c = 0; c < Words::kChannels; ++c) {
      const T* taps = launch.weight + (channel + c) * kTaps;
#pragma unroll
      for (int tap = 0; tap < kTaps; ++tap) {
        weight[c][tap / 3][tap % 3] = widen(taps[launch.flipped ? kTaps - 1 - tap : tap]);
      }
      bias[c] = launch.bias ? widen(launch.bias[channel + c]) : 0;
    }
  }
};

// Step 2's results: by row of weights, and by element of the word.
template <int kWidth>
struct RowProducts {
  float of[3][kWidth];
};

template <typename Words>
__device__ __forceinline__ RowProducts<Words::kWidth> multiply(
    const Filter<Words>& filter, const RowSamples<Words::kWidth>& samples) {
  RowProducts<Words::kWidth> products;
#pragma unroll
  for (int i = 0; i < Words::kWidth; ++i) {
#pragma unroll
    for (int a = 0; a < 3; ++a) {
      const float (&weights)[3] = filter.weight[i % Words::kChannels][a];
      products.of[a][i] = weights[0] * samples.value[0][i] + weights[1] * samples.value[1][i] +
                          weights[2] * samples.value[2][i];
    }
  }
  return products;
}

// Step 3. The top taps' part of an output goes through the delay line, gains the middle taps' part,
// and goes through again.
template <typename Words>
struct OutputRows {
  static constexpr int kWidth = Words::kWidth;
  using Waiting = Both<Pack<float, kWidth>>;  // The top's part, and the top's and middle's.

  float last_top[kWidth] = {}, last_bottom[kWidth] = {};
  Pack<float, kWidth> last_two_parts = {};

  // What rows of zeros leave in the line.
  __device__ __forceinline__ static Waiting blank(const Filter<Words>& filter) {
    float top[kWidth];
#pragma unroll
    for (int i = 0; i < kWidth; ++i) top[i] = filter.bias[i % Words::kChannels];
    return {.first = Pack<float, kWidth>::from(top), .second = {}};
  }

  // Takes row r's products, and gives output row r - n - 1.
  __device__ __forceinline__ Word<Words> next(const RowProducts<kWidth>& products,
                                              const Filter<Words>& filter, float fraction,
                                              const DelayLine& line) {
    const float rest = 1 - fraction;
    float top[kWidth], two_parts[kWidth], output[kWidth];
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      top[i] =
          filter.bias[i % Words::kChannels] + fraction * last_top[i] + rest * products.of[0][i];
    }
    const Waiting waited = line.exchange(Waiting{Pack<float, kWidth>::from(top), last_two_parts});
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      two_parts[i] = waited.first[i] + products.of[1][i];
      output[i] = waited.second[i] + rest * last_bottom[i] + fraction * products.of[2][i];
      last_top[i] = products.of[0][i], last_bottom[i] = products.of[2][i];
    }
    last_two_parts = Pack<float, kWidth>::from(two_parts);
    return Word<Words>::from(output);
  }
};

// The backward pass's view of x from row r: the rows r + n + 1, r + n, r, r - n and r - n - 1. A
// row goes through the delay line twice, as a part of an output does.
template <typename Words>
struct InputRows {
  static constexpr int kWidth = Words::kWidth;
  using Waiting = Both<Word<Words>>;

  int offset;  // Of its part of a slot of the line.
  Word<Words> near_ahead = {}, here = {}, far_behind = {};

  // Takes row r + n + 1 of x, and adds row r's terms to `sums`.
  __device__ __forceinline__ void next(Word<Words> far_ahead, const RowSamples<kWidth>& samples,
                                       const RowProducts<kWidth>& products,
                                       const Filter<Words>& filter, float fraction,
                                       const DelayLine& line, ThreadSums<Words::kChannels>& sums) {
    const Waiting waited = line.exchange(Waiting{far_ahead, here}, offset);
    const Word<Words> near_behind = waited.second;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      const int c = i % Words::kChannels;
      const float slope_ahead = far_ahead[i] - near_ahead[i];
      const float slope_behind = far_behind[i] - near_behind[i];
      // The top taps carry row r down to the rows ahead, so it is those of x that they meet.
      const float met[3] = {near_ahead[i] + fraction * slope_ahead, here[i],
                            near_behind[i] + fraction * slope_behind};
      sums.field[0] += slope_ahead * products.of[0][i];
      sums.field[0] += slope_behind * products.of[2][i];
#pragma unroll
      for (int b = 0; b < 3; ++b) {
#pragma unroll
        for (int a = 0; a < 3; ++a) sums.weight[c][a][b] += met[a] * samples.value[b][i];
        if (b == 1) continue;
        const auto& weights = filter.weight[c];
        sums.field[1] += samples.slope[b][i] *
                         (weights[0][b] * met[0] + weights[1][b] * met[1] + weights[2][b] * met[2]);
      }
    }
    near_ahead = far_ahead, here = waited.first, far_behind = near_behind;
  }
};

template <typename Words, bool kWithSums>
constexpr int kSlotBytes = sizeof(typename OutputRows<Words>::Waiting) +
                           (kWithSums ? sizeof(typename InputRows<Words>::Waiting) : 0);

// Shared memory holds the stage, the schedule, and then the delay lines, slot by slot.
template <typename Words>
constexpr int kLinesAt = Stage<Words>::kBytes + round_up(sizeof(Schedule), kLineBytes);

// The thread's part in the schedule's current walk. The whole block must call this.
template <bool kWithSums, typename Words, typename T>
__device__ __forceinline__ void walk_down(const Launch<T>& launch, const Schedule schedule,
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

  const int top = rows.with_gaps(rows.begin), lag = rows.reach + 1;
  const unsigned read_rows = rows.with_gaps(rows.end - 1) + 1 - top;
  const unsigned own_rows = works ? smaller(rows.length, rows.end) : 0;
  const auto column_of = [&]<typename E>(E* tensor, int column, int first_row, unsigned count) {
    const int64_t offset = walk.start + schedule.in_tensor.to(seat.channel, column) +
                           int64_t{first_row} * int(schedule.row_bytes);
    return Column<Words, E>(tensor, offset, count, schedule.row_bytes);
  };
  const auto own = column_of(source, column, top, works ? read_rows : 0);
  const auto margin = column_of(source, columns.with_gaps(margin_column), top, read_rows);
  // Each product with x is counted once, by the walk that owns x's row. To the others it is zero.
  const auto input = column_of(launch.input, column, 0, own_rows);
  const auto result = column_of(launch.result, column, 0, launch.result ? own_rows : 0);

  Word<Words> next_own[kChunkRows], next_margin[kChunkRows] = {}, next_input[kChunkRows];
  const auto load_chunk = [&](int row) {
    const unsigned first = rows.with_gaps(row) - top;  // No chunk straddles a gap.
#pragma unroll
    for (int i = 0; i < kChunkRows; ++i) {
      next_own[i] = own.read(first + i);
      if (kWithSums) next_input[i] = input.read(row + lag + i);
    }
    if (!loads_margin) return;
#pragma unroll
    for (int i = 0; i < kChunkRows; ++i) next_margin[i] = margin.read(first + i);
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
  if (works) {
    // Fills the line as the rows before the first would have.
    if constexpr (kWithSums) inputs.here = input.read(row);
#pragma unroll 1
    for (int ahead = 0; ahead <= rows.reach; ++ahead) {
      line.step();
      line.put(outputs.blank(filter));
      if constexpr (kWithSums) {
        inputs.near_ahead = input.read(row + ahead);
        line.put(Inputs{.first = inputs.near_ahead, .second = {}}, inputs.offset);
      }
    }
  }

  const auto finish_row = [&](int row, const RowProducts<Words::kWidth>& products) {
    line.step();
    const Word<Words> word = outputs.next(products, filter, schedule.y.fraction, line);
    result.write(row - lag, word);
  };
  for (; row < rows.end; row += kChunkRows) {
    if (works) stage.put_own(next_own);
    if (loads_margin) stage.put_margin(next_margin);
    Word<Words> input_words[kChunkRows];
#pragma unroll
    for (int i = 0; kWithSums && i < kChunkRows; ++i) input_words[i] = next_input[i];
    load_chunk(row + kChunkRows);  // It arrives while this one is worked on.
    __syncthreads();
    if (works) {
#pragma unroll
      for (int i = 0; i < kChunkRows; ++i) {
        const auto samples = stage.sample(i, schedule.x.fraction);
        const auto products = multiply(filter, samples);
        finish_row(row + i, products);
        if constexpr (kWithSums) {
          inputs.next(input_words[i], samples, products, filter, schedule.y.fraction, line, sums);
        }
      }
    }
    __syncthreads();
  }
  // The last outputs are still in the line, waiting for rows below the map.
#pragma unroll 1
  for (; works && row < int(own_rows) + lag; ++row) finish_row(row, {});
}

// Two blocks must fit a multiprocessor, and the sums take a thread from about 80 registers to 128.
template <bool kWithSums>
constexpr int kMostThreads = kWithSums ? 256 : kMaxThreads;

template <typename Words, bool kWithSums>
__global__ void __launch_bounds__(kMostThreads<kWithSums>)
    depthwise_3x3_kernel(Launch<typename Words::Element> launch) {
  const Tiling& tiling = launch.tiling;
  const Map& map = launch.source;
  // It stays in shared memory, where what only the next walk needs takes up no registers.
  auto& schedule = *reinterpret_cast<Schedule*>(shared_memory<char>() + Stage<Words>::kBytes);
  if (threadIdx.x == 0) {
    schedule = Schedule::of<Words>(tiling, launch.geometry, map);
    schedule.next_walk<Words>(tiling, map);
  }
  Stage<Words>::write_zeros();
  const Seat seat = Seat::of<Words>(tiling.groups_are_planes, tiling.group_threads);
  __syncthreads();

  const Filter<Words> filter(
      launch, schedule.tile.channel + (seat.channel < schedule.tile.channels ? seat.channel : 0));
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
  // A field that only the device knows is taken to reach this far along y, as one of 9 does, and
  // gets lines for twice that.
  constexpr int kLikelyReach = 4;
  const Map& map = params.input;
  const bool known = !params.geometry.field.data;
  const int reach = known ? OuterTaps::of(params.geometry, 0).reach : kLikelyReach;
  Tiling tiling = tile_across<Words>(map, kMostThreads<kWithSums>);
  tile_down(tiling, map, reach);

  // The lines leave room for two or three blocks, but can always delay by a chunk.
  const int threads = tiling.threads(), slot_bytes = threads * kSlotBytes<Words, kWithSums>;
  const int room =
      (shared_memory_for_each_of(threads > kMaxThreads / 2 ? 2 : 3) - kLinesAt<Words>) / slot_bytes;
  const int slots = smaller(smaller(known ? reach + 1 : 2 * kLikelyReach, tiling.rows + 1),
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
                   .sums = sums});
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
