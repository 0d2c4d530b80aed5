// Vectors of floats, as wide as this build's instruction set allows, and the few functions that kernels need of them.
// Arithmetic on a Vec, and ?: with a comparison of two, work lane by lane.
//
// The linker keeps one copy of each inline function, and might keep the AVX-512 one for all callers. So all kernel
// code lives in the build's own namespace, and calls no inline function from outside it: not std::min, nor a method of
// Tensor or Gemm. That is why this file has its own.
#pragma once

#include <cstdint>
#include <utility>

#include "cpu/kernels/kernels.h"

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

// An array stays in registers only if every index is a constant.
#define UNROLLED _Pragma("GCC unroll 32")
#define NOT_UNROLLED _Pragma("GCC unroll 1")
#define INLINED __attribute__((always_inline))

namespace handspun::HANDSPUN_ISA {

// Floats in a vector, and vector registers in a core.
#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif
constexpr int kCacheLine = 16;  // in floats
constexpr float kInfinity = __builtin_inff();
constexpr float kLog2E = 1.44269504F;  // exp(x) = exp2(x·log₂e)

// ---- Numbers and tensors.

// If either is NaN, both return b.
template <class T>
INLINED inline T min(T a, T b) {
  return a < b ? a : b;
}
template <class T>
INLINED inline T max(T a, T b) {
  return a > b ? a : b;
}

inline int64_t ceil_div(int64_t n, int64_t divisor) { return (n + divisor - 1) / divisor; }
inline int64_t round_up(int64_t n, int64_t multiple) { return ceil_div(n, multiple) * multiple; }
inline int64_t round_down(int64_t n, int64_t multiple) { return n / multiple * multiple; }
inline int64_t length(Range range) { return range.end - range.begin; }

template <class Void>
bool present(const Tensor<Void>& x) {
  return x.rows > 0;
}

// The start of a row, or null if the tensor is absent.
inline const float* row(In x, int64_t r) {
  return present(x) ? static_cast<const float*>(x.data) + r * x.stride : nullptr;
}
inline float* row(Out x, int64_t r) { return present(x) ? static_cast<float*>(x.data) + r * x.stride : nullptr; }
inline int32_t id_at(In ids, int64_t r) { return static_cast<const int32_t*>(ids.data)[r * ids.stride]; }

// x[top : top + rows, left : left + cols].
template <class Void>
Tensor<Void> slice(Tensor<Void> x, int64_t top, int64_t rows, int64_t left, int64_t cols) {
  return {row(x, top) + left, x.dtype, rows, cols, x.stride};
}
template <class Void>
Tensor<Void> slice_rows(Tensor<Void> x, Range rows) {
  return slice(x, rows.begin, length(rows), 0, x.cols);
}
inline In read_only(Out x) { return {x.data, x.dtype, x.rows, x.cols, x.stride}; }
inline Out matrix(float* data, int64_t rows, int64_t cols) { return {data, DType::f32, rows, cols, cols}; }

// ---- Vectors.

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
using UnalignedVec __attribute__((aligned(4))) = Vec;  // Clang heeds the attribute only in this place

INLINED inline Vec splat(float x) { return x - Vec{}; }  // x in every lane
INLINED inline Vec load(const float* p) { return *reinterpret_cast<const UnalignedVec*>(p); }
INLINED inline void store(float* p, Vec v) { *reinterpret_cast<UnalignedVec*>(p) = v; }
INLINED inline Bits bits_of(Vec v) { return reinterpret_cast<Bits>(v); }
INLINED inline Vec from_bits(Bits bits) { return reinterpret_cast<Vec>(bits); }

// 0, 1, 2, ...
INLINED inline Vec lane_numbers() {
  Vec v{};
  UNROLLED for (int i = 0; i < kLanes; ++i) v[i] = i;
  return v;
}

enum class Cache : uint8_t { l2 = 2, l1 = 3 };  // as __builtin_prefetch numbers them

// Asks for the cache line `offset` elements past p, which may lie outside the tensor.
template <Cache kInto = Cache::l1, class Element>
INLINED inline void prefetch(const Element* p, int64_t offset) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(p) + sizeof(Element) * offset;
  __builtin_prefetch(reinterpret_cast<const void*>(address), /*for writing=*/0, static_cast<int>(kInto));
}

// ---- Loops along a row. These two are the same loop:
//
//   for (int64_t i = 0; i < n; ++i) y[i] = 2 * x[i];
//   for_each_vector(n, [&](auto at) { at.store(y, 2 * at.load(x)); });
//
// `at` is a place in the row: a whole vector, or the few floats that are left at its end. The body is compiled for
// both, so no kernel needs a second loop for the remainder.

struct WholeVector {
  int64_t index;

  INLINED Vec load(const float* p) const { return HANDSPUN_ISA::load(p + index); }
  INLINED void store(float* p, Vec v) const { HANDSPUN_ISA::store(p + index, v); }
  INLINED static Vec padded_with(Vec v, float /*padding*/) { return v; }
};

