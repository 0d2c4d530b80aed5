// The table of kernels. The same source is built once for each instruction set, and each build exports one table.
//
// A kernel works on one thread, on the piece of an op that it is handed; the backend cuts the pieces. Unless a comment
// says more, it does to its fp32 tensors what the op of the same name does in model/ops/ops.h.
#pragma once

#include "model/ops/gemm.h"
#include "model/ops/int8.h"

namespace handspun {

struct Range {
  int64_t begin, end;
};

// In every build, the pieces of a GEMM start at multiples of these rows and columns of c.
constexpr int64_t kStripRows = 48;
constexpr int64_t kWidestPanel = 64;

// A GEMM kernel's workspace starts with room for two strips of a, each padded by 16 terms. A packed block of b follows.
// `static` gives each build a copy of its own (see simd.h).
static constexpr int64_t strip_room(int64_t depth) { return 2 * (depth + 16) * kStripRows; }

// The most rows and columns of c in a piece of a GEMV. With more rows, packing saves more than it costs.
constexpr int64_t kMaxGemvRows = 16;
constexpr int64_t kMaxGemvCols = 512;

// The inputs that meet one block of int8 weights, rounded.
struct Int16Block {
  int16_t numbers[kInt8Block];
  float scale;
};

// AMX takes sums of a multiple of this many terms.
constexpr int64_t kAmxTerms = 32;

// Attention works on this many queries and keys at a time, and its pieces start at multiples of them.
constexpr int64_t kQueryTile = 64;
constexpr int64_t kKeyTile = 96;

// One head of one sequence.
struct AttentionHead {
  In q;     // (Q, D)
  In k, v;  // (K, D)
  int64_t window;
  bool bf16;  // its GEMMs may round their operands

  const AttentionHead* next = nullptr;  // to prefetch, if set: the head that this thread will most likely take next
};

// What else its backward pass reads and writes. dq may be absent, or else dk and dv.
struct HeadBackward {
  In y, dy;        // (Q, D)
  In log_sum_exp;  // (1, Q), from the forward pass
  Out dq;          // (Q, D)
  Out dk, dv;      // (K, D)

  bool adds_to_dk_dv = false;  // they hold the sums of earlier heads that share k and v

  const HeadBackward* next = nullptr;  // is set along with the head's
};

// One optimizer step's hyperparameters, with the clipping worked out.
struct UpdateScalars {
  float learning_rate;
  float weight_decay;
  float clip_factor;  // multiplies each gradient
  float one_minus_beta1;
  float one_minus_beta2;
  float epsilon;
  float correction1;  // 1 - beta1^step
  float correction2;  // 1 - beta2^step
};

// Of some values, before and after rounding.
struct NonzeroCounts {
  float before, after;
};

// Each file of kernels ends with a function that fills in its part.
struct Kernels {
  // gemm.h. These take one GEMM, not a batch, and compute some rows and columns of c. b may be narrow.
  void (*gemm_plain)(const Gemm& gemm, Range rows);  // no epilogue
  // This one does all of the epilogue but pre_activation, and takes a residual only if it does not accumulate. Of a
  // symmetric c it may leave out what lies above the diagonal. The sum over k is taken `depth` terms at a time.
  // `workspace` holds strip_room(depth) + depth × (cols rounded up to kWidestPanel) floats.
  using BlockedGemm = void (*)(const Gemm& gemm, Range rows, Range cols, int64_t depth, float* workspace);
  BlockedGemm gemm;
  void (*mirror)(Out c, Range rows);     // copies these rows' part below the diagonal to above it
  double (*peak_flops)(int64_t rounds);  // works in registers alone, and returns how many FLOPs it did

  // gemm_bf16.h. The same with operands rounded to bf16. The avx512 build of these two needs AVX-512 BF16; the others
  // imitate it.
  BlockedGemm gemm_bf16;
  double (*peak_flops_bf16)(int64_t rounds);
  int bf16_terms_per_float;  // of the workspace

  // gemm_amx.h. As gemm_bf16, where K and `depth` are multiples of kAmxTerms. Each is null in a build that lacks it.
  BlockedGemm gemm_amx, gemm_amx_stand_in;
  double (*peak_flops_amx)(int64_t rounds);

