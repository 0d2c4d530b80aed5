// How a block of Hopper's attention gets its tiles. All three kernels work this way.
//
// A job is some rows of one head, which the block owns, and the rows of the other side that are streamed past them.
// Each consumer (specialized.cuh) computes 64 of the owned rows.
//
// A job is only a few steps long. So a block is persistent: it stays on its SM for many jobs, and the producer fetches
// the next job's tiles during this one. No block waits for another.
#pragma once

#include "cuda/kernels/attention.cuh"
#include "cuda/kernels/hopper/specialized.cuh"

namespace handspun::cuda::hopper {

enum class Pass { forward, dq, dkv };

// The kernels' argument. The engine reads the maps from there, so it is a __grid_constant__.
struct Work : AttentionShape {
  Work(In q, In k, AttentionOptions options) : AttentionShape(q, k, options), sequences(options.sequences) {}

  int sequences;
  CUtensorMap owned[2]{}, streamed[2]{};  // one pair is q and dy, and the other k and v
};

// What the dq kernel leaves for the dkv kernel about each query. A head's list is filled up to whole tiles with zeros.
struct alignas(8) Statistics {
  float logsumexp, delta;
};

constexpr int whole_tiles(int rows) { return (rows + kGroupRows - 1) / kGroupRows * kGroupRows; }

// A kernel's sizes: kConsumerCount warpgroups stream kStepRows rows at a time through kStageCount stages.
template <Pass kPass, int kHeadSize, int kConsumerCount, int kStepRows, int kStageCount>
struct Plan {
  static constexpr int D = kHeadSize;
  static constexpr int kConsumers = kConsumerCount;
  static constexpr int kStep = kStepRows;
  static constexpr int kStages = kStageCount;
  static constexpr bool kOwnsKeys = kPass == Pass::dkv;
  static constexpr int kOwnedRows = kConsumers * kGroupRows;
  static constexpr int kOwnedTiles = kPass == Pass::forward ? 1 : 2;
  static constexpr int kThreads = (kConsumers + 1) * kGroupThreads;
  using RegisterShares = Registers<kConsumers, /*kForProducer=*/24>;

  struct Shared {
    Tile<kOwnedRows, D> owned[2][kOwnedTiles];  // this job's and the next one's
    Tile<kStep, D> streamed[kStages][2];
    alignas(16) Statistics statistics[kStages][kOwnsKeys ? kStep : 1];
    Ring<2> owned_ring;
    Ring<kStages> streamed_ring;
  };
};

// ---- Jobs.

struct Job {
  int sequence, head;  // a head of k and v if the block owns keys
  int top;             // the first of the owned rows
  int begin, end;      // the streamed rows
};

// A block's jobs. They come in pairs, a long one and a short one of the same head, so that all blocks get the same work
// with no counter to share. Neighbouring blocks have the same head, and find it in the L2 cache.
template <class P>
class Jobs {
 public:
  __host__ __device__ static unsigned pairs_in_grid(const Work& work) {
    return work.sequences * heads(work) * pairs_in_head(work);
  }

  __device__ explicit Jobs(const Work& work) : work_(work) {}

  __device__ bool done() const { return pair_ >= pairs_in_grid(work_); }
  __device__ unsigned number() const { return number_; }  // how many came before the current one

  __device__ void advance() {
    ++number_;
    is_short_ = !is_short_ && short_rank() != long_rank();  // the middle one of an odd number has no partner
    if (!is_short_) pair_ += gridDim.x;
  }

  // Rank 0 has the most to do: the first keys, or the last queries. So tiles of queries are counted from the end, and
  // the shortest may start above row 0.
  __device__ Job current() const {
    const unsigned head_index = pair_ / pairs_in_head(work_);
    const int rank = is_short_ ? short_rank() : long_rank();
    Job job;
    job.sequence = head_index / heads(work_);
    job.head = head_index % heads(work_);
    if constexpr (P::kOwnsKeys) {
      job.top = rank * P::kOwnedRows;
      job.begin = job.top;
      job.end = min(job.top + P::kOwnedRows + work_.window, work_.queries);
    } else {
      job.top = whole_tiles(work_.queries) - (rank + 1) * P::kOwnedRows;
      const int position = job.top + work_.keys - work_.queries;
      job.begin = max(position - work_.window, 0) / P::kStep * P::kStep;
      job.end = min(position + P::kOwnedRows, work_.keys);
    }
    return job;
  }

