// out = prepared activations x packed weights + bias.
#include <numeric>

#include "kernels/product.h"

namespace cb {
namespace {

enum { kOut, kPrepared, kPacked, kBias, kSquares };

// With fewer panels than this for each thread, the threads share the parts of a panel's sums too.
constexpr int64_t kEnoughPanels = 8;
// The same for the panels of all row blocks, whose parts take more room.
constexpr int64_t kEnoughBlocks = 2;

constexpr int64_t kRowsAhead = 6;

class Product {
 public:
  Product(const Op& op, int threads)
      : op_(op),
        matrix_(op),
        rows_(op.tensors[kOut].shape[0]),
        panels_(matrix_.panels()),
        blocks_(ceil_div(rows_, kRowBlock)),
        panel_bytes_(matrix_.panel_bytes()),
        threads_(threads) {
    if (threads > 1 && panels_ * blocks_ < (blocks_ > 1 ? kEnoughBlocks : kEnoughPanels) * threads)
      parts_ = ceil_div(matrix_.depth(), matrix_.part_depth());
  }

  void reserve(Op& op) const {
    op.counters = parts_ > 1 ? panels_ * blocks_ : 0;
    op.shared_bytes = op.counters * parts_ * std::min(rows_, kRowBlock) * kPanel * sizeof(float);
  }

  Bytes first_reads(int thread) const {
    const Range own = Range{0, panels_ * parts_}.share(thread, threads_);
    return {op_.tensors[kPacked].data + own.begin * panel_bytes_ / parts_,
            own.size() * panel_bytes_ / parts_};
  }

  void run(Team& team) {
    float* sums = team.scratch<float>(kRowBlock * kSumWidth);
    if (rows_ > 0) parts_ > 1 ? share_parts(team, sums) : share_panels(team, sums);
  }

 private:
  // With several row blocks, a crew of neighbouring threads shares its panels, and each thread
  // takes some of the blocks. The weights then come from memory once, and to the others from the
  // L3.
  void share_panels(Team& team, float* sums) {
    struct Share {
      Range panels;
      int64_t takes, first_block, blocks;
      int64_t size() const { return takes * blocks; }
    };
    // A quarter of the threads are likely to lie in one NUMA node.
    const int64_t crew = threads_ % 4 ? 1 : std::gcd(blocks_, threads_ / 4),
                  crews = threads_ / crew;
    const int64_t take = panels_per_take(panels_ * crew, threads_, rows_);
    const auto share_of = [&](int owner) {
      const Range own = Range{0, panels_}.share(owner / crew, crews);
      return Share{own, ceil_div(own.size(), take), owner % crew * (blocks_ / crew),
                   blocks_ / crew};
    };
    team.share_out(share_of, [&](const Share& share, int64_t i) {
      const int64_t first = share.panels.begin + i % share.takes * take;
      const int64_t pass = share.first_block + i / share.takes;
      const Range panels{first, std::min(first + take, share.panels.end)};
      const RowBlock block = row_block(op_.tensors[kPrepared], pass);
      multiply_rows(matrix_, op_.tensors[kPacked].data, block, panels, {0, matrix_.depth()}, sums);
      team.count(share.first_block ? kActivationReads
                 : pass            ? kRepeatedReads
                                   : kFirstReads,
                 panels.size() * panel_bytes_);
      team.count(kActivationReads, block.rows * op_.tensors[kPrepared].width());
      write(team, panels, pass, sums);
    });
  }

  // Whoever ends a panel's last part adds them up.
  void share_parts(Team& team, float* sums) {
    const int64_t depth = matrix_.part_depth(), most_rows = std::min(rows_, kRowBlock);
    team.for_each(panels_ * parts_ * blocks_, [&](int64_t item) {
      const int64_t pass = item % blocks_, part = item / blocks_ % parts_;
      const int64_t panel = item / blocks_ / parts_, counter = panel * blocks_ + pass;
      const RowBlock block = row_block(op_.tensors[kPrepared], pass);
      const auto partial = [&](int64_t of, int64_t row) {
        return team.shared<float>(op_) + ((counter * parts_ + of) * most_rows + row) * kPanel;
      };
      multiply_rows(matrix_, op_.tensors[kPacked].data, block, {panel, panel + 1},
                    {part * depth, std::min((part + 1) * depth, matrix_.depth())}, sums);
      team.count(pass ? kRepeatedReads : kFirstReads, panel_bytes_ / parts_);
      team.count(kActivationReads, block.rows * op_.tensors[kPrepared].width() / parts_);
      for (int64_t r = 0; r < block.rows; ++r)
        map(kPanel, same, partial(part, r), sums + r * kSumWidth);
      if (!team.completes(op_, counter, 1, parts_)) return;
      for (int64_t r = 0; r < block.rows; ++r)
        for (int64_t i = 0; i < kPanel; i += kLanes) {
          F sum = load(partial(0, r) + i);
          for (int64_t of = 1; of < parts_; ++of) sum += load(partial(of, r) + i);
          store(sums + r * kSumWidth + i, sum);
        }
      write(team, {panel, panel + 1}, pass, sums);
    });
  }

  void write(Team& team, Range panels, int64_t pass, const float* sums) {
    const Tensor &out = op_.tensors[kOut], &bias = op_.tensors[kBias];
    const SumWriter writer(matrix_, panels, bias.dtype, bias.present() ? bias.data : nullptr);
    const int64_t first = pass * kRowBlock, rows = std::min(kRowBlock, rows_ - first);
    for (int64_t r = 0; r < rows; ++r) {
      if (r + kRowsAhead < rows) writer.fetch(out.dtype, out.row(first + r + kRowsAhead));
      if (pass != scaled_pass_) scales_[r] = DeferredNorm(op_, kSquares).scale(first + r);
      writer.write(out.dtype, out.row(first + r), sums + r * kSumWidth, scales_[r], team);
    }
    scaled_pass_ = pass;
  }

  const Op& op_;
  const Matrix matrix_;
  const int64_t rows_, panels_, blocks_, panel_bytes_, threads_;
  int64_t parts_ = 1;  // That the threads share.
  int64_t scaled_pass_ = -1;
  float scales_[kRowBlock];
};

void check(Op& op) {
  const Matrix matrix(op);
  matrix.check_packed(op, kPacked);
  const Tensor& out = op.need_lines(kOut, "out", kFloats, 2);
  op.require(out.width() == matrix.outputs, "out must be as wide as the weight has outputs");
  matrix.check_prepared(op, kPrepared, out.shape[0]);
  op.allow_vector(kBias, "bias", kFloats, matrix.outputs);
  DeferredNorm::check(op, kSquares);
  Product(op, op.threads).reserve(op);
  op.nanoseconds = matrix.nanoseconds(out.shape[0]), op.announces = true;
}

void run(const Op& op, Team& team) { Product(op, team.size()).run(team); }

Bytes first_reads(const Op& op, const Team& team) {
  return Product(op, team.size()).first_reads(team.thread());
}

const Register matmul({"matmul", 1 << kOut, 0, check, run, nullptr, first_reads});

}  // namespace
}  // namespace cb
