// A GEMM for Hopper that takes any epilogue: c (M, N) = a (M, K) · b (K, N), in bf16 with fp32 sums.
//
// Bare products stay with cuBLASLt. This one is for epilogues that do more than its own can, which are in
// mlp.cu and head.cu. Three ideas keep the tensor cores busy:
//  - Ping-pong. Two consumers take turns at the tensor cores, so one's epilogue hides behind the other's products.
//  - Persistence. A block stays for many tiles, and its producer fetches the next one's factors during this one.
//  - Pairs. Two blocks work one below the other and share b, which takes 30% off what they ask of the L2 cache.
#pragma once

#include "cuda/kernels/hopper/specialized.cuh"
#include "cuda/kernels/loops.cuh"

namespace handspun::cuda::hopper {

// A consumer's tile of c is as large as its registers allow: 192 sums in each thread.
constexpr int kTileRows = 2 * kGroupRows;
constexpr int kTileCols = 192;
constexpr int kStageDepth = kPanelCols;  // the terms of each sum that one stage holds
constexpr int kGemmStages = 5;
constexpr int kGemmConsumers = 2;
constexpr int kGemmThreads = (kGemmConsumers + 1) * kGroupThreads;
using GemmRegisters = Registers<kGemmConsumers, /*kForProducer=*/40>;

// The kernel's argument.
struct Factors {
  int M, N, K;
  CUtensorMap a{}, b{};

  __host__ __device__ int pairs_down() const { return ceil_div(M, kPair * kTileRows); }
  __host__ __device__ int tiles_across() const { return ceil_div(N, kTileCols); }
  __device__ int steps() const { return ceil_div(K, kStageDepth); }
};

template <bool kTransposeB>
struct GemmShared {
  struct Stage {
    Tile<kTileRows, kStageDepth> a;
    std::conditional_t<kTransposeB, Tile<kTileCols, kStageDepth>, Tile<kStageDepth, kTileCols>> b;
  };
  Stage stages[kGemmStages];
  Tile<kGroupRows, kPanelCols> spare[kGemmConsumers];
  Ring<kGemmStages> ring;
  Barrier may_multiply[kGemmConsumers];
};

// ---- Which tiles a block takes.

// The block's tile number n. The pairs take neighbouring tiles, along the shorter side of c first. So the smaller
// factor stays in the L2 cache, and the larger one crosses the memory bus once.
struct BlockTile {
  bool exists;
  int top, left;

  __device__ BlockTile(const Factors& factors, int n) {
    const int index = blockIdx.x / kPair + n * (gridDim.x / kPair);
    const int down = factors.pairs_down();
    const int across = factors.tiles_across();
    const bool is_wide = factors.N > factors.M;
    exists = index < down * across;
    top = ((is_wide ? index % down : index / across) * kPair + blockIdx.x % kPair) * kTileRows;
    left = (is_wide ? index / down : index % across) * kTileCols;
  }
};

// ---- What an epilogue gets.

// A lane's share of a finished tile, rounded to bf16: in each of 3 panels, one pack of each of 8 rows.
// 8 neighbouring lanes span a row of a panel, so that what they read and write is coalesced.
struct LaneTile {
  static constexpr int kPanels = kTileCols / kPanelCols;
  static constexpr int kLanesAcross = kPanelCols / kPackWidth;
  static constexpr int kLanesDown = kWarp / kLanesAcross;
  static constexpr int kRowsInHalf = kWarpRows / kLanesDown;  // for each of the consumer's two accumulators
  static constexpr int kRows = 2 * kRowsInHalf;

  Pack packs[kPanels][kRows];
  int top = 0, left = 0;             // of the lane's first pack
  int rows_left = 0, cols_left = 0;  // from there to the edges of c, which a tile may pass

