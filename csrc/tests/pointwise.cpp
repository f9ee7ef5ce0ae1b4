// Element-wise kernels, and conversions between the float dtypes.
#include <algorithm>
#include <cmath>

#include "tests/harness.h"

namespace cb::test {
namespace {

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

double gelu_tanh(double x) {
  return x / 2 * (1 + std::tanh(std::sqrt(2 / M_PI) * (x + 0.044715 * x * x * x)));
}

const std::pair<const char*, double (*)(double, double)> kFunctions[] = {
    {"copy", [](double a, double) { return a; }},
    {"add", [](double a, double b) { return a + b; }},
    {"sub", [](double a, double b) { return a - b; }},
    {"mul", [](double a, double b) { return a * b; }},
    {"div", [](double a, double b) { return a / b; }},
    {"cube", [](double a, double b) { return a * a * a * b; }},
    {"rsqrt", [](double a, double b) { return b / std::sqrt(a); }},
    // In float: glibc's double forms run mffscrni, which traps on qemu 7.2's POWER8.
    {"cos", [](double a, double b) { return std::cos(float(a)) * b; }},
    {"sin", [](double a, double b) { return std::sin(float(a)) * b; }},
    {"tanh", [](double a, double b) { return std::tanh(a) * b; }},
    {"sigmoid", [](double a, double b) { return sigmoid(a) * b; }},
    {"softplus", [](double a, double b) { return -std::log(sigmoid(-a)) * b; }},
    {"silu", [](double a, double b) { return a * sigmoid(a) * b; }},
    {"gelu", [](double a, double b) { return a / 2 * std::erfc(-a / M_SQRT2) * b; }},
    {"gelu_tanh", [](double a, double b) { return gelu_tanh(a) * b; }},
    {"gelu_quick", [](double a, double b) { return a * sigmoid(1.702 * a) * b; }},
    {"relu", [](double a, double b) { return std::max(a, 0.) * b; }},
    {"relu2", [](double a, double b) { return std::max(a, 0.) * a * b; }},
};

const Test functions("element-wise functions are right", [] {
  for (const auto& [name, function] : kFunctions)
    for (Dtype type : kFloatTypes) {
      describe(name, {int(type)});
      Array a = Array::random(type, {2, 53}, 6), b = Array::random(type, {2, 53});
      for (int i = 0; i < 4; ++i) a.set(i, std::array<double, 4>{-120, 120, NAN, 0.01}[i]);
      const Array out(Dtype::f32, {2, 53}), scaled(Dtype::f32, {2, 53});
      run({op(name, {out, a, b}), op(name, {scaled, a}, {}, {0.5})});
      for (int64_t i = 0; i < out.numel(); ++i) {
        const double wanted = function(a[i], b[i]), half = function(a[i], 0.5);
        expect_element(out, i, wanted, 1e-6 * (1 + std::abs(wanted)));
        expect_element(scaled, i, half, 1e-6 * (1 + std::abs(half)));
      }
    }
});

const Test strides("operands may be transposed, broadcast or integers", [] {
  constexpr int64_t kWidth = 1031;
  const Array a = Array::random(Dtype::f16, {kWidth, 2}), b = Array::of(Dtype::i64, {3, -4});
  const Array out(Dtype::bf16, {kWidth, 2});
  const auto view = [](Tensor tensor, int64_t step) {
    tensor.ndim = 2;
    tensor.shape[0] = 2, tensor.shape[1] = kWidth;
    tensor.stride[0] = 1, tensor.stride[1] = step;
    return tensor;
  };
  run(op("mul", {view(out, 2), view(a, 2), view(b, 0)}));
  for (int64_t i = 0; i < out.numel(); ++i) expect_element(out, i, a[i] * b[i % 2], 0);
});

const Test widening("every 16-bit float widens exactly", [] {
  for (Dtype type : {Dtype::bf16, Dtype::f16}) {
    const Array all(type, {1, 1 << 16}), out(Dtype::f32, {1, 1 << 16});
    for (int i = 0; i < 1 << 16; ++i) all.as<uint16_t>()[i] = i;
    run(op("copy", {out, all}));
    for (int i = 0; i < 1 << 16; ++i) expect_near(out[i], all[i], 0, i);
  }
});

const Test narrowing("floats narrow to the nearest even", [] {
  // Every exponent and sign, with fractions on and beside the ties of both dtypes.
  constexpr uint32_t kFractions[] = {0,      1,      0xfff,   0x1000,   0x1001,   0x3000,  0x7fff,
                                     0x8000, 0x8001, 0x18000, 0x400000, 0x7ff000, 0x7fffff};
  const Array x(Dtype::f32, {512, std::size(kFractions)});
  for (uint32_t i = 0; i < x.numel(); ++i)
    x.as<uint32_t>()[i] = uint32_t(i / x.width()) << 23 | kFractions[i % x.width()];
  for (Dtype type : {Dtype::bf16, Dtype::f16}) {
    describe("dtype", {int(type)});
    Array out(type, {512, x.width()}), wanted(type, {1});
    run(op("copy", {out, x}));
    for (int64_t i = 0; i < x.numel(); ++i) {
      wanted.set(0, x[i]);
      expect_near(out[i], wanted[0], 0, i);
    }
  }
});

const Test chains("a chain of row kernels is right on many threads", [] {
  for (int64_t rows : {70, 5, 1}) {
    const Array x = Array::random(Dtype::f32, {rows, 70000 / rows});
    const Array doubled(Dtype::f32, {rows, x.width()}), out(Dtype::f32, {rows, x.width()});
    std::vector<Op> ops{op("add", {doubled, x, x}), op("sub", {out, x, doubled})};
    ops[1].chained = true;
    with_threads(37, [&] { run(ops); });
    for (int64_t i = 0; i < x.numel(); ++i) expect_near(out[i], -x[i], 0, i);
  }
});

}  // namespace
}  // namespace cb::test
