// Conversions to fp8: first what all of them share, then the plain kernel, the tuned one, and the ops.
//
// A matrix's scale follows from its largest value, which is known only once all of it has been read. Reading it twice
// would cost much of what fp8 gains. But scales are coarse, and a matrix mostly has the one that it had last time. So:
//   1. Convert with last time's scale, and note each tile's largest value on the way.
//   2. Work out the right scale.
//   3. If that is another one, convert again. Else this kernel ends at once.
//   4. Write the matrix's status.
// The guess changes the time and never a bit of the result, and the host decides nothing, so all four fit in a graph.
#include "cuda/kernels/activations.cuh"
#include "cuda/kernels/fp8.cuh"
#include "cuda/kernels/reduce.cuh"
#include "cuda/launchers.h"

namespace handspun::cuda {
namespace {

constexpr int kTile = 128;  // a block converts this many rows of as many columns

// ---- The four steps.

enum TallyColumn : uint8_t { kLargest, kNonzeroBefore, kNonzeroAfter, kTallyColumns };

struct Conversion {
  Fp8Matrix to;
  Out tallies;      // (kTallyColumns, tiles)
  Out new_scale;    // (1, 1): 0 if the guess was right
  Out column_sums;  // (rows of tiles, C), or absent

  __device__ int rows() const { return to.straight.rows; }
  __device__ int cols() const { return to.transposed.rows; }

  __device__ float guess() const {
    const float last = element<float>(to.status, 0, kFp8Scale);
    return last > 0 ? last : 1;  // it starts as 0, and may be NaN
  }
  __device__ bool guessed_right() const { return element<float>(new_scale, 0, 0) == 0; }
  __device__ float scale(bool again) const { return again ? element<float>(new_scale, 0, 0) : guess(); }
};

// What a thread has seen.
struct Tally {
  uint32_t largest = 0;  // without their sign, the bits of floats are in the order of the numbers, with NaN on top
  int nonzero_before = 0;
  int nonzero_after = 0;

  __device__ void note_value(float value) {
    largest = max(largest, __float_as_uint(value) & 0x7FFFFFFF);
    nonzero_before += value != 0 ? 1 : 0;
  }

  // Adding 127 to the low 7 bits of a byte carries into its top bit unless they are all 0.
  __device__ void note_bytes(uint32_t four) {
    nonzero_after += __popc(((four & 0x7F7F7F7F) + 0x7F7F7F7F) & 0x80808080);
  }

