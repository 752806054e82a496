// The instructions, from sm_80 on, that the fused convolution is written in. The tests' emulator
// has its own versions of them, so fracconv/ops/cuda_conv/fused.py checks these on each GPU.
//
// A "word" is a 32-bit register, which holds one float or two half-precision numbers. Shared memory
// is addressed in bytes from the start of the block's share.
#pragma once

#include <cuda_pipeline.h>

#include "common/cuda/launch.cuh"

#ifndef __CUDACC__
#include <emulated_tensor_cores.h>
#else

namespace fracconv {

__device__ __forceinline__ uint32_t shared_address(uint32_t offset) {
  return uint32_t(__cvta_generic_to_shared(dynamic_shared_memory())) + offset;
}

// Starts a copy of 16 bytes to shared memory, if it is `wanted`. L2 takes the source's whole line,
// whose other channels are wanted next.
__device__ __forceinline__ void copy_async_if(bool wanted, uint32_t offset, const void* source) {
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %2, 0; @p cp.async.cg.shared.global.L2::128B [%0], [%1], 16;}"
      :
      : "r"(shared_address(offset)), "l"(source), "r"(int(wanted))
      : "memory");
}

// The same, but a source that is not `real` is left unread, and 16 zeros arrive in its place.
__device__ __forceinline__ void copy_async_or_zeros(bool real, uint32_t offset,
                                                    const void* source) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :
               : "r"(shared_address(offset)), "l"(source), "r"(real ? 16 : 0)
               : "memory");
}

// Loads 2 or 4 matrices of 8 rows by 16 bytes. Lane 8 m + r gives the offset of row r of matrix m.
// Lane 4 r + w receives word w of row r of each.
template <int kCount>
__device__ __forceinline__ void load_matrices(uint32_t (&words)[kCount], uint32_t offset) {
  if constexpr (kCount == 2) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
                 : "=r"(words[0]), "=r"(words[1])
                 : "r"(shared_address(offset)));
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(shared_address(offset)));
  }
}

// The same, with each matrix of 8 x 8 half-precision numbers transposed on the way.
__device__ __forceinline__ void load_transposed(uint32_t (&words)[4], uint32_t offset) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(shared_address(offset)));
}

// scale_a a + scale_b b, on words of T.
template <typename T>
__device__ __forceinline__ uint32_t blend(uint32_t scale_a, uint32_t a, uint32_t scale_b,
                                          uint32_t b) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    constexpr uint32_t kMinusZeros = 0x80008000u;  // Before sm_90 there is no plain product.
    asm volatile("{.reg .b32 t; fma.rn.bf16x2 t, %1, %2, %5; fma.rn.bf16x2 %0, %3, %4, t;}"
                 : "=r"(a)
                 : "r"(scale_a), "r"(a), "r"(scale_b), "r"(b), "r"(kMinusZeros));
  } else if constexpr (std::is_same_v<T, Half>) {
    asm volatile("{.reg .b32 t; mul.f16x2 t, %1, %2; fma.rn.f16x2 %0, %3, %4, t;}"
                 : "=r"(a)
                 : "r"(scale_a), "r"(a), "r"(scale_b), "r"(b));
  } else {
    a = bit_cast<uint32_t>(bit_cast<float>(scale_a) * bit_cast<float>(a) +
                           bit_cast<float>(scale_b) * bit_cast<float>(b));
  }
  return a;
}

// sums += A B across a warp, where A has 16 rows, B has 8 columns, and both are 32 bytes deep.
// Lane 4 r + w holds:
//   a     word w of rows r and r + 8, then word w + 4 of the same two
//   b     words w and w + 4 of column r
//   sums  columns 2 w and 2 w + 1 of row r, then of row r + 8
template <typename T>
__device__ __forceinline__ void multiply_in_warp(float* sums, const uint32_t (&a)[4], uint32_t b0,
                                                 uint32_t b1) {
#define FRACCONV_MMA(shape, type)                                           \
  asm volatile("mma.sync.aligned." shape ".row.col.f32." type "." type      \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "        \
               "{%0, %1, %2, %3};"                                          \
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, BFloat16>) {
    FRACCONV_MMA("m16n8k16", "bf16");
  } else if constexpr (std::is_same_v<T, Half>) {
    FRACCONV_MMA("m16n8k16", "f16");
  } else {
    FRACCONV_MMA("m16n8k8", "tf32");
  }
#undef FRACCONV_MMA
}

// Hides a register's value from the compiler, which then neither works it out anew nor moves work
// on it across other volatile instructions.
__device__ __forceinline__ void pin(uint32_t& word) { asm volatile("" : "+r"(word)::"memory"); }
__device__ __forceinline__ void pin(int& word) { asm volatile("" : "+r"(word)::"memory"); }
__device__ __forceinline__ void pin(float& word) { asm volatile("" : "+f"(word)::"memory"); }
__device__ __forceinline__ void pin(const char*& address) { asm volatile("" : "+l"(address)); }

}  // namespace fracconv
#endif

namespace fracconv {

// Tensor cores ignore the low 13 bits of a float, which alone would bias the sum towards zero.
__device__ __forceinline__ uint32_t round_to_tf32(uint32_t word) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(word) : "f"(bit_cast<float>(word)));
  return word;
#else
  // Adds half of the last place that counts. As a sum of floats, it keeps infinities and NaN.
  const float power_of_two = bit_cast<float>(word & 0xff800000u);
  return bit_cast<uint32_t>(bit_cast<float>(word) + power_of_two * 0x1p-11f);
#endif
}

template <typename T>
__device__ __forceinline__ uint32_t as_operand(uint32_t word) {
  return sizeof(T) == 4 ? round_to_tf32(word) : word;
}

inline void require_shared_bytes(int bytes) {
  if (bytes <= shared_memory_limit()) return;
  throw std::invalid_argument("this map and field need " + std::to_string(bytes) +
                              " bytes of shared memory, and the GPU has " +
                              std::to_string(shared_memory_limit()));
}

// Calls `body` with a value of the element type, if tensor cores take it.
template <typename Body>
void with_tensor_core_dtype(DType dtype, Body body) {
  with_dtype(dtype, [&](auto element) {
    if constexpr (sizeof(element) < 8) body(element);
  });
}

}  // namespace fracconv
