// Hopper's copy engine, the tensor memory accelerator (TMA).
//
// In tiles.cuh every thread works out addresses and copies 16 bytes at a time. Here one thread names a whole tile, and
// the engine brings it in the background. A barrier in shared memory counts the bytes, and so tells when it is there.
#pragma once

#include <cuda.h>

#include "cuda/check.h"
#include "cuda/kernels/values.cuh"

namespace handspun::cuda::hopper {

__device__ inline uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// The engine reaches shared memory by another way than threads do. This puts the thread's writes before its copies.
__device__ inline void fence_before_copies() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// The blocks of a cluster run at the same time on neighbouring SMs, and can reach each other's shared memory.
// Ours are pairs.
constexpr int kPair = 2;

__device__ inline void sync_pair() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// An mbarrier. A phase ends when `count` threads have arrived and all expected bytes have landed; then the next begins.
// Unlike __syncthreads, it lets a thread arrive without waiting, and wait without arriving.
class Barrier {
 public:
  __device__ void init(int count) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(count) : "memory");
  }

  // All lanes of a warp call this, and count as one arrival.
  __device__ void arrive_as_warp() {
    __syncwarp();  // every lane has got this far
    if (lane_index() == 0)
      asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
    __syncwarp();  // wgmma needs the whole warp
  }

  // The same, both here and at the barrier that has this one's place in the pair's other block.
  __device__ void arrive_as_warp_in_both() {
    __syncwarp();
    if (const int block = lane_index(); block < kPair) {
      uint32_t address = 0;
      asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(this)), "r"(block));
      asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address) : "memory");
    }
    __syncwarp();
  }

  __device__ void arrive_and_expect(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }

  // Waits for the end of a phase. The barrier knows only odd from even, so this must be the current one or the last.
  //
  // A right wait lasts microseconds, and a wrong one would hang the card. So after 2^22 tries, of at most 10 µs each,
  // the kernel stops with an error. Counting tries, and not time, leaves out any spell in which the card serves others.
  __device__ void wait(unsigned phase) {
    constexpr unsigned kNanoseconds = 10'000;
    constexpr unsigned kMostTries = 1 << 22;
    asm volatile(
        "{\n"
        "  .reg .pred over, patient;\n"
        "  .reg .u32 tries;\n"
        "  mbarrier.try_wait.parity.shared::cta.b64 over, [%0], %1;\n"
        "  @over bra done;\n"
        "  mov.u32 tries, 0;\n"
        "again:\n"
        "  mbarrier.try_wait.parity.shared::cta.b64 over, [%0], %1, %2;\n"
        "  @over bra done;\n"
        "  add.u32 tries, tries, 1;\n"
        "  setp.lt.u32 patient, tries, %3;\n"
        "  @patient bra again;\n"
        "  trap;\n"
        "done:\n"
        "}" ::"r"(shared_address(this)),
        "r"(phase % 2), "n"(kNanoseconds), "n"(kMostTries)
        : "memory");
  }

 private:
  [[maybe_unused]] uint64_t state_;  // the hardware's own
};

// Starts a plain copy. Both addresses and the size are multiples of 16.
template <class Array>
__device__ void fetch_bytes(Array& to, const void* from, Barrier& landed) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               :
               : "r"(shared_address(&to)), "l"(__cvta_generic_to_global(from)), "n"(sizeof to),
                 "r"(shared_address(&landed))
               : "memory");
}

constexpr int kPanelCols = 64;  // 128 bytes

// (kRows, D) of bf16 in shared memory, as panels of 64 columns. A row of a panel is 8 packs, in an order that an xor
// with the row's number gives, so that a column of packs covers all banks. TMA and wgmma both call this the 128-byte
// swizzle. They take the row's number from the address, hence the alignment.
template <int kRows, int D>
struct alignas(1024) Tile {
  static constexpr int kPacksInRow = kPanelCols / kPackWidth;
  Pack packs[D / kPanelCols][kRows][kPacksInRow];

  // Columns 8·index to 8·index + 7.
  __device__ Pack& pack(unsigned row, unsigned index) {
    return packs[index / kPacksInRow][row][(index ^ row) % kPacksInRow];
  }

  // One thread starts copying a head's rows from `first` on. What lies outside the head becomes 0, and counts as bytes.
  __device__ void fetch(const CUtensorMap& map, int sequence, int head, int first, Barrier& landed) {
#pragma unroll
    for (int panel = 0; panel < D / kPanelCols; ++panel) {
      asm volatile(
          "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
          " [%0], [%1, {%2, %3, %4, %5}], [%6];"
          :
          : "r"(shared_address(packs[panel])), "l"(&map), "r"(kPanelCols * panel), "r"(head), "r"(first), "r"(sequence),
            "r"(shared_address(&landed))
          : "memory");
    }
  }

