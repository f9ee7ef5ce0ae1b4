// Lays activations out for a product, quantizing them if the weights are quantized. It is a row
// kernel, so that it fuses with the norm or gate that comes before it.
#include "kernels/weights.h"

namespace cb {
namespace {

enum { kX, kPrepared, kPacked };

template <class Form>
CB_INLINE void quantize(const float* x, int64_t count, typename Form::Run& run) {
  constexpr int kVectors = Form::kRun / kLanes;
  F values[kVectors];
  I largest = {};
  CB_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    values[v] = count > v * kLanes ? load_some(x + v * kLanes, count - v * kLanes) : F{};
    // Compared as integers, so that NaN wins.
    largest = I(abs(values[v])) > largest ? I(abs(values[v])) : largest;
  }
  const float peak = bit_cast<float>(reduce(largest, [](I a, I b) { return a > b ? a : b; }));
  // A run that is not finite gets codes of 0 and a scale that makes every product NaN.
  const bool usable = peak > 1e-30f && peak < kInfinity;
  const float to_code = Form::Dot::kLargest / peak;
  I total = {};
  CB_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    const I codes = usable ? round_to_int(values[v] * to_code) : I{};
    store_ints(run.values + v * kLanes, codes);
    total += codes;
  }
  run.scale = peak * (1.f / Form::Dot::kLargest);
  if (Form::kZeroPoints) run.offset = -kZeroStep * reduce_sum(to_float(total));
}

void check(Op& op) {
  const Matrix matrix(op);
  matrix.check_packed(op, kPacked);
  const Tensor& x = op.need_lines(kX, "x", kFloats, 2);
  op.require(x.width() == matrix.inputs, "x must be as wide as the weight has inputs");
  matrix.check_prepared(op, kPrepared, x.shape[0]);
}

void run(const Op& op, Team& team, int64_t begin, int64_t end) {
  const Tensor& x = op.tensors[kX];
  const int64_t width = x.width();
  float* spare = team.scratch<float>(width);
  const Matrix matrix(op);
  const float* scales = matrix.input_scales(op.tensors[kPacked]);
  matrix.visit([&](auto form) {
    using Form = decltype(form);
    for (int64_t row = begin; row < end; ++row) {
      const RowBlock<typename Form::Run> block(op.tensors[kPrepared], row / kRowBlock);
      const float* in = read_line(x.dtype, x.row(row), width, spare);
      if (Form::kQuantized) {
        map(width, [](F value, F scale) { return value * scale; }, spare, in, scales);
        in = spare;
      }
      auto* to = block.runs + row % kRowBlock;
      for (int64_t k = 0; k < width; k += Form::kRun, to += block.rows) {
        if constexpr (!Form::kQuantized)
          map(std::min<int64_t>(Form::kRun, width - k), same, to->values, in + k);
        else if (width - k >= Form::kRun)
          quantize<Form>(in + k, Form::kRun, *to);
        else
          quantize<Form>(in + k, width - k, *to);
      }
    }
  });
}

const Register prepare({"prepare", 1 << kPrepared, 1, check, nullptr, run});

}  // namespace
}  // namespace cb