 private:
  __host__ __device__ static int heads(const Work& work) { return P::kOwnsKeys ? work.kv_heads : work.heads; }
  __host__ __device__ static int jobs_in_head(const Work& work) {
    return (work.queries + P::kOwnedRows - 1) / P::kOwnedRows;
  }
  __host__ __device__ static int pairs_in_head(const Work& work) { return (jobs_in_head(work) + 1) / 2; }

  __device__ int long_rank() const { return pair_ % pairs_in_head(work_); }
  __device__ int short_rank() const { return jobs_in_head(work_) - 1 - long_rank(); }

  const Work& work_;
  unsigned pair_ = blockIdx.x;
  unsigned number_ = 0;
  bool is_short_ = false;
};

// A job's place among the streamed rows. Keys meet each tile of queries once for every head in their group.
template <class P>
struct Step {
  int row;
  int member = 0;

  __device__ void advance(const Work& work) {
    if (P::kOwnsKeys && ++member < work.group) return;
    member = 0;
    row += P::kStep;
  }
};

// ---- The start of a block.

template <class P>
__device__ typename P::Shared& set_up_shared_memory() {
  auto& shared = shared_memory_as<typename P::Shared>();
  if (threadIdx.x == 0) {
    shared.owned_ring.init(P::kConsumers * kGroupWarps);
    shared.streamed_ring.init(P::kConsumers * kGroupWarps);
    fence_before_copies();
  }
  __syncthreads();
  return shared;
}

// ---- The producer: the last warpgroup. Only a block that owns keys needs `statistics`, (B·H, whole_tiles(T)).

template <class P>
__device__ void produce(const Work& work, typename P::Shared& shared, const Statistics* statistics = nullptr) {
  P::RegisterShares::give_up();
  if (threadIdx.x % kGroupThreads != 0) return;

  constexpr int kStageBytes = sizeof shared.streamed[0] + (P::kOwnsKeys ? sizeof shared.statistics[0] : 0);
  unsigned turn = 0;
  for (Jobs<P> jobs(work); !jobs.done(); jobs.advance()) {
    const Job job = jobs.current();
    Barrier& owned_full = shared.owned_ring.begin_filling(jobs.number(), sizeof shared.owned[0]);
#pragma unroll
    for (int i = 0; i < P::kOwnedTiles; ++i) {
      shared.owned[jobs.number() % 2][i].fetch(work.owned[i], job.sequence, job.head, job.top, owned_full);
    }

    const int first_head = P::kOwnsKeys ? job.head * work.group : job.head / work.group;
#pragma unroll 1
    for (Step<P> step{job.begin}; step.row < job.end; step.advance(work), ++turn) {
      const int stage = turn % P::kStages;
      const int head = first_head + step.member;
      Barrier& full = shared.streamed_ring.begin_filling(turn, kStageBytes);
      shared.streamed[stage][0].fetch(work.streamed[0], job.sequence, head, step.row, full);
      shared.streamed[stage][1].fetch(work.streamed[1], job.sequence, head, step.row, full);
      if constexpr (P::kOwnsKeys) {
        const int64_t head_index = job.sequence * work.heads + head;
        fetch_bytes(shared.statistics[stage], statistics + head_index * whole_tiles(work.queries) + step.row, full);
      }
    }
  }
}

// ---- A consumer.

template <class P>
class Consumer {
 public:
  using OwnedTile = Tile<P::kOwnedRows, P::D>;
  using Scores = Accumulator<P::kStep>;  // (64 owned rows, kStep streamed rows)

  __device__ Consumer(const Work& work, typename P::Shared& shared) : work_(work), shared_(shared), jobs_(work) {
    P::RegisterShares::take();
  }

  // Returns false if no job is left. The owned tiles may still be on their way.
  __device__ bool begin_job() {
    if (jobs_.done()) return false;
    job_ = jobs_.current();
    step_ = {job_.begin};
    const bool reversed = jobs_.number() % 2 == 1;  // the consumers take turns at the longest rows
    offset_ = kGroupRows * (reversed ? P::kConsumers - 1 - index_ : index_);
    return true;
  }

