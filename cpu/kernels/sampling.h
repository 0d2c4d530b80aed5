// Drawing a token from the whole vocabulary. The plain version is draw_token in model/ops/sampling.cpp, which calls exp
// for each token on its own.
#pragma once

#include "cpu/kernels/softmax.h"

namespace handspun::HANDSPUN_ISA {

// The value must be there.
inline int32_t first_index_of(float value, const float* z) {
  int32_t index = 0;
  while (z[index] != value) ++index;
  return index;
}

// The tokens' odds lie end to end, and `uniform` in [0, 1) marks a point along them. The logits are (1, V).
inline int32_t draw_token(In logits, float temperature, double uniform) {
  const float* z = row(logits, 0);
  const int64_t V = logits.cols;
  const bool all_finite = sum_over(V, [&](auto at) { return at.load(z) * 0; }) == 0;  // ∞·0 is NaN
  if (!all_finite) return kNoToken;

  const float largest = row_max(z, V);
  if (temperature == 0) return first_index_of(largest, z);

  const float scale = kLog2E / temperature;
  const auto odds_at = [&](auto at) { return exp2((at.padded_with(at.load(z), -kInfinity) - largest) * scale); };
  double total = 0;
  for_each_vector(V, [&](auto at) { total += sum_of_lanes(odds_at(at)); });

  // The same sums again find the point's vector. In it, the point's token is the last that starts no later.
  const double point = uniform * total;
  double passed = 0;
  int32_t token = kNoToken;
  for_each_vector(V, [&](auto at) {
    if (passed > point) return;
    const Vec odds = odds_at(at);
    double start = passed;
    passed += sum_of_lanes(odds);
    if (passed <= point) return;
    for (int lane = 0; lane < kLanes && start <= point; ++lane) {
      if (odds[lane] > 0) token = at.index + lane;
      start += odds[lane];
    }
  });
  return token;
}

constexpr void list_sampling_kernels(Kernels& table) { table.draw_token = draw_token; }

}  // namespace handspun::HANDSPUN_ISA
