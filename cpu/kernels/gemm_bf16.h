// GEMM with the operands rounded to bf16 and the accumulators in fp32. The tensors stay fp32: rounding is a part of
// packing. Its plain version is gemm_plain, on operands that were rounded beforehand.
//
// Two bf16 numbers take the place of one float, and one instruction multiplies both. So the loops and the micro-kernel
// are those of gemm.h, on half as many steps. Any two terms may share a place as long as a and b agree. Here term k
// goes with term k + half, which needs no shuffle whichever way an operand is stored:
//
//   terms  0 1 2 3 4 5 6   ->   pairs  (0, 4) (1, 5) (2, 6) (3, zero)
#pragma once

#include "cpu/kernels/gemm.h"

namespace handspun::HANDSPUN_ISA {

// Without that instruction, taking the pairs apart again costs a third of the time. So with AVX2 each rounded term
// keeps a float to itself. The portable build does pair them, so that any processor can test the pairing.
#if defined(__AVX2__) && !defined(__AVX512BF16__)
constexpr int kTermsPerFloat = 1;
#else
constexpr int kTermsPerFloat = 2;
#endif
constexpr Operands kRounded = kTermsPerFloat == 2 ? Operands::bf16_pairs : Operands::fp32;

inline int64_t pairs_in(int64_t terms) { return ceil_div(terms, kTermsPerFloat); }

// Rounds both, and puts them in the low and the high half of each lane.
INLINED inline Vec pair_up(Vec low, Vec high) {
#ifdef __AVX512BF16__
  const Bits lane = __builtin_convertvector(lane_numbers(), Bits);
  const Bits interleave = lane | (lane + kLanes) << 16;
  const __m512i all_low_then_all_high = reinterpret_cast<__m512i>(_mm512_cvtne2ps_pbh(high, low));
  return reinterpret_cast<Vec>(
      _mm512_maskz_permutexvar_epi16(~0U, reinterpret_cast<__m512i>(interleave), all_low_then_all_high));
#else
  if constexpr (kTermsPerFloat == 1) return from_bits(round_to_bf16(low) & 0xFFFF0000);
  return from_bits((round_to_bf16(low) >> 16) | (round_to_bf16(high) & 0xFFFF0000));
#endif
}

// p[index] and what follows it, with zeros from p[end] on.
INLINED inline Vec load_before(const float* p, int64_t index, int64_t end) {
  if (index + kLanes <= end) return load(p + index);
  if (index >= end) return Vec{};
  return PartialVector{index, static_cast<int>(end - index)}.load(p);
}

// Pairs k to k + kLanes of a row of `count` terms.
INLINED inline Vec load_pairs(const float* terms, int64_t k, int64_t count) {
  const int64_t half = pairs_in(count);
  return pair_up(load_before(terms, k, half), load_before(terms, half + k, count));
}

// x (n, terms) -> to (n, pairs).
inline void pair_within_rows(In x, float* to, int64_t to_stride) {
  const int64_t half = pairs_in(x.cols);
  const int64_t whole = round_down(x.cols / kTermsPerFloat, kLanes);  // up to here, no load needs a check
  const int64_t partner = half * (kTermsPerFloat - 1);
  for (int64_t i = 0; i < x.rows; ++i) {
    const float* terms = row(x, i);
    float* pairs = to + i * to_stride;
    for (int64_t k = 0; k < whole; k += kLanes) store(pairs + k, pair_up(load(terms + k), load(terms + partner + k)));
    if (whole < half) store(pairs + whole, load_pairs(terms, whole, x.cols));
  }
}

// Pairs each row of `lows` with the same row of `highs`, which may have one fewer.
inline void pair_rows(In lows, In highs, float* to, int64_t to_stride) {
  for (int64_t k = 0; k < lows.rows; ++k) {
    const float* low = row(lows, k);
    const float* high = k < highs.rows ? row(highs, k) : nullptr;
    float* target = to + k * to_stride;
    for_each_vector(lows.cols, [&](auto at) {
      const Vec pair = pair_up(at.load(low), high ? at.load(high) : Vec{});
      store(target + at.index, pair);
    });
  }
}

// x (terms, n) -> to (pairs, n).
inline void pair_within_columns(In x, float* to, int64_t to_stride) {
  const int64_t half = pairs_in(x.rows);
  pair_rows(slice_rows(x, {0, half}), slice_rows(x, {half, x.rows}), to, to_stride);
}

// x (up to kLanes, terms) -> kLanes columns of a panel (pairs, kTileCols).
inline void pair_and_transpose(In x, float* panel) {
  const int64_t half = pairs_in(x.cols);
  for (int64_t k = 0; k < half; k += kLanes) {
    Vec square[kLanes];
    UNROLLED for (int r = 0; r < kLanes; ++r) square[r] = load_pairs(row(x, min<int64_t>(r, x.rows - 1)), k, x.cols);
    transpose_square(square);
    UNROLLED for (int r = 0; r < kLanes; ++r) {
      if (k + r < half) store(panel + (k + r) * kTileCols, square[r]);
    }
  }
}

// As pack_panels.
inline void pack_panels_bf16(const Gemm& gemm, const Block& block, float* room) {
  if (gemm.transpose_b) {
    for (int64_t j = block.cols.begin; j < block.cols.end; j += kLanes) {
      pair_and_transpose(in_fp32(gemm.b, {j, min(j + kLanes, block.cols.end)}, terms_of(block), room),
                         column_in_panels(block, j));
    }
    return;
  }
  constexpr int64_t kRowsAtOnce = 8;
  for (int64_t k = 0; k < block.depth; k += kRowsAtOnce) {
    const Range low{block.k + k, block.k + min(k + kRowsAtOnce, block.depth)};
    const Range high{low.begin + block.depth, min(low.end + block.depth, block.k + block.terms)};
    for (int64_t j = block.cols.begin; j < block.cols.end; j += kTileCols) {
      const Range cols{j, min(j + kTileCols, block.cols.end)};
      pair_rows(in_fp32(gemm.b, low, cols, room), in_fp32(gemm.b, high, cols, room + kRowsAtOnce * kTileCols),
                column_in_panels(block, j) + k * kTileCols, kTileCols);
    }
  }
}

// As multiply_block, but a too must be rounded. Each tile's rows are paired just before their use.
inline void multiply_block_bf16(const Gemm& gemm, const Block& block, Range rows, In next_b, float* room) {
  const In a = slice(gemm.a, 0, gemm.a.rows, block.k, block.terms);
  const LeftOperand paired{.data = room, .row_step = round_up(block.depth, kLanes), .k_step = 1};
  for (int64_t i = rows.begin; i < rows.end; i += kTileRows) {
    const Range tile_rows = tile_rows_from(i, rows);
    pair_within_rows(slice_rows(a, tile_rows), room, paired.row_step);
    PrefetchQueue queue;
    queue.add(slice_rows(a, tile_rows_from(tile_rows.end, rows)));
    queue.add(share_due_at(i, rows, next_b));
    multiply_tile_row<kRounded>(gemm, block, paired, tile_rows, queue);
  }
}

// A transposed a is paired a strip at a time, into (depth, kStripRows).
inline void multiply_block_transposed_bf16(const Gemm& gemm, const Block& block, Range rows, In next_b, float* strip) {
  for (int64_t top = rows.begin; top < rows.end; top += kStripRows) {
    const In source = strip_source(gemm, block, top, rows);
    pair_within_columns(source, strip, kStripRows);
    add_bias_gradient(gemm, block, top, source);

    const int64_t next_top = top + kStripRows;
    for (int64_t i = top; i < min(next_top, rows.end); i += kTileRows) {
      const int64_t number = (i - top) / kTileRows;  // within the strip
      PrefetchQueue queue;
      if (next_top < rows.end) queue.add(share_of(strip_source(gemm, block, next_top, rows), number, kTilesPerStrip));
      queue.add(share_due_at(i, rows, next_b));
      const LeftOperand paired{.data = strip + (i - top), .row_step = 1, .k_step = kStripRows};
      multiply_tile_row<kRounded>(gemm, block, paired, tile_rows_from(i, rows), queue);
    }
  }
}

inline void gemm_bf16(const Gemm& gemm, Range rows, Range cols, int64_t max_terms, float* workspace) {
  for (int64_t k = 0; k < inner_size(gemm); k += max_terms) {
    const Block block = block_from(gemm, k, cols, max_terms, kTermsPerFloat, workspace);
    pack_panels_bf16(gemm, block, workspace);
    const In next_b = next_block_of_b(gemm, block, max_terms);
    if (gemm.transpose_a) {
      multiply_block_transposed_bf16(gemm, block, rows, next_b, workspace);
    } else {
      multiply_block_bf16(gemm, block, rows, next_b, workspace);
    }
  }
}

constexpr void list_gemm_bf16_kernels(Kernels& table) {
  table.gemm_bf16 = gemm_bf16;
  table.bf16_terms_per_float = kTermsPerFloat;
  table.peak_flops_bf16 = peak_flops<kRounded>;
}

}  // namespace handspun::HANDSPUN_ISA
