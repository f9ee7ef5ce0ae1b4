// Element-wise functions over any strides. All tensors have one shape: a stride of 0 broadcasts.
#include <cmath>

#include "kernels/lines.h"
#include "simd/math.h"

namespace cb {
namespace {

enum { kOut, kA, kB };
constexpr int64_t kChunk = 1024;

// Up to kChunk elements of a line, from element `first`, as contiguous floats.
CB_INLINE const float* read(const Tensor& t, const char* line, int64_t first, int64_t count,
                            float* spare) {
  const int64_t step = t.step(), size = size_of(t.dtype);
  const char* from = line + first * step * size;
  if (only(t.dtype) & kIndices) {
    for (int64_t i = 0; i < count; ++i) spare[i] = t.index((from - t.data) / size + i * step);
  } else if (step == 1) {
    return read_line(t.dtype, from, count, spare);
  } else {
    with_float_type(t.dtype, [&](auto type) {
      decltype(type) gathered[kChunk];
      for (int64_t i = 0; i < count; ++i)
        gathered[i] = load_as<decltype(type)>(from + i * step * size);
      map(count, same, spare, gathered);
    });
  }
  return spare;
}

void scatter(const Tensor& t, char* to, int64_t count, const float* values) {
  with_float_type(t.dtype, [&](auto type) {
    decltype(type) converted[kChunk];
    map(count, same, converted, values);
    for (int64_t i = 0; i < count; ++i) store_as(to + i * t.step() * sizeof type, converted[i]);
  });
}

void check(Op& op) {
  const Tensor& out = op.need(kOut, "out", kFloats, kAnyDims);
  op.require(out.ndim >= 2, "out must have rows and a width");
  for (int i : {kA, kB})
    if (i == kA || op.tensors[i].present())
      op.require(op.need(i, "an operand", kFloats | kIndices, kAnyDims).same_shape(out),
                 "the operands must have the shape of out");
  op.cut = {out.numel(1), kLineGrain, {1, 1, 1}};
}

// out = Function(a, b), where an absent b is the op's float.
template <F (*Function)(F, F)>
void run(const Op& op, Team&, Part part) {
  const Tensor &out = op.tensors[kOut], &a = op.tensors[kA], &b = op.tensors[kB];
  const F scalar = splat(op.floats[0]);
  const bool direct = out.step() == 1;
  alignas(64) float spare[2][kChunk];
  for_each_line<3>(op, part, [&](char* const* lines, Range columns) {
    for (int64_t first = columns.begin; first < columns.end; first += kChunk) {
      const int64_t count = std::min(kChunk, columns.end - first);
      char* line = lines[kOut] + first * out.step() * size_of(out.dtype);
      float* to = direct ? line_target(out.dtype, line, spare[0]) : spare[0];
      const float* x = read(a, lines[kA], first, count, spare[0]);
      if (b.present() && b.step() != 0) {
        map(count, Function, to, x, read(b, lines[kB], first, count, spare[1]));
      } else {
        const F y = b.present() ? splat(*read(b, lines[kB], 0, 1, spare[1])) : scalar;
        map(count, [&](F v) { return Function(v, y); }, to, x);
      }
      direct ? write_line(out.dtype, line, count, to) : scatter(out, line, count, to);
    }
  });
}

CB_INLINE F first(F a, F) { return a; }
CB_INLINE F add(F a, F b) { return a + b; }
CB_INLINE F subtract(F a, F b) { return a - b; }
CB_INLINE F multiply(F a, F b) { return a * b; }
CB_INLINE F divide(F a, F b) { return a / b; }
CB_INLINE F at_least(F a, F b) { return a < b ? b : a; }
CB_INLINE F at_most(F a, F b) { return a > b ? b : a; }

// A function of one value is multiplied by b, which makes every activation a gated one too.
template <F (*Function)(F)>
CB_INLINE F times(F a, F b) {
  return Function(a) * b;
}

template <float (*Function)(float)>
CB_INLINE F each_lane(F x) {
  for (int i = 0; i < kLanes; ++i) x[i] = Function(x[i]);
  return x;
}

CB_INLINE F cube(F x) { return x * x * x; }
CB_INLINE F rsqrt(F x) { return 1.f / each_lane<sqrtf>(x); }
CB_INLINE F silu(F x) { return x / (1.f + exp(-x)); }
CB_INLINE F gelu(F x) { return x * normal_cdf(x); }
CB_INLINE F gelu_tanh(F x) {
  return x * sigmoid(1.5957691216f * fma(splat(0.044715f), cube(x), x));
}
CB_INLINE F gelu_quick(F x) { return x * sigmoid(1.702f * x); }
CB_INLINE F softplus(F x) { return max(F{}, x) + log1p_bounded(exp_bounded(-abs(x))); }
CB_INLINE F relu(F x) { return max(F{}, x); }
CB_INLINE F relu2(F x) { return relu(x) * relu(x); }

template <F (*Function)(F, F)>
Register define(const char* name) {
  return Register({name, 1 << kOut, 3, check, nullptr, run<Function>});
}

const Register kernels[] = {
    define<first>("copy"),
    define<add>("add"),
    define<subtract>("sub"),
    define<multiply>("mul"),
    define<divide>("div"),
    define<at_least>("at_least"),
    define<at_most>("at_most"),
    define<times<cube>>("cube"),
    define<times<rsqrt>>("rsqrt"),
    define<times<each_lane<cosf>>>("cos"),
    define<times<each_lane<sinf>>>("sin"),
    define<times<tanh>>("tanh"),
    define<times<sigmoid>>("sigmoid"),
    define<times<exp>>("exp"),
    define<times<softplus>>("softplus"),
    define<times<silu>>("silu"),
    define<times<gelu>>("gelu"),
    define<times<gelu_tanh>>("gelu_tanh"),
    define<times<gelu_quick>>("gelu_quick"),
    define<times<relu>>("relu"),
    define<times<relu2>>("relu2"),
};

}  // namespace
}  // namespace cb
