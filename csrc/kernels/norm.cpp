// RMSNorm and LayerNorm, and the mean that hand-written norms are made of.
#include <cmath>

#include "kernels/lines.h"

namespace cb {
namespace {

enum { kOut, kX, kWeight, kBias };

void check_norm(Op& op) {
  const Tensor& out = op.need_lines(kOut, "out", kFloats, kAnyDims);
  const Tensor& x = op.need_lines(kX, "x", kFloats, kAnyDims);
  op.require(x.ndim >= 2 && out.same_shape(x), "out and x must have the same rows and width");
  op.allow_vector(kWeight, "weight", kFloats, x.width());
  op.allow_vector(kBias, "bias", kFloats, x.width());
  if (x.ndim > 2) cut_second_dimension(op, 2);
}

template <bool Centred>
void run_norm(const Op& op, Team& team, Part part) {
  const Tensor &out = op.tensors[kOut], &x = op.tensors[kX];
  const int64_t width = x.width();
  float* spare = team.scratch<float>(width);
  for_each_line<2>(op, part, [&](char* const* lines, Range) {
    const float* in = read_line(x.dtype, lines[kX], width, spare);
    const float mean = Centred ? sum(width, same, in) / width : 0;
    const float variance = sum(width, [&](F v) { return (v - mean) * (v - mean); }, in) / width;
    const float scale = 1 / std::sqrt(variance + float(op.floats[0]));
    float* to = line_target(out.dtype, lines[kOut], spare);
    map(width, [&](F v) { return (v - mean) * scale; }, to, in);
    const auto apply = [&](const Tensor& vector, auto function) {
      if (!vector.present()) return;
      with_float_type(vector.dtype, [&](auto type) {
        map(width, function, to, to, vector.as<decltype(type)>());
      });
    };
    apply(op.tensors[kWeight], [](F v, F weight) { return v * weight; });
    apply(op.tensors[kBias], [](F v, F bias) { return v + bias; });
    write_line(out.dtype, lines[kOut], width, to);
  });
}

void check_mean(Op& op) {
  const Tensor& out = op.need(kOut, "out", kFloats, kAnyDims);
  const Tensor& x = op.need_lines(kX, "x", kFloats, kAnyDims);
  op.require(same_lines(out, x) && out.width() == 1, "out must have one value per line of x");
  if (x.ndim > 2) cut_second_dimension(op, 2);
}

void run_mean(const Op& op, Team& team, Part part) {
  const Tensor& x = op.tensors[kX];
  float* spare = team.scratch<float>(x.width());
  for_each_line<2>(op, part, [&](char* const* lines, Range) {
    const float* in = read_line(x.dtype, lines[kX], x.width(), spare);
    const float mean = sum(x.width(), same, in) / x.width();
    write_line(op.tensors[kOut].dtype, lines[kOut], 1, &mean);
  });
}

// RMSNorm without its division, which the next product applies to its sums. So no thread needs a
// whole row: out = x * weight, and each of `squares` sums the squares of an equal run of x.
namespace deferred {

enum { kOut, kX, kSquares, kWeight };

void check(Op& op) {
  const Tensor& x = op.need_lines(kX, "x", kFloats, 2);
  op.require(op.need_lines(kOut, "out", only(Dtype::f32), 2).same_shape(x),
             "out must have the shape of x");
  const Tensor& squares = op.need_lines(kSquares, "squares", only(Dtype::f32), 2);
  op.require(same_lines(squares, x) && squares.width() > 0 && x.width() % squares.width() == 0,
             "each row needs squares that divide its width");
  op.allow_vector(kWeight, "weight", kFloats, x.width());
  const int64_t run = x.width() / squares.width();
  op.cut = {squares.width(), 1, {run, run, 1}};
}

void run(const Op& op, Team&, Part part) {
  const Tensor &out = op.tensors[kOut], &x = op.tensors[kX], &weight = op.tensors[kWeight];
  const int64_t run = op.cut.spans[kX], first = part.places.begin * run;
  const int64_t count = part.places.size() * run;
  for (int64_t row = part.rows.begin; row < part.rows.end; ++row) {
    float* to = reinterpret_cast<float*>(out.row(row)) + first;
    float* squares = reinterpret_cast<float*>(op.tensors[kSquares].row(row)) + part.places.begin;
    const float* in = read_line(x.dtype, x.at(row * x.stride[0] + first), count, to);
    for (int64_t i = 0; i < count; i += run)
      *squares++ = sum(run, [](F v) { return v * v; }, in + i);
    if (!weight.present())
      map(count, same, to, in);
    else
      with_float_type(weight.dtype, [&](auto type) {
        map(count, [](F v, F w) { return v * w; }, to, in, weight.as<decltype(type)>() + first);
      });
  }
}

const Register kernel({"deferred_rms_norm", 1 << kOut | 1 << kSquares, 3, check, nullptr, run});

}  // namespace deferred

// Floats: epsilon.
const Register rms_norm({"rms_norm", 1 << kOut, 2, check_norm, nullptr, run_norm<false>});
const Register layer_norm({"layer_norm", 1 << kOut, 2, check_norm, nullptr, run_norm<true>});
const Register mean({"mean", 1 << kOut, 2, check_mean, nullptr, run_mean});

}  // namespace
}  // namespace cb
