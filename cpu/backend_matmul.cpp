// How a GEMM is cut up for the caches and the threads. cpu/kernels/gemm.h computes each piece.
#include <unistd.h>

#include <array>
#include <cmath>
#include <utility>

#include "cpu/backend_ops.h"

namespace handspun {
namespace {

// Terms of the sum that a tile adds up before it goes to memory. These shape the rounding, so they are the same on
// every machine. A transposed a is packed again for each block of b, so it gets shallower and wider blocks.
constexpr int64_t kMaxDepth = 768;
constexpr int64_t kMaxTransposedDepth = 192;
constexpr int64_t kMaxAmxDepth = 512;  // 32 rows of a, in pairs, then fit in L1

// gemv multiplies in fp32, so it gives way sooner to bf16.
constexpr int64_t kMaxGemvRowsInBf16 = 4;

constexpr double kWorthSharing = 2e5;         // multiply-adds: 2 µs of a fast core
constexpr double kWorthTapering = 6e7;        // 0.5 ms
constexpr int64_t kTallEnoughToTaper = 1024;  // rows: a quarter of fewer would not pay for packing b again

// Just over half of L2 holds the packed block. The rest is for the rows of a and c that pass through. All of a comes
// from memory again for each block, so a block is at least two panels wide even if that crowds a small L2.
int64_t floats_in_a_block() {
  constexpr int64_t kKilobyte = 1024;
  const int64_t reported = sysconf(_SC_LEVEL2_CACHE_SIZE);
  const int64_t l2_bytes = reported > 0 ? std::min(reported, 2048 * kKilobyte) : 1024 * kKilobyte;
  return std::max<int64_t>(l2_bytes * 9 / 16 / sizeof(float), kMaxDepth * 2 * kWidestPanel);
}

// ---- Planning.

enum class GemmKernel : uint8_t { gemv, gemv_int16, fp32, bf16, amx };

// What a plan must know of the core that will run each piece.
struct Core {
  int64_t block_floats;
  bool bf16;
  int bf16_terms_per_float;
  bool amx;
};

// Some rows of a GEMM (of each one, in a batch), cut into pieces.
struct Stage {
  const Gemm* gemm = nullptr;  // null for a stage with nothing to do
  GemmKernel kernel = GemmKernel::fp32;
  int64_t first_row = 0;
  Grid grid{};
  int64_t depth = 0;  // terms in a block

  int64_t tasks() const { return gemm ? gemm->batch * grid.size() : 0; }
};

using Stages = std::array<Stage, Team::kStages>;

// Plans stages from the last to the first, since what suits a stage depends on how much work follows it.
// Times are counted in multiply-adds.
class Planner {
 public:
  Planner(Core core, int threads) : core_(core), threads_(threads) {}

  Stage plan(const Gemm& gemm, Range rows) {
    const int64_t M = rows.end - rows.begin;
    const int64_t N = gemm.N();
    const int64_t K = gemm.K();
    const GemmKernel kernel = kernel_for(gemm);
    const bool rounds_b = kernel != GemmKernel::fp32 && gemm.b.dtype == DType::f32;
    if (gemm.M() <= (rounds_b ? kMaxGemvRowsInBf16 : kMaxGemvRows) && gemm.transpose_b && !gemm.transpose_a) {
      const int64_t width = gemv_width(N, K);
      return {.gemm = &gemm, .kernel = GemmKernel::gemv, .grid = {.rows = M, .cols = N, .height = M, .width = width}};
    }

    const int64_t terms_per_float = kernel == GemmKernel::fp32 ? 1 : core_.bf16_terms_per_float;
    const int64_t depth = kernel == GemmKernel::amx ? even_depth(K, kMaxAmxDepth, kAmxTerms)
                          : gemm.transpose_a        ? even_depth(K, kMaxTransposedDepth * terms_per_float, 16)
                                                    : even_depth(K, kMaxDepth, 16);
    const int64_t max_width = core_.block_floats * terms_per_float / depth;
    const Grid grid = fastest_grid(gemm, M, max_width);
    time_ += time_for(gemm, grid);
    later_work_ += static_cast<double>(M * N) * K * gemm.batch;
    return {.gemm = &gemm, .kernel = kernel, .first_row = rows.begin, .grid = grid, .depth = depth};
  }

  // Of the stages planned so far, summed over the threads.
  double time() const { return time_; }

 private:
  // Long pieces make long streams from memory. They are shorter where a thread would not get two.
  int64_t gemv_width(int64_t N, int64_t K) const {
    const int64_t shortest = ceil_div(4 * Grid::kElements, K);
    const int64_t width = std::clamp(ceil_div(N, 2 * threads_), shortest, 8 * shortest);
    return std::min(round_up(width, 16), kMaxGemvCols);
  }

