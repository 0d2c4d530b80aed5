// One build of the kernels. cpu/CMakeLists.txt compiles this file once for each value of HANDSPUN_ISA.
#include "cpu/kernels/kernels.h"

#include "cpu/kernels/attention.h"
#include "cpu/kernels/attention_backward.h"
#include "cpu/kernels/attention_one_query.h"
#include "cpu/kernels/fp8.h"
#include "cpu/kernels/gemm.h"
#include "cpu/kernels/gemm_amx.h"
#include "cpu/kernels/gemm_bf16.h"
#include "cpu/kernels/gemv.h"
#include "cpu/kernels/gemv_int16.h"
#include "cpu/kernels/norm.h"
#include "cpu/kernels/optimizer.h"
#include "cpu/kernels/pointwise.h"
#include "cpu/kernels/sampling.h"
#include "cpu/kernels/softmax.h"
#include "cpu/kernels/weights.h"

namespace handspun::HANDSPUN_ISA {

constexpr Kernels all_kernels() {
  Kernels table{};
  list_gemm_kernels(table);
  list_gemm_bf16_kernels(table);
  list_gemm_amx_kernels(table);
  list_fp8_kernels(table);
  list_gemv_kernels(table);
  list_gemv_int16_kernels(table);
  list_weight_kernels(table);
  list_attention_kernels(table);
  list_attention_backward_kernels(table);
  list_attention_one_query_kernels(table);
  list_softmax_kernels(table);
  list_sampling_kernels(table);
  list_norm_kernels(table);
  list_pointwise_kernels(table);
  list_optimizer_kernels(table);
  return table;
}

// The compiler fills it in: code that ran at start-up would run on processors that lack this instruction set.
constinit const Kernels kKernels = all_kernels();

}  // namespace handspun::HANDSPUN_ISA
