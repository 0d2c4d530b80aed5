// The loss of one token and its gradient: loss = log Σ exp(z) - z[target], and dz = softmax(z) - (1 at the target).
#pragma once

#include "cuda/kernels/loops.cuh"

namespace handspun::cuda {

// cap·tanh(z / cap), by tanh(t) = 2·sigmoid(2t) - 1. A cap of 0 stands for none.
template <int W>
__device__ Values<W> capped(Values<W> z, float cap) {
  if (cap == 0) return z;
  const float steepness = 2 * fast_inverse(cap);
  return z.map([=](float v) { return 2 * cap * sigmoid(steepness * v) - cap; });
}

// Its slope, 1 - tanh², from its result.
template <int W>
__device__ Values<W> slope_of_cap(Values<W> capped_z, float cap) {
  return 1 - capped_z * capped_z * fast_inverse(cap * cap);
}

// `values` with the columns from `vocab` on replaced. Only a row's last few vectors have any.
template <int W>
__device__ Values<W> padded(Values<W> values, int col, int vocab, float padding) {
  if (col + W <= vocab) return values;
  return Values<W>::from([&](int i) { return col + i < vocab ? values.at[i] : padding; });
}

// What a kernel needs of the op's arguments.
struct Loss {
  Out logits;
  In targets;
  int vocab;
  float cap;
  In count;
  Out loss;

  Loss(Out logits, In targets, LossOptions options, Out loss)
      : logits(logits),
        targets(targets),
        vocab(static_cast<int>(options.vocab)),
        cap(static_cast<float>(options.cap)),
        count(options.count),
        loss(loss) {}

  __device__ float one_over_count() const { return present(count) ? 1 / element<float>(count, 0, 0) : 1; }
};

// A block takes a row of logits (N, V padded), and each thread W at a time, which it gets from read(col).
// The softmax in softmax.cu reads a row three times. An online softmax needs two, by finding maximum and sum together.
template <int W, class Read>
__device__ void cross_entropy_of_row(const Loss& arguments, Read read) {
  const Out logits = arguments.logits;
  const float cap = arguments.cap;
  const int64_t row = blockIdx.x;
  const int cols = logits.cols;
  const int step = blockDim.x * W;
  const int target = element<int32_t>(arguments.targets, row, 0);
  const int vocab = target == kNoTarget ? 0 : arguments.vocab;  // with no target, the whole row is padding
  const bool scored = vocab > 0;
  const float target_logit = scored && threadIdx.x == 0 ? capped<1>(load(logits, row, target), cap).at[0] : 0;

  // First pass. A thread keeps Σ exp(z - max) for its own maximum so far, and rescales it when that rises.
  float max = kLowest;
  float sum = 0;
  int col = threadIdx.x * W;
#pragma unroll 1
  for (; col < cols; col += step) {
    const Values<W> z = padded(capped(read(col), cap), col, vocab, -INFINITY);
    const float new_max = fmaxf(max, z.max());
    sum = sum * fast_exp(max - new_max) + (z - new_max).template map<fast_exp>().sum();
    max = new_max;
  }
  const float row_max = block_max(max);
  const float row_sum = block_sum(sum * fast_exp(max - row_max));
  if (threadIdx.x == 0) {
    element<float>(arguments.loss, row, 0) = scored ? logf(row_sum) + (row_max - target_logit) : 0;
  }

  // Second pass: the gradient. It goes backwards, since what was read last is the likeliest to be in a cache.
  const float one_over_count = arguments.one_over_count();
  const float one_over_sum = 1 / row_sum;
#pragma unroll 1
  for (col -= step; col >= 0; col -= step) {
    const Values<W> z = capped(read(col), cap);
    Values<W> dz = (z - row_max).template map<fast_exp>() * one_over_sum;
    if (col <= target && target < col + W) dz = dz - Values<W>::from([&](int i) { return col + i == target ? 1 : 0; });
    if (cap > 0) dz = dz * slope_of_cap(z, cap);
    store_vector(logits, row, col, padded(one_over_count * dz, col, vocab, 0));
  }
}

}  // namespace handspun::cuda
