// The CPU backend's ops. Each cuts its work into pieces and has the team run a kernel on them. The simple ones are
// here; GEMM, attention and the optimizers each have a file.
//
// No sum's order depends on who runs what: pieces either split the outputs, or have a fixed size and leave partial sums
// that are added in order. So any number of threads gives the same bits.
#pragma once

#include <cstring>
#include <numeric>
#include <optional>
#include <vector>

#include "cpu/grid.h"
#include "cpu/host_device.h"
#include "cpu/kernels/kernels.h"
#include "cpu/team.h"
#include "model/ops/definitions.h"

namespace handspun {

// The primitives.
class CpuOps : public DefaultOps {
 public:
  CpuOps(Memory& memory, const Kernels& kernels, Team& team, bool bf16);

  int64_t workspace_bytes() const { return workspaces_.bytes(); }

  // ---- backend_matmul.cpp, backend_fp8.cpp and backend_optimizers.cpp.

  void matmul(const Gemm& gemm) override;
  void to_fp8(In x, const Fp8Matrix& y) override;
  void adamw(UpdateInputs update, ParameterState state) override;
  void muon_direction(UpdateInputs update, ParameterState matrix, Out x) override;
  void muon_apply(UpdateInputs update, In x, ParameterState matrix) override;

  // ---- Arithmetic.

  // Narrow weights can only be cleared.
  void fill(Out x, double value) override {
    if (x.dtype == DType::f32) {
      return for_each_piece(Grid::by_elements(x), [&](Piece piece) { kernels_.fill(piece.of(x), value); });
    }
    assert(value == 0);
    if (x.dtype == DType::i8) x.cols = x.stride;  // with the scales
    for_each_piece(Grid::by_elements(x), [&](Piece piece) {
      const Out to = piece.of(x);
      for (int64_t n = 0; n < to.rows; ++n) std::memset(to.slice_rows(n, 1).data, 0, to.cols * size_of(x.dtype));
    });
  }

  void copy(In x, Out y) override {
    const bool has_scales = x.dtype == DType::i8 || y.dtype == DType::i8;
    if (has_scales || x.dtype != y.dtype) {
      const Grid grid = has_scales ? Grid::by_rows(x) : Grid::by_elements(x);
      return for_each_piece(grid, [&](Piece piece) { kernels_.convert(piece.of(x), piece.of(y)); });
    }
    for_each_piece(Grid::by_elements(x), [&](Piece piece) {
      const In from = piece.of(x);
      const Out to = piece.of(y);
      for (int64_t n = 0; n < from.rows; ++n) {
        std::memmove(to.slice_rows(n, 1).data, from.slice_rows(n, 1).data, from.cols * size_of(x.dtype));
      }
    });
  }

  void add(In x, Out y) override {
    if (x.rows == 1) {  // with a stride of 0, the one row is every row
      x.rows = y.rows;
      x.stride = 0;
    }
    axpby({1}, x, {1}, y, y);
  }

  void axpby(Scale a, In x, Scale b, In z, Out y) override {
    for_each_piece(Grid::by_elements(y), [&](Piece piece) {
      kernels_.axpby(value_of(a), piece.of(x), value_of(b), piece.of(z), piece.of(y));
    });
  }

  void column_sum(In x, Out sum) override {
    for_each_piece(Grid::by_cols(x), [&](Piece piece) { kernels_.column_sum(piece.of(x), piece.cols_of(sum)); });
  }

  void dot(In a, In b, double alpha, Out sum) override {
    const double total = dot_product(a, b);
    if (!dry_run()) sum.row<float>(0)[0] += alpha * total;
  }

  // ---- Layers.

  void embed(In ids, In table, In positions, Out y) override {
    for_each_piece(Grid::by_rows(y), [&](Piece piece) {
      for (int64_t n = piece.rows.begin; n < piece.rows.end; ++n) {
        const int64_t position = positions ? n % positions.rows : 0;
        kernels_.embed(table, ids.row<int32_t>(n)[0], positions, position, y.slice_rows(n, 1));
      }
    });
  }

