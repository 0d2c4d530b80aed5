// Tuned kernels, and the choice between them.
//
// Ops that are tuned together form a family. A family has a plain form, which takes any tensor on any card, and tuned
// variants, each of which is a row of the table in variants.cpp. An op runs the first variant that suits the card, is
// in use, has passed the self-check and fits its tensors. If there is none, it runs the plain form.
#pragma once

#include <initializer_list>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "model/ops/gemm.h"

namespace handspun::trial {
class Trial;
}

namespace handspun::cuda {

class CudaOps;
struct GemmStream;

using Tensors = std::initializer_list<In>;

// ---- The families, and what a variant of each supplies: `fits`, and a launcher for each direction.
//
// A launcher has the arguments of its op in model/ops/ops.h. It takes its scratch from `ops`, and then launches inside
// ops.queue(), which does nothing in a dry run.

struct Family {
  std::string_view name;  // checkpoints store it
  bool fused = false;     // its plain form is a definition in model/ops/definitions.cpp, which --no-fusion asks for
  bool fp8 = false;       // only --dtype fp8 has any use for it

  bool operator==(const Family&) const = default;
};

// These need no launchers of their own. Each op is one body, whose tuned form takes several elements at a time and fits
// where its tensors are vectorizable(): see kernels/loops.cuh.
constexpr Family kArithmetic{.name = "arithmetic"};
constexpr Family kPointwise{.name = "pointwise"};
constexpr Family kOptimizer{.name = "optimizer"};
constexpr Family kAxpbyBackward{.name = "axpby_backward", .fused = true};
constexpr Family kGatedEmbed{.name = "gated_embed", .fused = true};
constexpr Family kToFp8{.name = "to_fp8", .fused = false, .fp8 = true};
constexpr Family kFusedFp8{.name = "fused_fp8", .fused = true, .fp8 = true};
struct VectorizedKernels {};

// This needs none either: fp8_gemm.cpp asks cuBLASLt, which alone can tell what fits.
constexpr Family kFp8Matmul{.name = "fp8_matmul", .fused = false, .fp8 = true};

constexpr Family kMatmul{.name = "matmul"};
struct MatmulKernels {
  bool (*fits)(const Gemm& gemm);
  // Is called inside queue(), with no epilogue. Returns false, having queued nothing, if it refuses after all.
  bool (*launch)(CudaOps& ops, const Gemm& gemm, const GemmStream& on);
};

constexpr Family kEmbed{.name = "embed"};
struct EmbedKernels {  // the forward pass and the positions' gradient are simple loops, vectorized with any variant
  bool (*fits)(In dy, In dtable);
  void (*table_gradient)(CudaOps& ops, In ids, In dy, Out dtable);
};

constexpr Family kNorm{.name = "norm"};
struct NormKernels {
  bool (*fits)(In x, NormOptions options, Tensors others);  // the others that have C columns of activations
  void (*forward)(CudaOps& ops, In x, In gain, In bias, NormOptions options, Out y, Out stats);
  void (*backward)(CudaOps& ops, In x, In gain, In stats, In dy, NormOptions options, Out dx, Out dgain, Out dbias,
                   Out dbranch_bias);
};

constexpr Family kCrossEntropy{.name = "cross_entropy"};
struct CrossEntropyKernels {
  bool (*fits)(In logits, LossOptions options);
  void (*launch)(CudaOps& ops, Out logits, In targets, LossOptions options, Out loss);
};

constexpr Family kEpilogue{.name = "epilogue", .fused = true};
struct EpilogueKernels {
  bool (*fits)(const Gemm& gemm);
  // Is called inside queue(). Does the GEMM with the first steps of its epilogue, and returns the steps that are left.
  // Returns nothing, having queued nothing, if it refuses after all.
  std::optional<Epilogue> (*launch)(CudaOps& ops, const Gemm& gemm, const GemmStream& on);
};

constexpr Family kOverlap{.name = "overlap", .fused = true};
struct GemmPairKernels {
  bool (*fits)(const Gemm& dx, const Gemm& dw);
  void (*launch)(CudaOps& ops, const Gemm& dx, const Gemm& dw);
};

constexpr Family kActivateBias{.name = "activate_bias", .fused = true};
struct MlpBackwardKernels {
  bool (*fits)(const MlpLayer& layer, In dy);
  void (*launch)(CudaOps& ops, In x, const MlpLayer& layer, In dy, Out dx);
};

constexpr Family kHead{.name = "head", .fused = true};
struct HeadKernels {  // for one chunk of rows: see DefaultOps::head_chunk_loss()
  bool (*fits)(In x, const LinearWeights& head, In logits);
  void (*launch)(CudaOps& ops, In x, const LinearWeights& head, In targets, LossOptions options, Out logits, Out loss,
                 Out dx);
};

constexpr Family kQkNormRope{.name = "qk_norm_rope", .fused = true};
struct QkNormRopeKernels {
  bool (*fits)(In x, In rotations, In gains, In y);  // going backward, y is dx
  void (*forward)(CudaOps& ops, In x, In rotations, const QkNorm& qk_norm, Out y);
  void (*backward)(CudaOps& ops, In x, In rotations, const QkNorm& qk_norm, Out dx);
};

constexpr Family kAttention{.name = "attention", .fused = true};
struct AttentionKernels {
  // Both directions ask this of the same tensors, so `saved` is read by the variant that wrote it.
  bool (*fits)(In q, In k, In v, In y, AttentionOptions options);
  void (*forward)(CudaOps& ops, In q, In k, In v, AttentionOptions options, Out y, Out saved);
  void (*backward)(CudaOps& ops, In q, In k, In v, In y, In saved, In dy, AttentionOptions options, Out dq, Out dk,
                   Out dv);
};

// ---- The table.

struct Variant {
  std::string_view name;
  Family family;
  int least_capability = 0;  // 80 for sm_80 and later
  int greatest_capability = 9999;
  // For a variant that may lose to the next one. It is in use on the cards named here, unless --autotune finds
  // otherwise.
  bool (*wins_on)(int capability) = nullptr;
  // It has never passed on a real card, and a fault in its use of TMA or wgmma could crash or hang. So it is not in use
  // until --autotune has tried it in a process of its own.
  bool unproven = false;
  std::variant<VectorizedKernels, const MatmulKernels*, const EmbedKernels*, const NormKernels*,
               const CrossEntropyKernels*, const EpilogueKernels*, const GemmPairKernels*, const MlpBackwardKernels*,
               const HeadKernels*, const QkNormRopeKernels*, const AttentionKernels*>
      kernels;
  void (*self_check)(trial::Trial&);  // runs the family's ops on small tensors that this variant fits
};

std::span<const Variant> variant_table();

// Which rows of a table are switched on. It is a value: to try a variant out, work with a changed copy.
class Variants {
 public:
  Variants(std::span<const Variant> table, int capability, bool fusion, bool fp8 = false);

