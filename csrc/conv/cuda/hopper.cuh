// The Hopper (sm_90a) instructions that the fused convolution uses. The tests' emulator has its own
// versions of them.
#pragma once

#include <cuda_runtime.h>

#include <concepts>

#include "common/scalar.h"

namespace fracconv {

// Describes a B operand in shared memory, 32 bytes deep: two runs of 16 bytes to a column, with the
// columns side by side and the second run `run_bytes` after the first.
__device__ __forceinline__ uint64_t describe_operand(uint32_t address, uint32_t run_bytes) {
  constexpr uint64_t kEightColumns = 8 * 16;
  return address >> 4 | uint64_t{run_bytes >> 4} << 16 | kEightColumns >> 4 << 32;
}

}  // namespace fracconv

#ifndef __CUDACC__
#include <emulated_hopper.h>
#else

namespace fracconv {

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return uint32_t(__cvta_generic_to_shared(pointer));
}

// Lane 8 m + r gives the address of row r of matrix m, 16 bytes long. Lane 4 r + w receives word w
// of row r of each of the four.
__device__ __forceinline__ void load_matrices(uint32_t (&words)[4], uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(address));
}

// scale_a a + scale_b b, on words that each hold one float or two half-precision numbers.
template <typename T>
__device__ __forceinline__ uint32_t blend(uint32_t scale_a, uint32_t a, uint32_t scale_b,
                                          uint32_t b) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    asm volatile("{.reg .b32 t; mul.bf16x2 t, %1, %2; fma.rn.bf16x2 %0, %3, %4, t;}"
                 : "=r"(a)
                 : "r"(scale_a), "r"(a), "r"(scale_b), "r"(b));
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

// Tensor cores would otherwise cut the low bits off, which biases the sum.
__device__ __forceinline__ uint32_t round_to_tf32(uint32_t word) {
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(word) : "f"(bit_cast<float>(word)));
  return word;
}

// Makes this thread's writes to shared memory visible to the tensor cores.
__device__ __forceinline__ void publish_operands() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}
__device__ __forceinline__ void begin_products() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}
__device__ __forceinline__ void commit_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}
__device__ __forceinline__ void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
}
// Keeps the compiler from moving work on these registers across the calls above.
__device__ __forceinline__ void pin(std::integral auto& word) {
  asm volatile("" : "+r"(word)::"memory");
}
template <int kCount>
__device__ __forceinline__ void pin(float (&sums)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(sums[i])::"memory");
}

// clang-format off
#define FRACCONV_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define FRACCONV_16(i) FRACCONV_4(i), FRACCONV_4(i + 4), FRACCONV_4(i + 8), FRACCONV_4(i + 12)
#define FRACCONV_48_SUMS \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, " \
  "%20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34, %35, %36, %37, " \
  "%38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define FRACCONV_MULTIPLY(types, flags) \
  if constexpr (kCount == 48) { \
    asm volatile("wgmma.mma_async.sync.aligned.m64n96" types " {" FRACCONV_48_SUMS "}, " \
                 "{%48, %49, %50, %51}, %52, " flags ";" \
                 : FRACCONV_16(0), FRACCONV_16(16), FRACCONV_16(32) \
                 : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "l"(b)); \
  } else { \
    asm volatile("wgmma.mma_async.sync.aligned.m64n128" types " {" FRACCONV_48_SUMS ", " \
                 "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63}, " \
                 "{%64, %65, %66, %67}, %68, " flags ";" \
                 : FRACCONV_16(0), FRACCONV_16(16), FRACCONV_16(32), FRACCONV_16(48) \
                 : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "l"(b)); \
  }
// clang-format on

// Starts sums += A B for four warps, each with 16 rows of A, 32 bytes deep. Lane 4 r + w holds word
// w of rows r (a0) and r + 8 (a1), and word w + 4 of the same (a2, a3). Of every eight columns of
// the result it holds 2 w and 2 w + 1, in row r and then in row r + 8.
template <typename T, int kCount>
__device__ __forceinline__ void multiply(float (&sums)[kCount], uint32_t a0, uint32_t a1,
                                         uint32_t a2, uint32_t a3, uint64_t b) {
  static_assert(kCount == 48 || kCount == 64);
  if constexpr (std::is_same_v<T, BFloat16>) {
    FRACCONV_MULTIPLY("k16.f32.bf16.bf16", "1, 1, 1, 0")
  } else if constexpr (std::is_same_v<T, Half>) {
    FRACCONV_MULTIPLY("k16.f32.f16.f16", "1, 1, 1, 0")
  } else {
    FRACCONV_MULTIPLY("k8.f32.tf32.tf32", "1, 1, 1")
  }
}

}  // namespace fracconv
#endif
