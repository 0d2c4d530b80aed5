// Weights that are only read may be stored narrow, in bf16 or in int8 blocks (model/ops/int8.h). They are widened to
// fp32 as they are loaded, so the arithmetic is the same and only memory has less to deliver. gemv_int16.h is the
// exception.
#pragma once

#include "cpu/kernels/simd.h"
#include "model/ops/int8.h"

namespace handspun::HANDSPUN_ISA {

// ---- Between a vector and kLanes narrow numbers.

using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
using Bytes = int8_t __attribute__((vector_size(kLanes)));

// A bf16 is the top half of an fp32.
INLINED inline float widen(uint16_t bf16) { return __builtin_bit_cast(float, uint32_t{bf16} << 16); }

INLINED inline Vec load_bf16(const uint16_t* p) {
#if defined(__AVX512F__)
  const auto wide = reinterpret_cast<Bits>(_mm512_maskz_cvtepu16_epi32(0xFFFF, _mm256_loadu_epi16(p)));
#elif defined(__AVX2__)
  const auto wide = reinterpret_cast<Bits>(_mm256_cvtepu16_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(p))));
#elif defined(__x86_64__)
  const auto wide = reinterpret_cast<Bits>(_mm_unpacklo_epi16(_mm_loadu_si64(p), __m128i{}));
#else
  const Bits wide{p[0], p[1], p[2], p[3]};
#endif
  return from_bits(wide << 16);
}

INLINED inline Vec load_int8(const int8_t* p) {
#if defined(__AVX512F__)
  const auto wide = reinterpret_cast<Ints>(_mm512_maskz_cvtepi8_epi32(0xFFFF, _mm_loadu_epi8(p)));
#elif defined(__AVX2__)
  const auto wide = reinterpret_cast<Ints>(_mm256_cvtepi8_epi32(_mm_loadu_si64(p)));
#else
  int32_t four = 0;
  __builtin_memcpy(&four, p, sizeof(four));
#if defined(__x86_64__)
  const __m128i twice = _mm_unpacklo_epi8(_mm_cvtsi32_si128(four), _mm_cvtsi32_si128(four));
  const Ints wide = reinterpret_cast<Ints>(_mm_unpacklo_epi16(twice, twice)) >> 24;
#else
  const Ints wide = ((Ints{} + four) << Ints{24, 16, 8, 0}) >> 24;
#endif
#endif
  return __builtin_convertvector(wide, Vec);
}

// Leaves the bf16 in each lane's top half. It rounds as Bf16 does: to the nearest, and a tie to the even neighbour.
INLINED inline Bits round_to_bf16(Vec v) {
  const Bits odd = (bits_of(v) >> 16) & 1;
  const Ints is_nan = reinterpret_cast<Ints>(bits_of(v) & 0x7FFFFFFF) > 0x7F800000;
  return is_nan ? Bits{} + 0x7FFF0000 : bits_of(v) + 0x7FFF + odd;
}

// ---- Reading.

// The start of a row of any type. That of an int8 row's scales follows from it.
template <class Stored, class Void>
Stored* stored_row(Tensor<Void> x, int64_t r) {
  return static_cast<Stored*>(x.data) + r * x.stride;
}

// A row of a matrix whose elements are `Stored`. A vector's place must be a multiple of kLanes, and only the row's end
// may cut one short.
template <class Stored>
struct WeightRow {
  const Stored* numbers = nullptr;
  const uint16_t* scales = nullptr;  // for int8

  static WeightRow of(In w, int64_t r) {
    const Stored* start = stored_row<const Stored>(w, r);
    if constexpr (!std::is_same_v<Stored, int8_t>) return {start};
    return {start, reinterpret_cast<const uint16_t*>(start + int8_scales_offset(w.cols))};
  }

  // In every lane. A load can spread 32 bits at no cost but not 16, so this takes the two bytes before the scale too.
  INLINED Vec scale_of(int64_t block) const {
    float with_neighbour = 0;
    __builtin_memcpy(&with_neighbour, scales + block - 1, sizeof(float));
    return from_bits(bits_of(splat(with_neighbour)) & 0xFFFF0000);
  }

