// The head and its loss, with no pass over the logits.
//
// What limits the definition: between its GEMMs, cross-entropy reads and rewrites all the logits z (N, V), because the
// softmax needs a whole row's maximum and sum before it can write anything. What lifts the limit: a softmax may
// subtract any number from a row, and one dot product gives the target's logit beforehand. So the GEMM's epilogue
// (gemm.cuh) can write e = exp(z - z[target]) at once. With rest = Σ e over all columns but the target's,
//
//   loss = log(1 + rest)
//   dz   = softmax(z) - (1 at the target) = f·e,   where f = 1 / (1 + rest), once e[target] is set to -rest
//
// f is one number for each row, so it can move to the small tensors: dx = f·(e·w), and dw += eᵀ·(f·x).
#include "cuda/kernels/cross_entropy.cuh"
#include "cuda/kernels/hopper/gemm.cuh"

namespace handspun::cuda {
namespace hopper {
namespace {

// A chunk of rows. loss.logits is the room for e.
struct Head {
  In x, w;
  Loss loss;
  Out target_logits;  // (N, 1), capped. NaN if it is not finite
  Out rests;          // (N, tiles across): each tile's part of the rest
  Out factors;        // (N, 1): f over the count
  Out scaled_x;       // (N, C): x times that

  __device__ int target(int row) const { return element<int32_t>(loss.targets, row, 0); }

  // The terms of z[row, col] that are in every step-th pack, from pack `first` on.
  __device__ float part_of_logit(int row, int col, int first, int step) const {
    float sum = 0;
    for (int i = first * kPackWidth; i < x.cols; i += step * kPackWidth) {
      sum += (load_vector<kPackWidth>(x, row, i) * load_vector<kPackWidth>(w, col, i)).sum();
    }
    return sum;
  }
};

// A warp for each row.
__global__ void __launch_bounds__(kThreads) target_logits_kernel(Head head) {
  const int row = thread_index() / kWarp;
  if (row >= head.x.rows) return;
  const int target = head.target(row);
  const float part = target == kNoTarget ? 0 : head.part_of_logit(row, target, lane_index(), kWarp);
  const float logit = capped<1>(warp_sum(part), head.loss.cap).at[0];
  if (lane_index() == 0) element<float>(head.target_logits, row, 0) = isfinite(logit) ? logit : NAN;
}

// The epilogue. Under a cap it writes e times the cap's slope, so that dz is still f times what is there.
template <bool kCapped>
struct Exponentiate {
  Head head;

  __device__ void operator()(const LaneTile& tile) const {
    int targets[LaneTile::kRows] = {};
    float shifts[LaneTile::kRows] = {};
#pragma unroll
    for (int i = 0; i < LaneTile::kRows; ++i) {
      if (!tile.has_row(i)) continue;
      targets[i] = head.target(tile.row(i));
      shifts[i] = element<float>(head.target_logits, tile.row(i), 0) * kLog2E;
    }
#pragma unroll
    for (int i = 0; i < LaneTile::kRows; ++i) {
      const int row = tile.row(i);
      const int vocab = targets[i] == kNoTarget ? 0 : head.loss.vocab;  // with no target, the whole row is padding
      float rest = 0;
#pragma unroll
      for (int panel = 0; panel < LaneTile::kPanels; ++panel) {
        const int col = tile.col(panel);
        const Values<kPackWidth> z = capped(unpack(tile.packs[panel][i]), kCapped ? head.loss.cap : 0);
        Values<kPackWidth> terms = (z * kLog2E - shifts[i]).template map<fast_exp2>();
        terms = without(padded(terms, col, vocab, 0), targets[i] - col);
        rest += terms.sum();
        if (kCapped) terms = terms * slope_of_cap(z, head.loss.cap);
        tile.store(head.loss.logits, panel, i, terms);
      }
      rest = warp_sum(rest, LaneTile::kLanesAcross);
      const bool writes = tile.has_row(i) && LaneTile::pack_in_panel() == 0;
      if (writes) element<float>(head.rests, row, tile.left / kTileCols) = rest;
    }
  }

