// Products with --dtype bf16 are the fp32 sums of factors rounded as Bf16 rounds them.
#include "model/ops/bf16.h"

#include <gtest/gtest.h>

#include <cmath>
#include <cstring>

#include "base/error.h"
#include "base/random.h"
#include "cpu/backend.h"
#include "cpu/backend_amx.h"

namespace handspun {
namespace {

// The native build too, where this processor has it, and the AMX kernel on its stand-in.
std::vector<std::unique_ptr<Device>> bf16_devices() {
  std::vector<std::unique_ptr<Device>> devices;
  for (const std::string& isa : usable_isas()) {
    try {
      devices.push_back(make_cpu_device({.threads = 3, .isa = isa, .bf16 = true}));
    } catch (const InputError& lacking) {
      EXPECT_EQ(isa, "avx512") << lacking.what();
    }
  }
  for (const std::string isa : {"portable", "avx512"}) {
    if (isa == "avx512" && !has_fast_bf16(isa)) continue;
    devices.push_back(make_cpu_device({.threads = 3, .isa = isa, .bf16 = true, .amx_stand_in = true}));
  }
  return devices;
}

// A tenth of the values are 0: a pair whose upper half is 0 looks like a denormal float, and must not be flushed.
Out random_matrix(Device& device, int64_t rows, int64_t cols, uint64_t stream) {
  const Out x = device.memory().allocate("x", rows, cols, DType::f32);
  const Random random(1, stream);
  for (int64_t i = 0; i < x.size(); ++i) x.row<float>(0)[i] = random.bits(i) % 10 == 0 ? 0 : random.normal(i);
  return x;
}

// fp32 sums err by about 2^-24 of the terms' sizes at each addition; unrounded factors would be off by 2^-9 of each.
void expect_rounded_product(In a, In b, In c, const Gemm& how, const std::function<double(int64_t, int64_t)>& added) {
  const auto at = [](In x, bool transposed, int64_t i, int64_t j) {
    return double{Bf16(transposed ? x.row<float>(j)[i] : x.row<float>(i)[j])};
  };
  for (int64_t m = 0; m < c.rows; ++m) {
    for (int64_t n = 0; n < c.cols; ++n) {
      double sum = added(m, n), sizes = std::abs(sum);
      for (int64_t k = 0; k < (how.transpose_a ? a.rows : a.cols); ++k) {
        const double term = at(a, how.transpose_a, m, k) * at(b, how.transpose_b, k, n);
        sum += term, sizes += std::abs(term);
      }
      ASSERT_NEAR(c.row<float>(m)[n], sum, 0x1p-21 * sizes) << "row " << m << ", column " << n;
    }
  }
}

TEST(CpuBf16, ProductsRoundTheirFactorsInEveryLayout) {
  const int64_t shapes[][3] = {{5, 1, 1}, {7, 17, 33}, {50, 65, 64}, {103, 70, 35}, {13, 21, 1601}, {103, 75, 1056}};
  for (const auto& device : bf16_devices()) {
    for (const auto& [M, N, K] : shapes) {
      for (const int layout : {0, 1, 2, 3}) {
        SCOPED_TRACE(fmt::format("{}: {} x {} x {}, layout {}", device->info().description, M, N, K, layout));
        Gemm how{.transpose_a = layout % 2 == 1, .transpose_b = layout >= 2};
        const Out a = how.transpose_a ? random_matrix(*device, K, M, 1) : random_matrix(*device, M, K, 1);
        const Out b = how.transpose_b ? random_matrix(*device, N, K, 2) : random_matrix(*device, K, N, 2);
        const Out c = random_matrix(*device, M, N, 3);
        how.a = a;
        how.b = b;
        how.c = c;
        device->ops().matmul(how);
        expect_rounded_product(a, b, c, how, [](int64_t, int64_t) { return 0; });
      }
    }
  }
}

void check_linear_layer(int64_t N, int64_t I, int64_t O) {
  for (const auto& device : bf16_devices()) {
    uint64_t stream = 0;
    const auto matrix = [&](int64_t rows, int64_t cols) { return random_matrix(*device, rows, cols, ++stream); };
    const Out x = matrix(N, I), w = matrix(O, I), bias = matrix(1, O), residual = matrix(N, O), y = matrix(N, O);
    device->ops().linear(x, {.w = w, .bias = bias}, residual, y);
    expect_rounded_product(x, w, y, {.transpose_b = true}, [&](int64_t n, int64_t o) {
      return double{bias.row<float>(0)[o]} + residual.row<float>(n)[o];
    });

    const Out dy = matrix(N, O), dx = matrix(N, I), dw = matrix(O, I), dw_before = matrix(O, I), dbias = matrix(1, O);
    device->ops().copy(dw, dw_before);
    device->ops().fill(dbias, 0);
    device->ops().linear_backward(x, {.w = w, .dw = dw, .dbias = dbias}, dy, dx);
    expect_rounded_product(dy, w, dx, {}, [](int64_t, int64_t) { return 0; });
    expect_rounded_product(dy, x, dw, {.transpose_a = true},
                           [&](int64_t o, int64_t i) { return dw_before.row<float>(o)[i]; });
    for (int64_t o = 0; o < O; ++o) {
      double sum = 0;
      for (int64_t n = 0; n < N; ++n) sum += dy.row<float>(n)[o];
      EXPECT_NEAR(dbias.row<float>(0)[o], sum, 0x1p-21 * N);
    }
  }
}

TEST(CpuBf16, ALinearLayerKeepsItsBiasResidualAndGradientSumsInFp32) {
  check_linear_layer(/*N=*/531, /*I=*/19, /*O=*/101);
  check_linear_layer(/*N=*/544, /*I=*/32, /*O=*/96);  // sums that AMX takes
}

// Past one block of the sum, so that the bias must be added only once, and the activation only at the end.
TEST(CpuBf16, TheActivationFollowsTheWholeSum) {
  constexpr int64_t M = 37, N = 45, K = 800;
  for (const auto& device : bf16_devices()) {
    const Out a = random_matrix(*device, M, K, 1), b = random_matrix(*device, N, K, 2);
    const Out bias = random_matrix(*device, 1, N, 3), c = random_matrix(*device, M, N, 4);
    const Out found = random_matrix(*device, M, N, 5), wanted = random_matrix(*device, M, N, 6);
    const Gemm how{.a = a,
                   .b = b,
                   .c = c,
                   .transpose_b = true,
                   .epilogue = {.bias = bias, .activation = Activation::gelu, .activated = found}};
    device->ops().gemm(how);
    expect_rounded_product(a, b, c, how, [&](int64_t, int64_t n) { return bias.row<float>(0)[n]; });
    device->ops().activate(Activation::gelu, c, wanted);
    for (int64_t i = 0; i < c.size(); ++i) ASSERT_FLOAT_EQ(found.row<float>(0)[i], wanted.row<float>(0)[i]);
  }
}

TEST(CpuBf16, TheCheckAtStartUpPassesOnlyARightAmxKernel) {
  EXPECT_TRUE(agrees_with_plain_gemm(portable::kKernels, portable::kKernels.gemm_amx_stand_in));
  const auto misses_a_column = [](const Gemm& gemm, Range rows, Range cols, int64_t depth, float* workspace) {
    portable::kKernels.gemm_amx_stand_in(gemm, rows, {cols.begin, cols.end - 1}, depth, workspace);
  };
  EXPECT_FALSE(agrees_with_plain_gemm(portable::kKernels, misses_a_column));
}

// y, dq, dk and dv side by side, for two heads of size D.
Out attend(Device& device, int64_t T, int64_t D, int64_t window) {
  const int64_t C = 2 * D;
  const AttentionOptions how{.heads = 2, .window = window};
  const Out in = random_matrix(device, T, 4 * C, 1), out = random_matrix(device, T, 4 * C, 2);
  const Out saved = random_matrix(device, 2, T, 3);
  const auto of = [&](Out x, int64_t i) { return x.slice_cols(i * C, C); };
  device.ops().attention(of(in, 0), of(in, 1), of(in, 2), how, of(out, 0), saved);
  device.ops().attention_backward(of(in, 0), of(in, 1), of(in, 2), of(out, 0), saved, of(in, 3), how, of(out, 1),
                                  of(out, 2), of(out, 3));
  return out;
}

// Up to eight roundings of 2^-9 lie between the inputs and a gradient. The op suite tests the fp32 result.
void expect_only_roundings(In found, In wanted) {
  float largest = 0, worst = 0;
  for (int64_t n = 0; n < wanted.rows; ++n) {
    for (int64_t c = 0; c < wanted.cols; ++c) {
      ASSERT_TRUE(std::isfinite(found.row<float>(n)[c]));
      largest = std::max(largest, std::abs(wanted.row<float>(n)[c]));
      worst = std::max(worst, std::abs(found.row<float>(n)[c] - wanted.row<float>(n)[c]));
    }
  }
  EXPECT_LT(worst, 0x1p-6 * largest);
  EXPECT_GT(worst, 0x1p-14 * largest) << "nothing was rounded";
}

TEST(CpuBf16, AttentionDiffersFromFp32ByItsRoundingsAlone) {
  const int64_t shapes[][3] = {{7, 5, 0}, {65, 33, 0}, {195, 64, 0}, {230, 128, 37}, {97, 161, 0}};
  const auto exact = make_cpu_device({.threads = 1});
  for (const auto& device : bf16_devices()) {
    for (const auto& [T, D, window] : shapes) {
      SCOPED_TRACE(fmt::format("{}: T {}, D {}", device->info().description, T, D));
      const Out wanted = attend(*exact, T, D, window), found = attend(*device, T, D, window);
      for (int64_t first = 0; first < wanted.cols; first += 2 * D) {
        expect_only_roundings(found.slice_cols(first, 2 * D), wanted.slice_cols(first, 2 * D));
      }
    }
  }
}

// Five threads cut each of the two heads into runs of queries and of keys.
TEST(CpuBf16, AttentionHasTheSameBitsOnAnyNumberOfThreads) {
  for (const std::string& isa : usable_isas()) {
    if (isa == "avx512" && !has_fast_bf16(isa)) continue;
    const auto one = make_cpu_device({.threads = 1, .isa = isa, .bf16 = true});
    const auto five = make_cpu_device({.threads = 5, .isa = isa, .bf16 = true});
    for (const int64_t window : {0, 37}) {
      const Out wanted = attend(*one, 231, 24, window), found = attend(*five, 231, 24, window);
      EXPECT_EQ(std::memcmp(found.data, wanted.data, wanted.size() * sizeof(float)), 0) << isa << ", window " << window;
    }
  }
}

// y, for the last Q of K positions.
Out attend_to_cache(Device& device, int64_t Q, int64_t K, int64_t window) {
  constexpr int64_t D = 24;
  const Out y = random_matrix(device, Q, D, 1);
  device.ops().attention(random_matrix(device, Q, D, 2), random_matrix(device, K, D, 3), random_matrix(device, K, D, 4),
                         {.window = window}, y, random_matrix(device, 1, Q, 5));
  return y;
}

// Neighbouring keys share a float, and here the queries' positions and their windows start between two.
TEST(CpuBf16, AttentionMatchesAfterAnOddNumberOfCachedKeys) {
  const int64_t shapes[][3] = {{2, 3, 0}, {70, 101, 0}, {71, 168, 0}, {70, 201, 40}};
  const auto exact = make_cpu_device({.threads = 1});
  for (const auto& device : bf16_devices()) {
    for (const auto& [Q, K, window] : shapes) {
      SCOPED_TRACE(fmt::format("{}: Q {}, K {}", device->info().description, Q, K));
      expect_only_roundings(attend_to_cache(*device, Q, K, window), attend_to_cache(*exact, Q, K, window));
    }
  }
}

}  // namespace
}  // namespace handspun
