// Drawing tokens, and the KV cache.
#include "model/generate.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "cpu/backend.h"
#include "cpu/reference/reference.h"
#include "model/ops/sampling.h"
#include "tests/model/small_model.h"

namespace handspun::testing {
namespace {

// The share of 4,000 draws that each token gets; its standard error is under 0.008.
void expect_shares(const PickOptions& how, const std::vector<double>& expected) {
  const std::vector<float> logits = {std::log(0.1F), std::log(0.4F), std::log(0.2F), std::log(0.3F)};
  std::vector<double> shares(logits.size());
  for (int draw = 0; draw < 4000; ++draw) shares.at(draw_token(logits, how, Random(0, 0).uniform(draw))) += 1.0 / 4000;
  for (size_t id = 0; id < shares.size(); ++id)
    EXPECT_NEAR(shares[id], expected[id], expected[id] == 0 ? 0 : 0.03) << "token " << id;
}

TEST(PickToken, FollowsTheSoftmax) { expect_shares({}, {0.1, 0.4, 0.2, 0.3}); }
TEST(PickToken, HalfTheTemperatureSquaresTheOdds) {
  expect_shares({.temperature = 0.5}, {1 / 30., 16 / 30., 4 / 30., 9 / 30.});
}
TEST(PickToken, TopKKeepsTheLikeliest) { expect_shares({.top_k = 2}, {0, 4 / 7., 0, 3 / 7.}); }
TEST(PickToken, TopKPastTheVocabularyCutsNothing) { expect_shares({.top_k = 99}, {0.1, 0.4, 0.2, 0.3}); }
TEST(PickToken, TopPKeepsTheFewestThatReachIt) { expect_shares({.top_p = 0.75}, {0, 4 / 9., 2 / 9., 3 / 9.}); }

// Top-k sorts all that it keeps, which here is every token but a hopeless one.
TEST(PickToken, TopPDrawsWhatItWouldWithItsTailSorted) {
  constexpr int kTokens = 300;
  for (int seed = 0; seed < 60; ++seed) {
    const Random random(seed, 0);
    std::vector<float> logits(kTokens);
    for (int id = 0; id < kTokens; ++id) logits[id] = -(seed % 6) - seed * random.uniform(id);
    logits[seed] = 0;
    logits.push_back(-1e30F);
    for (const double temperature : {0.3, 1.0, 4.0}) {
      for (const double top_p : {0.1, 0.9, 0.999}) {
        for (const double uniform : {0.0, 0.5, 0.99999}) {
          ASSERT_EQ(draw_token(logits, {.temperature = temperature, .top_p = top_p}, uniform),
                    draw_token(logits, {.temperature = temperature, .top_k = kTokens, .top_p = top_p}, uniform))
              << "seed " << seed << ", temperature " << temperature << ", top-p " << top_p << ", uniform " << uniform;
        }
      }
    }
  }
}

TEST(PickToken, ExtremeSettingsAreGreedy) {
  for (const PickOptions& how :
       std::vector<PickOptions>{{.temperature = 0}, {.temperature = 1e-300}, {.top_k = 1}, {.top_p = 0}}) {
    expect_shares(how, {0, 1, 0, 0});
  }
}

struct Writer {
  Writer(Device& device, const ModelConfig& config, GeneratorSize size = {})
      : parameters(device.ops(), parameter_specs(config), false),
        generator(device, config, parameters, INT64_MAX, size) {
    perturb(device, parameters);
  }
  std::vector<int32_t> write(int64_t count, const Sampling& how, bool use_cache = true) {
    std::vector<int32_t> ids;
    const auto emit = [&](int32_t id) {
      ids.push_back(id);
      return true;
    };
    generator.generate(prompt, count, how, emit, use_cache);
    return ids;
  }

