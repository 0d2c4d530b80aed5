// GEMMs of matrices that are in cache already, as attention's tiles are. In fp32 nothing is packed.
#pragma once

#include "cpu/kernels/gemm_bf16.h"

namespace handspun::HANDSPUN_ISA {

// ---- The operands.

// Terms 2i and 2i + 1 of those in `first` and `second`, rounded, share lane i.
INLINED inline Vec pair_neighbours(Vec first, Vec second) {
#ifdef __AVX512BF16__
  return reinterpret_cast<Vec>(_mm512_cvtne2ps_pbh(second, first));
#else
  if constexpr (kTermsPerFloat == 1) return pair_up(first, Vec{});
  return pair_up(unzip<0>(first, second), unzip<1>(first, second));
#endif
}

// A matrix that several GEMMs will read, with an even number of rows, each of whole vectors. In bf16 it is rounded once
// for them all. Which numbers must share a float depends on which way a GEMM sums, so there are two rounded forms.
// Unlike in gemm_bf16.h, neighbours are paired, so that a part of the matrix is a part of each form. In fp32, both
// forms are `values` itself.
struct Factor {
  Out values;
  Out across;  // for sums along its rows: (rows, pairs)
  Out down;    // for sums down its columns: (pairs, cols)

  bool is_rounded() const { return across.data != values.data; }
  int64_t pairs(int64_t terms) const { return is_rounded() ? terms / kTermsPerFloat : terms; }

  // The rows start and end at even numbers, and the columns at whole vectors.
  Factor part(Range rows, Range cols) const {
    return {.values = slice(values, rows.begin, length(rows), cols.begin, length(cols)),
            .across = slice(across, rows.begin, length(rows), pairs(cols.begin), pairs(length(cols))),
            .down = slice(down, pairs(rows.begin), pairs(length(rows)), cols.begin, length(cols))};
  }
  Factor rows(Range rows) const { return part(rows, {0, values.cols}); }
  Factor cols(Range cols) const { return part({0, values.rows}, cols); }
};

// Each brings one form up to date with x.values. In fp32 there is nothing to do. The first stores whole vectors of
// pairs, so x must start at its matrix's first column.
inline void pair_across(const Factor& x) {
  if (!x.is_rounded()) return;
  const int64_t terms = x.values.cols;
  for (int64_t i = 0; i < x.values.rows; ++i) {
    const float* source = row(x.values, i);
    float* pairs = row(x.across, i);
    for (int64_t k = 0; k < terms; k += kTermsPerFloat * kLanes) {
      store(pairs + k / kTermsPerFloat, pair_neighbours(load(source + k), load_before(source, k + kLanes, terms)));
    }
  }
}

inline void pair_down(const Factor& x) {
  if (!x.is_rounded()) return;
  const int64_t cols = x.values.cols;
  for (int64_t k = 0; k < x.down.rows; ++k) {
    const float* low = row(x.values, kTermsPerFloat * k);
    const float* high = row(x.values, kTermsPerFloat * (k + 1) - 1);
    float* pairs = row(x.down, k);
    for (int64_t j = 0; j < cols; j += kLanes) store(pairs + j, pair_up(load(low + j), load(high + j)));
  }
}

// ---- The products.

class SmallGemm {
 public:
  // c = a·b, from a.across and b.down.
  void assign(const Factor& a, const Factor& b, Out c) {
    multiply(as_stored(read_only(a.across)), b, c, /*accumulate=*/false);
  }
  // c += a·b, likewise.
  void add(const Factor& a, const Factor& b, Out c) {
    multiply(as_stored(read_only(a.across)), b, c, /*accumulate=*/true);
  }
  // c += aᵀ·b, from a.down and b.down.
  void add_transposed(const Factor& a, const Factor& b, Out c) {
    multiply(transposed(read_only(a.down)), b, c, /*accumulate=*/true);
  }

  // x will be prefetched bit by bit, during the GEMMs that follow.
  void prefetch_later(In x) { queue_.add(x); }

 private:
  void multiply(LeftOperand a, const Factor& b, Out c, bool accumulate) {
    if (b.is_rounded()) return multiply_tiles<kRounded>(a, read_only(b.down), c, accumulate);
    multiply_tiles<Operands::fp32>(a, read_only(b.down), c, accumulate);
  }

  template <Operands kOperands>
  void multiply_tiles(LeftOperand a, In b, Out c, bool accumulate) {
    // In the time of one tile. Its sum is too short to ask for them all, so the rest are asked for beforehand.
    constexpr int kRunsThatMemoryDelivers = kLanes * 3 / 8;
    const int runs_within_tile = min(kRunsThatMemoryDelivers, max_prefetch_runs(b.rows));
    Tile tile{.a = a,
              .b_stride = b.stride,
              .depth = b.rows,
              .c_stride = c.stride,
              .addend_stride = accumulate ? c.stride : 0};
    for (int64_t j = 0; j < c.cols; j += kTileCols) {
      tile.b = row(b, 0) + j;
      tile.cols = min<int64_t>(kTileCols, c.cols - j);
      for (int64_t i = 0; i < c.rows; i += kTileRows) {
        tile.a.data = a.data + i * a.row_step;
        tile.rows = min<int64_t>(kTileRows, c.rows - i);
        tile.c = row(c, i) + j;
        if (accumulate) tile.addend = tile.c;
        prefetch_now(queue_.take(kRunsThatMemoryDelivers - runs_within_tile));
        tile.prefetch = queue_.take(runs_within_tile);
        multiply_tile<kOperands>(tile);
      }
    }
  }

  PrefetchQueue queue_;
};

}  // namespace handspun::HANDSPUN_ISA
