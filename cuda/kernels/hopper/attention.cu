// Flash attention for Hopper, after FlashAttention-3 (Shah and others, 2024). Read ../attention.cu first: the
// mathematics and the three kernels are the same.
//
// What limits that form on an H100: mma.sync reaches only part of the tensor cores' speed, and its warps spend their
// instructions on copies and on ldmatrix.
// What lifts the limit: TMA brings the tiles (copies.cuh) and wgmma multiplies them (wgmma.cuh), both in the
// background, so the threads are left with little but the softmax. A consumer does one thing at a time: GEMM, softmax,
// GEMM. The block's other consumers fill the gaps, as each drifts to its own pace (pipeline.cuh).
#include "cuda/kernels/hopper/pipeline.cuh"

namespace handspun::cuda {
namespace hopper {
namespace {

// ---- Forward. A block owns queries, and streams k and v.
//
// The online softmax keeps each row's sums relative to a base. Any base gives the same y if nothing overflows. So it
// moves up to the row's maximum only when a weight would pass 2^8, and most steps rescale nothing.
constexpr float kHeadroom = 8;

template <int kCols>
__device__ PerRow lane_max(Accumulator<kCols>& scores) {
  PerRow highest = PerRow::from([&](int half) { return scores.get(half, 0); });
  scores.for_each([&](float score, int half, int /*col*/) { highest.at[half] = fmaxf(highest.at[half], score); });
  return highest;
}

template <class P>
__global__ void __launch_bounds__(P::kThreads, 1)
    attention_kernel(const __grid_constant__ Work work, Out y, Out saved) {
  auto& shared = set_up_shared_memory<P>();
  if (warpgroup_index() == P::kConsumers) return produce<P>(work, shared);

  for (Consumer<P> consumer(work, shared); consumer.begin_job(); consumer.end_job()) {
    auto& q_tile = consumer.owned(0);
    consumer.wait_for_owned();
    Accumulator<P::D> output{};
    PerRow base = kLowest;
    PerRow sum = 0;  // of this lane's columns only, until the end
    consumer.for_each_step([&](int stage) {
      auto& [k_tile, v_tile] = shared.streamed[stage];
      Accumulator<P::kStep> p;  // first q·kᵀ, then the weights
      begin_gemms();
      p.start_a_times_b_transposed(q_tile, consumer.offset(), k_tile);
      finish_gemms(p);
      consumer.mask(p);

      const PerRow highest = work.scale_log2 * lane_max(p);
      const bool too_high = highest.at[0] > base.at[0] + kHeadroom || highest.at[1] > base.at[1] + kHeadroom;
      if (__any_sync(kAllLanes, too_high)) {
        const PerRow new_base =
            PerRow::from([&](int half) { return warp_max(fmaxf(base.at[half], highest.at[half]), kLanesInRow); });
        const PerRow rescale = (base - new_base).map(fast_exp2);
        base = new_base;
        sum = sum * rescale;
        output.scale_rows(rescale);
      }
      p.for_each([&](float& score, int half, int /*col*/) {
        score = fast_exp2(score * work.scale_log2 - base.at[half]);
        sum.at[half] += score;
      });

      auto weights = p.rounded();
      begin_gemms(output, weights);
      output.start_adding_a_times_b(weights, v_tile);
      finish_gemms(output);
    });

    sum = sum.map([](float part) { return warp_sum(part, kLanesInRow); });
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int query = consumer.row(half);
      if (!present(saved) || !consumer.exists(query) || lane_in_row() != 0) continue;
      element<float>(saved, consumer.head_index(), query) = base.at[half] + __log2f(sum.at[half]);
    }
    output.scale_rows(sum.map(fast_inverse));
    consumer.store(output, /*spare=*/q_tile, y);
  }
}

// ---- Backward. There are as many queries as keys.

// The 4 lanes of a row take 4 neighbouring packs at a time. Odd rows take them in another order, or the swizzle would
// put them in the same banks as the row above.
__device__ inline int pack_index(int turn) { return kLanesInRow * (turn ^ lane_row(0) % 2) + lane_in_row(); }

// Each of the lane's rows' logsumexp, and delta = Σ y·dy. y is asked for
// before the wait for dy, so that both are on their way together.
template <class P>
__device__ void find_statistics(Consumer<P>& consumer, const In& y, const In& saved, Statistics (&of_row)[2]) {
  constexpr int kPacks = P::D / kPackWidth / kLanesInRow;
  Pack y_packs[2][kPacks] = {};
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int query = consumer.row(half);
    of_row[half].logsumexp = consumer.exists(query) ? element<float>(saved, consumer.head_index(), query) : 0;
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      const int index = pack_index(i);
      if (!consumer.has_pack(query, index)) continue;
      y_packs[half][i] = reinterpret_cast<const Pack*>(consumer.start_of_row(y, query))[index];
    }
  }

