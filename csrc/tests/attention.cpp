// Writing the paged cache, and attention over it.
#include <algorithm>
#include <cmath>

#include "tests/harness.h"

namespace cb::test {
namespace {

struct Case {
  Dtype type;
  int64_t heads, kv_heads, head_size, block_size;
  std::vector<std::array<int64_t, 2>> requests;  // New tokens, and all tokens.
  int64_t window = 0;
  double soft_cap = 0;
  bool alibi_and_sinks = false;
  int64_t code = -1;  // Of a cache of bytes.
};

constexpr double kScale = 0.3;

// The cache starts as NaN, so any use of a slot that was not written shows.
class Batch {
 public:
  explicit Batch(const Case& shape)
      : c_(shape),
        count_(c_.requests.size()),
        blocks_each_(ceil_div(total(1), c_.block_size)),
        query_(Array::random(c_.type, {total(0), c_.heads, c_.head_size}, 2)),
        key_(Array::random(c_.type, {total(1), c_.kv_heads, c_.head_size})),
        value_(Array::random(c_.type, {total(1), c_.kv_heads, c_.head_size})),
        slopes_(Array::random(Dtype::f32, {c_.heads}, 0.05)),
        sinks_(Array::random(Dtype::f32, {c_.heads}, 3)),
        cache_(c_.code < 0 ? c_.type : Dtype::u8,
               {count_ + blocks_each_, c_.kv_heads, c_.block_size,
                2 * c_.head_size + (c_.code < 0 ? 0 : 4)}),
        table_(Dtype::i32, {count_, blocks_each_}),
        starts_(Dtype::i32, {count_ + 1}),
        lengths_(Dtype::i32, {count_}) {
    Array slots(Dtype::i64, {total(1)});
    starts_.set(0, 0);
    for (int64_t r = 0, block = cache_.shape[0], token = 0; r < count_; ++r) {
      starts_.set(r + 1, starts_[r] + c_.requests[r][0]);
      lengths_.set(r, c_.requests[r][1]);
      for (int64_t i = 0; i < c_.requests[r][1]; ++i) {
        if (i % c_.block_size == 0) table_.set(r * blocks_each_ + i / c_.block_size, --block);
        slots.set(token++, block * c_.block_size + i % c_.block_size);
      }
    }
    if (c_.code >= 0) snap(key_), snap(value_);
    run(op("write_kv", {key_, value_, slots, cache_}, {c_.code}));
  }

  Array attend() const {
    Array out(Dtype::f32, {total(0), c_.heads, c_.head_size});
    std::vector<Tensor> tensors{out, query_, cache_, table_, starts_, lengths_};
    if (c_.alibi_and_sinks) tensors.insert(tensors.end(), {slopes_, sinks_});
    run(op("attention", tensors, {c_.window, 0, c_.code}, {kScale, c_.soft_cap}));
    return out;
  }

  // Of a batch of one request: each of its tokens in a step of its own.
  Array attend_one_by_one() const {
    const auto [tokens, length] = c_.requests[0];
    Array out(Dtype::f32, {tokens, c_.heads, c_.head_size});
    const Array starts = Array::of(Dtype::i32, {0, 1});
    for (int64_t t = 0; t < tokens; ++t) {
      const Array lengths = Array::of(Dtype::i32, {double(length - tokens + t + 1)});
      std::vector<Tensor> tensors{out, query_, cache_, table_, starts, lengths};
      for (int i : {0, 1}) tensors[i].data = tensors[i].row(t), tensors[i].shape[0] = 1;
      if (c_.alibi_and_sinks) tensors.insert(tensors.end(), {slopes_, sinks_});
      run(op("attention", tensors, {c_.window, 0, c_.code}, {kScale, c_.soft_cap}));
    }
    return out;
  }

  void expect_right(const Array& out) const {
    const std::vector<double> q = query_.values(), k = key_.values(), v = value_.values();
    // With an int8 cache, queries and weights may be rounded to 16 bits.
    // One variant rounds the weights of a bfloat16 cache to bfloat16.
    const bool in_halves =
        c_.code < 0 && c_.type == Dtype::bf16 && variant_under_test() == "avx512_bf16";
    const double tolerance = in_halves ? 0x1p-8 : c_.code == 2 ? 1e-4 : 1e-5;
    int64_t line = 0, first = 0;
    for (const auto& [tokens, length] : c_.requests) {
      for (int64_t position = length - tokens; position < length; ++position)
        for (int64_t head = 0; head < c_.heads; ++head, ++line) {
          const int64_t at = (first * c_.kv_heads + head * c_.kv_heads / c_.heads) * c_.head_size;
          const auto wanted = one_line(&q[line * c_.head_size], &k[at], &v[at], head, position);
          for (int64_t d = 0; d < c_.head_size; ++d)
            expect_element(out, line * c_.head_size + d, wanted[d], tolerance);
        }
      first += length;
    }
  }

 private:
  // Moves lines onto the grid of the cache's code, each with its largest number and its own scale.
  void snap(Array& lines) const {
    constexpr double kLargest[] = {448, 57344, 127};
    constexpr int kDigits[] = {4, 3, 7};
    for (int64_t i = 0; i < lines.numel(); ++i) {
      const int64_t line = i / c_.head_size;
      const double x =
          kLargest[c_.code] * (i % c_.head_size == line % c_.head_size ? -1 : lines[i]);
      const int top = std::ilogb(kLargest[c_.code]);
      const int unit = c_.code == 2 ? 0 : std::max(std::ilogb(x), top - 12) + 1 - kDigits[c_.code];
      lines.set(i, std::ldexp(std::round(std::ldexp(x, -unit)), unit - top - 1 - line % 3));
    }
  }

