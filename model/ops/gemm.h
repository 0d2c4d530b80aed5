// The description of a GEMM (a general matrix multiplication), which every backend takes. Kernels include this file.
#pragma once

#include "model/ops/arguments.h"
#include "model/ops/fp8.h"

namespace handspun {

// Small steps that follow a GEMM. A backend may do them while a tile of c is still in registers, which saves a pass
// over memory for each. All are optional, and they apply in this order.
struct Epilogue {
  In bias = {};      // (1, N): c += bias, in every row
  In residual = {};  // (M, N): c += residual. It is not c itself; `Gemm::accumulate` does that

  Activation activation = Activation::gelu;  // f, for the next two
  Out activated = {};                        // (M, N) = f(c): the forward pass of an activation
  In pre_activation = {};                    // (M, N): c *= f'(pre_activation): its backward pass

  Out bias_gradient = {};  // (1, M) += a summed over k. In dw = dyᵀ·x, that is dbias. Needs transpose_a

  bool empty() const { return !bias && !residual && !activated && !pre_activation && !bias_gradient; }
};

// The type in which a GEMM multiplies. Its accumulators are always in full precision.
enum class ComputeType : uint8_t {
  usual,  // the backend's choice: the CPU may round fp32 operands to bf16, or to int16 beside int8 weights
  exact,  // the operands' own type, with no further rounding
  fp8,    // a and b are forms of an Fp8Matrix: see fp8_gemm()
};

// What gives the bytes of an fp8 operand their meaning.
struct Fp8Factor {
  Fp8Format format = Fp8Format::e4m3;
  In scale = {};  // (1, 1)
};

// c (M, N) = alpha · a (M, K) · b (K, N), and then the epilogue. a and b have the activations' type; c has either type.
struct Gemm {
  In a, b;
  Out c;
  bool transpose_a = false;  // a is stored as (K, M)
  bool transpose_b = false;  // b is stored as (N, K)
  bool accumulate = false;   // add to c, and do not overwrite it
  double alpha = 1;
  int64_t batch = 1;       // a, b and c are each this many matrices, one below the other. Then there is no epilogue
  bool symmetric = false;  // a promise that the new c is symmetric, so half of it may be mirrored
  ComputeType compute = ComputeType::usual;
  Fp8Factor a_fp8 = {}, b_fp8 = {};
  Epilogue epilogue = {};

  int64_t M() const { return c.rows / batch; }
  int64_t N() const { return c.cols; }
  int64_t K() const { return transpose_a ? a.rows / batch : a.cols; }

  // GEMM number i of the batch.
  Gemm item(int64_t i) const {
    Gemm one = *this;
    one.a = a.slice_rows(i * (a.rows / batch), a.rows / batch);
    one.b = b.slice_rows(i * (b.rows / batch), b.rows / batch);
    one.c = c.slice_rows(i * M(), M());
    one.batch = 1;
    return one;
  }

  Gemm without_epilogue() const {
    Gemm bare = *this;
    bare.epilogue = {};
    return bare;
  }
};

// c = a_form·b_formᵀ, where each is the straight or the transposed form of its matrix. At most one is in e5m2.
inline Gemm fp8_gemm(const Fp8Matrix& a, In a_form, const Fp8Matrix& b, In b_form, Out c) {
  return {.a = a_form,
          .b = b_form,
          .c = c,
          .transpose_b = true,
          .compute = ComputeType::fp8,
          .a_fp8 = {a.format, a.status.slice_cols(kFp8Scale, 1)},
          .b_fp8 = {b.format, b.status.slice_cols(kFp8Scale, 1)}};
}

}  // namespace handspun
