// out = prepared activations x packed weights + bias.
#include "kernels/integer_product.h"

namespace cb {
namespace {

enum { kOut, kPrepared, kPacked, kBias };

constexpr int64_t kWidth = kMostPanels * kPanel;
// Smaller takes, where a thread would otherwise have too few to end together with the others.
constexpr int64_t kLeastTakesPerThread = 4;
// And where the sums of many rows and wide panels would not stay in L1.
constexpr size_t kMostSumBytes = 24 << 10;

template <class Form>
void multiply(const RowBlock<typename Form::Run>& block, const char* first, int64_t panels,
              int64_t inputs, float* c) {
  const int64_t panel_bytes = Form::panel_bytes(inputs);
  if constexpr (Form::kQuantized) {
    IntegerProduct<Form>::multiply(block.rows, panels, block.runs, first, inputs, c, kWidth);
  } else {
    using T = typename Form::Element;
    const auto* runs = block.runs;
    for (int64_t k = 0; k < inputs; k += Form::kRun, runs += block.rows) {
      const T* w = reinterpret_cast<const T*>(first) + k * kPanel;
      const void* next = first + panels * panel_bytes;
      if (k + Form::kRun < inputs) next = w + Form::kRun * kPanel;
      if (tile_panels(block.rows) > 1) next = reinterpret_cast<const char*>(w) + kStreamAhead;
      const int64_t depth = Form::padded(std::min<int64_t>(Form::kRun, inputs - k));
      if constexpr (Form::Unit::kPresent)
        Form::Unit::multiply(block.rows, panels, runs->values, Form::kRun, w,
                             panel_bytes / sizeof(T), depth, c, kWidth, k > 0, next);
      else
        multiply_panels(block.rows, panels, runs->values, Form::kRun, w, panel_bytes / sizeof(T),
                        depth, c, kWidth, k > 0, next);
    }
  }
}

void write_outputs(const Op& op, int64_t first_row, int64_t rows, int64_t column, int64_t columns,
                   const float* c) {
  const Tensor &out = op.tensors[kOut], &bias = op.tensors[kBias];
  float offsets[kWidth] = {};
  if (bias.present()) widen_line(bias.dtype, bias.at(column), columns, offsets);
  with_float_type(out.dtype, [&](auto type) {
    auto* to = out.as<decltype(type)>() + first_row * out.stride[0] + column;
    for (int64_t r = 0; r < rows; ++r)
      map(
          columns, [](F sum, F offset) { return sum + offset; }, to + r * out.stride[0],
          c + r * kWidth, offsets);
  });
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
  const int64_t panels = matrix.panels(), blocks = ceil_div(op.tensors[kOut].shape[0], kRowBlock);
  const int64_t rows = std::clamp<int64_t>(op.tensors[kOut].shape[0], 1, kRowBlock);
  const int64_t most = rows * kWidth * sizeof(float) > kMostSumBytes ? 1 : kMostPanels;
  const int64_t take = std::clamp<int64_t>(panels / (team.size() * kLeastTakesPerThread), 1, most);
  float* c = team.scratch<float>(kRowBlock * kWidth);
  matrix.visit([&](auto form) {
    using Form = decltype(form);
    team.for_each(ceil_div(panels, take), blocks, [&](int64_t unit, int64_t pass) {
      const RowBlock<typename Form::Run> block(op.tensors[kPrepared], pass);
      const int64_t first = unit * take, count = std::min(take, panels - first);
      multiply<Form>(block, op.tensors[kPacked].data + first * Form::panel_bytes(matrix.inputs),
                     count, matrix.inputs, c);
      write_outputs(op, block.first, block.rows, first * kPanel,
                    std::min(count * kPanel, matrix.outputs - first * kPanel), c);
    });
  });
}

const Register matmul({"matmul", 1 << kOut, 0, check, run, nullptr});

}  // namespace
}  // namespace cb