  // Tokens repeat, so the threads split the channels: no two add to the same number.
  void embed_backward(In ids, In dy, Out dtable, Out dpositions) override {
    const int64_t T = dpositions.rows;
    for_each_piece(Grid::by_cols(dy), [&](Piece piece) {
      const In gradients = piece.cols_of(dy);
      for (int64_t n = 0; n < dy.rows; ++n) {
        const Out sum = piece.cols_of(dtable).slice_rows(ids.row<int32_t>(n)[0], 1);
        kernels_.axpby(1, gradients.slice_rows(n, 1), 1, sum, sum);
      }
      if (!dpositions) return;
      for (int64_t first = 0; first < dy.rows; first += T) {  // each sequence
        const Out sum = piece.cols_of(dpositions).slice_rows(0, std::min(T, dy.rows - first));
        kernels_.axpby(1, gradients.slice_rows(first, sum.rows), 1, sum, sum);
      }
    });
  }

  void norm(In x, In gain, In bias, NormOptions options, Out y, Out stats) override {
    for_each_piece(Grid::by_rows(x), [&](Piece piece) {
      kernels_.norm(piece.of(x), gain, bias, options, piece.of(y), piece.rows_of(stats));
    });
  }

  // dgain and dbias sum over all rows, so each piece leaves its own part of them in a row of partial_sums.
  void norm_backward(In x, In gain, In stats, In dy, NormOptions options, Out dx, Out dgain, Out dbias) override {
    const int64_t C = x.cols;
    const Grid grid{.rows = x.rows, .cols = C, .height = 32, .width = C};
    const Scratch partial_sums = scratch(dgain || dbias ? grid.size() : 0, 2 * C, DType::f32);
    for_each_piece(grid, [&](Piece piece) {
      kernels_.norm_backward(piece.of(x), gain, piece.rows_of(stats), piece.of(dy), options, piece.of(dx),
                             partial_sums.slice_rows(piece.number, 1));
    });
    if (dgain) column_sum(partial_sums.slice_cols(0, C), dgain);
    if (dbias) column_sum(partial_sums.slice_cols(C, C), dbias);
  }

  void activate(Activation f, In x, Out y) override {
    for_each_piece(Grid::by_elements(x), [&](Piece piece) { kernels_.activate(f, piece.of(x), piece.of(y)); });
  }

  void activate_backward(Activation f, In x, Out dx) override {
    for_each_piece(Grid::by_elements(x),
                   [&](Piece piece) { kernels_.activate_backward(f, piece.of(x), piece.of(dx)); });
  }

  void swiglu(In x, Out y) override {
    for_each_piece(Grid::by_rows(x), [&](Piece piece) { kernels_.swiglu(piece.rows_of(x), piece.rows_of(y)); });
  }

  void swiglu_backward(In x, In dy, Out dx) override {
    for_each_piece(Grid::by_rows(x), [&](Piece piece) {
      kernels_.swiglu_backward(piece.rows_of(x), piece.rows_of(dy), piece.rows_of(dx));
    });
  }

  void rope(In rotations, bool opposite, Out x) override {
    for_each_piece(Grid::by_rows(x),
                   [&](Piece piece) { kernels_.rope(rotations, piece.rows.begin, opposite, piece.of(x)); });
  }

  void causal_softmax(Out scores, int64_t window) override {
    const int64_t first_position = scores.cols - scores.rows;
    for_each_piece(Grid::by_rows(scores), [&](Piece piece) {
      kernels_.causal_softmax(piece.of(scores), first_position + piece.rows.begin, window);
    });
  }

  void causal_softmax_backward(In p, Out dscores) override {
    for_each_piece(Grid::by_rows(p),
                   [&](Piece piece) { kernels_.causal_softmax_backward(piece.of(p), piece.of(dscores)); });
  }

  void gate(In logits, double gain, In x, Out y) override {
    for_each_piece(Grid::by_rows(x),
                   [&](Piece piece) { kernels_.gate(piece.rows_of(logits), gain, piece.of(x), piece.of(y)); });
  }

  void gate_backward(In logits, double gain, In x, In dy, Out dlogits, Out dx) override {
    for_each_piece(Grid::by_rows(x), [&](Piece piece) {
      kernels_.gate_backward(piece.rows_of(logits), gain, piece.of(x), piece.of(dy), piece.rows_of(dlogits),
                             piece.of(dx));
    });
  }

