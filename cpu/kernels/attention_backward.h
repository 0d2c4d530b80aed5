// Attention's backward pass for one head. The weights p were never stored, so it computes them again. First one pair of
// a query i and a key j at a time, then in the tiles of attention.h.
//
//   forward                               backward
//   s[i,j] = q[i]·k[j] / sqrt(D)          dq[i] += ds[i,j]·k[j] / sqrt(D)     dk[j] += ds[i,j]·q[i] / sqrt(D)
//   p[i,j] = exp(s[i,j] - log_sum_exp[i]) ds[i,j] = p[i,j]·(dp[i,j] - mean_dp[i])
//   y[i]   = Σ_j p[i,j]·v[j]              dp[i,j] = dy[i]·v[j]                dv[j] += p[i,j]·dy[i]
//
// The softmax's mean_dp[i] = Σ_j p[i,j]·dp[i,j] runs over all keys. But it equals dy[i]·Σ_j p[i,j]·v[j] = dy[i]·y[i],
// which is known beforehand. So each pair, and each tile, can be done by itself.
#pragma once

#include "cpu/kernels/attention.h"

namespace handspun::HANDSPUN_ISA {

// The definition. It reads the log-sum-exp of attention_plain.
inline void attention_backward_plain(const AttentionHead& head, const HeadBackward& backward) {
  const int64_t D = head.q.cols;
  const float scale = 1 / __builtin_sqrtf(D);
  fill(backward.dq, 0);
  if (!backward.adds_to_dk_dv) {
    fill(backward.dk, 0);
    fill(backward.dv, 0);
  }
  for (int64_t i = 0; i < head.q.rows; ++i) {
    const float* q = row(head.q, i);
    const float* dy = row(backward.dy, i);
    const float mean_dp = dot_product(dy, row(backward.y, i), D);
    const Range keys = visible_keys(head, {i, i + 1});
    for (int64_t j = keys.begin; j < keys.end; ++j) {
      const float* k = row(head.k, j);
      const float score = dot_product(q, k, D) * scale;
      const float p = __builtin_expf(score - row(backward.log_sum_exp, 0)[i]);
      const float dp = dot_product(dy, row(head.v, j), D);
      const float ds = p * (dp - mean_dp);
      for (int64_t d = 0; d < D; ++d) {
        row(backward.dq, i)[d] += ds * k[d] * scale;
        row(backward.dk, j)[d] += ds * q[d] * scale;
        row(backward.dv, j)[d] += p * dy[d];
      }
    }
  }
}

// In tiles, each of the five loops over d above is a GEMM.

// Both tiles are (keys, queries). The scores become p, and dp becomes ds.
inline void softmax_backward_tile(Out scores, Out dscores, const float* log_sum_exps, const float* mean_dps) {
  for (int64_t j = 0; j < scores.cols; j += kLanes) {
    float* const score_column = row(scores, 0) + j;
    float* const gradient_column = row(dscores, 0) + j;
    const Vec log_sum_exp = load(log_sum_exps + j);
    const Vec mean_dp = load(mean_dps + j);
    for (int64_t offset = 0; offset < scores.rows * kQueryTile; offset += kQueryTile) {  // each key
      const Vec p = exp2(load(score_column + offset) - log_sum_exp);
      store(score_column + offset, p);
      store(gradient_column + offset, p * (load(gradient_column + offset) - mean_dp));
    }
  }
}

// to = scale·from, or +=: out of the workspace, into a head's scattered rows.
inline void write_head(Out from, float scale, bool adds, Out to) {
  for (int64_t i = 0; i < to.rows; ++i) {
    const float* source = row(from, i);
    float* target = row(to, i);
    for_each_vector(to.cols, [&](auto at) {
      prefetch(target, kRowsAhead * to.stride + at.index);
      const Vec value = scale * at.load(source);
      at.store(target, adds ? at.load(target) + value : value);
    });
  }
}

// The first tile of queries asks for where this head's sums will go, and the last for what the next head starts with.
inline void prefetch_between_heads(const AttentionHead& head, const HeadBackward& backward, Range queries,
                                   SmallGemm& gemm) {
  if (queries.begin == 0) {
    gemm.prefetch_later(read_only(backward.dk));
    gemm.prefetch_later(read_only(backward.dv));
  }
  if (queries.end < head.q.rows) return;
  gemm.prefetch_later(first_tile_of(head.next->q));
  gemm.prefetch_later(first_tile_of(backward.next->y));
  gemm.prefetch_later(first_tile_of(backward.next->dy));
  gemm.prefetch_later(head.next->k);
  gemm.prefetch_later(head.next->v);
}

// dq is written for these queries, and dk and dv for these keys, so the other range must hold all that they meet.
inline void attention_backward(const AttentionHead& head, const HeadBackward& backward, Range all_queries,
                               Range all_keys, float* workspace) {
  const int64_t D = head.q.cols;
  const float scale = 1 / __builtin_sqrtf(D);
  const bool wants_dq = present(backward.dq);
  const bool wants_dk_dv = present(backward.dk);
  const Range copied = to_even_bounds(all_keys);
  Workspace space(workspace, head.bf16);
  const Factor k = space.copy_of(head.k, copied);
  const Factor v = space.copy_of(head.v, copied);
  const Out dk = space.take(wants_dk_dv ? length(copied) : 0, in_vectors(D));
  const Out dv = space.take(dk.rows, dk.cols);
  const Factor q_t = space.take_factor(in_vectors(D), kQueryTile);
  const Factor dy_t = space.take_factor(in_vectors(D), kQueryTile);
  const Out dq_t = space.take(in_vectors(D), kQueryTile);
  const Factor p_buffer = space.take_factor(kKeyTile, kQueryTile);
  const Factor ds_buffer = space.take_factor(kKeyTile, kQueryTile);
  pair_across(k);
  pair_across(v);
  if (wants_dq) pair_down(k);
  fill(dk, 0);
  fill(dv, 0);

  for (int64_t first_query = all_queries.begin; first_query < all_queries.end; first_query += kQueryTile) {
    const Range queries = tile_from(first_query, all_queries, kQueryTile);
    const Range visible = to_even_bounds(visible_keys(head, queries));
    const Range seen{max(visible.begin, copied.begin), min(visible.end, copied.end)};
    if (length(seen) <= 0) continue;

    // q and dy are each needed both ways round.
    Workspace tile_space = space;
    const Range padded_queries{queries.begin, queries.begin + in_vectors(length(queries))};
    const Factor q = tile_space.copy_of(head.q, padded_queries);
    const Factor dy = tile_space.copy_of(backward.dy, padded_queries);
    if (wants_dk_dv) {
      pair_down(q);
      pair_down(dy);
    }
    transpose_tile(read_only(q.values), q_t, kLog2E / __builtin_sqrtf(D));
    transpose_tile(read_only(dy.values), dy_t);
    fill(dq_t, 0);

    float log_sum_exp[kQueryTile] = {};
    float mean_dp[kQueryTile] = {};
    for (int64_t i = 0; i < length(queries); ++i) {
      log_sum_exp[i] = row(backward.log_sum_exp, 0)[queries.begin + i];
      mean_dp[i] = dot_product(row(dy.values, i), row(backward.y, queries.begin + i), D);
    }

    SmallGemm gemm;
    const Range next_queries = tile_from(queries.end, all_queries, kQueryTile);
    if (wants_dq) gemm.prefetch_later(read_only(slice_rows(backward.dq, queries)));
    gemm.prefetch_later(slice_rows(head.q, next_queries));
    gemm.prefetch_later(slice_rows(backward.dy, next_queries));
    gemm.prefetch_later(slice_rows(backward.y, next_queries));
    if (head.next) prefetch_between_heads(head, backward, queries, gemm);

    for (Range keys = key_tile_from(seen.begin, seen, head, queries); length(keys) > 0;
         keys = key_tile_from(keys.end, seen, head, queries)) {
      const Range rows = within(copied, keys);
      const Range lanes = lanes_that_see(head, keys, queries);
      const Factor p = p_buffer.part({0, length(keys)}, {0, length(lanes)});
      const Factor ds = ds_buffer.part({0, length(keys)}, {0, length(lanes)});
      gemm.assign(k.rows(rows), q_t.cols(lanes), p.values);  // the scores, so far
      mask_scores(head, keys, queries.begin + lanes.begin, p.values);
      gemm.assign(v.rows(rows), dy_t.cols(lanes), ds.values);  // dp, so far
      softmax_backward_tile(p.values, ds.values, log_sum_exp + lanes.begin, mean_dp + lanes.begin);
      if (wants_dq) {  // (D, keys)·(keys, queries)
        pair_down(ds);
        gemm.add_transposed(k.rows(rows), ds, only_lanes(dq_t, lanes));
      }
      if (wants_dk_dv) {  // (keys, queries)·(queries, D)
        pair_across(ds);
        gemm.add(ds, q.rows(lanes), slice_rows(dk, rows));
        pair_across(p);
        gemm.add(p, dy.rows(lanes), slice_rows(dv, rows));
      }
    }
    if (wants_dq) transpose(read_only(slice(dq_t, 0, D, 0, length(queries))), slice_rows(backward.dq, queries), scale);
  }

  if (wants_dk_dv) {
    write_head(dk, scale, backward.adds_to_dk_dv, slice_rows(backward.dk, all_keys));
    write_head(dv, 1, backward.adds_to_dk_dv, slice_rows(backward.dv, all_keys));
  }
}

constexpr void list_attention_backward_kernels(Kernels& table) { table.attention_backward = attention_backward; }

}  // namespace handspun::HANDSPUN_ISA
