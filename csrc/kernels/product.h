// The two halves of a matrix product, for kernels that arrange their own rows.
#pragma once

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

// Makes `line` one row of a block. `spare` has room for the inputs and slots. In prepare.cpp.
void prepare_row(const Matrix& matrix, char* packed, Dtype dtype, const char* line, RowBlock block,
                 int64_t row, float* spare);

// The row stride of a product's sums.
constexpr int64_t kSumWidth = kMostPanels * kPanel;

// How many panels a thread should take at a time. Defined in matmul.cpp, as is the next.
int64_t panels_per_take(int64_t panels, int64_t rows, int threads);

// sums = block x panels [first, first + count).
void multiply_rows(const Matrix& matrix, const char* packed, RowBlock block, int64_t first,
                   int64_t count, float* sums);

// Stores `count` sums plus offsets.
CB_INLINE void write_sums(Dtype dtype, char* to, int64_t count, const float* sums,
                          const float* offsets) {
  with_float_type(dtype, [&](auto type) {
    map(
        count, [](F sum, F offset) { return sum + offset; }, reinterpret_cast<decltype(type)*>(to),
        sums, offsets);
  });
}

}  // namespace cb
