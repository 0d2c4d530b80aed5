// The base of every backend. A backend is correct once it has the primitives, and gets fast by overriding fused ops.
// An override that meets a shape it does not handle calls the definition here.
#pragma once

#include "model/ops/ops.h"

namespace handspun {

// dw += dyᵀ·x, and dbias += Σ dy.
Gemm weight_gradient_gemm(In x, const LinearWeights& weights, In dy);

class DefaultOps : public Ops {
 public:
  using Ops::Ops;

  void gemm(const Gemm& gemm) override;
  void gemm_pair(const Gemm& dx, const Gemm& dw) override;
  void linear(In x, const LinearWeights& weights, In residual, Out y) override;
  void linear_backward(In x, const LinearWeights& weights, In dy, Out dx) override;
  void mlp(In x, const MlpLayer& layer, In residual, Out y) override;
  void mlp_backward(In x, const MlpLayer& layer, In dy, Out dx) override;
  void branch_norm_backward(In x, In gain, In stats, In dy, NormOptions options, Out dx, Out dgain, Out dbias,
                            Out dbranch_bias) override;
  void axpby_backward(Scale a, In x, Scale b, In z, Out dx, Out dz, Out da, Out db) override;
  void gated_embed(In ids, In table, In logits, double gain, Out y) override;
  void gated_embed_backward(In ids, In table, In logits, double gain, In dy, Out dlogits, Out dtable) override;
  void qk_norm_rope(In x, In rotations, const QkNorm& qk_norm, Out y) override;
  void qk_norm_rope_backward(In x, In rotations, const QkNorm& qk_norm, Out dx) override;
  void attention(In q, In k, In v, AttentionOptions options, Out y, Out saved) override;
  void attention_backward(In q, In k, In v, In y, In saved, In dy, AttentionOptions options, Out dq, Out dk,
                          Out dv) override;
  void head_loss(In x, const LinearWeights& head, In targets, LossOptions options, Out loss, Out dx) override;
  void muon(UpdateInputs update, std::span<const ParameterState> matrices) override;

  // In fp8_definitions.cpp.
  void norm_to_fp8(In x, In gain, In bias, NormOptions options, const Fp8Matrix& y, Out stats) override;
  void activate_to_fp8(Activation f, In x, const Fp8Matrix& y) override;
  void swiglu_to_fp8(In x, const Fp8Matrix& y) override;
  void gradient_to_fp8(In dy, const Fp8Matrix& rounded, Out dbias) override;
  void activate_backward_to_fp8(Activation f, In x, Out dy, const Fp8Matrix& dx, Out dbias) override;
  void swiglu_backward_to_fp8(In x, In dy, const Fp8Matrix& dx) override;

  // In sampling.cpp. These two read their tensors from the host, so a backend with memory of its own must override
  // them.
  void cached_attention(In q, In k, In v, In position, KvCache cache, AttentionOptions options, Out y) override;
  void pick_token(In logits, PickOptions options, Out cursor) override;

 protected:
  // The epilogue as separate passes over a c that holds the product.
  void apply_epilogue(const Gemm& gemm);

  // head_loss() for one chunk of rows, with room for its logits; and the part of that which follows their gradient.
  virtual void head_chunk_loss(In x, const LinearWeights& head, In targets, LossOptions options, Out logits, Out loss,
                               Out dx);
  void head_backward(In x, const LinearWeights& head, LossOptions options, In dlogits, Out dx);

  // The middle of pick_token(): the token on which `uniform`, a random number in [0, 1), falls.
  virtual int32_t draw(In logits, const PickOptions& options, double uniform);

  // The middle of muon(). x is `count` matrices, one below the other.
  virtual void orthogonalise(Out x, int64_t count);

  // Each of its five steps maps a singular value s to a·s + b·s³ + c·s⁵.
  struct Polynomial {
    double a, b, c;
  };
  static constexpr Polynomial kPolynomials[5] = {{8.15655452, -22.48329293, 15.87876992},
                                                 {4.04292994, -2.80891747, 0.50001785},
                                                 {3.89166780, -2.77248415, 0.50606482},
                                                 {3.28575366, -2.36812949, 0.46449024},
                                                 {2.34654133, -1.70978284, 0.42323551}};

 private:
  void attention_weights(In q, In k, int64_t window, Out scores, Out p);
};

}  // namespace handspun
