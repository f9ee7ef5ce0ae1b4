// The two halves of a matrix product, for kernels that arrange their own rows.
#pragma once

#include <cmath>

#include "kernels/weights.h"

namespace cb {

// Prepared activations are [run of inputs][row], so a product reads them in order.
struct RowBlock {
  char* runs;
  int64_t rows;  // At most kRowBlock.
};

// The block of a whole prepared tensor that starts at row `block * kRowBlock`.
inline RowBlock row_block(const Tensor& prepared, int64_t block) {
  return {prepared.row(block * kRowBlock),
          std::min(kRowBlock, prepared.shape[0] - block * kRowBlock)};
}

// Makes some inputs of `line`, from the start of a run, part of one row of a block. `spare` has
// room for them and for the slots. A matrix with slots takes all inputs at once. In prepare.cpp.
void prepare_row(const Matrix& matrix, char* packed, Dtype dtype, const char* line, Range inputs,
                 RowBlock block, int64_t row, float* spare);

// The row stride of a product's sums.
constexpr int64_t kSumWidth = kMostPanels * kPanel;

// How many panels to take at a time, for each of some threads.
inline int64_t panels_per_take(int64_t panels, int64_t threads, int64_t rows) {
  // Fewer, where a thread would otherwise have too few takes to end together with the others.
  const int64_t least_takes = threads * std::clamp<int64_t>(threads, 4, 16);
  // And where the sums of many rows and wide panels would not stay in L1.
  constexpr int64_t kMostSumBytes = 32 << 10;
  const int64_t fitting = kMostSumBytes / (std::clamp<int64_t>(rows, 1, kRowBlock) * kPanel * 4);
  return std::clamp<int64_t>(panels / least_takes, 1, std::min(fitting, kMostPanels));
}

// sums = block x some panels, over some whole parts of Matrix::part_depth. In product.cpp.
void multiply_rows(const Matrix& matrix, const char* packed, RowBlock block, Range panels,
                   Range terms, float* sums);

// A product may take the `squares` of a deferred_rms_norm, and that norm's epsilon as its float.
class DeferredNorm {
 public:
  DeferredNorm(const Op& op, int squares) : op_(op), squares_(op.tensors[squares]) {}

  static void check(const Op& op, int squares) {
    if (op.tensors[squares].present())
      op.require(
          op.need_lines(squares, "squares", only(Dtype::f32), 2).shape[0] == op.tensors[0].shape[0],
          "each row of out needs a row of squares");
  }

  // What a token's sums are multiplied by.
  float scale(int64_t token) const {
    if (!squares_.present()) return 1;
    const float total =
        sum(squares_.width(), same, reinterpret_cast<const float*>(squares_.row(token)));
    return 1 / std::sqrt(total / Matrix(op_).inputs + float(op_.floats[0]));
  }

 private:
  const Op& op_;
  const Tensor& squares_;
};

// Stores the sums of some panels in lines of an op's result, plus the line `bias` if there is one.
class SumWriter {
 public:
  SumWriter(const Matrix& matrix, Range panels, Dtype bias_dtype, const char* bias)
      : first_(panels.begin * kPanel),
        count_(std::min(panels.end * kPanel, matrix.outputs) - first_) {
    if (bias) widen_line(bias_dtype, bias + first_ * size_of(bias_dtype), count_, offsets_);
  }

  // The lines lie far apart, and a core waits for few stores at a time.
  void fetch(Dtype dtype, const char* line) const {
    for (int64_t at = 0; at < count_ * size_of(dtype); at += 64)
      __builtin_prefetch(line + first_ * size_of(dtype) + at, 1);
  }

  void write(Dtype dtype, char* line, const float* sums, float scale, Team& team) const {
    with_float_type(dtype, [&](auto type) {
      auto* to = reinterpret_cast<decltype(type)*>(line) + first_;
      map(
          count_, [&](F sum, F offset) { return fma(sum, splat(scale), offset); }, to, sums,
          offsets_);
    });
    team.wrote(line + first_ * size_of(dtype), count_ * size_of(dtype));
  }

 private:
  int64_t first_, count_;
  float offsets_[kSumWidth] = {};
};

}  // namespace cb
