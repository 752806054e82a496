// Counts what kernels do with memory, for the kernel report. Until start() it does nothing.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

struct cudaLaunchConfig_t;

namespace emulator::trace {

// What a warp can issue. Memory instructions count as the bytes that one lane moves.
enum Kind {
  loads,
  stores,
  shared_loads,
  shared_stores,
  copies,
  barriers,
  shuffles,
  products,
  kKinds
};

// A launch's sizes, and the counts of the blocks that ran. kernel_report/launches.py reads them.
using Launch = std::map<std::string, int64_t>;

// Of each launch, only a sample of blocks runs: until they have made `accesses` accesses.
// If the call has a name, a launch that it has made before, with the same grid, is not run again.
void start(int64_t accesses, const std::string& name);
std::vector<Launch> stop();
bool is_on();

// The scheduler calls these.
void begin_launch(const cudaLaunchConfig_t& config, void* kernel, std::vector<char*> shared,
                  const void* host_stack);
int64_t sampled(int64_t turn, int64_t clusters);
bool has_enough();
void end_cluster();
void resume_lane(std::span<char> stack);
void pause_lane();
void pause_warp();
// `site` is the address of the kernel's instruction.
void count(Kind kind, size_t amount, const void* site);
void copy(const void* target, const void* source, size_t bytes, const void* site);

}  // namespace emulator::trace
