// Stands in for the CUDA runtime, so that the .cu files compile as ordinary C++. It offers only
// what they use. scheduler.cpp runs the threads.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <tuple>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)

struct dim3 {
  unsigned x, y, z;
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};
extern dim3 threadIdx, blockIdx, blockDim, gridDim;

enum cudaError_t { cudaSuccess, cudaErrorLaunchFailure };
enum cudaDeviceAttr { cudaDevAttrMaxSharedMemoryPerBlockOptin, cudaDevAttrMultiProcessorCount };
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

struct Device {
  bool reversed = false;  // Runs blocks, warps and lanes from last to first.
  int shared_bytes = 0, multiprocessors = 0;
  bool clusters = false;
  int64_t outer_blocks = 0;  // If positive, runs only this many blocks at each end of a grid.
};
extern Device device;
extern int64_t launches, largest_grid;
// What the bindings hand out as the current stream. A launch on any other is refused.
extern const cudaStream_t current_stream;

cudaError_t run_grid(const cudaLaunchConfig_t& config, void* kernel,
                     const std::function<void()>& thread);
cudaError_t allow_shared_bytes(void* kernel, int bytes);

// These are for device code.
[[noreturn]] void fault(const char* message);
int barrier(bool vote, int line);
uint64_t shuffle_xor(unsigned mask, uint64_t bits, int distance, int line);
void queue_copy(void* target, const void* source, size_t bytes);
void commit_copies();
void finish_copies();
void cluster_barrier(int line);
void* in_block(void* address, int rank);
void check_shared(uint32_t address, size_t bytes);

}  // namespace emulator

void* dynamic_shared_memory();
const char* cudaGetErrorString(cudaError_t);
inline cudaError_t cudaGetLastError() { return cudaSuccess; }

inline cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  const bool count = attribute == cudaDevAttrMultiProcessorCount;
  *value = count ? emulator::device.multiprocessors : emulator::device.shared_bytes;
  return cudaSuccess;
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
  return attributes->ptxVersion = emulator::device.clusters ? 90 : 75, cudaSuccess;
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

template <typename T>
T __shfl_xor_sync(unsigned mask, T value, int distance, int line = __builtin_LINE()) {
  uint64_t bits = 0;
  memcpy(&bits, &value, sizeof value);
  bits = emulator::shuffle_xor(mask, bits, distance, line);
  memcpy(&value, &bits, sizeof value);
  return value;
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
