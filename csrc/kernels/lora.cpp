// Products and look-ups in the small unpacked matrices of LoRA adapters. Each row names its
// adapter's slot by an id. A negative id has no adapter, and gives zeros.
#include "kernels/lines.h"

namespace cb {
namespace {

enum { kOut, kX, kIds, kExperts, kWeights };
enum { kTokens = kX, kTables = kExperts };

// sums += scale * matrix x. A rank is often less than a vector. Such a row's last vector is loaded
// whole and masked, wherever the matrix goes on behind it.
template <class T>
void add_product(float* sums, const T* matrix, int64_t stride, int64_t outputs, const float* x,
                 int64_t inputs, float scale) {
  const int64_t rest = inputs % kLanes, whole = inputs - rest;
  const int64_t end = (outputs - 1) * stride + inputs;
  const F x_rest = load_some(x + whole, rest);
  const I inside = lane_numbers() < int32_t(rest);
  for (int64_t o = 0; o < outputs; ++o) {
    const T* row = matrix + o * stride;
    F even = {}, odd = {};
    int64_t i = 0;
    for (; i + 2 * kLanes <= whole; i += 2 * kLanes) {
      even = fma(load(row + i), load(x + i), even);
      odd = fma(load(row + i + kLanes), load(x + i + kLanes), odd);
    }
    if (i < whole) even = fma(load(row + i), load(x + i), even);
    if (rest) {
      const bool goes_on = o * stride + whole + kLanes <= end;
      const F last = goes_on ? F(I(load(row + whole)) & inside) : load_some(row + whole, rest);
      even = fma(last, x_rest, even);
    }
    sums[o] += scale * reduce_sum(even + odd);
  }
}

void run(const Op& op, Team& team, Part part) {
  const Tensor &out = op.tensors[kOut], &x = op.tensors[kX], &ids = op.tensors[kIds];
  const Tensor &experts = op.tensors[kExperts], &weights = op.tensors[kWeights];
  const int64_t outputs = out.width(), inputs = x.width();
  const bool adds = op.ints[0];
  const float scale = op.floats[0];
  float *sums = team.scratch<float>(outputs + inputs), *spare = sums + outputs;
  for (int64_t row = part.rows.begin; row < part.rows.end; ++row) {
    const int64_t id = ids.index(row * ids.step());
    const int64_t expert = experts.present() ? experts.index(row * experts.step()) : 0;
    if (id >= weights.shape[0] || expert < 0 || expert >= weights.shape[1])
      return team.fail("adapter: an id lies outside the stack");
    if (id < 0 && adds) continue;
    std::fill_n(sums, outputs, 0.f);
    if (adds) widen_line(out.dtype, out.row(row), outputs, sums);
    if (id >= 0)
      with_float_type(weights.dtype, [&](auto type) {
        const float* in = read_line(x.dtype, x.row(row), inputs, spare);
        const auto* matrix =
            weights.as<decltype(type)>() + id * weights.stride[0] + expert * weights.stride[1];
        add_product(sums, matrix, weights.stride[2], outputs, in, inputs, scale);
      });
    write_line(out.dtype, out.row(row), outputs, sums);
  }
}

void check(Op& op) {
  const Tensor& out = op.need_lines(kOut, "out", kFloats, 2);
  const Tensor& x = op.need_lines(kX, "x", kFloats, 2);
  const Tensor& weights = op.need_lines(kWeights, "weights", kFloats, 4);
  op.require(same_lines(out, x) && op.need(kIds, "ids", kIndices, 1).width() == x.shape[0],
             "each row of x needs one id and one row of out");
  op.require(!op.tensors[kExperts].present() ||
                 op.need(kExperts, "experts", kIndices, 1).width() == x.shape[0],
             "each row of x needs one expert, or none does");
  op.require(weights.shape[2] == out.width() && weights.width() == x.width(),
             "weights must be [adapters, experts, outputs, inputs]");
  op.nanoseconds = out.numel() * (x.width() + kLanes) / 8;
}

// out[t] (+)= scale * weights[ids[t]][experts[t], or 0] x[t].
// Ints: whether to add to `out`. Floats: the scale.
const Register product({"adapter", 1 << kOut, 4, check, nullptr, run});

void check_look_up(Op& op) {
  const Tensor& out = op.need_lines(kOut, "out", kFloats, 2);
  op.require(op.need(kTokens, "tokens", kIndices, 1).width() == out.shape[0] &&
                 op.need(kIds, "ids", kIndices, 1).width() == out.shape[0],
             "each row of out needs one token and one id");
  op.require(op.need_lines(kTables, "tables", kFloats, 3).width() == out.width(),
             "tables must be [adapters, tokens, rank]");
}

void run_look_up(const Op& op, Team& team, Part part) {
  const Tensor &out = op.tensors[kOut], &tokens = op.tensors[kTokens], &ids = op.tensors[kIds];
  const Tensor& tables = op.tensors[kTables];
  float* line = team.scratch<float>(out.width());
  for (int64_t row = part.rows.begin; row < part.rows.end; ++row) {
    const int64_t id = ids.index(row * ids.step()), token = tokens.index(row * tokens.step());
    if (id >= tables.shape[0] || (id >= 0 && (token < 0 || token >= tables.shape[1])))
      return team.fail("adapter_embedding: an id or a token lies outside the tables");
    if (id < 0)
      std::fill_n(line, out.width(), 0.f);
    else
      widen_line(tables.dtype, tables.at(id * tables.stride[0] + token * tables.stride[1]),
                 out.width(), line);
    write_line(out.dtype, out.row(row), out.width(), line);
  }
}

// out[t] = tables[ids[t]][tokens[t]].
const Register look_up({"adapter_embedding", 1 << kOut, 3, check_look_up, nullptr, run_look_up});

}  // namespace
}  // namespace cb