  consumer.wait_for_owned();
  auto& dy_tile = consumer.owned(1);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    float part = 0;
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      const Pack dy_pack = dy_tile.pack(consumer.offset() + lane_row(half), pack_index(i));
      part += (unpack(y_packs[half][i]) * unpack(dy_pack)).sum();
    }
    of_row[half].delta = warp_sum(part, kLanesInRow);
  }
}

// A block owns q and dy, and streams k and v. It writes dq, and the statistics that the next kernel needs.
template <class P>
__global__ void __launch_bounds__(P::kThreads, 1)
    attention_dq_kernel(const __grid_constant__ Work work, In y, In saved, Statistics* statistics, Out dq) {
  auto& shared = set_up_shared_memory<P>();
  if (warpgroup_index() == P::kConsumers) return produce<P>(work, shared);

  for (Consumer<P> consumer(work, shared); consumer.begin_job(); consumer.end_job()) {
    auto& q_tile = consumer.owned(0);
    auto& dy_tile = consumer.owned(1);
    Statistics of_row[2];
    find_statistics(consumer, y, saved, of_row);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int query = consumer.row(half);
      if (query < 0 || lane_in_row() != 0) continue;
      statistics[consumer.head_index() * whole_tiles(work.queries) + query] = of_row[half];
    }

    Accumulator<P::D> dq_rows{};
    consumer.for_each_step([&](int stage) {
      auto& [k_tile, v_tile] = shared.streamed[stage];
      Accumulator<P::kStep> p, ds;
      begin_gemms();
      p.start_a_times_b_transposed(q_tile, consumer.offset(), k_tile);    // q·kᵀ
      ds.start_a_times_b_transposed(dy_tile, consumer.offset(), v_tile);  // dp
      finish_gemms(p, ds);
      consumer.mask(p);
      ds.for_each([&](float& value, int half, int col) {
        const float weight = fast_exp2(p.get(half, col) * work.scale_log2 - of_row[half].logsumexp);
        value = weight * (value - of_row[half].delta);
      });

      auto ds_rounded = ds.rounded();
      begin_gemms(dq_rows, ds_rounded);
      dq_rows.start_adding_a_times_b(ds_rounded, k_tile);
      finish_gemms(dq_rows);
    });
    dq_rows.scale_rows(work.scale);
    consumer.store(dq_rows, /*spare=*/q_tile, dq);
  }
}

// A block owns k and v, and streams q and dy of all the heads that share them. It writes dk and dv. It computes pᵀ and
// dsᵀ directly, with keys as rows. A query past the end has q = dy = 0 and adds nothing.
template <class P>
__global__ void __launch_bounds__(P::kThreads, 1)
    attention_dkv_kernel(const __grid_constant__ Work work, const Statistics* statistics, Out dk, Out dv) {
  auto& shared = set_up_shared_memory<P>();
  if (warpgroup_index() == P::kConsumers) return produce<P>(work, shared, statistics);

  for (Consumer<P> consumer(work, shared); consumer.begin_job(); consumer.end_job()) {
    auto& k_tile = consumer.owned(0);
    auto& v_tile = consumer.owned(1);
    consumer.wait_for_owned();
    Accumulator<P::D> dk_rows{}, dv_rows{};
    consumer.for_each_step([&](int stage) {
      auto& [q_tile, dy_tile] = shared.streamed[stage];
      Accumulator<P::kStep> p, ds;
      begin_gemms();
      p.start_a_times_b_transposed(k_tile, consumer.offset(), q_tile);    // k·qᵀ
      ds.start_a_times_b_transposed(v_tile, consumer.offset(), dy_tile);  // dpᵀ
      finish_gemms(p, ds);
      consumer.mask(p);

      // With the alignment known, one load brings the statistics of a lane's two neighbouring columns.
      const auto* of_col =
          static_cast<Statistics*>(__builtin_assume_aligned(&shared.statistics[stage][lane_col()], 16));
      p.for_each([&](float& score, int /*half*/, int col) {
        score = fast_exp2(score * work.scale_log2 - of_col[col].logsumexp);
      });
      ds.for_each([&](float& value, int half, int col) { value = p.get(half, col) * (value - of_col[col].delta); });

      auto p_rounded = p.rounded();
      auto ds_rounded = ds.rounded();
      begin_gemms(dv_rows, dk_rows, p_rounded, ds_rounded);
      dv_rows.start_adding_a_times_b(p_rounded, dy_tile);
      dk_rows.start_adding_a_times_b(ds_rounded, q_tile);
      finish_gemms(dv_rows, dk_rows);
    });
    dk_rows.scale_rows(work.scale);
    consumer.store(dk_rows, /*spare=*/k_tile, dk);
    consumer.store(dv_rows, /*spare=*/v_tile, dv);
  }
}