  // All threads of the block call this.
  __device__ void store(const Out& tallies) const {
    const float of_block = block_max(fminf(__uint_as_float(largest), INFINITY));  // a NaN counts as infinite
    const Values<2> counts =
        block_sums(Values<2>::from([&](int i) { return i == 0 ? nonzero_before : nonzero_after; }));
    if (threadIdx.x > 0) return;
    const int tile = blockIdx.y * gridDim.x + blockIdx.x;
    element<float>(tallies, kLargest, tile) = of_block;
    element<float>(tallies, kNonzeroBefore, tile) = counts.at[0];
    element<float>(tallies, kNonzeroAfter, tile) = counts.at[1];
  }
};

constexpr int kTallyThreads = 1024;  // in the one block of steps 2 and 4

__global__ void __launch_bounds__(kTallyThreads) fp8_scale_kernel(Conversion conversion) {
  const Out& tallies = conversion.tallies;
  float mine = 0;
  for (int tile = threadIdx.x; tile < tallies.cols; tile += blockDim.x) {
    mine = fmaxf(mine, element<float>(tallies, kLargest, tile));
  }
  const float largest = block_max(mine);
  if (threadIdx.x > 0) return;
  const float scale = fp8_scale(conversion.to.format, largest);
  const bool guess_will_do = scale == conversion.guess() || largest == 0;
  element<float>(conversion.new_scale, 0, 0) = guess_will_do ? 0 : scale;
}

__global__ void __launch_bounds__(kTallyThreads) fp8_status_kernel(Conversion conversion) {
  const Out& tallies = conversion.tallies;
  Values<2> mine = 0;
  for (int tile = threadIdx.x; tile < tallies.cols; tile += blockDim.x) {
    mine.at[0] += element<float>(tallies, kNonzeroBefore, tile);
    mine.at[1] += element<float>(tallies, kNonzeroAfter, tile);
  }
  const Values<2> counts = block_sums(mine);
  if (threadIdx.x > 0) return;
  float* status = &element<float>(conversion.to.status, 0, 0);
  record_conversion(status, conversion.scale(/*again=*/!conversion.guessed_right()), counts.at[0], counts.at[1]);
}

// `kernel` does steps 1 and 3. dbias gains the rows of what is converted, unless absent.
template <class Source>
void convert(CudaOps& ops, const char* name, void (*kernel)(Source, Conversion, bool), const Source& source,
             const Fp8Matrix& to, Out dbias = {}) {
  const dim3 tiles(ceil_div(to.straight.cols, kTile), ceil_div(to.transposed.cols, kTile));
  const Scratch tallies = ops.scratch(kTallyColumns, tiles.x * tiles.y, DType::f32);
  const Scratch new_scale = ops.scratch(1, 1, DType::f32);
  const Scratch column_sums = ops.scratch(dbias ? tiles.y : 0, to.transposed.rows, DType::f32);
  const Conversion conversion{.to = to, .tallies = tallies, .new_scale = new_scale, .column_sums = column_sums};
  const int64_t tally_threads = std::min<int64_t>(round_up(tallies.cols, kWarp), kTallyThreads);
  ops.queue(name, [&] {
    kernel<<<tiles, kThreads, 0, ops.stream()>>>(source, conversion, /*again=*/false);
    fp8_scale_kernel<<<1, tally_threads, 0, ops.stream()>>>(conversion);
    kernel<<<tiles, kThreads, 0, ops.stream()>>>(source, conversion, /*again=*/true);
    fp8_status_kernel<<<1, tally_threads, 0, ops.stream()>>>(conversion);
    if (dbias) finish_column_sums(ops.stream(), column_sums, {dbias});
  });
}

// ---- The plain kernel takes one element at a time, of either type.

template <Fp8Format kFormat>
__global__ void __launch_bounds__(kThreads) plain_fp8_kernel(In x, Conversion conversion, bool again) {
  if (again && conversion.guessed_right()) return;
  const float scale = conversion.scale(again);
  const Fp8Matrix& to = conversion.to;
  const int col = blockIdx.x * kTile + threadIdx.x % kTile;
  const int end = min(static_cast<int>(to.transposed.cols), (blockIdx.y + 1) * kTile);
  Tally tally;
#pragma unroll 1
  for (int row = blockIdx.y * kTile + threadIdx.x / kTile; row < end; row += kThreads / kTile) {
    const float value = row < x.rows && col < x.cols ? load(x, row, col) : 0;
    const uint32_t byte = round_pair_to_fp8<kFormat>(value / scale, 0);
    tally.note_value(value);
    tally.note_bytes(byte);
    if (row < x.rows && col < to.straight.cols) element<uint8_t>(to.straight, row, col) = byte;
    if (col < x.cols) element<uint8_t>(to.transposed, col, row) = byte;
  }
  tally.store(conversion.tallies);
}

// ---- The tuned kernel, for bf16.
//
// What limits the plain one: in the transposed form, neighbouring threads write single bytes that lie a whole row
// apart. What lifts the limit: a thread takes a square of 8 x 8 and transposes it in its registers, so it has 8 bytes
// for each row of both forms. A warp is 4 such squares down and 8 across, and so writes runs of 32 and of 64 bytes.
//
// Its input is a Source, whose columns(col) returns a function from a row to 8 values. A source may compute them, and
// then the matrix never exists in bf16.

constexpr int kSquare = kPackWidth;
constexpr int kLanesAcross = 8, kLanesDown = kWarp / kLanesAcross;
constexpr int kWarpsAcross = kTile / (kLanesAcross * kSquare), kWarpsDown = kTile / (kLanesDown * kSquare);
static_assert(kWarpsAcross * kWarpsDown * kWarp == kThreads);

// The ops' definitions store a result in bf16 before they convert it.
__device__ Values<8> rounded_to_bf16(Values<8> values) {
  const float(&v)[8] = values.at;
  return unpack({round_pair(v[0], v[1]), round_pair(v[2], v[3]), round_pair(v[4], v[5]), round_pair(v[6], v[7])});
}

template <Fp8Format kFormat>
__device__ uint2 round_to_fp8(Values<8> values) {
  const float(&v)[8] = values.at;
  return {round_pair_to_fp8<kFormat>(v[0], v[1]) | round_pair_to_fp8<kFormat>(v[2], v[3]) << 16,
          round_pair_to_fp8<kFormat>(v[4], v[5]) | round_pair_to_fp8<kFormat>(v[6], v[7]) << 16};
}

// Each quarter is transposed where it lies, and then the two off the diagonal change places.
__device__ void transpose_square(uint2 (&rows)[kSquare]) {
#pragma unroll
  for (int i = 0; i < kSquare; i += 4) {
    transpose_bytes(rows[i].x, rows[i + 1].x, rows[i + 2].x, rows[i + 3].x);
    transpose_bytes(rows[i].y, rows[i + 1].y, rows[i + 2].y, rows[i + 3].y);
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const uint32_t top_right = rows[i].y;
    rows[i].y = rows[i + 4].x;
    rows[i + 4].x = top_right;
  }
}

__device__ void store_square(const Out& form, int top, int left, const uint2 (&rows)[kSquare]) {
  if (left >= form.cols) return;
#pragma unroll
  for (int i = 0; i < kSquare; ++i) {
    if (top + i < form.rows) store_words(&element<uint8_t>(form, top + i, left), rows[i].x, rows[i].y);
  }
}

// Adds up the threads' sums down the tile: within each warp by shuffles, and across the warps in shared memory.
__device__ void store_column_sums(const Out& sums, int warp_down, int col_in_tile, Values<8> mine) {
  __shared__ float of_warp[kWarpsDown][kTile];
#pragma unroll
  for (int i = 0; i < kSquare; ++i) {
    mine.at[i] += __shfl_xor_sync(kAllLanes, mine.at[i], kLanesAcross);
    mine.at[i] += __shfl_xor_sync(kAllLanes, mine.at[i], 2 * kLanesAcross);
    if (lane_index() < kLanesAcross) of_warp[warp_down][col_in_tile + i] = mine.at[i];
  }
  __syncthreads();
  const int col = blockIdx.x * kTile + threadIdx.x;
  if (threadIdx.x >= kTile || col >= sums.cols) return;
  element<float>(sums, blockIdx.y, col) =
      Values<kWarpsDown>::from([&](int i) { return of_warp[i][threadIdx.x]; }).sum();
}

template <Fp8Format kFormat, class Source>
__global__ void __launch_bounds__(kThreads, 2) fp8_kernel(Source source, Conversion conversion, bool again) {
  if (again && conversion.guessed_right()) return;
  const float scale = conversion.scale(again);
  const float inverse = 1 / scale;

  const int warp = threadIdx.x / kWarp;
  const int warp_down = warp / kWarpsAcross;
  const int col_in_tile = (warp % kWarpsAcross * kLanesAcross + lane_index() % kLanesAcross) * kSquare;
  const int left = blockIdx.x * kTile + col_in_tile;
  const int top = blockIdx.y * kTile + (warp_down * kLanesDown + lane_index() / kLanesAcross) * kSquare;

  uint2 bytes[kSquare] = {};
  Values<8> column_sums = 0;
  Tally tally;
  if (top < conversion.rows() && left < conversion.cols()) {
    const auto values_in_row = source.columns(left);
#pragma unroll
    for (int i = 0; i < kSquare; ++i) {
      // A row past the end reads the last one, so that no branch keeps the loads from going out together.
      const bool inside = top + i < conversion.rows();
      const Values<8> values = values_in_row(inside ? top + i : conversion.rows() - 1) * (inside ? 1.0F : 0.0F);
      column_sums += values;
      bytes[i] = round_to_fp8<kFormat>(values * inverse);
#pragma unroll
      for (int j = 0; j < kSquare; ++j) tally.note_value(values.at[j]);
      tally.note_bytes(bytes[i].x);
      tally.note_bytes(bytes[i].y);
    }
  }

  store_square(conversion.to.straight, top, left, bytes);
  transpose_square(bytes);
  store_square(conversion.to.transposed, left, top, bytes);
  tally.store(conversion.tallies);
  if (present(conversion.column_sums)) store_column_sums(conversion.column_sums, warp_down, col_in_tile, column_sums);
}

// ---- The sources.

struct Stored {
  In x;

