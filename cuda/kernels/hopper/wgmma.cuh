// Hopper's tensor cores. Four neighbouring warps, a warpgroup, start a GEMM of 64 rows with the wgmma instruction.
// It runs in the background, and reads its factors straight from shared memory, with no ldmatrix.
//
//   begin_gemms(...);  c.start_...();  ...  finish_gemms(c);
//
// Between those two, the threads may not touch the GEMMs' registers, nor change their tiles.
#pragma once

#include "cuda/kernels/hopper/copies.cuh"

namespace handspun::cuda::hopper {

// ---- Who holds what. Warp w of a group has rows 16w to 16w + 15, and spreads them over its lanes as in tiles.cuh.

constexpr int kGroupWarps = 4;
constexpr int kGroupThreads = kGroupWarps * kWarp;
constexpr int kWarpRows = 16;
constexpr int kGroupRows = kGroupWarps * kWarpRows;
constexpr int kLanesInRow = 4;

__device__ inline int warp_row() { return threadIdx.x % kGroupThreads / kWarp * kWarpRows; }
__device__ inline int lane_row(int half) { return warp_row() + lane_index() / kLanesInRow + 8 * half; }
__device__ inline int lane_in_row() { return threadIdx.x % kLanesInRow; }
__device__ inline int lane_col() { return 2 * lane_in_row(); }

using PerRow = Values<2>;  // a number for each of the lane's two rows

// ---- Fences and waits.

// The compiler does not know that wgmma works in the background, and would move arithmetic across a fence or a wait.
// An empty statement that claims to change a register holds it in place, and costs no instruction.
__device__ inline void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
__device__ inline void pin(uint32_t& value) { asm volatile("" : "+r"(value)::"memory"); }

template <class Word, int kCount>
__device__ void pin(Word (&words)[kCount]) {
#pragma unroll
  for (Word& word : words) pin(word);
}

// Comes after the last write to the registers that the GEMMs read.
template <class... Operands>
__device__ void begin_gemms(Operands&... operands) {
  (pin(operands.at), ...);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

// Makes a batch of the GEMMs that have been started since the last one. Batches end in order.
__device__ inline void end_batch() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until only the newest kLeft batches may still be running.
template <int kLeft, class... Results>
__device__ void wait_for_batches(Results&... results) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kLeft) : "memory");
  (pin(results.at), ...);
}

template <class... Results>
__device__ void finish_gemms(Results&... results) {
  end_batch();
  wait_for_batches<0>(results...);
}

// ---- Accumulators.

// Inline PTX needs every register spelled out: as an operand, and by its number in the text.
#define HANDSPUN_SUMS_4(i) "+f"(at[i]), "+f"(at[(i) + 1]), "+f"(at[(i) + 2]), "+f"(at[(i) + 3])
#define HANDSPUN_SUMS_16(i) \
  HANDSPUN_SUMS_4(i), HANDSPUN_SUMS_4((i) + 4), HANDSPUN_SUMS_4((i) + 8), HANDSPUN_SUMS_4((i) + 12)
#define HANDSPUN_SUMS_32 HANDSPUN_SUMS_16(0), HANDSPUN_SUMS_16(16)
#define HANDSPUN_SUMS_64 HANDSPUN_SUMS_32, HANDSPUN_SUMS_16(32), HANDSPUN_SUMS_16(48)
#define HANDSPUN_SUMS_96 HANDSPUN_SUMS_64, HANDSPUN_SUMS_16(64), HANDSPUN_SUMS_16(80)
#define HANDSPUN_FIRST_32                                  \
  "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15," \
  "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define HANDSPUN_NEXT_32                                             \
  "%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47," \
  "%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define HANDSPUN_LAST_32                                             \
  "%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79," \
  "%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"
#define HANDSPUN_WGMMA_64 "wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {" HANDSPUN_FIRST_32 "}, "
#define HANDSPUN_WGMMA_128 \
  "wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 {" HANDSPUN_FIRST_32 "," HANDSPUN_NEXT_32 "}, "
#define HANDSPUN_WGMMA_192                                                                         \
  "wgmma.mma_async.sync.aligned.m64n192k16.f32.bf16.bf16 {" HANDSPUN_FIRST_32 "," HANDSPUN_NEXT_32 \
  "," HANDSPUN_LAST_32 "}, "

constexpr int kGemmDepth = 16;  // of one instruction

// An accumulator rounded to bf16. Each 4 words hold 16 columns, laid out just as wgmma wants a left factor in
// registers.
template <int kCols>
struct Rounded {
  uint32_t at[kCols / 4];

