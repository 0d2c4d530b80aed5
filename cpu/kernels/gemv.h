// GEMV: a matrix times a vector or a few, as in sampling. Each weight is used about once, so memory sets the speed, and
// packing would only add to the time that reading takes. The plain version is gemm_plain.
#pragma once

#include "cpu/kernels/gemm.h"

namespace handspun::HANDSPUN_ISA {

// A tile has this many rows of weights, so that a multiply-add need not wait for the one before it, and up to this many
// inputs, which share each load of a weight.
constexpr int kGemvRows = 4;
constexpr int kGemvInputs = kRegisters / 8;

// Lane r of the result is the sum of the lanes of v[r]. Each round halves the vectors, and the lanes left of each.
INLINED inline Vec sums_of_lanes(Vec (&v)[kLanes]) {
  UNROLLED for (int n = kLanes / 2; n > 0; n /= 2) {
    UNROLLED for (int r = 0; r < n; ++r) v[r] = zip<0>(v[r], v[r + n]) + zip<1>(v[r], v[r + n]);
  }
  return v[0];
}

// Asks for the weights that later tiles will read. Going along four short rows at once defeats the hardware's
// prefetcher. So where rows follow one another in memory, this runs ahead of them as one stream, in their stored order.
template <class Stored>
class WeightPrefetcher {
 public:
  WeightPrefetcher(In w, const Stored* first_row) {
    const bool one_stream = kHasScales || w.stride == w.cols;
    start_ = first_row;
    ahead_ = one_stream ? kBytesAhead / sizeof(Stored) : 2 * kGemvRows * w.stride;
    between_shares_ = one_stream ? kBlock : w.stride;
    step_ = one_stream ? kGemvRows * kBlock : kBlock;
  }

  // As much as a tile reads for one block of each of its rows.
  INLINED void step() {
    UNROLLED for (int r = 0; r < kGemvRows; ++r) {
      UNROLLED for (int i = 0; i < kBlock; i += kLine) prefetch<kInto>(start_, ahead_ + r * between_shares_ + i);
    }
    ahead_ += step_;
  }

 private:
  static constexpr bool kHasScales = std::is_same_v<Stored, int8_t>;
  static constexpr int64_t kBytesAhead = 8192;
  static constexpr Cache kInto = kHasScales ? Cache::l2 : Cache::l1;  // whichever measured faster
  static constexpr int64_t kBlock = kHasScales ? int8_stride(kInt8Block) : kInt8Block;
  static constexpr int64_t kLine = kCacheLine * sizeof(float) / sizeof(Stored);

  const Stored* start_;
  int64_t ahead_, between_shares_, step_;  // in elements, as are kBlock and kLine
};

// Lane r of sums[i] = x[i] · w[rows.begin + r], for up to kLanes rows and kInputs inputs. The last row of either stands
// in for those past its end. A sum's order is the same for any kInputs, so a reply does not depend on its batch.
// x and w come by reference: to copy them would wait for the caller's last store, whose line another core may hold.
template <class Stored, int kInputs>
__attribute__((noinline)) void dot_products(const In& x, const In& w, Range rows, Vec* sums) {
  const float* inputs[kInputs];
  UNROLLED for (int i = 0; i < kInputs; ++i) inputs[i] = row(x, min<int64_t>(i, x.rows - 1));
  const int64_t whole_blocks = w.cols / kInt8Block;

  Vec lanes[kInputs][kLanes];
  NOT_UNROLLED for (int top = 0; top < kLanes; top += kGemvRows) {
    WeightRow<Stored> w_rows[kGemvRows];
    UNROLLED for (int r = 0; r < kGemvRows; ++r) {
      w_rows[r] = WeightRow<Stored>::of(w, min(rows.begin + top + r, rows.end - 1));
    }
    Vec accumulators[kInputs][kGemvRows] = {};
    const auto add_products = [&](auto at, int r, Vec weights) INLINED {
      UNROLLED for (int i = 0; i < kInputs; ++i) accumulators[i][r] += at.load(inputs[i]) * weights;
    };

    WeightPrefetcher<Stored> prefetcher(w, w_rows[0].numbers);
    for (int64_t block = 0; block < whole_blocks; ++block) {
      prefetcher.step();
      UNROLLED for (int k = 0; k < kInt8Block; k += kLanes) {
        const WholeVector at{block * kInt8Block + k};
        UNROLLED for (int r = 0; r < kGemvRows; ++r) add_products(at, r, w_rows[r].load(block, k));
      }
    }
    NOT_UNROLLED for (int64_t k = whole_blocks * kInt8Block; k < w.cols; k += kLanes) {
      const PartialVector at{k, static_cast<int>(min<int64_t>(kLanes, w.cols - k))};
      UNROLLED for (int r = 0; r < kGemvRows; ++r) add_products(at, r, w_rows[r].load(at));
    }
    UNROLLED for (int i = 0; i < kInputs; ++i) {
      UNROLLED for (int r = 0; r < kGemvRows; ++r) lanes[i][top + r] = accumulators[i][r];
    }
  }
  NOT_UNROLLED for (int i = 0; i < kInputs; ++i) sums[i] = sums_of_lanes(lanes[i]);
}

// The same for up to kGemvInputs inputs and any type of weights.
inline void dot_products(const In& x, const In& w, Range rows, Vec (&sums)[kGemvInputs]) {
  with_stored_type(w.dtype, [&]<class Stored>(Stored) {
    if (x.rows == 1) return dot_products<Stored, 1>(x, w, rows, sums);
    if (x.rows == 2) return dot_products<Stored, 2>(x, w, rows, sums);
    dot_products<Stored, kGemvInputs>(x, w, rows, sums);
  });
}

// out[j] = x · w[j], for each row j of w. x is (1, K).
inline void dot_rows(In x, In w, float* out) {
  for_each_vector(w.rows, [&](auto at) {
    Vec sums{};
    dot_products<float, 1>(x, w, {at.index, min(at.index + kLanes, w.rows)}, &sums);
    at.store(out, sums);
  });
}

// c = a·bᵀ, a vector's worth of columns at a time. Their rows of b stay in cache for all the rows of a.
inline void gemv(const Gemm& gemm, Range cols) {
  const Epilogue& epilogue = gemm.epilogue;
  const In addend = addend_of(gemm, /*first_block=*/true);
  const float alpha = gemm.alpha;
  const int64_t M = gemm.c.rows;
  for_each_vector(length(cols), [&](auto at) {
    at.index += cols.begin;
    const Range w_rows{at.index, min(at.index + kLanes, cols.end)};
    const Vec bias = present(epilogue.bias) ? at.load(row(epilogue.bias, 0)) : Vec{};
    for (int64_t top = 0; top < M; top += kGemvInputs) {
      const Range inputs{top, min(top + kGemvInputs, M)};
      Vec sums[kGemvInputs];
      dot_products(slice_rows(gemm.a, inputs), gemm.b, w_rows, sums);
      for (int64_t i = inputs.begin; i < inputs.end; ++i) {
        const Vec biased = sums[i - top] * alpha + bias;
        at.store(row(gemm.c, i), biased + (present(addend) ? at.load(row(addend, i)) : Vec{}));
      }
    }
  });
  if (present(epilogue.activated)) apply_activation(gemm, {0, M}, cols);
}

constexpr void list_gemv_kernels(Kernels& table) { table.gemv = gemv; }

}  // namespace handspun::HANDSPUN_ISA