  // From the first pack to another. These are constants once loops are unrolled, which makes addresses cheap.
  __device__ static int down(int i) { return i / kRowsInHalf * kGroupRows + i % kRowsInHalf * kLanesDown; }
  __device__ static int across(int panel) { return panel * kPanelCols; }

  __device__ int row(int i) const { return top + down(i); }
  __device__ int col(int panel) const { return left + across(panel); }
  __device__ bool has_row(int i) const { return down(i) < rows_left; }
  __device__ bool has_panel(int panel) const { return across(panel) < cols_left; }

  // A pack's place in a matrix of bf16 that has the shape of c. Past the edges, it reads as zeros and is not written.
  // An `if` would become a branch, across which the compiler overlaps nothing. So the instructions are predicated.
  __device__ Pack load(const In& x, int panel, int i) const {
    Pack pack{};
    asm volatile("{.reg .pred is; setp.ne.b32 is, %5, 0; @is ld.global.v4.b32 {%0, %1, %2, %3}, [%4];}"
                 : "+r"(pack.x), "+r"(pack.y), "+r"(pack.z), "+r"(pack.w)
                 : "l"(address(x, panel, i)), "r"(has_row(i) & has_panel(panel)));
    return pack;
  }

  __device__ void store(const Out& y, int panel, int i, Values<kPackWidth> values) const {
    const auto pair = [&](int first) { return round_pair(values.at[first], values.at[first + 1]); };
    asm volatile("{.reg .pred is; setp.ne.b32 is, %5, 0; @is st.global.v4.b32 [%4], {%0, %1, %2, %3};}"
                 :
                 : "r"(pair(0)), "r"(pair(2)), "r"(pair(4)), "r"(pair(6)), "l"(address(y, panel, i)),
                   "r"(has_row(i) & has_panel(panel)));
  }

  template <class Void>
  __device__ uint64_t address(const Tensor<Void>& x, int panel, int i) const {
    const uint64_t first = __cvta_generic_to_global(&element<bf16>(x, top, left));
    return first + (down(i) * x.stride + across(panel)) * sizeof(bf16);
  }

  __device__ static int first_row() { return warp_row() + lane_index() / kLanesAcross; }  // in the tile
  __device__ static int pack_in_panel() { return threadIdx.x % kLanesAcross; }

  __device__ void place(const BlockTile& tile, const Factors& factors) {
    top = tile.top + first_row();
    left = tile.left + pack_in_panel() * kPackWidth;
    rows_left = factors.M - top;
    cols_left = factors.N - left;
  }

  // wgmma leaves a lane only 2 neighbouring columns. So each panel goes through the warp's rows of `spare`.
  __device__ void fill_half(int half, const Accumulator<kTileCols>& sums, Tile<kGroupRows, kPanelCols>& spare) {
    const Rounded<kTileCols> pairs = sums.rounded();
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      pairs.store(/*left=*/panel * kPanelCols, spare, /*top=*/0);
      __syncwarp();
#pragma unroll
      for (int i = 0; i < kRowsInHalf; ++i) {
        packs[panel][half * kRowsInHalf + i] = spare.pack(first_row() + down(i), pack_in_panel());
      }
      __syncwarp();
    }
  }
};

// ---- The kernel.

template <bool kTransposeB>
__device__ void fetch_factors(const Factors& factors, GemmShared<kTransposeB>& shared) {
  unsigned turn = 0;
  for (int n = 0;; ++n) {
    const BlockTile tile(factors, n);
    if (!tile.exists) return;
#pragma unroll 1
    for (int k = 0; k < factors.K; k += kStageDepth, ++turn) {
      auto& stage = shared.stages[turn % kGemmStages];
      Barrier& full = shared.ring.begin_filling(turn, sizeof stage);  // the partner sends some of those bytes
      stage.a.fetch(factors.a, tile.top, k, full);
      stage.b.fetch_half_for_both(factors.b, kTransposeB ? tile.left : k, kTransposeB ? k : tile.left,
                                  blockIdx.x % kPair, full);
    }
  }
}

