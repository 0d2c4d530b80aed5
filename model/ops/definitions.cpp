// The definition of each fused op, in primitives. Tuned versions are tested against these.
//
// A GEMM is a matrix multiplication, c = a·b, where a or b may be stored transposed. Its epilogue is the small steps
// that follow it, which a tuned backend does while c is still in registers. x is (N, I) and a weight w (O, I), for N
// tokens, I inputs and O outputs.
#include "model/ops/definitions.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace handspun {

// ---- GEMMs.

void DefaultOps::gemm(const Gemm& gemm) {
  matmul(gemm.without_epilogue());
  apply_epilogue(gemm);
}

void DefaultOps::apply_epilogue(const Gemm& gemm) {
  const Epilogue& epilogue = gemm.epilogue;
  if (epilogue.bias) add(epilogue.bias, gemm.c);
  if (epilogue.residual) add(epilogue.residual, gemm.c);
  if (epilogue.activated) activate(epilogue.activation, gemm.c, epilogue.activated);
  if (epilogue.pre_activation) activate_backward(epilogue.activation, epilogue.pre_activation, gemm.c);  // c *= f'
  if (epilogue.bias_gradient) column_sum(gemm.a, epilogue.bias_gradient);  // a is dy, so this is dbias
}

void DefaultOps::gemm_pair(const Gemm& dx, const Gemm& dw) {
  gemm(dx);
  gemm(dw);
}

// ---- Linear layers.
//
// Forward: y[n,o] = Σ_i x[n,i]·w[o,i] + bias[o]. Each gradient sums dy over the index that its own tensor lacks:
// dx = dy·w sums over o, while dw = dyᵀ·x and dbias = Σ dy sum over the tokens n.

namespace {

Gemm forward_gemm(In x, const LinearWeights& weights, Out y) {
  return {.a = x, .b = weights.w, .c = y, .transpose_b = true, .epilogue = {.bias = weights.bias}};
}

Gemm input_gradient_gemm(const LinearWeights& weights, In dy, Out dx) { return {.a = dy, .b = weights.w, .c = dx}; }

}  // namespace

// It accumulates, because the micro-batches of a step all add to one gradient.
Gemm weight_gradient_gemm(In x, const LinearWeights& weights, In dy) {
  return {.a = dy,
          .b = x,
          .c = weights.dw,
          .transpose_a = true,
          .accumulate = true,
          .epilogue = {.bias_gradient = weights.dbias}};
}

void DefaultOps::linear(In x, const LinearWeights& weights, In residual, Out y) {
  Gemm forward = forward_gemm(x, weights, y);
  forward.epilogue.residual = residual;
  gemm(forward);
}

void DefaultOps::linear_backward(In x, const LinearWeights& weights, In dy, Out dx) {
  if (!weights.dw) return gemm(input_gradient_gemm(weights, dy, dx));
  gemm_pair(input_gradient_gemm(weights, dy, dx), weight_gradient_gemm(x, weights, dy));
}

// Going forward, the activation follows the GEMM of `up`, so it is that one's epilogue.
void DefaultOps::mlp(In x, const MlpLayer& layer, In residual, Out y) {
  Gemm up = forward_gemm(x, layer.up, layer.pre_activation);  // (N, C) -> (N, F)
  up.epilogue.activation = layer.activation;
  up.epilogue.activated = layer.hidden;
  gemm(up);
  linear(layer.hidden, layer.down, residual, y);  // (N, F) -> (N, C)
}

// Going backward, it follows the dx GEMM of `down`: dpre = (dy·w_down) ⊙ f'(pre).
void DefaultOps::mlp_backward(In x, const MlpLayer& layer, In dy, Out dx) {
  const Scratch dpre = scratch_like(layer.pre_activation);  // (N, F)
  Gemm through_down = input_gradient_gemm(layer.down, dy, dpre);
  through_down.epilogue.activation = layer.activation;
  through_down.epilogue.pre_activation = layer.pre_activation;
  gemm_pair(through_down, weight_gradient_gemm(layer.hidden, layer.down, dy));
  linear_backward(x, layer.up, dpre, dx);
}

