// In the traced build the compiler calls one of the hooks at the end of this file before every load
// and store. Lanes run one after another, so a warp's instruction is put together afterwards: the
// n-th time that each lane passed one place in the code, since the warp last met, is one request.
#include "trace.h"

#include <cuda_runtime.h>

#include <algorithm>
#include <array>
#include <numeric>
#include <unordered_map>
#include <utility>

// The linker defines these. Between them lie this library's code and static data.
extern "C" __attribute__((visibility("hidden"))) const char __ehdr_start, _end;

namespace emulator::trace {
namespace {

constexpr int kWarp = 32, kSectorBytes = 32, kBanks = 32, kBankBytes = 4;
constexpr const char* kNames[kKinds] = {"loads",  "stores",   "shared_loads", "shared_stores",
                                        "copies", "barriers", "shuffles",     "products"};
constexpr uintptr_t kIdle = ~uintptr_t{0};

struct Request {
  size_t amount;
  std::array<uintptr_t, kWarp> global, shared;  // Each lane's address and offset, or kIdle.
};

struct Site {
  std::vector<Request> requests;
  size_t next = 0;  // For the lane that was here last.
  int lane = -1;
};

bool on = false, in_lane = false, repeated = false;
int64_t wanted_accesses, accesses;
std::vector<int64_t> accesses_of_cluster;
std::vector<Launch> finished;
std::string call;
std::map<std::tuple<std::string, size_t, Launch>, Launch> remembered;
Launch* memory;  // The present launch's place in `remembered`, if its call has a name.
std::unordered_map<uintptr_t, Site> sites;  // By code address and kind.
std::vector<std::pair<Kind, Site*>> visited;
std::vector<std::vector<uintptr_t>> sectors_of_block;
std::vector<char*> shared_memories;
size_t shared_bytes;
std::span<char> lane_stack;
const char* host_stack;

bool within(const void* address, const void* first, size_t bytes) {
  return uintptr_t(address) - uintptr_t(first) < bytes;
}

uintptr_t shared_offset(const void* address) {
  for (const char* memory : shared_memories) {
    if (within(address, memory, shared_bytes)) return static_cast<const char*>(address) - memory;
  }
  return kIdle;
}

// What a GPU would hold in registers or constants: locals, parameters, threadIdx and its like.
bool is_private(const void* address) {
  constexpr size_t kHostFrames = 64 * 1024;
  return within(address, lane_stack.data(), lane_stack.size()) ||
         within(address, &__ehdr_start, &_end - &__ehdr_start) ||
         within(address, host_stack - kHostFrames, 2 * kHostFrames);
}

void record(Kind kind, size_t amount, const void* place, uintptr_t global, uintptr_t shared) {
  Site& site = sites[uintptr_t(place) * kKinds + kind];
  const int lane = threadIdx.x % kWarp;
  if (site.lane < 0) visited.emplace_back(kind, &site);
  if (site.lane != lane) site.lane = lane, site.next = 0;
  if (site.next == site.requests.size()) {
    Request& request = site.requests.emplace_back(Request{amount});
    request.global.fill(kIdle), request.shared.fill(kIdle);
  }
  Request& request = site.requests[site.next++];
  request.global[lane] = global, request.shared[lane] = shared;
  ++accesses;
}

void access(const void* address, size_t bytes, bool write, const void* site) {
  if (!in_lane || is_private(address)) return;
  if (const uintptr_t offset = shared_offset(address); offset != kIdle) {
    record(write ? shared_stores : shared_loads, bytes, site, kIdle, offset);
  } else {
    record(write ? stores : loads, bytes, site, uintptr_t(address), kIdle);
  }
}

// A struct that is too large, or too loosely aligned, for one instruction.
void access_pieces(const void* address, size_t bytes, bool write, const void* site) {
  const size_t piece = std::gcd(uintptr_t(address) | bytes, size_t(bytes > 16 ? 16 : 4));
  for (size_t done = 0; done < bytes; done += piece)
    access(static_cast<const char*>(address) + done, piece, write, site);
}

template <typename Values>
int64_t keep_distinct(Values& values) {
  std::sort(values.begin(), values.end());
  values.erase(std::unique(values.begin(), values.end()), values.end());
  return values.size();
}

// Returns the sectors of one request, and adds them to its block's. A read and a write differ.
int64_t count_sectors(const Request& request, bool write) {
  static std::vector<uintptr_t> sectors;
  sectors.clear();
  for (const uintptr_t address : request.global) {
    if (address != kIdle) sectors.push_back(address / kSectorBytes * 2 + write);
  }
  keep_distinct(sectors);
  auto& of_block = sectors_of_block[blockIdx.x % sectors_of_block.size()];
  of_block.insert(of_block.end(), sectors.begin(), sectors.end());
  return sectors.size();
}

// Shared memory serves 128 bytes at a time: a whole warp's words, or half or a quarter of a warp's
// wider accesses. Such a group takes as many passes as its busiest bank has different words.
void count_passes(const Request& request, int64_t& passes, int64_t& groups) {
  const int width = std::max<int>(request.amount, kBankBytes), lanes = kBanks * kBankBytes / width;
  static std::vector<uintptr_t> units;
  for (int first = 0; first < kWarp; first += lanes) {
    units.clear();
    for (const uintptr_t offset : std::span(request.shared).subspan(first, lanes)) {
      if (offset != kIdle) units.push_back(offset / width);
    }
    if (!keep_distinct(units)) continue;
    int in_bank[kBanks] = {};
    for (const uintptr_t unit : units) ++in_bank[unit % lanes];
    passes += *std::max_element(in_bank, in_bank + kBanks), ++groups;
  }
}

}  // namespace

void start(int64_t accesses, const std::string& name) {
  on = true, wanted_accesses = accesses, call = name, finished.clear();
}
std::vector<Launch> stop() { return on = false, std::exchange(finished, {}); }
bool is_on() { return on; }

void begin_launch(const cudaLaunchConfig_t& config, void* kernel, std::vector<char*> shared,
                  const void* stack) {
  if (!on) return;
  shared_memories = std::move(shared), shared_bytes = config.dynamicSmemBytes;
  host_stack = static_cast<const char*>(stack), accesses = 0;
  sites.clear(), visited.clear(), accesses_of_cluster.clear();
  sectors_of_block.assign(shared_memories.size(), {});
  finished.push_back({{"symbol", static_cast<char*>(kernel) - &__ehdr_start},
                      {"blocks", config.gridDim.x},
                      {"threads", config.blockDim.x},
                      {"shared_bytes", shared_bytes},
                      {"cluster", shared_memories.size()}});
  memory = call.empty() ? nullptr : &remembered[{call, finished.size(), finished.back()}];
  repeated = memory && !memory->empty();
  if (repeated) finished.back() = *memory;
}

// Steps of the golden ratio spread any number of turns evenly, and fall in with no tiling's period.
int64_t sampled(int64_t turn, int64_t clusters) {
  if (!on) return turn;
  int64_t step = int64_t(clusters * 0.618034);
  while (std::gcd(step, clusters) != 1) ++step;
  return (turn + 1) * step % clusters;
}

// Blocks that differ, as when some hold the remainder of a map, need a larger sample.
bool has_enough() {
  if (!on || accesses_of_cluster.empty()) return on && repeated;
  const auto [least, most] = std::ranges::minmax(accesses_of_cluster);
  const bool alike = accesses_of_cluster.size() >= 3 && least >= 0.9 * most;
  return accesses / (alike ? 1 : 12) >= wanted_accesses;
}

void end_cluster() {
  if (!on) return;
  accesses_of_cluster.push_back(
      accesses - std::reduce(accesses_of_cluster.begin(), accesses_of_cluster.end()));
  for (auto& sectors : sectors_of_block) {
    finished.back()["block_sectors"] += keep_distinct(sectors);
    finished.back()["sampled_blocks"] += 1;
    sectors.clear();
  }
  if (memory) *memory = finished.back();
}

void resume_lane(std::span<char> stack) { in_lane = on, lane_stack = stack, accesses += on; }
void pause_lane() { in_lane = false; }

void pause_warp() {
  if (visited.empty()) return;
  int64_t sectors = 0, passes = 0, groups = 0;
  for (const auto& [kind, site] : visited) {
    int64_t& amount = finished.back()[kNames[kind]];
    for (const Request& request : site->requests) {
      amount += request.amount;
      if (kind > copies) continue;
      sectors += count_sectors(request, kind == stores);
      count_passes(request, passes, groups);
    }
    if (kind == stores) finished.back()["store_requests"] += site->requests.size();
    site->requests.clear(), site->lane = -1;
  }
  visited.clear();
  Launch& launch = finished.back();
  launch["warp_sectors"] += sectors, launch["passes"] += passes, launch["fewest_passes"] += groups;
}

void count(Kind kind, size_t amount, const void* site) {
  if (in_lane && amount) record(kind, amount, site, kIdle, kIdle);
}

void copy(const void* target, const void* source, size_t bytes, const void* site) {
  if (in_lane)
    record(copies, bytes, site, source ? uintptr_t(source) : kIdle, shared_offset(target));
}

}  // namespace emulator::trace

