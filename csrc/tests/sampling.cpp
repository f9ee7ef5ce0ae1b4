// Ranking, masking and drawing tokens.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "tests/harness.h"

namespace cb::test {
namespace {

constexpr int64_t kWidth = 203;

std::vector<int> ranked(const Array& logits) {
  std::vector<int> order(kWidth);
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](int a, int b) { return logits[a] > logits[b]; });
  return order;
}

const Test scores("the best tokens, their log-probabilities and ranks are right", [] {
  const Array logits = Array::random(Dtype::f32, {1, kWidth}, 8);
  const std::vector<int> order = ranked(logits);
  double total = 0;
  for (double logit : logits.values()) total += std::exp(logit);
  for (int64_t count : {2, 50}) {
    Array tokens(Dtype::i32, {1, count}), scores(Dtype::f32, {1, count}), rank(Dtype::i32, {1});
    run(op("top_tokens", {logits, tokens}));
    for (int64_t i = 0; i < count; ++i) expect_near(tokens[i], order[i], 0, i);
    tokens.set(0, order[77]);
    run(op("score_tokens", {logits, tokens, scores, rank}, {true}));
    for (int64_t i = 0; i < count; ++i)
      expect_element(scores, i, logits[tokens[i]] - std::log(total), 1e-5);
    expect_near(rank[0], 78, 0, 0);
  }
});

const Test masks("a mask removes exactly the tokens whose bits are clear", [] {
  const Array logits = Array::random(Dtype::f32, {1, kWidth});
  const Array mask = Array::random(Dtype::i32, {1, 6}, 2e9);
  const std::vector<double> before = logits.values();
  run(op("mask_logits", {logits, mask, Array::of(Dtype::i32, {0})}));
  for (int64_t i = 0; i < kWidth; ++i) {
    const bool allowed = i < 6 * 32 && mask.as<uint32_t>()[i / 32] >> i % 32 & 1;
    expect_near(logits[i], allowed ? before[i] : -INFINITY, 0, i);
  }
});

struct Settings {
  double temperature, top_p, min_p;
  int64_t top_k;
};

std::vector<double> chances(const Array& logits, const Settings& settings) {
  std::vector<int> order = ranked(logits);
  order.resize(settings.temperature == 0 ? 1 : settings.top_k ? settings.top_k : kWidth);
  std::vector<double> weights(kWidth);
  double total = 0, kept = 0;
  for (int token : order) {
    const double below = logits[token] - logits[order[0]];
    const double weight = below ? std::exp(below / settings.temperature) : 1;
    if (weight >= settings.min_p) total += weights[token] = weight;
  }
  for (int token : order) kept += weights[token] *= kept < settings.top_p * total;
  for (double& weight : weights) weight /= kept;
  return weights;
}

const Test draws("tokens are drawn as often as their chances say", [] {
  constexpr int64_t kDraws = 400;
  const Array logits = Array::random(Dtype::f32, {1, kWidth}, 40);
  Tensor repeated = logits;
  repeated.shape[0] = kDraws, repeated.stride[0] = 0;
  Array tokens(Dtype::i32, {kDraws}), req_indices(Dtype::i32, {kDraws}),
      positions(Dtype::i32, {kDraws});
  req_indices.fill(0);
  for (int64_t i = 0; i < kDraws; ++i) positions.set(i, i);
  const Settings cases[] = {
      {0, 1, 0, 0}, {1, 1, 0, 0}, {2, 1, 0, 3}, {2, 0.6, 0, 0}, {2, 1, 0.4, 0}};
  for (const Settings& each : cases) {
    describe("case", {&each - cases});
    Array shapes(Dtype::f32, {1, 3}), integers(Dtype::i64, {1, 2});
    shapes.set(0, each.temperature), shapes.set(1, each.top_p), shapes.set(2, each.min_p);
    integers.set(0, each.top_k), integers.set(1, 7);
    run(op("draw_tokens", {repeated, tokens, req_indices, positions, shapes, integers}));
    const std::vector<double> wanted = chances(logits, each), drawn = tokens.values();
    for (int64_t token = 0; token < kWidth; ++token) {
      const double mean = kDraws * wanted[token], spread = std::sqrt(mean * (1 - wanted[token]));
      expect_near(std::count(drawn.begin(), drawn.end(), token), mean, 4 * spread + (spread > 0.1),
                  token);
    }
  }
});

const Test slices("a long row gives the same token on any number of threads", [] {
  const Array logits = Array::random(Dtype::f32, {1, 50021}, 4), first = Array::of(Dtype::i32, {0});
  const Settings cases[] = {
      {0, 1, 0, 0}, {1, 1, 0, 0}, {2, 1, 0, 30}, {2, 0.6, 0, 0}, {2, 1, 0.4, 0}};
  for (const Settings& each : cases) {
    Array shapes(Dtype::f32, {1, 3}), integers(Dtype::i64, {1, 2});
    shapes.set(0, each.temperature), shapes.set(1, each.top_p), shapes.set(2, each.min_p);
    integers.set(0, each.top_k), integers.set(1, 7);
    const auto draw_on = [&](int count) {
      const Array token(Dtype::i32, {1});
      with_threads(
          count, [&] { run(op("draw_tokens", {logits, token, first, first, shapes, integers})); });
      return token[0];
    };
    describe("case", {&each - cases});
    const double wanted = draw_on(1);
    expect(wanted >= 0 && draw_on(5) == wanted && draw_on(64) == wanted, "the token is the same");
  }
});

}  // namespace
}  // namespace cb::test