// ---- The residual stream.

void DefaultOps::branch_norm_backward(In x, In gain, In stats, In dy, NormOptions options, Out dx, Out dgain, Out dbias,
                                      Out dbranch_bias) {
  if (dbranch_bias) column_sum(dx, dbranch_bias);
  norm_backward(x, gain, stats, dy, options, dx, dgain, dbias);
}

// Forward: y = a·x + b·z. A scale's gradient is the dot product of what it multiplied with dy.
void DefaultOps::axpby_backward(Scale a, In x, Scale b, In z, Out dx, Out dz, Out da, Out db) {
  const In dy = dx;
  if (da) dot(dy, x, a.value, da);
  if (db) dot(dy, z, b.value, db);
  axpby({}, dz, b, dy, dz);  // dz += b·dy
  scale(a, dy, dx);          // dx = a·dy
}

// ---- A gated look-up. It is cheap, so the backward pass repeats it.

void DefaultOps::gated_embed(In ids, In table, In logits, double gain, Out y) {
  const Scratch looked_up = scratch_like(y);
  embed(ids, table, /*positions=*/{}, looked_up);
  gate(logits, gain, looked_up, y);
}

void DefaultOps::gated_embed_backward(In ids, In table, In logits, double gain, In dy, Out dlogits, Out dtable) {
  const Scratch looked_up = scratch_like(dy);
  const Scratch dlooked_up = scratch_like(dy);
  embed(ids, table, /*positions=*/{}, looked_up);
  fill(dlooked_up, 0);  // gate_backward adds to it
  gate_backward(logits, gain, looked_up, dy, dlogits, dlooked_up);
  if (dtable) embed_backward(ids, dlooked_up, dtable, /*dpositions=*/{});
}

// ---- QK-norm and RoPE.

void DefaultOps::qk_norm_rope(In x, In rotations, const QkNorm& qk_norm, Out y) {
  const int64_t D = rotations.cols;
  const NormOptions rms_norm{.centre = false, .epsilon = qk_norm.epsilon};
  const Scratch stats = scratch(x.rows, 2, precision().full);
  for (int64_t first = 0; first < x.cols; first += D) {  // each head
    norm(x.slice_cols(first, D), qk_norm.gains, /*bias=*/{}, rms_norm, y.slice_cols(first, D), stats);
  }
  rope(rotations, /*opposite=*/false, y);
  scale({qk_norm.scale}, y, y);
}

// The three stages in reverse. The norm's statistics are cheap, so they are computed again.
void DefaultOps::qk_norm_rope_backward(In x, In rotations, const QkNorm& qk_norm, Out dx) {
  const int64_t D = rotations.cols;
  const NormOptions rms_norm{.centre = false, .epsilon = qk_norm.epsilon};
  const Scratch stats = scratch(x.rows, 2, precision().full);
  const Scratch dnormed = scratch(x.rows, D, x.dtype);
  rope(rotations, /*opposite=*/true, dx);
  for (int64_t first = 0; first < x.cols; first += D) {
    const In x_head = x.slice_cols(first, D);
    const Out dx_head = dx.slice_cols(first, D);
    norm(x_head, /*gain=*/{}, /*bias=*/{}, rms_norm, /*y=*/dnormed, stats);  // for the statistics alone
    scale({qk_norm.scale}, dx_head, dnormed);
    fill(dx_head, 0);  // norm_backward adds to it
    norm_backward(x_head, qk_norm.gains, stats, dnormed, rms_norm, dx_head, qk_norm.dgains, /*dbias=*/{});
  }
}

// ---- Attention, one head at a time, with its whole (T, T) matrix of weights in memory.

namespace {

// Picks one head of one sequence: (T, D) out of (B·T, heads·D).
struct HeadOf {
  int64_t sequences, D;
  int64_t sequence, head;

  template <class Void>
  Tensor<Void> operator()(Tensor<Void> x) const {
    const int64_t T = x.rows / sequences;
    return x.slice_rows(sequence * T, T).slice_cols(head * D, D);
  }
};

}  // namespace