  INLINED float operator[](int64_t col) const {
    if constexpr (std::is_same_v<Stored, float>) return numbers[col];
    if constexpr (std::is_same_v<Stored, uint16_t>) return widen(numbers[col]);
    if constexpr (std::is_same_v<Stored, int8_t>) return numbers[col] * widen(scales[col / kInt8Block]);
  }

  // The vector that starts `offset` weights into a block.
  INLINED Vec load(int64_t block, int64_t offset) const {
    const Stored* start = numbers + block * kInt8Block + offset;
    if constexpr (std::is_same_v<Stored, float>) return HANDSPUN_ISA::load(start);
    if constexpr (std::is_same_v<Stored, uint16_t>) return load_bf16(start);
    if constexpr (std::is_same_v<Stored, int8_t>) return load_int8(start) * scale_of(block);
  }

  INLINED Vec load(WholeVector at) const {
    const uint64_t col = at.index;
    return load(col / kInt8Block, col % kInt8Block);
  }

  INLINED Vec load(PartialVector at) const {
    if constexpr (std::is_same_v<Stored, float>) return at.load(numbers);
    if constexpr (std::is_same_v<Stored, int8_t>) return load(WholeVector{at.index});  // the row has zeros for this
    if constexpr (std::is_same_v<Stored, uint16_t>) {
      uint16_t lanes[kLanes] = {};
      __builtin_memcpy(lanes, numbers + at.index, at.count * sizeof(uint16_t));
      return load_bf16(lanes);
    }
  }
};

// Calls body(Stored{}), for the type of a matrix's elements.
template <class Body>
INLINED inline void with_stored_type(DType dtype, Body body) {
  switch (dtype) {
    case DType::f32: return body(float{});
    case DType::bf16: return body(uint16_t{});
    case DType::i8: return body(int8_t{});
    case DType::f64:
    case DType::fp8:
    case DType::i32: break;
  }
  __builtin_trap();
}

// to = w[rows, cols] in fp32. The columns start at a multiple of kLanes. `pad` adds zeros up to a whole vector.
inline void widen_rows(In w, Range rows, Range cols, float* to, int64_t to_stride, bool pad) {
  constexpr int64_t kRowsAhead = 8;  // the hardware does not foresee long strides
  with_stored_type(w.dtype, [&]<class Stored>(Stored) {
    for (int64_t r = rows.begin; r < rows.end; ++r) {
      const auto source = WeightRow<Stored>::of(w, r);
      float* target = to + (r - rows.begin) * to_stride;
      for_each_vector(length(cols), [&](auto at) {
        auto in_row = at;
        in_row.index += cols.begin;
        prefetch(source.numbers, kRowsAhead * w.stride + in_row.index);
        const Vec weights = source.load(in_row);
        if (pad) return store(target + at.index, weights);
        at.store(target, weights);
      });
    }
  });
}

// The memory of w[rows, cols] as if it held floats, which is all that a prefetch needs to know.
inline In memory_of(In w, Range rows, Range cols) {
  In floats{};
  with_stored_type(w.dtype, [&]<class Stored>(Stored) {
    constexpr int64_t kBytes = sizeof(Stored);
    constexpr int64_t kPerFloat = size_of(DType::f32) / kBytes;
    const Stored* start = stored_row<const Stored>(w, rows.begin) + cols.begin;
    floats = {start, DType::f32, length(rows), ceil_div(length(cols), kPerFloat), w.stride / kPerFloat};
  });
  return floats;
}

// ---- Writing. `values` can be read up to a whole block, and has zeros there.

inline void round_row(const float* values, int64_t count, uint16_t* to) {
  for (int64_t i = 0; i < count; i += kLanes) {
    const Halves halves = __builtin_convertvector(round_to_bf16(load(values + i)) >> 16, Halves);
    if (i + kLanes <= count) {
      __builtin_memcpy(to + i, &halves, sizeof(halves));
    } else {
      __builtin_memcpy(to + i, &halves, (count - i) * sizeof(uint16_t));
    }
  }
}

