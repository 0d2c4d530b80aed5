// The MLP's activation, in both directions, as an epilogue of the GEMM in gemm.cuh.
//
// What limits the kernels of ../pointwise.cu: they only move (N, F), a layer's largest tensor, and the tensor cores
// idle meanwhile. What lifts the limit: the GEMM that makes their input has it in registers, and time to spare.
#include "cuda/kernels/activations.cuh"
#include "cuda/kernels/hopper/gemm.cuh"

namespace handspun::cuda {
namespace hopper {
namespace {

// ---- Forward: pre = x·wᵀ + bias, and hidden = f(pre).

template <class F>
struct Activate {
  In bias;
  Out pre, hidden;

  __device__ void operator()(const LaneTile& tile) const {
    Pack biases[LaneTile::kPanels] = {};
#pragma unroll
    for (int panel = 0; panel < LaneTile::kPanels; ++panel) {
      if (present(bias) && tile.has_panel(panel)) biases[panel] = load_pack(bias, 0, tile.col(panel));
    }
#pragma unroll
    for (int panel = 0; panel < LaneTile::kPanels; ++panel) {
#pragma unroll
      for (int i = 0; i < LaneTile::kRows; ++i) {
        const Values<kPackWidth> sum = unpack(tile.packs[panel][i]) + unpack(biases[panel]);
        tile.store(pre, panel, i, sum);
        tile.store(hidden, panel, i, sum.map<F::value>());
      }
    }
  }
};

bool activate_fits(const Gemm& gemm) {
  const Epilogue& steps = gemm.epilogue;
  if (!steps.activated || steps.residual || gemm.accumulate || gemm.alpha != 1) return false;
  if (gemm.transpose_a || !gemm.transpose_b) return false;
  if (gemm.M() < kWarpRows) return false;  // as in writing text: most of each tile would be wasted
  return vectorizable(kPackWidth, {gemm.a, gemm.b, gemm.c, steps.bias, steps.activated});
}

std::optional<Epilogue> launch_with_activation(CudaOps& /*ops*/, const Gemm& gemm, const GemmStream& on) {
  Epilogue rest = gemm.epilogue;
  with_activation(rest.activation, [&]<class F>(F) {
    const Activate<F> finish{.bias = rest.bias, .pre = gemm.c, .hidden = rest.activated};
    launch_gemm</*kTransposeB=*/true>(gemm.a, gemm.b, finish, stream_of(on));
  });
  rest.bias = {};
  rest.activated = {};
  return rest;
}

// ---- Backward: dpre = (dy·w_down) ⊙ f'(pre), and its column sums for the gradient of up's bias.

template <class F>
struct ActivateBackward {
  In pre;
  Out dpre;
  Out partials;  // a row of column sums for each warp of each tile down, or absent

  __device__ void operator()(const LaneTile& tile) const {
    Pack inputs[LaneTile::kPanels][LaneTile::kRows];
    load_panel(tile, 0, inputs[0]);
#pragma unroll
    for (int panel = 0; panel < LaneTile::kPanels; ++panel) {
      if (panel + 1 < LaneTile::kPanels) load_panel(tile, panel + 1, inputs[panel + 1]);  // on its way meanwhile
      Values<kPackWidth> sum = 0;  // a row past the end is all zeros
#pragma unroll
      for (int i = 0; i < LaneTile::kRows; ++i) {
        const Values<kPackWidth> gradient = unpack(tile.packs[panel][i]) * unpack(inputs[panel][i]).map<F::slope>();
        sum += gradient;
        tile.store(dpre, panel, i, gradient);
      }
      if (present(partials)) store_sums(tile, panel, sum);
    }
  }

  __device__ void load_panel(const LaneTile& tile, int panel, Pack (&packs)[LaneTile::kRows]) const {
#pragma unroll
    for (int i = 0; i < LaneTile::kRows; ++i) packs[i] = tile.load(pre, panel, i);
  }

  __device__ void store_sums(const LaneTile& tile, int panel, Values<kPackWidth> sum) const {
#pragma unroll
    for (int distance = LaneTile::kLanesAcross; distance < kWarp; distance *= 2) {
      sum += sum.map([=](float mine) { return __shfl_xor_sync(kAllLanes, mine, distance); });
    }
    const Place<kPackWidth> at{tile.top / kTileRows * kGroupWarps + warp_row() / kWarpRows, tile.col(panel)};
    if (lane_index() >= LaneTile::kLanesAcross || at.row >= partials.rows || at.col >= partials.cols) return;
    at.store(known_as(DType::f32, partials), sum);
  }
};

bool mlp_backward_fits(const MlpLayer& layer, In dy) {
  return vectorizable(kPackWidth, {dy, layer.down.w, layer.pre_activation});
}

void mlp_backward(CudaOps& ops, In x, const MlpLayer& layer, In dy, Out dx) {
  const Out dbias = layer.up.dbias;
  const Scratch dpre = ops.scratch_like(layer.pre_activation);
  const Scratch partials = ops.scratch(dbias ? ceil_div(dy.rows, kTileRows) * kGroupWarps : 0, dpre.cols, DType::f32);
  ops.queue("mlp_backward", [&] {
    with_activation(layer.activation, [&]<class F>(F) {
      const ActivateBackward<F> finish{.pre = layer.pre_activation, .dpre = dpre, .partials = partials};
      launch_gemm</*kTransposeB=*/false>(dy, layer.down.w, finish, ops.stream());
    });
    if (dbias) finish_column_sums(ops.stream(), partials, {dbias});
  });
  ops.gemm(weight_gradient_gemm(layer.hidden, layer.down, dy));
  ops.linear_backward(x, {.w = layer.up.w, .bias = {}, .dw = layer.up.dw}, dpre, dx);
}

}  // namespace
}  // namespace hopper

extern const EpilogueKernels kActivationInWgmma{.fits = hopper::activate_fits,
                                                .launch = hopper::launch_with_activation};
extern const MlpBackwardKernels kActivationBackwardInWgmma{.fits = hopper::mlp_backward_fits,
                                                           .launch = hopper::mlp_backward};

}  // namespace handspun::cuda
