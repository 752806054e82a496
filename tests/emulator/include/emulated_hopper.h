// The instructions of csrc/conv/cuda/fused/hopper.cuh, as NVIDIA's PTX manual describes them.
//
// A product reads shared memory as late as it may, at the wait, so that a buffer reused too soon
// shows.
#pragma once

#include <utility>
#include <vector>

namespace fracconv {

struct Products {
  std::vector<std::function<void()>> started;
  size_t committed = 0;
};
inline Products& products() {
  static Products of_thread[1024];
  return of_thread[threadIdx.x];
}

inline void publish_operands() {}
inline void begin_products() {}

// The kernel report must not take the list of products for the kernel's own memory.
#define FRACCONV_UNTRACED __attribute__((noinline, no_sanitize("thread")))

FRACCONV_UNTRACED inline void commit_products() {
  products().committed = products().started.size();
}
FRACCONV_UNTRACED inline void await_products() {
  if (products().started.empty()) return;
  const Products pending = std::exchange(products(), {});
  if (pending.committed != pending.started.size()) emulator::fault("a product was never committed");
  for (const auto& product : pending.started) product();
}

template <typename T, int kCount>
FRACCONV_UNTRACED void start_product(float (&sums)[kCount], const uint32_t (&a)[4], uint64_t b) {
  const Row* quad = emulator::from_lanes(Row{a[0], a[1], a[2], a[3]}) + threadIdx.x % kWarp / 4 * 4;
  std::array<std::array<Factors, 4>, 4> rows;  // [as in `a`: run and row][word of the run]
  for (int i = 0; i < 16; ++i) rows[i / 4][i % 4] = factors_of<T>(quad[i % 4].words[i / 4]);
  const int first_column = threadIdx.x % 4 * 2;
  products().started.push_back([=, &sums] {
    const auto field = [&](int shift) { return uint32_t(b >> shift & 0x3fff) << 4; };
    for (int i = 0; i < kCount; ++i) {
      for (int run = 0; run < 2; ++run) {
        const Row column = *shared_row(field(0) + run * field(16) + i / 4 * field(32) +
                                       (first_column + i % 2) * 16);
        for (int word = 0; word < 4; ++word) {
          sums[i] += rows[2 * run + i / 2 % 2][word].dot(factors_of<T>(column.words[word]));
        }
      }
    }
  });
}

template <typename T, int kCount>
__forceinline__ void multiply_in_group(float (&sums)[kCount], const uint32_t (&a)[4], uint64_t b) {
  if (emulator::only_count_product()) return;
  if (emulator::device.capability != 90) emulator::fault("this GPU has no wgmma");
  start_product<T>(sums, a, b);
}

}  // namespace fracconv