  __device__ auto columns(int col) const {
    return [this, col](int row) { return load_vector<8>(x, row, col); };
  }
};

struct Normed {
  In x, gain, bias, stats;

  __device__ auto columns(int col) const {
    const Values<8> gains = present(gain) ? load_vector<8>(gain, 0, col) : Values<8>(1);
    const Values<8> biases = present(bias) ? load_vector<8>(bias, 0, col) : Values<8>(0);
    return [this, col, gains, biases](int row) {
      const float mean = element<float>(stats, row, 0);
      const float r = element<float>(stats, row, 1);
      return rounded_to_bf16((load_vector<8>(x, row, col) - mean) * r * gains + biases);
    };
  }
};

template <class F>
struct Activated {
  In x;

  __device__ auto columns(int col) const {
    return [this, col](int row) { return rounded_to_bf16(load_vector<8>(x, row, col).template map<F::value>()); };
  }
};

template <class F>
struct ActivationGradient {
  In x, dy;

  __device__ auto columns(int col) const {
    return [this, col](int row) {
      return rounded_to_bf16(load_vector<8>(dy, row, col) * load_vector<8>(x, row, col).template map<F::slope>());
    };
  }
};

struct Gated {
  In x;  // F gates, then F values

  __device__ auto columns(int col) const {
    return [this, col](int row) {
      const Values<8> g = load_vector<8>(x, row, col);
      return rounded_to_bf16(g * g.template map<sigmoid>() * load_vector<8>(x, row, x.cols / 2 + col));
    };
  }
};

struct GatedGradient {
  In x, dy;

