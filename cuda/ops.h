// The ops on a CUDA card. Each takes its scratch, chooses a tuned variant or the plain form, and queues kernels: it
// returns before they have run. Each is defined beside its kernels, in the file named below.
//
// No kernel uses atomics, and every sum is added up in an order that the shapes fix, so runs repeat exactly.
#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <set>
#include <utility>

#include "cuda/variants.h"
#include "model/ops/definitions.h"

namespace handspun::cuda {

struct Engine;

cudaStream_t stream_of(const GemmStream& on);  // for the kernels' files, which do not see its definition

class CudaOps : public DefaultOps {
 public:
  // With no engine, only dry runs work.
  CudaOps(Memory& memory, DType activations, Engine* engine, Variants variants);
  ~CudaOps() override;

  Variants variants;

  // M, N and K of the fp8 GEMMs so far, and of those among them that had to run in bf16.
  using Shape = std::array<int64_t, 3>;
  std::set<Shape> fp8_shapes, widened_shapes;

  // kernels/arithmetic.cu
  void fill(Out x, double value) override;
  void copy(In x, Out y) override;
  void add(In x, Out y) override;
  void axpby(Scale a, In x, Scale b, In z, Out y) override;
  void axpby_backward(Scale a, In x, Scale b, In z, Out dx, Out dz, Out da, Out db) override;
  void column_sum(In x, Out sum) override;
  void dot(In a, In b, double alpha, Out sum) override;

  // gemm.cpp
  void matmul(const Gemm& gemm) override;
  void gemm(const Gemm& gemm) override;
  void gemm_pair(const Gemm& dx, const Gemm& dw) override;

  // kernels/fp8.cu
  void to_fp8(In x, const Fp8Matrix& y) override;
  void norm_to_fp8(In x, In gain, In bias, NormOptions options, const Fp8Matrix& y, Out stats) override;
  void activate_to_fp8(Activation f, In x, const Fp8Matrix& y) override;
  void swiglu_to_fp8(In x, const Fp8Matrix& y) override;
  void gradient_to_fp8(In dy, const Fp8Matrix& rounded, Out dbias) override;
  void activate_backward_to_fp8(Activation f, In x, Out dy, const Fp8Matrix& dx, Out dbias) override;
  void swiglu_backward_to_fp8(In x, In dy, const Fp8Matrix& dx) override;

  // kernels/embed.cu
  void embed(In ids, In table, In positions, Out y) override;
  void embed_backward(In ids, In dy, Out dtable, Out dpositions) override;

  // kernels/norm.cu
  void norm(In x, In gain, In bias, NormOptions options, Out y, Out stats) override;
  void norm_backward(In x, In gain, In stats, In dy, NormOptions options, Out dx, Out dgain, Out dbias) override;
  void branch_norm_backward(In x, In gain, In stats, In dy, NormOptions options, Out dx, Out dgain, Out dbias,
                            Out dbranch_bias) override;

  // kernels/pointwise.cu
  void activate(Activation f, In x, Out y) override;
  void activate_backward(Activation f, In x, Out dx) override;
  void swiglu(In x, Out y) override;
  void swiglu_backward(In x, In dy, Out dx) override;
  void mlp_backward(In x, const MlpLayer& layer, In dy, Out dx) override;
  void gate(In logits, double gain, In x, Out y) override;
  void gate_backward(In logits, double gain, In x, In dy, Out dlogits, Out dx) override;
  void gated_embed(In ids, In table, In logits, double gain, Out y) override;
  void gated_embed_backward(In ids, In table, In logits, double gain, In dy, Out dlogits, Out dtable) override;
  void dropout(In keys, Dropout options, Out x) override;

  // kernels/rope.cu
  void rope(In rotations, bool opposite, Out x) override;
  void qk_norm_rope(In x, In rotations, const QkNorm& qk_norm, Out y) override;
  void qk_norm_rope_backward(In x, In rotations, const QkNorm& qk_norm, Out dx) override;

  // kernels/softmax.cu
  void causal_softmax(Out scores, int64_t window) override;
  void causal_softmax_backward(In p, Out dscores) override;
  void cross_entropy(Out logits, In targets, LossOptions options, Out loss) override;
  void head_chunk_loss(In x, const LinearWeights& head, In targets, LossOptions options, Out logits, Out loss,
                       Out dx) override;

  // kernels/attention.cu
  void attention(In q, In k, In v, AttentionOptions options, Out y, Out saved) override;
  void attention_backward(In q, In k, In v, In y, In saved, In dy, AttentionOptions options, Out dq, Out dk,
                          Out dv) override;

  // kernels/optimizer.cu
  void adamw(UpdateInputs update, ParameterState piece) override;
  void muon_direction(UpdateInputs update, ParameterState matrix, Out x) override;
  void muon_apply(UpdateInputs update, In x, ParameterState matrix) override;

  // kernels/sampling.cu
  void cached_attention(In q, In k, In v, In position, KvCache cache, AttentionOptions options, Out y) override;
  void pick_token(In logits, PickOptions options, Out cursor) override;

  // ---- For launchers.

  // Runs `launch`, which launches kernels, unless this is a dry run. Errors and profilers know them by `name`.
  template <class Launch>
  void queue(const char* name, Launch launch) {
    if (dry_run()) return;
    const ProfilerRange range(name);
    launch();
    check_launch(name);
  }

  // These three are for use inside queue().
  Engine& engine() const;
  cudaStream_t stream() const;  // the queue on which kernels run, one after another
  // Does the GEMM with as much of its epilogue as a variant can fuse, and returns the steps that are left.
  Epilogue launch_gemm(const Gemm& gemm, const GemmStream& on);

  using DefaultOps::apply_epilogue;
  using DefaultOps::head_backward;

 private:
  // Names a stretch of launches in Nsight. It costs a few nanoseconds when no profiler listens.
  struct ProfilerRange {
    explicit ProfilerRange(const char* name);
    ~ProfilerRange();
  };

  static void check_launch(const char* name);
  void launch_matmul(const Gemm& gemm, const GemmStream& on);

  // fp8_gemm.cpp
  void gemm_in_fp8(const Gemm& gemm);
  void gemm_pair_in_fp8(const Gemm& dx, const Gemm& dw);
  std::optional<Epilogue> launch_fp8_gemm(const Gemm& gemm, const GemmStream& on);
  void finish_fp8_gemm(Gemm gemm, const std::optional<Epilogue>& rest);

  Engine* engine_;
  bool warned_of_plain_matmul_ = false;
};

}  // namespace handspun::cuda
