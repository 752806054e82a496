// The instructions of csrc/conv/cuda/fused/tensor_cores.cuh. tests/emulator/test_fragments.py holds
// their register layouts to the ones that NVIDIA publishes.
#pragma once

#include <array>

namespace fracconv {

struct alignas(16) Row {
  uint32_t words[4];
};

__forceinline__ uint32_t shared_address(uint32_t offset) { return offset; }

__forceinline__ Row* shared_row(uint32_t offset) {
  emulator::check_shared(offset, sizeof(Row));
  return reinterpret_cast<Row*>(shared_memory<char>() + offset);
}

__forceinline__ void copy_async_if(bool wanted, uint32_t offset, const void* source) {
  if (wanted) emulator::queue_copy(shared_row(offset), source, 16);
}

__forceinline__ void copy_async_or_zeros(bool real, uint32_t offset, const void* source) {
  emulator::queue_copy(shared_row(offset), source, 16, real ? 0 : 16);
}

template <int kCount>
__forceinline__ void load_matrices(uint32_t (&words)[kCount], uint32_t offset) {
  const int lane = threadIdx.x % kWarp;
  Row own = {};
  if (lane < 8 * kCount) own = *shared_row(offset);
  const Row* rows = emulator::from_lanes(own);
  for (int matrix = 0; matrix < kCount; ++matrix) {
    words[matrix] = rows[8 * matrix + lane / 4].words[lane % 4];
  }
}

__forceinline__ void load_transposed(uint32_t (&words)[4], uint32_t offset) {
  const int lane = threadIdx.x % kWarp;
  const Row own = *shared_row(offset);
  const Row* rows = emulator::from_lanes(own);
  for (int matrix = 0; matrix < 4; ++matrix) {
    const Row* pair = rows + 8 * matrix + lane % 4 * 2;
    const int word = lane / 8, shift = lane / 4 % 2 * 16;
    words[matrix] = (pair[0].words[word] >> shift & 0xffff) | pair[1].words[word] >> shift << 16;
  }
}

template <typename T>
using Elements = std::array<T, 4 / sizeof(T)>;

template <typename T>
uint32_t blend(uint32_t scale_a, uint32_t a, uint32_t scale_b, uint32_t b) {
  Elements<T> result;
  for (size_t i = 0; i < result.size(); ++i) {
    const auto at = [&](uint32_t word) { return widen(bit_cast<Elements<T>>(word)[i]); };
    result[i] = narrow<T>(at(scale_b) * at(b) + widen(narrow<T>(at(scale_a) * at(a))));
  }
  return bit_cast<uint32_t>(result);
}

// The numbers that tensor cores see in a word. TF32 has one, without its low 13 bits.
struct Factors {
  float low, high;
  float dot(Factors other) const { return low * other.low + high * other.high; }
};
template <typename T>
Factors factors_of(uint32_t word) {
  if constexpr (sizeof(T) == 4) {
    return {bit_cast<float>(word & ~0x1fffu), 0};
  } else {
    return {widen(T{uint16_t(word)}), widen(T{uint16_t(word >> 16)})};
  }
}

template <typename T>
__attribute__((noinline)) void emulate_product(float* sums, const uint32_t (&a)[4], uint32_t b0,
                                               uint32_t b1) {
  struct Fragments {
    Factors a[4], b[2];
  } own = {{}, {factors_of<T>(b0), factors_of<T>(b1)}};
  for (int i = 0; i < 4; ++i) own.a[i] = factors_of<T>(a[i]);
  const Fragments* lanes = emulator::from_lanes(own);
  const int lane = threadIdx.x % kWarp;
  for (int i = 0; i < 4; ++i) {
    const Fragments *row = lanes + lane / 4 * 4, *column = lanes + (lane % 4 * 2 + i % 2) * 4;
    for (int word = 0; word < 8; ++word) {
      sums[i] += row[word % 4].a[word / 4 * 2 + i / 2].dot(column[word % 4].b[word / 4]);
    }
  }
}

template <typename T>
__forceinline__ void multiply_in_warp(float* sums, const uint32_t (&a)[4], uint32_t b0,
                                      uint32_t b1) {
  if (emulator::only_count_product()) return;
  if (emulator::device.capability < 80) emulator::fault("this GPU has no such mma.sync");
  emulate_product<T>(sums, a, b0, b1);
}

__forceinline__ void pin(const auto&) {}

}  // namespace fracconv
