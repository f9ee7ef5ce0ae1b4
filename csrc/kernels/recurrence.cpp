// The linear recurrence of state-space layers and of the gated delta rule. For each token and head,
// with a state S[key size][value size]:
//   S *= decay;   S += key x (gain * value);              out = query . S
// The delta rule first takes `key . S` off the value. Heads share keys and queries in groups.
#include "kernels/states.h"

namespace cb {
namespace {

enum { kQuery = kStateInputs, kKey, kValue, kDecay, kGain };

// Each column of S evolves alone. This many give enough independent chains of FMAs, and stay in L1.
// The cache holds each head's S in strips of so many columns, as [strip][key size][columns].
constexpr int kVectors = 4;
constexpr int64_t kColumns = kVectors * kLanes;

// Takes a strip from one token to the next. `to` may be `from`. `line` holds the value, and then
// the result.
CB_INLINE void advance(const float* from, float* to, int64_t rows, const float* query,
                       const float* key, float decay, float gain, bool delta, float* line) {
  F update[kVectors] = {}, result[kVectors] = {};
  for (int64_t n = 0; delta && n < rows; ++n) {
    CB_UNROLL
    for (int v = 0; v < kVectors; ++v)
      update[v] = fma(load(from + n * kColumns + v * kLanes), splat(key[n]), update[v]);
  }
  CB_UNROLL
  for (int v = 0; v < kVectors; ++v)
    update[v] = (load(line + v * kLanes) - update[v] * decay) * gain;
  for (int64_t n = 0; n < rows; ++n, from += kColumns, to += kColumns) {
    const F key_part = splat(key[n]), query_part = splat(query[n]);
    CB_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const F next = fma(update[v], key_part, load(from + v * kLanes) * decay);
      store(to + v * kLanes, next);
      result[v] = fma(next, query_part, result[v]);
    }
  }
  CB_UNROLL
  for (int v = 0; v < kVectors; ++v) store(line + v * kLanes, result[v]);
}

// A state of 16 bits is rounded at the end of each step, so only a float32 one gives the same bits
// however the tokens are cut into steps.
void evolve(const Op& op, const StateSpan& span, int64_t head, int64_t first, float* strip,
            Team& team) {
  const Tensor &query = op.tensors[kQuery], &key = op.tensors[kKey], &value = op.tensors[kValue];
  const Tensor& out = op.tensors[kStateOut];
  const Dtype kept = op.tensors[kStates].dtype;
  const int64_t rows = key.width(), count = std::min(kColumns, value.width() - first);
  const int64_t group = head / (value.shape[1] / key.shape[1]);
  float* spare = strip + rows * kColumns;
  const auto in_state = [&](int64_t n) {
    return ((head * value.width() + first) * rows + n * count) * size_of(kept);
  };
  // A whole strip of float32 is advanced where it lies in the cache, and any other in a copy.
  const bool in_place = kept == Dtype::f32 && count == kColumns;
  if (in_place) strip = reinterpret_cast<float*>(span.after + in_state(0));
  if (!span.before || count < kColumns) std::fill_n(strip, rows * kColumns, 0.f);
  const float* from = strip;
  if (span.before && in_place) from = reinterpret_cast<const float*>(span.before + in_state(0));
  const int64_t at_once = count == kColumns ? rows : 1;
  for (int64_t n = 0; span.before && !in_place && n < rows; n += at_once)
    widen_line(kept, span.before + in_state(n), at_once * count, strip + n * kColumns);
  for (int64_t t = span.first_token; t < span.first_token + span.tokens; ++t) {
    const auto at = [&](const Tensor& of, int64_t i, int64_t column = 0) {
      return of.at(t * of.stride[0] + i * of.stride[1] + column);
    };
    float line[kColumns] = {};
    widen_line(value.dtype, at(value, head, first), count, line);
    advance(from, strip, rows, read_line(query.dtype, at(query, group), rows, spare),
            read_line(key.dtype, at(key, group), rows, spare + rows),
            load_as<float>(at(op.tensors[kDecay], head)),
            load_as<float>(at(op.tensors[kGain], head)), op.ints[1], line);
    write_line(out.dtype, at(out, head, first), count, line);
    team.wrote(at(out, head, first), count * size_of(out.dtype));
    from = strip;
  }
  for (int64_t n = 0; !in_place && n < rows; n += at_once)
    write_line(kept, span.after + in_state(n), at_once * count, strip + n * kColumns);
  team.count(kFirstReads, 2 * rows * count * size_of(kept));
}

void run(const Op& op, Team& team) {
  std::vector<StateRequest> requests;
  if (!read_state_requests(op, team, requests)) return;
  const Tensor& value = op.tensors[kValue];
  const int64_t parts = ceil_div(value.width(), kColumns);
  float* state = team.scratch<float>(op.tensors[kKey].width() * (kColumns + 2));
  team.for_each(value.shape[1] * parts, requests.size(), [&](int64_t unit, int64_t i) {
    requests[i].for_each_span([&](const StateSpan& span) {
      evolve(op, span, unit / parts, unit % parts * kColumns, state, team);
    });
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
  op.nanoseconds = value.numel() * key.width() / 4, op.announces = true;
}

// Ints: the block size; whether to follow the delta rule.
const Register recurrence({"recurrence", kStateWrites, 0, check, run, nullptr});

}  // namespace
}  // namespace cb
