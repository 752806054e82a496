// One SIMD vector type over the compiler's vector extensions.
//
// A CPU kernel's source is compiled once per instruction set, with FRACCONV_ISA naming it. That
// name is also the namespace of everything in it, which keeps the builds' symbols apart.
#pragma once

#include <array>
#include <utility>

#include "common/cpu/runtime.h"
#include "common/kernel.h"

#ifdef __SSE2__
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"  // GCC 12 warns about its own intrinsics.
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

// For a lambda in an inner loop, which a compiler may otherwise leave as a call.
#define FRACCONV_LAMBDA __attribute__((always_inline))

namespace fracconv::FRACCONV_ISA {

constexpr Target kTarget = Target::FRACCONV_ISA;
constexpr int kVectorBytes = kTarget == Target::avx512 ? 64 : kTarget == Target::avx2 ? 32 : 16;

template <typename Real>
constexpr int kLanes = kVectorBytes / sizeof(Real);

template <typename Element, int kCount>
struct RawVector {
  typedef Element type __attribute__((vector_size(kCount * sizeof(Element))));
};
template <typename Element, int kCount = kLanes<Element>>
using Raw = typename RawVector<Element, kCount>::type;

// The result of comparing vectors: in each lane, all bits set or none.
template <typename Real>
struct Mask {
  Raw<std::conditional_t<sizeof(Real) == 4, int32_t, int64_t>> raw;

  friend FRACCONV_INLINE Mask operator&(Mask a, Mask b) { return {a.raw & b.raw}; }
  friend FRACCONV_INLINE Mask operator|(Mask a, Mask b) { return {a.raw | b.raw}; }
  friend FRACCONV_INLINE Mask operator!(Mask a) { return {~a.raw}; }

  // Bit i is lane i.
  FRACCONV_INLINE uint32_t bits() const {
    [[maybe_unused]] constexpr bool single = sizeof(Real) == 4;
#if defined(__AVX512F__)
    return single ? _mm512_movepi32_mask(__m512i(raw)) : _mm512_movepi64_mask(__m512i(raw));
#elif defined(__AVX2__)
    return single ? _mm256_movemask_ps(__m256(raw)) : _mm256_movemask_pd(__m256d(raw));
#elif defined(__SSE2__)
    return single ? _mm_movemask_ps(__m128(raw)) : _mm_movemask_pd(__m128d(raw));
#else
    uint32_t bits = 0;
    for (int lane = 0; lane < kLanes<Real>; ++lane) bits |= uint32_t(raw[lane] & 1) << lane;
    return bits;
#endif
  }
};

template <typename Real>
struct Vec {
  Raw<Real> raw;

  Vec() = default;
  FRACCONV_INLINE Vec(Raw<Real> lanes) : raw(lanes) {}
  // Copies `value` to all lanes. Subtracting zero keeps a -0, which adding it would not.
  FRACCONV_INLINE Vec(Real value) : raw(value - Raw<Real>{}) {}

  friend FRACCONV_INLINE Vec operator+(Vec a, Vec b) { return a.raw + b.raw; }
  friend FRACCONV_INLINE Vec operator-(Vec a, Vec b) { return a.raw - b.raw; }
  friend FRACCONV_INLINE Vec operator*(Vec a, Vec b) { return a.raw * b.raw; }
  friend FRACCONV_INLINE Vec operator/(Vec a, Vec b) { return a.raw / b.raw; }
  friend FRACCONV_INLINE Vec operator-(Vec a) { return -a.raw; }
  FRACCONV_INLINE void operator+=(Vec other) { raw += other.raw; }
  friend FRACCONV_INLINE Mask<Real> operator<(Vec a, Vec b) { return {a.raw < b.raw}; }
  friend FRACCONV_INLINE Mask<Real> operator>(Vec a, Vec b) { return {a.raw > b.raw}; }
  friend FRACCONV_INLINE Mask<Real> operator==(Vec a, Vec b) { return {a.raw == b.raw}; }