  __device__ auto columns(int col) const {
    const int F = dy.cols;
    const bool of_gates = col < F;
    const int gate_col = of_gates ? col : col - F;
    const int value_col = of_gates ? F + col : gate_col;  // the values' own gradient does not need them
    return [this, of_gates, gate_col, value_col](int row) {
      const Values<8> g = load_vector<8>(x, row, gate_col);
      const Values<8> v = load_vector<8>(x, row, value_col);
      const Values<8> gradient = load_vector<8>(dy, row, gate_col);
      const Values<8> s = g.template map<sigmoid>();
      const Values<8> dgates = gradient * v * (s + g * s * (1 - s));
      const Values<8> dvalues = gradient * g * s;
      return rounded_to_bf16(Values<8>::from([&](int i) { return of_gates ? dgates.at[i] : dvalues.at[i]; }));
    };
  }
};

constexpr Fp8Format kForward = Fp8Format::e4m3;
constexpr Fp8Format kBackward = Fp8Format::e5m2;

template <Fp8Format kFormat, class Source>
void convert_tuned(CudaOps& ops, const char* name, const Source& source, const Fp8Matrix& to, Out dbias = {}) {
  convert(ops, name, fp8_kernel<kFormat, Source>, source, to, dbias);
}

// A fused kernel is built only for the format of its direction.
bool can_fuse(const CudaOps& ops, Fp8Format built_for, const Fp8Matrix& to, Tensors inputs) {
  const bool is_on = ops.variants.any_on(kToFp8) && ops.variants.any_on(kFusedFp8);
  return is_on && to.format == built_for && vectorizable(kPackWidth, inputs);
}

}  // namespace

// ---- The ops.

void CudaOps::to_fp8(In x, const Fp8Matrix& y) {
  const bool tuned = variants.any_on(kToFp8) && vectorizable(kPackWidth, {x});
  switch (y.format) {
    case kForward:
      if (tuned) return convert_tuned<kForward>(*this, "to_fp8", Stored{x}, y);
      return convert(*this, "to_fp8", plain_fp8_kernel<kForward>, x, y);
    case kBackward:
      if (tuned) return convert_tuned<kBackward>(*this, "to_fp8", Stored{x}, y);
      return convert(*this, "to_fp8", plain_fp8_kernel<kBackward>, x, y);
  }
}

// A tile does not span a row, so the rows' statistics take a pass of their own.
void CudaOps::norm_to_fp8(In x, In gain, In bias, NormOptions options, const Fp8Matrix& y, Out stats) {
  if (!can_fuse(*this, kForward, y, {x, gain, bias})) return DefaultOps::norm_to_fp8(x, gain, bias, options, y, stats);
  norm(x, gain, bias, options, /*y=*/{}, stats);
  convert_tuned<kForward>(*this, "norm_to_fp8", Normed{x, gain, bias, stats}, y);
}

void CudaOps::activate_to_fp8(Activation f, In x, const Fp8Matrix& y) {
  if (!can_fuse(*this, kForward, y, {x})) return DefaultOps::activate_to_fp8(f, x, y);
  const char* name = "activate_to_fp8";
  with_activation(f, [&]<class F>(F) { convert_tuned<kForward>(*this, name, Activated<F>{x}, y); });
}

void CudaOps::swiglu_to_fp8(In x, const Fp8Matrix& y) {
  if (!can_fuse(*this, kForward, y, {x, x.slice_cols(0, x.cols / 2)})) return DefaultOps::swiglu_to_fp8(x, y);
  convert_tuned<kForward>(*this, "swiglu_to_fp8", Gated{x}, y);
}

void CudaOps::gradient_to_fp8(In dy, const Fp8Matrix& rounded, Out dbias) {
  if (!can_fuse(*this, kBackward, rounded, {dy})) return DefaultOps::gradient_to_fp8(dy, rounded, dbias);
  convert_tuned<kBackward>(*this, "gradient_to_fp8", Stored{dy}, rounded, dbias);
}

void CudaOps::activate_backward_to_fp8(Activation f, In x, Out dy, const Fp8Matrix& dx, Out dbias) {
  if (!can_fuse(*this, kBackward, dx, {x, dy})) return DefaultOps::activate_backward_to_fp8(f, x, dy, dx, dbias);
  const char* name = "activate_backward_to_fp8";
  with_activation(f, [&]<class F>(F) {
    convert_tuned<kBackward>(*this, name, ActivationGradient<F>{x, dy}, dx, dbias);
  });
}

void CudaOps::swiglu_backward_to_fp8(In x, In dy, const Fp8Matrix& dx) {
  if (!can_fuse(*this, kBackward, dx, {x, dy})) return DefaultOps::swiglu_backward_to_fp8(x, dy, dx);
  convert_tuned<kBackward>(*this, "swiglu_backward_to_fp8", GatedGradient{x, dy}, dx);
}

// ---- The way back, for a GEMM that cuBLASLt will not do in fp8. A thread takes two elements.

namespace {

template <Fp8Format kFormat>
__global__ void __launch_bounds__(kThreads) widen_fp8_kernel(In bytes, In scale, Out y) {
  const int64_t row = 2 * thread_index() / y.cols;
  const int64_t col = 2 * thread_index() - row * y.cols;
  if (row >= y.rows) return;
  const float2 pair = widen_fp8_pair<kFormat>(*reinterpret_cast<const uint16_t*>(&element<uint8_t>(bytes, row, col)));
  const float factor = element<float>(scale, 0, 0);
  *reinterpret_cast<uint32_t*>(&element<bf16>(y, row, col)) = round_pair(pair.x * factor, pair.y * factor);
}

}  // namespace

void launch_widen_fp8(In bytes, const Fp8Factor& factor, Out y, cudaStream_t stream) {
  const auto kernel = factor.format == kForward ? widen_fp8_kernel<kForward> : widen_fp8_kernel<kBackward>;
  kernel<<<blocks_for(y.size() / 2), kThreads, 0, stream>>>(bytes, factor.scale, y);
}

}  // namespace handspun::cuda
