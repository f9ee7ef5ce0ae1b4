// out[t, k] = x[t, k] x weights[ids[t, k]] + bias[ids[t, k]], over a stack of packed matrices.
// The rows that chose one matrix are multiplied together, and a matrix that none chose is not read.
#include <numeric>
#include <vector>

#include "kernels/product.h"

namespace cb {
namespace {

enum { kOut, kX, kIds, kPacked, kBias };

// The (t, k) pairs sorted by matrix, and cut into row blocks.
struct Schedule {
  struct Block {
    int64_t matrix, first, rows;
  };

  bool make(const Tensor& ids, int64_t matrices) {
    const int64_t choices = ids.width(), count = ids.numel();
    const auto id = [&](int64_t pair) {
      return ids.index(pair / choices * ids.stride[0] + pair % choices * ids.stride[1]);
    };
    places.assign(matrices + 1, 0);
    for (int64_t pair = 0; pair < count; ++pair) {
      if (id(pair) < 0 || id(pair) >= matrices) return false;
      ++places[id(pair) + 1];
    }
    std::partial_sum(places.begin(), places.end(), places.begin());
    blocks.clear();
    for (int64_t m = 0; m < matrices; ++m)
      for (int64_t first = places[m]; first < places[m + 1]; first += kRowBlock)
        blocks.push_back({m, first, std::min(kRowBlock, places[m + 1] - first)});
    pairs.resize(count);
    for (int64_t pair = 0; pair < count; ++pair) pairs[places[id(pair)]++] = pair;
    return true;
  }

  std::vector<int64_t> pairs, places;
  std::vector<Block> blocks;
};

void run(const Op& op, Team& team) {
  const Tensor &out = op.tensors[kOut], &x = op.tensors[kX], &bias = op.tensors[kBias];
  const Tensor& packed = op.tensors[kPacked];
  const Matrix matrix(op);
  // Every thread sorts for itself, which is cheaper than a barrier.
  static thread_local Schedule schedule;
  if (!schedule.make(op.tensors[kIds], packed.shape[0]))
    return team.fail("grouped_matmul: an id lies outside the stack");
  const auto line = [&](const Tensor& of, int64_t place) {
    const int64_t pair = schedule.pairs[place];
    return of.at(pair / of.shape[1] * of.stride[0] + pair % of.shape[1] * of.stride[1]);
  };
  const auto rows_of = [&, bytes = matrix.row_bytes()](const Schedule::Block& block) {
    return RowBlock{team.shared<char>() + block.first * bytes, block.rows};
  };

  float* spare = team.scratch<float>(std::max(matrix.inputs + matrix.slots, kRowBlock * kSumWidth));
  team.for_each(schedule.blocks.size(), [&](int64_t number) {
    const Schedule::Block& block = schedule.blocks[number];
    for (int64_t r = 0; r < block.rows; ++r)
      prepare_row(matrix, packed.row(block.matrix), x.dtype, line(x, block.first + r),
                  rows_of(block), r, spare);
  });
  team.barrier();

  if (schedule.blocks.empty()) return;
  const int64_t panels = matrix.panels(), blocks = schedule.blocks.size();
  const int64_t take = panels_per_take(panels, schedule.pairs.size() / blocks, team.size());
  const int64_t takes = ceil_div(panels, take);
  const auto multiply = [&](int64_t unit, int64_t number) {
    const Schedule::Block& block = schedule.blocks[number];
    const int64_t first = unit * take, count = std::min(take, panels - first);
    multiply_rows(matrix, packed.row(block.matrix), rows_of(block), first, count, spare);
    const int64_t column = first * kPanel;
    const int64_t columns = std::min(count * kPanel, matrix.outputs - column);
    float offsets[kSumWidth] = {};
    if (bias.present())
      widen_line(bias.dtype, bias.at(block.matrix * bias.stride[0] + column), columns, offsets);
    for (int64_t r = 0; r < block.rows; ++r)
      write_sums(out.dtype, line(out, block.first + r) + column * size_of(out.dtype), columns,
                 spare + r * kSumWidth, offsets);
  };
  // A thread owns the same panels of every matrix, unless the matrices are too small to go round.
  if (takes >= team.size())
    team.for_each(takes, blocks, multiply);
  else
    team.for_each(takes * blocks, [&](int64_t item) { multiply(item % takes, item / takes); });
}

void check(Op& op) {
  const Matrix matrix(op);
  matrix.check(op);
  const Tensor& packed = op.need_lines(kPacked, "the packed weights", only(Dtype::u8), 2);
  op.require(
      packed.width() == matrix.bytes() && (uintptr_t(packed.data) | packed.stride[0]) % 4 == 0,
      "the weights were packed for another shape, format or kernel variant");
  const Tensor& out = op.need_lines(kOut, "out", kFloats, 3);
  const Tensor& x = op.need_lines(kX, "x", kFloats, 3);
  const Tensor& ids = op.need(kIds, "ids", kIndices, 2);
  op.require(same_lines(out, x) && ids.shape[0] == x.shape[0] && ids.width() == x.shape[1],
             "each line of x needs one id and one line of out");
  op.require(x.width() == matrix.inputs && out.width() == matrix.outputs,
             "x and out must be as wide as the weights have inputs and outputs");
  if (op.tensors[kBias].present()) {
    const Tensor& bias = op.need_lines(kBias, "bias", kFloats, 2);
    op.require(bias.shape[0] == packed.shape[0] && bias.width() == matrix.outputs,
               "bias must be [matrices, outputs]");
  }
  op.shared_bytes = ids.numel() * matrix.row_bytes();
}

const Register grouped_matmul({"grouped_matmul", 1 << kOut, 0, check, run, nullptr});

}  // namespace
}  // namespace cb