// p = causal_softmax(q·kᵀ / sqrt(D)), which is (Q, K). It is left in `scores` in full precision, and in `p` in the type
// that a GEMM reads. Dividing by sqrt(D) keeps the scores' variance near 1, whatever the size of a head.
void DefaultOps::attention_weights(In q, In k, int64_t window, Out scores, Out p) {
  matmul({.a = q, .b = k, .c = scores, .transpose_b = true, .alpha = 1 / std::sqrt(q.cols)});
  causal_softmax(scores, window);
  copy(scores, p);
}

// `saved` is where a tuned backend keeps each row's log-sum-exp. This version computes p again instead.
void DefaultOps::attention(In q, In k, In v, AttentionOptions options, Out y, Out /*saved*/) {
  const int64_t Q = q.rows / options.sequences;
  const int64_t K = k.rows / options.sequences;
  const int64_t D = q.cols / options.heads;
  const int64_t group = q.cols / k.cols;  // heads that share one of k and v
  const Scratch scores = scratch(Q, K, precision().full);
  const Scratch p = scratch(Q, K, q.dtype);
  for (int64_t b = 0; b < options.sequences; ++b) {
    for (int64_t h = 0; h < options.heads; ++h) {
      const HeadOf head{options.sequences, D, b, h};
      const HeadOf kv_head{options.sequences, D, b, h / group};
      attention_weights(head(q), kv_head(k), options.window, scores, p);
      matmul({.a = p, .b = kv_head(v), .c = head(y)});  // each query's output is a weighted mean of the values
    }
  }
}

// y = p·v gives dv = pᵀ·dy and dp = dy·vᵀ. The softmax turns dp into ds.
// s = q·kᵀ / sqrt(D) then gives dq = ds·k / sqrt(D) and dk = dsᵀ·q / sqrt(D).
// A head of k and v is used by each head of its group, so its gradients are the sums of theirs.
void DefaultOps::attention_backward(In q, In k, In v, In /*y*/, In /*saved*/, In dy, AttentionOptions options, Out dq,
                                    Out dk, Out dv) {
  const int64_t T = q.rows / options.sequences;
  const int64_t D = q.cols / options.heads;
  const int64_t group = q.cols / k.cols;
  const double alpha = 1 / std::sqrt(D);
  const Scratch p = scratch(T, T, precision().full);
  const Scratch ds = scratch(T, T, precision().full);
  const Scratch operand = scratch(T, T, q.dtype);  // p, and later ds, in the type that a GEMM reads
  const Scratch dk_sum = scratch(T, D, precision().full);
  const Scratch dv_sum = scratch(T, D, precision().full);
  for (int64_t b = 0; b < options.sequences; ++b) {
    for (int64_t h = 0; h < options.heads; ++h) {
      const HeadOf head{options.sequences, D, b, h};
      const HeadOf kv_head{options.sequences, D, b, h / group};
      const bool follows = h % group > 0;                                  // another head of its group
      attention_weights(head(q), kv_head(k), options.window, p, operand);  // the forward pass did not keep them
      matmul({.a = operand, .b = head(dy), .c = dv_sum, .transpose_a = true, .accumulate = follows});
      matmul({.a = head(dy), .b = kv_head(v), .c = ds, .transpose_b = true});  // dp
      causal_softmax_backward(p, ds);
      copy(ds, operand);
      matmul({.a = operand, .b = kv_head(k), .c = head(dq), .alpha = alpha});
      matmul({.a = operand, .b = head(q), .c = dk_sum, .transpose_a = true, .accumulate = follows, .alpha = alpha});
      if (h % group < group - 1) continue;
      copy(dk_sum, kv_head(dk));
      copy(dv_sum, kv_head(dv));
    }
  }
}

// ---- The head.

