#include "cuda/self_check_cases.h"

#include "cuda/ops.h"

namespace handspun::cuda {
namespace {

using trial::Trial;

// Rows, inputs and outputs. They differ, so that a swap shows, and none fills a tile.
constexpr int64_t N = 19, I = 40, O = 24;

// Uniform in [low, 1), in the activations' type or in full precision.
Out input(Trial& t, int64_t rows, int64_t cols, double low = -1) {
  return t.unchecked(rows, cols, t.act, trial::uniform(low, 1));
}
Out full_input(Trial& t, int64_t rows, int64_t cols, double low = -1) {
  return t.unchecked(rows, cols, t.full, trial::uniform(low, 1));
}

// The same, for a tensor that the ops write. It starts random, so a part that is left unwritten shows.
Out result(Trial& t, int64_t rows, int64_t cols) {
  return t.updated("result", rows, cols, t.act, {}, trial::uniform(-1, 1));
}
Out full_result(Trial& t, int64_t rows, int64_t cols, double low = -1) {
  return t.updated("result", rows, cols, t.full, {}, trial::uniform(low, 1));
}

LinearWeights trained_layer(Trial& t, int64_t inputs, int64_t outputs) {
  return {.w = input(t, outputs, inputs), .dw = full_result(t, outputs, inputs), .dbias = full_result(t, 1, outputs)};
}

ParameterState trained_matrix(Trial& t, int64_t rows, int64_t cols, Out variance) {
  return {.weights = full_result(t, rows, cols),
          .rounded = result(t, rows, cols),
          .gradient = full_result(t, rows, cols),
          .momentum = full_result(t, rows, cols),
          .variance = variance};
}

void mlp_backward(Trial& t, int64_t rows, int64_t C, int64_t F) {
  Variants& variants = dynamic_cast<CudaOps&>(t.ops).variants;
  variants = variants.with_plain(kEpilogue);  // or a GEMM might take the activation away from the variant under test
  const MlpLayer layer{.up = trained_layer(t, C, F),
                       .down = trained_layer(t, F, C),
                       .activation = Activation::gelu,
                       .pre_activation = input(t, rows, F),
                       .hidden = input(t, rows, F)};
  t.ops.mlp_backward(input(t, rows, C), layer, input(t, rows, C), result(t, rows, C));
}

Fp8Matrix room_in_fp8(Trial& t, Fp8Format format, int64_t rows, int64_t cols) {
  Memory& memory = t.ops.memory();
  return {.format = format,
          .straight = memory.allocate("straight", rows, round_up(cols, kFp8Run), DType::fp8),
          .transposed = memory.allocate("transposed", cols, round_up(rows, kFp8Run), DType::fp8),
          .status = t.unchecked(1, kFp8StatusCount, t.full, trial::constant(0))};
}

Fp8Matrix input_in_fp8(Trial& t, Fp8Format format, int64_t rows, int64_t cols) {
  const Fp8Matrix rounded = room_in_fp8(t, format, rows, cols);
  t.ops.to_fp8(input(t, rows, cols), rounded);
  return rounded;
}

// Bytes cannot be compared, so both forms of x go through a GEMM.
void use_both_forms(Trial& t, const Fp8Matrix& x) {
  for (const In form : {x.straight, x.transposed}) {
    const Fp8Matrix other = input_in_fp8(t, Fp8Format::e4m3, kFp8Run, form.cols);
    t.ops.matmul(fp8_gemm(x, form, other, other.straight, result(t, form.rows, kFp8Run)));
  }
}

}  // namespace

void try_matmul(Trial& t) {
  t.ops.matmul({.a = input(t, N, I), .b = input(t, O, I), .c = result(t, N, O), .transpose_b = true});
  t.ops.matmul({.a = input(t, 2 * N, O), .b = input(t, 2 * O, I), .c = result(t, 2 * N, I), .alpha = 0.5, .batch = 2});
  t.ops.matmul(
      {.a = input(t, N, O), .b = input(t, N, I), .c = full_result(t, O, I), .transpose_a = true, .accumulate = true});
}

void try_arithmetic(Trial& t) {
  const In x = input(t, N, I);
  const In z = input(t, N, I);
  t.ops.fill(result(t, N, I), 0.5);
  t.ops.copy(x, full_result(t, N, I));
  t.ops.add(x, result(t, N, I));
  t.ops.axpby({.value = 2}, x, {.value = 3, .learned = full_input(t, 1, 1)}, z, result(t, N, I));
  t.ops.column_sum(x, full_result(t, 1, I));
  t.ops.dot(x, x, 1, full_result(t, 1, 1));
}

void try_embed(Trial& t) {
  constexpr int64_t B = 14, C = 8;  // two tiles for the sort to merge
  constexpr int64_t V = 3;          // so few that every id fills several pieces
  const In ids = t.random_ids(B * N, V);
  t.ops.embed(ids, input(t, V, C), input(t, N, C), result(t, B * N, C));
  t.ops.embed_backward(ids, input(t, B * N, C), full_result(t, V, C), full_result(t, N, C));
}

void try_norm(Trial& t) {
  constexpr int64_t C = 264;  // one pack more than a warp takes at once
  const In x = input(t, N, C, /*low=*/0);
  const In gain = input(t, 1, C);
  const Out stats = full_result(t, N, 2);
  t.ops.norm(x, gain, input(t, 1, C), {}, result(t, N, C), stats);
  t.ops.branch_norm_backward(x, gain, stats, input(t, N, C), {}, result(t, N, C), full_result(t, 1, C),
                             full_result(t, 1, C), full_result(t, 1, C));
}

void try_pointwise(Trial& t) {
  const In x = input(t, N, O);
  const In logits = input(t, N, 3);
  for (const Activation f : trial::kActivations) {
    t.ops.activate(f, x, result(t, N, O));
    t.ops.activate_backward(f, x, result(t, N, O));
  }
  t.ops.swiglu(input(t, N, 2 * O), result(t, N, O));
  t.ops.swiglu_backward(input(t, N, 2 * O), x, result(t, N, 2 * O));
  t.ops.rope(full_input(t, N, 8), /*opposite=*/false, result(t, N, O));
  t.ops.gate(logits, /*gain=*/3, x, result(t, N, O));
  t.ops.gate_backward(logits, /*gain=*/3, x, input(t, N, O), result(t, N, 3), result(t, N, O));
  t.ops.dropout(t.random_ids(1, 1000), {.rate = 0.25}, result(t, N, O));
}

void try_cross_entropy(Trial& t) {
  constexpr int64_t kRows = 3, V = 257, kPaddedV = 320;
  for (const double cap : {0.0, 1.5}) {
    t.ops.cross_entropy(result(t, kRows, kPaddedV), t.random_ids(kRows, V), {.vocab = V, .cap = cap},
                        full_result(t, kRows, 1));
  }
}

void try_optimizer(Trial& t) {
  const UpdateInputs update{.hyperparameters = full_input(t, 1, kHyperparameterCount, /*low=*/0.1),
                            .norm_squared = full_input(t, 1, 1, /*low=*/0.5)};
  t.ops.adamw(update, trained_matrix(t, O, I, full_result(t, O, I, /*low=*/0)));
  for (const auto& [rows, cols] : {std::pair(O, I), std::pair(I, O)}) {  // wide, then tall
    const ParameterState matrix = trained_matrix(t, rows, cols, full_result(t, 1, I, /*low=*/0));
    t.ops.muon_direction(update, matrix, result(t, rows, cols));
    t.ops.muon_apply(update, input(t, rows, cols), matrix);
  }
}

void try_linear(Trial& t) {
  t.ops.linear(input(t, N, I), {.w = input(t, O, I), .bias = input(t, 1, O)}, input(t, N, O), result(t, N, O));
}

void try_mlp(Trial& t) {
  const MlpLayer layer{.up = {.w = input(t, O, I), .bias = input(t, 1, O)},
                       .down = {.w = input(t, I, O)},
                       .activation = Activation::gelu,
                       .pre_activation = result(t, N, O),
                       .hidden = result(t, N, O)};
  t.ops.mlp(input(t, N, I), layer, /*residual=*/{}, result(t, N, I));
}

void try_gelu_backward(Trial& t) {
  const Epilogue epilogue{.activation = Activation::gelu, .pre_activation = input(t, N, I)};
  t.ops.gemm({.a = input(t, N, O), .b = input(t, O, I), .c = result(t, N, I), .epilogue = epilogue});
}

void try_linear_backward(Trial& t) {
  t.ops.linear_backward(input(t, N, I), trained_layer(t, I, O), input(t, N, O), result(t, N, I));
}

// Both layers are square, so cuBLASLt has only two shapes to plan.
void try_mlp_backward(Trial& t) { mlp_backward(t, N, /*C=*/O, /*F=*/O); }

// Hopper's GEMM needs more: rows for both blocks of a pair, a second tile across, and a sum that refills a stage.
constexpr int64_t kManyRows = 136, kManyInputs = 328, kManyOutputs = 200;

void try_large_activation(Trial& t) {
  const Epilogue epilogue{.bias = input(t, 1, kManyOutputs), .activated = result(t, kManyRows, kManyOutputs)};
  t.ops.gemm({.a = input(t, kManyRows, kManyInputs),
              .b = input(t, kManyOutputs, kManyInputs),
              .c = result(t, kManyRows, kManyOutputs),
              .transpose_b = true,
              .epilogue = epilogue});
}

void try_large_mlp_backward(Trial& t) { mlp_backward(t, kManyRows, /*C=*/I, /*F=*/kManyOutputs); }

void try_head_loss(Trial& t) {
  constexpr int64_t V = kManyOutputs - 3;
  const LinearWeights head{.w = input(t, kManyOutputs, O), .dw = full_result(t, kManyOutputs, O)};
  t.ops.head_loss(input(t, kManyRows, O), head, t.random_ids(kManyRows, V), {.vocab = V}, full_result(t, kManyRows, 1),
                  result(t, kManyRows, O));
}

void try_axpby_backward(Trial& t) {
  const Scale a{.value = 2, .learned = full_input(t, 1, 1)};
  const Scale b{.value = 3, .learned = full_input(t, 1, 1)};
  const Out dscales = full_result(t, 1, 2);
  t.ops.axpby_backward(a, input(t, N, I), b, input(t, N, I), result(t, N, I), result(t, N, I), dscales.slice_cols(0, 1),
                       dscales.slice_cols(1, 1));
}

void try_gated_embed(Trial& t) {
  constexpr int64_t V = 7;
  const In ids = t.random_ids(N, V);
  const In table = input(t, V, O);
  const In logits = input(t, N, 3);
  t.ops.gated_embed(ids, table, logits, /*gain=*/3, result(t, N, O));
  t.ops.gated_embed_backward(ids, table, logits, /*gain=*/3, input(t, N, O), result(t, N, 3), full_result(t, V, O));
}

void try_qk_norm_rope(Trial& t) {
  constexpr int64_t T = 3, H = 2, D = 64;
  const In x = input(t, T, H * D);
  const In rotations = full_input(t, T, D);
  const QkNorm plain{.epsilon = 1e-6, .scale = 1.2};
  const QkNorm learned{.epsilon = 1e-6, .gains = input(t, 1, D), .dgains = full_result(t, 1, D)};
  for (const QkNorm& qk_norm : {plain, learned}) {
    t.ops.qk_norm_rope(x, rotations, qk_norm, result(t, T, H * D));
    t.ops.qk_norm_rope_backward(x, rotations, qk_norm, result(t, T, H * D));
  }
}

// The first conversion guesses its scale wrongly, and the second rightly.
void try_to_fp8(Trial& t) {
  for (const Fp8Format format : {Fp8Format::e4m3, Fp8Format::e5m2}) {
    const Fp8Matrix x = input_in_fp8(t, format, N, I);
    use_both_forms(t, x);
    t.ops.to_fp8(input(t, N, I), x);
    use_both_forms(t, x);
  }
}

// Each mode that a linear layer uses, at widths that cuBLASLt takes.
void try_fp8_matmul(Trial& t) {
  constexpr int64_t kInputs = 48, kOutputs = 32;
  const Fp8Matrix x = input_in_fp8(t, Fp8Format::e4m3, N, kInputs);
  const Fp8Matrix w = input_in_fp8(t, Fp8Format::e4m3, kOutputs, kInputs);
  const Fp8Matrix dy = input_in_fp8(t, Fp8Format::e5m2, N, kOutputs);
  for (const In bias : {Out{}, input(t, 1, kOutputs)}) {
    for (const In residual : {Out{}, input(t, N, kOutputs)}) {
      Gemm forward = fp8_gemm(x, x.straight, w, w.straight, result(t, N, kOutputs));
      forward.epilogue = {.bias = bias, .residual = residual};
      t.ops.gemm(forward);
    }
  }
  Gemm dw = fp8_gemm(dy, dy.transposed, x, x.transposed, full_result(t, kOutputs, kInputs));
  dw.accumulate = true;
  t.ops.gemm_pair(fp8_gemm(dy, dy.straight, w, w.transposed, result(t, N, kInputs)), dw);
}

void try_fused_fp8(Trial& t) {
  const In x = input(t, N, O);
  const In pairs = input(t, N, 2 * O);
  const Fp8Matrix y = room_in_fp8(t, Fp8Format::e4m3, N, O);
  const Fp8Matrix dx = room_in_fp8(t, Fp8Format::e5m2, N, O);
  const Fp8Matrix dpairs = room_in_fp8(t, Fp8Format::e5m2, N, 2 * O);
  t.ops.norm_to_fp8(x, input(t, 1, O), input(t, 1, O), {}, y, full_result(t, N, 2));
  use_both_forms(t, y);
  for (const Activation f : trial::kActivations) {
    t.ops.activate_to_fp8(f, x, y);
    use_both_forms(t, y);
    t.ops.activate_backward_to_fp8(f, x, input(t, N, O), dx, full_result(t, 1, O));
    use_both_forms(t, dx);
  }
  t.ops.swiglu_to_fp8(pairs, y);
  use_both_forms(t, y);
  t.ops.swiglu_backward_to_fp8(pairs, x, dpairs);
  use_both_forms(t, dpairs);
  t.ops.gradient_to_fp8(x, dx, full_result(t, 1, O));
}

// Long enough for a second block, or for a second and a third tile of the larger head.
void try_attention(Trial& t) {
  struct Shape {
    int64_t T, D, window;
    int64_t heads;  // they share one of k and v
  };
  for (const auto& [T, D, window, heads] :
       {Shape{.T = 67, .D = 64, .window = 0, .heads = 1}, Shape{.T = 35, .D = 128, .window = 20, .heads = 2}}) {
    const In q = input(t, T, heads * D), k = input(t, T, D), v = input(t, T, D), dy = input(t, T, heads * D);
    const Out y = result(t, T, heads * D), dq = result(t, T, heads * D), dk = result(t, T, D), dv = result(t, T, D);
    const Out saved = full_input(t, heads, T);  // not compared: each form keeps its own things there
    const AttentionOptions options{.heads = heads, .window = window};
    t.ops.attention(q, k, v, options, y, saved);
    t.ops.attention_backward(q, k, v, y, saved, dy, options, dq, dk, dv);
  }
}

}  // namespace handspun::cuda
