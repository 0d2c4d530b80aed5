// fp8 on the card: its rounding against NVIDIA's, and the fused conversions against their definitions.
#include <cuda_fp8.h>

#include "base/error.h"
#include "cpu/reference/reference.h"
#include "cuda/card.h"
#include "cuda/ops.h"
#include "tests/cuda/fixture.h"
#include "tests/ops/fp8_suite.h"

namespace handspun::testing {
namespace {

class CudaFp8 : public CudaTest {
 protected:
  void SetUp() override {
    try {
      open({.dtype = "fp8", .self_check = false});
    } catch (const InputError& lacking) {  // the card, the build's targets or the toolkit
      GTEST_SKIP() << lacking.what();
    }
  }

  cuda::Variants& variants() { return dynamic_cast<cuda::CudaOps&>(ops()).variants; }
};

double as_nvidia_rounds(float value, Fp8Format format) {
  return format == Fp8Format::e4m3 ? float{__nv_fp8_e4m3(value)} : float{__nv_fp8_e5m2(value)};
}

TEST_F(CudaFp8, TheReferenceAndTheCardRoundEveryBf16AsNvidiasHeaderDoes) {
  ReferenceDevice reference;
  for (const Fp8Format format : kFp8Formats) {
    for (const std::vector<double>& values : every_bf16(format)) {
      for (Device* rounder : {static_cast<Device*>(&reference), device.get()}) {
        const Rounded rounded = round_on(*rounder, format, values);
        const double scale = rounded.status[kFp8Scale];
        for (size_t i = 0; i < values.size(); ++i) {
          const double expected = as_nvidia_rounds(static_cast<float>(values[i] / scale), format) * scale;
          ASSERT_EQ(rounded.values[i], expected) << values[i] << " on " << rounder->info().kind;
        }
      }
    }
  }
}

// The shape crosses a tile both ways, and needs padding both ways.
TEST_F(CudaFp8, FusedConversionsGiveTheNumbersOfTheirDefinitions) {
  constexpr int64_t N = 133, C = 136;
  struct Results {
    std::vector<Rounded> rounded;
    std::vector<Trial::Record> sums;
  };
  const auto run = [&] {
    Trial t(*device, ops().precision(), Layout::strided);
    const In x = t.input(N, C, t.act), pairs = t.input(N, 2 * C, t.act);
    const In gain = t.input(1, C, t.act), bias = t.input(1, C, t.act);
    const auto dbias = [&] { return t.updated("dbias", 1, C, t.full, {.terms = N}); };
    std::vector<Fp8Matrix> all;
    const auto forward = [&] { return all.emplace_back(make_fp8(ops(), Fp8Format::e4m3, N, C)); };
    const auto backward = [&](int64_t cols) { return all.emplace_back(make_fp8(ops(), Fp8Format::e5m2, N, cols)); };

    ops().norm_to_fp8(x, gain, bias, {}, forward(), t.output("stats", N, 2, t.full));
    ops().norm_to_fp8(x, {}, {}, {.centre = false}, forward(), t.output("stats", N, 2, t.full));
    for (const Activation f : trial::kActivations) {
      ops().activate_to_fp8(f, x, forward());
      const Out dy = t.unchecked(N, C, t.act);
      ops().activate_backward_to_fp8(f, x, dy, backward(C), dbias());
    }
    ops().swiglu_to_fp8(pairs, forward());
    ops().swiglu_backward_to_fp8(pairs, x, backward(2 * C));
    ops().gradient_to_fp8(x, backward(C), dbias());

    Results results{.sums = t.download()};
    for (const Fp8Matrix& matrix : all) results.rounded.push_back(read_fp8(*device, matrix));
    return results;
  };
  const Results fused = run();
  variants().switch_off("fused_fp8");
  const Results plain = run();

  for (size_t i = 0; i < plain.rounded.size(); ++i) {
    // The compiler may fuse a multiply and an add in one kernel and not in the other, which turns a rare tie.
    int64_t different = 0;
    for (size_t j = 0; j < plain.rounded[i].values.size(); ++j) {
      if (fused.rounded[i].values[j] != plain.rounded[i].values[j]) ++different;
    }
    EXPECT_LE(different, 2) << "conversion " << i;
    EXPECT_EQ(fused.rounded[i].status, plain.rounded[i].status) << "conversion " << i;
  }
  for (size_t i = 0; i < plain.sums.size(); ++i) {
    const Trial::Record& expected = plain.sums[i];
    if (expected.compare == Trial::Record::ignored) continue;
    const std::vector<double> allowed = trial::allowed_errors(expected, activations());
    EXPECT_LE(trial::largest_difference(expected, fused.sums[i], allowed).size, 1) << expected.name;
  }
}

TEST_F(CudaFp8, TheSelfCheckPassesEachOfItsVariants) {
  using ::testing::AllOf;
  using ::testing::Contains;
  using ::testing::Field;
  open({.dtype = "fp8"});
  for (const char* name : {"to_fp8_in_registers", "cublaslt_fp8", "fp8_from_its_maker"}) {
    EXPECT_THAT(self_check_of(*device),
                Contains(AllOf(Field(&KernelCheck::name, name), Field(&KernelCheck::passed, true))));
  }
  EXPECT_EQ(device->info().fp8_shapes.all, 0) << "the log is to count the model's shapes alone";
}

TEST(CudaFp8Peak, IsTwiceThatOfBf16) {
  const Peak peak = cuda::peak_of({.name = "NVIDIA GeForce RTX 4070", .capability = 89}, DType::fp8);
  EXPECT_DOUBLE_EQ(peak.flops, 116.6e12);
  EXPECT_EQ(peak.source, "rated fp8 peak");
}

}  // namespace
}  // namespace handspun::testing
