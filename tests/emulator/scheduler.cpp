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
#include "trace.h"

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

Device device;
decltype(grids) grids;
const cudaStream_t current_stream = reinterpret_cast<cudaStream_t>(&device);

namespace {

constexpr int kWarp = 32, kMaxThreads = 1024, kMaxCluster = 8;

struct Copy {
  void* target;
  const void* source;
  size_t bytes, zero_bytes;
  size_t group;
};

enum class State { at_barrier, at_cluster_barrier, at_shuffle, done };

struct Thread {
  Fiber fiber;
  State state;
  int line;
  uint64_t given, received;  // At a barrier, votes. At a shuffle, the size of the offer is given.
  const void* offer;
  std::vector<Copy> copies;
  size_t committed;  // Groups of copies.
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
alignas(16) char offers[kWarp * kMaxOffer];  // Of the warp that is running.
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
    return thread.state == first->state && thread.line == first->line &&
           (thread.state != State::at_shuffle || thread.given == first->given);
  });
}

// Until every lane is at a barrier or done.
bool run_warp(Thread* lanes, int count) {
  while (true) {
    for (int turn = 0; turn < count; ++turn) {
      Thread& lane = lanes[in_order(turn, count)];
      threadIdx.x = unsigned(&lane - threads);
      trace::resume_lane(lane.fiber.stack());
      lane.fiber.resume(thread_main);
      trace::pause_lane();
      if (!error.empty()) return false;
    }
    trace::pause_warp();
    const auto shuffles = [](const Thread& lane) { return lane.state == State::at_shuffle; };
    if (std::none_of(lanes, lanes + count, shuffles)) return true;
    if (count < kWarp || !all_wait_alike(lanes, count)) return refuse("some lanes skip a shuffle");
    for (int lane = 0; lane < kWarp; ++lane)
      memcpy(offers + lane * lanes->given, lanes[lane].offer, lanes->given);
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

int cluster_size_of(const cudaLaunchConfig_t& config) {
  return config.numAttrs ? config.attrs->val.clusterDim.x : 1;
}

bool fits_shared_memory(const cudaLaunchConfig_t& config, void* kernel) {
  return config.dynamicSmemBytes <=
         size_t(std::clamp(allowed_shared_bytes[kernel], 48 * 1024, device.shared_bytes));
}

bool is_launchable(const cudaLaunchConfig_t& config, void* kernel) {
  const dim3 grid = config.gridDim, block = config.blockDim;
  if (grid.x < 1 || grid.x > INT32_MAX || grid.y > 65535 || grid.z > 65535)
    return refuse("too many or too few blocks");
  if (block.x < 1 || uint64_t{block.x} * block.y * block.z > kMaxThreads)
    return refuse("too many or too few threads");
  if (grid.y != 1 || grid.z != 1 || block.y != 1 || block.z != 1)
    return refuse("the emulator has one axis");
  if (!fits_shared_memory(config, kernel)) return refuse("too much shared memory");
  if (cluster_size > device.largest_cluster || grid.x % cluster_size) {
    return refuse("a cluster of that size cannot run");
  }
  return config.stream == current_stream || refuse("not the current stream");
}

}  // namespace

cudaError_t run_grid(const cudaLaunchConfig_t& config, void* kernel,
                     const std::function<void()>& thread) {
  const std::lock_guard lock(one_grid_at_a_time);
  error.clear();
  cluster_size = cluster_size_of(config);
  if (!is_launchable(config, kernel)) return cudaErrorLaunchFailure;
  gridDim = config.gridDim, blockDim = config.blockDim, thread_body = &thread;
  const int64_t clusters = gridDim.x / cluster_size, outer = device.outer_blocks;
  grids.emplace_back(gridDim.x, blockDim.x, config.dynamicSmemBytes, cluster_size);

  // Exactly as large as asked for, so that ASan sees an overrun.
  constexpr std::align_val_t kAlignment{16};
  shared_bytes = config.dynamicSmemBytes;
  const std::span blocks(cluster, cluster_size);
  for (Block& block : blocks)
    block.shared = static_cast<char*>(operator new(shared_bytes, kAlignment));
  std::vector<char*> shared_memories;
  for (Block& block : blocks) shared_memories.push_back(block.shared);
  trace::begin_launch(config, kernel, shared_memories, &thread);
  for (int64_t turn = 0; turn < clusters && error.empty() && !trace::has_enough(); ++turn) {
    if (outer > 0 && turn == outer) turn = std::max(turn, clusters - outer);
    run_cluster(trace::sampled(in_order(turn, clusters), clusters) * cluster_size, blockDim.x);
    trace::end_cluster();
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

int attribute(cudaDeviceAttr name) {
  switch (name) {
    case cudaDevAttrClusterLaunch: return device.capability >= 90;
    case cudaDevAttrComputeCapabilityMajor: return device.capability / 10;
    case cudaDevAttrComputeCapabilityMinor: return device.capability % 10;
    case cudaDevAttrL2CacheSize: return device.l2_bytes;
    case cudaDevAttrMaxBlocksPerMultiprocessor: return device.resident_blocks;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return device.shared_bytes;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor:
      return device.shared_bytes + device.reserved_bytes;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return device.resident_warps * kWarp;
    case cudaDevAttrMultiProcessorCount: return device.multiprocessors;
    case cudaDevAttrReservedSharedMemoryPerBlock: return device.reserved_bytes;
  }
  __builtin_trap();
}

// As if each block had a multiprocessor to itself.
int active_clusters(const cudaLaunchConfig_t& config, void* kernel) {
  const std::lock_guard lock(one_grid_at_a_time);
  const int size = cluster_size_of(config);
  if (size > device.largest_cluster || !fits_shared_memory(config, kernel)) return 0;
  return device.multiprocessors / size;
}

void fault(const char* message) {
  error = message;
  wait_at(State::done, 0, 0);
  __builtin_trap();
}

int barrier(bool vote, int line) {
  trace::count(trace::barriers, 1, __builtin_return_address(0));
  return int(wait_at(State::at_barrier, line, vote));
}

const void* exchange(const void* offer, size_t bytes, int line) {
  self().offer = offer;
  wait_at(State::at_shuffle, line, bytes);
  return offers;
}

int shuffle_source(unsigned mask, int lane, size_t bytes) {
  if (mask != 0xffffffffu || lane < 0 || lane >= kWarp)
    fault("a shuffle must stay within a whole warp");
  trace::count(trace::shuffles, (bytes + 3) / 4, __builtin_return_address(0));
  return lane;
}

bool only_count_product() {
  trace::count(trace::products, 1, __builtin_return_address(0));
  return trace::is_on();
}

void queue_copy(void* target, const void* source, size_t bytes, size_t zero_bytes) {
  if (zero_bytes > bytes) fault("more zeros than the copy holds");
  if ((uintptr_t(target) | (zero_bytes < bytes ? uintptr_t(source) : 0)) % bytes)
    fault("misaligned address");
  trace::copy(target, zero_bytes < bytes ? source : nullptr, bytes, __builtin_return_address(0));
  self().copies.push_back({target, source, bytes - zero_bytes, zero_bytes, self().committed});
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

void commit_copies() { ++self().committed; }

void finish_copies(size_t groups_left) {
  Thread& thread = self();
  auto copy = thread.copies.begin();
  for (; copy != thread.copies.end() && copy->group + groups_left < thread.committed; ++copy) {
    if (copy->bytes) memcpy(copy->target, copy->source, copy->bytes);
    memset(static_cast<char*>(copy->target) + copy->bytes, 0, copy->zero_bytes);
  }
  thread.copies.erase(thread.copies.begin(), copy);
}

}  // namespace emulator

void* dynamic_shared_memory() { return emulator::shared; }
const char* cudaGetErrorString(cudaError_t) { return emulator::error.c_str(); }

// The kernels are always compiled with -fsanitize=alignment, whose checks call this.
extern "C" void __ubsan_handle_type_mismatch_v1(void*, void*) {
  emulator::fault("misaligned address");
}
