// Neighbouring elements that a thread moves with one instruction.
#pragma once

#include <cuda_pipeline.h>
#include <cuda_runtime.h>

#include "common/scalar.h"

namespace fracconv {

constexpr int kPackBytes = 16;

template <typename T>
constexpr int kPackWidth = kPackBytes / sizeof(T);

template <typename T, int kWidth = kPackWidth<T>>
struct alignas(sizeof(T) * kWidth) Pack {
  // Half-precision elements go in pairs: a GPU converts two in one instruction.
  static constexpr bool kPaired = sizeof(T) == 2 && kWidth > 1;
  std::conditional_t<kPaired, uint32_t, T> words[kPaired ? kWidth / 2 : kWidth];

  __device__ __forceinline__ RealOf<T> operator[](int index) const {
    if constexpr (!kPaired) {
      return widen(words[index]);
    } else if constexpr (std::is_same_v<T, BFloat16>) {
      return bit_cast<float>(index % 2 ? words[index / 2] & 0xffff0000u : words[index / 2] << 16);
    } else {
      return widen(T{uint16_t(words[index / 2] >> index % 2 * 16)});
    }
  }

  __device__ __forceinline__ static Pack from(const RealOf<T> (&values)[kWidth]) {
    Pack pack;
#pragma unroll
    for (int index = 0; index < kWidth; index += kPaired ? 2 : 1) {
      if constexpr (kPaired) {
        pack.words[index / 2] = narrow_pair(values[index], values[index + 1]);
      } else {
        pack.words[index] = narrow<T>(values[index]);
      }
    }
    return pack;
  }

  __device__ __forceinline__ static const Pack& at(const T* address) {
    return *reinterpret_cast<const Pack*>(address);
  }
  __device__ __forceinline__ static Pack& at(T* address) {
    return *reinterpret_cast<Pack*>(address);
  }

  // Writes to global memory in one instruction. nvcc often splits a plain assignment into words.
  __device__ __forceinline__ void store(T* address) const {
#ifdef __CUDA_ARCH__
    if constexpr (sizeof(Pack) >= 8) {
      using Vector = std::conditional_t<sizeof(Pack) == 16, uint4, uint2>;
      return __stwb(reinterpret_cast<Vector*>(address), bit_cast<Vector>(*this));
    }
#endif
    at(address) = *this;
  }

 private:
  __device__ __forceinline__ static uint32_t narrow_pair(float low, float high) {
#ifdef __CUDA_ARCH__
    if constexpr (std::is_same_v<T, Half>) {
      return bit_cast<uint32_t>(__half2_raw(__floats2half2_rn(low, high)));
    } else {
      return bit_cast<uint32_t>(__nv_bfloat162_raw(__floats2bfloat162_rn(low, high)));
    }
#else
    return narrow<T>(low).bits | uint32_t{narrow<T>(high).bits} << 16;
#endif
  }
};

// Starts to copy 2, 4, 8 or 16 aligned bytes from memory to shared memory. They have arrived after
// __pipeline_commit() and __pipeline_wait_prior(0).
template <int kBytes>
__device__ __forceinline__ void start_copy(void* target, const void* source) {
  if constexpr (kBytes == 2) {  // Too few for an asynchronous copy.
    *static_cast<uint16_t*>(target) = *static_cast<const uint16_t*>(source);
  } else {
    __pipeline_memcpy_async(target, source, kBytes);
  }
}

}  // namespace fracconv
