// Every backward op of the reference against finite differences of its forward op, in fp64.
#include <gtest/gtest.h>

#include <cmath>
#include <utility>

#include "cpu/reference/reference.h"
#include "model/ops/trial.h"

namespace handspun {
namespace {

class Gradients : public ::testing::Test {
 protected:
  static std::span<double> values(Out x) { return {x.row<double>(0), static_cast<size_t>(x.size())}; }

  Out filled(int64_t rows, int64_t cols, double value) {
    const Out x = ops.memory().allocate("", rows, cols, DType::f64);
    ops.fill(x, value);
    return x;
  }

  Out random(int64_t rows, int64_t cols) {
    const Out x = filled(rows, cols, 0);
    for (double& value : values(x)) value = Random(1, 0).normal(drawn_++);
    return x;
  }

  // For a gradient that the op adds to, and one that it overwrites.
  Out zeros_like(In x) { return filled(x.rows, x.cols, 0); }
  Out nans_like(In x) { return filled(x.rows, x.cols, NAN); }

  Out copy_of(In x) {
    const Out y = nans_like(x);
    ops.copy(x, y);
    return y;
  }

  Out ids(const std::vector<int32_t>& list) {
    const Out x = ops.memory().allocate("", std::ssize(list), 1, DType::i32);
    device.upload(list.data(), x);
    return x;
  }

  // With L = Σ y·dy, dy is dL/dy. Each pair is an input of `forward` and the gradient claimed for it.
  // Central differences with a step of 1e-5 err by 1e-10 times the third derivative, and as much again by rounding.
  void expect_gradients(const std::function<void()>& forward, Out y, Out dy,
                        const std::vector<std::pair<Out, Out>>& pairs) {
    const Out sum = filled(1, 1, 0);
    const auto loss_with = [&](double& input, double value) {
      const double usual = std::exchange(input, value);
      forward();
      input = usual;
      ops.fill(sum, 0);
      ops.dot(y, dy, 1, sum);
      return values(sum)[0];
    };
    for (size_t pair = 0; pair < pairs.size(); ++pair) {
      const auto x = values(pairs[pair].first), dx = values(pairs[pair].second);
      for (size_t i = 0; i < x.size(); ++i) {
        const double slope = (loss_with(x[i], x[i] + 1e-5) - loss_with(x[i], x[i] - 1e-5)) / 2e-5;
        ASSERT_NEAR(dx[i], slope, 1e-7) << "input " << pair << ", element " << i;
      }
    }
  }

  // For an op that works in place, both ways.
  void expect_in_place(Out x, const std::function<void(Out y)>& forward,
                       const std::function<void(In y, Out dx)>& backward) {
    const Out y = copy_of(x), dy = random(x.rows, x.cols), dx = copy_of(dy);
    const auto run = [&] {
      ops.copy(x, y);
      forward(y);
    };
    run();
    backward(y, dx);
    expect_gradients(run, y, dy, {{x, dx}});
  }

  ReferenceDevice device;
  Ops& ops = device.ops();