  // So that the blocks of a sum of K terms are about equal.
  static int64_t even_depth(int64_t K, int64_t max_depth, int64_t multiple) {
    const int64_t blocks = ceil_div(K, max_depth);
    return round_up(ceil_div(K, blocks), multiple);
  }

  GemmKernel kernel_for(const Gemm& gemm) const {
    const GemmKernel rounding = core_.amx && gemm.K() % kAmxTerms == 0 ? GemmKernel::amx : GemmKernel::bf16;
    switch (gemm.compute) {
      case ComputeType::fp8:  // its numbers are exact in either
      case ComputeType::usual: return core_.bf16 ? rounding : GemmKernel::fp32;
      case ComputeType::exact: return GemmKernel::fp32;
    }
    __builtin_unreachable();
  }

  // Small pieces keep every thread busy to the end, but each packs its own operands. Dealing pieces to whichever thread
  // is free ends at most piece·(1 - 1/threads) after a perfect split would (Graham's bound), and on average half that.
  // Later stages fill that gap.
  double time_for(const Gemm& gemm, const Grid& grid) const {
    const double pack_b = 40;                          // takes a piece as long as this many more rows would
    const double read_a = gemm.transpose_a ? 40 : 10;  // and this many more columns
    const double all_rows = grid.rows + pack_b * ceil_div(grid.rows, grid.height);
    const double all_cols = grid.cols + read_a * ceil_div(grid.cols, grid.width);
    const double busy = all_rows * all_cols * gemm.K() * gemm.batch;

    const double piece_rows = std::min(grid.rows, grid.height) + pack_b;
    const double piece_cols = std::min(grid.cols, grid.width) + read_a;
    const double gap = piece_rows * piece_cols * gemm.K() * (threads_ - 1) / 2;
    const double idle = std::max(0.0, gap - later_work_);
    return busy + idle;
  }

  // Tries every width that fits the cache, and heights that make up to about four pieces for each thread.
  Grid fastest_grid(const Gemm& gemm, int64_t M, int64_t max_width) const {
    const int64_t strips = ceil_div(M, kStripRows);
    const int64_t widest = std::min(max_width, round_up(gemm.N(), kWidestPanel));
    const int64_t max_cuts = std::min<int64_t>(strips, 4 * threads_ - 3);
    Grid best{};
    double best_time = INFINITY;
    for (int64_t width = kWidestPanel; width <= widest; width += kWidestPanel) {
      for (int64_t cuts = 1; cuts <= max_cuts; cuts += 1 + cuts / 8) {
        const Grid grid{.rows = M, .cols = gemm.N(), .height = ceil_div(strips, cuts) * kStripRows, .width = width};
        const double time = time_for(gemm, grid);
        if (time < best_time) {
          best = grid;
          best_time = time;
        }
      }
    }
    return best;
  }