  void dropout(In keys, Dropout options, Out x) override {
    const int64_t T = x.rows / keys.rows;
    for_each_piece(Grid::by_rows(x),
                   [&](Piece piece) { kernels_.dropout(keys, options, T, piece.rows.begin, piece.of(x)); });
  }

  void cross_entropy(Out logits, In targets, LossOptions options, Out loss) override {
    for_each_piece(Grid::by_rows(logits), [&](Piece piece) {
      kernels_.cross_entropy(piece.of(logits), piece.rows_of(targets), options, piece.rows_of(loss));
    });
  }

 protected:
  // Calls body(piece) for each piece, on whichever thread is free, and returns when all are done.
  template <class Body>
  void for_each_piece(const Grid& grid, const Body& body) {
    if (dry_run()) return;
    team_.run(grid.size(), [&](int64_t number, int /*thread*/) { body(grid[number]); });
  }

  // Computes one GEMM, or two independent ones with one wait for the team. Their epilogues must suit Kernels::gemm.
  void run_gemms(const Gemm& first, const Gemm* second = nullptr);

  const Kernels& kernels_;
  Team& team_;
  const bool bf16_;  // GEMMs, those in attention too, round their operands

 private:
  static double value_of(Scale scale) {
    return scale.learned ? scale.value * scale.learned.row<float>(0)[0] : scale.value;
  }

  double dot_product(In a, In b) {
    const Grid grid = Grid::by_elements(a);
    const Scratch room = scratch(1, grid.size(), DType::f64);
    if (dry_run() || !room) return 0;
    double* partial_sums = room.row<double>(0);
    for_each_piece(grid, [&](Piece piece) { partial_sums[piece.number] = kernels_.dot(piece.of(a), piece.of(b)); });
    return std::accumulate(partial_sums, partial_sums + grid.size(), 0.0);
  }

  void mirror_if_symmetric(const Gemm& gemm);
  std::optional<UpdateScalars> scalars_of(UpdateInputs update) const;  // nothing if the step must be skipped

  // Packed operands, a row for each thread. They are apart from the scratch stack so that they never move, and so stay
  // in their core's cache.
  HostAllocator allocator_;
  Memory own_memory_{allocator_};
  int64_t block_floats_;  // how much of a GEMM's b fits in a core's L2 cache
  Out workspaces_;
  std::vector<Int16Block> int16_inputs_;  // of the GEMV that is running
};

// The ladder's lowest rungs: each GEMM is three loops in fp32.
class PlainGemmOps final : public CpuOps {
 public:
  using CpuOps::CpuOps;
  void matmul(const Gemm& gemm) override;
};

// The fused ops that are faster than their definitions.
class FusedCpuOps final : public CpuOps {
 public:
  using CpuOps::CpuOps;

  // backend_matmul.cpp
  void gemm(const Gemm& gemm) override;
  void gemm_pair(const Gemm& dx, const Gemm& dw) override;

  // backend_attention.cpp
  void qk_norm_rope(In x, In rotations, const QkNorm& qk_norm, Out y) override;
  void qk_norm_rope_backward(In x, In rotations, const QkNorm& qk_norm, Out dx) override;
  void attention(In q, In k, In v, AttentionOptions options, Out y, Out saved) override;
  void attention_backward(In q, In k, In v, In y, In saved, In dy, AttentionOptions options, Out dq, Out dk,
                          Out dv) override;

 private:
  // The kernel neither sorts nor caps, and it divides by the temperature in fp32.
  int32_t draw(In logits, const PickOptions& options, double uniform) override {
    const bool is_plain_softmax = options.top_k == 0 && options.top_p == 1 && options.cap == 0;
    const bool fits_fp32 = options.temperature == 0 || (options.temperature > 1e-30 && options.temperature < 1e30);
    if (!is_plain_softmax || !fits_fp32) return DefaultOps::draw(logits, options, uniform);
    return kernels_.draw_token(logits, options.temperature, uniform);
  }

  // backend_attention.cpp
  void attention_of_one_query(In q, In k, In v, AttentionOptions options, Out y, Out workspaces);

  // backend_optimizers.cpp
  void orthogonalise(Out x, int64_t count) override;
  void orthogonalise_one(Out x);
  void exact_matmul(Gemm gemm);
};

}  // namespace handspun
