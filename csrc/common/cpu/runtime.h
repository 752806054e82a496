// Threads and working memory for the CPU kernels.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "common/scalar.h"

namespace fracconv {

// Whether the processor has AVX-512's bfloat16 instructions.
extern const bool kHasBfloat16;

int64_t thread_count();

// parallel_for without its template, so that only runtime.cpp needs torch's headers.
void run_ranges(int64_t count, int64_t grain, void (*run)(int64_t, int64_t, void*), void* body);

// Calls `body(begin, end)` on torch's threads, over ranges of at least `grain` that cover
// [0, count). Inside another parallel_for it runs on the calling thread.
template <typename Body>
void parallel_for(int64_t count, int64_t grain, Body body) {
  if (count <= 0) return;
  if (count <= grain) return body(int64_t{0}, count);
  const auto run = [](int64_t begin, int64_t end, void* erased) {
    (*static_cast<Body*>(erased))(begin, end);
  };
  run_ranges(count, grain, run, &body);
}

// The grain for items of `cost` simple operations each: less work does not repay waking a thread.
inline int64_t grain_for(int64_t cost) {
  constexpr int64_t kLeastOperations = 32768;  // As torch's own at::internal::GRAIN_SIZE.
  return 1 + kLeastOperations / (cost + 1);
}

// The start of part `index`, when `total` is cut into `parts` at multiples of `unit`.
inline int64_t cut(int64_t total, int64_t parts, int64_t index, int64_t unit = 1) {
  return std::min(ceil_div(total, unit) * index / parts * unit, total);
}

// Memory from the calling thread's store, for Scratch.
struct Block {
  void* data;
  size_t bytes;
};
Block borrow_block(size_t bytes);
void return_block(Block block);

// Uninitialised, cache-line aligned working memory. Each thread keeps what it used last, up to a
// cap, because fresh pages would cost more than a small convolution does.
template <typename T>
class Scratch {
 public:
  explicit Scratch(int64_t count) : block_(borrow_block(size_t(count) * sizeof(T))) {}
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch() { return_block(block_); }

  T* data() const { return static_cast<T*>(block_.data); }
  T& operator[](int64_t index) const { return data()[index]; }

 private:
  Block block_;
};

template <typename Real>
struct Zeros : Scratch<Real> {
  explicit Zeros(int64_t count) : Scratch<Real>(count) {
    std::fill_n(this->data(), count, Real(0));
  }
};

}  // namespace fracconv
