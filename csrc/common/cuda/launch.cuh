// Checked kernel launches, and what the current GPU allows.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "common/kernel.h"

namespace fracconv {

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xffffffffu;

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  throw std::runtime_error(std::string("fracconv: CUDA error: ") + cudaGetErrorString(status));
}

inline int device_attribute(cudaDeviceAttr attribute) {
  int device = 0, value = 0;
  check(cudaGetDevice(&device));
  check(cudaDeviceGetAttribute(&value, attribute, device));
  return value;
}

inline int shared_memory_limit() {
  return device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
}
inline int multiprocessor_count() { return device_attribute(cudaDevAttrMultiProcessorCount); }

// Grids have one axis, because only the first may pass 65,535.
struct Grid {
  int64_t blocks;
  int threads;
  int64_t shared_bytes = 0;
  int cluster = 1;  // Consecutive blocks that run together and can write to each other.
};

template <typename... Parameters, typename... Arguments>
void launch(void (*kernel)(Parameters...), Grid grid, Context& context,
            const Arguments&... arguments) {
  if (grid.blocks == 0) return;
  if (grid.blocks > INT32_MAX) throw std::invalid_argument("input is too large for a CUDA grid");
  if (grid.shared_bytes > 48 * 1024) {
    // Always the limit: two threads that set different sizes could undo each other.
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               shared_memory_limit()));
  }
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(unsigned(grid.blocks));
  config.blockDim = dim3(grid.threads);
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = static_cast<cudaStream_t>(context.stream);
  cudaLaunchAttribute cluster = {cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {unsigned(grid.cluster), 1, 1};
  config.attrs = &cluster, config.numAttrs = grid.cluster > 1;
  check(cudaLaunchKernelEx(&config, kernel, arguments...));
}

// Asks the kernel, not the GPU: a new GPU may be running code that was built for an older one.
template <typename Kernel>
int largest_cluster(Kernel* kernel) {
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, kernel));
  return attributes.ptxVersion >= 90 ? 8 : 1;
}

// All shared memory is dynamic, so that the emulator knows its size and can poison it.
#ifdef __CUDACC__
__device__ __forceinline__ void* dynamic_shared_memory() {
  extern __shared__ __align__(16) unsigned char bytes[];
  return bytes;
}

__device__ __forceinline__ void sync_cluster() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
#endif
}

// The same place in the shared memory of another block of the cluster.
template <typename T>
__device__ __forceinline__ T* in_block(T* address, int rank) {
#if __CUDA_ARCH__ >= 900
  asm("mapa.u64 %0, %0, %1;" : "+l"(address) : "r"(rank));
#endif
  return address;
}
#endif

template <typename T>
__device__ __forceinline__ T* shared_memory() {
  return static_cast<T*>(dynamic_shared_memory());
}

__device__ __forceinline__ int64_t global_thread() {
  return int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
}

// Takes the last digit, in base `radix`, off `index`.
__device__ __forceinline__ int64_t pop_digit(int64_t& index, int64_t radix) {
  const uint64_t whole = index;
  index = int64_t(whole / uint64_t(radix));
  return int64_t(whole) - index * radix;
}

inline int next_power_of_two(int64_t count, int limit) {
  int power = 1;
  while (power < count && power < limit) power *= 2;
  return power;
}

}  // namespace fracconv