  __device__ void wait_for_owned() { shared_.owned_ring.wait_until_full(jobs_.number()); }
  __device__ OwnedTile& owned(int which) { return shared_.owned[jobs_.number() % 2][which]; }
  __device__ int offset() const { return offset_; }  // of the consumer's rows in those tiles

  __device__ void end_job() {
    fence_before_copies();  // store() has written to the owned tiles
    shared_.owned_ring.release(jobs_.number());
    jobs_.advance();
  }

  // Calls body(stage) for each of the job's steps in which the consumer sees anything.
  template <class Body>
  __device__ void for_each_step(Body body) {
#pragma unroll 1
    for (; step_.row < job_.end; step_.advance(work_), ++turn_) {
      shared_.streamed_ring.wait_until_full(turn_);
      const bool sees_any = greatest_distance() >= 0 && least_distance() <= work_.window;
      if (exists(job_.top + offset_) && sees_any) body(turn_ % P::kStages);
      shared_.streamed_ring.release(turn_);
    }
  }

  // Sets the step's hidden scores to -inf. A key is visible if it lies from 0 to `window` positions behind the query.
  // Most tiles hide nothing. In the others, comparing with a constant takes one instruction for each score.
  __device__ void mask(Scores& scores) const {
    constexpr int kSign = P::kOwnsKeys ? -1 : 1;  // a row further down is a later query, or a later key
    const int distance = corner_distance() + kSign * (lane_row(0) - lane_col());  // of the lane's first score
    if (least_distance() < 0) {
      scores.for_each([&](float& score, int half, int col) {
        if (distance < kSign * (col - 8 * half)) score = -INFINITY;
      });
    }
    if (greatest_distance() > work_.window) {
      scores.for_each([&](float& score, int half, int col) {
        if (distance - work_.window > kSign * (col - 8 * half)) score = -INFINITY;
      });
    }
  }

  __device__ int row(int half) const { return job_.top + offset_ + lane_row(half); }  // in the sequence
  __device__ bool exists(int row) const { return row >= 0 && row < work_.queries; }
  __device__ bool has_pack(int row, int index) const { return exists(row) && kPackWidth * index < work_.head_size; }
  __device__ int64_t head_index() const { return job_.sequence * work_.heads + job_.head; }  // among B·H

  // The start of the job's head in one row of x.
  template <class Void>
  __device__ auto* start_of_row(const Tensor<Void>& x, int row) const {
    return &element<bf16>(x, int64_t{job_.sequence} * work_.queries + row, job_.head * work_.head_size);
  }

  // Writes the warp's rows of x. A lane holds only 4 bytes in a row, so they go by way of the same rows of an owned
  // tile, which no other warp reads, and leave a pack at a time.
  __device__ void store(const Accumulator<P::D>& sums, OwnedTile& spare, const Out& x) const {
    sums.rounded().store(/*left=*/0, spare, offset_);
    __syncwarp();
    constexpr int kPacks = P::D / kPackWidth;  // in a row
#pragma unroll
    for (int first = 0; first < kWarpRows; first += kWarp / kPacks) {
      const int tile_row = offset_ + warp_row() + first + lane_index() / kPacks;
      const int index = threadIdx.x % kPacks;
      if (!has_pack(job_.top + tile_row, index)) continue;
      reinterpret_cast<Pack*>(start_of_row(x, job_.top + tile_row))[index] = spare.pack(tile_row, index);
    }
  }

 private:
  static constexpr int kQueries = P::kOwnsKeys ? P::kStep : kGroupRows;  // in a tile of scores
  static constexpr int kKeys = P::kOwnsKeys ? kGroupRows : P::kStep;

  // How far the key lies behind the query: for the step's first score, and at the two extremes.
  __device__ int corner_distance() const {
    const int mine = job_.top + offset_;
    return P::kOwnsKeys ? step_.row - mine : mine + work_.keys - work_.queries - step_.row;
  }
  __device__ int least_distance() const { return corner_distance() - (kKeys - 1); }
  __device__ int greatest_distance() const { return corner_distance() + (kQueries - 1); }

  const Work& work_;
  typename P::Shared& shared_;
  const int index_ = warpgroup_index();
  Jobs<P> jobs_;
  Job job_{};
  Step<P> step_{};
  int offset_ = 0;
  unsigned turn_ = 0;  // steps so far, of all jobs
};

}  // namespace handspun::cuda::hopper
