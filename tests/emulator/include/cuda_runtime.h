// Stands in for the CUDA runtime, so that the .cu files compile as ordinary C++. It offers only
// what they use. scheduler.cpp runs the threads.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <tuple>
#include <vector>

#define __global__
#define __device__
#ifdef FRACCONV_TRACE  // Each access then has a code address of its own, as on a GPU.
#define __forceinline__ inline __attribute__((always_inline))
#else
#define __forceinline__ inline
#endif
#define __launch_bounds__(...)

struct dim3 {
  unsigned x, y, z;
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};
extern dim3 threadIdx, blockIdx, blockDim, gridDim;

enum cudaError_t { cudaSuccess, cudaErrorLaunchFailure };
enum cudaDeviceAttr {
  cudaDevAttrClusterLaunch,
  cudaDevAttrComputeCapabilityMajor,
  cudaDevAttrComputeCapabilityMinor,
  cudaDevAttrL2CacheSize,
  cudaDevAttrMaxBlocksPerMultiprocessor,
  cudaDevAttrMaxSharedMemoryPerBlockOptin,
  cudaDevAttrMaxSharedMemoryPerMultiprocessor,
  cudaDevAttrMaxThreadsPerMultiProcessor,
  cudaDevAttrMultiProcessorCount,
  cudaDevAttrReservedSharedMemoryPerBlock,
};
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };
using cudaStream_t = struct Stream*;

enum cudaLaunchAttributeID { cudaLaunchAttributeClusterDimension };
struct cudaLaunchAttribute {
  cudaLaunchAttributeID id;
  struct {
    dim3 clusterDim;
  } val;
};
struct cudaFuncAttributes {
  int ptxVersion;
};

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
  cudaLaunchAttribute* attrs;
  unsigned numAttrs;
};

namespace emulator {

// As in cards.py.
struct Device {
  int capability = 0, multiprocessors = 0;
  int shared_bytes = 0, reserved_bytes = 0;  // For a block, and what the driver adds to each.
  int resident_warps = 0, resident_blocks = 0, l2_bytes = 0, largest_cluster = 1;
  bool reversed = false;     // Runs blocks, warps and lanes from last to first.
  int64_t outer_blocks = 0;  // If positive, runs only this many blocks at each end of a grid.
};
extern Device device;
// Of every launch since the emulator was attached: blocks, threads, shared bytes, cluster size.
extern std::vector<std::tuple<int64_t, int, int, int>> grids;
// What the bindings hand out as the current stream. A launch on any other is refused.
extern const cudaStream_t current_stream;

cudaError_t run_grid(const cudaLaunchConfig_t& config, void* kernel,
                     const std::function<void()>& thread);
cudaError_t allow_shared_bytes(void* kernel, int bytes);

int attribute(cudaDeviceAttr name);
int active_clusters(const cudaLaunchConfig_t& config, void* kernel);

// These are for device code.
[[noreturn]] void fault(const char* message);
int barrier(bool vote, int line);
// The last `zero_bytes` are not read, and become zeros.
void queue_copy(void* target, const void* source, size_t bytes, size_t zero_bytes = 0);
void commit_copies();
void finish_copies(size_t groups_left = 0);

constexpr size_t kMaxOffer = 64;
const void* exchange(const void* offer, size_t bytes, int line);
// Every lane of the warp offers a value, and sees all 32 until it next waits for anything.
template <typename T>
const T* from_lanes(const T& offer, int line = __builtin_LINE()) {
  static_assert(sizeof(T) <= kMaxOffer);
  return static_cast<const T*>(exchange(&offer, sizeof(T), line));
}
int shuffle_source(unsigned mask, int lane, size_t bytes);

// A tensor-core product's stand-in calls this first, and returns at once if it is true: the kernel
// report counts products, and has no use for their values.
bool only_count_product();
void cluster_barrier(int line);
void* in_block(void* address, int rank);
void check_shared(uint32_t address, size_t bytes);

}  // namespace emulator