  std::vector<int32_t> prompt = {1, 2, 3};
  Parameters parameters;
  Generator generator;
};

// 300 tokens are more than one prompt pass, and more than nanochat's window.
TEST(Generator, TheCacheGivesTheLogitsOfAFullPass) {
  for (const Arch arch : all_architectures()) {
    const auto device = make_cpu_device({.threads = 1});
    Writer writer(*device, small_config(arch, 300), {.prompt_rows = 256});
    const std::vector<int32_t> tokens = random_ids(300, 37, 1);
    const std::vector<float> at_once = writer.generator.logits_after(tokens);
    std::vector<float> one_by_one;
    for (int64_t n = 1; n <= 300; ++n) one_by_one = writer.generator.logits_after(std::span(tokens).first(n));
    EXPECT_EQ(writer.generator.tokens_read(), 2 * 300);
    for (size_t id = 0; id < at_once.size(); ++id) EXPECT_NEAR(one_by_one[id], at_once[id], 1e-5) << name_of(arch);
  }
}

TEST(Generator, TextIsTheSameWithoutTheCachePastTheContextsEnd) {
  for (const Arch arch : all_architectures()) {
    ReferenceDevice device;
    Writer writer(device, small_config(arch));
    for (const double temperature : {0.0, 1.0})
      EXPECT_EQ(writer.write(30, {temperature}), writer.write(30, {temperature}, false));
  }
}

TEST(Generator, ATextIsReadOnlyFromWhereItPartsFromTheLast) {
  for (const Arch arch : all_architectures()) {
    ReferenceDevice device;
    Writer writer(device, small_config(arch, 20));
    const std::vector<int32_t> text = {1, 2, 3, 4, 9, 8, 7};
    const std::vector<float> afresh = writer.generator.logits_after(text);
    const std::vector<std::pair<std::vector<int32_t>, int64_t>> earlier_and_left = {
        {{1, 2, 3, 4, 5, 6}, 3}, {{1, 2, 3}, 4}, {text, 1}, {{1, 2, 3, 4, 9, 8, 7, 6}, 1}, {{2, 2, 3}, 7}};
    for (const auto& [earlier, left] : earlier_and_left) {
      writer.generator.forget();
      writer.generator.logits_after(earlier);
      const int64_t before = writer.generator.tokens_read();
      const std::vector<float> logits = writer.generator.logits_after(text);
      EXPECT_EQ(writer.generator.tokens_read() - before, left);
      for (size_t id = 0; id < logits.size(); ++id) EXPECT_NEAR(logits[id], afresh[id], 1e-6) << name_of(arch);
    }
  }
}

// The context is long enough for nanochat's windows to differ from those of a model of the smaller one.
TEST(Generator, ASmallerCacheTakesLessMemoryAndWritesTheSame) {
  for (const Arch arch : all_architectures()) {
    const auto whole = make_cpu_device({.threads = 1});
    const auto small = make_cpu_device({.threads = 1});
    EXPECT_EQ(Writer(*whole, small_config(arch, 1024)).write(200, {}),
              Writer(*small, small_config(arch, 1024), {.context = 203}).write(200, {}));
    for (const MemoryPlan::Entry& tensor : small->memory().used().tensors) {
      EXPECT_TRUE(tensor.rows <= 203 || tensor.name.ends_with("positions")) << tensor.name;
    }
  }
}

// Texts end at different times, so slots are taken over and left idle. The prompts share their starts, and the last
// text ends with its context.
TEST(Generator, TextsWrittenTogetherEqualThoseWrittenAlone) {
  constexpr int64_t kContext = 24;
  const std::vector<int64_t> counts = {9, 1, 3, 12, 2, 7, 1, 2, 100};
  std::vector<std::vector<int32_t>> prompts;
  for (size_t i = 0; i < counts.size(); ++i) {
    prompts.push_back(random_ids(/*count=*/1 + 5 * i % 11, /*vocab=*/37, /*seed=*/i % 2));
  }
  for (const Arch arch : all_architectures()) {
    const auto device = make_cpu_device({.threads = 1});
    Writer alone(*device, small_config(arch, kContext));
    Writer together(*device, small_config(arch, kContext), {.slots = 3});
    const Sampling sampling{.temperature = 0.5, .seed = 3};
    std::vector<std::vector<int32_t>> texts(prompts.size());
    together.generator.generate_batch(prompts, sampling, [&](size_t prompt, int32_t id) {
      texts[prompt].push_back(id);
      return std::ssize(texts[prompt]) < counts[prompt];
    });
    for (size_t i = 0; i < prompts.size(); ++i) {
      alone.prompt = prompts[i];
      const int64_t count = std::min(counts[i], kContext + 1 - std::ssize(prompts[i]));
      EXPECT_EQ(texts[i], alone.write(count, sampling, /*use_cache=*/false)) << name_of(arch) << ", text " << i;
    }
  }
}

TEST(Generator, ANanIsAnError) {
  ReferenceDevice device;
  Writer writer(device, small_config(Arch::gpt2));
  const In gain = writer.parameters["final_norm.gain"].value;
  static_cast<double*>(const_cast<void*>(gain.data))[0] = NAN;
  EXPECT_THROW(writer.write(1, {}), Error);
}

TEST(Generator, PaddingIsNeverDrawn) {
  ReferenceDevice device;
  EXPECT_EQ(std::ranges::max(Writer(device, small_config(Arch::gpt2)).write(500, {.temperature = 100})), 36);
}

}  // namespace
}  // namespace handspun::testing
