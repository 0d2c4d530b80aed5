// Each tuned kernel against the plain version that stands above it. The op suite holds every build of the tuned ones to
// the fp64 reference; this holds the plain ones, which readers learn from, to the same answers.
#include <gtest/gtest.h>

#include <deque>
#include <vector>

#include "base/random.h"

#define HANDSPUN_ISA in_test  // one more build of the kernels, of which only what is called here is compiled
#include "cpu/kernels/attention_backward.h"
#include "cpu/kernels/gemv_int16.h"

namespace handspun::in_test {
namespace {

const Kernels& tuned() { return portable::kKernels; }

class PlainKernels : public ::testing::Test {
 protected:
  // Standard normal numbers. The same seed gives the same ones.
  Out random(int64_t rows, int64_t cols, uint64_t seed) {
    std::vector<float>& values = storage_.emplace_back(rows * cols);
    for (int64_t i = 0; i < rows * cols; ++i) values[i] = Random(1, seed).normal(i);
    return matrix(values.data(), rows, cols);
  }

 private:
  std::deque<std::vector<float>> storage_;
};

// All results are sums of at most 150 terms of about 1 in size. Each addition errs by 2^-24 of a sum of about 10.
void expect_close(In actual, In expected) {
  constexpr double kTolerance = 150 * 10 * 0x1p-24;
  for (int64_t i = 0; i < expected.rows; ++i) {
    for (int64_t j = 0; j < expected.cols; ++j) {
      ASSERT_NEAR(row(actual, i)[j], row(expected, i)[j], kTolerance) << "row " << i << ", column " << j;
    }
  }
}

TEST_F(PlainKernels, MicroKernelMatchesThePlainTileAtEverySize) {
  constexpr int64_t kDepth = 11;
  Tile tile{.a = as_stored(random(kTileRows, kDepth, 1)),
            .b = row(random(kDepth, kTileCols, 2), 0),
            .b_stride = kTileCols,
            .depth = kDepth,
            .c_stride = kTileCols,
            .alpha = -0.5,
            .bias = row(random(1, kTileCols, 3), 0),
            .addend = row(random(kTileRows, kTileCols, 4), 0),
            .addend_stride = kTileCols};
  for (tile.rows = 1; tile.rows <= kTileRows; ++tile.rows) {
    for (tile.cols = 1; tile.cols <= kTileCols; ++tile.cols) {
      const Out expected = random(kTileRows, kTileCols, 5);  // what lies outside the tile must stay
      const Out actual = random(kTileRows, kTileCols, 5);
      tile.c = row(expected, 0);
      multiply_tile_plain(tile);
      tile.c = row(actual, 0);
      multiply_tile<Operands::fp32>(tile);
      expect_close(actual, expected);
    }
  }
}

// Prefetches cut the sum into stretches, and the usual layouts take two steps at once. No step may be lost or added.
TEST_F(PlainKernels, MicroKernelTakesEachStepOnceInEveryLayout) {
  constexpr int64_t kMaxDepth = 100;
  constexpr int kLongestStride = 80;
  const float* a = row(random(2 * kMaxDepth, kLongestStride, 1), 0);
  const float* b = row(random(2 * kMaxDepth, kLongestStride, 2), 0);
  const std::vector<const float*> to_prefetch(max_prefetch_runs(kMaxDepth), b);
  const Out expected = random(kTileRows, kTileCols, 3);
  const Out actual = random(kTileRows, kTileCols, 4);

  std::vector<KnownStrides> layouts(std::begin(kUsualStrides), std::end(kUsualStrides));
  layouts.push_back({.a = 1, .b = kLongestStride});
  layouts.push_back({.a = kLongestStride, .b = kTileCols});
  for (const KnownStrides strides : layouts) {
    Tile tile{.a = {.data = a, .row_step = strides.a == 1 ? kMaxDepth : 1, .k_step = strides.a},
              .b = b,
              .b_stride = strides.b,
              .c_stride = kTileCols,
              .rows = kTileRows,
              .cols = kTileCols};
    for (tile.depth = 1; tile.depth <= kMaxDepth; ++tile.depth) {
      tile.c = row(expected, 0);
      multiply_tile_plain(tile);
      for (int runs = 0; runs <= max_prefetch_runs(tile.depth); ++runs) {
        SCOPED_TRACE(testing::Message() << "strides " << strides.a << " and " << strides.b << ", depth " << tile.depth
                                        << ", " << runs << " prefetches");
        tile.prefetch = {.starts = to_prefetch.data(), .count = runs};
        tile.c = row(actual, 0);
        multiply_tile<Operands::fp32>(tile);
        ASSERT_NO_FATAL_FAILURE(expect_close(actual, expected));
      }
    }
  }
}

TEST_F(PlainKernels, BlockedGemmMatchesThePlainOneInEveryTransposition) {
  constexpr int64_t M = 53, N = 19, K = 37;
  constexpr int64_t kDepth = 16;  // three blocks
  const Out workspace = random(1, strip_room(kDepth) + kDepth * kWidestPanel, 0);
  for (const bool transpose_a : {false, true}) {
    for (const bool transpose_b : {false, true}) {
      const Out expected = random(M, N, 3);
      const Out actual = random(M, N, 3);
      Gemm gemm{.a = transpose_a ? random(K, M, 1) : random(M, K, 1),
                .b = transpose_b ? random(N, K, 2) : random(K, N, 2),
                .c = expected,
                .transpose_a = transpose_a,
                .transpose_b = transpose_b,
                .accumulate = transpose_a,
                .alpha = -0.5};
      tuned().gemm_plain(gemm, {0, M});
      gemm.c = actual;
      tuned().gemm(gemm, {0, M}, {0, N}, kDepth, row(workspace, 0));
      expect_close(actual, expected);
    }
  }
}

// A tile's rows lie a quarter of the piece apart, so which of them fall past its end depends on its width.
TEST_F(PlainKernels, GemvWritesEachColumnOfAPieceOfAnyWidthOnce) {
  constexpr int64_t K = 37, kFirst = 16;
  constexpr int64_t N = kFirst + kMaxGemvCols + 1;
  const In b = random(N, K, 2);
  for (const int64_t M : {int64_t{1}, int64_t{2}, int64_t{5}, kMaxGemvRows}) {
    const In a = random(M, K, 1);
    for (const int64_t width : std::initializer_list<int64_t>{1, 2, 3, 4, 5, 6, 7, 9, 13, 18, 35, kMaxGemvCols}) {
      SCOPED_TRACE(testing::Message() << M << " rows, " << width << " columns");
      const Out expected = random(M, N, 3);  // what lies outside the piece must stay
      const Out actual = random(M, N, 3);
      Gemm gemm{.a = a, .b = b, .c = actual, .transpose_b = true, .accumulate = true, .alpha = -0.5};
      tuned().gemv(gemm, {kFirst, kFirst + width});
      gemm.b = b.slice_rows(kFirst, width);
      gemm.c = expected.slice_cols(kFirst, width);
      tuned().gemm_plain(gemm, {0, M});
      expect_close(actual, expected);
    }
  }
}

TEST_F(PlainKernels, TiledAttentionMatchesThePlainOnlineSoftmaxInBothPasses) {
  constexpr int64_t T = 150, D = 13;  // three tiles of queries, and two of keys
  const Out workspace = random(1, tuned().attention_workspace(T, D, /*bf16=*/false), 0);
  const In dy = random(T, D, 4);
  const auto backward_with = [&](In y, In log_sum_exp) {
    return HeadBackward{.y = y,
                        .dy = dy,
                        .log_sum_exp = log_sum_exp,
                        .dq = random(T, D, 0),
                        .dk = random(T, D, 0),
                        .dv = random(T, D, 0)};
  };
  for (const int64_t window : {0, 20}) {
    const AttentionHead head{.q = random(T, D, 1), .k = random(T, D, 2), .v = random(T, D, 3), .window = window};

    const Out plain_y = random(T, D, 0);
    const Out plain_log_sum_exp = random(1, T, 0);
    attention_plain(head, plain_y, plain_log_sum_exp);
    const HeadBackward plain = backward_with(plain_y, plain_log_sum_exp);
    attention_backward_plain(head, plain);

    const Out y = random(T, D, 0);
    const Out log_sum_exp = random(1, T, 0);
    tuned().attention(head, {0, T}, y, log_sum_exp, row(workspace, 0));
    const HeadBackward tiled = backward_with(y, log_sum_exp);
    tuned().attention_backward(head, tiled, {0, T}, {0, T}, row(workspace, 0));

    expect_close(y, plain_y);
    expect_close(tiled.dq, plain.dq);
    expect_close(tiled.dk, plain.dk);
    expect_close(tiled.dv, plain.dv);
  }
}

TEST_F(PlainKernels, TiledAttentionStaysWithinItsWorkspace) {
  constexpr int64_t kGuardFloats = 1 << 16;
  for (const bool bf16 : {false, true}) {
    for (const auto& [T, D] : {std::pair{3, 5}, {129, 64}, {65, 48}}) {
      const int64_t floats = tuned().attention_workspace(T, D, bf16);
      const Out workspace = random(1, floats + kGuardFloats, 0);
      const AttentionHead head{.q = random(T, D, 1), .k = random(T, D, 2), .v = random(T, D, 3), .bf16 = bf16};
      const Out y = random(T, D, 0), log_sum_exp = random(1, T, 0), dx = random(T, D, 0);
      const HeadBackward backward{
          .y = y, .dy = random(T, D, 4), .log_sum_exp = log_sum_exp, .dq = dx, .dk = dx, .dv = dx};
      tuned().attention(head, {0, T}, y, log_sum_exp, row(workspace, 0));
      tuned().attention_backward(head, backward, {0, T}, {0, T}, row(workspace, 0));

      const In untouched = random(1, workspace.cols, 0);
      expect_close(workspace.slice_cols(floats, kGuardFloats), untouched.slice_cols(floats, kGuardFloats));
    }
  }
}

TEST_F(PlainKernels, Int16GemvMatchesThePlainDotProduct) {
  constexpr int64_t M = 3, N = 21, K = 2 * kInt8Block + 13;
  const Out a = random(M, K, 1);
  row(a, 1)[5] = 3000;  // so that the rounding of its neighbours shows
  const Out values = random(N, K, 2);
  for (int64_t j = 0; j < N; ++j) row(values, j)[5] = 0;
  std::vector<int8_t> stored(N * int8_stride(K));
  const Out b{stored.data(), DType::i8, N, K, int8_stride(K)};
  tuned().convert(values, b);

  const Out expected = random(M, N, 3);
  for (int64_t i = 0; i < M; ++i) {
    for (int64_t j = 0; j < N; ++j)
      row(expected, i)[j] = int16_dot_product_plain(row(a, i), WeightRow<int8_t>::of(b, j), K);
  }
  const Out actual = random(M, N, 4);
  std::vector<Int16Block> rounded(M * ceil_div(K, kInt8Block));
  tuned().round_to_int16(a, rounded.data());
  tuned().gemv_int16({.a = a, .b = b, .c = actual, .transpose_b = true}, rounded.data(), {0, N});
  expect_close(actual, expected);
}

}  // namespace
}  // namespace handspun::in_test
