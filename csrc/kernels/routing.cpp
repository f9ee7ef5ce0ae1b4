// Chooses each token's experts, and mixes their results.
#include <cmath>
#include <numeric>

#include "kernels/lines.h"
#include "simd/math.h"

namespace cb {
namespace {

enum { kWeights, kIds, kLogits, kBias };
enum { kSigmoid, kRenormalize, kGroups, kGroupsKept };

// Moves the `count` best of `order` to its front. Equal ones rank by number.
void take_best(int32_t* order, int64_t size, int64_t count, const float* merit) {
  std::partial_sort(order, order + count, order + size, [&](int32_t a, int32_t b) {
    return merit[a] != merit[b] ? merit[a] > merit[b] : a < b;
  });
}

void score(const Op& op, const float* logits, int64_t experts, float* scores) {
  if (op.ints[kSigmoid]) return map(experts, sigmoid, scores, logits);
  const float peak = *std::max_element(logits, logits + experts);
  map(experts, [&](F x) { return exp_bounded(x - peak); }, scores, logits);
  const float total = sum(experts, same, scores);
  map(experts, [&](F x) { return x / total; }, scores, scores);
}

// A group is as good as its best expert or, where there is a bias, as its best two together.
float group_merit(const float* merits, int64_t size, bool pair) {
  float best = -kInfinity, second = -kInfinity;
  for (int64_t i = 0; i < size; ++i) {
    second = std::max(second, std::min(best, merits[i]));
    best = std::max(best, merits[i]);
  }
  return pair && size > 1 && second > -kInfinity ? best + second : best;
}

void run_route(const Op& op, Team& team, Part part) {
  const Tensor &logits = op.tensors[kLogits], &bias = op.tensors[kBias];
  const int64_t experts = logits.width(), chosen = op.tensors[kIds].width();
  const int64_t groups = op.ints[kGroups], kept = op.ints[kGroupsKept], size = experts / groups;
  float* scores = team.scratch<float>(5 * experts);
  float *merits = scores + experts, *group_merits = merits + experts;
  int32_t *order = reinterpret_cast<int32_t*>(group_merits + experts), *best = order + experts;
  for (int64_t row = part.rows.begin; row < part.rows.end; ++row) {
    score(op, read_line(logits.dtype, logits.row(row), experts, scores), experts, scores);
    std::fill_n(merits, experts, 0.f);
    if (bias.present()) widen_line(bias.dtype, bias.data, experts, merits);
    // NaN would break the ordering that sorting relies on.
    map(
        experts, [](F a, F b) { return a + b == a + b ? a + b : splat(-kInfinity); }, merits,
        merits, scores);
    for (int64_t g = 0; g < groups; ++g)
      group_merits[g] = group_merit(merits + g * size, size, bias.present());
    std::iota(best, best + groups, 0);
    take_best(best, groups, kept, group_merits);
    for (int64_t g = 0; g < kept; ++g)
      std::iota(order + g * size, order + (g + 1) * size, best[g] * size);
    take_best(order, kept * size, chosen, merits);

    float total = 1e-20f;
    for (int64_t k = 0; k < chosen; ++k) total += merits[k] = scores[order[k]];
    const float scale = op.floats[0] / (op.ints[kRenormalize] ? total : 1);
    for (int64_t k = 0; k < chosen; ++k) {
      reinterpret_cast<float*>(op.tensors[kWeights].row(row))[k] = merits[k] * scale;
      reinterpret_cast<int32_t*>(op.tensors[kIds].row(row))[k] = order[k];
    }
  }
}

void check_route(Op& op) {
  const Tensor& weights = op.need_lines(kWeights, "weights", only(Dtype::f32), 2);
  const Tensor& logits = op.need_lines(kLogits, "logits", kFloats, 2);
  op.require(op.need_lines(kIds, "ids", only(Dtype::i32), 2).same_shape(weights) &&
                 logits.shape[0] == weights.shape[0],
             "each row of logits needs a row of weights and of ids");
  op.allow_vector(kBias, "bias", kFloats, logits.width());
  const int64_t groups = op.ints[kGroups], kept = op.ints[kGroupsKept];
  op.require(kept >= 1 && kept <= groups && logits.width() > 0 && logits.width() % groups == 0,
             "the groups must divide the experts, and at least one must be kept");
  op.require(weights.width() <= logits.width() / groups * kept,
             "the kept groups have fewer experts than are to be chosen");
  op.nanoseconds = logits.shape[0] * (300 + 4 * logits.width());
}

enum { kOut, kResults, kShares };

// out[t] = the sum over k of shares[t, k] * results[t, k].
void run_mix(const Op& op, Team& team, Part part) {
  const Tensor &out = op.tensors[kOut], &results = op.tensors[kResults];
  const int64_t first = part.places.begin, width = part.places.size();
  float *total = team.scratch<float>(2 * width), *spare = total + width;
  for (int64_t row = part.rows.begin; row < part.rows.end; ++row) {
    std::fill_n(total, width, 0.f);
    for (int64_t k = 0; k < results.shape[1]; ++k) {
      const F share = splat(reinterpret_cast<const float*>(op.tensors[kShares].row(row))[k]);
      const char* line = results.at(row * results.stride[0] + k * results.stride[1] + first);
      map(
          width, [&](F so_far, F more) { return fma(more, share, so_far); }, total, total,
          read_line(results.dtype, line, width, spare));
    }
    write_line(out.dtype, out.at(row * out.stride[0] + first), width, total);
  }
}

void check_mix(Op& op) {
  const Tensor& out = op.need_lines(kOut, "out", kFloats, 2);
  const Tensor& results = op.need_lines(kResults, "results", kFloats, 3);
  const Tensor& shares = op.need_lines(kShares, "shares", only(Dtype::f32), 2);
  op.require(same_lines(out, shares) && results.shape[0] == out.shape[0] &&
                 results.shape[1] == shares.width() && results.width() == out.width(),
             "results must be [rows, shares, the width of out]");
  op.cut = {out.width(), kLineGrain, {1, 2}};
  op.nanoseconds = results.numel() / 4;
}

// Ints: the enumeration above. Floats: a factor for the weights.
const Register route({"route", 1 << kWeights | 1 << kIds, 3, check_route, nullptr, run_route});
const Register mix({"mix", 1 << kOut, 3, check_mix, nullptr, run_mix});

}  // namespace
}  // namespace cb
