#include "cuda/variants.h"

#include <algorithm>
#include <sstream>

#include "base/error.h"
#include "cuda/self_check_cases.h"

namespace handspun::cuda {

// Each is defined beside its kernels.
extern const MatmulKernels kCublasLt;                        // gemm.cpp
extern const EmbedKernels kEmbedSorted;                      // kernels/embed.cu
extern const NormKernels kNormInRegisters;                   // kernels/norm.cu
extern const CrossEntropyKernels kLossInShared;              // kernels/softmax.cu
extern const CrossEntropyKernels kLossVectorized;            // kernels/softmax.cu
extern const EpilogueKernels kActivationInWgmma;             // kernels/hopper/mlp.cu
extern const EpilogueKernels kGeluInGemm;                    // gemm.cpp
extern const EpilogueKernels kGeluBackwardInGemm;            // gemm.cpp
extern const EpilogueKernels kBiasGradientInGemm;            // gemm.cpp
extern const EpilogueKernels kBiasAndResidual;               // gemm.cpp
extern const GemmPairKernels kTwoStreams;                    // gemm.cpp
extern const MlpBackwardKernels kActivationBackwardInWgmma;  // kernels/hopper/mlp.cu
extern const MlpBackwardKernels kActivationSumsBias;         // kernels/pointwise.cu
extern const HeadKernels kSoftmaxInWgmma;                    // kernels/hopper/head.cu
extern const QkNormRopeKernels kQkNormRopeInRegisters;       // kernels/rope.cu
extern const AttentionKernels kFlashWgmma;                   // kernels/hopper/attention.cu
extern const AttentionKernels kFlashMma;                     // kernels/attention.cu

namespace {

bool hopper(int capability) { return capability == 90; }
bool every_card(int /*capability*/) { return true; }

}  // namespace

// Within a family, the best variant comes first. The self-check goes down the table, so a family comes after those that
// its plain form is built from.
std::span<const Variant> variant_table() {
  static constexpr Variant kTable[] = {
      {.name = "cublaslt", .family = kMatmul, .kernels = &kCublasLt, .self_check = try_matmul},
      {.name = "arithmetic_vectorized",
       .family = kArithmetic,
       .kernels = VectorizedKernels{},
       .self_check = try_arithmetic},
      {.name = "embed_sorted", .family = kEmbed, .kernels = &kEmbedSorted, .self_check = try_embed},
      {.name = "norm_in_registers", .family = kNorm, .kernels = &kNormInRegisters, .self_check = try_norm},
      {.name = "pointwise_vectorized",
       .family = kPointwise,
       .kernels = VectorizedKernels{},
       .self_check = try_pointwise},
      {.name = "cross_entropy_in_shared",
       .family = kCrossEntropy,
       .least_capability = 90,
       .greatest_capability = 90,
       .wins_on = hopper,
       .kernels = &kLossInShared,
       .self_check = try_cross_entropy},
      {.name = "cross_entropy_vectorized",
       .family = kCrossEntropy,
       .kernels = &kLossVectorized,
       .self_check = try_cross_entropy},
      {.name = "optimizer_vectorized",
       .family = kOptimizer,
       .kernels = VectorizedKernels{},
       .self_check = try_optimizer},
      {.name = "activation_in_wgmma",
       .family = kEpilogue,
       .least_capability = 90,
       .greatest_capability = 90,
       .unproven = true,
       .kernels = &kActivationInWgmma,
       .self_check = try_large_activation},
      {.name = "gelu_in_gemm",
       .family = kEpilogue,
       .least_capability = 80,
       .wins_on = hopper,
       .kernels = &kGeluInGemm,
       .self_check = try_mlp},
      {.name = "gelu_backward_in_gemm",
       .family = kEpilogue,
       .least_capability = 80,
       .wins_on = hopper,
       .kernels = &kGeluBackwardInGemm,
       .self_check = try_gelu_backward},
      {.name = "bias_gradient_in_gemm",
       .family = kEpilogue,
       .least_capability = 80,
       .wins_on = hopper,
       .kernels = &kBiasGradientInGemm,
       .self_check = try_linear_backward},
      {.name = "bias_and_residual", .family = kEpilogue, .kernels = &kBiasAndResidual, .self_check = try_linear},
      {.name = "two_streams",
       .family = kOverlap,
       .wins_on = every_card,
       .kernels = &kTwoStreams,
       .self_check = try_linear_backward},
      {.name = "activation_backward_in_wgmma",
       .family = kActivateBias,
       .least_capability = 90,
       .greatest_capability = 90,
       .unproven = true,
       .kernels = &kActivationBackwardInWgmma,
       .self_check = try_large_mlp_backward},
      {.name = "activation_sums_bias",
       .family = kActivateBias,
       .kernels = &kActivationSumsBias,
       .self_check = try_mlp_backward},
      {.name = "softmax_in_wgmma",
       .family = kHead,
       .least_capability = 90,
       .greatest_capability = 90,
       .unproven = true,
       .kernels = &kSoftmaxInWgmma,
       .self_check = try_head_loss},
      {.name = "axpby_backward_in_one_pass",
       .family = kAxpbyBackward,
       .kernels = VectorizedKernels{},
       .self_check = try_axpby_backward},
      {.name = "gated_embed_in_one_pass",
       .family = kGatedEmbed,
       .kernels = VectorizedKernels{},
       .self_check = try_gated_embed},
      {.name = "qk_norm_rope_in_registers",
       .family = kQkNormRope,
       .kernels = &kQkNormRopeInRegisters,
       .self_check = try_qk_norm_rope},
      {.name = "to_fp8_in_registers", .family = kToFp8, .kernels = VectorizedKernels{}, .self_check = try_to_fp8},
      {.name = "cublaslt_fp8", .family = kFp8Matmul, .kernels = VectorizedKernels{}, .self_check = try_fp8_matmul},
      {.name = "fp8_from_its_maker", .family = kFusedFp8, .kernels = VectorizedKernels{}, .self_check = try_fused_fp8},
      {.name = "flash_wgmma",
       .family = kAttention,
       .least_capability = 90,
       .greatest_capability = 90,
       .unproven = true,
       .kernels = &kFlashWgmma,
       .self_check = try_attention},
      {.name = "flash_mma",
       .family = kAttention,
       .least_capability = 80,
       .kernels = &kFlashMma,
       .self_check = try_attention},
  };
  return kTable;
}

Variants::Variants(std::span<const Variant> table, int capability, bool fusion, bool fp8)
    : table_(table), capability_(capability), fusion_(fusion), fp8_(fp8), off_(table.size()) {
  for (const Variant& variant : table_) in_use_.push_back(used_by_default(variant));
}

bool Variants::used_by_default(const Variant& variant) const {
  return !variant.unproven && (variant.wins_on == nullptr || variant.wins_on(capability_));
}

bool Variants::is_allowed(const Variant& variant) const {
  const bool suits_card = variant.least_capability <= capability_ && capability_ <= variant.greatest_capability;
  const bool is_wanted = (fusion_ || !variant.family.fused) && (fp8_ || !variant.family.fp8);
  return suits_card && is_wanted && !off_[row_of(variant)];
}

bool Variants::any_on(Family family) const {
  return std::ranges::any_of(table_,
                             [&](const Variant& variant) { return variant.family == family && is_on(variant); });
}

namespace {

std::string list_families(std::span<const Variant> table) {
  std::string list;
  std::string_view previous;
  for (const Variant& variant : table) {
    if (variant.family.name != previous) list += fmt::format("{}, ", variant.family.name);
    previous = variant.family.name;
  }
  return list;
}

}  // namespace

std::vector<size_t> Variants::rows_named(const std::string& names) const {
  std::vector<size_t> rows;
  std::istringstream list(names);
  for (std::string name; std::getline(list, name, ',');) {
    bool known = false;
    for (const Variant& variant : table_) {
      if (name != "all" && name != variant.family.name && name != variant.name) continue;
      rows.push_back(row_of(variant));
      known = true;
    }
    require(known, "'{}' is no family of CUDA kernels, nor a variant of one. Use {}or all.", name,
            list_families(table_));
  }
  return rows;
}

void Variants::switch_off(const std::string& names) {
  for (const size_t row : rows_named(names)) off_[row] = true;
}

void Variants::set_in_use(const std::string& names, bool in_use) {
  for (const size_t row : rows_named(names)) in_use_[row] = in_use;
}

std::vector<std::string> Variants::against_default(bool in_use) const {
  std::vector<std::string> names;
  for (const Variant& variant : table_) {
    if (!is_as_by_default(variant) && in_use_[row_of(variant)] == in_use) names.emplace_back(variant.name);
  }
  return names;
}

std::vector<std::string> Variants::switched_off() const {
  std::vector<std::string> names;
  for (const Variant& variant : table_) {
    if (!off_[row_of(variant)]) continue;
    const bool whole_family = with_plain(variant.family).off_ == off_;
    const std::string name(whole_family ? variant.family.name : variant.name);
    if (std::ranges::count(names, name) == 0) names.push_back(name);
  }
  return names;
}

Variants Variants::with_only(const Variant& variant) const {
  Variants changed = with_plain(variant.family);
  changed.off_[row_of(variant)] = false;
  return changed;
}

Variants Variants::with_plain(Family family) const {
  Variants changed = *this;
  changed.switch_off(std::string(family.name));
  return changed;
}

}  // namespace handspun::cuda
