// Activations, gates and dropout.
#include "cuda/kernels/activations.cuh"
#include "cuda/kernels/loops.cuh"

namespace handspun::cuda {
namespace {

// ---- Activations.

template <class F>
void launch_activate(CudaOps& ops, In x, Out y) {
  const auto launch = up_to<8>(ops, "activate", kPointwise, {x, y});
  for_each(launch, x.rows, x.cols, [=] __device__(auto at) { at.store(y, at.load(x).template map<F::value>()); });
}

// dx *= f'(x). If there is a dbias, it gains the new dx's rows.
template <class F>
void launch_activate_backward(CudaOps& ops, In x, Out dx, Out dbias) {
  const auto launch = up_to<8>(ops, "activate_backward", kPointwise, {x, dx});
  const auto scale_by_slope = [=] __device__(auto at) {
    const auto dy = at.load(dx);
    const auto scaled = dy * at.load(x).template map<F::slope>();
    at.store(dx, scaled);
    return scaled;
  };
  if (dbias) {
    sum_columns(launch, x.rows, dbias, scale_by_slope);
  } else {
    for_each(launch, x.rows, x.cols, scale_by_slope);
  }
}

void activate_backward_and_sum(CudaOps& ops, Activation f, In x, Out dx, Out dbias) {
  with_activation(f, [&]<class F>(F) { launch_activate_backward<F>(ops, x, dx, dbias); });
}

}  // namespace

void CudaOps::activate(Activation f, In x, Out y) {
  with_activation(f, [&]<class F>(F) { launch_activate<F>(*this, x, y); });
}

void CudaOps::activate_backward(Activation f, In x, Out dx) {
  activate_backward_and_sum(*this, f, x, dx, /*dbias=*/{});
}

// ---- SwiGLU: y = g·sigmoid(g)·v. A thread takes some gates, and the values that lie F columns further on.

void CudaOps::swiglu(In x, Out y) {
  const In gates = x.slice_cols(0, y.cols);
  const In values = x.slice_cols(y.cols, y.cols);
  const auto launch = up_to<8>(*this, "swiglu", kPointwise, {gates, values, y});
  for_each(launch, y.rows, y.cols, [=] __device__(auto at) {
    const auto g = at.load(gates);
    const auto v = at.load(values);
    at.store(y, g * g.template map<sigmoid>() * v);
  });
}

void CudaOps::swiglu_backward(In x, In dy, Out dx) {
  const int64_t F = dy.cols;
  const In gates = x.slice_cols(0, F);
  const In values = x.slice_cols(F, F);
  const Out dgates = dx.slice_cols(0, F);
  const Out dvalues = dx.slice_cols(F, F);
  const auto launch = up_to<8>(*this, "swiglu_backward", kPointwise, {gates, values, dy, dgates, dvalues});
  for_each(launch, dy.rows, F, [=] __device__(auto at) {
    const auto g = at.load(gates);
    const auto v = at.load(values);
    const auto gradient = at.load(dy);
    const auto s = g.template map<sigmoid>();
    at.store(dgates, gradient * v * (s + g * s * (1 - s)));
    at.store(dvalues, gradient * g * s);
  });
}

// ---- The MLP's backward pass.
//
// The definition writes dpre (N, F), a layer's largest tensor, and reads it again just to sum the gradient of up's
// bias. The tuned form sums it while it is still in the registers of the activation's backward pass.

namespace {

bool has_bias(const MlpLayer& layer, In /*dy*/) { return static_cast<bool>(layer.up.dbias); }

void mlp_backward_summing_bias(CudaOps& ops, In x, const MlpLayer& layer, In dy, Out dx) {
  // If a GEMM can do the activation's backward pass, there is no such kernel to tune. `hidden` has the shape of dpre.
  Gemm through_down{.a = dy, .b = layer.down.w, .c = layer.hidden};
  through_down.epilogue.activation = layer.activation;
  through_down.epilogue.pre_activation = layer.pre_activation;
  if (ops.variants.choose<EpilogueKernels>(through_down) != nullptr)
    return ops.DefaultOps::mlp_backward(x, layer, dy, dx);

  const Scratch dpre = ops.scratch_like(layer.pre_activation);
  ops.linear_backward(layer.hidden, layer.down, dy, dpre);  // so far it is dL/dhidden
  activate_backward_and_sum(ops, layer.activation, layer.pre_activation, dpre, layer.up.dbias);
  ops.linear_backward(x, {.w = layer.up.w, .bias = {}, .dw = layer.up.dw}, dpre, dx);
}

}  // namespace

extern const MlpBackwardKernels kActivationSumsBias{.fits = has_bias, .launch = mlp_backward_summing_bias};

void CudaOps::mlp_backward(In x, const MlpLayer& layer, In dy, Out dx) {
  const MlpBackwardKernels* tuned = variants.choose<MlpBackwardKernels>(layer, dy);
  if (tuned != nullptr) return tuned->launch(*this, x, layer, dy, dx);
  DefaultOps::mlp_backward(x, layer, dy, dx);
}

// ---- Gates: y += gain·s·x, with s = sigmoid(logit). One logit gates `group` neighbouring channels.
//
// The definition of a gated look-up writes table[ids] out, only for the gate to read it back. Here the gate looks its
// rows up itself: if there are ids, row n of its input is x[ids[n]].

namespace {

__device__ int64_t row_of_input(const In& ids, int64_t n) { return present(ids) ? element<int32_t>(ids, n, 0) : n; }

void launch_gate(CudaOps& ops, In logits, double gain, In ids, In x, Out y) {
  const int group = x.cols / logits.cols;
  const auto scale = static_cast<float>(gain);
  const In one_group = x.slice_cols(0, group);  // a vector must not straddle two groups
  const auto launch = up_to<8>(ops, "gate", kPointwise, {x, y, one_group});
  for_each(launch, y.rows, y.cols, [=] __device__(auto at) {
    const auto gated = at.in_row(row_of_input(ids, at.row)).load(x);
    const auto before = at.load(y);
    const float s = sigmoid(load(logits, at.row, static_cast<int>(at.col) / group));
    at.store(y, before + scale * s * gated);
  });
}

// dx += gain·s·dy, and dlogit = gain·s·(1 - s)·Σ dy·x over the logit's group. A warp takes one logit.
// With ids, dx is the gradient of the looked-up rows, and is overwritten.
void launch_gate_backward(CudaOps& ops, In logits, double gain, In ids, In x, In dy, Out dlogits, Out dx) {
  const int group = x.cols / logits.cols;
  const auto scale = static_cast<float>(gain);
  const auto launch = up_to<4>(ops, "gate_backward", kPointwise, {x, dy, dx, x.slice_cols(0, group)});
  for_each_row(launch, logits.size(), [=] __device__(auto lane) {
    using Vector = typename decltype(lane)::Vector;
    const int64_t n = lane.row / logits.cols;
    const int g = lane.row - n * logits.cols;
    const int64_t row_of_x = row_of_input(ids, n);
    const float s = sigmoid(load(logits, n, g));
    float sum = 0;
#pragma unroll 1
    for (decltype(lane) at{n, g * group + lane.col}; at.col < (g + 1) * group; at.col += kWarp * at.kWidth) {
      const Vector gradient = at.load(dy);
      const Vector gated = at.in_row(row_of_x).load(x);
      const Vector before = present(ids) ? Vector(0) : at.load(dx);
      sum += (gradient * gated).sum();
      at.store(dx, before + scale * s * gradient);
    }
    sum = warp_sum(sum);
    if (lane.col == 0) store(dlogits, n, g, scale * s * (1 - s) * sum);
  });
}

}  // namespace

void CudaOps::gate(In logits, double gain, In x, Out y) { launch_gate(*this, logits, gain, /*ids=*/{}, x, y); }

void CudaOps::gate_backward(In logits, double gain, In x, In dy, Out dlogits, Out dx) {
  launch_gate_backward(*this, logits, gain, /*ids=*/{}, x, dy, dlogits, dx);
}

void CudaOps::gated_embed(In ids, In table, In logits, double gain, Out y) {
  if (!variants.any_on(kGatedEmbed)) return DefaultOps::gated_embed(ids, table, logits, gain, y);
  launch_gate(*this, logits, gain, ids, table, y);
}

void CudaOps::gated_embed_backward(In ids, In table, In logits, double gain, In dy, Out dlogits, Out dtable) {
  if (!variants.any_on(kGatedEmbed))
    return DefaultOps::gated_embed_backward(ids, table, logits, gain, dy, dlogits, dtable);
  const Scratch dlooked_up = scratch_like(dy);
  launch_gate_backward(*this, logits, gain, ids, table, dy, dlogits, dlooked_up);
  if (dtable) embed_backward(ids, dlooked_up, dtable, /*dpositions=*/{});
}

// ---- Dropout. No mask is stored: each element's fate is a hash of its sequence's key and its index.

void CudaOps::dropout(In keys, Dropout options, Out x) {
  const int64_t T = x.rows / keys.rows;
  const auto scale = static_cast<float>(1 / (1 - options.rate));
  const auto launch = up_to<8>(*this, "dropout", kPointwise, {x});
  for_each(launch, x.rows, x.cols, [=] __device__(auto at) {
    using Vector = typename decltype(at)::Vector;
    const int64_t sequence = at.row / T;
    const int64_t first = (at.row - sequence * T) * x.cols + at.col;  // within the sequence
    const int32_t key = element<int32_t>(keys, sequence, 0);
    const Vector values = at.load(x);
    const Vector mask = Vector::from([&](int i) { return survives(options, key, first + i) ? scale : 0; });
    at.store(x, values * mask);
  });
}

}  // namespace handspun::cuda
