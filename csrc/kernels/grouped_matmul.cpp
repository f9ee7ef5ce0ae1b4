// out[t, k] = x[t, k] x weights[ids[t, k]] + bias[ids[t, k]], over a stack of packed matrices.
// The rows that chose one matrix are multiplied together, and a matrix that none chose is not read.
#include <numeric>
#include <vector>

#include "kernels/product.h"

namespace cb {
namespace {

enum { kOut, kX, kIds, kPacked, kBias, kSquares };

// The (t, k) pairs sorted by matrix, and cut into row blocks.
class Schedule {
 public:
  struct Block {
    int64_t matrix, first, rows;
    int64_t cost_before;

    int64_t cost() const { return rows + kReadingCost; }
  };

  bool make(const Tensor& ids, int64_t matrices) {
    choices_.reserve(ids.numel());
    for (int32_t t = 0; t < ids.shape[0]; ++t)
      for (int32_t k = 0; k < ids.width(); ++k) {
        const int64_t matrix = ids.index(t * ids.stride[0] + k * ids.stride[1]);
        if (matrix < 0 || matrix >= matrices) return false;
        choices_.push_back({int32_t(matrix), t, k});
      }
    sort(matrices);
    blocks_.reserve(std::min<int64_t>(matrices, choices_.size()));
    for (size_t place = 0; place < choices_.size(); ++place) {
      const int64_t matrix = choices_[place].matrix;
      if (blocks_.empty() || blocks_.back().matrix != matrix || blocks_.back().rows == kRowBlock)
        blocks_.push_back({matrix, int64_t(place), 0, cost()});
      ++blocks_.back().rows;
    }
    return true;
  }

  const std::vector<Block>& blocks() const { return blocks_; }
  int64_t cost() const {
    return blocks_.empty() ? 0 : blocks_.back().cost_before + blocks_.back().cost();
  }

  // Of `takes` items for each block in turn, the one before which they cost about `spent`.
  int64_t item_at(int64_t spent, int64_t takes) const {
    const Block& block = std::partition_point(blocks_.begin(), blocks_.end(), [&](const Block& b) {
      return b.cost_before * takes <= spent;
    })[-1];
    const int64_t inside = (spent - block.cost_before * takes + block.cost() / 2) / block.cost();
    return (&block - blocks_.data()) * takes + inside;
  }

  int64_t token(const Block& block, int64_t row) const { return choices_[block.first + row].token; }
  char* line(const Tensor& of, const Block& block, int64_t row) const {
    const Choice& choice = choices_[block.first + row];
    return of.at(choice.token * of.stride[0] + choice.rank * of.stride[1]);
  }

 private:
  // Reading a matrix takes as long as multiplying it by so many rows.
  static constexpr int64_t kReadingCost = 3;

  struct Choice {
    int32_t matrix, token, rank;
  };

  // The choices of one token need no sorting, since they differ.
  void sort(int64_t matrices) {
    if (choices_.empty() || choices_.back().token == 0) return;
    std::vector<int32_t> places(matrices + 1);
    for (const Choice& choice : choices_) ++places[choice.matrix + 1];
    std::partial_sum(places.begin(), places.end(), places.begin());
    std::vector<Choice> sorted(choices_.size());
    for (const Choice& choice : choices_) sorted[places[choice.matrix]++] = choice;
    choices_.swap(sorted);
  }

  std::vector<Choice> choices_;
  std::vector<Block> blocks_;
};

// A node owns the same panels of every matrix. Its threads take the blocks one after the other, so
// each meets few of them, and prepares those for itself. That is cheaper than a barrier.
void run(const Op& op, Team& team) {
  const Tensor &out = op.tensors[kOut], &x = op.tensors[kX], &bias = op.tensors[kBias];
  const Tensor& packed = op.tensors[kPacked];
  const Matrix matrix(op);
  Schedule schedule;
  if (!schedule.make(op.tensors[kIds], packed.shape[0]))
    return team.fail("grouped_matmul: an id lies outside the stack");
  const int64_t blocks = schedule.blocks().size();
  if (blocks == 0) return;

  const Range node = team.node(), all{0, matrix.panels()};
  const Range owned{all.share(node.begin, team.size()).begin,
                    all.share(node.end, team.size()).begin};
  const int64_t take =
      panels_per_take(owned.size() * blocks, node.size(), op.tensors[kIds].numel() / blocks);
  const int64_t takes = ceil_div(owned.size(), take);
  const auto share_of = [&](int owner) {
    if (takes == 0) return Range{};
    const Range cost = Range{0, schedule.cost() * takes}.share(owner - node.begin, node.size());
    return Range{schedule.item_at(cost.begin, takes), schedule.item_at(cost.end, takes)};
  };

  const int64_t room = round_up(std::max(matrix.inputs + matrix.slots, kRowBlock * kSumWidth), 32);
  const int64_t row_bytes = matrix.row_bytes();
  const int64_t most_rows = std::min(kRowBlock, op.tensors[kIds].numel());
  float* spare = team.scratch<float>(room + ceil_div(most_rows * row_bytes, sizeof(float)));
  const Schedule::Block* prepared = nullptr;
  float scales[kRowBlock];
  team.share_out(share_of, [&](Range share, int64_t i) {
    const Schedule::Block& block = schedule.blocks()[(share.begin + i) / takes];
    const RowBlock rows{reinterpret_cast<char*>(spare + room), block.rows};
    char* weights = packed.row(block.matrix);
    for (int64_t r = 0; prepared != &block && r < block.rows; ++r) {
      prepare_row(matrix, weights, x.dtype, schedule.line(x, block, r), {0, matrix.inputs}, rows, r,
                  spare);
      scales[r] = DeferredNorm(op, kSquares).scale(schedule.token(block, r));
    }
    prepared = &block;
    const int64_t first = owned.begin + (share.begin + i) % takes * take;
    const Range panels{first, std::min(first + take, owned.end)};
    multiply_rows(matrix, weights, rows, panels, {0, matrix.depth()}, spare);
    const bool again = block.first > 0 && (&block)[-1].matrix == block.matrix;
    team.count(again ? kRepeatedReads : kFirstReads, panels.size() * packed.width() / all.end);
    team.count(kActivationReads, block.rows * row_bytes);
    const SumWriter writer(matrix, panels, bias.dtype,
                           bias.present() ? bias.row(block.matrix) : nullptr);
    for (int64_t r = 0; r < block.rows; ++r)
      writer.write(out.dtype, schedule.line(out, block, r), spare + r * kSumWidth, scales[r], team);
  });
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
  DeferredNorm::check(op, kSquares);
  op.require(std::max(ids.numel(), packed.shape[0]) < INT32_MAX,
             "there are too many ids or matrices");
  op.nanoseconds = std::min(ids.numel(), packed.shape[0]) * matrix.nanoseconds(1) +
                   matrix.nanoseconds(ids.numel());
  op.announces = true;
}

const Register grouped_matmul({"grouped_matmul", 1 << kOut, 0, check, run, nullptr});

}  // namespace
}  // namespace cb