// ThreadSanitizer's interface to the compiler. Its own library is not linked.
#define FRACCONV_HOOKS(size)                                                    \
  void __tsan_read##size(void* address) {                                       \
    emulator::trace::access(address, size, false, __builtin_return_address(0)); \
  }                                                                             \
  void __tsan_write##size(void* address) {                                      \
    emulator::trace::access(address, size, true, __builtin_return_address(0));  \
  }

extern "C" {
FRACCONV_HOOKS(1)
FRACCONV_HOOKS(2)
FRACCONV_HOOKS(4)
FRACCONV_HOOKS(8)
FRACCONV_HOOKS(16)
void __tsan_read_range(void* address, size_t bytes) {
  emulator::trace::access_pieces(address, bytes, false, __builtin_return_address(0));
}
void __tsan_write_range(void* address, size_t bytes) {
  emulator::trace::access_pieces(address, bytes, true, __builtin_return_address(0));
}
void __tsan_init() {}
void __tsan_vptr_update(void*, void*) {}

// The host code's atomics, and the guards of its static variables, are routed here too.
#define FRACCONV_ATOMICS(bits)                                                           \
  uint##bits##_t __tsan_atomic##bits##_load(uint##bits##_t* address, int) {              \
    return __atomic_load_n(address, __ATOMIC_SEQ_CST);                                   \
  }                                                                                      \
  void __tsan_atomic##bits##_store(uint##bits##_t* address, uint##bits##_t value, int) { \
    __atomic_store_n(address, value, __ATOMIC_SEQ_CST);                                  \
  }
FRACCONV_ATOMICS(8)
FRACCONV_ATOMICS(32)
FRACCONV_ATOMICS(64)
}
