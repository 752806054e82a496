// Checked kernel launches, and what the current GPU allows.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "common/kernel.h"

namespace fracconv {

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xffffffffu;
constexpr int kSectorBytes = 32;  // The least that memory moves.
constexpr int kLineBytes = 128;   // A line of the caches, and one word from each shared bank.

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  throw std::runtime_error(std::string("fracconv: CUDA error: ") + cudaGetErrorString(status));
}

inline int current_device() {
  int device = 0;
  check(cudaGetDevice(&device));
  return device;
}

inline int device_attribute(cudaDeviceAttr attribute) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, attribute, current_device()));
  return value;
}

inline int shared_memory_limit() {
  return device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
}
inline int multiprocessor_count() { return device_attribute(cudaDevAttrMultiProcessorCount); }

// The most shared memory that a block may take if `blocks` of them are to share a multiprocessor.
inline int shared_memory_for_each_of(int blocks) {
  constexpr int kGrain = 256;  // No GPU hands shared memory out in larger units.
  const int part = device_attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor) / blocks;
  return part / kGrain * kGrain - device_attribute(cudaDevAttrReservedSharedMemoryPerBlock);
}

// Grids have one axis, because only the first may pass 65,535.
struct Grid {
  int64_t blocks;
  int threads;
  int64_t shared_bytes = 0;
  int cluster = 1;  // Consecutive blocks that run together and can write to each other.
};

// Calls `use` with the runtime's description of `grid`, once `kernel` is ready for it.
template <typename Kernel, typename Use>
cudaError_t with_launch_config(Kernel* kernel, const Grid& grid, void* stream, Use use) {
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
  config.stream = static_cast<cudaStream_t>(stream);
  cudaLaunchAttribute cluster = {cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {unsigned(grid.cluster), 1, 1};
  config.attrs = &cluster, config.numAttrs = grid.cluster > 1;
  return use(&config);
}

template <typename... Parameters, typename... Arguments>
void launch(void (*kernel)(Parameters...), Grid grid, Context& context,
            const Arguments&... arguments) {
  if (grid.blocks == 0) return;
  check(with_launch_config(kernel, grid, context.stream, [&](const cudaLaunchConfig_t* config) {
    return cudaLaunchKernelEx(config, kernel, arguments...);
  }));
}

// Whether the GPU says that it has room for a cluster of `grid`. Small GPUs and slices of large
// ones take fewer blocks to a cluster than the architecture allows.
template <typename Kernel>
bool can_launch_clusters(Kernel* kernel, const Grid& grid) {
  if (!device_attribute(cudaDevAttrClusterLaunch)) return false;
  // A new GPU may be running code that was built for an older one, with no cluster instructions.
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, kernel));
  if (attributes.ptxVersion < 90) return false;
  int clusters = 0;
  const cudaError_t status =
      with_launch_config(kernel, grid, nullptr, [&](const cudaLaunchConfig_t* config) {
        return cudaOccupancyMaxActiveClusters(&clusters, kernel, config);
      });
  cudaGetLastError();  // A size that it refuses is an answer, and must not fail a later call.
  return status == cudaSuccess && clusters > 0;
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
