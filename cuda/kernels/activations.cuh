// The activation functions. Each is a type, so that the host chooses a kernel and the kernel chooses nothing.
#pragma once

#include "cuda/kernels/values.cuh"

namespace handspun::cuda {

// GPT-2's GELU is x·(1 + tanh(u))/2, with u = sqrt(2/π)·(x + 0.044715·x³). Since (1 + tanh(u))/2 = sigmoid(2u), that is
// x·s with s = sigmoid(2u): one exponential and one division. Its slope is s + x·s·(1 - s)·2u'.
struct Gelu {
  static constexpr float kScale = 2 * 0.7978845608028654F;
  static constexpr float kCubic = 0.044715F;

  // The constants are multiplied out, since inside a GEMM's epilogue each instruction counts.
  __device__ static float gate(float x) {
    constexpr float kToPower = -kScale * kLog2E;
    return fast_inverse(1 + fast_exp2(x * (kToPower + kToPower * kCubic * (x * x))));
  }
  __device__ static float value(float x) { return x * gate(x); }
  __device__ static float slope(float x) {
    const float s = gate(x);
    return s + x * (s - s * s) * (kScale + 3 * kCubic * kScale * (x * x));
  }
};

// x·Φ(x), with Φ the normal distribution's CDF and φ its density. Φ's tail is φ times a polynomial in t, to 7.5e-8:
// formula 26.2.17 of Abramowitz and Stegun.
struct ExactGelu {
  __device__ static float density(float x) { return 0.39894228F * fast_exp(-x * x / 2); }
  __device__ static float cdf(float x) {
    const float t = 1 / (1 + 0.2316419F * fabsf(x));
    const float series =
        t * (0.31938153F + t * (-0.356563782F + t * (1.781477937F + t * (-1.821255978F + t * 1.330274429F))));
    const float tail = density(x) * series;
    return x < 0 ? tail : 1 - tail;
  }
  __device__ static float value(float x) { return x * cdf(x); }
  __device__ static float slope(float x) { return cdf(x) + x * density(x); }
};

struct ReluSquared {
  __device__ static float relu(float x) { return x < 0 ? 0 : x; }
  __device__ static float value(float x) { return relu(x) * relu(x); }
  __device__ static float slope(float x) { return 2 * relu(x); }
};

// On the host: calls use(F{}) with the type of f.
template <class Use>
void with_activation(Activation f, Use use) {
  switch (f) {
    case Activation::gelu: return use(Gelu{});
    case Activation::exact_gelu: return use(ExactGelu{});
    case Activation::relu_squared: return use(ReluSquared{});
  }
}

}  // namespace handspun::cuda
