// Element types and scalar maths, for host and device code alike.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#define FRACCONV_INLINE __host__ __device__ __forceinline__
#else
#define FRACCONV_INLINE inline __attribute__((always_inline))
#endif

namespace fracconv {

struct Half {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

enum class DType { float32, float64, float16, bfloat16 };

// The type in which sums and geometry over elements of type T are computed.
template <typename T>
using RealOf = std::conditional_t<std::is_same_v<T, double>, double, float>;

// Calls `body` with a value of the element type that `dtype` names.
template <typename Body>
void with_dtype(DType dtype, Body&& body) {
  switch (dtype) {
    case DType::float32: return body(float{});
    case DType::float64: return body(double{});
    case DType::float16: return body(Half{});
    case DType::bfloat16: return body(BFloat16{});
  }
}

template <typename To, typename From>
FRACCONV_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

FRACCONV_INLINE float widen(float x) { return x; }
FRACCONV_INLINE double widen(double x) { return x; }
FRACCONV_INLINE float widen(BFloat16 x) { return bit_cast<float>(uint32_t{x.bits} << 16); }
FRACCONV_INLINE float widen(Half x) {
#ifdef __CUDA_ARCH__
  return __half2float(__ushort_as_half(x.bits));
#else
  const uint32_t sign = uint32_t{x.bits & 0x8000u} << 16, rest = x.bits & 0x7fffu;
  if (rest < 0x0400u) return bit_cast<float>(sign | bit_cast<uint32_t>(rest * 0x1p-24f));
  const uint32_t rebias = rest >= 0x7c00u ? 224u : 112u;
  return bit_cast<float>(sign | ((rest << 13) + (rebias << 23)));
#endif
}

// Rounds to the nearest T, ties to even.
template <typename T>
FRACCONV_INLINE T narrow(RealOf<T> x) {
  return x;
}
template <>
FRACCONV_INLINE BFloat16 narrow<BFloat16>(float x) {
#ifdef __CUDA_ARCH__
  return {__bfloat16_as_ushort(__float2bfloat16_rn(x))};
#else
  const uint32_t bits = bit_cast<uint32_t>(x);
  return {uint16_t(x != x ? 0x7fc0u : (bits + 0x7fffu + (bits >> 16 & 1)) >> 16)};
#endif
}
template <>
FRACCONV_INLINE Half narrow<Half>(float x) {
#ifdef __CUDA_ARCH__
  return {__half_as_ushort(__float2half_rn(x))};
#else
  const uint32_t sign = bit_cast<uint32_t>(x) >> 16 & 0x8000u;
  const float size = std::fabs(x);
  if (!(size < 65520.f)) return {uint16_t(sign | (x != x ? 0x7e00u : 0x7c00u))};
  // Floats next to 0.5 are spaced as subnormal halves are, so the addition does the rounding.
  if (size < 0x1p-14f) return {uint16_t(sign | (bit_cast<uint32_t>(size + 0.5f) & 0x7ffu))};
  const uint32_t bits = bit_cast<uint32_t>(size) - (112u << 23);
  return {uint16_t(sign | (bits + 0xfffu + (bits >> 13 & 1)) >> 13)};
#endif
}

// Access by a type known only at run time, for data that is off the hot path.
template <typename Real>
FRACCONV_INLINE Real load_as(const void* data, DType dtype, int64_t index) {
  if (dtype == DType::float32) return Real(static_cast<const float*>(data)[index]);
  if (dtype == DType::float64) return Real(static_cast<const double*>(data)[index]);
  if (dtype == DType::float16) return Real(widen(static_cast<const Half*>(data)[index]));
  return Real(widen(static_cast<const BFloat16*>(data)[index]));
}

FRACCONV_INLINE void store_as(void* data, DType dtype, int64_t index, double value) {
  if (dtype == DType::float32) static_cast<float*>(data)[index] = float(value);
  if (dtype == DType::float64) static_cast<double*>(data)[index] = value;
  if (dtype == DType::float16) static_cast<Half*>(data)[index] = narrow<Half>(float(value));
  if (dtype == DType::bfloat16) {
    static_cast<BFloat16*>(data)[index] = narrow<BFloat16>(float(value));
  }
}

FRACCONV_INLINE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
FRACCONV_INLINE constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

constexpr double kLog2E = 1.4426950408889634;

// The shared formulas are written with the names below. cpu/vector.h overloads them for SIMD
// vectors, so one formula serves a CUDA thread and a CPU register.
using std::exp;
using std::exp2;
using std::fabs;
using std::log;
using std::sqrt;

template <typename T>
FRACCONV_INLINE T choose(bool condition, T yes, T no) {
  return condition ? yes : no;
}
// Both return `b` when either is NaN.
template <typename T>
FRACCONV_INLINE T smaller(T a, T b) {
  return choose(a < b, a, b);
}
template <typename T>
FRACCONV_INLINE T larger(T a, T b) {
  return choose(a > b, a, b);
}
template <typename T>
FRACCONV_INLINE auto is_finite(T x) {
  return x - x == T(0);
}

// Within a few units in the last place: one special-function instruction each on a GPU.
template <typename T>
FRACCONV_INLINE T quick_exp2(T x) {
  return exp2(x);
}
template <typename T>
FRACCONV_INLINE T quick_reciprocal(T x) {
  return T(1) / x;
}
#ifdef __CUDA_ARCH__
template <>
FRACCONV_INLINE float quick_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x));
  return x;
}
template <>
FRACCONV_INLINE float quick_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x));
  return x;
}
#endif

}  // namespace fracconv