 private:
  uint64_t drawn_ = 0;
};

TEST_F(Gradients, OfEmbedAreRight) {
  const Out tokens = ids({2, 0, 2, 3, 2, 0}), table = random(5, 7), positions = random(3, 7);
  const Out dy = random(6, 7), y = nans_like(dy), dtable = zeros_like(table), dpositions = zeros_like(positions);
  ops.embed_backward(tokens, dy, dtable, dpositions);
  expect_gradients([&] { ops.embed(tokens, table, positions, y); }, y, dy, {{table, dtable}, {positions, dpositions}});
}

TEST_F(Gradients, OfBothNormsAreRight) {
  for (const NormOptions how : {NormOptions{}, NormOptions{.centre = false, .epsilon = 0.1}}) {
    const Out x = random(3, 13), gain = random(1, 13), bias = random(1, 13), dy = random(3, 13);
    const Out y = nans_like(x), stats = filled(3, 2, NAN), dx = zeros_like(x), dgain = zeros_like(gain),
              dbias = zeros_like(bias);
    const auto forward = [&] { ops.norm(x, gain, bias, how, y, stats); };
    forward();
    ops.norm_backward(x, gain, stats, dy, how, dx, dgain, dbias);
    expect_gradients(forward, y, dy, {{x, dx}, {gain, dgain}, {bias, dbias}});
  }
}

TEST_F(Gradients, OfBothActivationsAreRight) {
  for (const Activation f : trial::kActivations) {
    const Out x = random(3, 13);
    expect_in_place(
        x, [&](Out y) { ops.activate(f, x, y); }, [&](In, Out dx) { ops.activate_backward(f, x, dx); });
  }
}

TEST_F(Gradients, OfRotationsAreRight) {
  const Out x = random(6, 12), rotations = random(3, 6);
  expect_in_place(
      x, [&](Out y) { ops.rope(rotations, false, y); }, [&](In, Out dx) { ops.rope(rotations, true, dx); });
  expect_in_place(
      x, [&](Out y) { ops.qk_norm_rope(x, rotations, {.epsilon = 0.01, .scale = 1.2}, y); },
      [&](In, Out dx) { ops.qk_norm_rope_backward(x, rotations, {.epsilon = 0.01, .scale = 1.2}, dx); });
}

TEST_F(Gradients, OfQkNormWithLearnedGainsAreRight) {
  const Out x = random(6, 12), rotations = random(3, 6), gains = random(1, 6), dy = random(6, 12);
  const Out y = nans_like(x), dx = copy_of(dy), dgains = zeros_like(gains);
  const QkNorm qk_norm{.epsilon = 0.01, .scale = 1.2, .gains = gains, .dgains = dgains};
  ops.qk_norm_rope_backward(x, rotations, qk_norm, dx);
  expect_gradients([&] { ops.qk_norm_rope(x, rotations, qk_norm, y); }, y, dy, {{x, dx}, {gains, dgains}});
}

TEST_F(Gradients, OfSwigluAreRight) {
  const Out x = random(3, 26), dy = random(3, 13), y = nans_like(dy), dx = nans_like(x);
  ops.swiglu_backward(x, dy, dx);
  expect_gradients([&] { ops.swiglu(x, y); }, y, dy, {{x, dx}});
}

TEST_F(Gradients, OfTheCausalSoftmaxAreRight) {
  for (const int64_t window : {0, 2}) {
    expect_in_place(
        random(5, 7), [&](Out y) { ops.causal_softmax(y, window); },
        [&](In p, Out dx) { ops.causal_softmax_backward(p, dx); });
  }
}

TEST_F(Gradients, OfDropoutAreRight) {
  const Out keys = ids({3, 4});
  const auto drop = [&](Out x) { ops.dropout(keys, {.rate = 0.4}, x); };
  expect_in_place(random(6, 5), drop, [&](In, Out dx) { drop(dx); });
}

TEST_F(Gradients, OfTheGateAreRight) {
  const Out logits = random(3, 2), x = random(3, 10), dy = random(3, 10);
  const Out y = nans_like(x), dlogits = nans_like(logits), dx = zeros_like(x);
  const auto forward = [&] {
    ops.fill(y, 0);
    ops.gate(logits, 3, x, y);
  };
  ops.gate_backward(logits, 3, x, dy, dlogits, dx);
  expect_gradients(forward, y, dy, {{logits, dlogits}, {x, dx}});
}

TEST_F(Gradients, OfLinearLayersAreRight) {
  const Out x = random(3, 5), w = random(7, 5), bias = random(1, 7), residual = random(3, 7), dy = random(3, 7);
  const Out y = nans_like(dy), dx = nans_like(x), dw = zeros_like(w), dbias = zeros_like(bias);
  ops.linear_backward(x, {.w = w, .dw = dw, .dbias = dbias}, dy, dx);
  expect_gradients([&] { ops.linear(x, {.w = w, .bias = bias}, residual, y); }, y, dy,
                   {{x, dx}, {w, dw}, {bias, dbias}, {residual, dy}});
}

TEST_F(Gradients, OfTheMlpAreRight) {
  const Out x = random(3, 5), dy = random(3, 5), y = nans_like(dy), dx = nans_like(x);
  const Out up = random(7, 5), up_bias = random(1, 7), down = random(5, 7), down_bias = random(1, 5);
  const MlpLayer layer{.up = {up, up_bias, zeros_like(up), zeros_like(up_bias)},
                       .down = {down, down_bias, zeros_like(down), zeros_like(down_bias)},
                       .pre_activation = filled(3, 7, NAN),
                       .hidden = filled(3, 7, NAN)};
  const auto forward = [&] { ops.mlp(x, layer, {}, y); };
  forward();
  ops.mlp_backward(x, layer, dy, dx);
  expect_gradients(
      forward, y, dy,
      {{x, dx}, {up, layer.up.dw}, {up_bias, layer.up.dbias}, {down, layer.down.dw}, {down_bias, layer.down.dbias}});
}

TEST_F(Gradients, OfAttentionAreRight) {
  for (const int64_t window : {0, 2}) {
    const AttentionOptions how{.sequences = 2, .heads = 2, .window = window};
    const Out q = random(10, 6), k = random(10, 6), v = random(10, 6), dy = random(10, 6);
    const Out y = nans_like(q), saved = filled(4, 5, NAN), dq = nans_like(q), dk = nans_like(k), dv = nans_like(v);
    const auto forward = [&] { ops.attention(q, k, v, how, y, saved); };
    forward();
    ops.attention_backward(q, k, v, y, saved, dy, how, dq, dk, dv);
    expect_gradients(forward, y, dy, {{q, dq}, {k, dk}, {v, dv}});
  }
}

TEST_F(Gradients, OfAttentionWithGroupedHeadsAreRight) {
  const AttentionOptions how{.sequences = 2, .heads = 6};  // of size 2, in two groups
  const Out q = random(8, 12), k = random(8, 4), v = random(8, 4), dy = random(8, 12);
  const Out y = nans_like(q), saved = filled(12, 4, NAN), dq = nans_like(q), dk = nans_like(k), dv = nans_like(v);
  const auto forward = [&] { ops.attention(q, k, v, how, y, saved); };
  forward();
  ops.attention_backward(q, k, v, y, saved, dy, how, dq, dk, dv);
  expect_gradients(forward, y, dy, {{q, dq}, {k, dk}, {v, dv}});
}

// The other tests would pass with any rule for which heads share keys. Checkpoints of other trainers need this one.
TEST_F(Gradients, NeighbouringHeadsShareAHeadOfValues) {
  const Out q = random(1, 4), k = random(1, 2), v = filled(1, 2, 7), y = nans_like(q);
  ops.fill(v.slice_cols(1, 1), 9);
  ops.attention(q, k, v, {.heads = 4}, y, filled(4, 1, NAN));  // the one key takes all the weight
  const double* got = static_cast<const double*>(y.data);
  EXPECT_EQ(std::vector(got, got + 4), (std::vector<double>{7, 7, 9, 9}));
}

// The head's logits go through cross_entropy, in more than one chunk.
TEST_F(Gradients, OfTheLossAreRightWithPaddingACapAndUnscoredTokens) {
  const int64_t N = ops.chunks().head_rows + 3;
  std::vector<int32_t> list(N);
  for (int64_t n = 0; n < N; ++n) list[n] = n % 7 == 3 ? kNoTarget : n % 5;
  for (const double cap : {0.0, 2.0}) {
    const LossOptions how{.vocab = 5, .cap = cap, .count = filled(1, 1, 4)};
    const Out targets = ids(list), x = random(N, 3), w = random(8, 3);
    const Out loss = filled(N, 1, NAN), dx = nans_like(x), dw = zeros_like(w);
    ops.head_loss(x, {.w = w, .dw = dw}, targets, how, loss, dx);
    expect_gradients([&] { ops.head_loss(x, {.w = w}, targets, how, loss, {}); }, loss, filled(N, 1, 0.25),
                     {{x, dx}, {w, dw}});
  }
}

}  // namespace
}  // namespace handspun
