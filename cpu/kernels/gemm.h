// GEMM: c (M, N) = alpha · a (M, K) · b (K, N). First as three plain loops, then as the loops that keep the
// micro-kernel of tile.h fed from the caches.
#pragma once

#include "cpu/kernels/copies.h"
#include "cpu/kernels/pointwise.h"
#include "cpu/kernels/tile.h"
#include "cpu/kernels/weights.h"

namespace handspun::HANDSPUN_ISA {

static_assert(kStripRows % kTileRows == 0 && kStripRows % kLanes == 0 && kWidestPanel % kTileCols == 0);

inline int64_t inner_size(const Gemm& gemm) { return gemm.transpose_a ? gemm.a.rows : gemm.a.cols; }  // K

// The definition, and the lowest rungs of `bench --explain`.
template <class Stored>
void gemm_plain(const Gemm& gemm, Range rows) {
  const int64_t K = inner_size(gemm);
  const float alpha = gemm.alpha;
  const LeftOperand a = gemm.transpose_a ? transposed(gemm.a) : as_stored(gemm.a);
  const auto b = [&](int64_t r) { return WeightRow<Stored>::of(gemm.b, r); };
  for (int64_t i = rows.begin; i < rows.end; ++i) {
    float* c = row(gemm.c, i);
    for (int64_t j = 0; j < gemm.c.cols; ++j) {
      float sum = 0;
      for (int64_t k = 0; k < K; ++k) {
        sum += a.data[i * a.row_step + k * a.k_step] * (gemm.transpose_b ? b(j)[k] : b(k)[j]);
      }
      c[j] = gemm.accumulate ? c[j] + alpha * sum : alpha * sum;
    }
  }
}

inline void gemm_plain(const Gemm& gemm, Range rows) {
  with_stored_type(gemm.b.dtype, [&]<class Stored>(Stored) { gemm_plain<Stored>(gemm, rows); });
}

// Above, all of b comes from memory again for each row of c. The micro-kernel would starve on that, so the loops are
// cut up and reordered until each piece is used many times while it is in a cache:
//
//   gemm_blocked           for each block of b: a few hundred terms of the sum, for this piece's columns
//     pack_panels            copy it into panels (depth, kTileCols), which stay in L2
//     multiply_block         for each kTileRows rows of a, which stay in L1
//       multiply_tile_row      for each panel
//         multiply_tile          one tile of c, which stays in registers
//
// Each function below comes before its caller. All that touches a PrefetchQueue only hides the wait for memory, and
// can be skipped on a first reading.

// Terms k to k + terms of the sums, for some columns of c.
struct Block {
  int64_t k;
  int64_t terms;
  int64_t depth;  // rows of a panel: as many as the terms, or half as many in bf16
  Range cols;
  float* panels;  // the one that starts at the block's column j is at panels + j·depth
  bool last;
};

inline Range terms_of(const Block& block) { return {block.k, block.k + block.terms}; }

// Where a column of c starts in the block's panels.
inline float* column_in_panels(const Block& block, int64_t col) {
  const int64_t j = col - block.cols.begin;
  return block.panels + round_down(j, kTileCols) * block.depth + j % kTileCols;
}

// w[rows, cols] in fp32: where it lies, or widened into `room`.
inline In in_fp32(In w, Range rows, Range cols, float* room) {
  if (w.dtype == DType::f32) return slice(w, rows.begin, length(rows), cols.begin, length(cols));
  const int64_t stride = round_up(length(cols), kLanes);
  widen_rows(w, rows, cols, room, stride, /*pad=*/true);
  return {room, DType::f32, length(rows), length(cols), stride};
}

// Element (k, j) of the block goes to row k and column j % kTileCols of panel j / kTileCols. A tile then reads its
// panel from start to end, however b is stored. `room` is free for kLanes rows of the block's terms.
inline void pack_panels(const Gemm& gemm, const Block& block, float* room) {
  const int64_t width = length(block.cols);
  const int64_t depth = block.depth;
  if (gemm.transpose_b) {
    for (int64_t j = 0; j < width; j += kLanes) {
      const Range cols{block.cols.begin + j, min(block.cols.begin + j + kLanes, block.cols.end)};
      const Out from_column = matrix(column_in_panels(block, cols.begin), depth, kTileCols);
      transpose(in_fp32(gemm.b, cols, terms_of(block), room), slice(from_column, 0, depth, 0, kLanes));
    }
    return;
  }
  constexpr int64_t kRowsAtOnce = 8;  // so that b is read almost in the order that it is stored in
  for (int64_t k = 0; k < depth; k += kRowsAtOnce) {
    const Range terms{block.k + k, block.k + min(k + kRowsAtOnce, depth)};
    for (int64_t j = 0; j < width; j += kTileCols) {
      const Range cols{block.cols.begin + j, min(block.cols.begin + j + kTileCols, block.cols.end)};
      widen_rows(gemm.b, terms, cols, column_in_panels(block, cols.begin) + k * kTileCols, kTileCols, /*pad=*/true);
    }
  }
}

// What the block's sums are added to, if anything. Every block but the first adds to what the earlier ones left in c.
inline In addend_of(const Gemm& gemm, bool first_block) {
  if (!first_block || gemm.accumulate) return read_only(gemm.c);
  return gemm.epilogue.residual;
}

// The epilogue's last step, on a part of c that has just been completed and so is still in cache.
inline void apply_activation(const Gemm& gemm, Range rows, Range cols) {
  const auto part_of = [&](Out x) { return slice(x, rows.begin, length(rows), cols.begin, length(cols)); };
  activate(gemm.epilogue.activation, read_only(part_of(gemm.c)), part_of(gemm.epilogue.activated));
}

// Queues what the next row of tiles will touch of x, which has the shape of c.
inline void prefetch_next_tile_row(In x, Range rows, Range cols, PrefetchQueue& queue) {
  queue.add(slice(x, rows.end, min<int64_t>(kTileRows, x.rows - rows.end), cols.begin, length(cols)));
}

// One row of tiles: up to kTileRows `rows` of c, across the block's columns. `a` holds those rows' terms.
template <Operands kOperands>
void multiply_tile_row(const Gemm& gemm, const Block& block, LeftOperand a, Range rows, PrefetchQueue& queue) {
  Range cols = block.cols;
  if (gemm.symmetric) cols.end = min(cols.end, round_up(rows.end, kLanes));  // stop at the diagonal
  if (length(cols) <= 0) return;

  const Epilogue& epilogue = gemm.epilogue;
  const In addend = addend_of(gemm, block.k == 0);
  const bool adds_bias = block.k == 0 && present(epilogue.bias);
  const bool activates = block.last && present(epilogue.activated);

  prefetch_next_tile_row(read_only(gemm.c), rows, cols, queue);
  if (present(addend) && addend.data != gemm.c.data) prefetch_next_tile_row(addend, rows, cols, queue);
  if (activates) prefetch_next_tile_row(read_only(epilogue.activated), rows, cols, queue);
  const int tiles = ceil_div(length(cols), kTileCols);
  const int runs_per_tile = min((queue.added() + tiles - 1) / tiles, max_prefetch_runs(block.depth));

  Tile tile{.a = a,
            .b = block.panels,
            .b_stride = kTileCols,
            .depth = block.depth,
            .c_stride = gemm.c.stride,
            .rows = length(rows),
            .alpha = static_cast<float>(gemm.alpha),
            .addend_stride = addend.stride};
  for (int64_t j = cols.begin; j < cols.end; j += kTileCols) {
    tile.cols = min<int64_t>(kTileCols, cols.end - j);
    tile.c = row(gemm.c, rows.begin) + j;
    if (present(addend)) tile.addend = row(addend, rows.begin) + j;
    if (adds_bias) tile.bias = row(epilogue.bias, 0) + j;
    tile.prefetch = queue.take(runs_per_tile);
    multiply_tile<kOperands>(tile);
    if (activates) apply_activation(gemm, rows, {j, j + tile.cols});
    tile.b += kTileCols * tile.depth;  // the next panel
  }
}

// Up to kTileRows of `rows`, from row i on.
inline Range tile_rows_from(int64_t i, Range rows) { return {i, min(i + kTileRows, rows.end)}; }

// The rows of x, dealt into `shares` runs: run number `share`.
inline In share_of(In x, int64_t share, int64_t shares) {
  const int64_t rows_per_share = ceil_div(x.rows, shares);
  const int64_t first = min(share * rows_per_share, x.rows);
  return slice(x, first, min(rows_per_share, x.rows - first), 0, x.cols);
}

// What to prefetch of the next block of b while row i is computed. It is asked for only over the last 32 rows of
// tiles, since it competes for L2 with the block in use.
inline In share_due_at(int64_t i, Range rows, In next_b) {
  const int64_t shares = min<int64_t>(32, ceil_div(length(rows), kTileRows));
  const int64_t tile_rows_to_come = (rows.end - 1 - i) / kTileRows;
  if (tile_rows_to_come >= shares) return {};
  return share_of(next_b, shares - 1 - tile_rows_to_come, shares);
}

// An a that is stored by rows is read where it lies.
inline void multiply_block(const Gemm& gemm, const Block& block, Range rows, In next_b) {
  const In a = slice(gemm.a, 0, gemm.a.rows, block.k, block.terms);
  for (int64_t i = rows.begin; i < rows.end; i += kTileRows) {
    const Range tile_rows = tile_rows_from(i, rows);
    PrefetchQueue queue;
    queue.add(slice_rows(a, tile_rows_from(tile_rows.end, rows)));
    queue.add(share_due_at(i, rows, next_b));
    multiply_tile_row<Operands::fp32>(gemm, block, as_stored(slice_rows(a, tile_rows)), tile_rows, queue);
  }
}

// ---- A transposed a, as in a weight gradient. It is stored as (K, M), so a tile's rows are columns in memory. Going
// down those would use a few bytes of each cache line, in a few of the cache's sets. So a is packed too, in strips of
// kStripRows rows of c, each of which holds kTilesPerStrip panels (depth, kTileRows).

constexpr int64_t kTilesPerStrip = kStripRows / kTileRows;

// The block's terms of the strip that starts at row `top` of c: (terms, up to kStripRows).
inline In strip_source(const Gemm& gemm, const Block& block, int64_t top, Range rows) {
  return slice(gemm.a, block.k, block.terms, top, min(kStripRows, rows.end - top));
}

// dbias sums the very numbers that are being packed. Every piece in a row of pieces packs them, so only the first adds.
inline void add_bias_gradient(const Gemm& gemm, const Block& block, int64_t top, In terms) {
  const Out bias_gradient = gemm.epilogue.bias_gradient;
  if (present(bias_gradient) && block.cols.begin == 0) column_sum(terms, slice(bias_gradient, 0, 1, top, terms.cols));
}

// Deals each row of `from` (terms, up to kStripRows) out to the strip's panels.
inline void copy_to_strip(In from, float* strip, int64_t panel_stride) {
  for (int64_t k = 0; k < from.rows; ++k) {
    const float* source = row(from, k);
    float* target = strip + k * kTileRows;
    if (from.cols < kStripRows) {
      for (int64_t i = 0; i < from.cols; ++i) target[i / kTileRows * panel_stride + i % kTileRows] = source[i];
      continue;
    }
    // Moving 8 floats takes one instruction where 6 would take two, and the next k overwrites the surplus.
    constexpr int kLast = kTilesPerStrip - 1;
    UNROLLED for (int i = 0; i < kLast; ++i) copy_eight(source + i * kTileRows, target + i * panel_stride);
    __builtin_memcpy(target + kLast * panel_stride, source + kLast * kTileRows, kTileRows * sizeof(float));
  }
}

// Two strips take turns (double buffering): after each row of tiles from one, a share of the other is packed.
class Strips {
 public:
  Strips(const Gemm& gemm, const Block& block, Range rows, float* room)
      : gemm_(gemm), block_(block), rows_(rows), room_(room), panel_stride_(block.depth * kTileRows + kCacheLine) {}