  std::span<const Variant> table() const { return table_; }
  bool is_allowed(const Variant& variant) const;  // it suits the card and the type, and has not been switched off
  bool is_on(const Variant& variant) const { return is_allowed(variant) && in_use_[row_of(variant)]; }
  bool is_as_by_default(const Variant& variant) const { return in_use_[row_of(variant)] == used_by_default(variant); }
  bool any_on(Family family) const;

  // The kernels of each variant that is on and fits these arguments, the best first.
  template <class Kernels, class... Arguments>
  std::vector<const Kernels*> all_that_fit(const Arguments&... arguments) const {
    std::vector<const Kernels*> found;
    for (const Variant& variant : table_) {
      const auto* kernels = std::get_if<const Kernels*>(&variant.kernels);
      if (kernels != nullptr && is_on(variant) && (*kernels)->fits(arguments...)) found.push_back(*kernels);
    }
    return found;
  }

  // The first of those, or null for the plain form.
  template <class Kernels, class... Arguments>
  const Kernels* choose(const Arguments&... arguments) const {
    const std::vector<const Kernels*> found = all_that_fit<Kernels>(arguments...);
    return found.empty() ? nullptr : found.front();
  }

  // Takes the names of families or variants with commas between them, or "all".
  void switch_off(const std::string& names);

  // What switch_off() has been given, in the table's order. A family stands for all of its variants.
  std::vector<std::string> switched_off() const;

  // A choice by speed, which takes the same names. It cannot bring back a variant that has been switched off.
  void set_in_use(const std::string& names, bool in_use);

  // The variants that are in use though by default they are not, or else the reverse.
  std::vector<std::string> against_default(bool in_use) const;

  Variants with_only(const Variant& variant) const;  // of its family; the other families stay as they are
  Variants with_plain(Family family) const;

 private:
  size_t row_of(const Variant& variant) const { return &variant - table_.data(); }
  std::vector<size_t> rows_named(const std::string& names) const;
  bool used_by_default(const Variant& variant) const;

  std::span<const Variant> table_;
  int capability_;
  bool fusion_, fp8_;
  std::vector<bool> off_, in_use_;  // for each row
};

}  // namespace handspun::cuda