// Consumer 0 takes the block's even tiles, and consumer 1 the odd ones.
template <bool kTransposeB, class Finish>
__device__ void multiply_tiles(const Factors& factors, GemmShared<kTransposeB>& shared, const Finish& finish) {
  const int me = warpgroup_index();
  for (int n = me;; n += kGemmConsumers) {
    const BlockTile tile(factors, n);
    if (!tile.exists) return;
    Accumulator<kTileCols> upper{}, lower{};
    if (n > 0) shared.may_multiply[me].wait((n - 1) / kGemmConsumers);

    // A step's GEMMs are started before the last step's have ended, so the tensor cores always have more to do.
    unsigned turn = n * factors.steps();
#pragma unroll 1
    for (int step = 0; step < factors.steps(); ++step, ++turn) {
      const auto& [a, b] = shared.stages[turn % kGemmStages];
      shared.ring.wait_until_full(turn);
      begin_gemms(upper, lower);
#pragma unroll
      for (int k = 0; k < kStageDepth; k += kGemmDepth) {
        const uint64_t right = kTransposeB ? b.descriptor(0, k) : b.descriptor(k, 0);
        upper.template start<kTransposeB>(a.descriptor(0, k), right, /*add=*/true);
        lower.template start<kTransposeB>(a.descriptor(kGroupRows, k), right, /*add=*/true);
      }
      end_batch();
      wait_for_batches<1>();
      if (step > 0) shared.ring.release_in_both(turn - 1);
    }
    shared.may_multiply[1 - me].arrive_as_warp();
    wait_for_batches<0>(upper, lower);
    shared.ring.release_in_both(turn - 1);

    LaneTile result;
    result.fill_half(0, upper, shared.spare[me]);
    result.fill_half(1, lower, shared.spare[me]);
    result.place(tile, factors);
    finish(result);
  }
}

template <bool kTransposeB, class Finish>
__global__ void __cluster_dims__(kPair) __launch_bounds__(kGemmThreads, 1)
    gemm_kernel(const __grid_constant__ Factors factors, const __grid_constant__ Finish finish) {
  auto& shared = shared_memory_as<GemmShared<kTransposeB>>();
  if (threadIdx.x == 0) {
    shared.ring.init(kPair * kGroupWarps);
    for (Barrier& barrier : shared.may_multiply) barrier.init(kGroupWarps);
    fence_before_copies();
  }
  sync_pair();  // the partner's barriers are ready too

  if (warpgroup_index() == kGemmConsumers) {
    GemmRegisters::give_up();
    if (threadIdx.x % kGroupThreads == 0) fetch_factors(factors, shared);
    sync_pair();  // a block must outlive its partner's last arrival
  } else {
    GemmRegisters::take();
    multiply_tiles(factors, shared, finish);
    sync_pair();
  }
}

// For use inside queue(). Calls finish(LaneTile) for all of c. a and b are vectorizable(kPackWidth).
template <bool kTransposeB, class Finish>
void launch_gemm(In a, In b, const Finish& finish, cudaStream_t stream) {
  Factors factors{.M = static_cast<int>(a.rows),
                  .N = static_cast<int>(kTransposeB ? b.rows : b.cols),
                  .K = static_cast<int>(a.cols)};
  map_matrix(a, kTileRows, factors.a);
  map_matrix(b, (kTransposeB ? kTileCols : kStageDepth) / kPair, factors.b);

  using Shared = GemmShared<kTransposeB>;
  const auto kernel = gemm_kernel<kTransposeB, Finish>;
  allow_shared_memory<Shared>(kernel);
  const unsigned pairs = std::min<unsigned>(factors.pairs_down() * factors.tiles_across(), multiprocessors() / kPair);
  kernel<<<kPair * pairs, kGemmThreads, sizeof(Shared), stream>>>(factors, finish);
}

}  // namespace handspun::cuda::hopper