  int64_t total(int which) const {
    int64_t sum = 0;
    for (const auto& request : c_.requests) sum += request[which];
    return sum;
  }

  std::vector<double> one_line(const double* query, const double* keys, const double* values,
                               int64_t head, int64_t position) const {
    const int64_t stride = c_.kv_heads * c_.head_size;
    std::vector<double> sum(c_.head_size);
    double weights = c_.alibi_and_sinks ? std::exp(sinks_[head]) : 0;
    for (int64_t key = position; key >= 0 && (!c_.window || key > position - c_.window); --key) {
      double score = 0;
      for (int64_t d = 0; d < c_.head_size; ++d) score += query[d] * keys[key * stride + d];
      score *= kScale;
      if (c_.soft_cap) score = c_.soft_cap * std::tanh(score / c_.soft_cap);
      if (c_.alibi_and_sinks) score += slopes_[head] * (key - position);
      const double weight = std::exp(score);
      weights += weight;
      for (int64_t d = 0; d < c_.head_size; ++d) sum[d] += weight * values[key * stride + d];
    }
    for (double& each : sum) each /= weights;
    return sum;
  }

  const Case c_;
  const int64_t count_, blocks_each_;
  Array query_, key_, value_, slopes_, sinks_, cache_, table_, starts_, lengths_;
};

const Test right("attention is right for prefill, decode and both at once", [] {
  const Case cases[] = {
      {Dtype::bf16, 3, 1, 64, 64, {{21, 21}, {1, 70}, {3, 67}}},
      {Dtype::f16, 2, 2, 40, 32, {{1, 1}, {35, 35}, {2, 33}}},
      {Dtype::f32, 4, 2, 7, 96, {{9, 110}, {1, 97}}},
      {Dtype::bf16, 1, 1, 128, 32, {{1, 45}}},
      {Dtype::bf16, 2, 1, 18, 64, {{1, 1100}}},
      {Dtype::bf16, 7, 1, 80, 32, {{9, 91}, {1, 1}, {1, 44}}, 38, 1.5},
      {Dtype::f16, 2, 1, 16, 32, {{30, 90}, {1, 530}}, 37},
      {Dtype::f32, 2, 1, 33, 32, {{7, 40}, {1, 34}}, 0, 1.5},
      {Dtype::bf16, 4, 2, 8, 64, {{5, 70}, {1, 600}}, 0, 0, true},
      {Dtype::f32, 3, 1, 64, 64, {{21, 21}, {1, 70}, {3, 67}}, 0, 0, false, 0},
      {Dtype::f32, 2, 2, 41, 96, {{30, 90}, {1, 530}}, 37, 0, false, 1},
      {Dtype::bf16, 4, 2, 72, 128, {{5, 70}, {1, 600}}, 0, 1.5, true, 2},
      {Dtype::f32, 8, 1, 128, 32, {{9, 90}, {1, 133}}, 38, 0, false, 2},
      {Dtype::f32, 1, 1, 7, 32, {{2, 35}}, 0, 0, false, 2},
      {Dtype::f32, 1, 1, 576, 32, {{1, 3}}, 0, 0, false, 2},
  };
  for (const Case& each : cases) {
    describe("case", {&each - cases});
    const Batch batch(each);
    batch.expect_right(batch.attend());
  }
});

const Test threads("attention does not depend on the number of threads", [] {
  const Case cases[] = {
      {Dtype::bf16, 4, 2, 8, 32, {{1, 1100}, {40, 40}, {1, 520}}},
      {Dtype::bf16, 4, 1, 8, 32, {{4, 4300}}},
      {Dtype::f16, 2, 1, 8, 32, {{3, 900}}, 500, 0, true},
  };
  for (const Case& each : cases) {
    const Batch batch(each);
    const Array usual = batch.attend();
    for (int count : {1, 37, 64}) {
      describe("case, threads", {&each - cases, count});
      with_threads(count,
                   [&] { expect(batch.attend().same_bits(usual), "the bits are the same"); });
    }
  }
});

const Test chunks("attention does not depend on how tokens are cut into steps", [] {
  // The tokens straddle a cut between parts, or their windows do. The last case has larger parts.
  const Case cases[] = {
      {Dtype::bf16, 3, 1, 8, 32, {{20, 1034}}},
      {Dtype::f16, 2, 1, 8, 64, {{12, 1120}}, 600, 1.5},
      {Dtype::f32, 2, 2, 8, 32, {{6, 515}}, 0, 0, true, 2},
      {Dtype::f32, 3, 1, 40, 32, {{9, 135}}, 21, 0, false, 2},
      {Dtype::bf16, 3, 1, 40, 32, {{9, 135}}, 21},
      {Dtype::bf16, 1, 1, 2, 128, {{2, 17409}}},
  };
  for (const Case& each : cases) {
    describe("case", {&each - cases});
    const Batch batch(each);
    const Array together = batch.attend();
    batch.expect_right(together);
    expect(batch.attend_one_by_one().same_bits(together), "the bits are the same");
  }
});

const Test slots("a negative slot is skipped, and one beyond the cache rejected", [] {
  const Array key = Array::random(Dtype::f32, {1, 1, 4}), cache(Dtype::f32, {1, 1, 32, 8});
  run(op("write_kv", {key, key, Array::of(Dtype::i64, {-1}), cache}));
  expect_rejected(op("write_kv", {key, key, Array::of(Dtype::i64, {32}), cache}), "outside");
  expect(cache.same_bits(Array(Dtype::f32, {1, 1, 32, 8})), "the cache is untouched");
});

}  // namespace
}  // namespace cb::test
