// Weights that are only read, in bf16 or int8 beside fp32 activations. The reference gets the same values in fp64.
#include <cmath>

#include "tests/ops/suite.h"

namespace handspun::testing {
namespace {

// A card's weights have the type of its activations.
std::vector<DType> weight_types(const Backend& backend) {
  const std::unique_ptr<Device> device = backend.make();
  if (device->info().host_memory) return {DType::bf16, DType::i8};
  return {device->ops().precision().activations};
}

// Each block of a row has a size of its own, so that a wrong scale shows.
Values uneven() {
  return [](int64_t row, int64_t col, double noise) { return noise * (1 + (row + col / 32) % 3) / 2; };
}

void linear_layer_both_ways(Trial& t, DType dtype, int64_t N, int64_t I, int64_t O) {
  const In w = t.input(O, I, dtype, uneven());
  const In x = t.input(N, I, t.act);
  const In bias = t.input(1, O, t.act);
  t.ops.linear(x, {.w = w, .bias = bias}, {},
               t.output("y", N, O, t.act, {.terms = I, .roundings = 1, .floor = std::sqrt(I)}));
  const In dy = t.input(N, O, t.act);
  t.ops.gemm({.a = dy, .b = w, .c = t.output("dx", N, I, t.act, {.terms = O, .floor = std::sqrt(O)})});
}

// The few rows are those of a batch of replies. A side of 803 makes several blocks of terms, or several pieces.
TEST_P(OpTest, GemmMatchesWithNarrowWeights) {
  const int64_t shapes[][3] = {{1, 1, 1},    {1, 96, 21},  {2, 77, 35},  {3, 64, 16}, {15, 45, 19},
                               {19, 77, 83}, {17, 803, 5}, {17, 5, 803}, {16, 5, 803}};
  for (const DType dtype : weight_types(GetParam())) {
    for (const auto& shape : shapes) {
      TRACE_SHAPE(size_of(dtype), shape[0], shape[1], shape[2]);
      check(Layout::misaligned, [&](Trial& t) { linear_layer_both_ways(t, dtype, shape[0], shape[1], shape[2]); });
    }
  }
}

TEST_P(OpTest, EmbeddingAndCopyWidenNarrowWeights) {
  constexpr int64_t V = 7, T = 3, C = 77;
  for (const DType dtype : weight_types(GetParam())) {
    check([&](Trial& t) {
      const In ids = t.random_ids(2 * T, V);
      const In table = t.input(V, C, dtype, uneven());
      const In positions = t.input(T, C, dtype, uneven());
      t.ops.embed(ids, table, positions, t.output("with positions", 2 * T, C, t.act));
      t.ops.embed(ids, table, {}, t.output("without", 2 * T, C, t.act));
      t.ops.copy(table, t.output("copy", V, C, t.act));
      t.ops.fill(t.output("cleared", V, C, dtype), 0);
    });
  }
}

}  // namespace
}  // namespace handspun::testing
