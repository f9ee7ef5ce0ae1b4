// out = prepared activations x packed weights + bias.
#include "kernels/integer_product.h"
#include "kernels/product.h"

namespace cb {
namespace {

enum { kOut, kPrepared, kPacked, kBias };

// Smaller takes, where a thread would otherwise have too few to end together with the others.
constexpr int64_t kLeastTakesPerThread = 4;
// And where the sums of many rows and wide panels would not stay in L1.
constexpr int64_t kMostSumBytes = 24 << 10;

template <class Form>
void multiply(RowBlock block, const char* first, int64_t panels, int64_t inputs, float* c) {
  const int64_t panel_bytes = Form::panel_bytes(inputs);
  const auto* runs = reinterpret_cast<const typename Form::Run*>(block.runs);
  if constexpr (Form::kQuantized) {
    IntegerProduct<Form>::multiply(block.rows, panels, runs, first, inputs, c, kSumWidth);
  } else {
    using T = typename Form::Element;
    for (int64_t k = 0; k < inputs; k += Form::kRun, runs += block.rows) {
      const T* w = reinterpret_cast<const T*>(first) + k * kPanel;
      const void* next = first + panels * panel_bytes;
      if (k + Form::kRun < inputs) next = w + Form::kRun * kPanel;
      if (tile_panels(block.rows) > 1)
        next = reinterpret_cast<const char*>(w) + stream_ahead(false);
      const int64_t depth = Form::padded(std::min<int64_t>(Form::kRun, inputs - k));
      if constexpr (Form::Unit::kPresent)
        Form::Unit::multiply(block.rows, panels, runs->values, Form::kRun, w,
                             panel_bytes / sizeof(T), depth, c, kSumWidth, k > 0, next);
      else
        multiply_panels(block.rows, panels, runs->values, kConstant<Form::kRun>, w,
                        panel_bytes / sizeof(T), depth, c, kSumWidth, k > 0, next);
    }
  }
}

void check(Op& op) {
  const Matrix matrix(op);
  matrix.check_packed(op, kPacked);
  const Tensor& out = op.need_lines(kOut, "out", kFloats, 2);
  op.require(out.width() == matrix.outputs, "out must be as wide as the weight has outputs");
  matrix.check_prepared(op, kPrepared, out.shape[0]);
  op.allow_vector(kBias, "bias", kFloats, matrix.outputs);
}

void run(const Op& op, Team& team) {
  const Matrix matrix(op);
  const Tensor &out = op.tensors[kOut], &bias = op.tensors[kBias];
  const int64_t panels = matrix.panels(), blocks = ceil_div(out.shape[0], kRowBlock);
  const int64_t take = panels_per_take(panels, out.shape[0], team.size());
  float* sums = team.scratch<float>(kRowBlock * kSumWidth);
  team.for_each(ceil_div(panels, take), blocks, [&](int64_t unit, int64_t pass) {
    const RowBlock block = row_block(op.tensors[kPrepared], pass);
    const int64_t first = unit * take, count = std::min(take, panels - first);
    multiply_rows(matrix, op.tensors[kPacked].data, block, first, count, sums);
    const int64_t column = first * kPanel;
    const int64_t columns = std::min(count * kPanel, matrix.outputs - column);
    float offsets[kSumWidth] = {};
    if (bias.present()) widen_line(bias.dtype, bias.at(column), columns, offsets);
    for (int64_t r = 0; r < block.rows; ++r)
      write_sums(out.dtype, out.at((pass * kRowBlock + r) * out.stride[0] + column), columns,
                 sums + r * kSumWidth, offsets);
  });
}

const Register matmul({"matmul", 1 << kOut, 0, check, run, nullptr});

}  // namespace

int64_t panels_per_take(int64_t panels, int64_t rows, int threads) {
  const int64_t fitting = kMostSumBytes / (std::clamp<int64_t>(rows, 1, kRowBlock) * kPanel * 4);
  return std::clamp<int64_t>(panels / (threads * kLeastTakesPerThread), 1,
                             std::min(fitting, kMostPanels));
}

void multiply_rows(const Matrix& matrix, const char* packed, RowBlock block, int64_t first,
                   int64_t count, float* sums) {
  matrix.visit([&](auto form) {
    multiply<decltype(form)>(block, packed + first * form.panel_bytes(matrix.inputs), count,
                             matrix.inputs, sums);
  });
}

}  // namespace cb