  friend FRACCONV_INLINE Vec choose(Mask<Real> mask, Vec yes, Vec no) {
    return mask.raw ? yes.raw : no.raw;
  }
  friend FRACCONV_INLINE Vec smaller(Vec a, Vec b) {
#if defined(__AVX2__) && !defined(__AVX512F__)
    if constexpr (sizeof(Real) == 4) return _mm256_min_ps(a.raw, b.raw);
#endif
    return a.raw < b.raw ? a.raw : b.raw;
  }
  friend FRACCONV_INLINE Vec larger(Vec a, Vec b) {
#if defined(__AVX2__) && !defined(__AVX512F__)
    if constexpr (sizeof(Real) == 4) return _mm256_max_ps(a.raw, b.raw);
#endif
    return a.raw > b.raw ? a.raw : b.raw;
  }
  friend FRACCONV_INLINE Vec fabs(Vec a) {
    using Bits = decltype(Mask<Real>::raw);
    return Raw<Real>(Bits(a.raw) & ~Bits(Vec(Real(-0.0)).raw));
  }
  friend FRACCONV_INLINE Vec sqrt(Vec a) {
    for (int lane = 0; lane < kLanes<Real>; ++lane) a.raw[lane] = std::sqrt(a.raw[lane]);
    return a;
  }

  friend FRACCONV_INLINE Vec exp(Vec x) { return exp2(x * Real(kLog2E)); }

