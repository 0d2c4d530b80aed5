// Sums and products of matrices, and the linear layers that are made of them.
#include <cmath>

#include "tests/ops/suite.h"

namespace handspun::testing {
namespace {

struct Shape {
  int64_t rows, cols;
};
constexpr Shape kShapes[] = {{1, 1}, {3, 37}, {67, 64}, {2, 1031}};

struct Product {
  int64_t M, N, K;
};

// Every op of the arithmetic primitives, with x of one type and y of another.
void elementwise(Trial& t, Shape shape, DType from, DType to) {
  const auto [R, C] = shape;
  const In x = t.input(R, C, from), z = t.input(R, C, to), learned = t.input(1, 1, t.full, constant(-0.75));
  t.ops.fill(t.output("filled", R, C, to), -2.5);
  t.ops.copy(x, t.output("copied", R, C, to));
  t.ops.add(x, t.updated("added", R, C, to));
  t.ops.add(x.slice_rows(0, 1), t.updated("row added", R, C, to));
  t.ops.axpby({0.3, learned}, x, {2}, z, t.output("axpbyed", R, C, to));
  t.ops.axpby({0.3}, x, {}, {}, t.output("scaled", R, C, to));
  const Out first = t.updated("y is x", R, C, to), second = t.updated("y is z", R, C, to);
  t.ops.axpby({1.5}, first, {1, learned}, x, first);
  t.ops.axpby({1.5}, x, {1, learned}, second, second);
  t.ops.column_sum(x, t.updated("column sum", 1, C, to, {.terms = R, .floor = std::sqrt(R)}));
  const Tolerance dot{.terms = R * C, .floor = std::sqrt(R * C)};
  t.ops.dot(x, t.input(R, C, from), -0.5, t.updated("dot", 1, 1, to, dot));
  t.ops.dot(x, x, 1, t.updated("squares", 1, 1, to, dot));
}

TEST_P(OpTest, ArithmeticMatchesInEitherType) {
  for (const Shape shape : kShapes) {
    TRACE_SHAPE(shape.rows, shape.cols);
    check([&](Trial& t) {
      elementwise(t, shape, t.act, t.act);
      if (t.act == t.full) return;
      elementwise(t, shape, t.act, t.full);
      elementwise(t, shape, t.full, t.act);
      elementwise(t, shape, t.full, t.full);
    });
  }
}

TEST_P(OpTest, LargeArithmeticMatches) {
  for (const Shape shape : {Shape{1, 70001}, Shape{531, 130}}) {
    check(Layout::dense, [&](Trial& t) { elementwise(t, shape, t.act, t.full); });
    check(Layout::misaligned, [&](Trial& t) { elementwise(t, shape, t.act, t.full); });
  }
}

TEST_P(OpTest, CopyKeepsEveryBitOfAnId) {
  check(Layout::dense, [](Trial& t) { t.ops.copy(t.ids({-1, 0, 1, 0x7FA00001, 16777217}), t.ids({9, 9, 9, 9, 9})); });
}

TEST_P(OpTest, SumOfSquaresKeepsAnInfinityOrNan) {
  for (const double bad : {double{INFINITY}, double{NAN}}) {
    check(Layout::dense, [&](Trial& t) {
      const In x = t.input(1, 301, t.full, [&](int64_t, int64_t c, double z) { return c == 299 ? bad : z; });
      t.ops.dot(x, x, 1, t.updated("squares", 1, 1, t.full));
    });
  }
}

void products(Trial& t, Product size, int64_t batch) {
  const auto [M, N, K] = size;
  const Tolerance tolerance{.terms = K, .floor = std::sqrt(K) / 2};
  for (const bool ta : {false, true}) {
    for (const bool tb : {false, true}) {
      const In a = t.input(batch * (ta ? K : M), ta ? M : K, t.act),
               b = t.input(batch * (tb ? N : K), tb ? K : N, t.act);
      const std::string name = std::string(ta ? "at" : "a") + (tb ? " bt" : " b");
      const Out c = t.output(name, batch * M, N, ta ? t.full : t.act, tolerance);
      t.ops.matmul({.a = a, .b = b, .c = c, .transpose_a = ta, .transpose_b = tb, .batch = batch});
      const Out sum = t.updated("+= " + name, batch * M, N, tb ? t.act : t.full, tolerance);
      t.ops.matmul({.a = a,
                    .b = b,
                    .c = sum,
                    .transpose_a = ta,
                    .transpose_b = tb,
                    .accumulate = true,
                    .alpha = -0.5,
                    .batch = batch});
    }
  }
}

TEST_P(OpTest, MatmulMatchesInEveryTransposition) {
  for (const Product size :
       {Product{1, 1, 1}, {1, 70, 33}, {3, 19, 65}, {29, 1, 7}, {17, 35, 1}, {33, 65, 19}, {32, 64, 16}}) {
    TRACE_SHAPE(size.M, size.N, size.K);
    check([&](Trial& t) { products(t, size, 1); });
  }
}

TEST_P(OpTest, BatchedMatmulKeepsItsMatricesApart) {
  check([](Trial& t) { products(t, {13, 21, 9}, 3); });
}

TEST_P(OpTest, LargeMatmulMatchesAcrossCacheBlocks) {
  for (const Product size : {Product{131, 70, 1100}, {1100, 67, 40}, {25, 1300, 70}, {2, 700, 300}}) {
    TRACE_SHAPE(size.M, size.N, size.K);
    check(Layout::misaligned, [&](Trial& t) { products(t, size, 1); });
  }
}

void symmetric_products(Trial& t, int64_t side, int64_t K, int64_t batch) {
  const Tolerance tolerance{.terms = K};
  const In wide = t.input(batch * side, K, t.act), tall = t.input(batch * K, side, t.act);
  t.ops.matmul({.a = wide,
                .b = wide,
                .c = t.output("x xt", batch * side, side, t.act, tolerance),
                .transpose_b = true,
                .batch = batch,
                .symmetric = true});
  const Values symmetric = [=](int64_t row, int64_t col, double) {
    return std::sin((row % side + 1) * (col + 1) + row / side);
  };
  t.ops.matmul({.a = tall,
                .b = tall,
                .c = t.updated("+= xt x", batch * side, side, t.act, tolerance, symmetric),
                .transpose_a = true,
                .accumulate = true,
                .alpha = 0.25,
                .batch = batch,
                .symmetric = true});
}

TEST_P(OpTest, SymmetricMatmulFillsBothHalves) {
  check([](Trial& t) { symmetric_products(t, 1, 5, 1); });
  check([](Trial& t) { symmetric_products(t, 37, 11, 2); });
}

TEST_P(OpTest, LargeSymmetricMatmulFillsBothHalves) {
  check(Layout::dense, [](Trial& t) { symmetric_products(t, 301, 20, 2); });
  check(Layout::misaligned, [](Trial& t) { symmetric_products(t, 70, 900, 1); });
}

// N tokens from K channels to `size.N`; `full` says whether the optional operands are there.
void linear_layers(Trial& t, Product size, bool full) {
  const auto [N, O, I] = size;
  const In x = t.input(N, I, t.act), w = t.input(O, I, t.act, normal(1 / std::sqrt(I)));
  const In bias = full ? t.input(1, O, t.act) : In{}, residual = full ? t.input(N, O, t.act) : In{};
  const Tolerance forward{.terms = I, .roundings = 3, .floor = 1},
      dx{.terms = O, .roundings = 3, .floor = std::sqrt(1.0 * O / I)};
  const Tolerance dw{.terms = N, .roundings = 3, .floor = std::sqrt(N)};
  const auto dbias = [&, O = O] { return full ? t.updated("dbias", 1, O, t.full, dw) : Out{}; };

  t.ops.linear(x, {.w = w, .bias = bias}, residual, t.output("y", N, O, t.act, forward));
  const In dy = t.input(N, O, t.act);
  const Out plain_dx = t.output("dx", N, I, t.act, dx), plain_dw = t.updated("dw", O, I, t.full, dw);
  t.ops.linear_backward(x, {.w = w, .dw = plain_dw, .dbias = dbias()}, dy, plain_dx);

  // An MLP whose up layer is the one above, and whose down layer goes back from O channels to I.
  const In w_down = t.input(I, O, t.act, normal(1 / std::sqrt(I))), dz = t.input(N, I, t.act);
  for (const Activation f : trial::kActivations) {
    MlpLayer layer{.up = {.w = w, .bias = bias},
                   .down = {.w = w_down, .bias = full ? t.input(1, I, t.act) : In{}},
                   .activation = f};
    layer.pre_activation = t.output("pre", N, O, t.act, forward);
    layer.hidden = t.output("f(pre)", N, O, t.act, {.terms = I, .roundings = 2, .gain = 2, .floor = 1});
    const Tolerance two_layers{.terms = I + O, .roundings = 5, .gain = 2, .floor = std::sqrt(1.0 * O / I)};
    t.ops.mlp(x, layer, full ? t.input(N, I, t.act) : In{}, t.output("mlp", N, I, t.act, two_layers));

    layer.pre_activation = t.input(N, O, t.act);
    layer.hidden = t.input(N, O, t.act);
    // The up layer's dy is not given but computed: a sum of I terms, rounded once more.
    const Tolerance dw_of_up{.terms = N + I, .roundings = dw.roundings + 1, .floor = dw.floor};
    layer.up.dw = t.updated("dw through f", O, I, t.full, dw_of_up);
    layer.up.dbias = full ? t.updated("dbias through f", 1, O, t.full, dw_of_up) : Out{};
    layer.down.dw = t.updated("dw of down", I, O, t.full, dw);
    layer.down.dbias = full ? t.updated("dbias of down", 1, I, t.full, dw) : Out{};
    t.ops.mlp_backward(x, layer, dz, t.output("dx through f", N, I, t.act, dx));
  }
}

TEST_P(OpTest, LinearLayersMatchWithAndWithoutBiasAndResidual) {
  for (const Product size : {Product{1, 1, 1}, {1, 77, 41}, {3, 48, 32}, {35, 67, 13}, {32, 64, 24}}) {
    TRACE_SHAPE(size.M, size.N, size.K);
    check([&](Trial& t) { linear_layers(t, size, true); });
    check(Layout::dense, [&](Trial& t) { linear_layers(t, size, false); });
  }
}

// A backend whose blocks stay for many tiles gives each several here, with ragged ones along every side.
TEST_P(OpTest, LargeLinearLayersMatchOverSeveralTiles) {
  check(Layout::dense, [](Trial& t) { linear_layers(t, {264, 392, 136}, true); });
}

// Enough work for a backend to cut it into pieces of more than one size.
TEST_P(OpTest, LargeLinearBackwardMatchesWhenItIsSharedOut) {
  check(Layout::dense, [](Trial& t) {
    const int64_t N = 610, I = 330, O = 310;
    const In x = t.input(N, I, t.act), w = t.input(O, I, t.act), dy = t.input(N, O, t.act);
    const Out dx = t.output("dx", N, I, t.act, {.terms = O}), dw = t.updated("dw", O, I, t.full, {.terms = N});
    t.ops.linear_backward(x, {.w = w, .dw = dw, .dbias = t.updated("dbias", 1, O, t.full, {.terms = N})}, dy, dx);
  });
}

TEST_P(OpTest, LargeLinearLayersMatch) {
  for (const Product size : {Product{70, 90, 1100}, {1100, 72, 64}, {40, 1100, 64}, {1, 600, 520}}) {
    TRACE_SHAPE(size.M, size.N, size.K);
    check(Layout::dense, [&](Trial& t) { linear_layers(t, size, true); });
  }
}

}  // namespace
}  // namespace handspun::testing
