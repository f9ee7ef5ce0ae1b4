// The experts' activation in gpt-oss, whose gate and up values take turns along a line:
//   out = gate * sigmoid(alpha * gate) * (up + 1),  with gate <= limit and |up| <= limit.
#include "kernels/lines.h"
#include "simd/math.h"

namespace cb {
namespace {

enum { kOut, kX };

void check(Op& op) {
  const Tensor& out = op.need_lines(kOut, "out", kFloats, 3);
  const Tensor& x = op.need_lines(kX, "x", kFloats, 3);
  op.require(same_lines(out, x) && x.width() == 2 * out.width(), "x must be twice as wide as out");
  op.cut = {out.numel(1), kLineGrain, {1, 2}};
  op.nanoseconds = out.numel();
}

void run(const Op& op, Team& team, Part part) {
  const Tensor &out = op.tensors[kOut], &x = op.tensors[kX];
  const F alpha = splat(op.floats[0]), limit = splat(op.floats[1]);
  float* spare = team.scratch<float>(x.width());
  for_each_line<2>(op, part, [&](char* const* lines, Range columns) {
    const char* from = lines[kX] + 2 * columns.begin * size_of(x.dtype);
    char* line = lines[kOut] + columns.begin * size_of(out.dtype);
    const float* in = read_line(x.dtype, from, 2 * columns.size(), spare);
    float* to = line_target(out.dtype, line, spare);
    for (int64_t i = 0; i < columns.size(); i += kLanes) {
      const int64_t left = 2 * (columns.size() - i);
      const F first = load_some(in + 2 * i, left);
      const F second = left > kLanes ? load_some(in + 2 * i + kLanes, left - kLanes) : F{};
      F gate = pick(first, second, 2 * lane_numbers()),
        up = pick(first, second, 2 * lane_numbers() + 1);
      // Choices, so that NaN stays NaN.
      gate = gate > limit ? limit : gate;
      up = up > limit ? limit : up < -limit ? -limit : up;
      store_some(to + i, gate * sigmoid(gate * alpha) * (up + 1), left / 2);
    }
    write_line(out.dtype, line, columns.size(), to);
  });
}

// Floats: alpha; the limit.
const Register clamped_gate({"clamped_gate", 1 << kOut, 2, check, nullptr, run});

}  // namespace
}  // namespace cb
