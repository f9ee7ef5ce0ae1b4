// A causal convolution of each channel over its request's tokens. The state is the latest inputs,
// as [taps - 1][channels].
#include "kernels/states.h"

namespace cb {
namespace {

enum { kX = kStateInputs, kWeight, kBias };

// The taps, inputs and sums of this many channels stay in L1.
constexpr int64_t kChannels = 256;

void convolve(const Op& op, const StateSpan& span, Range channels, float* ring, Team& team) {
  const Tensor &out = op.tensors[kStateOut], &x = op.tensors[kX], &weight = op.tensors[kWeight];
  const Dtype kept = op.tensors[kStates].dtype;
  const int64_t taps = weight.shape[0], first = channels.begin, count = channels.size();
  const auto input = [&](int64_t time) { return ring + time % taps * kChannels; };
  const auto in_state = [&](int64_t i) { return (i * x.width() + first) * size_of(kept); };
  for (int64_t i = 0; i < taps - 1; ++i) {
    if (span.before)
      widen_line(kept, span.before + in_state(i), count, input(i));
    else
      std::fill_n(input(i), count, 0.f);
  }
  for (int64_t t = 0; t < span.tokens; ++t) {
    const int64_t row = span.first_token + t;
    widen_line(x.dtype, x.at(row * x.stride[0] + first), count, input(t + taps - 1));
    float sums[kChannels] = {};
    if (op.tensors[kBias].present())
      std::copy_n(op.tensors[kBias].as<float>() + first, count, sums);
    for (int64_t tap = 0; tap < taps; ++tap)
      map(
          count, [](F sum, F w, F value) { return fma(w, value, sum); }, sums, sums,
          weight.as<float>() + tap * weight.stride[0] + first, input(t + tap));
    char* to = out.at(row * out.stride[0] + first);
    write_line(out.dtype, to, count, sums);
    team.wrote(to, count * size_of(out.dtype));
    // Later tokens see this input as the state would hold it, whether or not they are in this step.
    if (kept != Dtype::f32 && kept != x.dtype) {
      write_line(kept, reinterpret_cast<char*>(sums), count, input(t + taps - 1));
      widen_line(kept, reinterpret_cast<char*>(sums), count, input(t + taps - 1));
    }
  }
  for (int64_t i = 0; i < taps - 1; ++i)
    write_line(kept, span.after + in_state(i), count, input(span.tokens + i));
}

void run(const Op& op, Team& team) {
  std::vector<StateRequest> requests;
  if (!read_state_requests(op, team, requests)) return;
  float* ring = team.scratch<float>(op.tensors[kWeight].shape[0] * kChannels);
  const int64_t width = op.tensors[kX].width();
  const int64_t size = std::min(kChannels, round_up(ceil_div(width, team.size()), kLineGrain));
  if (width == 0) return;
  team.for_each(ceil_div(width, size), requests.size(), [&](int64_t unit, int64_t i) {
    requests[i].for_each_span([&](const StateSpan& span) {
      convolve(op, span, {unit * size, std::min(width, (unit + 1) * size)}, ring, team);
    });
  });
}

void check(Op& op) {
  const Tensor& x = op.need_lines(kX, "x", kFloats, 2);
  op.require(op.need_lines(kStateOut, "out", kFloats, 2).same_shape(x),
             "out must have the shape of x");
  const Tensor& weight = op.need_lines(kWeight, "weight", only(Dtype::f32), 2);
  op.require(weight.shape[0] > 0 && weight.width() == x.width(), "weight must be [taps, channels]");
  op.allow_vector(kBias, "bias", only(Dtype::f32), x.width());
  check_states(op, (weight.shape[0] - 1) * x.width());
  op.nanoseconds = x.numel() * weight.shape[0], op.announces = true;
}

const Register convolution({"convolution", kStateWrites, 0, check, run, nullptr});

}  // namespace
}  // namespace cb
