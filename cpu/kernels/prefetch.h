// Memory that a GEMM will need soon. Asking for it all at once would stall the core until most of it had come. So it
// is cut into runs of four cache lines, and the micro-kernel asks for one run every few steps of its sum.
#pragma once

#include "cpu/kernels/simd.h"

namespace handspun::HANDSPUN_ISA {

constexpr int kRunFloats = 4 * kCacheLine;
constexpr int kFewestStepsPerRun = 8;

struct PrefetchRuns {
  const float* const* starts;
  int64_t count;
};

// How many runs the micro-kernel can ask for in a sum of `depth` steps.
inline int max_prefetch_runs(int64_t depth) { return (depth - 1) / kFewestStepsPerRun; }

// c goes from L2 to L1 only so many steps before it is needed, or b would push it out again.
constexpr int kStepsToFetchC = 32;

// The runs are spread over the steps before that, an even number apart.
inline int steps_between_runs(int depth, int runs) {
  return max((depth - kStepsToFetchC) / runs / 2 * 2, kFewestStepsPerRun);
}

template <Cache kInto, int kFloats>
INLINED inline void prefetch_floats(const float* p, int64_t offset = 0) {
  UNROLLED for (int line = 0; line < kFloats; line += kCacheLine) prefetch<kInto>(p, offset + line);
}

// GCC drops a call of a function that only prefetches, so it must be inlined.
INLINED inline void prefetch_now(PrefetchRuns runs) {
  for (int64_t run = 0; run < runs.count; ++run) prefetch_floats<Cache::l2, kRunFloats>(runs.starts[run]);
}

// What does not fit in the queue is left to the hardware's prefetcher.
class PrefetchQueue {
 public:
  void add(In x) {
    const int64_t runs_per_row = ceil_div(x.cols, kRunFloats);
    int64_t count = added_;
    for (int64_t i = 0; i < x.rows && count + runs_per_row <= kCapacity; ++i) {
      for (int64_t j = 0; j < runs_per_row; ++j) starts_[count++] = row(x, i) + j * kRunFloats;
    }
    added_ = count;
  }

  // Up to `limit` runs that have not been taken yet.
  PrefetchRuns take(int limit) {
    const PrefetchRuns runs{.starts = starts_ + taken_, .count = min(limit, added_ - taken_)};
    taken_ += runs.count;
    return runs;
  }

  int added() const { return added_; }

 private:
  static constexpr int kCapacity = 512;
  const float* starts_[kCapacity];
  int added_ = 0;
  int taken_ = 0;
};

}  // namespace handspun::HANDSPUN_ISA