  Core core_;
  int threads_;
  double later_work_ = 0;  // in the stages planned so far, which will run after the next one to be planned
  double time_ = 0;
};

// Large pieces go first and small ones last. The GEMM with more rows is the cheaper one to cut finely, so it is the one
// that ends the op, with the last quarter of its rows as a stage of their own if that pays. `shorter` may be null.
Stages plan_stages(const Gemm* shorter, const Gemm& taller, Core core, int team_size) {
  const int64_t M = taller.M();
  const double work = static_cast<double>(M * taller.N()) * taller.K();
  const int threads = work * taller.batch < kWorthSharing ? 1 : team_size;
  Planner planner(core, threads);
  Stages stages;

  if (threads > 1 && work >= kWorthTapering && M >= kTallEnoughToTaper) {
    Planner uncut = planner;
    const Stage whole = uncut.plan(taller, {0, M});
    const int64_t cut = M * 3 / 4 / kStripRows * kStripRows;
    stages[2] = planner.plan(taller, {cut, M});
    stages[1] = planner.plan(taller, {0, cut});
    if (uncut.time() < planner.time()) {
      stages[2] = whole;
      stages[1] = {};
    }
  } else {
    stages[2] = planner.plan(taller, {0, M});
  }
  if (shorter) stages[0] = planner.plan(*shorter, {0, shorter->M()});
  return stages;
}

bool may_round_to_int16(const Gemm& gemm) {
  return gemm.b.dtype == DType::i8 && gemm.compute == ComputeType::usual && gemm.batch == 1;
}

// ---- Epilogues.

struct SplitGemm {
  Gemm fused;  // with as much of the epilogue as the kernels do
  Gemm rest;   // with what is left for apply_epilogue
};

SplitGemm split_epilogue(const Gemm& gemm) {
  Gemm fused = gemm;
  Gemm rest = gemm.without_epilogue();
  rest.epilogue.activation = gemm.epilogue.activation;
  rest.epilogue.pre_activation = std::exchange(fused.epilogue.pre_activation, {});

  // The micro-kernel adds one matrix to its accumulators: the old c or the residual. The activation must follow both.
  if (gemm.accumulate && gemm.epilogue.residual) {
    rest.epilogue.residual = std::exchange(fused.epilogue.residual, {});
    rest.epilogue.activated = std::exchange(fused.epilogue.activated, {});
  }
  // An epilogue needs every tile, and what precedes it need not be symmetric.
  if (!gemm.epilogue.empty()) fused.symmetric = false;
  return {.fused = fused, .rest = rest};
}

}  // namespace

// 512 rows of GPT-2's logits take 103 MB, and are enough to pay for packing the head's weights.
CpuOps::CpuOps(Memory& memory, const Kernels& kernels, Team& team, bool bf16)
    : DefaultOps(memory, {.activations = DType::f32, .full = DType::f32, .narrow_weights = true}, {.head_rows = 512}),
      kernels_(kernels),
      team_(team),
      bf16_(bf16),
      block_floats_(floats_in_a_block()),
      workspaces_(own_memory_.allocate("workspaces", team.size(), strip_room(kMaxDepth) + block_floats_, DType::f32)) {}

void CpuOps::run_gemms(const Gemm& first, const Gemm* second) {
  if (dry_run()) return;
  const Gemm* taller = &first;
  const Gemm* shorter = second;
  if (second && second->M() >= first.M()) std::swap(taller, shorter);
  const Core core{.block_floats = block_floats_,
                  .bf16 = bf16_,
                  .bf16_terms_per_float = kernels_.bf16_terms_per_float,
                  .amx = kernels_.gemm_amx != nullptr};
  Stages stages = plan_stages(shorter, *taller, core, team_.size());
  if (!second && stages[2].kernel == GemmKernel::gemv && may_round_to_int16(first) && kernels_.gemv_int16) {
    int16_inputs_.resize(first.M() * ceil_div(first.K(), kInt8Block));
    kernels_.round_to_int16(first.a, int16_inputs_.data());
    stages[2].kernel = GemmKernel::gemv_int16;
  }

  const Team::Stages tasks{stages[0].tasks(), stages[1].tasks(), stages[2].tasks()};
  team_.run_stages(tasks, [&](int stage_number, int64_t task, int thread) {
    const Stage& stage = stages[stage_number];
    const Gemm gemm = stage.gemm->item(task / stage.grid.size());
    const Piece piece = stage.grid[task % stage.grid.size()];
    const Range rows{stage.first_row + piece.rows.begin, stage.first_row + piece.rows.end};
    float* workspace = workspaces_.row<float>(thread);
    switch (stage.kernel) {
      case GemmKernel::gemv: return kernels_.gemv(gemm, piece.cols);
      case GemmKernel::gemv_int16: return kernels_.gemv_int16(gemm, int16_inputs_.data(), piece.cols);
      case GemmKernel::fp32: return kernels_.gemm(gemm, rows, piece.cols, stage.depth, workspace);
      case GemmKernel::bf16: return kernels_.gemm_bf16(gemm, rows, piece.cols, stage.depth, workspace);
      case GemmKernel::amx: return kernels_.gemm_amx(gemm, rows, piece.cols, stage.depth, workspace);
    }
  });

  mirror_if_symmetric(first);
  if (second) mirror_if_symmetric(*second);
}

// The kernels have computed only the lower half of a symmetric c.
void CpuOps::mirror_if_symmetric(const Gemm& gemm) {
  if (!gemm.symmetric) return;
  const Grid grid{.rows = gemm.M(), .cols = gemm.N(), .height = 32, .width = gemm.N()};
  for (int64_t i = 0; i < gemm.batch; ++i) {
    const Out c = gemm.item(i).c;
    for_each_piece(grid, [&](Piece piece) { kernels_.mirror(c, piece.rows); });
  }
}

void CpuOps::matmul(const Gemm& gemm) {
  assert(gemm.epilogue.empty());
  run_gemms(gemm);
}

void PlainGemmOps::matmul(const Gemm& gemm) {
  assert(gemm.epilogue.empty());
  for (int64_t i = 0; i < gemm.batch; ++i) {
    const Gemm one = gemm.item(i);
    for_each_piece(Grid::by_rows(one.c), [&](Piece piece) { kernels_.gemm_plain(one, piece.rows); });
  }
}

void FusedCpuOps::gemm(const Gemm& gemm) {
  const SplitGemm split = split_epilogue(gemm);
  run_gemms(split.fused);
  apply_epilogue(split.rest);
}

void FusedCpuOps::gemm_pair(const Gemm& dx, const Gemm& dw) {
  const SplitGemm dx_split = split_epilogue(dx);
  const SplitGemm dw_split = split_epilogue(dw);
  run_gemms(dx_split.fused, &dw_split.fused);
  apply_epilogue(dx_split.rest);
  apply_epilogue(dw_split.rest);
}

}  // namespace handspun