// The largest size in a block, in every lane. As integers, the sizes of floats keep their order and a NaN is the
// largest.
INLINED inline Vec largest_in_block(const float* values) {
  Ints sizes{};
  UNROLLED for (int i = 0; i < kInt8Block; i += kLanes) {
    sizes = max(sizes, reinterpret_cast<Ints>(bits_of(load(values + i)) & 0x7FFFFFFF));
  }
  Vec largest = reinterpret_cast<Vec>(sizes);
  UNROLLED for (int n = kLanes; n > 1; n /= 2) {
    largest = reinterpret_cast<Vec>(
        max(reinterpret_cast<Ints>(zip<0>(largest, largest)), reinterpret_cast<Ints>(zip<1>(largest, largest))));
  }
  return largest;
}

// A vector of values / scale, to the nearest integers. They are 0 if the scale is 0, infinite or NaN.
INLINED inline Halves whole_numbers(const float* values, float scale) {
  constexpr float kRound = 0x1.8p23F;  // adding this leaves the nearest integer in the lowest bits
  const Vec rounded = __builtin_isnormal(scale) ? load(values) / scale + kRound : Vec{};
  return __builtin_convertvector(bits_of(rounded), Halves);
}

// As quantise_row.
inline uint16_t quantise_block(const float* values, int8_t* numbers) {
  const uint16_t scale = round_to_bf16(largest_in_block(values) / kInt8Largest)[0] >> 16;
  UNROLLED for (int i = 0; i < kInt8Block; i += kLanes) {
    const Halves halves = whole_numbers(values + i, widen(scale));  // straight to bytes, GCC goes lane by lane
    const Bytes bytes = __builtin_convertvector(halves, Bytes);
    __builtin_memcpy(numbers + i, &bytes, sizeof(bytes));
  }
  return scale;
}

// y = x, between any two of the three types.
inline void convert(In x, Out y) {
  if (y.dtype == DType::f32) return widen_rows(x, {0, x.rows}, {0, x.cols}, row(y, 0), y.stride, /*pad=*/false);
  constexpr int64_t kChunk = 16 * kInt8Block;
  for (int64_t r = 0; r < x.rows; ++r) {
    for (int64_t first = 0; first < x.cols; first += kChunk) {
      const int64_t count = min(kChunk, x.cols - first);
      float values[kChunk];
      __builtin_memset(values + round_down(count - 1, kInt8Block), 0, kInt8Block * sizeof(float));
      widen_rows(x, {r, r + 1}, {first, first + count}, values, 0, /*pad=*/false);
      if (y.dtype == DType::bf16) {
        round_row(values, count, stored_row<uint16_t>(y, r) + first);
        continue;
      }
      int8_t* numbers = stored_row<int8_t>(y, r);
      auto* scales = reinterpret_cast<uint16_t*>(numbers + int8_scales_offset(y.cols));
      for (int64_t i = 0; i < count; i += kInt8Block) {
        scales[(first + i) / kInt8Block] = quantise_block(values + i, numbers + first + i);
      }
    }
  }
}

// y (1, C) = table[id] + positions[position], where there are positions.
inline void embed(In table, int64_t id, In positions, int64_t position, Out y) {
  float* output = row(y, 0);
  widen_rows(table, {id, id + 1}, {0, y.cols}, output, 0, /*pad=*/false);
  if (!present(positions)) return;
  with_stored_type(positions.dtype, [&]<class Stored>(Stored) {
    const auto addend = WeightRow<Stored>::of(positions, position);
    for_each_vector(y.cols, [&](auto at) { at.store(output, at.load(output) + addend.load(at)); });
  });
}

constexpr void list_weight_kernels(Kernels& table) {
  table.convert = convert;
  table.embed = embed;
}

}  // namespace handspun::HANDSPUN_ISA
