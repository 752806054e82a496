// Hopper's (sm_90a) asynchronous products. As with tensor_cores.cuh, the tests' emulator has its
// own versions of them.
#pragma once

#include "conv/cuda/fused/tensor_cores.cuh"

namespace fracconv {

// Describes a B operand in shared memory, 32 bytes deep: two runs of 16 bytes to a column, with the
// columns side by side and the second run `run_bytes` after the first.
__device__ __forceinline__ uint64_t describe_operand(uint32_t offset, uint32_t run_bytes) {
  constexpr uint64_t kEightColumns = 8 * 16;
  return shared_address(offset) >> 4 | uint64_t{run_bytes >> 4} << 16 | kEightColumns >> 4 << 32;
}

}  // namespace fracconv

#ifndef __CUDACC__
#include <emulated_hopper.h>
#else

namespace fracconv {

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
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b)); \
  } else { \
    asm volatile("wgmma.mma_async.sync.aligned.m64n128" types " {" FRACCONV_48_SUMS ", " \
                 "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63}, " \
                 "{%64, %65, %66, %67}, %68, " flags ";" \
                 : FRACCONV_16(0), FRACCONV_16(16), FRACCONV_16(32), FRACCONV_16(48) \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b)); \
  }
// clang-format on

// Starts sums += A B for four warps, each with 16 rows of A. Registers are laid out as for
// multiply_in_warp, with four sums for every eight columns of B.
template <typename T, int kCount>
__device__ __forceinline__ void multiply_in_group(float (&sums)[kCount], const uint32_t (&a)[4],
                                                  uint64_t b) {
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
