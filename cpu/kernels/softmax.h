// Softmax along a row, and the loss. cpu/reference/reference.cpp has their plain loops, and derives their gradients.
// A row comes from memory once; its other passes find it in cache.
#pragma once

#include "cpu/kernels/pointwise.h"

namespace handspun::HANDSPUN_ISA {

inline float row_max(const float* z, int64_t n) {
  Vec largest = splat(-kInfinity);
  for_each_vector(n, [&](auto at) { largest = max(largest, at.padded_with(at.load(z), -kInfinity)); });
  return max_of_lanes(largest);
}

inline void scale_row(float* z, int64_t n, float factor) {
  for_each_vector(n, [&](auto at) { at.store(z, at.load(z) * factor); });
}

// z = softmax(scale·z). Returns log Σ exp(scale·z).
inline float softmax_row(float* z, int64_t n, float scale) {
  const float largest = row_max(z, n);
  const float sum = sum_over(n, [&](auto at) {
    const Vec score = at.padded_with(at.load(z), largest);  // a padding of 0 could overflow the exp
    const Vec weight = exp2((score - largest) * (scale * kLog2E));
    at.store(z, weight);
    return weight;
  });
  scale_row(z, n, 1 / sum);
  return scale * largest + __builtin_logf(sum);
}

// The first key that the query at `position` sees.
inline int64_t first_visible(int64_t position, int64_t window) {
  return window > 0 ? max<int64_t>(position - window, 0) : 0;
}

inline void causal_softmax(Out scores, int64_t position, int64_t window) {
  for (int64_t i = 0; i < scores.rows; ++i) {
    const Range keys{first_visible(position + i, window), position + i + 1};
    fill(slice(scores, i, 1, 0, keys.begin), 0);
    softmax_row(row(scores, i) + keys.begin, length(keys), /*scale=*/1);
    fill(slice(scores, i, 1, keys.end, scores.cols - keys.end), 0);
  }
}

// ds = p·(dp - Σ p·dp).
inline void causal_softmax_backward(In p, Out dscores) {
  for (int64_t i = 0; i < p.rows; ++i) {
    const float* p_row = row(p, i);
    float* gradient = row(dscores, i);  // dp, then ds
    const float mean_dp = dot_product(p_row, gradient, p.cols);
    for_each_vector(p.cols, [&](auto at) { at.store(gradient, at.load(p_row) * (at.load(gradient) - mean_dp)); });
  }
}

// The derivative of z = cap·tanh(logit / cap), from z. For a float or a Vec.
template <class T>
INLINED inline T cap_derivative(T z, float inverse_cap) {
  return 1 - z * z * (inverse_cap * inverse_cap);
}

// Turns one token's logits z into their gradient, (softmax(z) - one-hot)·cap_derivative / count, and returns its loss.
// The next token's logits are `stride` floats on.
inline float token_loss(float* z, int32_t target, LossOptions options, int64_t stride) {
  const int64_t V = options.vocab;
  const float cap = options.cap;
  const bool capped = cap > 0;
  const float inverse_cap = capped ? 1 / cap : 0;
  if (capped) {  // tanh(u) = 2·sigmoid(2u) - 1
    for_each_vector(V, [&](auto at) { at.store(z, 2 * cap * sigmoid(at.load(z) * (2 * inverse_cap)) - cap); });
  }

  const float largest = row_max(z, V);
  const float target_logit = z[target];
  const float sum = sum_over(V, [&](auto at) {
    prefetch(z, stride + at.index);
    const Vec logit = at.padded_with(at.load(z), largest);
    const Vec weight = exp2((logit - largest) * kLog2E);
    at.store(z, capped ? weight * cap_derivative(logit, inverse_cap) : weight);
    return weight;
  });

  const double share = present(options.count) ? 1.0 / row(options.count, 0)[0] : 1;
  scale_row(z, V, share / sum);
  z[target] -= share * (capped ? cap_derivative(target_logit, inverse_cap) : 1);
  return __builtin_logf(sum) + (largest - target_logit);
}

inline void cross_entropy(Out logits, In targets, LossOptions options, Out loss) {
  for (int64_t n = 0; n < logits.rows; ++n) {
    const int32_t target = id_at(targets, n);
    const bool scored = target != kNoTarget;
    row(loss, n)[0] = scored ? token_loss(row(logits, n), target, options, logits.stride) : 0;
    const int64_t written = scored ? options.vocab : 0;
    fill(slice(logits, n, 1, written, logits.cols - written), 0);
  }
}

constexpr void list_softmax_kernels(Kernels& table) {
  table.causal_softmax = causal_softmax;
  table.causal_softmax_backward = causal_softmax_backward;
  table.cross_entropy = cross_entropy;
}

}  // namespace handspun::HANDSPUN_ISA
