// Plain C++ for the four AVX-512 instructions that the kernels use and LLVM cannot rebuild from narrower ones.
// test_other_processors.py puts this before the kernels' source.
#pragma once

#include <immintrin.h>

#include <cstdint>

namespace handspun::avx512::stand_in {

using Halves = uint16_t __attribute__((vector_size(64)));
using Words = uint32_t __attribute__((vector_size(64)));

// To the nearest, and a tie to the even neighbour. A denormal number becomes zero, and a NaN a quiet one.
inline uint16_t to_bf16(uint32_t bits) {
  const uint32_t magnitude = bits & 0x7FFFFFFF;
  if (magnitude < 0x00800000) return (bits >> 16) & 0x8000;
  if (magnitude > 0x7F800000) return (bits >> 16) | 0x40;
  return (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
}

// VCVTNE2PS2BF16
inline __m512bh convert_two(__m512 high, __m512 low) {
  Halves rounded{};
  for (int i = 0; i < 16; ++i) {
    rounded[i] = to_bf16(reinterpret_cast<Words>(low)[i]);
    rounded[16 + i] = to_bf16(reinterpret_cast<Words>(high)[i]);
  }
  return reinterpret_cast<__m512bh>(rounded);
}

// VDPBF16PS, which adds the product of the high halves first.
inline __m512 add_dot_products(__m512 sum, __m512bh a, __m512bh b) {
  const auto high = [](__m512bh x) { return reinterpret_cast<__m512>(reinterpret_cast<Words>(x) & 0xFFFF0000); };
  const auto low = [](__m512bh x) { return reinterpret_cast<__m512>(reinterpret_cast<Words>(x) << 16); };
  return sum + high(a) * high(b) + low(a) * low(b);
}

// VPERMW
inline __m512i permute_halves(uint32_t mask, __m512i from, __m512i x) {
  Halves permuted{};
  for (int i = 0; i < 32; ++i) {
    if ((mask >> i) & 1) permuted[i] = reinterpret_cast<Halves>(x)[reinterpret_cast<Halves>(from)[i] % 32];
  }
  return reinterpret_cast<__m512i>(permuted);
}

// VPMADDWD. A loop here would keep LLVM from fusing some of the caller's multiply-adds, and so change their rounding.
inline __m512i multiply_pairs(__m512i a, __m512i b) {
  using Ints = int32_t __attribute__((vector_size(64)));
  const auto high = [](__m512i x) { return reinterpret_cast<Ints>(x) >> 16; };
  const auto low = [](__m512i x) { return reinterpret_cast<Ints>(reinterpret_cast<Words>(x) << 16) >> 16; };
  return reinterpret_cast<__m512i>(high(a) * high(b) + low(a) * low(b));
}

}  // namespace handspun::avx512::stand_in

#define _mm512_cvtne2ps_pbh stand_in::convert_two
#define _mm512_dpbf16_ps stand_in::add_dot_products
#define _mm512_madd_epi16 stand_in::multiply_pairs
#define _mm512_maskz_permutexvar_epi16 stand_in::permute_halves