// ---- Launching.

// As many consumers as have the registers, and as many stages as fit an SM's 227 kB. None of this is tuned on a card.
struct SmallHeadPlans {
  using Forward = Plan<Pass::forward, kSmallHead, /*kConsumerCount=*/3, /*kStepRows=*/128, /*kStageCount=*/5>;
  using Dq = Plan<Pass::dq, kSmallHead, 3, 64, 8>;
  using Dkv = Plan<Pass::dkv, kSmallHead, 2, 64, 8>;
};

struct LargeHeadPlans {
  using Forward = Plan<Pass::forward, kLargeHead, 3, 64, 4>;
  using Dq = Plan<Pass::dq, kLargeHead, 2, 64, 3>;
  using Dkv = Plan<Pass::dkv, kLargeHead, 2, 64, 3>;
};

// One block for each SM.
template <class P, class Kernel, class... Arguments>
void launch(Kernel kernel, cudaStream_t stream, Work work, const In (&owned)[P::kOwnedTiles], const In (&streamed)[2],
            Arguments... arguments) {
  for (int i = 0; i < P::kOwnedTiles; ++i) {
    map_heads(owned[i], work.sequences, work.head_size, P::kOwnedRows, work.owned[i]);
  }
  for (int i = 0; i < 2; ++i) map_heads(streamed[i], work.sequences, work.head_size, P::kStep, work.streamed[i]);

  allow_shared_memory<typename P::Shared>(kernel);
  const unsigned blocks = std::min(Jobs<P>::pairs_in_grid(work), multiprocessors());
  kernel<<<blocks, P::kThreads, sizeof(typename P::Shared), stream>>>(work, arguments...);
}

template <class Plans>
void launch_forward(cudaStream_t stream, const Work& work, In q, In k, In v, Out y, Out saved) {
  using Forward = typename Plans::Forward;
  launch<Forward>(attention_kernel<Forward>, stream, work, /*owned=*/{q}, /*streamed=*/{k, v}, y, saved);
}

template <class Plans>
void launch_backward(cudaStream_t stream, const Work& work, In q, In k, In v, In y, In saved, In dy,
                     Statistics* statistics, Out dq, Out dk, Out dv) {
  using Dq = typename Plans::Dq;
  using Dkv = typename Plans::Dkv;
  launch<Dq>(attention_dq_kernel<Dq>, stream, work, /*owned=*/{q, dy}, /*streamed=*/{k, v}, y, saved, statistics, dq);
  launch<Dkv>(attention_dkv_kernel<Dkv>, stream, work, /*owned=*/{k, v}, /*streamed=*/{q, dy}, statistics, dk, dv);
}

void forward(CudaOps& ops, In q, In k, In v, AttentionOptions options, Out y, Out saved) {
  const Work work(q, k, options);
  const auto run = work.head_size <= kSmallHead ? launch_forward<SmallHeadPlans> : launch_forward<LargeHeadPlans>;
  ops.queue("attention", [&] { run(ops.stream(), work, q, k, v, y, saved); });
}

void backward(CudaOps& ops, In q, In k, In v, In y, In saved, In dy, AttentionOptions options, Out dq, Out dk, Out dv) {
  const Work work(q, k, options);
  const auto run = work.head_size <= kSmallHead ? launch_backward<SmallHeadPlans> : launch_backward<LargeHeadPlans>;
  const Scratch room = ops.scratch(1, saved.rows * whole_tiles(work.queries) * 2, DType::f32);
  auto* statistics = static_cast<Statistics*>(room.data);
  ops.queue("attention_backward", [&] { run(ops.stream(), work, q, k, v, y, saved, dy, statistics, dq, dk, dv); });
}

}  // namespace
}  // namespace hopper

extern const AttentionKernels kFlashWgmma{.fits = flash_fits, .forward = hopper::forward, .backward = hopper::backward};

}  // namespace handspun::cuda
