// Attention, and the softmax of its default body.
#include <cmath>

#include "tests/ops/suite.h"

namespace handspun::testing {
namespace {

TEST_P(OpTest, CausalSoftmaxHidesTheFutureAndWhatLeftTheWindow) {
  for (const auto& shape : {std::pair{1, 1}, {1, 70}, {5, 33}, {65, 65}}) {
    const int Q = shape.first, K = shape.second;
    TRACE_SHAPE(Q, K);
    check([&](Trial& t) {
      const Tolerance tolerance{.terms = K, .exponent = 8};
      t.ops.causal_softmax(t.updated("p", Q, K, t.full, tolerance, normal(2)), 0);
      t.ops.causal_softmax(t.updated("windowed p", Q, K, t.act, tolerance, normal(2)), 17);
      t.ops.causal_softmax(t.updated("p of huge scores", Q, K, t.full, {.exponent = 1e4}, normal(3, 1e4)), 0);
      for (const DType dtype : {t.full, t.act}) {
        const In p = t.input(Q, K, dtype, [&](int64_t, int64_t, double z) { return std::abs(z) / K; });
        t.ops.causal_softmax_backward(p, t.updated("dscores", Q, K, dtype, {.terms = K, .floor = 1.0 / K}));
      }
    });
  }
}

// q, k and v are column slices of one tensor, as in the model. With Q < K there is no backward pass.
// Each `group` heads share one of k and v.
void attention(Trial& t, AttentionOptions how, int64_t Q, int64_t K, int64_t D, double spread = 1, int64_t group = 1) {
  const int64_t B = how.sequences, C = how.heads * D, KV = C / group;
  const In qkv =
      t.input(B * K, C + 2 * KV, t.act, [&](int64_t, int64_t c, double z) { return c < C ? spread * z : z; });
  const In q = Q == K ? qkv.slice_cols(0, C) : t.input(B * Q, C, t.act, normal(spread));
  const In k = qkv.slice_cols(C, KV), v = qkv.slice_cols(C + KV, KV);
  Tolerance tolerance{.terms = K + D, .roundings = 2, .exponent = 4 * spread, .floor = 1 / std::sqrt(K)};
  const Out y = t.output("y", B * Q, C, t.act, tolerance);
  const Out saved = t.contiguous([&] { return t.unchecked(B * how.heads, Q, t.full, constant(NAN)); });
  t.ops.attention(q, k, v, how, y, saved);
  if (Q < K) return;

  tolerance.roundings = 4;
  const In dy = t.input(B * Q, C, t.act);
  const Out dqkv = t.output("dq, dk, dv", B * K, C + 2 * KV, t.act, tolerance);
  // dk sums q·p·(dp - delta)/sqrt(D). With a large q, p is near 1 and the terms have q's size, but dp - delta cancels.
  // Flash attention takes delta from the stored y, so y's rounding counts against the size of those terms.
  tolerance.floor = spread;
  const Out dk =
      spread > 1 && t.act == DType::bf16 ? t.output("dk", B * K, KV, t.act, tolerance) : dqkv.slice_cols(C, KV);
  t.ops.attention_backward(q, k, v, y, saved, dy, how, dqkv.slice_cols(0, C), dk, dqkv.slice_cols(C + KV, KV));
}

TEST_P(OpTest, AttentionMatchesForEveryHeadSize) {
  for (const int64_t D : {5, 8, 24, 32, 64, 128}) {
    TRACE_SHAPE(D);
    check([&](Trial& t) { attention(t, {.sequences = 2, .heads = 2}, 19, 19, D); });
  }
}

TEST_P(OpTest, AttentionMatchesAroundTheEdgeOfATile) {
  for (const int64_t T : {1, 33, 63, 64, 65, 130}) {
    TRACE_SHAPE(T);
    check(Layout::dense, [&](Trial& t) { attention(t, {}, T, T, 64); });
    check(Layout::misaligned, [&](Trial& t) { attention(t, {}, T, T, 8); });
  }
}

TEST_P(OpTest, AttentionSeesOnlyItsWindow) {
  for (const int64_t window : {1, 17, 64, 500}) {
    TRACE_SHAPE(window);
    check(Layout::dense, [&](Trial& t) { attention(t, {.window = window}, 150, 150, window == 17 ? 128 : 64); });
  }
}

TEST_P(OpTest, AttentionMatchesWhenFewQueriesFollowCachedKeys) {
  for (const int64_t Q : {1, 2, 70}) {
    for (const int64_t window : {0, 20}) {
      TRACE_SHAPE(Q, window);
      check(Layout::dense, [&](Trial& t) { attention(t, {.heads = 2, .window = window}, Q, 101, 64); });
      check(Layout::misaligned, [&](Trial& t) { attention(t, {.sequences = 2, .window = window}, Q, 75, 24); });
    }
  }
}

TEST_P(OpTest, AttentionMatchesWithGroupedHeads) {
  check([](Trial& t) { attention(t, {.sequences = 2, .heads = 4}, 19, 19, 24, /*spread=*/1, /*group=*/2); });
  check(Layout::dense, [](Trial& t) { attention(t, {.heads = 3, .window = 70}, 131, 131, 64, 1, /*group=*/3); });
  check(Layout::dense, [](Trial& t) { attention(t, {.heads = 2}, 67, 67, 128, 1, /*group=*/2); });
  check(Layout::dense, [](Trial& t) { attention(t, {.sequences = 2, .heads = 6}, 1, 75, 64, 1, /*group=*/3); });
}

// The CPU cuts one query's keys into runs of 64, and joins them a few heads at a time.
TEST_P(OpTest, AttentionOfOneQueryMatchesOverManyRunsOfKeys) {
  for (const int64_t K : {2, 5, 64, 65, 390}) {
    TRACE_SHAPE(K);
    check(Layout::misaligned, [&](Trial& t) { attention(t, {.heads = 4}, 1, K, 24, /*spread=*/1, /*group=*/2); });
  }
  check(Layout::strided, [](Trial& t) { attention(t, {.heads = 2, .window = 128}, 1, 300, 64); });
  check(Layout::dense, [](Trial& t) { attention(t, {.heads = 14}, 1, 700, 64, /*spread=*/1, /*group=*/7); });
  check(Layout::dense, [](Trial& t) { attention(t, {.heads = 2}, 1, 200, 64, /*spread=*/100); });
}

// Eight groups: on the CPU's teams of 3, 5 or 7 threads, some stay whole and the rest are cut.
TEST_P(OpTest, AttentionMatchesWhenTheThreadsDoNotDivideTheGroups) {
  check(Layout::dense, [](Trial& t) { attention(t, {.sequences = 4, .heads = 4}, 100, 100, 8, 1, /*group=*/2); });
}

TEST_P(OpTest, AttentionIsFiniteWhenOneKeyTakesAllTheWeight) {
  check(Layout::dense, [](Trial& t) { attention(t, {}, 70, 70, 64, /*spread=*/100); });
}

TEST_P(OpTest, LargeAttentionMatchesAtFullContext) {
  check(Layout::dense, [](Trial& t) { attention(t, {}, 1024, 1024, 64); });
  check(Layout::strided, [](Trial& t) { attention(t, {.window = 256}, 1000, 1000, 24); });
  check(Layout::dense, [](Trial& t) { attention(t, {.heads = 3}, 1, 1024, 128); });
}

}  // namespace
}  // namespace handspun::testing
