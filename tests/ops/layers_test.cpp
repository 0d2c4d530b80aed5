// The ops that work on one token at a time.
#include <cmath>

#include "tests/ops/suite.h"

namespace handspun::testing {
namespace {

void embeddings(Trial& t, int64_t B, int64_t T, int64_t C, int64_t V, bool positions) {
  const In ids = t.random_ids(B * T, V), table = t.input(V, C, t.act), dy = t.input(B * T, C, t.act);
  const In places = positions ? t.input(T, C, t.act) : In{};
  t.ops.embed(ids, table, places, t.output("y", B * T, C, t.act));
  const Out dtable = t.updated("dtable", V, C, t.full, {.terms = B * T});
  t.ops.embed_backward(ids, dy, dtable, positions ? t.updated("dpositions", T, C, t.full, {.terms = B}) : Out{});
}

TEST_P(OpTest, EmbeddingsMatchWhenTokensRepeat) {
  check([](Trial& t) { embeddings(t, 1, 1, 1, 1, true); });
  check([](Trial& t) { embeddings(t, 3, 33, 37, 5, true); });
  check([](Trial& t) { embeddings(t, 2, 7, 136, 257, false); });
  check(Layout::dense, [](Trial& t) { embeddings(t, 5, 65, 200, 11, true); });
}

// Many tokens add to one row of the table, or none does to another's, or as in text a few ids make up most of them.
// The counts pass several powers of 2, for a backend that sorts the tokens in tiles.
TEST_P(OpTest, EmbeddingGradientMatchesForIdsAllEqualAllDifferentAndZipfDistributed) {
  constexpr int64_t V = 1103, C = 8;  // a prime
  const auto gradient = [&](int64_t N, const std::function<int32_t(int64_t)>& id_of_token) {
    std::vector<int32_t> ids(N);
    for (int64_t n = 0; n < N; ++n) ids[n] = id_of_token(n);
    check(Layout::dense, [&](Trial& t) {
      const In tokens = t.ids(ids);
      const In dy = t.input(N, C, t.act);
      t.ops.embed_backward(tokens, dy, t.updated("dtable", V, C, t.full, {.terms = N}), {});
    });
  };
  for (const int64_t N : {64, 257, 1090}) {
    TRACE_SHAPE(N);
    gradient(N, [](int64_t) { return V - 1; });
    gradient(N, [](int64_t n) { return n * 7919 % V; });
    gradient(N, [](int64_t n) { return std::pow(V, n * 7919 % V / double{V}) - 1; });  // id k has a share of about 1/k
  }
}

void norms(Trial& t, int64_t N, int64_t C, NormOptions how, bool gain, bool bias) {
  const In x = t.input(N, C, t.act, normal(2, 1)), dy = t.input(N, C, t.act);
  const In gains = gain ? t.input(1, C, t.act) : In{}, biases = bias ? t.input(1, C, t.act) : In{};
  const Out stats = t.output("stats", N, 2, t.full, {.terms = C});
  t.ops.norm(x, gains, biases, how, t.output("y", N, C, t.act, {.terms = C}), stats);
  const Tolerance sums{.terms = N + C, .floor = std::sqrt(N)};
  const Out dx = t.updated("dx", N, C, t.act, {.terms = C}),
            dgain = gain ? t.updated("dgain", 1, C, t.full, sums) : Out{};
  t.ops.norm_backward(x, gains, stats, dy, how, dx, dgain, bias ? t.updated("dbias", 1, C, t.full, sums) : Out{});
}

TEST_P(OpTest, NormsMatchWithAndWithoutGainAndBias) {
  for (const auto& shape : {std::pair{1, 5}, {35, 37}, {9, 128}, {3, 1601}}) {
    const int N = shape.first, C = shape.second;
    TRACE_SHAPE(N, C);
    check([&](Trial& t) {
      norms(t, N, C, {}, true, true);
      norms(t, N, C, {}, true, false);
      norms(t, N, C, {.centre = false, .epsilon = 1e-7}, false, false);
      norms(t, N, C, {.centre = false}, true, false);
    });
  }
}

TEST_P(OpTest, LargeNormSumsItsGradientsOverManyRows) {
  check(Layout::dense, [](Trial& t) { norms(t, 1100, 72, {}, true, true); });
  check(Layout::dense, [](Trial& t) { norms(t, 8300, 16, {}, true, true); });
}

void branch_norm(Trial& t, int64_t N, int64_t C, bool learned) {
  const In x = t.input(N, C, t.act, normal(2, 1));
  const In dy = t.input(N, C, t.act);
  const In gain = learned ? t.input(1, C, t.act) : In{};
  const Out stats = t.unchecked(N, 2, t.full);
  t.ops.norm(x, gain, {}, {}, t.unchecked(N, C, t.act), stats);
  const Tolerance sums{.terms = N + C, .floor = std::sqrt(N)};
  const Out dx = t.updated("dx", N, C, t.act, {.terms = C});
  const Out dgain = learned ? t.updated("dgain", 1, C, t.full, sums) : Out{};
  const Out dbias = learned ? t.updated("dbias", 1, C, t.full, sums) : Out{};
  t.ops.branch_norm_backward(x, gain, stats, dy, {}, dx, dgain, dbias, t.updated("dbranch_bias", 1, C, t.full, sums));
}

TEST_P(OpTest, BranchNormSumsTheGradientThatArrives) {
  check([](Trial& t) { branch_norm(t, 35, 40, /*learned=*/false); });
  check(Layout::dense, [](Trial& t) { branch_norm(t, 37, 768, /*learned=*/true); });
  check(Layout::dense, [](Trial& t) { branch_norm(t, 3, 2048, /*learned=*/true); });
}

TEST_P(OpTest, AxpbyBackwardMatchesForBothInputsAndBothScales) {
  for (const auto& shape : {std::pair{1, 5}, {67, 136}}) {
    const int N = shape.first, C = shape.second;
    TRACE_SHAPE(N, C);
    check([&](Trial& t) {
      const Scale a{.value = 2, .learned = t.input(1, 1, t.full)};
      const Scale b{.value = -0.5, .learned = t.input(1, 1, t.full)};
      const In x = t.input(N, C, t.act);
      const In z = t.input(N, C, t.act);
      const Out dx = t.updated("dx", N, C, t.act);
      const Out dz = t.updated("dz", N, C, t.act);
      const Tolerance sums{.terms = int64_t{N} * C, .floor = std::sqrt(N * C)};
      const Out da = t.updated("da", 1, 1, t.full, sums);
      t.ops.axpby_backward(a, x, b, z, dx, dz, da, t.updated("db", 1, 1, t.full, sums));
    });
  }
}

// The mean errs by a few u times its size, and r = 1/sqrt(epsilon) magnifies that.
TEST_P(OpTest, NormOfAConstantRowIsFinite) {
  for (const bool centre : {true, false}) {
    check([&](Trial& t) {
      const In x = t.input(4, 37, t.act, [](int64_t n, int64_t, double) { return 0.7 * n; });
      const Out stats = t.output("stats", 4, 2, t.full), y = t.output("y", 4, 37, t.act, {.floor = centre ? 316.0 : 1});
      t.ops.norm(x, {}, {}, {.centre = centre}, y, stats);
      const In dy = t.input(4, 37, t.act);
      t.ops.norm_backward(x, {}, stats, dy, {.centre = centre}, t.updated("dx", 4, 37, t.act), {}, {});
    });
  }
}

// mean(x²) - mean(x)² errs here by u times 100², which a y in bf16 would hide. So r is compared, in full precision and
// apart from the large mean. Rounding the mean costs y only u times 100, and r nothing.
TEST_P(OpTest, NormKeepsASmallVarianceBesideALargeMean) {
  check(Layout::dense, [](Trial& t) {
    const In x = t.input(3, 200, t.act, normal(1, 100));
    const Out y = t.output("y", 3, 200, t.act, {.gain = 25});
    const Out stats = t.unchecked(3, 2, t.full);
    t.ops.norm(x, {}, {}, {}, y, stats);
    t.ops.copy(stats.slice_cols(1, 1), t.output("r", 3, 1, t.full, {.terms = 200}));
  });
}

TEST_P(OpTest, ActivationsMatchFromTinyToHugeInputs) {
  for (const Activation f : trial::kActivations) {
    for (const double spread : {1e-3, 2.0, 1e4}) {
      check([&](Trial& t) {
        const In x = t.input(7, 131, t.act, normal(spread));
        t.ops.activate(f, x, t.output("y", 7, 131, t.act));
        t.ops.activate_backward(f, x, t.updated("dx", 7, 131, t.act));
      });
    }
  }
}

// A NaN that an activation swallowed would never reach the check of the loss.
TEST_P(OpTest, ActivationsPassANanOn) {
  for (const Activation f : trial::kActivations) {
    check(Layout::dense, [&](Trial& t) {
      const In x = t.input(1, 40, t.act, [](int64_t, int64_t c, double z) { return c % 7 == 3 ? NAN : z; });
      t.ops.activate(f, x, t.output("y", 1, 40, t.act));
    });
  }
}

TEST_P(OpTest, RotationsMatchForEveryHeadSize) {
  for (const int64_t D : {2, 8, 24, 64, 128}) {
    TRACE_SHAPE(D);
    check([&](Trial& t) {
      const int64_t T = 5, N = 2 * T, C = 3 * D;
      const In rotations = t.input(T, D, t.full, [&](int64_t place, int64_t c, double) {
        const double angle = place * (1.0 + c % (D / 2));
        return c < D / 2 ? std::cos(angle) : std::sin(angle);
      });
      t.ops.rope(rotations, false, t.updated("turned", N, C, t.act));
      t.ops.rope(rotations, true, t.updated("turned back", N, C, t.act));
      const In x = t.input(N, C, t.act, [](int64_t, int64_t, double z) { return z + std::copysign(0.5, z); });
      const QkNorm qk_norm{.epsilon = 1e-7, .scale = 1.2};
      t.ops.qk_norm_rope(x, rotations, qk_norm, t.output("y", N, C, t.act, {.terms = D, .roundings = 3}));
      t.ops.qk_norm_rope_backward(x, rotations, qk_norm, t.updated("dx", N, C, t.act, {.terms = D, .roundings = 3}));
    });
  }
}

// 70 rows of three heads of 64 are several pieces on the CPU, and several blocks on a card.
TEST_P(OpTest, QkNormWithLearnedGainsMatches) {
  for (const auto& shape : {std::pair<int64_t, int64_t>{10, 2}, {10, 8}, {10, 24}, {70, 64}, {10, 128}, {5, 256}}) {
    const int64_t N = shape.first, D = shape.second, C = 3 * D;
    TRACE_SHAPE(N, D);
    check([&](Trial& t) {
      const In rotations = t.input(5, D, t.full, [&](int64_t place, int64_t c, double) {
        const double angle = place * (1.0 + c % (D / 2));
        return c < D / 2 ? std::cos(angle) : std::sin(angle);
      });
      const In x = t.input(N, C, t.act, [](int64_t, int64_t, double z) { return z + std::copysign(0.5, z); });
      const QkNorm qk_norm{.epsilon = 1e-6,
                           .gains = t.input(1, D, t.act),
                           .dgains = t.updated("dgains", 1, D, t.full, {.terms = 3 * N, .roundings = 3})};
      t.ops.qk_norm_rope(x, rotations, qk_norm, t.output("y", N, C, t.act, {.terms = D, .roundings = 3}));
      t.ops.qk_norm_rope_backward(x, rotations, qk_norm, t.updated("dx", N, C, t.act, {.terms = D, .roundings = 3}));
    });
  }
}

TEST_P(OpTest, SwigluMatches) {
  for (const int64_t F : {1, 37, 136}) {
    TRACE_SHAPE(F);
    check([&](Trial& t) {
      const In x = t.input(7, 2 * F, t.act, [](int64_t n, int64_t, double z) { return n == 3 ? 40 * z : 2 * z; });
      t.ops.swiglu(x, t.output("y", 7, F, t.act));
      t.ops.swiglu_backward(x, t.input(7, F, t.act), t.output("dx", 7, 2 * F, t.act));
    });
  }
}

TEST_P(OpTest, GatesMatchForAnyGroupWidth) {
  for (const auto& shape : {std::pair{1, 37}, {3, 8}, {4, 128}, {5, 1}}) {
    const int G = shape.first, width = shape.second, N = 11, C = G * width;
    TRACE_SHAPE(G, width);
    check([&](Trial& t) {
      const In logits = t.input(N, G, t.act, [](int64_t n, int64_t, double z) { return n == 0 ? 1e4 * z : z; });
      const In x = t.input(N, C, t.act), dy = t.input(N, C, t.act);
      t.ops.gate(logits, 3, x, t.updated("y", N, C, t.act));
      const Out dlogits = t.output("dlogits", N, G, t.act, {.terms = width, .floor = std::sqrt(width)});
      t.ops.gate_backward(logits, 3, x, dy, dlogits, t.updated("dx", N, C, t.act));
    });
  }
}

TEST_P(OpTest, GatedEmbeddingMatchesForAnyGroupWidth) {
  for (const auto& shape : {std::pair{1, 37}, {3, 8}, {2, 136}}) {
    const int G = shape.first, width = shape.second, N = 11, V = 7, C = G * width;
    TRACE_SHAPE(G, width);
    check([&](Trial& t) {
      const In ids = t.random_ids(N, V);
      const In table = t.input(V, C, t.act);
      const In logits = t.input(N, G, t.act);
      const In dy = t.input(N, C, t.act);
      t.ops.gated_embed(ids, table, logits, 3, t.updated("y", N, C, t.act));
      const Out dlogits = t.output("dlogits", N, G, t.act, {.terms = width, .floor = std::sqrt(width)});
      const Out dtable = t.updated("dtable", V, C, t.full, {.terms = N, .roundings = 1});
      t.ops.gated_embed_backward(ids, table, logits, 3, dy, dlogits, dtable);
    });
  }
}

TEST_P(OpTest, DropoutDropsTheSameElements) {
  for (const double rate : {0.0, 0.1, 0.9}) {
    check([&](Trial& t) {
      const In keys = t.ids({7, -3, 2'000'000'000});
      t.ops.dropout(keys, {.rate = rate, .site = 5}, t.updated("x", 3 * 9, 37, t.act));
    });
  }
}

// The first and the last token of the vocabulary, an unscored one, and others.
In targets_for(Trial& t, int64_t N, int64_t vocab) {
  std::vector<int32_t> ids(N);
  for (int64_t n = 0; n < N; ++n) ids[n] = n % 5 == 2 ? kNoTarget : n == 0 ? vocab - 1 : (n - 1) * 7919 % vocab;
  return t.ids(ids);
}

// Far past the cap, the slope 1 - tanh² cancels. The floor is the RMS that the row has without that slope.
void cross_entropy(Trial& t, int64_t N, int64_t padded, LossOptions how, double spread, double mean, double count = 1) {
  if (count != 1) how.count = t.input(1, 1, t.full, constant(count));
  const Tolerance tolerance{.terms = how.vocab,
                            .exponent = how.cap > 0 ? how.cap : std::abs(mean) + 4 * spread,
                            .floor = 1 / count / std::sqrt(how.vocab)};

  const Out logits = t.updated("dlogits", N, padded, t.act, tolerance, [&](int64_t, int64_t v, double z) {
    return v < how.vocab ? mean + spread * z : 1e30;  // the padding would win if it were read
  });
  const In targets = targets_for(t, N, how.vocab);
  t.ops.cross_entropy(logits, targets, how, t.output("loss", N, 1, t.full, tolerance));
}

TEST_P(OpTest, CrossEntropyMasksThePaddingAndUnscoredTokens) {
  for (const double cap : {0.0, 15.0}) {
    check([&](Trial& t) {
      cross_entropy(t, 1, 2, {.vocab = 2, .cap = cap}, 1, 0);
      cross_entropy(t, 7, 65, {.vocab = 65, .cap = cap}, 1e-3, 0, /*count=*/8);
      cross_entropy(t, 9, 320, {.vocab = 257, .cap = cap}, 8, 0, /*count=*/100);
    });
  }
}

TEST_P(OpTest, CrossEntropyIsFiniteForHugeLogits) {
  check(Layout::dense, [](Trial& t) {
    cross_entropy(t, 5, 320, {.vocab = 257}, 3, 1e4);
    cross_entropy(t, 5, 320, {.vocab = 257}, 3, -1e4);
    cross_entropy(t, 5, 320, {.vocab = 257}, 1e4, 0);
    cross_entropy(t, 5, 320, {.vocab = 257, .cap = 15}, 1e4, 0);
  });
}

TEST_P(OpTest, CrossEntropyMatchesOnTheVocabularyOfGpt2) {
  check(Layout::dense, [](Trial& t) { cross_entropy(t, 3, 50304, {.vocab = 50257}, 2, 0); });
}

void head_loss(Trial& t, int64_t N, int64_t C, int64_t padded, LossOptions how, bool gradients, double count = 1) {
  if (count != 1) how.count = t.input(1, 1, t.full, constant(count));
  const In x = t.input(N, C, t.act), w = t.input(padded, C, t.act, normal(1 / std::sqrt(C)));
  const In targets = targets_for(t, N, how.vocab);
  const Tolerance tolerance{.terms = how.vocab + N + C, .roundings = 4, .exponent = std::max(how.cap, 4.0)};
  const Out loss = t.output("loss", N, 1, t.full, tolerance);
  const Out dx = gradients ? t.output("dx", N, C, t.act, tolerance) : Out{};
  const Out dw = gradients ? t.updated("dw", padded, C, t.full, tolerance, normal(0.1 / count)) : Out{};
  t.ops.head_loss(x, {.w = w, .dw = dw}, targets, how, loss, dx);
}

TEST_P(OpTest, HeadLossMatchesWithAndWithoutGradients) {
  for (const bool gradients : {true, false}) {
    check([&](Trial& t) {
      head_loss(t, 1, 8, 65, {.vocab = 65}, gradients);
      head_loss(t, 19, 24, 320, {.vocab = 257}, gradients, /*count=*/20);
      head_loss(t, 7, 13, 128, {.vocab = 100, .cap = 2}, gradients);
      head_loss(t, 7, 16, 128, {.vocab = 100, .cap = 2}, gradients, /*count=*/5);
    });
  }
}

// Each token picks one column of w, whose whole numbers every type holds exactly. So its logits have no error, however
// large they are. From column to column they spread further, until exp(z - z[target]) would overflow many times over.
TEST_P(OpTest, HeadLossMatchesWhenTheModelIsFarWrong) {
  constexpr int64_t N = 32, C = 8, V = 197, kPadded = 200;
  const auto picks = [](int64_t n, int64_t c, double) { return n % C == c ? 1.0 : 0.0; };
  const auto spreads = [](int64_t, int64_t c, double noise) {
    return std::round(std::tanh(noise) * 2 * (c + 1) * (c + 1));
  };
  check(Layout::dense, [&](Trial& t) {
    const LossOptions how{.vocab = V, .count = t.input(1, 1, t.full, constant(3))};
    const In x = t.input(N, C, t.act, picks), w = t.input(kPadded, C, t.act, spreads);
    const Tolerance tolerance{.terms = V, .roundings = 3};
    const Out dw = t.updated("dw", kPadded, C, t.full, tolerance, normal(0.1));
    t.ops.head_loss(x, {.w = w, .dw = dw}, targets_for(t, N, V), how, t.output("loss", N, 1, t.full, tolerance),
                    t.output("dx", N, C, t.act, tolerance));
  });
}

// Token 2 is not scored, so its NaN does no harm. That of token 3 must reach the check of the loss.
TEST_P(OpTest, HeadLossPassesOnTheNanOfAScoredToken) {
  check(Layout::dense, [](Trial& t) {
    const In x = t.input(5, 8, t.act, [](int64_t n, int64_t c, double z) { return n / 2 == 1 && c == 0 ? NAN : z; });
    const Out loss = t.output("loss", 5, 1, t.full, {.terms = 24, .roundings = 4, .exponent = 4});
    t.ops.head_loss(x, {.w = t.input(16, 8, t.act, normal(0.3))}, targets_for(t, 5, 16), {.vocab = 16}, loss, {});
  });
}

TEST_P(OpTest, LargeHeadLossMatchesAcrossChunks) {
  check(Layout::dense, [](Trial& t) { head_loss(t, 4200, 8, 128, {.vocab = 65, .cap = 15}, true); });
  check(Layout::dense, [](Trial& t) { head_loss(t, 9, 8, 2048, {.vocab = 2048}, true); });
  check(Layout::dense, [](Trial& t) { head_loss(t, 14, 8, 50304, {.vocab = 50257}, true); });
}

}  // namespace
}  // namespace handspun::testing