void* dynamic_shared_memory();
const char* cudaGetErrorString(cudaError_t);
inline cudaError_t cudaGetLastError() { return cudaSuccess; }

inline cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  return *value = emulator::attribute(attribute), cudaSuccess;
}

template <typename Kernel>
cudaError_t cudaFuncSetAttribute(Kernel* kernel, cudaFuncAttribute, int bytes) {
  return emulator::allow_shared_bytes(reinterpret_cast<void*>(kernel), bytes);
}

template <typename... Parameters, typename... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               const Arguments&... arguments) {
  static_assert((sizeof(Parameters) + ... + 0) <= 4096, "a kernel's parameters take at most 4 KB");
  const std::tuple<Parameters...> copies(arguments...);
  return emulator::run_grid(*config, reinterpret_cast<void*>(kernel),
                            [&] { std::apply(kernel, copies); });
}

template <typename Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, Kernel*) {
  return attributes->ptxVersion = emulator::device.capability, cudaSuccess;
}

template <typename Kernel>
cudaError_t cudaOccupancyMaxActiveClusters(int* count, Kernel* kernel,
                                           const cudaLaunchConfig_t* config) {
  return *count = emulator::active_clusters(*config, reinterpret_cast<void*>(kernel)), cudaSuccess;
}

inline void sync_cluster(int line = __builtin_LINE()) { emulator::cluster_barrier(line); }
template <typename T>
T* in_block(T* address, int rank) {
  return static_cast<T*>(emulator::in_block(address, rank));
}

inline void __syncthreads(int line = __builtin_LINE()) { emulator::barrier(false, line); }
inline int __syncthreads_count(int vote, int line = __builtin_LINE()) {
  return emulator::barrier(vote, line);
}
inline int __syncthreads_or(int vote, int line = __builtin_LINE()) {
  return emulator::barrier(vote, line) > 0;
}

inline void __syncwarp(unsigned mask = ~0u, int line = __builtin_LINE()) {
  emulator::from_lanes(emulator::shuffle_source(mask, 0, 0), line);
}

template <typename T>
T __shfl_sync(unsigned mask, T value, int lane, int line = __builtin_LINE()) {
  const int source = emulator::shuffle_source(mask, lane, sizeof(T));
  return emulator::from_lanes(value, line)[source];
}
template <typename T>
T __shfl_xor_sync(unsigned mask, T value, int distance, int line = __builtin_LINE()) {
  return __shfl_sync(mask, value, threadIdx.x % 32 ^ distance, line);
}
template <typename T>
T __shfl_up_sync(unsigned mask, T value, unsigned distance, int line = __builtin_LINE()) {
  const unsigned lane = threadIdx.x % 32;
  return __shfl_sync(mask, value, lane < distance ? lane : lane - distance, line);
}
template <typename T>
T __shfl_down_sync(unsigned mask, T value, unsigned distance, int line = __builtin_LINE()) {
  const unsigned lane = threadIdx.x % 32;
  return __shfl_sync(mask, value, lane + distance < 32 ? lane + distance : lane, line);
}
inline unsigned __ballot_sync(unsigned mask, int vote, int line = __builtin_LINE()) {
  emulator::shuffle_source(mask, 0, 0);
  const int* votes = emulator::from_lanes(vote, line);
  unsigned bits = 0;
  for (int lane = 0; lane < 32; ++lane) bits |= unsigned(votes[lane] != 0) << lane;
  return bits;
}

// For integers only, so that a floating-point atomic does not compile.
inline int atomicExch(int* address, int value) {
  const int old = *address;
  return *address = value, old;
}
inline int atomicAdd(int* address, int value) { return atomicExch(address, *address + value); }
inline int atomicCAS(int* address, int expected, int value) {
  return atomicExch(address, *address == expected ? value : *address);
}
