// Whole steps on many threads: epilogues, products that share a phase, and failures.
#include "runtime/team.h"

#include <cmath>
#include <deque>
#include <new>

#include "tests/harness.h"

namespace cb::test {
namespace {

Tensor columns(Tensor of, int64_t first, int64_t count) {
  of.data = of.at(first), of.shape[of.ndim - 1] = count;
  return of;
}

// A gated layer between a sum and a norm, whose first product has two segments.
class Layer {
 public:
  Layer(int64_t tokens, int64_t format) : tokens_(tokens), format_(format) {
    const Tensor x = keep(Array::random(Dtype::f32, {tokens, kWidth}));
    const Tensor both = result(2 * kInner), gated = result(kInner), down = result(kWidth);
    const Tensor sum = result(kWidth), normed = result(kWidth);
    const Tensor gate = columns(both, 0, kInner), up = columns(both, kInner, kInner);
    const auto first = product(gate, x), second = product(up, x), last = product(down, gated);
    ops_ = {first[0],
            second[0],
            first[1],
            second[1],
            op("silu", {gated, gate, up}),
            last[0],
            last[1],
            op("add", {sum, down, x}),
            op("rms_norm", {normed, sum, keep(Array::random(Dtype::f32, {kWidth}))}, {}, {1e-5})};
    for (int i : {1, 3, 5, 8}) ops_[i].chained = true;
  }

  std::vector<double> together() {
    return results([&] { run(ops_); });
  }
  std::vector<double> one_by_one() {
    return results([&] {
      for (const Op& each : ops_) run(each);
    });
  }

 private:
  static constexpr int64_t kWidth = 1100, kInner = 200;

  Tensor keep(Array array) { return inputs_.emplace_back(std::move(array)); }
  Tensor result(int64_t width) {
    return results_.emplace_back(Dtype::f32, std::vector{tokens_, width});
  }

  std::array<Op, 2> product(const Tensor& out, const Tensor& x) {
    const std::vector<int64_t> ints{format_, out.width(), x.width()};
    const Array sizes(Dtype::i64, {1, 2});
    run(op("packed_sizes", {sizes}, ints));
    const Tensor packed = keep(Array(Dtype::u8, {int64_t(sizes[0])}));
    const Tensor prepared = keep(Array(Dtype::u8, {tokens_, int64_t(sizes[1])}));
    run(op("pack", {packed, Array::random(Dtype::f32, {out.width(), x.width()}, 0.1)}, ints));
    return {op("prepare", {x, prepared, packed}, ints),
            op("matmul", {out, prepared, packed}, ints)};
  }

  // Whatever is read too early is NaN, which equals nothing.
  std::vector<double> results(const std::function<void()>& compute) {
    for (Array& each : results_) each.fill(NAN);
    compute();
    std::vector<double> all;
    for (const Array& each : results_)
      for (double value : each.values()) all.push_back(value);
    return all;
  }

  const int64_t tokens_, format_;
  std::deque<Array> inputs_, results_;
  std::vector<Op> ops_;
};

const Test layers("a layer has the bits of its ops on one thread, on any number", [] {
  for (int64_t format : {0, 4})
    for (int64_t tokens : {1, 3, 6}) {
      Layer layer(tokens, format);
      std::vector<double> wanted;
      with_threads(1, [&] { wanted = layer.one_by_one(); });
      for (int count : {2, 8, 64}) {
        describe("format, tokens, threads", {format, tokens, count});
        with_threads(count, [&] { expect(layer.together() == wanted, "the bits are the same"); });
      }
    }
});

const Test memory("an allocation that fails in a step is an error, and the team works on", [] {
  for (int failing : {0, 2}) {
    bool reported = false;
    try {
      Team::open({}, [&](Team& team) {
        team.scratch<char>(team.thread() == failing ? int64_t{1} << 60 : 64);
        team.barrier();
        team.barrier();
      });
    } catch (const std::bad_alloc&) {
      reported = true;
    }
    expect(reported, "the caller hears of it");
    Layer layer(1, 0);
    expect(layer.together() == layer.one_by_one(), "the next step is right");
  }
});

const Test claims("claiming pages changes no value, and rejects an id outside", [] {
  const Array memory(Dtype::u8, {2, 3, 9000});
  run(op("claim_pages", {memory, Array::of(Dtype::i64, {2, 0})}));
  expect(memory.same_bits(Array(Dtype::u8, {2, 3, 9000})), "the values are the same");
  expect_rejected(op("claim_pages", {memory, Array::of(Dtype::i64, {3})}), "outside");
});

}  // namespace
}  // namespace cb::test
