// Attention for one query, as in writing text. Its plain version is attention_plain.
//
// Each cached key and value is used only by the heads of its group, so memory sets the speed, as in gemv.h. One head's
// part of the cache is scattered, but whole rows are a stream. So a piece is a run of keys, for all the heads, and
// gives each head's attention over that run alone. The runs are then joined, as in Flash-Decoding (Dao and others,
// 2023):
//
//   y = Σ_runs share·y_run, where share = Σ_run exp(s) / Σ_all exp(s) = softmax(the runs' log-sum-exps)
#pragma once

#include "cpu/kernels/gemv.h"
#include "cpu/kernels/softmax.h"

namespace handspun::HANDSPUN_ISA {

// y += Σ weights[j]·x[j], over the tile's rows j.
INLINED inline void add_weighted_rows(In x, GemvRows rows, const float* weights, float* y) {
  const float* x_rows[kGemvOutputs];
  float factors[kGemvOutputs];
  UNROLLED for (int r = 0; r < kGemvOutputs; ++r) {
    x_rows[r] = row(x, rows[r]);
    factors[r] = rows.has(r) ? weights[rows[r]] : 0;
  }
  for_each_vector(x.cols, [&](auto at) {
    Vec sum = at.load(y);
    UNROLLED for (int r = 0; r < kGemvOutputs; ++r) sum += factors[r] * at.load(x_rows[r]);
    at.store(y, sum);
  });
}

// Calls body(head, its columns of x, a tile's rows) for each tile of x, which is k or v, and each head.
template <class Body>
INLINED inline void for_each_tile_and_head(In x, int64_t heads, int64_t D, Body body) {
  const int64_t shared_heads = x.cols / D;
  const int64_t group = heads / shared_heads;
  const int64_t tiles = ceil_div(x.rows, kGemvOutputs);
  for (int64_t tile = 0; tile < tiles; ++tile) {
    const GemvRows rows = rows_of_tile(tile, tiles, x.rows);
    for (int64_t shared = 0; shared < shared_heads; ++shared) {
      const In columns = slice(x, 0, x.rows, shared * D, D);
      for (int64_t head = shared * group; head < (shared + 1) * group; ++head) body(head, columns, rows);
    }
  }
}

// Scores, softmax and the weighted sum of the values, as in the definition. The weights are (heads, keys).
inline void attend_to_run(In q, In k, In v, Out y, Out log_sum_exps, float* workspace) {
  const int64_t heads = log_sum_exps.cols;
  const int64_t D = q.cols / heads;
  const Out weights = matrix(workspace, heads, k.rows);

  for_each_tile_and_head(k, heads, D, [&](int64_t head, In keys, GemvRows rows) INLINED {
    gemv_tile<float, 1>(slice(q, 0, 1, head * D, D), keys, rows, slice_rows(weights, {head, head + 1}));
  });
  for (int64_t head = 0; head < heads; ++head) {
    row(log_sum_exps, 0)[head] = softmax_row(row(weights, head), k.rows, 1 / __builtin_sqrtf(D));
  }
  fill(y, 0);
  for_each_tile_and_head(v, heads, D, [&](int64_t head, In values, GemvRows rows) INLINED {
    add_weighted_rows(values, rows, row(weights, head), row(y, 0) + head * D);
  });
}

// For one head. y_of_runs is (runs, D), and log_sum_exps is (runs, 1).
inline void join_runs(In y_of_runs, In log_sum_exps, Out y, float* shares) {
  const int64_t runs = y_of_runs.rows;
  for (int64_t run = 0; run < runs; ++run) shares[run] = row(log_sum_exps, run)[0];
  softmax_row(shares, runs, /*scale=*/1);
  fill(y, 0);
  for (int64_t first = 0; first < runs; first += kGemvOutputs) {
    add_weighted_rows(y_of_runs, {.range = {first, runs}, .spacing = 1}, shares, row(y, 0));
  }
}

constexpr void list_attention_one_query_kernels(Kernels& table) {
  table.attend_to_run = attend_to_run;
  table.join_runs = join_runs;
}

}  // namespace handspun::HANDSPUN_ISA
