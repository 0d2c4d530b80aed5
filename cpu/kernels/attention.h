// Attention's forward pass for one head, y = causal_softmax(q·kᵀ / sqrt(D))·v, without ever holding the scores (Q, K).
// First one key at a time, then in tiles, as in FlashAttention (Dao and others, 2022).
#pragma once

#include "cpu/kernels/small_gemm.h"
#include "cpu/kernels/softmax.h"

namespace handspun::HANDSPUN_ISA {

// The queries are the last Q of K positions.
inline int64_t position_of(const AttentionHead& head, int64_t query) { return head.k.rows - head.q.rows + query; }

// The keys that at least one of these queries sees.
inline Range visible_keys(const AttentionHead& head, Range queries) {
  return {first_visible(position_of(head, queries.begin), head.window), position_of(head, queries.end)};
}

// The online softmax. A query needs Σ exp(s)·v / Σ exp(s) over its keys, and exp is safe only once the largest score
// has been subtracted. So it keeps the largest so far, and both sums relative to that. When a larger one turns up,
// both sums are multiplied by exp(old - new), which makes them relative to the new one.
// The backward pass gets log Σ exp(s), from which any weight follows again as p = exp(s - log_sum_exp).
inline void attention_plain(const AttentionHead& head, Out y, Out log_sum_exp) {
  const int64_t D = head.q.cols;
  for (int64_t i = 0; i < head.q.rows; ++i) {
    float running_max = -kInfinity;
    float running_sum = 0;
    float* output = row(y, i);
    for (int64_t d = 0; d < D; ++d) output[d] = 0;

    const Range keys = visible_keys(head, {i, i + 1});
    for (int64_t j = keys.begin; j < keys.end; ++j) {
      const float score = dot_product(row(head.q, i), row(head.k, j), D) / __builtin_sqrtf(D);
      const float new_max = max(running_max, score);
      const float rescale = __builtin_expf(running_max - new_max);
      const float weight = __builtin_expf(score - new_max);
      running_max = new_max;
      running_sum = running_sum * rescale + weight;
      for (int64_t d = 0; d < D; ++d) output[d] = output[d] * rescale + weight * row(head.v, j)[d];
    }

    for (int64_t d = 0; d < D; ++d) output[d] /= running_sum;
    row(log_sum_exp, 0)[i] = running_max + __builtin_logf(running_sum);
  }
}

// Above, each key and value is loaded for one query's D multiply-adds. Below, kQueryTile queries meet kKeyTile keys at
// a time, so both loops over d become GEMMs, and the sums are rescaled once a tile. Two more things change:
//
// - Tiles are kept transposed, a key to a row and a query to a lane; names that end in _t are (D, queries). So a
//   query's maximum and sum never cross lanes, and the head size is only a loop count.
// - Scores are multiplied by log₂e, which turns each exp into an exp2. The saved log-sum-exp is in base 2 as well.

// ---- What both passes use.

constexpr int64_t kRowsAhead = 16;  // of a head, to prefetch while copying it

// A Factor has no ragged edges. So zeros pad the head size and the queries to whole vectors, and the keys to an even
// number.
inline int64_t in_vectors(int64_t n) { return round_up(n, kLanes); }
inline Range to_even_bounds(Range keys) { return {round_down(keys.begin, 2), round_up(keys.end, 2)}; }

// Hands out the workspace as matrices whose rows are whole vectors.
class Workspace {
 public:
  Workspace(float* start, bool bf16) : next_(start), bf16_(bf16) {}

  Out take(int64_t rows, int64_t cols) {
    const Out taken{.data = next_, .dtype = DType::f32, .rows = rows, .cols = cols, .stride = in_vectors(cols)};
    next_ += rows * taken.stride;
    return taken;
  }

  Factor take_factor(int64_t rows, int64_t cols) {
    const Out values = take(rows, cols);
    if (!bf16_) return {.values = values, .across = values, .down = values};
    return {.values = values, .across = take(rows, pairs_in(cols)), .down = take(pairs_in(rows), cols)};
  }

  // x[rows], with zeros for rows past its end. A head's rows lie thousands of bytes apart, in a few of the cache's
  // sets. Side by side, they all fit.
  Factor copy_of(In x, Range rows) {
    const Factor copy = take_factor(length(rows), in_vectors(x.cols));
    const In real = slice_rows(x, {rows.begin, min(rows.end, x.rows)});
    copy_padded(real, row(copy.values, 0), copy.values.stride, kRowsAhead);
    fill(slice_rows(copy.values, {real.rows, length(rows)}), 0);
    return copy;
  }

