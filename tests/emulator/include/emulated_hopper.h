// The instructions of csrc/conv/cuda/hopper.cuh, as NVIDIA's PTX manual describes them.
//
// A product reads shared memory as late as it may, at the wait, so that a buffer reused too soon
// shows.
#pragma once

#include <array>
#include <utility>
#include <vector>

namespace fracconv {

using Words = std::array<uint32_t, 4>;

inline std::array<Words, 32> from_every_lane(Words mine) {
  static std::array<Words, 32> offered[32];
  offered[threadIdx.x / 32][threadIdx.x % 32] = mine;
  __shfl_xor_sync(~0u, 0, 0);
  const auto all = offered[threadIdx.x / 32];
  __shfl_xor_sync(~0u, 0, 0);
  return all;
}

inline uint32_t shared_address(const void* pointer) {
  return uint32_t(static_cast<const char*>(pointer) - static_cast<char*>(dynamic_shared_memory()));
}

inline Words shared_row(uint32_t address) {
  emulator::check_shared(address, sizeof(Words));
  return *reinterpret_cast<Words*>(static_cast<char*>(dynamic_shared_memory()) + address);
}

inline void load_matrices(uint32_t (&words)[4], uint32_t address) {
  const auto addresses = from_every_lane({address});
  const int lane = threadIdx.x % 32;
  for (int matrix = 0; matrix < 4; ++matrix)
    words[matrix] = shared_row(addresses[8 * matrix + lane / 4][0])[lane % 4];
}

template <typename T>
using Elements = std::array<T, 4 / sizeof(T)>;

template <typename T>
uint32_t blend(uint32_t scale_a, uint32_t a, uint32_t scale_b, uint32_t b) {
  Elements<T> result;
  for (size_t i = 0; i < result.size(); ++i) {
    const auto at = [&](uint32_t word) { return widen(bit_cast<Elements<T>>(word)[i]); };
    result[i] = narrow<T>(at(scale_b) * at(b) + widen(narrow<T>(at(scale_a) * at(a))));
  }
  return bit_cast<uint32_t>(result);
}

inline uint32_t round_to_tf32(uint32_t word) {
  return std::isnan(bit_cast<float>(word)) ? word : (word + 0xfffu + (word >> 13 & 1)) & ~0x1fffu;
}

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
inline void pin(const auto&) {}
inline void commit_products() { products().committed = products().started.size(); }
inline void await_products() {
  const Products pending = std::exchange(products(), {});
  if (pending.committed != pending.started.size()) emulator::fault("a product was never committed");
  for (const auto& product : pending.started) product();
}

template <typename T, int kCount>
void multiply(float (&sums)[kCount], uint32_t a0, uint32_t a1, uint32_t a2, uint32_t a3,
              uint64_t b) {
  constexpr int kRun = 16 / sizeof(T);
  const auto lanes = from_every_lane({a0, a1, a2, a3});
  const int lane = threadIdx.x % 32;
  std::array<std::array<float, kRun>, 4> a;  // Indexed as a0 to a3 are: (run, row).
  for (int part = 0; part < 4; ++part) {
    for (int k = 0; k < kRun; ++k) {
      a[part][k] =
          widen(bit_cast<Elements<T>>(lanes[lane / 4 * 4 + k * 4 / kRun][part])[k % (kRun / 4)]);
    }
  }
  products().started.push_back([=, &sums] {
    const auto field = [&](int shift) { return uint32_t(b >> shift & 0x3fff) << 4; };
    for (int i = 0; i < kCount; ++i) {
      for (int run = 0; run < 2; ++run) {
        const uint32_t address =
            field(0) + run * field(16) + i / 4 * field(32) + (lane % 4 * 2 + i % 2) * 16;
        const auto column = bit_cast<std::array<T, kRun>>(shared_row(address));
        for (int k = 0; k < kRun; ++k) sums[i] += a[2 * run + i / 2 % 2][k] * widen(column[k]);
      }
    }
  });
}

}  // namespace fracconv