// The logits (N, V) would be the step's largest tensor by far, so they exist only a chunk of rows at a time. That is
// why this one op goes both forward and backward: a chunk's logits are gone before the next is made.
void DefaultOps::head_loss(In x, const LinearWeights& head, In targets, LossOptions options, Out loss, Out dx) {
  const int64_t V = head.w.rows;
  const int64_t gap = V % 1024 == 0 ? 64 : 0;  // rows a large power of two apart would share a cache's few sets
  for (int64_t first = 0; first < x.rows; first += chunks().head_rows) {
    const int64_t rows = std::min(chunks().head_rows, x.rows - first);
    const auto chunk = [&](auto tensor) { return tensor.slice_rows(first, rows); };
    const Scratch room = scratch(rows, V + gap, x.dtype);
    head_chunk_loss(chunk(x), head, chunk(targets), options, /*logits=*/room.slice_cols(0, V), chunk(loss), chunk(dx));
  }
}

void DefaultOps::head_chunk_loss(In x, const LinearWeights& head, In targets, LossOptions options, Out logits, Out loss,
                                 Out dx) {
  gemm(forward_gemm(x, head, logits));
  cross_entropy(logits, targets, options, loss);
  const In dlogits = logits;  // cross_entropy has overwritten them
  if (dx) head_backward(x, head, options, dlogits, dx);
}

void DefaultOps::head_backward(In x, const LinearWeights& head, LossOptions options, In dlogits, Out dx) {
  if (!head.dw || head.dw.rows == head.w.rows) return linear_backward(x, head, dlogits, dx);
  linear_backward(x, {.w = head.w}, dlogits, dx);
  gemm(weight_gradient_gemm(x, head, dlogits.slice_cols(options.first_trained, head.dw.rows)));
}

// ---- Muon.

// Muon steps along the momentum with all its singular values set to about 1, so that no direction dominates.
void DefaultOps::muon(UpdateInputs update, std::span<const ParameterState> matrices) {
  for (int64_t first = 0; first < std::ssize(matrices); first += chunks().muon_matrices) {
    const int64_t count = std::min(chunks().muon_matrices, std::ssize(matrices) - first);
    const std::span<const ParameterState> batch = matrices.subspan(first, count);
    const int64_t rows = batch[0].weights.rows;
    const Scratch x = scratch(count * rows, batch[0].weights.cols, precision().activations);
    for (int64_t i = 0; i < count; ++i) muon_direction(update, batch[i], x.slice_rows(i * rows, rows));
    orthogonalise(x, count);
    for (int64_t i = 0; i < count; ++i) muon_apply(update, x.slice_rows(i * rows, rows), batch[i]);
  }
}

// A Newton-Schulz iteration. With the Gram matrix G = X·Xᵀ, the step X ← a·X + (b·G + c·G²)·X keeps the singular
// vectors and maps each singular value s to a·s + b·s³ + c·s⁵. Five such polynomials (Polar Express: Amsel and others,
// 2025) take s in (0, 1] close to 1. A tall X uses the mirror image, with G = Xᵀ·X, so that G is the smaller square.
void DefaultOps::orthogonalise(Out x, int64_t count) {
  const int64_t rows = x.rows / count;
  const int64_t side = std::min(rows, x.cols);
  const bool tall = rows > x.cols;
  const Scratch gram = scratch(count * side, side, x.dtype);
  const Scratch factor = scratch_like(gram);  // b·G + c·G²
  const Scratch other = scratch_like(x);
  Out now = x;
  Out next = other;
  for (const auto& [a, b, c] : kPolynomials) {
    matmul(
        {.a = now, .b = now, .c = gram, .transpose_a = tall, .transpose_b = !tall, .batch = count, .symmetric = true});
    scale({b}, gram, factor);
    matmul({.a = gram, .b = gram, .c = factor, .accumulate = true, .alpha = c, .batch = count, .symmetric = true});
    scale({a}, now, next);
    if (tall) {
      matmul({.a = now, .b = factor, .c = next, .accumulate = true, .batch = count});
    } else {
      matmul({.a = factor, .b = now, .c = next, .accumulate = true, .batch = count});
    }
    std::swap(now, next);
  }
  copy(now, x);
}

}  // namespace handspun
