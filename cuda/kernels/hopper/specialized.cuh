// Specialized warps, which all of Hopper's kernels have. A block's first warpgroups are consumers, which compute. Its
// last is the producer: it gives its registers to the consumers, and one of its threads starts all the copies.
//
//   producer:  wait until empty --> start the copies --(TMA)--> full
//   consumer:  wait until full ---> compute -----------------> empty
#pragma once

#include "cuda/kernels/hopper/wgmma.cuh"

namespace handspun::cuda::hopper {

// The barriers of kStages buffers that are used in turn. Turn t has stage t % kStages, and is its barriers' phase
// t / kStages.
template <int kStages>
class Ring {
 public:
  __device__ void init(int consumer_warps) {
    for (Barrier& barrier : full_) barrier.init(1);
    for (Barrier& barrier : empty_) barrier.init(consumer_warps);
  }

  // For the producer. Returns the barrier to which the turn's copies report.
  __device__ Barrier& begin_filling(unsigned turn, int bytes) {
    if (turn >= kStages) empty_[turn % kStages].wait(turn / kStages - 1);
    Barrier& full = full_[turn % kStages];
    full.arrive_and_expect(bytes);
    return full;
  }

  // For all lanes of each consumer warp.
  __device__ void wait_until_full(unsigned turn) { full_[turn % kStages].wait(turn / kStages); }
  __device__ void release(unsigned turn) { empty_[turn % kStages].arrive_as_warp(); }
  // For a stage that both producers of a pair write to.
  __device__ void release_in_both(unsigned turn) { empty_[turn % kStages].arrive_as_warp_in_both(); }

 private:
  Barrier full_[kStages], empty_[kStages];
};

// Descriptors live in uniform registers, one for a whole warp. A shuffle shows the compiler that the lanes agree.
__device__ inline int same_in_warp(int value) { return __shfl_sync(kAllLanes, value, 0); }
__device__ inline int warpgroup_index() { return same_in_warp(threadIdx.x / kGroupThreads); }

template <class Shared>
__device__ Shared& shared_memory_as() {
  extern __shared__ __align__(1024) char bytes[];
  return *static_cast<Shared*>(__cvta_shared_to_generic(same_in_warp(shared_address(bytes))));
}

// Registers for each thread, in multiples of 8. All start with an equal share of the SM's 65,536. Consumers can take
// only what the producer gives up, and would wait for ever for more.
template <int kConsumers, int kForProducer>
struct Registers {
  static constexpr int kAtStart = 65536 / kGroupThreads / (kConsumers + 1) / 8 * 8;
  static constexpr int kForConsumer = kAtStart + (kAtStart - kForProducer) / kConsumers / 8 * 8;

  __device__ static void give_up() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kForProducer)); }
  __device__ static void take() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kForConsumer)); }
};

// ---- Launching. A block takes all of an SM's registers and most of its shared memory, and stays there to the end.

inline unsigned multiprocessors() {
  int card = 0;
  int count = 0;
  check(cudaGetDevice(&card), "asking for the card");
  check(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, card), "counting the card's multiprocessors");
  return count;
}

// A kernel must ask for more than 48 kB.
template <class Shared, class Kernel>
void allow_shared_memory(Kernel kernel) {
  static_assert(sizeof(Shared) <= 227 * 1024);
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(Shared)),
        "asking for a kernel's shared memory");
}

}  // namespace handspun::cuda::hopper