// Lanes from `count` on load as 0, and are not stored.
struct PartialVector {
  int64_t index;
  int count;

#if defined(__AVX512F__)
  INLINED Vec load(const float* p) const { return _mm512_maskz_loadu_ps((1U << count) - 1, p + index); }
  INLINED void store(float* p, Vec v) const { _mm512_mask_storeu_ps(p + index, (1U << count) - 1, v); }
#else
  INLINED Vec load(const float* p) const {
    float lanes[kLanes] = {};
    __builtin_memcpy(lanes, p + index, count * sizeof(float));
    return HANDSPUN_ISA::load(lanes);
  }
  INLINED void store(float* p, Vec v) const { __builtin_memcpy(p + index, &v, count * sizeof(float)); }
#endif

  // v, with `padding` in the lanes past the row's end.
  INLINED Vec padded_with(Vec v, float padding) const { return lane_numbers() < splat(count) ? v : splat(padding); }
};

template <class Body>
__attribute__((always_inline, flatten)) inline void for_each_vector(int64_t n, Body body) {
  int64_t i = 0;
  for (; i + kLanes <= n; i += kLanes) body(WholeVector{i});
  if (i < n) body(PartialVector{i, static_cast<int>(n - i)});
}

// ---- Across the lanes.

// Lane i of the result is lane kFrom[i] of a and b, laid end to end.
template <int... kFrom>
INLINED inline Vec shuffle(Vec a, Vec b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, kFrom...);
#else
  return __builtin_shuffle(a, b, Bits{kFrom...});
#endif
}

using AllLanes = std::make_integer_sequence<int, kLanes>;

// Interleaves the first halves (kHalf = 0) or the second halves (1) of a and b: a[0], b[0], a[1], b[1], ...
template <int kHalf, int... kLane>
INLINED inline Vec zip(Vec a, Vec b, std::integer_sequence<int, kLane...> /*lanes*/) {
  return shuffle<(kHalf * kLanes / 2 + kLane / 2 + kLane % 2 * kLanes)...>(a, b);
}
template <int kHalf>
INLINED inline Vec zip(Vec a, Vec b) {
  return zip<kHalf>(a, b, AllLanes{});
}

// The even lanes (kOdd = 0) or the odd lanes (1) of a, and then those of b.
template <int kOdd, int... kLane>
INLINED inline Vec unzip(Vec a, Vec b, std::integer_sequence<int, kLane...> /*lanes*/) {
  return shuffle<(2 * kLane + kOdd)...>(a, b);
}
template <int kOdd>
INLINED inline Vec unzip(Vec a, Vec b) {
  return unzip<kOdd>(a, b, AllLanes{});
}

// Each round joins the two halves of the lanes that are left.
INLINED inline float sum_of_lanes(Vec v) {
  UNROLLED for (int n = kLanes; n > 1; n /= 2) v = zip<0>(v, v) + zip<1>(v, v);
  return v[0];
}
INLINED inline float max_of_lanes(Vec v) {
  UNROLLED for (int n = kLanes; n > 1; n /= 2) v = max(zip<0>(v, v), zip<1>(v, v));
  return v[0];
}

// The sum of term(at) over a row of n floats.
template <class Term>
INLINED inline float sum_over(int64_t n, Term term) {
  Vec newer{}, older{};  // two accumulators take turns, so that an addition does not wait for the one before it
  for_each_vector(n, [&](auto at) {
    const Vec sum = older + at.padded_with(term(at), 0);
    older = newer;
    newer = sum;
  });
  return sum_of_lanes(newer + older);
}

// ---- Functions of each lane.

INLINED inline Vec sqrt(Vec v) {
#if defined(__AVX512F__)
  return _mm512_maskz_sqrt_ps(0xFFFF, v);
#elif defined(__AVX2__)
  return _mm256_sqrt_ps(v);
#elif defined(__x86_64__)
  return _mm_sqrt_ps(v);
#elif defined(__aarch64__)
  return vsqrtq_f32(v);
#else
  return Vec{__builtin_sqrtf(v[0]), __builtin_sqrtf(v[1]), __builtin_sqrtf(v[2]), __builtin_sqrtf(v[3])};
#endif
}

// 2^x for x <= 128, to 2e-7; 0 below -126.5. With n the nearest integer, 2^x = 2^n · e^((x - n)·ln 2). The first
// factor is n written into a float's exponent bits. The second is near 1, where Taylor's series needs seven terms.
INLINED inline Vec exp2(Vec x) {
  constexpr int kMantissaBits = 23;
  constexpr float kRound = 0x1.8p23F + 127;  // adding this leaves n + 127, the biased exponent, in the lowest bits
  constexpr float kLn2 = 0.693147181F;
  constexpr float kLn2Squared = kLn2 * kLn2;
  constexpr float kLn2Cubed = kLn2 * kLn2Squared;
  constexpr float kCoefficients[] = {
      kLn2Cubed * kLn2Squared / 120, kLn2Squared * kLn2Squared / 24, kLn2Cubed / 6, kLn2Squared / 2, kLn2, 1};

  x = max(splat(-127), x);
  const Vec rounded = x + kRound;
  const Vec fraction = x - (rounded - kRound);  // x - n
  Vec series = splat(kLn2Cubed * kLn2Cubed / 720);
  UNROLLED for (const float coefficient : kCoefficients) series = series * fraction + coefficient;  // Horner's rule
  return series * from_bits(bits_of(rounded) << kMantissaBits);
}

INLINED inline Vec sigmoid(Vec x) { return 1 / (1 + exp2(min(splat(128), x * -kLog2E))); }

}  // namespace handspun::HANDSPUN_ISA
