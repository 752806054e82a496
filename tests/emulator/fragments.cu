// Runs one tensor-core instruction's stand-in in one warp, for test_fragments.py.
#include "conv/cuda/fused/tensor_cores.cuh"

namespace fracconv {
namespace {

struct Lane {
  uint32_t given[6];  // A product's a and b, or a row of a matrix.
  uint32_t received[4];
};

template <typename T>
__global__ void multiply(Lane* lanes) {
  Lane& lane = lanes[threadIdx.x];
  const uint32_t a[4] = {lane.given[0], lane.given[1], lane.given[2], lane.given[3]};
  float sums[4] = {};
  multiply_in_warp<T>(sums, a, lane.given[4], lane.given[5]);
  memcpy(lane.received, sums, sizeof sums);
}

template <int kCount, bool kTransposed>
__global__ void load(Lane* lanes) {
  Lane& lane = lanes[threadIdx.x];
  const uint32_t offset = threadIdx.x * 7 % kWarp * 16;  // Rows may lie anywhere.
  memcpy(shared_memory<char>() + offset, lane.given, 16);
  __syncthreads();
  uint32_t words[kCount];
  if constexpr (kTransposed) {
    load_transposed(words, offset);
  } else {
    load_matrices(words, offset);
  }
  memcpy(lane.received, words, sizeof words);
}

}  // namespace

extern "C" __attribute__((visibility("default"))) int run_instruction(const char* name,
                                                                      Lane* lanes) {
  const std::string wanted = name;
  const auto kernel = wanted == "float16"    ? multiply<Half>
                      : wanted == "bfloat16" ? multiply<BFloat16>
                      : wanted == "float32"  ? multiply<float>
                      : wanted == "x2"       ? load<2, false>
                      : wanted == "x4"       ? load<4, false>
                                             : load<4, true>;
  const cudaLaunchConfig_t config = {dim3(1), dim3(kWarp), kWarp * 16, emulator::current_stream};
  return cudaLaunchKernelEx(&config, kernel, lanes);
}

}  // namespace fracconv
