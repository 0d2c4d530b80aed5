// The GEMM of gemm_bf16.h on AMX. The pairs and the panels of b are the same, and only the micro-kernel differs. Every
// block has a multiple of kAmxTerms terms, so that the sum needs no partial tile.
#pragma once

#include "cpu/kernels/amx.h"
#include "cpu/kernels/gemm_bf16.h"

namespace handspun::HANDSPUN_ISA {

// Four tiles hold a square of c, two hold a and two hold b, so each tile that is loaded is multiplied twice.
constexpr int kSquare = 2 * kLanes;
static_assert(kTileCols % kSquare == 0 && kAmxTerms % (2 * kLanes) == 0);

// sums (kSquare, kSquare) = a (kSquare, depth) · b, which is kSquare columns of a panel.
template <class Tiles>
void multiply_square(Tiles& tiles, const float* a, const float* b, int64_t depth, float* sums) {
  constexpr int kUpperA = 4, kLowerA = 5, kLeftB = 6, kRightB = 7;
  tiles.template zero<0>();
  tiles.template zero<1>();
  tiles.template zero<2>();
  tiles.template zero<3>();
  for (int64_t k = 0; k < depth; k += kLanes) {
    tiles.template load<kUpperA>(a + k, depth);
    tiles.template stream<kLeftB>(b + k * kTileCols, kTileCols);
    tiles.template multiply_add<0, kUpperA, kLeftB>();
    tiles.template stream<kRightB>(b + k * kTileCols + kLanes, kTileCols);
    tiles.template multiply_add<1, kUpperA, kRightB>();
    tiles.template load<kLowerA>(a + kLanes * depth + k, depth);
    tiles.template multiply_add<2, kLowerA, kLeftB>();
    tiles.template multiply_add<3, kLowerA, kRightB>();
  }
  tiles.template store<0>(sums, kSquare);
  tiles.template store<1>(sums + kLanes, kSquare);
  tiles.template store<2>(sums + kLanes * kSquare, kSquare);
  tiles.template store<3>(sums + kLanes * kSquare + kLanes, kSquare);
}

// x (terms, n) -> to (n rounded up to kLanes, pairs).
inline void pair_columns_into_rows(In x, float* to) {
  const int64_t half = x.rows / 2;
  for (int64_t k = 0; k < half; k += kLanes) {
    for (int64_t i = 0; i < x.cols; i += kLanes) {
      Vec square[kLanes];
      UNROLLED for (int r = 0; r < kLanes; ++r) {
        square[r] = pair_up(load_before(row(x, k + r), i, x.cols), load_before(row(x, half + k + r), i, x.cols));
      }
      transpose_square(square);
      UNROLLED for (int r = 0; r < kLanes; ++r) store(to + (i + r) * half + k, square[r]);
    }
  }
}

// What these rows of c take of a, for the block's terms, as it is stored.
inline In source_of_a(const Gemm& gemm, const Block& block, Range rows) {
  if (gemm.transpose_a) return slice(gemm.a, block.k, block.terms, rows.begin, length(rows));
  return slice(gemm.a, rows.begin, length(rows), block.k, block.terms);
}

// The epilogue, as in multiply_tile_row: c[rows, cols] = alpha·sums + bias + addend, and then the activation.
inline void finish_square(const Gemm& gemm, const Block& block, const float* sums, Range rows, Range cols) {
  const Epilogue& epilogue = gemm.epilogue;
  const In addend = addend_of(gemm, block.k == 0);
  const float* bias = block.k == 0 && present(epilogue.bias) ? row(epilogue.bias, 0) + cols.begin : kZeros;
  const float alpha = gemm.alpha;
  const Out c = slice(gemm.c, rows.begin, length(rows), cols.begin, length(cols));
  for (int64_t i = 0; i < c.rows; ++i) {
    const float* added = present(addend) ? row(addend, rows.begin + i) + cols.begin : kZeros;
    for_each_vector(c.cols, [&](auto at) {
      at.store(row(c, i), at.load(sums + i * kSquare) * alpha + at.load(bias) + at.load(added));
    });
  }
  if (block.last && present(epilogue.activated)) apply_activation(gemm, rows, cols);
}

// kSquare rows of a are paired into `room`, where they stay in L1 while the panels stream past. A square that hangs
// over the edge of c multiplies whatever lies there, and those sums are not used.
template <class Tiles>
void multiply_block_amx(const Gemm& gemm, const Block& block, Range rows, float* room) {
  Tiles tiles;
  for (int64_t top = rows.begin; top < rows.end; top += kSquare) {
    const Range square_rows{top, min(top + kSquare, rows.end)};
    const In source = source_of_a(gemm, block, square_rows);
    if (gemm.transpose_a) {
      pair_columns_into_rows(source, room);
      add_bias_gradient(gemm, block, top, source);
    } else {
      pair_within_rows(source, room, block.depth);
    }

    PrefetchQueue queue;
    queue.add(source_of_a(gemm, block, {square_rows.end, min(square_rows.end + kSquare, rows.end)}));
    const int runs_per_square = ceil_div(queue.added(), ceil_div(length(block.cols), kSquare));
    for (int64_t left = block.cols.begin; left < block.cols.end; left += kSquare) {
      alignas(64) float sums[kSquare * kSquare];
      prefetch_now(queue.take(runs_per_square));
      multiply_square(tiles, room, column_in_panels(block, left), block.depth, sums);
      finish_square(gemm, block, sums, square_rows, {left, min(left + kSquare, block.cols.end)});
    }
  }
}

template <class Tiles>
void gemm_amx(const Gemm& gemm, Range rows, Range cols, int64_t max_terms, float* workspace) {
  for (int64_t k = 0; k < inner_size(gemm); k += max_terms) {
    const Block block = block_from(gemm, k, cols, max_terms, kTermsPerFloat, workspace);
    pack_panels_bf16(gemm, block, workspace);
    multiply_block_amx<Tiles>(gemm, block, rows, workspace);
  }
}

// The same multiplications with nothing to load.
template <class Tiles>
double peak_flops_amx(int64_t rounds) {
  constexpr double kFlopsPerTile = 4.0 * kLanes * kLanes * kLanes;
  Tiles tiles;
  const int64_t tile_rounds = ceil_div(rounds, 4);  // about as long as that many of peak_flops
  for (int64_t round = 0; round < tile_rounds; ++round) {
    tiles.template multiply_add<0, 4, 6>();
    tiles.template multiply_add<1, 4, 7>();
    tiles.template multiply_add<2, 5, 6>();
    tiles.template multiply_add<3, 5, 7>();
  }
  return 4 * kFlopsPerTile * tile_rounds;
}

constexpr void list_gemm_amx_kernels([[maybe_unused]] Kernels& table) {
  if constexpr (kTermsPerFloat == 2) table.gemm_amx_stand_in = gemm_amx<AmxStandIn>;
#ifdef __AVX512BF16__
  table.gemm_amx = gemm_amx<Amx>;
  table.peak_flops_amx = peak_flops_amx<Amx>;
#endif
}

}  // namespace handspun::HANDSPUN_ISA