  // The same for the part of a matrix whose corner is (top, left).
  __device__ void fetch(const CUtensorMap& map, int top, int left, Barrier& landed) {
#pragma unroll
    for (int panel = 0; panel < D / kPanelCols; ++panel) {
      asm volatile(
          "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
          " [%0], [%1, {%2, %3}], [%4];"
          :
          : "r"(shared_address(packs[panel])), "l"(&map), "r"(left + kPanelCols * panel), "r"(top),
            "r"(shared_address(&landed))
          : "memory");
    }
  }

  // For a tile that both blocks of a pair need. Each fetches half of its rows, which land in both: a multicast.
  __device__ void fetch_half_for_both(const CUtensorMap& map, int top, int left, int half, Barrier& landed) {
    constexpr uint16_t kBothBlocks = 0b11;
    const int first = half * kRows / kPair;
#pragma unroll
    for (int panel = 0; panel < D / kPanelCols; ++panel) {
      asm volatile(
          "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
          " [%0], [%1, {%2, %3}], [%4], %5;"
          :
          : "r"(shared_address(packs[panel][first])), "l"(&map), "r"(left + kPanelCols * panel), "r"(top + first),
            "r"(shared_address(&landed)), "h"(kBothBlocks)
          : "memory");
    }
  }

  // Tells wgmma about the part that starts at (row, col), where 8 divides `row`. Its fields count in packs.
  __device__ uint64_t descriptor(int row, int col) const {
    constexpr uint32_t kToNextPanel = kRows * kPacksInRow;
    constexpr uint64_t kToEightRowsDown = 8 * kPacksInRow;
    constexpr uint64_t kSwizzle128 = 1;
    constexpr uint32_t kWithinBlock = 0x3FFFF;  // an address's higher bits name its block in the cluster
    const uint32_t offset = col / kPanelCols * kToNextPanel + row * kPacksInRow + col % kPanelCols / kPackWidth;
    const uint32_t start = (shared_address(this) & kWithinBlock) / sizeof(Pack) + offset;  // before the swizzle
    return (start + (kToNextPanel << 16)) | kToEightRowsDown << 32 | kSwizzle128 << 62;
  }
};

// The driver's function that fills a tensor map. The runtime finds it, so nothing links to the driver.
inline decltype(&cuTensorMapEncodeTiled) find_map_encoder() {
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  const cudaError_t status = cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, 0);
#else
  const cudaError_t status = cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &function, 0);
#endif
  check(status == cudaSuccess && function == nullptr ? cudaErrorNotSupported : status, "looking for the driver's TMA");
  return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
}

// A tensor map describes x to the engine, and the box that one copy moves: a panel of a tile. The axes go from the
// innermost out, and `strides` has the bytes along each but the first.
// It is filled in place: the driver wants it aligned to 64 bytes, and GCC 12 does not align one that is returned.
template <int kAxes>
void fill_map(In x, const uint64_t (&sides)[kAxes], const uint64_t (&strides)[kAxes - 1], const uint32_t (&box)[kAxes],
              CUtensorMap& map) {
  static const auto encode = find_map_encoder();
  const uint32_t every_element[] = {1, 1, 1, 1};
  const CUresult result = encode(&map, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, kAxes, const_cast<void*>(x.data), sides,
                                 strides, box, every_element, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                                 CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  check(result == CUDA_SUCCESS ? cudaSuccess : cudaErrorInvalidValue, "describing a tensor to the copy engine");
}

inline void map_matrix(In x, uint32_t box_rows, CUtensorMap& map) {
  const uint64_t rows = x.rows;
  const uint64_t cols = x.cols;
  fill_map(x, {cols, rows}, {x.stride * sizeof(bf16)}, {kPanelCols, box_rows}, map);
}

// x is (B·T, H·D). The axes are (column, head, row, sequence), so that the engine knows where heads and sequences end.
inline void map_heads(In x, uint64_t sequences, uint64_t head_size, uint32_t box_rows, CUtensorMap& map) {
  const uint64_t rows = x.rows / sequences;
  const uint64_t row_bytes = x.stride * sizeof(bf16);
  fill_map(x, {head_size, x.cols / head_size, rows, sequences}, {head_size * sizeof(bf16), row_bytes, rows * row_bytes},
           {kPanelCols, 1, box_rows, 1}, map);
}

}  // namespace handspun::cuda::hopper
