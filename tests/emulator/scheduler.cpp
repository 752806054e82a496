// Runs a grid on the CPU: one block or cluster at a time, with a fiber for each thread.
//
// Each warp runs as far ahead as the barriers let it, and each lane as far as the shuffles do. That
// is the schedule least kind to a missing barrier, and the tests run it in both directions.
#include <cuda_runtime.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "fiber.h"

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

Device device;
int64_t launches = 0, largest_grid = 0;
const cudaStream_t current_stream = reinterpret_cast<cudaStream_t>(&device);

namespace {

constexpr int kWarp = 32, kMaxThreads = 1024, kMaxCluster = 8;

struct Copy {
  void* target;
  const void* source;
  size_t bytes;
};

enum class State { at_barrier, at_cluster_barrier, at_shuffle, done };

struct Thread {
  Fiber fiber;
  State state;
  int line, distance;
  uint64_t given, received;
  std::vector<Copy> copies;
  size_t committed;
};

struct Block {
  Thread threads[kMaxThreads];
  char* shared;
};

Block cluster[kMaxCluster];
int cluster_size;
Thread* threads;  // Of the block that is running, as is `shared`.
const std::function<void()>* thread_body;
char* shared;
size_t shared_bytes;
std::map<void*, int> allowed_shared_bytes;
std::string error;
std::mutex one_grid_at_a_time;

Thread& self() { return threads[threadIdx.x]; }

uint64_t wait_at(State state, int line, uint64_t given) {
  Thread& thread = self();
  thread.state = state, thread.line = line, thread.given = given;
  thread.fiber.pause();
  return thread.received;
}

void thread_main() {
  self().fiber.arrive();
  while (true) {
    (*thread_body)();
    wait_at(State::done, 0, 0);
  }
}

bool refuse(const char* message) { return error = message, false; }

int64_t in_order(int64_t index, int64_t count) {
  return device.reversed ? count - 1 - index : index;
}

bool all_wait_alike(const Thread* first, int count) {
  return std::all_of(first, first + count, [&](const Thread& thread) {
    return thread.state == first->state && thread.line == first->line;
  });
}

// Until every lane is at a barrier or done.
bool run_warp(Thread* lanes, int count) {
  while (true) {
    for (int turn = 0; turn < count; ++turn) {
      Thread& lane = lanes[in_order(turn, count)];
      threadIdx.x = unsigned(&lane - threads);
      lane.fiber.resume(thread_main);
      if (!error.empty()) return false;
    }
    const auto shuffles = [](const Thread& lane) { return lane.state == State::at_shuffle; };
    if (std::none_of(lanes, lanes + count, shuffles)) return true;
    if (count < kWarp || !all_wait_alike(lanes, count)) return refuse("some lanes skip a shuffle");
    for (int lane = 0; lane < kWarp; ++lane)
      lanes[lane].received = lanes[lane ^ lanes[lane].distance].given;
  }
}

// Until every thread is at a cluster barrier or done.
bool run_block(int count) {
  const int warps = (count + kWarp - 1) / kWarp;
  while (true) {
    for (int turn = 0; turn < warps; ++turn) {
      const int first = int(in_order(turn, warps)) * kWarp;
      if (!run_warp(threads + first, std::min(kWarp, count - first))) return false;
    }
    if (!all_wait_alike(threads, count)) return refuse("some threads skip a barrier");
    if (threads[0].state != State::at_barrier) return true;
    uint64_t votes = 0;
    for (int i = 0; i < count; ++i) votes += threads[i].given;
    for (int i = 0; i < count; ++i) threads[i].received = votes;
  }
}

bool run_cluster(int64_t first_block, int count) {
  for (Block& block : std::span(cluster, cluster_size)) {
    memset(block.shared, 0xff, shared_bytes);  // NaN in every floating-point type.
    for (Thread& thread : std::span(block.threads, count))
      thread.copies.clear(), thread.committed = 0;
  }
  while (true) {
    int done = 0;
    for (int turn = 0; turn < cluster_size; ++turn) {
      const int rank = int(in_order(turn, cluster_size));
      blockIdx.x = unsigned(first_block + rank), threads = cluster[rank].threads,
      shared = cluster[rank].shared;
      if (!run_block(count)) return false;
      done += threads[0].state == State::done;
    }
    if (done > 0) return done == cluster_size || refuse("some blocks skip a cluster barrier");
  }
}

bool is_launchable(const cudaLaunchConfig_t& config, void* kernel) {
  const dim3 grid = config.gridDim, block = config.blockDim;
  if (grid.x < 1 || grid.x > INT32_MAX || grid.y > 65535 || grid.z > 65535)
    return refuse("too many or too few blocks");
  if (block.x < 1 || uint64_t{block.x} * block.y * block.z > kMaxThreads)
    return refuse("too many or too few threads");
  if (grid.y != 1 || grid.z != 1 || block.y != 1 || block.z != 1)
    return refuse("the emulator has one axis");
  if (config.dynamicSmemBytes >
      size_t(std::clamp(allowed_shared_bytes[kernel], 48 * 1024, device.shared_bytes))) {
    return refuse("too much shared memory");
  }
  if (cluster_size > (device.clusters ? kMaxCluster : 1) || grid.x % cluster_size) {
    return refuse("a cluster of that size cannot run");
  }
  return config.stream == current_stream || refuse("not the current stream");
}

}  // namespace

