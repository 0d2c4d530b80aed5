// The copies that arrange a GEMM's operands in the order in which the micro-kernel reads them.
#pragma once

#include "cpu/kernels/simd.h"

namespace handspun::HANDSPUN_ISA {

// As one vector, where memcpy would make two of it.
INLINED inline void copy_eight(const float* from, float* to) {
  using Eight = float __attribute__((vector_size(8 * sizeof(float))));
  using UnalignedEight __attribute__((aligned(4))) = Eight;
  *reinterpret_cast<UnalignedEight*>(to) = *reinterpret_cast<const UnalignedEight*>(from);
}

// to = from, with zeros up to a whole number of vectors in each row. The hardware does not foresee long strides, so
// this prefetches some rows ahead.
inline void copy_padded(In from, float* to, int64_t to_stride, int64_t rows_ahead = 8) {
  for (int64_t i = 0; i < from.rows; ++i) {
    const float* source = row(from, i);
    float* target = to + i * to_stride;
    for_each_vector(from.cols, [&](auto at) {
      prefetch(source, rows_ahead * from.stride + at.index);
      store(target + at.index, at.load(source));
    });
  }
}

// Transposes kLanes vectors in registers. Each round moves one bit of the row number into the lane number, and one
// the other way.
INLINED inline void transpose_square(Vec (&square)[kLanes]) {
  UNROLLED for (int round = 1; round < kLanes; round *= 2) {
    Vec next[kLanes];
    UNROLLED for (int i = 0; i < kLanes / 2; ++i) {
      next[2 * i] = zip<0>(square[i], square[i + kLanes / 2]);
      next[2 * i + 1] = zip<1>(square[i], square[i + kLanes / 2]);
    }
    UNROLLED for (int i = 0; i < kLanes; ++i) square[i] = next[i];
  }
}

// to = scale·fromᵀ. If `to` has more columns than that, they become 0.
inline void transpose(In from, Out to, float scale = 1) {
  // Whole squares go through registers.
  const int64_t square_rows = round_down(from.rows, kLanes);
  const int64_t square_cols = round_down(from.cols, kLanes);
  for (int64_t i = 0; i < square_rows; i += kLanes) {
    for (int64_t j = 0; j < square_cols; j += kLanes) {
      const float* source = row(from, i) + j;
      float* target = row(to, j) + i;
      Vec square[kLanes];
      UNROLLED for (int r = 0; r < kLanes; ++r) {
        square[r] = load(source) * scale;
        prefetch(source, kLanes * from.stride);
        source += from.stride;
      }
      transpose_square(square);
      UNROLLED for (int r = 0; r < kLanes; ++r) {
        store(target, square[r]);
        target += to.stride;
      }
    }
  }

  // The edges and the padding go one number at a time.
  const int64_t first_unfinished = square_rows == to.cols ? square_cols : 0;
  for (int64_t j = first_unfinished; j < from.cols; ++j) {
    float* target = row(to, j);
    const int64_t done = j < square_cols ? square_rows : 0;
    for (int64_t i = done; i < from.rows; ++i) target[i] = row(from, i)[j] * scale;
    for (int64_t i = from.rows; i < to.cols; ++i) target[i] = 0;
  }
}

}  // namespace handspun::HANDSPUN_ISA
