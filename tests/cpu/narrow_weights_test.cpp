// Making narrow weights, and what the op suite cannot ask of them: the same bits as their values in fp32 would give,
// unless the inputs are rounded to int16.
#include <gtest/gtest.h>

#include <cmath>

#include "base/error.h"
#include "cpu/backend.h"
#include "cpu/reference/reference.h"
#include "model/ops/int8.h"

namespace handspun {
namespace {

std::vector<float> normals(int64_t count, uint64_t stream) {
  std::vector<float> values(count);
  for (int64_t i = 0; i < count; ++i) values[i] = Random(1, stream).normal(i);
  return values;
}

// The plain conversion makes it.
Out holding(Device& device, const std::vector<float>& values, int64_t cols, DType dtype) {
  const Out x = device.memory().allocate("x", std::ssize(values) / cols, cols, dtype);
  upload_values<float>(device, values, x);
  return x;
}

Out copy_as(Device& device, In x, DType dtype) {
  const Out y = device.memory().allocate("y", x.rows, x.cols, dtype);
  device.ops().copy(x, y);
  return y;
}

void expect_same_values(Device& device, In actual, In expected) {
  const std::vector<float> found = download_values<float>(device, actual);
  const std::vector<float> wanted = download_values<float>(device, expected);
  for (size_t i = 0; i < wanted.size(); ++i) {
    if (std::isnan(found[i]) && std::isnan(wanted[i])) continue;
    ASSERT_EQ(found[i], wanted[i]) << "element " << i;
  }
}

TEST(Int8, AWeightErrsByHalfAStepOfItsOwnBlock) {
  constexpr int64_t kCols = 2 * kInt8Block + 5;
  std::vector<float> values = normals(kCols, 1);
  values[kInt8Block + 3] = -1000;
  std::vector<int8_t> row(int8_stride(kCols));
  quantise_row(values, row.data());
  EXPECT_EQ(row[kInt8Block + 3], -127);
  for (int64_t col = 0; col < kCols; ++col) {
    const float largest = col / kInt8Block == 1 ? 1000 : 4;
    EXPECT_NEAR(int8_weight(row.data(), kCols, col), values[col], largest / 253) << col;
  }
}

TEST(Int8, ZerosStayZeroAndDamageStaysVisible) {
  std::vector<float> values(3 * kInt8Block, 0);
  values[kInt8Block] = NAN;
  values[2 * kInt8Block + 1] = INFINITY;
  std::vector<int8_t> row(int8_stride(std::ssize(values)));
  quantise_row(values, row.data());
  EXPECT_EQ(int8_weight(row.data(), std::ssize(values), 0), 0);
  EXPECT_TRUE(std::isnan(int8_weight(row.data(), std::ssize(values), kInt8Block)));
  EXPECT_TRUE(std::isnan(int8_weight(row.data(), std::ssize(values), 2 * kInt8Block + 1)));
}

TEST(NarrowWeights, CopyRoundsAsThePlainConversionsDo) {
  constexpr int64_t kCols = 1101;
  std::vector<float> values = normals(9 * kCols, 1);
  std::fill_n(values.begin(), kInt8Block, 0);
  values[100] = std::bit_cast<float>(0x7FFFFFFF);  // a NaN that rounding up would carry into the sign
  values[200] = -INFINITY;

  std::vector<std::unique_ptr<Device>> devices;
  devices.push_back(std::make_unique<ReferenceDevice>());
  for (const std::string& isa : usable_isas()) devices.push_back(make_cpu_device({.threads = 2, .isa = isa}));
  for (const auto& device : devices) {
    for (const DType from : {DType::f32, DType::bf16, DType::i8}) {
      const In x = holding(*device, values, kCols, from);
      for (const DType to : {DType::f32, DType::bf16, DType::i8}) {
        SCOPED_TRACE(fmt::format("{}: {} to {}", device->info().description, name_of(from), name_of(to)));
        const In expected = holding(*device, download_values<float>(*device, x), kCols, to);
        expect_same_values(*device, copy_as(*device, x, to), expected);
      }
    }
  }
}

// Those that the op suite leaves out. bf16 products are imitated by every build but avx512, which may lack them.
std::vector<std::unique_ptr<Device>> other_devices() {
  std::vector<std::unique_ptr<Device>> devices;
  devices.push_back(std::make_unique<ReferenceDevice>());
  devices.push_back(make_cpu_device({.threads = 1, .plain_gemm = true}));
  for (const std::string& isa : usable_isas()) {
    try {
      devices.push_back(make_cpu_device({.threads = 2, .isa = isa, .bf16 = true}));
    } catch (const InputError& lacking) {
      EXPECT_EQ(isa, "avx512") << lacking.what();
    }
  }
  return devices;
}

TEST(NarrowWeights, GiveTheProductsOfTheirWidenedCopies) {
  const int64_t shapes[][3] = {{2, 19, 45}, {19, 83, 77}, {17, 9, 1}, {17, 5, 803}};
  for (const auto& device : other_devices()) {
    const DType wide = device->ops().precision().activations;
    for (const auto& [M, N, K] : shapes) {
      for (const DType dtype : {DType::bf16, DType::i8}) {
        for (const bool transpose_b : {false, true}) {
          SCOPED_TRACE(fmt::format("{}: {} x {} x {}, {}", device->info().description, M, N, K, name_of(dtype)));
          const In a = holding(*device, normals(M * K, 1), K, wide);
          const In b = holding(*device, normals(K * N, 2), transpose_b ? K : N, dtype);
          const Out actual = device->memory().allocate("actual", M, N, wide);
          const Out expected = device->memory().allocate("expected", M, N, wide);
          device->ops().matmul({.a = a, .b = b, .c = actual, .transpose_b = transpose_b});
          device->ops().matmul({.a = a, .b = copy_as(*device, b, wide), .c = expected, .transpose_b = transpose_b});
          expect_same_values(*device, actual, expected);
        }
      }
    }
  }
}

TEST(NarrowWeights, ARowOfABatchGetsTheBitsThatItWouldAlone) {
  constexpr int64_t kRows = 15, I = 77, O = 21;
  std::vector<std::unique_ptr<Device>> devices;
  for (const std::string& isa : usable_isas()) {
    for (const bool int16 : {false, true})
      devices.push_back(make_cpu_device({.threads = 1, .isa = isa, .int16 = int16}));
  }
  for (const auto& device : devices) {
    for (const DType dtype : {DType::f32, DType::bf16, DType::i8}) {
      SCOPED_TRACE(fmt::format("device {}, {}", &device - devices.data(), name_of(dtype)));
      const In x = holding(*device, normals(kRows * I, 1), I, DType::f32);
      const LinearWeights weights{.w = holding(*device, normals(O * I, 2), I, dtype)};
      const Out together = device->memory().allocate("together", kRows, O, DType::f32);
      const Out alone = device->memory().allocate("alone", kRows, O, DType::f32);
      device->ops().linear(x, weights, {}, together);
      for (int64_t n = 0; n < kRows; ++n) device->ops().linear(x.slice_rows(n, 1), weights, {}, alone.slice_rows(n, 1));
      expect_same_values(*device, together, alone);
    }
  }
}

// ---- Inputs that are rounded to int16.

// x·wᵀ, with w in int8.
std::vector<float> int8_product(const CpuOptions& options, const std::vector<float>& x, const std::vector<float>& w,
                                int64_t K, ComputeType compute = ComputeType::usual) {
  const auto device = make_cpu_device(options);
  const In a = holding(*device, x, K, DType::f32);
  const In b = holding(*device, w, K, DType::i8);
  const Out c = device->memory().allocate("c", a.rows, b.rows, DType::f32);
  device->ops().gemm({.a = a, .b = b, .c = c, .transpose_b = true, .compute = compute});
  return download_values<float>(*device, c);
}

// Each block's largest is 32,767 times a power of two, so its step is that power, and each other input is a quarter of
// a step past a whole number of them. Rounding must take off just that quarter.
TEST(Int16Inputs, GiveTheProductOfTheNearestWholeSteps) {
  const int64_t shapes[][3] = {{1, 1, 2}, {1, 300, 96}, {2, 35, 77}, {5, 9, 803}, {16, 21, 45}};
  for (const auto& [M, N, K] : shapes) {
    std::vector<float> rounded = normals(M * K, 1);
    std::vector<float> x(M * K);
    std::vector<float> w = normals(N * K, 2);
    for (int64_t i = 0; i < M * K; ++i) {
      const float step = std::ldexp(1, -((i / K + i % K / kInt8Block) % 3));
      const bool is_largest = i % K % kInt8Block == 0;
      rounded[i] = step * (is_largest ? -32767 : std::round(2 * rounded[i]));
      x[i] = rounded[i] + (is_largest ? 0 : step / 4);
    }
    for (int64_t i = 0; i < N * K; ++i) w[i] *= i % K % kInt8Block != 0;  // or the largest would drown the rest

    for (const std::string& isa : usable_isas()) {
      SCOPED_TRACE(fmt::format("{}: {} x {} x {}", isa, M, N, K));
      const std::vector<float> expected = int8_product({.threads = 1, .isa = isa}, rounded, w, K);
      const std::vector<float> actual = int8_product({.threads = 2, .isa = isa, .int16 = true}, x, w, K);
      for (int64_t i = 0; i < M * N; ++i) ASSERT_NEAR(actual[i], expected[i], K * 0x1p-21) << i;
    }
  }
}

TEST(Int16Inputs, TheLargestNumbersDoNotOverflow) {
  constexpr int64_t K = 4 * kInt8Block;
  for (const std::string& isa : usable_isas()) {
    const std::vector<float> x(K, -32767), w(K, -127);
    EXPECT_FLOAT_EQ(int8_product({.threads = 1, .isa = isa, .int16 = true}, x, w, K)[0], 32767.0 * 127 * K) << isa;
  }
}

TEST(Int16Inputs, ZerosStayZeroAndDamageStaysInItsRow) {
  constexpr int64_t K = kInt8Block + 3;
  std::vector<float> x(3 * K, 0);
  x[K + 1] = NAN;
  x[3 * K - 1] = -INFINITY;
  for (const std::string& isa : usable_isas()) {
    const std::vector<float> y = int8_product({.threads = 1, .isa = isa, .int16 = true}, x, normals(K, 1), K);
    EXPECT_EQ(y[0], 0) << isa;
    EXPECT_TRUE(std::isnan(y[1]) && std::isnan(y[2])) << isa;
  }
}

TEST(Int16Inputs, AnExactProductIsNotRounded) {
  constexpr int64_t K = 77;
  const std::vector<float> x = normals(K, 1), w = normals(9 * K, 2);
  const std::vector<float> in_fp32 = int8_product({.threads = 1}, x, w, K);
  EXPECT_EQ(int8_product({.threads = 1, .int16 = true}, x, w, K, ComputeType::exact), in_fp32);
  EXPECT_NE(int8_product({.threads = 1, .int16 = true}, x, w, K), in_fp32);
}

}  // namespace
}  // namespace handspun