cudaError_t run_grid(const cudaLaunchConfig_t& config, void* kernel,
                     const std::function<void()>& thread) {
  const std::lock_guard lock(one_grid_at_a_time);
  error.clear();
  cluster_size = config.numAttrs ? config.attrs->val.clusterDim.x : 1;
  if (!is_launchable(config, kernel)) return cudaErrorLaunchFailure;
  gridDim = config.gridDim, blockDim = config.blockDim, thread_body = &thread;
  const int64_t clusters = gridDim.x / cluster_size, outer = device.outer_blocks;
  ++launches, largest_grid = std::max<int64_t>(largest_grid, gridDim.x);

  // Exactly as large as asked for, so that ASan sees an overrun.
  constexpr std::align_val_t kAlignment{16};
  shared_bytes = config.dynamicSmemBytes;
  const std::span blocks(cluster, cluster_size);
  for (Block& block : blocks)
    block.shared = static_cast<char*>(operator new(shared_bytes, kAlignment));
  for (int64_t turn = 0; turn < clusters && error.empty(); ++turn) {
    if (outer > 0 && turn == outer) turn = std::max(turn, clusters - outer);
    run_cluster(in_order(turn, clusters) * cluster_size, blockDim.x);
  }
  for (Block& block : blocks) operator delete(block.shared, kAlignment);
  if (error.empty()) return cudaSuccess;
  for (Block& block : blocks) {
    for (Thread& abandoned : block.threads) abandoned.fiber.reset();
  }
  return cudaErrorLaunchFailure;
}

cudaError_t allow_shared_bytes(void* kernel, int bytes) {
  if (bytes > device.shared_bytes) return refuse("too much shared memory"), cudaErrorLaunchFailure;
  allowed_shared_bytes[kernel] = bytes;
  return cudaSuccess;
}

void fault(const char* message) {
  error = message;
  wait_at(State::done, 0, 0);
  __builtin_trap();
}

int barrier(bool vote, int line) { return int(wait_at(State::at_barrier, line, vote)); }

uint64_t shuffle_xor(unsigned mask, uint64_t bits, int distance, int line) {
  if (mask != 0xffffffffu || distance < 0 || distance >= kWarp)
    fault("a shuffle must stay within a whole warp");
  self().distance = distance;
  return wait_at(State::at_shuffle, line, bits);
}

void queue_copy(void* target, const void* source, size_t bytes) {
  if ((uintptr_t(target) | uintptr_t(source)) % bytes) fault("misaligned address");
  self().copies.push_back({target, source, bytes});
}

void check_shared(uint32_t address, size_t bytes) {
  if (address % 16) fault("misaligned address");
  if (address + bytes > shared_bytes) fault("past the end of shared memory");
}

void cluster_barrier(int line) { wait_at(State::at_cluster_barrier, line, 0); }

void* in_block(void* address, int rank) {
  if (rank >= cluster_size) fault("no such block in the cluster");
  return cluster[rank].shared + (static_cast<char*>(address) - shared);
}

void commit_copies() { self().committed = self().copies.size(); }

void finish_copies() {
  Thread& thread = self();
  const auto end = thread.copies.begin() + thread.committed;
  for (auto copy = thread.copies.begin(); copy != end; ++copy)
    memcpy(copy->target, copy->source, copy->bytes);
  thread.copies.erase(thread.copies.begin(), end);
  thread.committed = 0;
}

}  // namespace emulator

void* dynamic_shared_memory() { return emulator::shared; }
const char* cudaGetErrorString(cudaError_t) { return emulator::error.c_str(); }

// The kernels are always compiled with -fsanitize=alignment, whose checks call this.
extern "C" void __ubsan_handle_type_mismatch_v1(void*, void*) {
  emulator::fault("misaligned address");
}