  In source(int64_t top, int64_t share) const {
    return share_of(strip_source(gemm_, block_, top, rows_), share, kTilesPerStrip);
  }

  void pack(int64_t top, int64_t share) const {
    const In from = source(top, share);
    const int64_t first_term = share * ceil_div(block_.terms, kTilesPerStrip);
    copy_to_strip(from, strip(top) + first_term * kTileRows, panel_stride_);
    add_bias_gradient(gemm_, block_, top, from);
  }

  LeftOperand panel(int64_t top, int64_t number) const {
    return {.data = strip(top) + number * panel_stride_, .row_step = 1, .k_step = kTileRows};
  }

 private:
  float* strip(int64_t top) const { return room_ + top / kStripRows % 2 * kTilesPerStrip * panel_stride_; }

  const Gemm& gemm_;
  const Block& block_;
  Range rows_;
  float* room_;
  int64_t panel_stride_;  // with room for copy_to_strip's surplus
};

inline void multiply_block_transposed(const Gemm& gemm, const Block& block, Range rows, In next_b, float* room) {
  const Strips strips(gemm, block, rows, room);
  for (int64_t share = 0; share < kTilesPerStrip; ++share) strips.pack(rows.begin, share);
  for (int64_t i = rows.begin; i < rows.end; i += kTileRows) {
    const int64_t top = round_down(i, kStripRows);
    const int64_t next_top = top + kStripRows;
    const int64_t number = (i - top) / kTileRows;  // within the strip
    PrefetchQueue queue;
    if (next_top < rows.end) queue.add(strips.source(next_top, number));
    queue.add(share_due_at(i, rows, next_b));
    multiply_tile_row<Operands::fp32>(gemm, block, strips.panel(top, number), tile_rows_from(i, rows), queue);
    if (next_top < rows.end) strips.pack(next_top, number);
  }
}

// ---- The outermost loop.

// What this thread will most likely pack after this block: the same columns further on, or the next piece's first.
inline In next_block_of_b(const Gemm& gemm, const Block& block, int64_t max_terms) {
  const int64_t k = block.last ? 0 : block.k + max_terms;
  const int64_t j = block.last ? block.cols.end : block.cols.begin;
  const Range terms{k, min(k + max_terms, inner_size(gemm))};
  const Range cols{j, min(j + length(block.cols), gemm.c.cols)};
  return gemm.transpose_b ? memory_of(gemm.b, cols, terms) : memory_of(gemm.b, terms, cols);
}

// Terms k onwards. A float of its panels holds `terms_per_float` of them.
inline Block block_from(const Gemm& gemm, int64_t k, Range cols, int64_t max_terms, int terms_per_float,
                        float* workspace) {
  const int64_t terms = min(max_terms, inner_size(gemm) - k);
  return {.k = k,
          .terms = terms,
          .depth = ceil_div(terms, terms_per_float),
          .cols = cols,
          .panels = workspace + strip_room(max_terms),
          .last = k + terms == inner_size(gemm)};
}

inline void gemm_blocked(const Gemm& gemm, Range rows, Range cols, int64_t max_terms, float* workspace) {
  if (gemm.symmetric) rows.begin = max(rows.begin, round_down(cols.begin, kStripRows));  // start at the diagonal
  if (length(rows) <= 0) return;
  for (int64_t k = 0; k < inner_size(gemm); k += max_terms) {
    const Block block = block_from(gemm, k, cols, max_terms, /*terms_per_float=*/1, workspace);
    pack_panels(gemm, block, workspace);
    const In next_b = next_block_of_b(gemm, block, max_terms);
    if (gemm.transpose_a) {
      multiply_block_transposed(gemm, block, rows, next_b, workspace);
    } else {
      multiply_block(gemm, block, rows, next_b);
    }
  }
}

// Completes a symmetric c: c[j][i] = c[i][j], for each j < i and each i in `rows`.
inline void mirror(Out c, Range rows) {
  for (int64_t top = rows.begin; top < rows.end; top += kLanes) {
    const int64_t count = min<int64_t>(kLanes, rows.end - top);
    transpose(read_only(slice(c, top, count, 0, top)), slice(c, 0, top, top, count));
    for (int64_t i = top; i < top + count; ++i) {  // the square on the diagonal
      for (int64_t j = top; j < i; ++j) row(c, j)[i] = row(c, i)[j];
    }
  }
}

constexpr void list_gemm_kernels(Kernels& table) {
  table.gemm_plain = gemm_plain;
  table.gemm = gemm_blocked;
  table.mirror = mirror;
  table.peak_flops = peak_flops<Operands::fp32>;
}

}  // namespace handspun::HANDSPUN_ISA
