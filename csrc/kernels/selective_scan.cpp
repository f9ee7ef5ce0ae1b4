// The selective scan of Mamba1. For each token and channel, with a state h[size]:
//   h = exp(time * rates) * h + time * x * key;      out = query . h
// Unlike in recurrence.cpp, every element of the state decays at a rate of its own.
#include "kernels/states.h"
#include "simd/math.h"

namespace cb {
namespace {

enum { kX = kStateInputs, kTime, kQuery, kKey, kRates };

// The cache holds the state in strips of so many channels, as [strip][size][channels].
constexpr int64_t kChannels = 32;

void scan(const Op& op, const StateSpan& span, int64_t first, float* state, Team& team) {
  const Tensor &x = op.tensors[kX], &time = op.tensors[kTime], &out = op.tensors[kStateOut];
  const Tensor &query = op.tensors[kQuery], &key = op.tensors[kKey];
  const Dtype kept = op.tensors[kStates].dtype;
  const int64_t size = key.width(), count = std::min(kChannels, x.width() - first);
  float *rates = state + size * kChannels, *spare = rates + size * kChannels;
  const auto in_state = [&](int64_t n) { return (first * size + n * count) * size_of(kept); };
  const auto at = [&](const Tensor& of, int64_t row) { return of.at(row * of.stride[0] + first); };
  std::fill_n(state, 2 * size * kChannels, 0.f);
  for (int64_t n = 0; n < size; ++n) {
    widen_line(Dtype::f32, at(op.tensors[kRates], n), count, rates + n * kChannels);
    if (span.before) widen_line(kept, span.before + in_state(n), count, state + n * kChannels);
  }
  for (int64_t t = span.first_token; t < span.first_token + span.tokens; ++t) {
    float line[kChannels] = {}, steps[kChannels] = {};
    widen_line(x.dtype, at(x, t), count, line);
    widen_line(time.dtype, at(time, t), count, steps);
    const float* queries = read_line(query.dtype, query.row(t), size, spare);
    const float* keys = read_line(key.dtype, key.row(t), size, spare + size);
    for (int64_t c = 0; c < count; c += kLanes) {
      const F step = load(steps + c), input = step * load(line + c);
      F result = {};
      for (int64_t n = 0; n < size; ++n) {
        float* h = state + n * kChannels + c;
        const F decay = exp(step * load(rates + n * kChannels + c));
        const F next = fma(input, splat(keys[n]), decay * load(h));
        store(h, next);
        result = fma(next, splat(queries[n]), result);
      }
      store(line + c, result);
    }
    write_line(out.dtype, at(out, t), count, line);
    team.wrote(at(out, t), count * size_of(out.dtype));
  }
  for (int64_t n = 0; n < size; ++n)
    write_line(kept, span.after + in_state(n), count, state + n * kChannels);
}

void run(const Op& op, Team& team) {
  std::vector<StateRequest> requests;
  if (!read_state_requests(op, team, requests)) return;
  float* state = team.scratch<float>(2 * op.tensors[kKey].width() * (kChannels + 1));
  team.for_each(
      ceil_div(op.tensors[kX].width(), kChannels), requests.size(), [&](int64_t unit, int64_t i) {
        requests[i].for_each_span(
            [&](const StateSpan& span) { scan(op, span, unit * kChannels, state, team); });
      });
}

void check(Op& op) {
  const Tensor& x = op.need_lines(kX, "x", kFloats, 2);
  op.require(op.need_lines(kStateOut, "out", kFloats, 2).same_shape(x) &&
                 op.need_lines(kTime, "time", kFloats, 2).same_shape(x),
             "out and time must have the shape of x");
  const Tensor& key = op.need_lines(kKey, "key", kFloats, 2);
  op.require(
      op.need_lines(kQuery, "query", kFloats, 2).same_shape(key) && key.shape[0] == x.shape[0],
      "query and key must be [tokens, size]");
  const Tensor& rates = op.need_lines(kRates, "rates", only(Dtype::f32), 2);
  op.require(rates.shape[0] == key.width() && rates.width() == x.width(),
             "rates must be [size, channels]");
  check_states(op, rates.numel());
  op.nanoseconds = x.shape[0] * rates.numel(), op.announces = true;
}

// Ints: the block size.
const Register selective_scan({"selective_scan", kStateWrites, 0, check, run, nullptr});

}  // namespace
}  // namespace cb
