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

// Codes are widened into L1 a piece at a time, and multiplied from there. Nothing is fetched while
// a piece is widened, so with few rows the pieces are short.
void multiply(Float8Format form, RowBlock block, const char* first, int64_t panels, int64_t inputs,
              float* c) {
  using Group = Float8Format::Group;
  constexpr int kGroup = Float8Format::group(), kRun = Float8Format::kRun;
  const int64_t panel_bytes = form.panel_bytes(inputs), wide = tile_panels(block.rows);
  const int64_t piece = kGroup / wide, step = sizeof(Group) / kGroup + 1;
  const auto* runs = reinterpret_cast<const Float8Format::Run*>(block.runs);
  alignas(64) F16 widened[kGroup * kPanel];
  alignas(64) float dots[kRowBlock * kPanel];
  for (int64_t begin = 0; begin < inputs; begin += kGroup) {
    const int64_t offset = begin / kGroup * sizeof(Group), end = std::min(begin + kGroup, inputs);
    const auto group = [&](int64_t p) {
      return reinterpret_cast<const Group*>(first + p * panel_bytes + offset);
    };
    for (int64_t start = 0; start < panels; start += wide) {
      const int64_t count = std::min(wide, panels - start);
      for (int64_t k = begin; k < end; k += piece) {
        for (int64_t p = 0; p < count; ++p)
          kE4M3.widen(group(start + p)->codes[k - begin], piece * kPanel,
                      widened + p * piece * kPanel);
        // Near its end, a stream goes on in the same panel of the thread's next take.
        int64_t next = offset + (k - begin + piece) * step + kStreamAhead;
        next += (start + (next >= panel_bytes) * (panels - 1)) * panel_bytes;
        multiply_panels(block.rows, count, runs[k / kRun * block.rows].values + k % kRun,
                        kConstant<kRun>, widened, piece * kPanel, std::min(piece, end - k), dots,
                        count * kPanel, k > begin, {first + next, panel_bytes, step});
      }
      for (int64_t r = 0; r < block.rows; ++r)
        for (int64_t i = 0; i < count * kPanel; i += kLanes) {
          float* sum = c + r * kSumWidth + start * kPanel + i;
          const F scale = load(group(start + i / kPanel)->scales + i % kPanel);
          store(sum, fma(load(dots + r * count * kPanel + i), scale, begin ? load(sum) : F{}));
        }
    }
  }
}

template <class Form>
void multiply(Form form, RowBlock block, const char* first, int64_t panels, int64_t inputs,
              float* c) {
  const int64_t panel_bytes = form.panel_bytes(inputs);
  const auto* runs = reinterpret_cast<const typename Form::Run*>(block.runs);
  if constexpr (Form::kQuantized) {
    IntegerProduct<Form>::multiply(form, block.rows, panels, runs, first, inputs, c, kSumWidth);
  } else {
    using T = typename Form::Element;
    for (int64_t k = 0; k < inputs; k += Form::kRun, runs += block.rows) {
      const T* w = reinterpret_cast<const T*>(first) + k * kPanel;
      const T* next = reinterpret_cast<const T*>(first + panels * panel_bytes);
      if (k + Form::kRun < inputs) next = w + Form::kRun * kPanel;
      if (tile_panels(block.rows) > 1) next = w + kStreamAhead / sizeof(T);
      const int64_t depth = Form::padded(std::min<int64_t>(Form::kRun, inputs - k));
      const Prefetch ahead = Prefetch::of(next, panel_bytes / sizeof(T));
      if constexpr (Form::Unit::kPresent)
        Form::Unit::multiply(block.rows, panels, runs->values, Form::kRun, w,
                             panel_bytes / sizeof(T), depth, c, kSumWidth, k > 0, ahead);
      else
        multiply_panels(block.rows, panels, runs->values, kConstant<Form::kRun>, w,
                        panel_bytes / sizeof(T), depth, c, kSumWidth, k > 0, ahead);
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
    multiply(form, block, packed + first * form.panel_bytes(matrix.depth()), count, matrix.depth(),
             sums);
  });
}

}  // namespace cb
