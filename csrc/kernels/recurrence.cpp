// The linear recurrence of state-space layers and of the gated delta rule. For each token and head,
// with a state S[key size][value size]:
//   S *= decay;   S += key x (gain * value);              out = query . S
// The delta rule first takes `key . S` off the value. Heads share keys and queries in groups.
#include "kernels/states.h"

namespace cb {
namespace {

enum { kQuery = kStateInputs, kKey, kValue, kDecay, kGain };

// Each column of S evolves alone. This many are independent chains enough, and stay in L1.
constexpr int kVectors = 4;
constexpr int64_t kColumns = kVectors * kLanes;

// `line` holds the value, and then the result.
CB_INLINE void advance(float* state, int64_t rows, const float* query, const float* key,
                       float decay, float gain, bool delta, float* line) {
  F update[kVectors] = {}, result[kVectors] = {};
  for (int64_t n = 0; delta && n < rows; ++n) {
    CB_UNROLL
    for (int v = 0; v < kVectors; ++v)
      update[v] = fma(load(state + n * kColumns + v * kLanes), splat(key[n]), update[v]);
  }
  CB_UNROLL
  for (int v = 0; v < kVectors; ++v)
    update[v] = (load(line + v * kLanes) - update[v] * decay) * gain;
  for (int64_t n = 0; n < rows; ++n, state += kColumns) {
    CB_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const F next = fma(update[v], splat(key[n]), load(state + v * kLanes) * decay);
      store(state + v * kLanes, next);
      result[v] = fma(next, splat(query[n]), result[v]);
    }
  }
  CB_UNROLL
  for (int v = 0; v < kVectors; ++v) store(line + v * kLanes, result[v]);
}

void evolve(const Op& op, const StateRequest& request, int64_t head, int64_t first, float* state) {
  const Tensor &query = op.tensors[kQuery], &key = op.tensors[kKey], &value = op.tensors[kValue];
  const Tensor& out = op.tensors[kStateOut];
  const Dtype kept = op.tensors[kStates].dtype;
  const int64_t rows = key.width(), count = std::min(kColumns, value.width() - first);
  const int64_t group = head / (value.shape[1] / key.shape[1]);
  float* spare = state + rows * kColumns;
  const auto in_state = [&](int64_t n) {
    return ((head * rows + n) * value.width() + first) * size_of(kept);
  };
  if (!request.before || count < kColumns) std::fill_n(state, rows * kColumns, 0.f);
  for (int64_t n = 0; request.before && n < rows; ++n)
    widen_line(kept, request.before + in_state(n), count, state + n * kColumns);
  for (int64_t t = request.first_token; t < request.first_token + request.tokens; ++t) {
    const auto at = [&](const Tensor& of, int64_t i, int64_t column = 0) {
      return of.at(t * of.stride[0] + i * of.stride[1] + column);
    };
    float line[kColumns] = {};
    widen_line(value.dtype, at(value, head, first), count, line);
    advance(state, rows, read_line(query.dtype, at(query, group), rows, spare),
            read_line(key.dtype, at(key, group), rows, spare + rows),
            load_as<float>(at(op.tensors[kDecay], head)),
            load_as<float>(at(op.tensors[kGain], head)), op.ints[1], line);
    write_line(out.dtype, at(out, head, first), count, line);
  }
  for (int64_t n = 0; n < rows; ++n)
    write_line(kept, request.after + in_state(n), count, state + n * kColumns);
}

void run(const Op& op, Team& team) {
  std::vector<StateRequest> requests;
  if (!read_state_requests(op, team, requests)) return;
  const Tensor& value = op.tensors[kValue];
  const int64_t parts = ceil_div(value.width(), kColumns);
  float* state = team.scratch<float>(op.tensors[kKey].width() * (kColumns + 2));
  team.for_each(value.shape[1] * parts, requests.size(), [&](int64_t unit, int64_t i) {
    evolve(op, requests[i], unit / parts, unit % parts * kColumns, state);
  });
}

void check(Op& op) {
  const Tensor& key = op.need_lines(kKey, "key", kFloats, 3);
  const Tensor& value = op.need_lines(kValue, "value", kFloats, 3);
  op.require(op.need_lines(kQuery, "query", kFloats, 3).same_shape(key) &&
                 op.need_lines(kStateOut, "out", kFloats, 3).same_shape(value),
             "query must have the shape of key, and out that of value");
  op.require(key.shape[0] == value.shape[0] && key.shape[1] && value.shape[1] % key.shape[1] == 0,
             "key and value must have the same tokens, and the key heads divide the value heads");
  for (int i : {kDecay, kGain}) {
    const Tensor& each = op.need(i, "decay and gain", only(Dtype::f32), 2);
    op.require(each.shape[0] == value.shape[0] && each.width() == value.shape[1],
               "decay and gain must be [tokens, heads]");
  }
  check_states(op, value.shape[1] * key.width() * value.width());
}

// Ints: the block size; whether to follow the delta rule.
const Register recurrence({"recurrence", 1 << kStateOut | 1 << kStates, 0, check, run, nullptr});

}  // namespace
}  // namespace cb
