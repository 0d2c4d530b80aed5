// The CPU's draw of a token, against the definition's.
#include "model/ops/sampling.h"

#include <gtest/gtest.h>

#include <cmath>

#include "cpu/backend.h"

namespace handspun::testing {
namespace {

constexpr uint64_t kSeed = 5;

int32_t picked_by(Device& device, const std::vector<float>& logits, const PickOptions& options, uint64_t draw) {
  const int64_t V = std::ssize(logits);
  Cursor cursor{.draw = draw, .seed = kSeed};
  device.ops().pick_token({logits.data(), DType::f32, 1, V, V}, options,
                          {&cursor, DType::i32, 1, Cursor::kWords, Cursor::kWords});
  return cursor.token;
}

// Rounding to fp32 moves the border between two tokens by a few times 2^-24 of all the odds.
TEST(CpuPick, DrawsTheTokensOfTheDefinition) {
  constexpr double kRounding = 1e-6;
  std::vector<PickOptions> settings = {{.top_k = 3}, {.top_p = 0.5}, {.cap = 15}};
  for (const double temperature : {0.0, 1e-300, 1e-20, 0.05, 0.8, 5.0, 1e300}) {
    settings.push_back({.temperature = temperature});
  }
  for (const std::string& isa : usable_isas()) {
    const auto device = make_cpu_device({.threads = 1, .isa = isa});
    for (const int V : {1, 7, 64, 301, 5003}) {
      std::vector<float> logits(V);
      for (int id = 0; id < V; ++id) logits[id] = 3 * Random(V, 0).normal(id) - 100;
      for (const PickOptions& options : settings) {
        SCOPED_TRACE(::testing::Message() << isa << ", " << V << " tokens, setting " << &options - settings.data());
        std::vector<float> capped = logits;
        cap_logits(capped, options.cap);
        for (uint64_t draw = 0; draw < 30; ++draw) {
          const double uniform = Random(kSeed, /*stream=*/0).uniform(draw);
          const int32_t token = picked_by(*device, logits, options, draw);
          ASSERT_GE(token, draw_token(capped, options, uniform - kRounding));
          ASSERT_LE(token, draw_token(capped, options, uniform + kRounding));
        }
      }
    }
  }
}

TEST(CpuPick, AtTemperatureZeroATieGoesToTheFirstToken) {
  std::vector<float> logits(301, -2);
  logits[77] = logits[78] = logits[300] = -1;
  for (const std::string& isa : usable_isas()) {
    EXPECT_EQ(picked_by(*make_cpu_device({.threads = 1, .isa = isa}), logits, {.temperature = 0}, 0), 77) << isa;
  }
}

TEST(CpuPick, ALogitThatIsNotFiniteGivesNoToken) {
  for (const std::string& isa : usable_isas()) {
    const auto device = make_cpu_device({.threads = 1, .isa = isa});
    for (const float bad : {NAN, INFINITY, -INFINITY}) {
      for (const int id : {0, 300}) {
        std::vector<float> logits(301);
        logits[id] = bad;
        EXPECT_EQ(picked_by(*device, logits, {}, 0), kNoToken) << isa << ", " << bad << " at " << id;
      }
    }
  }
}

}  // namespace
}  // namespace handspun::testing
