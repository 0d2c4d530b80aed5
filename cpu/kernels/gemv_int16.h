// A GEMV that multiplies int8 weights as integers. gemv.h takes four instructions to widen, scale and multiply a vector
// of them, which is slower than memory delivers them. Here the inputs are rounded to int16 in the weights' blocks, each
// with a scale of its own. So a block's sum is a whole number, and is scaled once:
//
//   Σ_k x[k]·w[k] = Σ_blocks x_scale·w_scale·(Σ_k x_number[k]·w_number[k])
//
// Within its block, an input is rounded 258 times as finely as a weight is.
#pragma once

#include "cpu/kernels/gemv.h"

namespace handspun::HANDSPUN_ISA {

constexpr float kInt16Largest = 32767;

// The definition, for one input x and one row of weights, of K terms.
inline float int16_dot_product_plain(const float* x, WeightRow<int8_t> w, int64_t K) {
  float sum = 0;
  for (int64_t first = 0; first < K; first += kInt8Block) {
    const int64_t end = min(K, first + kInt8Block);
    float largest = 0;
    for (int64_t k = first; k < end; ++k) largest = max(largest, __builtin_fabsf(x[k]));
    if (largest == 0) continue;

    const float x_scale = largest / kInt16Largest;
    int32_t whole_sum = 0;
    for (int64_t k = first; k < end; ++k) whole_sum += __builtin_lrintf(x[k] / x_scale) * w.numbers[k];
    sum += whole_sum * (x_scale * widen(w.scales[first / kInt8Block]));
  }
  return sum;
}

// ---- Rounding the inputs.

// A block with an infinity or a NaN keeps that as its scale, and so makes each sum a NaN.
inline void round_to_int16(In x, Int16Block* blocks) {
  for (int64_t i = 0; i < x.rows; ++i) {
    for (int64_t first = 0; first < x.cols; first += kInt8Block, ++blocks) {
      const float* values = row(x, i) + first;
      float padded[kInt8Block];
      if (first + kInt8Block > x.cols) {
        __builtin_memset(padded, 0, sizeof(padded));
        __builtin_memcpy(padded, values, (x.cols - first) * sizeof(float));
        values = padded;
      }

      blocks->scale = largest_in_block(values)[0] / kInt16Largest;
      UNROLLED for (int k = 0; k < kInt8Block; k += kLanes) {
        const Halves numbers = whole_numbers(values + k, blocks->scale);
        __builtin_memcpy(blocks->numbers + k, &numbers, sizeof(numbers));
      }
    }
  }
}

// ---- Vectors of int16, which have two numbers in each lane.

using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));
constexpr int kShorts = 2 * kLanes;

INLINED inline Shorts load_shorts(const int16_t* p) {
  Shorts shorts;
  __builtin_memcpy(&shorts, p, sizeof(shorts));
  return shorts;
}

INLINED inline Shorts load_shorts(const int8_t* p) {
#if defined(__AVX512F__)
  return reinterpret_cast<Shorts>(_mm512_cvtepi8_epi16(_mm256_loadu_epi8(p)));
#elif defined(__AVX2__)
  return reinterpret_cast<Shorts>(_mm256_cvtepi8_epi16(_mm_loadu_si128(reinterpret_cast<const __m128i*>(p))));
#elif defined(__x86_64__)
  return reinterpret_cast<Shorts>(_mm_unpacklo_epi8(__m128i{}, _mm_loadu_si64(p))) >> 8;
#elif defined(__aarch64__)
  return vmovl_s8(vld1_s8(p));
#else
  return Shorts{p[0], p[1], p[2], p[3], p[4], p[5], p[6], p[7]};
#endif
}

// Lane i is a[2i]·b[2i] + a[2i + 1]·b[2i + 1].
INLINED inline Ints multiply_pairs(Shorts a, Shorts b) {
#if defined(__AVX512F__)
  return reinterpret_cast<Ints>(_mm512_madd_epi16(reinterpret_cast<__m512i>(a), reinterpret_cast<__m512i>(b)));
#elif defined(__AVX2__)
  return reinterpret_cast<Ints>(_mm256_madd_epi16(reinterpret_cast<__m256i>(a), reinterpret_cast<__m256i>(b)));
#elif defined(__x86_64__)
  return reinterpret_cast<Ints>(_mm_madd_epi16(reinterpret_cast<__m128i>(a), reinterpret_cast<__m128i>(b)));
#elif defined(__aarch64__)
  return vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b));
#else
  Ints sums{};
  UNROLLED for (int i = 0; i < kShorts; ++i) sums[i / 2] += a[i] * b[i];
  return sums;
#endif
}

// ---- The products.

// As gemv_tile. A row of x holds an input's Int16Blocks.
template <int kInputs>
INLINED inline void gemv_int16_tile(In x, In w, GemvRows rows, Out sums) {
  const auto input = [&](int i) { return min<int64_t>(i, x.rows - 1); };
  const Int16Block* inputs[kInputs];
  UNROLLED for (int i = 0; i < kInputs; ++i) inputs[i] = reinterpret_cast<const Int16Block*>(row(x, input(i)));
  WeightRow<int8_t> w_rows[kGemvOutputs];
  UNROLLED for (int r = 0; r < kGemvOutputs; ++r) w_rows[r] = WeightRow<int8_t>::of(w, rows[r]);

  Vec accumulators[kInputs][kGemvOutputs] = {};
  const int64_t blocks = ceil_div(w.cols, kInt8Block);  // both have zeros up to a whole one
  for (int64_t block = 0; block < blocks; ++block) {
    UNROLLED for (int r = 0; r < kGemvOutputs; ++r) {
      prefetch_int8_block(w_rows[r], rows.ahead * w.stride, block);
      const int8_t* weights = w_rows[r].numbers + block * kInt8Block;
      const Vec w_scale = w_rows[r].scale_of(block);
      UNROLLED for (int i = 0; i < kInputs; ++i) {
        const Int16Block& x_block = inputs[i][block];
        Ints whole_sums{};
        UNROLLED for (int k = 0; k < kInt8Block; k += kShorts) {
          whole_sums += multiply_pairs(load_shorts(x_block.numbers + k), load_shorts(weights + k));
        }
        accumulators[i][r] += __builtin_convertvector(whole_sums, Vec) * (x_block.scale * w_scale);
      }
    }
  }
  UNROLLED for (int i = 0; i < kInputs; ++i) store_sums_of_lanes(accumulators[i], rows, row(sums, input(i)));
}

inline void gemv_int16(const Gemm& gemm, const Int16Block* a, Range cols) {
  const int64_t row_floats = ceil_div(gemm.a.cols, kInt8Block) * (sizeof(Int16Block) / sizeof(float));
  const In x{a, DType::f32, gemm.a.rows, row_floats, row_floats};
  gemv_with(gemm, cols, [&](float* sums) {
    with_inputs_of_a_tile(
        x.rows, [&](auto inputs) { gemv_tiles<int8_t, inputs, gemv_int16_tile<inputs>>(x, gemm.b, cols, sums); });
  });
}

constexpr void list_gemv_int16_kernels(Kernels& table) {
  table.round_to_int16 = round_to_int16;
  table.gemv_int16 = gemv_int16;
}

}  // namespace handspun::HANDSPUN_ISA
