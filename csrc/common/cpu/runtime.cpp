#include "common/cpu/runtime.h"

#include <torch/csrc/stable/ops.h>

#include <memory>
#include <new>
#include <vector>

#include "common/cpu/rehearsal.h"
#include "common/huge_pages.h"

namespace fracconv {
namespace {

constexpr std::align_val_t kCacheLine{64};
#ifdef FRACCONV_SANITIZE
constexpr size_t kKeptBytes = 0;  // Exact, fresh blocks let ASan see every overrun.
#else
constexpr size_t kKeptBytes = 64 << 20;
#endif

struct KeptBlocks {
  std::vector<Block> blocks;  // Least recently used first.
  size_t bytes = 0;

  void shrink_to(size_t limit) {
    while (bytes > limit) operator delete(take(blocks.begin()).data, kCacheLine);
  }
  Block take(std::vector<Block>::iterator position) {
    const Block block = *position;
    blocks.erase(position);
    bytes -= block.bytes;
    return block;
  }
  ~KeptBlocks() { shrink_to(0); }
};

thread_local KeptBlocks kept;

struct Rehearsal {
  int64_t threads;
  bool in_a_loop = false;
  std::vector<double> parts;

  // Cuts the loop as torch does.
  void run_ranges(int64_t count, int64_t grain, void (*run)(int64_t, int64_t, void*), void* body) {
    if (in_a_loop) return run(0, count, body);
    const int64_t each =
        ceil_div(count, std::min(threads, ceil_div(count, std::max<int64_t>(grain, 1))));
    parts.push_back(double(count) / double(each));
    in_a_loop = true;
    for (int64_t begin = 0; begin < count; begin += each)
      run(begin, std::min(begin + each, count), body);
    in_a_loop = false;
  }
};

thread_local Rehearsal* rehearsal = nullptr;

}  // namespace

#ifdef __x86_64__
const bool kHasBfloat16 = (__builtin_cpu_init(), __builtin_cpu_supports("avx512bf16"));
#endif

int64_t thread_count() { return rehearsal ? rehearsal->threads : torch::stable::get_num_threads(); }

std::vector<double> count_parts(int64_t threads, const std::function<void()>& work) {
  Rehearsal mine{.threads = std::max<int64_t>(threads, 1)};
  const auto restore = [outer = rehearsal](Rehearsal*) { rehearsal = outer; };
  const std::unique_ptr<Rehearsal, decltype(restore)> guard(rehearsal = &mine, restore);
  work();
  return mine.parts;
}

void run_ranges(int64_t count, int64_t grain, void (*run)(int64_t, int64_t, void*), void* body) {
  if (rehearsal) return rehearsal->run_ranges(count, grain, run, body);
  torch::stable::parallel_for(0, count, grain,
                              [&](int64_t begin, int64_t end) { run(begin, end, body); });
}

Block borrow_block(size_t bytes) {
  if (bytes == 0) return {nullptr, 0};
  // The smallest kept block that is large enough, unless most of it would be wasted.
  auto best = kept.blocks.end();
  for (auto block = kept.blocks.begin(); block != kept.blocks.end(); ++block) {
    const bool fits = block->bytes >= bytes && block->bytes / 4 <= bytes;
    if (fits && (best == kept.blocks.end() || block->bytes <= best->bytes)) best = block;
  }
  if (best != kept.blocks.end()) return kept.take(best);
  const Block block{operator new(bytes, kCacheLine), bytes};
  prefer_huge_pages(block.data, bytes);
  return block;
}

void return_block(Block block) {
  if (block.bytes == 0) return;
  if (block.bytes > kKeptBytes) return operator delete(block.data, kCacheLine);
  kept.shrink_to(kKeptBytes - block.bytes);
  kept.blocks.push_back(block);
  kept.bytes += block.bytes;
}

}  // namespace fracconv