 private:
  float* next_;
  bool bf16_;
};

// What the backward pass takes, which is more than the forward pass does.
inline int64_t attention_workspace(int64_t K, int64_t D, bool bf16) {
  const auto plain = [](int64_t rows, int64_t cols) { return round_up(rows, 2) * round_up(cols, kCacheLine); };
  const auto factor = [&](int64_t rows, int64_t cols) {
    return plain(rows, cols) + (bf16 ? plain(rows, pairs_in(cols)) + plain(pairs_in(rows), cols) : 0);
  };
  D = round_up(D, kCacheLine);
  const int64_t for_keys = 2 * factor(K, D) + 2 * plain(K, D);                        // k, v; dk, dv
  const int64_t for_queries = 2 * factor(kQueryTile, D) + 2 * factor(D, kQueryTile);  // q, dy; their transposes
  const int64_t for_dq = plain(D, kQueryTile);
  const int64_t for_scores = 2 * factor(kKeyTile, kQueryTile);  // p, ds
  return for_keys + for_queries + for_dq + for_scores;
}

// The part of `all` from `begin` up to the next multiple of `size`. It is empty once `all` is used up.
inline Range tile_from(int64_t begin, Range all, int64_t size) {
  return {begin, min(all.end, round_up(begin + 1, size))};
}

// The same for the keys that a tile of queries sees. The first half of the queries sees no key past its own end, so the
// keys are cut there too, and the tiles after the cut are half as wide.
inline Range key_tile_from(int64_t begin, Range seen, const AttentionHead& head, Range queries) {
  const int64_t cut = round_up(position_of(head, queries.begin) + kQueryTile / 2, 2);
  return tile_from(begin, {seen.begin, begin < cut ? min(cut, seen.end) : seen.end}, kKeyTile);
}

// The lanes of a tile of queries, without those at its start that come before all these keys.
inline Range lanes_that_see(const AttentionHead& head, Range keys, Range queries) {
  const int64_t before = max<int64_t>(keys.begin - position_of(head, queries.begin), 0);
  return {round_down(before, kCacheLine), in_vectors(length(queries))};
}

inline Out only_lanes(Out x, Range lanes) { return slice(x, 0, x.rows, lanes.begin, length(lanes)); }

inline In first_tile_of(In x) { return slice_rows(x, {0, min(kQueryTile, x.rows)}); }

// A tile of keys, as rows of a copy that holds only `copied`.
inline Range within(Range copied, Range keys) { return {keys.begin - copied.begin, keys.end - copied.begin}; }

// x_t = scale·xᵀ, padded, and ready to be the b of a GEMM.
inline void transpose_tile(In x, const Factor& x_t, float scale = 1) {
  const Factor used = x_t.cols({0, in_vectors(x.rows)});
  transpose(x, used.values, scale);
  fill(slice_rows(used.values, {x.cols, used.values.rows}), 0);
  pair_down(used);
}

// Writes -∞ into the scores (keys, queries from `first_query` on) where the query cannot see the key.
inline void mask_scores(const AttentionHead& head, Range keys, int64_t first_query, Out scores) {
  const int64_t first_position = position_of(head, first_query);
  const int64_t last_position = first_position + scores.cols - 1;
  const int64_t window = head.window > 0 ? head.window : head.k.rows;
  const auto all_see = [&](int64_t key) { return key <= first_position && last_position - key <= window; };
  if (all_see(keys.begin) && all_see(keys.end - 1)) return;
  for (int64_t key = keys.begin; key < keys.end; ++key) {
    if (all_see(key)) continue;
    float* key_scores = row(scores, key - keys.begin);
    for (int64_t j = 0; j < scores.cols; j += kLanes) {
      const Vec distance = lane_numbers() + static_cast<float>(first_position + j - key);
      const Vec causal = distance >= 0 ? load(key_scores + j) : splat(-kInfinity);
      store(key_scores + j, distance <= splat(window) ? causal : splat(-kInfinity));
    }
  }
}

// ---- The forward pass.

// One step of the online softmax. The scores (keys, queries) become weights, relative to each query's new maximum, and
// its two sums, running_sum and its column of output_t, are rescaled to match.
inline void online_softmax(Out scores, float* running_max, float* running_sum, Out output_t) {
  float rescale[kQueryTile];
  for (int64_t j = 0; j < scores.cols; j += kLanes) {
    float* const column = row(scores, 0) + j;
    const Vec old_max = load(running_max + j);

    Vec new_max = old_max;
    for (int64_t key = 0; key < scores.rows; key += 2) {  // the keys are an even number
      const Vec larger = max(load(column + key * kQueryTile), load(column + (key + 1) * kQueryTile));
      new_max = max(new_max, larger);
    }

    Vec tile_sum{};
    for (int64_t key = 0; key < scores.rows; ++key) {
      const Vec weight = exp2(load(column + key * kQueryTile) - new_max);
      store(column + key * kQueryTile, weight);
      tile_sum += weight;
    }

    store(rescale + j, exp2(old_max - new_max));
    store(running_max + j, new_max);
    store(running_sum + j, load(running_sum + j) * load(rescale + j) + tile_sum);
  }

  for (int64_t d = 0; d < output_t.rows; ++d) {
    float* const output = row(output_t, d);
    for (int64_t j = 0; j < scores.cols; j += kLanes) store(output + j, load(output + j) * load(rescale + j));
  }
}

// Divides each column of x by its own number.
inline void divide_columns(Out x, const float* divisors) {
  for (int64_t j = 0; j < x.cols; j += kLanes) {
    const Vec inverse = 1 / load(divisors + j);
    for (int64_t d = 0; d < x.rows; ++d) store(row(x, d) + j, load(row(x, d) + j) * inverse);
  }
}

// Each tile of queries asks for the same rows of the next head's k and v, and the last for its first queries too.
inline void prefetch_next_head(const AttentionHead& next, Range queries, SmallGemm& gemm) {
  if (queries.end == next.q.rows) gemm.prefetch_later(first_tile_of(next.q));
  gemm.prefetch_later(slice_rows(next.k, queries));
  gemm.prefetch_later(slice_rows(next.v, queries));
}

inline void attention(const AttentionHead& head, Range all_queries, Out y, Out log_sum_exp, float* workspace) {
  const int64_t D = head.q.cols;
  const Range all_keys = to_even_bounds(visible_keys(head, all_queries));
  Workspace space(workspace, head.bf16);
  const Factor k = space.copy_of(head.k, all_keys);
  const Factor v = space.copy_of(head.v, all_keys);
  const Factor q_t = space.take_factor(in_vectors(D), kQueryTile);
  const Factor score_buffer = space.take_factor(kKeyTile, kQueryTile);
  const Out output_buffer = space.take(in_vectors(D), kQueryTile);
  pair_across(k);
  pair_down(v);

  for (int64_t first_query = all_queries.begin; first_query < all_queries.end; first_query += kQueryTile) {
    const Range queries = tile_from(first_query, all_queries, kQueryTile);
    transpose_tile(slice_rows(head.q, queries), q_t, kLog2E / __builtin_sqrtf(D));

    float running_max[kQueryTile];
    float running_sum[kQueryTile] = {};
    const Out output_t = only_lanes(output_buffer, {0, in_vectors(length(queries))});
    fill(matrix(running_max, 1, kQueryTile), -__FLT_MAX__);  // not -∞: a query may see no key of its first tile
    fill(output_t, 0);

    SmallGemm gemm;
    gemm.prefetch_later(read_only(slice_rows(y, queries)));
    gemm.prefetch_later(slice_rows(head.q, tile_from(queries.end, all_queries, kQueryTile)));
    if (head.next) prefetch_next_head(*head.next, queries, gemm);

    const Range seen = to_even_bounds(visible_keys(head, queries));  // tiles that no query sees are skipped
    for (Range keys = key_tile_from(seen.begin, seen, head, queries); length(keys) > 0;
         keys = key_tile_from(keys.end, seen, head, queries)) {
      const Range rows = within(all_keys, keys);
      const Range lanes = lanes_that_see(head, keys, queries);
      const Factor scores = score_buffer.part({0, length(keys)}, {0, length(lanes)});
      const Out sums_t = only_lanes(output_t, lanes);
      gemm.assign(k.rows(rows), q_t.cols(lanes), scores.values);  // (keys, D)·(D, queries)
      mask_scores(head, keys, queries.begin + lanes.begin, scores.values);
      online_softmax(scores.values, running_max + lanes.begin, running_sum + lanes.begin, sums_t);
      pair_down(scores);
      gemm.add_transposed(v.rows(rows), scores, sums_t);  // (D, keys)·(keys, queries)
    }

    divide_columns(output_t, running_sum);
    transpose(read_only(slice(output_t, 0, D, 0, length(queries))), slice_rows(y, queries));
    for (int64_t i = 0; i < length(queries); ++i) {
      row(log_sum_exp, 0)[queries.begin + i] = running_max[i] + __builtin_log2f(running_sum[i]);
    }
  }
}

constexpr void list_attention_kernels(Kernels& table) {
  table.attention_workspace = attention_workspace;
  table.attention = attention;
}

}  // namespace handspun::HANDSPUN_ISA
