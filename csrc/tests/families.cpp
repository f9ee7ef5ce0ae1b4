// The kernels of experts, adapters, recurrent layers and encoders.
#include <algorithm>
#include <cmath>

#include "tests/harness.h"

namespace cb::test {
namespace {

const Test routing("routing takes the best experts, and mixing weighs them", [] {
  constexpr int64_t kExperts = 21, kWidth = 37;
  for (Dtype type : kFloatTypes) {
    Array logits(type, {1, kExperts});
    for (int64_t e = 0; e < kExperts; ++e) logits.set(e, e * 5 % kExperts / 4.0);
    const Array weights(Dtype::f32, {1, 2}), ids(Dtype::i32, {1, 2}), out(type, {1, kWidth});
    const Array results = Array::random(type, {1, 2, kWidth});
    run({op("route", {weights, ids, logits, {}}, {false, true, 1, 1}, {1}),
         op("mix", {out, results, weights})});
    expect(ids[0] == 4 && ids[1] == 8, "the two largest logits are chosen");
    const double share = 1 / (1 + std::exp(-0.25));
    for (int64_t i = 0; i < kWidth; ++i)
      expect_element(out, i, share * results[i] + (1 - share) * results[kWidth + i], 1e-5);
  }
});

const Test gates("the clamped gate is right inside and beyond its limit", [] {
  for (Dtype type : kFloatTypes) {
    const Array x = Array::random(type, {2, 3, 2 * 37}, 10), out(type, {2, 3, 37});
    run(op("clamped_gate", {out, x}, {}, {1.702, 7}));
    for (int64_t i = 0; i < out.numel(); ++i) {
      const double gate = std::min(x[2 * i], 7.), up = std::clamp(x[2 * i + 1], -7., 7.);
      expect_element(out, i, gate / (1 + std::exp(-1.702 * gate)) * (up + 1), 1e-4);
    }
  }
});

const Test adapters("each row gets its own adapter, or none", [] {
  constexpr int64_t kOutputs = 19, kInputs = 45;
  for (Dtype type : kFloatTypes) {
    const Array weights = Array::random(type, {2, 2, kOutputs, kInputs});
    const Array x = Array::random(type, {3, kInputs}), out = Array::random(type, {3, kOutputs});
    const Array ids = Array::of(Dtype::i64, {1, -1, 0});
    const Array experts = Array::of(Dtype::i32, {1, 0, 0});
    std::vector<double> wanted = out.values();
    for (int64_t row : {0, 2})
      for (int64_t o = 0; o < kOutputs; ++o)
        for (int64_t k = 0; k < kInputs; ++k)
          wanted[row * kOutputs + o] +=
              0.5 * weights[((ids[row] * 2 + experts[row]) * kOutputs + o) * kInputs + k] *
              x[row * kInputs + k];
    run(op("adapter", {out, x, ids, experts, weights}, {true}, {0.5}));
    for (int64_t i = 0; i < out.numel(); ++i) expect_element(out, i, wanted[i], 1e-5);
  }
});

const Test adapter_rows("each token gets a row of its own adapter's table, or zeros", [] {
  const Array tables = Array::random(Dtype::bf16, {2, 5, 3}), out(Dtype::f32, {2, 3});
  const Array tokens = Array::of(Dtype::i64, {4, 99});
  run(op("adapter_embedding", {out, tokens, Array::of(Dtype::i64, {1, -1}), tables}));
  for (int64_t i = 0; i < 6; ++i) expect_element(out, i, i < 3 ? tables[27 + i] : 0, 0);
  expect_rejected(op("adapter_embedding", {out, tokens, Array::of(Dtype::i64, {1, 0}), tables}),
                  "outside");
});

// Some tokens of a tensor.
Tensor part(Tensor whole, int64_t first, int64_t count) {
  whole.data = whole.row(first), whole.shape[0] = count;
  return whole;
}

// One request of kTokens, in two steps. The second reads one block's state and writes another's.
constexpr int64_t kTokens = 7;
void in_two_steps(const char* kernel, const Array& out, int64_t state_values,
                  const std::vector<Tensor>& by_token, const std::vector<Tensor>& constants,
                  bool flag = false) {
  const Array states(Dtype::f32, {2, state_values});
  Array table(Dtype::i32, {1, 2});
  table.set(0, 1), table.set(1, 0);
  for (auto [first, count] : {std::pair{0, 3}, std::pair{3, 4}}) {
    const Array starts = Array::of(Dtype::i32, {0, double(count)});
    const Array lengths = Array::of(Dtype::i32, {double(first + count)});
    std::vector<Tensor> tensors{part(out, first, count), states, table, starts, lengths, {}, {}};
    for (const Tensor& each : by_token) tensors.push_back(part(each, first, count));
    tensors.insert(tensors.end(), constants.begin(), constants.end());
    run(op(kernel, tensors, {4, flag}));
  }
}

const Test convolution("a convolution carries its inputs from step to step", [] {
  constexpr int64_t kChannels = 275, kTaps = 4;
  for (Dtype type : kFloatTypes) {
    const Array x = Array::random(type, {kTokens, kChannels}), out(type, {kTokens, kChannels});
    const Array weight = Array::random(Dtype::f32, {kTaps, kChannels});
    const Array bias = Array::random(Dtype::f32, {kChannels});
    in_two_steps("convolution", out, (kTaps - 1) * kChannels, {x}, {weight, bias});
    for (int64_t i = 0; i < out.numel(); ++i) {
      double sum = bias[i % kChannels];
      for (int64_t back = 0; back < kTaps && back * kChannels <= i; ++back)
        sum += weight[(kTaps - 1 - back) * kChannels + i % kChannels] * x[i - back * kChannels];
      expect_element(out, i, sum, 1e-5);
    }
  }
});

const Test recurrence("a recurrence carries its state, with and without the delta rule", [] {
  constexpr int64_t kHeads = 2, kKeys = 5, kValues = 70;
  for (Dtype type : kFloatTypes)
    for (bool delta : {false, true}) {
      describe("dtype, delta rule", {int(type), delta});
      const Array query = Array::random(type, {kTokens, 1, kKeys});
      const Array key = Array::random(type, {kTokens, 1, kKeys}, 0.5);
      const Array value = Array::random(type, {kTokens, kHeads, kValues});
      const Array decay = Array::random(Dtype::f32, {kTokens, kHeads});
      const Array gain = Array::random(Dtype::f32, {kTokens, kHeads});
      const Array out(type, {kTokens, kHeads, kValues});
      in_two_steps("recurrence", out, kHeads * kKeys * kValues, {query, key, value, decay, gain},
                   {}, delta);
      for (int64_t column = 0; column < kHeads * kValues; ++column) {
        double state[kKeys] = {};
        for (int64_t t = 0; t < kTokens; ++t) {
          const int64_t i = t * kHeads * kValues + column, head = i / kValues;
          double update = value[i], result = 0;
          for (int64_t n = 0; n < kKeys; ++n)
            update -= delta * key[t * kKeys + n] * (state[n] *= decay[head]);
          for (int64_t n = 0; n < kKeys; ++n)
            result += query[t * kKeys + n] * (state[n] += key[t * kKeys + n] * gain[head] * update);
          expect_element(out, i, result, 2e-5);
        }
      }
    }
});

const Test scan("a selective scan carries its state", [] {
  constexpr int64_t kChannels = 37, kSize = 5;
  for (Dtype type : kFloatTypes) {
    const Array x = Array::random(type, {kTokens, kChannels}), out(type, {kTokens, kChannels});
    const Array time = Array::random(type, {kTokens, kChannels}, 0.3);
    const Array query = Array::random(type, {kTokens, kSize}),
                key = Array::random(type, {kTokens, kSize});
    const Array rates = Array::random(Dtype::f32, {kSize, kChannels});
    in_two_steps("selective_scan", out, kChannels * kSize, {x, time, query, key}, {rates});
    for (int64_t c = 0; c < kChannels; ++c) {
      double state[kSize] = {};
      for (int64_t t = 0, i = c; t < kTokens; ++t, i += kChannels) {
        double result = 0;
        for (int64_t n = 0; n < kSize; ++n) {
          state[n] = std::exp(time[i] * rates[n * kChannels + c]) * state[n] +
                     time[i] * x[i] * key[t * kSize + n];
          result += query[t * kSize + n] * state[n];
        }
        expect_element(out, i, result, 2e-5);
      }
    }
  }
});

const Test encoder("an encoder's tokens see their own sequence, with a bias by position", [] {
  constexpr int64_t kFirst = 3, kAll = 40, kSize = 21;
  for (Dtype type : kFloatTypes) {
    const Array query = Array::random(type, {kAll, 2, kSize}), out(type, {kAll, 2, kSize});
    const Array key = Array::random(type, {kAll, 1, kSize});
    const Array value = Array::random(type, {kAll, 1, kSize});
    const Array starts = Array::of(Dtype::i32, {0, kFirst, kAll});
    const Array buckets = Array::of(Dtype::i32, {2, 0, 1});
    const Array bias = Array::random(Dtype::f32, {kAll, 2, 3});
    run(op("encoder_attention", {out, query, key, value, starts, {}, buckets, bias, bias}, {0},
           {0.5, 0}));
    for (int64_t line = 0; line < 2 * kAll; ++line) {
      const bool first = line / 2 < kFirst;
      double total = 0, sums[kSize] = {};
      for (int64_t t = first ? 0 : kFirst; t < (first ? kFirst : kAll); ++t) {
        const int64_t bucket = buckets[std::clamp<int64_t>(t - line / 2, -1, 1) + 1];
        double score = bias[line * 3 + bucket] + bias[(t * 2 + line % 2) * 3 + bucket];
        for (int64_t k = 0; k < kSize; ++k) score += query[line * kSize + k] * key[t * kSize + k];
        const double share = std::exp(score / 2);
        total += share;
        for (int64_t k = 0; k < kSize; ++k) sums[k] += share * value[t * kSize + k];
      }
      for (int64_t k = 0; k < kSize; ++k)
        expect_element(out, line * kSize + k, sums[k] / total, 2e-5);
    }
  }
});

}  // namespace
}  // namespace cb::test
