// What the self-check runs for the variants of the table in variants.cpp. Every run starts with these, so they are
// tiny.
#pragma once

#include "model/ops/trial.h"

namespace handspun::cuda {

void try_matmul(trial::Trial& t);
void try_arithmetic(trial::Trial& t);
void try_embed(trial::Trial& t);
void try_norm(trial::Trial& t);
void try_pointwise(trial::Trial& t);
void try_cross_entropy(trial::Trial& t);
void try_optimizer(trial::Trial& t);
void try_linear(trial::Trial& t);
void try_mlp(trial::Trial& t);
void try_gelu_backward(trial::Trial& t);
void try_linear_backward(trial::Trial& t);
void try_mlp_backward(trial::Trial& t);
void try_large_activation(trial::Trial& t);
void try_large_mlp_backward(trial::Trial& t);
void try_head_loss(trial::Trial& t);
void try_axpby_backward(trial::Trial& t);
void try_gated_embed(trial::Trial& t);
void try_qk_norm_rope(trial::Trial& t);
void try_to_fp8(trial::Trial& t);
void try_fp8_matmul(trial::Trial& t);
void try_fused_fp8(trial::Trial& t);
void try_attention(trial::Trial& t);

}  // namespace handspun::cuda
