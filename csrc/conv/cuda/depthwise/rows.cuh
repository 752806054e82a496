// How a thread of the 3 x 3 depthwise kernel reaches other columns and other rows: through a stage
// that the block shares, and through a delay line of its own.
#pragma once

#include "conv/cuda/depthwise/schedule.cuh"

namespace fracconv::depthwise_3x3 {

// Emits nothing, but makes the compiler work `value` out here, and forget how.
template <typename T>
__device__ __forceinline__ T pinned(T value) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(T) == 8) {
    asm volatile("" : "+l"(value));
  } else {
    asm volatile("" : "+r"(value));
  }
#endif
  return value;
}

// A thread's word of each of some rows of a tensor. Other rows read as zeros and are not written.
// T is const for an input.
template <typename Words, typename T>
class Column {
 public:
  __device__ __forceinline__ Column(T* tensor, int64_t first_byte)
      : top_(pinned(reinterpret_cast<uint64_t>(tensor) + first_byte)) {}

  __device__ __forceinline__ Word<Words> read(Rows rows, unsigned row) const {
    T* address = address_of(rows, row);
    Word<Words> word = {};
    if (row < rows.count) word = Word<Words>::at(address);
    return word;
  }
  __device__ __forceinline__ void write(Rows rows, unsigned row, Word<Words> word) const {
    T* address = address_of(rows, row);
    if (row < rows.count) Word<Words>::at(address) = word;
  }

 private:
  // Pinned, this is one instruction. Left to itself the compiler spends up to six, and by moving
  // them under the test of the row it ties up so many registers that the kernel spills.
  __device__ __forceinline__ T* address_of(Rows rows, unsigned row) const {
    const uint64_t address = pinned(top_ + uint64_t{row} * pinned(rows.bytes));
#ifdef __CUDA_ARCH__
    return static_cast<T*>(__cvta_global_to_generic(address));  // Says which memory it is in.
#else
    return reinterpret_cast<T*>(address);
#endif
  }

  const uint64_t top_;  // Not a pointer: the rows that are not touched may lie anywhere.
};

// One row sampled at the three taps along x, for each element of a word.
template <int kWidth>
struct RowSamples {
  float value[3][kWidth];
  float slope[3][kWidth];  // d value / d fraction. The middle tap has none.
};

// A chunk of rows in shared memory, in the order of the tensor's memory. Each row has the columns
// of a Window, and then a line of zeros, which stands for all that is outside the map.
template <typename Words>
class Stage {
  using T = typename Words::Staged;
  using Staged = Pack<T, Words::kWidth>;
  static constexpr int kZerosAt = 2 * kMaxThreads * sizeof(Staged);
  static constexpr int kRowBytes = kZerosAt + kLineBytes;
  static constexpr int kReads = Words::kPixels + 1;  // Columns that a word reads for an outer tap.

 public:
  static constexpr int kBytes = kChunkRows * kRowBytes;

  __device__ __forceinline__ static void write_zeros() {
    if (threadIdx.x >= kWarp) return;
#pragma unroll
    for (int row = 0; row < kChunkRows; ++row) at<uint32_t>(row, kZerosAt + 4 * threadIdx.x) = 0;
  }

  // For the thread at column `own` of `columns`. `margin` is the one it also loads, if any.
  __device__ __forceinline__ Stage(Strides<int> strides, int channel, const Window& columns,
                                   int own, int margin) {
    const auto place_of = [&](int column) {
      const int byte = strides.to(channel, column - columns.begin);
      // The zero in the bank that the column would have had, so that no two lanes collide.
      return columns.has(column) ? byte : kZerosAt + (byte & (kLineBytes - 1));
    };
    own_ = place_of(own), margin_ = place_of(margin);
#pragma unroll
    for (int i = 0; i < kReads; ++i) {
      left_[i] = place_of(own - columns.reach - 1 + i);
      right_[i] = place_of(own + columns.reach + i);
    }
  }

  __device__ __forceinline__ void put_own(const Word<Words> (&words)[kChunkRows]) const {
    put(own_, words);
  }
  __device__ __forceinline__ void put_margin(const Word<Words> (&words)[kChunkRows]) const {
    put(margin_, words);
  }

  __device__ __forceinline__ RowSamples<Words::kWidth> sample(int row, float fraction) const {
    const Staged own = at<Staged>(row, own_);
    Pack<T, Words::kChannels> left[kReads], right[kReads];
#pragma unroll
    for (int i = 0; i < kReads; ++i) {
      left[i] = at<Pack<T, Words::kChannels>>(row, left_[i]);
      right[i] = at<Pack<T, Words::kChannels>>(row, right_[i]);
    }
    RowSamples<Words::kWidth> samples = {};
#pragma unroll
    for (int i = 0; i < Words::kWidth; ++i) {
      const int pixel = i % Words::kPixels, channel = i % Words::kChannels;
      const float near_left = left[pixel + 1][channel], near_right = right[pixel][channel];
      samples.slope[0][i] = left[pixel][channel] - near_left;
      samples.slope[2][i] = right[pixel + 1][channel] - near_right;
      samples.value[0][i] = near_left + fraction * samples.slope[0][i];
      samples.value[1][i] = own[i];
      samples.value[2][i] = near_right + fraction * samples.slope[2][i];
    }
    return samples;
  }

 private:
  template <typename Item>
  __device__ __forceinline__ static Item& at(int row, int byte) {
    return *reinterpret_cast<Item*>(shared_memory<char>() + byte + row * kRowBytes);
  }
  __device__ __forceinline__ static void put(int byte, const Word<Words> (&words)[kChunkRows]) {
#pragma unroll
    for (int row = 0; row < kChunkRows; ++row) {
      if constexpr (Words::kWidth == 1) {
        at<float>(row, byte) = words[row][0];
      } else {
        at<Staged>(row, byte) = words[row];
      }
    }
  }

  int own_, margin_, left_[kReads], right_[kReads];  // Bytes from the start of a row.
};

// Two of something, which move with one instruction.
template <typename Item>
struct alignas(2 * sizeof(Item)) Both {
  Item first, second;
};

// A thread's ring of slots in shared memory. What goes in comes back `delay` steps later, and the
// delay may be 0. Registers cannot do this, because the delay is not known when compiling.
class DelayLine {
 public:
  // The thread's first slot is at byte `start`, and the others follow every `pitch` bytes.
  __device__ __forceinline__ DelayLine(int start, int pitch, int delay)
      : first_(start), last_(start + delay * pitch), pitch_(pitch), in_(last_), out_(start) {}

  __device__ __forceinline__ void step() {
    in_ = out_;
    out_ = out_ == last_ ? first_ : out_ + pitch_;
  }
  // A slot may have several parts, each `offset` bytes from its start.
  template <typename Item>
  __device__ __forceinline__ void put(const Item& item, int offset = 0) const {
    *reinterpret_cast<Item*>(shared_memory<char>() + in_ + offset) = item;
  }
  template <typename Item>
  __device__ __forceinline__ Item exchange(const Item& item, int offset = 0) const {
    put(item, offset);
    return *reinterpret_cast<const Item*>(shared_memory<char>() + out_ + offset);
  }

 private:
  const int first_, last_, pitch_;
  int in_, out_;
};

}  // namespace fracconv::depthwise_3x3
