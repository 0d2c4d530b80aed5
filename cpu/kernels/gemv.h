// GEMV: a matrix times a vector or a few, as in sampling. Each weight is used about once, so memory sets the speed, and
// packing would only add to the time that reading takes. The plain version is gemm_plain.
#pragma once

#include "cpu/kernels/gemm.h"

namespace handspun::HANDSPUN_ISA {

// ---- One tile.

// A tile has this many rows of weights, so that a multiply-add need not wait for the one before it, and up to this many
// inputs, which share each load of a weight.
constexpr int kGemvOutputs = 4;
constexpr int kGemvInputs = kRegisters / 8;

// Which rows of weights a tile has: the first of `range`, and others `spacing` apart. The range's last row stands in
// for those past its end.
struct GemvRows {
  Range range;
  int64_t spacing;
  int64_t ahead = 0;  // how many rows further on those of a later tile lie

  bool has(int r) const { return range.begin + r * spacing < range.end; }  // and is no stand-in
  int64_t operator[](int r) const { return min(range.begin + r * spacing, range.end - 1); }
};

// The hardware's prefetcher follows long streams, and a row of weights is short. So a tile takes one row from each
// quarter of the piece, and the next tile the rows that follow those in memory. After its last tile, a thread most
// likely goes on to the next piece.
inline GemvRows rows_of_tile(int64_t tile, int64_t tiles, int64_t rows, int64_t tiles_ahead = 0) {
  const int64_t to_next_piece = tile + tiles_ahead < tiles ? 0 : rows - tiles;
  return {.range = {tile, rows}, .spacing = tiles, .ahead = tiles_ahead + to_next_piece};
}

// An int8 row's scales lie at its end, and reading them early defeats that prefetcher. So with each block, a tile asks
// for as many bytes of a later tile's rows.
constexpr int64_t kInt8BytesAhead = 1024;
INLINED inline void prefetch_int8_block(WeightRow<int8_t> w_row, int64_t bytes_ahead, int64_t block) {
  prefetch(w_row.numbers, bytes_ahead + block * int8_stride(kInt8Block));
}

// sums[rows[r]] = the sum of the lanes of v[r]. Each round halves the lanes that are left of each v[r]. After two, one
// vector holds them all, in groups that have a lane for each r.
INLINED inline void store_sums_of_lanes(const Vec (&v)[kGemvOutputs], GemvRows rows, float* sums) {
  static_assert(kGemvOutputs == 4);
  const auto halve = [](Vec a, Vec b) INLINED { return zip<0>(a, b) + zip<1>(a, b); };
  const Vec all = halve(halve(v[0], v[2]), halve(v[1], v[3]));

  using Group = float __attribute__((vector_size(kGemvOutputs * sizeof(float))));
  constexpr int kGroups = kLanes / kGemvOutputs;
  Group groups[kGroups];
  __builtin_memcpy(groups, &all, sizeof(all));
  UNROLLED for (int half = kGroups / 2; half > 0; half /= 2) {
    UNROLLED for (int i = 0; i < half; ++i) groups[i] += groups[i + half];
  }
  UNROLLED for (int r = 0; r < kGemvOutputs; ++r) sums[rows[r]] = groups[0][r];
}

// sums(i, j) = x[i] · w[j], for the tile's rows j and the first kInputs inputs. The last input stands in for any that
// are missing. A sum's order is the same for any kInputs, so a reply does not depend on its batch.
template <class Stored, int kInputs>
INLINED inline void gemv_tile(In x, In w, GemvRows rows, Out sums) {
  const auto input = [&](int i) { return min<int64_t>(i, x.rows - 1); };
  const float* inputs[kInputs];
  UNROLLED for (int i = 0; i < kInputs; ++i) inputs[i] = row(x, input(i));
  WeightRow<Stored> w_rows[kGemvOutputs];
  UNROLLED for (int r = 0; r < kGemvOutputs; ++r) w_rows[r] = WeightRow<Stored>::of(w, rows[r]);

  Vec accumulators[kInputs][kGemvOutputs] = {};
  const auto add_products = [&](auto at, int r, Vec weights) INLINED {
    UNROLLED for (int i = 0; i < kInputs; ++i) accumulators[i][r] += at.load(inputs[i]) * weights;
  };
  const int64_t whole_blocks = w.cols / kInt8Block;
  for (int64_t block = 0; block < whole_blocks; ++block) {
    if constexpr (std::is_same_v<Stored, int8_t>) {
      UNROLLED for (const auto& w_row : w_rows) prefetch_int8_block(w_row, rows.ahead * w.stride, block);
    }
    UNROLLED for (int k = 0; k < kInt8Block; k += kLanes) {
      const WholeVector at{block * kInt8Block + k};
      UNROLLED for (int r = 0; r < kGemvOutputs; ++r) add_products(at, r, w_rows[r].load(block, k));
    }
  }
  NOT_UNROLLED for (int64_t k = whole_blocks * kInt8Block; k < w.cols; k += kLanes) {
    const PartialVector at{k, static_cast<int>(min<int64_t>(kLanes, w.cols - k))};
    UNROLLED for (int r = 0; r < kGemvOutputs; ++r) add_products(at, r, w_rows[r].load(at));
  }
  UNROLLED for (int i = 0; i < kInputs; ++i) store_sums_of_lanes(accumulators[i], rows, row(sums, input(i)));
}

// ---- Many tiles.

// sums = x·w[w_rows]ᵀ. A tile's rows stay in cache for all the inputs. gemv_int16.h has another kTile.
// x and w come by reference: to pass copies would wait for the caller's last store, whose line another core may hold.
template <class Stored, int kInputs, auto kTile = gemv_tile<Stored, kInputs>>
__attribute__((noinline)) void gemv_tiles(const In& x, const In& w, Range w_rows, float* sums) {
  const int64_t M = kInputs == 1 ? 1 : x.rows;  // so that the compiler knows
  const int64_t count = length(w_rows);
  const In piece{stored_row<const Stored>(w, w_rows.begin), w.dtype, count, w.cols, w.stride};
  const Out all_sums = matrix(sums, M, count);
  const int64_t tiles = ceil_div(count, kGemvOutputs);
  const int64_t tiles_ahead = ceil_div(kInt8BytesAhead, w.stride);
  for (int64_t tile = 0; tile < tiles; ++tile) {
    const GemvRows rows = rows_of_tile(tile, tiles, count, tiles_ahead);
    for (int64_t top = 0; top < M; top += kInputs) {
      const Range inputs{top, M};
      kTile(slice_rows(x, inputs), piece, rows, slice_rows(all_sums, inputs));
    }
  }
}

// Calls body(kInputs), with the constant that suits M inputs.
template <class Body>
INLINED inline void with_inputs_of_a_tile(int64_t M, Body body) {
  if (M == 1) return body(std::integral_constant<int, 1>{});
  if (M == 2) return body(std::integral_constant<int, 2>{});
  body(std::integral_constant<int, kGemvInputs>{});
}

// c[:, cols] = a·b[cols]ᵀ, and the epilogue. multiply(sums) leaves the products in sums (M, cols).
template <class Multiply>
INLINED inline void gemv_with(const Gemm& gemm, Range cols, Multiply multiply) {
  const int64_t M = gemm.c.rows;
  if (M > kMaxGemvRows || length(cols) > kMaxGemvCols) __builtin_trap();
  float sums[kMaxGemvRows * kMaxGemvCols];
  multiply(sums);

  const float alpha = gemm.alpha;
  const float* bias = row(gemm.epilogue.bias, 0);
  const In addends = addend_of(gemm, /*first_block=*/true);
  for (int64_t i = 0; i < M; ++i) {
    const float* addend = row(addends, i);
    for_each_vector(length(cols), [&](auto at) {
      const Vec sum = at.load(sums + i * length(cols));
      const Vec biased = sum * alpha + (bias ? at.load(bias + cols.begin) : Vec{});
      at.store(row(gemm.c, i) + cols.begin, biased + (addend ? at.load(addend + cols.begin) : Vec{}));
    });
  }
  if (present(gemm.epilogue.activated)) apply_activation(gemm, {0, M}, cols);
}

inline void gemv(const Gemm& gemm, Range cols) {
  gemv_with(gemm, cols, [&](float* sums) {
    with_stored_type(gemm.b.dtype, [&]<class Stored>(Stored) {
      with_inputs_of_a_tile(gemm.c.rows, [&](auto inputs) { gemv_tiles<Stored, inputs>(gemm.a, gemm.b, cols, sums); });
    });
  });
}

constexpr void list_gemv_kernels(Kernels& table) { table.gemv = gemv; }

}  // namespace handspun::HANDSPUN_ISA
