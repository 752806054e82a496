// Kernels small enough for their costs and results to be worked out by hand. A block is one warp.
#include <cuda_runtime.h>

#include <map>
#include <string>

namespace {

constexpr int kWarp = 32, kSharedBytes = 32 * 1024;

template <int kWords>
struct alignas(4 * kWords) Words {
  int words[kWords];
};

template <typename T>
__device__ __forceinline__ T* shared() {
  return static_cast<T*>(dynamic_shared_memory());
}

__global__ void increment(int* memory, int step) {
  ++memory[(blockIdx.x * kWarp + threadIdx.x) * step];
}

__global__ void every_other_block(int* memory, int step) {
  if (blockIdx.x % 2) memory[threadIdx.x * step] = 1;
}

// Both loads of a lane hit the sectors of its neighbour's.
__global__ void add_neighbours(int* memory, int step) {
  shared<int>()[threadIdx.x] = memory[threadIdx.x] + memory[threadIdx.x + step];
}

template <int kWords>
__global__ void read_shared(int* memory, int step) {
  reinterpret_cast<Words<kWords>*>(memory)[threadIdx.x] =
      shared<Words<kWords>>()[threadIdx.x * step];
}

__global__ void half_the_lanes(int* memory, int step) {
  for (int turn = 0; turn < step; ++turn) {
    if (threadIdx.x < kWarp / 2) memory[turn * kWarp + threadIdx.x] = turn;
    __syncthreads();
  }
}

// Two groups of copies, the second half zeros. It waits for all but `step` groups.
__global__ void copy_twice(int* memory, int step) {
  auto *from = reinterpret_cast<Words<4>*>(memory) + threadIdx.x,
       *to = shared<Words<4>>() + threadIdx.x;
  emulator::queue_copy(to, from, 16);
  emulator::commit_copies();
  emulator::queue_copy(to + kWarp, from, 16, 8);
  emulator::commit_copies();
  emulator::finish_copies(step);
  from[kWarp] = to[0], from[2 * kWarp] = to[kWarp];
}

__global__ void shuffle(int* memory, int step) {
  const int lane = threadIdx.x;
  memory[lane] = __shfl_xor_sync(~0u, lane, step);
  memory[kWarp + lane] = __shfl_up_sync(~0u, lane, step);
  memory[2 * kWarp + lane] = __shfl_down_sync(~0u, lane, step);
  memory[3 * kWarp + lane] = __ballot_sync(~0u, lane < step);
}

}  // namespace

void run_example(const std::string& name, uintptr_t memory, int blocks, int step) {
  const std::map<std::string, void (*)(int*, int)> kernels = {
      {"increment", increment},
      {"every_other_block", every_other_block},
      {"add_neighbours", add_neighbours},
      {"read_4", read_shared<1>},
      {"read_8", read_shared<2>},
      {"read_16", read_shared<4>},
      {"half_the_lanes", half_the_lanes},
      {"copy_twice", copy_twice},
      {"shuffle", shuffle}};
  const cudaLaunchConfig_t config = {dim3(blocks), dim3(kWarp), kSharedBytes,
                                     emulator::current_stream};
  cudaLaunchKernelEx(&config, kernels.at(name), reinterpret_cast<int*>(memory), step);
}
