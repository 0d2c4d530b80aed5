// The definitions of the ops that write text.
#include "model/ops/sampling.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/error.h"
#include "model/ops/definitions.h"

namespace handspun {
namespace {

std::vector<float> as_floats(In row) {
  switch (row.dtype) {
    case DType::f32: return {static_cast<const float*>(row.data), static_cast<const float*>(row.data) + row.cols};
    case DType::f64: return {static_cast<const double*>(row.data), static_cast<const double*>(row.data) + row.cols};
    case DType::bf16:
    case DType::fp8:
    case DType::i8:
    case DType::i32: break;
  }
  fail("logits must be in full precision, not {}. This is a bug in handspun.", name_of(row.dtype));
}

}  // namespace

void DefaultOps::cached_attention(In q, In k, In v, In position, KvCache cache, AttentionOptions options, Out y) {
  const int64_t row = dry_run() ? cache.keys.rows - 1 : *static_cast<const int32_t*>(position.data);
  const Scratch saved = scratch(options.heads, 1, precision().full);
  copy(k, cache.keys.slice_rows(row, 1));
  copy(v, cache.values.slice_rows(row, 1));
  attention(q, cache.keys.slice_rows(0, row + 1), cache.values.slice_rows(0, row + 1), options, y, saved);
}

void DefaultOps::pick_token(In logits, PickOptions options, Out cursor) {
  if (dry_run()) return;
  Cursor& now = *static_cast<Cursor*>(cursor.data);
  now.token = draw(logits, options, Random(now.seed, /*stream=*/0).uniform(now.draw));
  ++now.position;
  ++now.draw;
}

int32_t DefaultOps::draw(In logits, const PickOptions& options, double uniform) {
  std::vector<float> capped = as_floats(logits);
  cap_logits(capped, options.cap);
  return draw_token(capped, options, uniform);
}

void cap_logits(std::vector<float>& logits, double cap) {
  if (cap == 0) return;
  for (float& logit : logits) logit = cap * std::tanh(logit / cap);
}

int32_t draw_token(std::span<const float> logits, const PickOptions& options, double uniform) {
  if (!std::ranges::all_of(logits, [](float logit) { return std::isfinite(logit); })) return kNoToken;
  const auto best = static_cast<int32_t>(std::ranges::max_element(logits) - logits.begin());
  if (options.temperature == 0) return best;

  std::vector<int32_t> ids(logits.size());
  std::iota(ids.begin(), ids.end(), 0);
  const auto likelier = [&](int32_t a, int32_t b) {
    if (logits[a] == logits[b]) return a < b;  // so that the order does not depend on the sort
    return logits[a] > logits[b];
  };
  if (options.top_k > 0 && options.top_k < std::ssize(ids)) {
    std::ranges::partial_sort(ids, ids.begin() + options.top_k, likelier);
    ids.resize(options.top_k);
  } else if (options.top_p < 1) {
    // All tokens that are under (1 - p) / V times as likely as the best add up to less than 1 - p. So top-p will not
    // reach them, and they may stay unsorted.
    const double least = logits[best] + options.temperature * std::log((1 - options.top_p) / logits.size());
    const auto tail = std::partition(ids.begin(), ids.end(), [&](int32_t id) { return logits[id] >= least; });
    std::sort(ids.begin(), tail, likelier);
  }

  // The softmax, as running sums of unnormalised probabilities. The likeliest token's is 1, so none overflows.
  std::vector<double> sums;
  double sum = 0;
  for (const int32_t id : ids) {
    sum += std::exp((double{logits[id]} - logits[best]) / options.temperature);
    sums.push_back(sum);
  }
  // Top-p keeps the tokens up to `last`. A random point along their sums falls in each one's stretch by its odds.
  const auto last = std::ranges::lower_bound(sums, options.top_p * sum);
  const double point = uniform * *last;
  const auto drawn = std::upper_bound(sums.begin(), last, point);
  return ids[drawn - sums.begin()];
}

}  // namespace handspun
