// The two softmaxes: over the keys, for attention's definition, and over the vocabulary, for the loss.
#include <cuda_pipeline_primitives.h>

#include "cuda/kernels/cross_entropy.cuh"

namespace handspun::cuda {

// ---- Over the keys. A warp takes a row of scores (Q, K), and its lanes take every 32nd key.

namespace {

__global__ void __launch_bounds__(kThreads) causal_softmax_kernel(Out scores, int64_t window) {
  const int64_t query = thread_index() / kWarp;
  const int lane = lane_index();
  if (query >= scores.rows) return;
  const int64_t last = query + scores.cols - scores.rows;  // the query's own position: it sees keys first to last
  const int64_t first = window > 0 && last > window ? last - window : 0;

  float max = kLowest;  // subtracting the maximum keeps exp from overflowing
  for (int64_t key = first + lane; key <= last; key += kWarp) max = fmaxf(max, load(scores, query, key));
  max = warp_max(max);

  float sum = 0;
  for (int64_t key = first + lane; key <= last; key += kWarp) sum += fast_exp(load(scores, query, key) - max);
  sum = warp_sum(sum);

  __syncwarp();  // a lane now overwrites what another has read
  for (int64_t key = lane; key < scores.cols; key += kWarp) {
    const bool visible = first <= key && key <= last;
    store(scores, query, key, visible ? fast_exp(load(scores, query, key) - max) / sum : 0);
  }
}

// dscores = p·(dp - Σ p·dp), where dscores arrives as dp.
__global__ void __launch_bounds__(kThreads) causal_softmax_backward_kernel(In p, Out dscores) {
  const int64_t query = thread_index() / kWarp;
  const int lane = lane_index();
  if (query >= p.rows) return;

  float delta = 0;
  for (int64_t key = lane; key < p.cols; key += kWarp) delta += load(p, query, key) * load(dscores, query, key);
  delta = warp_sum(delta);

  for (int64_t key = lane; key < p.cols; key += kWarp) {
    store(dscores, query, key, load(p, query, key) * (load(dscores, query, key) - delta));
  }
}

}  // namespace

void CudaOps::causal_softmax(Out scores, int64_t window) {
  const int64_t blocks = blocks_for(scores.rows * kWarp);
  queue("causal_softmax", [&] { causal_softmax_kernel<<<blocks, kThreads, 0, stream()>>>(scores, window); });
}

void CudaOps::causal_softmax_backward(In p, Out dscores) {
  const int64_t blocks = blocks_for(p.rows * kWarp);
  queue("causal_softmax_backward",
        [&] { causal_softmax_backward_kernel<<<blocks, kThreads, 0, stream()>>>(p, dscores); });
}

// ---- Over the vocabulary. cross_entropy.cuh has the mathematics, and these kernels bring it a row.

namespace {

constexpr int kLossThreads = 512;

// W is 1 in the plain form, and 8 in the vectorized one. Both passes read global memory. Few rows are in flight on a
// GeForce card (14 MB of them on an RTX 4070, which has 36 MB of L2 cache), so there the second costs little.
template <int W>
__global__ void __launch_bounds__(kLossThreads) cross_entropy_kernel(Loss arguments) {
  cross_entropy_of_row<W>(arguments, [&](int col) { return load_vector<W>(arguments.logits, blockIdx.x, col); });
}

// What limits that on an H100: a thread has only one load in flight, and 132 SMs have more rows in hand than the L2
// cache keeps. What lifts the limit: ask for the whole row at once, into shared memory, and read it there both times.
// A thread reads only what it copied itself, so it needs no barrier.
__global__ void __launch_bounds__(kLossThreads, 2) cross_entropy_in_shared_kernel(Loss arguments) {
  extern __shared__ Pack shared_row[];
  const Out& logits = arguments.logits;
  for (int i = threadIdx.x; i < logits.cols / kPackWidth; i += blockDim.x) {
    __pipeline_memcpy_async(&shared_row[i], &element<bf16>(logits, blockIdx.x, i * kPackWidth), sizeof(Pack));
  }
  __pipeline_commit();
  __pipeline_wait_prior(0);
  cross_entropy_of_row<kPackWidth>(arguments, [&](int col) {
    const Pack pack = shared_row[static_cast<unsigned>(col) / kPackWidth];
    return unpack(pack);
  });
}

void launch_loss(CudaOps& ops, void (*kernel)(Loss), int64_t shared_bytes, Out logits, In targets, LossOptions options,
                 Out loss) {
  const int64_t threads = std::min<int64_t>(round_up(ceil_div(logits.cols, kPackWidth), kWarp), kLossThreads);
  const Loss arguments(logits, targets, options, loss);
  ops.queue("cross_entropy", [&] { kernel<<<logits.rows, threads, shared_bytes, ops.stream()>>>(arguments); });
}

template <int W>
void launch_cross_entropy(CudaOps& ops, Out logits, In targets, LossOptions options, Out loss) {
  launch_loss(ops, cross_entropy_kernel<W>, /*shared_bytes=*/0, logits, targets, options, loss);
}

bool vectorized_fits(In logits, LossOptions /*options*/) { return vectorizable(kPackWidth, {logits}); }

// An H100's SM has 228 kB, so one block can load its row while another computes. GPT-2's row is 98 kB.
constexpr int kLongestSharedRowBytes = 112 * 1024;

bool in_shared_fits(In logits, LossOptions options) {
  return vectorized_fits(logits, options) && logits.cols * sizeof(bf16) <= kLongestSharedRowBytes;
}

// A kernel must ask for more than 48 kB of shared memory. queue() reports a refusal.
void launch_in_shared(CudaOps& ops, Out logits, In targets, LossOptions options, Out loss) {
  const auto kernel = cross_entropy_in_shared_kernel;
  ops.queue("cross_entropy",
            [&] { cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kLongestSharedRowBytes); });
  launch_loss(ops, kernel, logits.cols * sizeof(bf16), logits, targets, options, loss);
}

}  // namespace

extern const CrossEntropyKernels kLossInShared{.fits = in_shared_fits, .launch = launch_in_shared};
extern const CrossEntropyKernels kLossVectorized{.fits = vectorized_fits, .launch = launch_cross_entropy<kPackWidth>};

void CudaOps::cross_entropy(Out logits, In targets, LossOptions options, Out loss) {
  const CrossEntropyKernels* tuned = variants.choose<CrossEntropyKernels>(logits, options);
  if (tuned != nullptr) return tuned->launch(*this, logits, targets, options, loss);
  launch_cross_entropy<1>(*this, logits, targets, options, loss);
}

void CudaOps::head_chunk_loss(In x, const LinearWeights& head, In targets, LossOptions options, Out logits, Out loss,
                              Out dx) {
  const HeadKernels* tuned = variants.choose<HeadKernels>(x, head, logits);
  if (tuned != nullptr) return tuned->launch(*this, x, head, targets, options, logits, loss, dx);
  DefaultOps::head_chunk_loss(x, head, targets, options, logits, loss, dx);
}

}  // namespace handspun::cuda
