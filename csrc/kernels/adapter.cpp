// out[t] (+)= scale * weights[ids[t]] x[t], for the small unpacked matrices of LoRA adapters.
// A negative id has no adapter, and adds nothing.
#include "kernels/lines.h"

namespace cb {
namespace {

enum { kOut, kX, kIds, kWeights };

template <class T>
CB_INLINE float dot(const T* weights, const float* x, int64_t count) {
  F sums[2] = {};
  int64_t i = 0;
  for (; i + 2 * kLanes <= count; i += 2 * kLanes) {
    sums[0] = fma(load(weights + i), load(x + i), sums[0]);
    sums[1] = fma(load(weights + i + kLanes), load(x + i + kLanes), sums[1]);
  }
  for (; i < count; i += kLanes)
    sums[0] = fma(load_some(weights + i, count - i), load_some(x + i, count - i), sums[0]);
  return reduce_sum(sums[0] + sums[1]);
}

void run(const Op& op, Team& team, int64_t begin, int64_t end) {
  const Tensor &out = op.tensors[kOut], &x = op.tensors[kX], &ids = op.tensors[kIds];
  const Tensor& weights = op.tensors[kWeights];
  const int64_t outputs = out.width(), inputs = x.width();
  const bool adds = op.ints[0];
  const float scale = op.floats[0];
  float *sums = team.scratch<float>(outputs + inputs), *spare = sums + outputs;
  for (int64_t row = begin; row < end; ++row) {
    const int64_t id = ids.index(row * ids.step());
    if (id >= weights.shape[0]) return team.fail("adapter: an id lies outside the stack");
    if (id < 0 && adds) continue;
    std::fill_n(sums, outputs, 0.f);
    if (adds) widen_line(out.dtype, out.row(row), outputs, sums);
    if (id >= 0)
      with_float_type(weights.dtype, [&](auto type) {
        const float* in = read_line(x.dtype, x.row(row), inputs, spare);
        const auto* matrix = reinterpret_cast<const decltype(type)*>(weights.row(id));
        for (int64_t o = 0; o < outputs; ++o)
          sums[o] += scale * dot(matrix + o * weights.stride[1], in, inputs);
      });
    write_line(out.dtype, out.row(row), outputs, sums);
  }
}

void check(Op& op) {
  const Tensor& out = op.need_lines(kOut, "out", kFloats, 2);
  const Tensor& x = op.need_lines(kX, "x", kFloats, 2);
  const Tensor& weights = op.need_lines(kWeights, "weights", kFloats, 3);
  op.require(same_lines(out, x) && op.need(kIds, "ids", kIndices, 1).width() == x.shape[0],
             "each row of x needs one id and one row of out");
  op.require(weights.shape[1] == out.width() && weights.width() == x.width(),
             "weights must be [adapters, outputs, inputs]");
}

// Ints: whether to add to `out`. Floats: the scale.
const Register adapter({"adapter", 1 << kOut, 3, check, nullptr, run});

}  // namespace
}  // namespace cb
