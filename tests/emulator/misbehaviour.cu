// Kernels and launches that a GPU would refuse, to show that the emulator does too.
#include "common/cuda/launch.cuh"
#include "common/cuda/pack.cuh"

namespace fracconv {
namespace {

__global__ void idle() {}
__global__ void skip_barrier() {
  if (threadIdx.x != 40) __syncthreads();
}
__global__ void skip_shuffle() {
  if (threadIdx.x != 40) __shfl_xor_sync(kAllLanes, 1, 1);
}
__global__ void misalign(int offset) { Pack<float>::at(shared_memory<float>() + offset) = {}; }
__global__ void read_unwritten() {
  if (std::isnan(*shared_memory<float>())) emulator::fault("shared memory starts as NaN");
}

struct NoMemory : Context {
  void* allocate(int64_t) override { return nullptr; }
};

}  // namespace
}  // namespace fracconv

void misbehave(const std::string& fault) {
  using namespace fracconv;
  NoMemory context;
  context.stream = fault == "stream" ? nullptr : emulator::current_stream;
  if (fault == "stream") launch(idle, {1, 32}, context);
  if (fault == "threads") launch(idle, {1, 1025}, context);
  if (fault == "blocks") launch(idle, {int64_t{1} << 31, 32}, context);
  if (fault == "shared") launch(idle, {1, 32, shared_memory_limit() + 1}, context);
  if (fault == "barrier") launch(skip_barrier, {1, 64}, context);
  if (fault == "shuffle") launch(skip_shuffle, {1, 64}, context);
  if (fault == "alignment") launch(misalign, {1, 32, 64}, context, 1);
  if (fault == "unwritten") launch(read_unwritten, {1, 32, 4}, context);
}
