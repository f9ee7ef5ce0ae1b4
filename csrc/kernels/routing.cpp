// Chooses each token's experts, and mixes their results.
#include <cfloat>
#include <cmath>

#include "kernels/lines.h"
#include "simd/math.h"

namespace cb {
namespace {

enum { kWeights, kIds, kLogits, kBias };
enum { kSigmoid, kRenormalize, kGroups, kGroupsKept };

// Lists the `count` best, and uses their merits up. Equal ones rank by number.
void take_best(float* merits, int64_t size, int64_t count, int32_t* best) {
  for (int64_t k = 0; k < count; ++k) {
    F top = splat(-kInfinity);
    I where = {};
    for (int32_t i = 0; i < size; i += kLanes) {
      const F merit = load_some(merits + i, size - i, -kInfinity);
      where = merit > top ? lane_numbers() + i : where;
      top = max(top, merit);
    }
    best[k] = reduce(top == reduce_max(top) ? where : I{} + INT32_MAX,
                     [](I a, I b) { return a < b ? a : b; });
    merits[best[k]] = -kInfinity;
  }
}

void score(const Op& op, const float* logits, int64_t experts, float* scores) {
  if (op.ints[kSigmoid]) return map(experts, sigmoid, scores, logits);
  F peaks = splat(-kInfinity);
  for (int64_t i = 0; i < experts; i += kLanes)
    peaks = max(peaks, load_some(logits + i, experts - i, -kInfinity));
  const float peak = reduce_max(peaks);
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
  return pair && size > 1 && second > -FLT_MAX ? std::max(best + second, -FLT_MAX) : best;
}

void run_route(const Op& op, Team& team, Part part) {
  const Tensor &logits = op.tensors[kLogits], &bias = op.tensors[kBias];
  const int64_t experts = logits.width(), chosen = op.tensors[kIds].width();
  const int64_t groups = op.ints[kGroups], kept = op.ints[kGroupsKept], size = experts / groups;
  float* scores = team.scratch<float>(4 * experts);
  float *merits = scores + experts, *group_merits = merits + experts;
  int32_t* order = reinterpret_cast<int32_t*>(group_merits + experts);
  for (int64_t row = part.rows.begin; row < part.rows.end; ++row) {
    score(op, read_line(logits.dtype, logits.row(row), experts, scores), experts, scores);
    std::fill_n(merits, experts, 0.f);
    if (bias.present()) widen_line(bias.dtype, bias.data, experts, merits);
    // Even NaN ranks above minus infinity, which marks those that cannot be chosen.
    map(
        experts, [](F a, F b) { return a + b > -FLT_MAX ? a + b : splat(-FLT_MAX); }, merits,
        merits, scores);
    if (kept < groups) {
      for (int64_t g = 0; g < groups; ++g)
        group_merits[g] = group_merit(merits + g * size, size, bias.present());
      take_best(group_merits, groups, kept, order);
      for (int64_t g = 0; g < groups; ++g)
        if (group_merits[g] > -kInfinity) std::fill_n(merits + g * size, size, -kInfinity);
    }
    take_best(merits, experts, chosen, order);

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
  op.cut = {out.width(), kLineGrain, {1, 1}};
  op.nanoseconds = results.numel() / 4;
}

// Ints: the enumeration above. Floats: a factor for the weights.
const Register route({"route", 1 << kWeights | 1 << kIds, 3, check_route, nullptr, run_route});
const Register mix({"mix", 1 << kOut, 3, check_mix, nullptr, run_mix});

}  // namespace
}  // namespace cb