  // Writes D columns, from `left` on, to the 64 rows of `tile` from `top` on.
  template <int kRows, int D>
  __device__ void store(int left, Tile<kRows, D>& tile, int top) const {
#pragma unroll
    for (int i = 0; i < D / 4; ++i) {
      Pack& pack = tile.pack(top + lane_row(i % 2), i / 2);
      reinterpret_cast<uint32_t*>(&pack)[lane_in_row()] = at[left / 4 + i];
    }
  }
};

// A warpgroup's (64, kCols) matrix of fp32 sums.
template <int kCols>
struct Accumulator {
  static_assert(kCols == 64 || kCols == 128 || kCols == 192);
  float at[kCols / 2];

  // Calls body(value, half, col) for each of this lane's elements, which is at (lane_row(half), lane_col() + col).
  template <class Body>
  __device__ void for_each(Body body) {
#pragma unroll
    for (int i = 0; i < kCols / 2; ++i) body(at[i], i / 2 % 2, i / 4 * 8 + i % 2);
  }

  __device__ float get(int half, int col) const { return at[col / 8 * 4 + 2 * half + col % 2]; }

  __device__ void scale_rows(PerRow factor) {
    for_each([&](float& value, int half, int /*col*/) { value *= factor.at[half]; });
  }

  __device__ Rounded<kCols> rounded() const {
    Rounded<kCols> result;
#pragma unroll
    for (int i = 0; i < kCols / 4; ++i) result.at[i] = round_pair(at[2 * i], at[2 * i + 1]);
    return result;
  }

  // Starts this = a·b, or += if `add`, for 16 terms of each sum. Both factors are descriptors, and b is stored as
  // (kCols, 16) if kTransposeB. After the descriptors come: whether to add, the signs of the two factors, and whether
  // each is stored with the summed index down its rows.
  template <bool kTransposeB>
  __device__ void start(uint64_t a, uint64_t b, bool add) {
    if constexpr (kCols == 64) {
      asm volatile("{.reg .pred add; setp.ne.b32 add, %34, 0;" HANDSPUN_WGMMA_64 "%32, %33, add, 1, 1, 0, %35;}"
                   : HANDSPUN_SUMS_32
                   : "l"(a), "l"(b), "r"(int{add}), "n"(int{!kTransposeB}));
    } else if constexpr (kCols == 128) {
      asm volatile("{.reg .pred add; setp.ne.b32 add, %66, 0;" HANDSPUN_WGMMA_128 "%64, %65, add, 1, 1, 0, %67;}"
                   : HANDSPUN_SUMS_64
                   : "l"(a), "l"(b), "r"(int{add}), "n"(int{!kTransposeB}));
    } else {
      asm volatile("{.reg .pred add; setp.ne.b32 add, %98, 0;" HANDSPUN_WGMMA_192 "%96, %97, add, 1, 1, 0, %99;}"
                   : HANDSPUN_SUMS_96
                   : "l"(a), "l"(b), "r"(int{add}), "n"(int{!kTransposeB}));
    }
  }

  // Starts this = a·bᵀ, for the 64 rows of `a` from `top` on.
  template <int kRows, int D>
  __device__ void start_a_times_b_transposed(const Tile<kRows, D>& a, int top, const Tile<kCols, D>& b) {
#pragma unroll
    for (int k = 0; k < D; k += kGemmDepth) {
      start</*kTransposeB=*/true>(a.descriptor(top, k), b.descriptor(0, k), /*add=*/k > 0);
    }
  }

  // Starts this += a·b. Never keep `a` from one turn of a loop to the next: ptxas 13.0 can give its registers away.
  template <int kDepth>
  __device__ void start_adding_a_times_b(const Rounded<kDepth>& a, const Tile<kDepth, kCols>& b) {
#pragma unroll
    for (int k = 0; k < kDepth; k += kGemmDepth) {
      const uint32_t* left = &a.at[k / 4];
      const uint64_t right = b.descriptor(k, 0);
      if constexpr (kCols == 64) {
        asm volatile(HANDSPUN_WGMMA_64 "{%32, %33, %34, %35}, %36, 1, 1, 1, 1;"
                     : HANDSPUN_SUMS_32
                     : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(right));
      } else {
        asm volatile(HANDSPUN_WGMMA_128 "{%64, %65, %66, %67}, %68, 1, 1, 1, 1;"
                     : HANDSPUN_SUMS_64
                     : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(right));
      }
    }
  }
};

}  // namespace handspun::cuda::hopper
