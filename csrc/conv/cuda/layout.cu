// Contiguous to channels-last and back: a batch of matrix transposes.
//
// A block moves a 64 x 64 tile through shared memory, so that both the reads and the writes are
// coalesced, with 16 loads in flight per thread. It costs one read and one write of the tensor.
#include "common/cuda/launch.cuh"
#include "conv/cuda/steps.h"

namespace fracconv {
namespace {

constexpr int kTile = 64, kThreads = 256, kRowsAtOnce = kThreads / kTile;

// An odd number of words to a row, so that a column of the tile spans all the banks.
template <typename Word>
constexpr int kPitch = kTile + (sizeof(Word) == 2 ? 2 : 1);

template <typename Word>
__global__ void __launch_bounds__(kThreads)
    conv_layout_kernel(const Word* source, Word* target, int64_t rows, int64_t columns) {
  Word* tile = shared_memory<Word>();
  int64_t image = blockIdx.x;
  const int64_t left = pop_digit(image, ceil_div(columns, kTile)) * kTile;
  const int64_t top = pop_digit(image, ceil_div(rows, kTile)) * kTile;
  const int height = int(smaller<int64_t>(rows - top, kTile));
  const int width = int(smaller<int64_t>(columns - left, kTile));
  const int lane = threadIdx.x % kTile, first = threadIdx.x / kTile;

  source += (image * rows + top + first) * columns + left + lane;
  Word held[kTile / kRowsAtOnce];
#pragma unroll
  for (int row = 0; row < kTile; row += kRowsAtOnce) {
    held[row / kRowsAtOnce] = first + row < height && lane < width ? source[row * columns] : 0;
  }
#pragma unroll
  for (int row = 0; row < kTile; row += kRowsAtOnce) {
    tile[(first + row) * kPitch<Word> + lane] = held[row / kRowsAtOnce];
  }
  __syncthreads();
  target += (image * columns + left + first) * rows + top + lane;
#pragma unroll
  for (int column = 0; column < kTile; column += kRowsAtOnce) {
    if (first + column < width && lane < height) {
      target[column * rows] = tile[lane * kPitch<Word> + first + column];
    }
  }
}

}  // namespace

void change_layout(const Map& source, const Map& target, Context& context) {
  const int64_t rows = source.channels_last ? source.pixels() : source.channels;
  const int64_t columns = source.channels_last ? source.channels : source.pixels();
  with_dtype(source.dtype, [&](auto element) {
    using Word = std::conditional_t<sizeof(element) == 2, uint16_t, decltype(element)>;
    const int64_t blocks = source.batch * ceil_div(rows, kTile) * ceil_div(columns, kTile);
    launch(conv_layout_kernel<Word>,
           {.blocks = blocks,
            .threads = kThreads,
            .shared_bytes = kTile * kPitch<Word> * sizeof(Word)},
           context, source.as<const Word>(), target.as<Word>(), rows, columns);
  });
}

}  // namespace fracconv