  // fp8.h. The first returns the bits of a float. The second writes x rounded, and that again transposed.
  uint32_t (*largest_magnitude_bits)(In x);
  NonzeroCounts (*round_as_fp8)(In x, const Fp8Limits& limits, float scale, Out y, Out y_transposed);

  // gemv.h. Like `gemm`, for a·bᵀ, up to kMaxGemvRows × kMaxGemvCols.
  void (*gemv)(const Gemm& gemm, Range cols);

  // gemv_int16.h. The same for an int8 b, once a has been rounded into blocks, row after row. The second may be null.
  void (*round_to_int16)(In a, Int16Block* blocks);
  void (*gemv_int16)(const Gemm& gemm, const Int16Block* a, Range cols);

  // weights.h. x, y and the tables have any of the three types. y (1, C) = table[id] + positions[position].
  void (*convert)(In x, Out y);
  void (*embed)(In table, int64_t id, In positions, int64_t position, Out y);

  // attention.h and attention_backward.h. Each needs attention_workspace(K, D, bf16) floats.
  int64_t (*attention_workspace)(int64_t K, int64_t D, bool bf16);
  void (*attention)(const AttentionHead& head, Range queries, Out y, Out log_sum_exp, float* workspace);
  void (*attention_backward)(const AttentionHead& head, const HeadBackward& backward, Range queries, Range keys,
                             float* workspace);

  // attention_one_query.h. The first takes q (1, H·D) and a run of rows of their k and v. It writes y (1, H·D) and
  // log_sum_exps (1, H), and needs H floats for each key. The second takes one head's columns of those, with a row and
  // a float of workspace for each run.
  void (*attend_to_run)(In q, In k, In v, Out y, Out log_sum_exps, float* workspace);
  void (*join_runs)(In y_of_runs, In log_sum_exps, Out y, float* workspace);

  // softmax.h. Row 0 of `scores` is the query at `position`.
  void (*causal_softmax)(Out scores, int64_t position, int64_t window);
  void (*causal_softmax_backward)(In p, Out dscores);
  void (*cross_entropy)(Out logits, In targets, LossOptions options, Out loss);

  // sampling.h
  int32_t (*draw_token)(In logits, float temperature, double uniform);

  // norm.h. `partial_sums` (1, 2C) gets these rows' dgain and dbias. Row 0 of x takes row `position` of the rotations.
  void (*norm)(In x, In gain, In bias, NormOptions options, Out y, Out stats);
  void (*norm_backward)(In x, In gain, In stats, In dy, NormOptions options, Out dx, Out partial_sums);
  void (*rope)(In rotations, int64_t position, bool opposite, Out x);
  void (*qk_norm_rope)(In x, In rotations, int64_t position, const QkNorm& qk_norm, Out y);
  void (*qk_norm_rope_backward)(In x, In rotations, int64_t position, const QkNorm& qk_norm,
                                Out dx);  // dgains is overwritten

  // pointwise.h. Row 0 of dropout's x is token `first_token` of the batch.
  void (*fill)(Out x, float value);
  void (*axpby)(float a, In x, float b, In z, Out y);
  void (*column_sum)(In x, Out sum);
  double (*dot)(In a, In b);
  void (*activate)(Activation f, In x, Out y);
  void (*activate_backward)(Activation f, In x, Out dx);
  void (*swiglu)(In x, Out y);
  void (*swiglu_backward)(In x, In dy, Out dx);
  void (*gate)(In logits, float gain, In x, Out y);
  void (*gate_backward)(In logits, float gain, In x, In dy, Out dlogits, Out dx);
  void (*dropout)(In keys, Dropout options, int64_t T, int64_t first_token, Out x);

  // optimizer.h. `squares` and `factors` are (rows, 1) or (1, cols): one number for each row of x, or for each column.
  void (*adamw)(const UpdateScalars& update, const ParameterState& piece);
  void (*nesterov)(const UpdateScalars& update, Out gradient, Out momentum, Out x);
  void (*line_squares)(In x, bool by_row, Out squares);
  void (*cautious_step)(const UpdateScalars& update, In x, bool by_row, In factors, Out weights);
};

namespace avx512 {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace portable {
extern const Kernels kKernels;
}

}  // namespace handspun
