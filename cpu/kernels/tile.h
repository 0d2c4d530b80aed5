// The micro-kernel: one small tile of a GEMM. It does nearly all of a training step's arithmetic, in the linear layers
// and in attention. Everything in gemm.h is there to keep it fed.
#pragma once

#include <type_traits>

#include "cpu/kernels/prefetch.h"

namespace handspun::HANDSPUN_ISA {

// The accumulators take three quarters of the registers: 6 × 4 of AVX-512's 32, or 6 × 2 of AVX2's 16. The rest hold
// one row of b and one number of a.
constexpr int kTileRows = 6;
constexpr int kTileVectors = kRegisters / 8;
constexpr int kTileCols = kTileVectors * kLanes;

// a is read one number at a time, so it may lie either way round: a(i, k) is data[i·row_step + k·k_step].
struct LeftOperand {
  const float* data;
  int64_t row_step;
  int64_t k_step;
};

inline LeftOperand as_stored(In a) { return {.data = row(a, 0), .row_step = a.stride, .k_step = 1}; }
inline LeftOperand transposed(In a) { return {.data = row(a, 0), .row_step = 1, .k_step = a.stride}; }

// Stands in for an absent bias or addend: adding zeros costs less than asking, for each vector, whether to add.
alignas(64) inline constexpr float kZeros[kTileCols] = {};

// c (rows, cols) = alpha · a (rows, depth) · b (depth, cols) + bias + addend, at most kTileRows × kTileCols.
struct Tile {
  LeftOperand a;
  const float* b;  // each row can be read up to a whole number of vectors
  int64_t b_stride;
  int64_t depth;
  float* c;
  int64_t c_stride;
  int64_t rows, cols;
  float alpha = 1;
  const float* bias = kZeros;    // (1, cols)
  const float* addend = kZeros;  // (rows, cols); may be c
  int64_t addend_stride = 0;
  PrefetchRuns prefetch = {};  // at most max_prefetch_runs(depth)
};

// The definition.
inline void multiply_tile_plain(const Tile& tile) {
  for (int64_t i = 0; i < tile.rows; ++i) {
    for (int64_t j = 0; j < tile.cols; ++j) {
      float sum = 0;
      for (int64_t k = 0; k < tile.depth; ++k) {
        sum += tile.a.data[i * tile.a.row_step + k * tile.a.k_step] * tile.b[k * tile.b_stride + j];
      }
      tile.c[i * tile.c_stride + j] = sum * tile.alpha + tile.bias[j] + tile.addend[i * tile.addend_stride + j];
    }
  }
}

// The rest of this file takes the same sums in the same order. Above, each multiply-add needs two loads, and waits for
// the one before it. Below, the loop over k is outermost and the whole tile lives in registers: with AVX-512, 4 loads
// of b and 6 of a feed 24 vector multiply-adds, of which none waits for another.

// What each 32 bits of a and b hold: one term of the sum, or two (gemm_bf16.h).
enum class Operands : uint8_t { fp32, bf16_pairs };

// sum + a·b. For pairs, both halves are multiplied and added, which AVX-512 BF16 does in one instruction.
template <Operands kOperands>
INLINED inline Vec multiply_add(Vec a, Vec b, Vec sum) {
  if constexpr (kOperands == Operands::fp32) return sum + a * b;
#ifdef __AVX512BF16__
  return _mm512_dpbf16_ps(sum, reinterpret_cast<__m512bh>(a), reinterpret_cast<__m512bh>(b));
#else
  const Vec a_high = from_bits(bits_of(a) & 0xFFFF0000);  // a bf16 is the top half of an fp32
  const Vec b_high = from_bits(bits_of(b) & 0xFFFF0000);
  const Vec a_low = from_bits(bits_of(a) << 16);
  const Vec b_low = from_bits(bits_of(b) << 16);
  return sum + a_high * b_high + a_low * b_low;
#endif
}

// One step of the sum over k: accumulators += (a column of a)·(a row of b).
template <Operands kOperands, int kRows, int kVectors>
INLINED inline void add_outer_product(const float* (&a_rows)[kRows], int64_t a_offset, const float* b_row,
                                      Vec (&accumulators)[kRows][kVectors]) {
  Vec b[kVectors];
  UNROLLED for (int j = 0; j < kVectors; ++j) b[j] = load(b_row + j * kLanes);
  UNROLLED for (int i = 0; i < kRows; ++i) {
    const Vec a = splat(a_rows[i][a_offset]);
    UNROLLED for (int j = 0; j < kVectors; ++j) {
      accumulators[i][j] = multiply_add<kOperands>(a, b[j], accumulators[i][j]);
    }
  }
}

// The epilogue: c = alpha·accumulators + bias + addend. `last` is the place of each row's last vector, which may be
// partial. The tile is a copy, so that the compiler knows that no store to c changes it.
template <int kRows, int kVectors, class Place>
INLINED inline void store_tile(const Tile tile, const Vec (&accumulators)[kRows][kVectors], Place last) {
  constexpr int kLast = kVectors - 1;
  Vec bias[kVectors];
  UNROLLED for (int j = 0; j < kLast; ++j) bias[j] = load(tile.bias + j * kLanes);
  bias[kLast] = last.load(tile.bias);

  UNROLLED for (int i = 0; i < kRows; ++i) {
    if (i == kRows - 1 && tile.rows < kRows) break;
    float* c = tile.c + i * tile.c_stride;
    const float* addend = tile.addend + i * tile.addend_stride;
    UNROLLED for (int j = 0; j < kLast; ++j) {
      store(c + j * kLanes, accumulators[i][j] * tile.alpha + bias[j] + load(addend + j * kLanes));
    }
    last.store(c, accumulators[i][kLast] * tile.alpha + bias[kLast] + last.load(addend));
  }
}

// The floats from one k to the next, in a and in b. If the compiler knows them, it builds them into the loads, and two
// steps can share the loop's counting. 0 means that only the tile knows.
struct KnownStrides {
  int a = 0, b = 0;
};

// The tile has kRows rows or one fewer, in which case its last row is computed twice and stored once.
template <Operands kOperands, int kRows, int kVectors, KnownStrides kKnown = KnownStrides{}>
__attribute__((noinline)) void micro_kernel(const Tile& tile) {
  const float* a_rows[kRows];
  UNROLLED for (int i = 0; i < kRows - 1; ++i) a_rows[i] = tile.a.data + i * tile.a.row_step;
  a_rows[kRows - 1] = tile.a.data + (tile.rows - 1) * tile.a.row_step;

  constexpr bool kIsKnown = kKnown.a > 0;
  constexpr int kStepsAtOnce = kIsKnown ? 2 : 1;
  const int64_t a_step = kIsKnown ? kKnown.a : tile.a.k_step;
  const int64_t b_step = kIsKnown ? kKnown.b : tile.b_stride;
  const float* b_row = tile.b;
  int64_t a_offset = 0;  // k·a_step
  Vec accumulators[kRows][kVectors] = {};
  const auto step = [&]() INLINED {
    add_outer_product<kOperands>(a_rows, a_offset, b_row, accumulators);
    b_row += b_step;
    a_offset += a_step;
  };
  const auto step_up_to = [&](int64_t k) INLINED {  // a multiple of kStepsAtOnce
    while (a_offset < k * a_step) {
      step();
      if constexpr (kStepsAtOnce == 2) step();
    }
  };

  // The sum is `depth` calls of step(). Most have prefetches in between; skip them on a first reading.
  if (tile.prefetch.count > 0) {
    const int64_t spacing = steps_between_runs(tile.depth, tile.prefetch.count);
    for (int64_t run = 0; run < tile.prefetch.count; ++run) {
      prefetch_floats<Cache::l2, kRunFloats>(tile.prefetch.starts[run]);
      step_up_to((run + 1) * spacing);
    }
    step_up_to(round_down(tile.depth - kStepsToFetchC, kStepsAtOnce));
    UNROLLED for (int i = 0; i < kRows; ++i) prefetch_floats<Cache::l1, kVectors * kLanes>(tile.c, i * tile.c_stride);
  }
  step_up_to(round_down(tile.depth, kStepsAtOnce));
  if (tile.depth % kStepsAtOnce == 1) step();

  constexpr int kLastVector = (kVectors - 1) * kLanes;
  if (tile.cols == kVectors * kLanes) {
    store_tile(tile, accumulators, WholeVector{kLastVector});
  } else {
    store_tile(tile, accumulators, PartialVector{kLastVector, static_cast<int>(tile.cols - kLastVector)});
  }
}

// With 16 registers a step has only 12 multiply-adds, so its other instructions hold the core back, most of all if a
// second hardware thread shares it. There, the usual layouts each get a micro-kernel of their own.
constexpr KnownStrides kUsualStrides[] = {
    {.a = 1, .b = kTileCols},          // a GEMM whose a is stored by rows
    {.a = kTileRows, .b = kTileCols},  // or is packed
    {.a = 1, .b = kQueryTile},         // attention
    {.a = 64, .b = kQueryTile},        // and with a transposed a, where a head has 64 numbers
};

template <Operands kOperands, size_t kIndex = 0>
INLINED inline void multiply_largest_tile(const Tile& tile) {
  if constexpr (kRegisters == 16 && kIndex < std::extent_v<decltype(kUsualStrides)>) {
    constexpr KnownStrides kStrides = kUsualStrides[kIndex];
    const bool fits = tile.a.k_step == kStrides.a && tile.b_stride == kStrides.b;
    if (fits) return micro_kernel<kOperands, kTileRows, kTileVectors, kStrides>(tile);
    multiply_largest_tile<kOperands, kIndex + 1>(tile);
  } else {
    micro_kernel<kOperands, kTileRows, kTileVectors>(tile);
  }
}

// Tiles at a matrix's edges are smaller. This picks the smallest micro-kernel that holds the tile.
template <Operands kOperands, int kVectors = kTileVectors>
INLINED inline void multiply_tile(const Tile& tile) {
  if constexpr (kVectors > 1) {
    if (tile.cols <= (kVectors - 1) * kLanes) return multiply_tile<kOperands, kVectors - 1>(tile);
  }
  if (tile.rows > 4 && kVectors == kTileVectors) {
    multiply_largest_tile<kOperands>(tile);
  } else if (tile.rows > 4) {
    micro_kernel<kOperands, kTileRows, kVectors>(tile);
  } else if (tile.rows > 2) {
    micro_kernel<kOperands, 4, kVectors>(tile);
  } else {
    micro_kernel<kOperands, 2, kVectors>(tile);
  }
}

// The peak that the micro-kernel is held against: the same multiply-adds with nothing to load.
template <Operands kOperands>
double peak_flops(int64_t rounds) {
  constexpr int kAccumulators = kTileRows * kTileVectors;
  constexpr double kFlopsPerLane = kOperands == Operands::fp32 ? 2 : 4;
  volatile float opaque = 0x1p-12F;  // so that the compiler can neither foresee the result nor drop it
  const Vec factor = splat(opaque);
  Vec accumulators[kAccumulators];
  UNROLLED for (int i = 0; i < kAccumulators; ++i) accumulators[i] = splat(opaque);
  for (int64_t round = 0; round < rounds; ++round) {
    UNROLLED for (Vec& sum : accumulators) sum = multiply_add<kOperands>(sum, factor, sum);
  }
  Vec total{};
  UNROLLED for (const Vec sum : accumulators) total += sum;
  opaque = sum_of_lanes(total);
  return kFlopsPerLane * kLanes * kAccumulators * rounds;
}

}  // namespace handspun::HANDSPUN_ISA
