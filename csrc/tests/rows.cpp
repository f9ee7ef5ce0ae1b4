// Norms, rotary embedding, gathering, and the loops that measure the machine.
#include <cmath>

#include "tests/harness.h"

namespace cb::test {
namespace {

const Test norms("norms and means are right", [] {
  for (Dtype type : kFloatTypes)
    for (int64_t width : {1, 15, 64, 203}) {
      describe("dtype, width", {int(type), width});
      const Array x = Array::random(type, {3, width}, 5);
      const Array weight = Array::random(type, {width}), bias = Array::random(type, {width});
      const Array rms(type, {3, width}), layer(type, {3, width}), means(type, {3, 1});
      run({op("rms_norm", {rms, x, weight}, {}, {0.01}),
           op("layer_norm", {layer, x, weight, bias}, {}, {0.01}), op("mean", {means, x})});
      for (int64_t row = 0; row < 3; ++row) {
        double mean = 0, square = 0;
        for (int64_t i = row * width; i < (row + 1) * width; ++i)
          mean += x[i] / width, square += x[i] * x[i] / width;
        expect_element(means, row, mean, 1e-5);
        for (int64_t k = 0, i = row * width; k < width; ++k, ++i) {
          const double centred = (x[i] - mean) / std::sqrt(square - mean * mean + 0.01);
          expect_element(rms, i, x[i] / std::sqrt(square + 0.01) * weight[k], 1e-5);
          expect_element(layer, i, centred * weight[k] + bias[k], 1e-5);
        }
      }
    }
});

const Test rotary("rotary embedding is right in both styles", [] {
  constexpr int64_t kSize = 70;
  for (Dtype type : kFloatTypes)
    for (int64_t half : {3, 35})
      for (bool neox : {false, true}) {
        describe("dtype, half, neox", {int(type), half, neox});
        const Array x = Array::random(type, {2, 3, kSize});
        const Array table = Array::random(type, {5, 2 * half});
        const Array positions = Array::of(Dtype::i64, {4, 1});
        std::vector<double> wanted = x.values();
        for (int64_t line = 0; line < 6; ++line)
          for (int64_t i = 0; i < half; ++i) {
            const int64_t a = line * kSize + (neox ? i : 2 * i), b = a + (neox ? half : 1);
            const int64_t at = positions[line / 3] * 2 * half + i;
            wanted[a] = x[a] * table[at] - x[b] * table[at + half];
            wanted[b] = x[b] * table[at] + x[a] * table[at + half];
          }
        run(op("rotary", {x, positions, table}, {neox}));
        for (int64_t i = 0; i < x.numel(); ++i) expect_element(x, i, wanted[i], 1e-6);
      }
});

const Test gather("gather copies the rows that it is asked for", [] {
  const Array table = Array::random(Dtype::f16, {4, 21}), out(Dtype::f32, {2, 21});
  const Array ids = Array::of(Dtype::i32, {1, -2});
  run(op("gather", {out, ids, table}, {true}));
  for (int64_t i = 0; i < out.numel(); ++i) expect_element(out, i, table[21 + i], 0);
  expect_rejected(op("gather", {out, ids, table}, {false}), "outside the table");
});

const Test reading("the bandwidth loops read every word", [] {
  const Array data = Array::random(Dtype::i32, {3, 1024}, 1e9);
  for (const char* name : {"read_1", "read_2", "read_4", "read_8"}) {
    const Array out(Dtype::i32, {3});
    run(op(name, {out, data}, {64}));
    for (int64_t row = 0; row < 3; ++row) {
      int32_t folded = 0;
      for (int64_t i = 0; i < 1024; ++i) folded ^= data.as<int32_t>()[row * 1024 + i];
      expect_near(out[row], folded, 0, row);
    }
  }
});

const Test counting("the arithmetic loops count their work", [] {
  for (const char* name : {"multiply_float32", "multiply_bfloat16", "multiply_int8"}) {
    const Array once(Dtype::f32, {1}), often(Dtype::f32, {5});
    run({op(name, {once}, {1}, {1}), op(name, {often}, {100}, {1})});
    expect(once[0] >= 4, "a round is at least one vector");
    for (int64_t i = 0; i < 5; ++i) expect_near(often[i], 100 * once[0], 0, i);
  }
});

}  // namespace
}  // namespace cb::test