  // `values` with a zero at `index`, which few packs have.
  __device__ static Values<kPackWidth> without(Values<kPackWidth> values, unsigned index) {
    if (index >= kPackWidth) return values;
    return Values<kPackWidth>::from([&](int i) { return i == index ? 0 : values.at[i]; });
  }
};

// Past this, a loss of 55, e may have overflowed or f·x may underflow.
constexpr float kLargestRest = 0x1p80F;

// For such a row, which only a model that is far wrong has: its logits by plain dot products, and the usual softmax.
__device__ void redo_row(const Head& head) {
  const Out& logits = head.loss.logits;
  for (int col = threadIdx.x; col < logits.cols; col += blockDim.x) {
    store(logits, blockIdx.x, col, head.part_of_logit(blockIdx.x, col, /*first=*/0, /*step=*/1));
  }
  __syncthreads();
  cross_entropy_of_row<kPackWidth>(head.loss,
                                   [&](int col) { return load_vector<kPackWidth>(logits, blockIdx.x, col); });
}

constexpr int kClosingThreads = 128;

// A block for each row. It adds up the rest, and writes all that follows from it.
__global__ void __launch_bounds__(kClosingThreads) close_rows_kernel(Head head) {
  const int row = blockIdx.x;
  float part = 0;
  for (int i = threadIdx.x; i < head.rests.cols; i += blockDim.x) part += element<float>(head.rests, row, i);
  const float rest = block_sum(part);

  float factor = 1;
  if (rest > kLargestRest) {
    redo_row(head);
  } else {
    factor = head.loss.one_over_count() / (1 + rest);
    if (threadIdx.x == 0) element<float>(head.loss.loss, row, 0) = log1pf(rest);
    if (threadIdx.x == 0 && head.target(row) != kNoTarget) {
      const float logit = element<float>(head.target_logits, row, 0);
      const float slope = head.loss.cap > 0 ? slope_of_cap<1>(logit, head.loss.cap).at[0] : 1;
      store(head.loss.logits, row, head.target(row), -rest * slope);
    }
  }

  if (threadIdx.x == 0) element<float>(head.factors, row, 0) = factor;
  for (int col = threadIdx.x * kPackWidth; col < head.x.cols; col += blockDim.x * kPackWidth) {
    store_vector(head.scaled_x, row, col, factor * load_vector<kPackWidth>(head.x, row, col));
  }
}

void launch_loss(const Head& head, cudaStream_t stream) {
  target_logits_kernel<<<blocks_for(head.x.rows * kWarp), kThreads, 0, stream>>>(head);
  if (head.loss.cap > 0) {
    launch_gemm</*kTransposeB=*/true>(head.x, head.w, Exponentiate<true>{head}, stream);
  } else {
    launch_gemm</*kTransposeB=*/true>(head.x, head.w, Exponentiate<false>{head}, stream);
  }
  close_rows_kernel<<<head.x.rows, kClosingThreads, 0, stream>>>(head);
}

void scale_rows(CudaOps& ops, In factors, Out x) {
  const auto launch = up_to<kPackWidth>(ops, "head_loss", kArithmetic, {x});
  for_each(launch, x.rows, x.cols,
           [=] __device__(auto at) { at.store(x, element<float>(factors, at.row, 0) * at.load(x)); });
}

bool head_fits(In x, const LinearWeights& head, In logits) {
  return !head.bias && vectorizable(kPackWidth, {x, head.w, logits});
}

void chunk_loss(CudaOps& ops, In x, const LinearWeights& weights, In targets, LossOptions options, Out logits, Out loss,
                Out dx) {
  const Scratch target_logits = ops.scratch(x.rows, 1, DType::f32);
  const Scratch rests = ops.scratch(x.rows, ceil_div(logits.cols, kTileCols), DType::f32);
  const Scratch factors = ops.scratch(x.rows, 1, DType::f32);
  const Scratch scaled_x = ops.scratch_like(x);
  const Head head{.x = x,
                  .w = weights.w,
                  .loss = Loss(logits, targets, options, loss),
                  .target_logits = target_logits,
                  .rests = rests,
                  .factors = factors,
                  .scaled_x = scaled_x};
  ops.queue("head_loss", [&] { launch_loss(head, ops.stream()); });
  if (!dx) return;
  ops.head_backward(scaled_x, weights, options, /*dlogits=*/logits, dx);
  scale_rows(ops, factors, dx);
}

}  // namespace
}  // namespace hopper

extern const HeadKernels kSoftmaxInWgmma{.fits = hopper::head_fits, .launch = hopper::chunk_loss};

}  // namespace handspun::cuda
