// Rotary embedding, in place. A row of the table is the cosines and then the sines.
#include "kernels/lines.h"

namespace cb {
namespace {

enum { kX, kPositions, kTable };

void check(Op& op) {
  const Tensor& x = op.need_lines(kX, "x", kFloats, 3);
  op.require(op.need(kPositions, "positions", kIndices, 1).width() == x.shape[0],
             "each token needs one position");
  const int64_t rotated = op.need_lines(kTable, "table", kFloats, 2).width();
  op.require(rotated % 2 == 0 && rotated <= x.width(),
             "the table's width must be even and at most the head size");
  cut_second_dimension(op, 1);
}

void rotate_halves(const float* in, const float* cos, const float* sin, int64_t half, float* to) {
  for (int64_t i = 0; i < half; i += kLanes) {
    const int64_t left = half - i;
    const F a = load_some(in + i, left), b = load_some(in + half + i, left);
    const F c = load_some(cos + i, left), s = load_some(sin + i, left);
    store_some(to + i, fma(a, c, -b * s), left);
    store_some(to + half + i, fma(b, c, a * s), left);
  }
}

void rotate_pairs(const float* in, const float* cos, const float* sin, int64_t half, float* to) {
  for (int64_t i = 0; i < half; ++i) {
    const float a = in[2 * i], b = in[2 * i + 1];
    to[2 * i] = a * cos[i] - b * sin[i];
    to[2 * i + 1] = b * cos[i] + a * sin[i];
  }
}

void run(const Op& op, Team& team, Part part) {
  const Tensor &x = op.tensors[kX], &positions = op.tensors[kPositions];
  const Tensor& table = op.tensors[kTable];
  const int64_t rotated = table.width(), half = rotated / 2;
  float* spare = team.scratch<float>(2 * rotated);
  for (int64_t row = part.rows.begin; row < part.rows.end; ++row) {
    const int64_t position = positions.index(row * positions.step());
    if (position < 0 || position >= table.shape[0])
      return team.fail("rotary: a position lies outside the table");
    const float* cos = read_line(table.dtype, table.row(position), rotated, spare + rotated);
    for (int64_t head = part.places.begin; head < part.places.end; ++head) {
      char* line = x.at(row * x.stride[0] + head * x.stride[1]);
      float* to = line_target(x.dtype, line, spare);
      const float* in = read_line(x.dtype, line, rotated, spare);
      (op.ints[0] ? rotate_halves : rotate_pairs)(in, cos, cos + half, half, to);
      write_line(x.dtype, line, rotated, to);
    }
  }
}

// Ints: whether element i pairs with i + half (GPT-NeoX), not with its neighbour (GPT-J).
const Register rotary({"rotary", 1 << kX, 2, check, nullptr, run});

}  // namespace
}  // namespace cb