  // 2^whole 2^r, where whole is the integer nearest to x. x must not pass the largest exponent.
  // Near the smallest the result levels off, since arithmetic on subnormal numbers is slow.
  friend FRACCONV_INLINE Vec exp2(Vec x) {
    if constexpr (sizeof(Real) == 4) {
      // A minimax fit of 2^r on [-1/2, 1/2], within 1e-7.
      const auto fraction = [](Vec r) FRACCONV_LAMBDA {
        const Vec tail = (r * 0.00132647269f + 0.00967151266f) * r + 0.0555073374f;
        return ((tail * r + 0.240222421f) * r + 0.693146978f) * r + 1.f;
      };
#ifdef __AVX512F__
      const Vec power = _mm512_max_ps(Vec(-125.f).raw, x.raw);
      const Vec whole = _mm512_roundscale_ps(power.raw, _MM_FROUND_NO_EXC);
      return _mm512_scalef_ps(fraction(power - whole).raw, whole.raw);
#else
      // Floats this large have no fraction, so adding one rounds x. The low bits then hold that
      // integer plus 127, which a shift turns into the exponent of 2^whole.
      const Vec rounder = 0x1.8p23f + 127;
      const Vec power = larger(Vec(-125.f), x), whole = power + rounder;
      return fraction(power - (whole - rounder)) * Raw<float>(Raw<uint32_t>(whole.raw) << 23);
#endif
    } else {
      const Vec rounder = 0x1.8p52 + 1023;
      const Vec power = larger(Vec(-1021.), x), whole = power + rounder;
      const Vec r = (power - (whole - rounder)) * (1 / kLog2E);
      // Taylor's series, whose next term is below 1e-17.
      constexpr auto kTerms = [] {
        std::array<double, 14> terms{1};
        for (int n = 1; n < 14; ++n) terms[n] = terms[n - 1] / n;
        return terms;
      }();
      Vec fraction = kTerms[13];
#pragma GCC unroll 13
      for (int n = 12; n >= 0; --n) fraction = fraction * r + kTerms[n];
      return fraction * Raw<double>(Raw<uint64_t>(whole.raw) << 52);
    }
  }

#ifdef __AVX512DQ__
  // exp2 in two steps fewer, for where subnormal results are rare. scalef takes x's floor by
  // itself.
  friend FRACCONV_INLINE Vec quick_exp2(Vec x) {
    if constexpr (sizeof(Real) == 4) {
      // A minimax fit of 2^r on [0, 1], within 1e-7.
      const Vec r = _mm512_reduce_ps(x.raw, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
      const Vec tail = (r * 0.00187757667f + 0.00898934034f) * r + 0.0558263176f;
      const Vec fraction = ((tail * r + 0.240153617f) * r + 0.693153073f) * r + 0.999999925f;
      return _mm512_scalef_ps(fraction.raw, x.raw);
    } else {
      return exp2(x);
    }
  }
#endif

  // For positive, normal x.
  friend FRACCONV_INLINE Vec log(Vec x) {
    if constexpr (sizeof(Real) == 4) {
      // x = m 2^e with m in [sqrt(1/2), sqrt(2)), and ln m = 2 atanh((m - 1) / (m + 1)).
      constexpr uint32_t kBitsOfRootHalf = 0x3f3504f3;
      const auto bits = Raw<uint32_t>(x.raw);
      const auto e = Raw<int32_t>(bits - kBitsOfRootHalf) >> 23;
      const Vec m = Raw<float>(bits - (Raw<uint32_t>(e) << 23));
      const Vec s = (m - 1.f) / (m + 1.f), s2 = s * s;
      const Vec series = (((s2 * (2.f / 9) + 2.f / 7) * s2 + 2.f / 5) * s2 + 2.f / 3) * s2 + 2.f;
      return Vec(__builtin_convertvector(e, Raw<float>)) * 0.693147181f + series * s;
    } else {
      for (int lane = 0; lane < kLanes<Real>; ++lane) x.raw[lane] = std::log(x.raw[lane]);
      return x;
    }
  }

  FRACCONV_INLINE Real sum() const {
    return fold<kLanes<Real>>(raw, [](auto a, auto b) { return a + b; });
  }
  FRACCONV_INLINE Real max() const {
    return fold<kLanes<Real>>(raw, [](auto a, auto b) { return a > b ? a : b; });
  }

 private:
  // Combines the upper half of the lanes with the lower, until one is left.
  template <int kCount, typename Combine>
  static FRACCONV_INLINE Real fold(Raw<Real, kCount> lanes, Combine combine) {
    if constexpr (kCount == 2) {
      return combine(Real(lanes[0]), Real(lanes[1]));
    } else {
      Raw<Real, kCount / 2> halves[2];
      memcpy(halves, &lanes, sizeof lanes);
      return fold<kCount / 2>(combine(halves[0], halves[1]), combine);
    }
  }
};

template <typename Real, typename Lane, size_t... kLane>
FRACCONV_INLINE Vec<Real> vector_of(Lane lane, std::index_sequence<kLane...>) {
  return Raw<Real>{lane(int(kLane))...};
}
// The vector of `lane(0)`, `lane(1)` and so on.
template <typename Real, typename Lane>
FRACCONV_INLINE Vec<Real> vector_of(Lane lane) {
  return vector_of<Real>(lane, std::make_index_sequence<kLanes<Real>>{});
}

template <typename Real>
using LaneIndices = decltype(Mask<Real>::raw);

// Lane i is source[indices[i]], of the two vectors at `source`.
template <typename Real>
FRACCONV_INLINE Vec<Real> pick(const Real* source, LaneIndices<Real> indices) {
#if defined(__AVX512F__)
  if constexpr (sizeof(Real) == 4) {
    return _mm512_permutex2var_ps(_mm512_loadu_ps(source), __m512i(indices),
                                  _mm512_loadu_ps(source + 16));
  }
#elif defined(__AVX2__)
  if constexpr (sizeof(Real) == 4) {
    return _mm256_blendv_ps(_mm256_permutevar8x32_ps(_mm256_loadu_ps(source), __m256i(indices)),
                            _mm256_permutevar8x32_ps(_mm256_loadu_ps(source + 8), __m256i(indices)),
                            __m256(indices << 28));
  }
#endif
  return vector_of<Real>([&](int lane) { return source[indices[lane]]; });
}

// True in the first `count` lanes.
template <typename Real>
FRACCONV_INLINE Mask<Real> first_lanes(int64_t count) {
  return vector_of<Real>([](int lane) { return Real(lane); }) < Real(count);
}

// Calls `body(lane)` for each true lane, in order.
template <typename Real, typename Body>
FRACCONV_INLINE void each_lane(Mask<Real> mask, Body&& body) {
  for (uint32_t bits = mask.bits(); bits; bits &= bits - 1) body(__builtin_ctz(bits));
}

template <typename To, typename From>
FRACCONV_INLINE To load_bytes(const From* source) {
  To value;
  memcpy(&value, source, sizeof value);
  return value;
}

// Loads and stores convert between the element type and its RealOf. They need no alignment.
template <typename T>
FRACCONV_INLINE Vec<RealOf<T>> load(const T* source) {
  if constexpr (std::is_same_v<T, RealOf<T>>) {
    return load_bytes<Raw<T>>(source);
  } else if constexpr (std::is_same_v<T, BFloat16>) {
#if defined(__AVX512F__)
    const auto bits = Raw<uint32_t>(_mm512_cvtepu16_epi32(load_bytes<__m256i>(source)));
#elif defined(__AVX2__)
    const auto bits = Raw<uint32_t>(_mm256_cvtepu16_epi32(load_bytes<__m128i>(source)));
#else
    const auto bits = __builtin_convertvector(load_bytes<Raw<uint16_t, 4>>(source), Raw<uint32_t>);
#endif
    return Raw<float>(bits << 16);
  } else {
#if defined(__AVX512F__)
    return _mm512_cvtph_ps(load_bytes<__m256i>(source));
#elif defined(__F16C__)
    return _mm256_cvtph_ps(load_bytes<__m128i>(source));
#else
    return Raw<float>{widen(source[0]), widen(source[1]), widen(source[2]), widen(source[3])};
#endif
  }
}

template <typename T>
FRACCONV_INLINE void store(T* target, Vec<RealOf<T>> value) {
  if constexpr (std::is_same_v<T, RealOf<T>>) {
    memcpy(target, &value.raw, sizeof value.raw);
  } else if constexpr (std::is_same_v<T, BFloat16>) {
#ifdef __AVX512BF16__
    if (kHasBfloat16) {
      __m256i packed;
      // Not the intrinsic, which a compiler may move ahead of the check.
      asm volatile("vcvtneps2bf16 %1, %0" : "=v"(packed) : "v"(value.raw));
      memcpy(target, &packed, sizeof packed);
      return;
    }
#endif
    // As narrow<BFloat16>: to the nearest, ties to even, and a NaN stays one.
    const auto bits = Raw<uint32_t>(value.raw);
    const auto rounded = (bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
    const auto packed = __builtin_convertvector(value.raw == value.raw ? rounded : 0x7fc0u,
                                                Raw<uint16_t, kLanes<float>>);
    memcpy(target, &packed, sizeof packed);
  } else {
#if defined(__AVX512F__)
    const __m256i packed = _mm512_cvtps_ph(value.raw, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__F16C__)
    const __m128i packed = _mm256_cvtps_ph(value.raw, _MM_FROUND_TO_NEAREST_INT);
#else
    Half packed[4];
    for (int lane = 0; lane < 4; ++lane) packed[lane] = narrow<Half>(value.raw[lane]);
#endif
    memcpy(target, &packed, sizeof packed);
  }
}

// How much of a vector an access covers: all of it, or its first `count` lanes (others read 0).
struct Whole {};
struct Part {
  int count;
};
FRACCONV_INLINE bool covers(Whole, int) { return true; }
FRACCONV_INLINE bool covers(Part part, int lane) { return lane < part.count; }

template <typename T>
FRACCONV_INLINE Vec<RealOf<T>> load(const T* source, Whole) {
  return load(source);
}
template <typename T>
FRACCONV_INLINE void store(T* target, Vec<RealOf<T>> value, Whole) {
  store(target, value);
}
template <typename T>
FRACCONV_INLINE Vec<RealOf<T>> load(const T* source, Part part) {
#if defined(__AVX512F__)
  if constexpr (std::is_same_v<T, float>)
    return _mm512_maskz_loadu_ps((1 << part.count) - 1, source);
  if constexpr (std::is_same_v<T, double>)
    return _mm512_maskz_loadu_pd((1 << part.count) - 1, source);
  if constexpr (sizeof(T) == 2) {
    const __m256i packed = _mm256_maskz_loadu_epi16((1 << part.count) - 1, source);
    return load(reinterpret_cast<const T*>(&packed));
  }
#elif defined(__AVX2__)
  if constexpr (std::is_same_v<T, float>) {
    return _mm256_maskload_ps(source, __m256i(first_lanes<float>(part.count).raw));
  }
#endif
  T lanes[kLanes<RealOf<T>>] = {};
  memcpy(lanes, source, part.count * sizeof(T));
  return load(lanes);
}
template <typename T>
FRACCONV_INLINE void store(T* target, Vec<RealOf<T>> value, Part part) {
#if defined(__AVX512F__)
  if constexpr (std::is_same_v<T, float>) {
    return _mm512_mask_storeu_ps(target, (1 << part.count) - 1, value.raw);
  }
  if constexpr (std::is_same_v<T, double>) {
    return _mm512_mask_storeu_pd(target, (1 << part.count) - 1, value.raw);
  }
  if constexpr (sizeof(T) == 2) {
    T packed[16];
    store(packed, value);
    return _mm256_mask_storeu_epi16(target, (1 << part.count) - 1, load_bytes<__m256i>(packed));
  }
#elif defined(__AVX2__)
  if constexpr (std::is_same_v<T, float>) {
    return _mm256_maskstore_ps(target, __m256i(first_lanes<float>(part.count).raw), value.raw);
  }
#endif
  T lanes[kLanes<RealOf<T>>];
  store(lanes, value);
  memcpy(target, lanes, part.count * sizeof(T));
}

// `value` with the lanes that the access does not cover set to 0.
template <typename Real>
FRACCONV_INLINE Vec<Real> covered(Vec<Real> value, Whole) {
  return value;
}
template <typename Real>
FRACCONV_INLINE Vec<Real> covered(Vec<Real> value, Part part) {
  return choose(first_lanes<Real>(part.count), value, Vec<Real>(Real(0)));
}

// Calls `body(offset, Whole or Part)` over [0, count).
template <typename Real, typename Body>
FRACCONV_INLINE void each_vector(int64_t count, Body&& body) {
  int64_t offset = 0;
  for (; offset + kLanes<Real> <= count; offset += kLanes<Real>) body(offset, Whole{});
  if (offset < count) body(offset, Part{int(count - offset)});
}

// As each_vector, calling `use(offset, compute(offset, part), part)`. Four are computed before any
// is used: one long chain of dependent operations would leave the processor mostly waiting.
template <typename Real, typename Compute, typename Use>
FRACCONV_INLINE void each_vector_overlapped(int64_t count, Compute compute, Use use) {
  constexpr int lanes = kLanes<Real>;
  int64_t done = 0;
  for (; done + 4 * lanes <= count; done += 4 * lanes) {
    const decltype(compute(0, Whole{})) results[] = {
        compute(done, Whole{}), compute(done + lanes, Whole{}), compute(done + 2 * lanes, Whole{}),
        compute(done + 3 * lanes, Whole{})};
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) use(done + i * lanes, results[i], Whole{});
  }
  each_vector<Real>(count - done,
                    [&](int64_t i, auto part) { use(done + i, compute(done + i, part), part); });
}

}  // namespace fracconv::FRACCONV_ISA
