// Lays activations out for a product, quantizing them if the weights are quantized. It is a row
// kernel, so that it fuses with the norm or gate that comes before it.
#include "kernels/product.h"

namespace cb {
namespace {

enum { kX, kPrepared, kPacked };

template <class Dot, int Groups>
CB_INLINE void quantize(const float* x, int64_t count, float offset_unit,
                        QuantizedRun<Dot, Groups>& run) {
  constexpr int kVectors = Dot::kBlock / kLanes;
  F values[kVectors];
  // Magnitudes are compared as integers, so that NaN wins.
  const auto larger = [](I a, I b) { return a > b ? a : b; };
  I largest = {};
  CB_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    values[v] = count > v * kLanes ? load_some(x + v * kLanes, count - v * kLanes) : F{};
    largest = larger(largest, I(abs(values[v])));
    if (kLimitsPairs<Dot>) largest = larger(largest, I(abs(values[v] + exchange(values[v], 1))));
  }
  const float peak = bit_cast<float>(reduce(largest, larger));
  // A run that is not finite gets codes of 0 and a scale that makes every product NaN.
  const bool usable = peak > 1e-30f && peak < kInfinity;
  const float to_code = Dot::kLargest / peak;
  I totals[Groups] = {};
  CB_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    const I codes = usable ? round_to_int(values[v] * to_code) : I{};
    store_ints(run.values + v * kLanes, codes);
    totals[v * Groups / kVectors] += codes;
  }
  run.scale = peak * (1.f / Dot::kLargest);
  for (int group = 0; group < Groups; ++group)
    run.offsets[group] = -offset_unit * reduce_sum(to_float(totals[group]));
}

template <class Dot, int Groups>
__attribute__((noinline)) void quantize_row(const float* x, int64_t width, float offset_unit,
                                            QuantizedRun<Dot, Groups>* to, int64_t stride) {
  for (; width >= Dot::kBlock; width -= Dot::kBlock, x += Dot::kBlock, to += stride)
    quantize(x, Dot::kBlock, offset_unit, *to);
  if (width > 0) quantize(x, width, offset_unit, *to);
}

template <class Form>
CB_INLINE void copy(const float* x, int64_t count, typename Form::Run& run) {
  map(count, same, run.values, x);
  std::fill(run.values + count, run.values + Form::padded(count),
            std::decay_t<decltype(run.values[0])>{});
}

void check(Op& op) {
  const Matrix matrix(op);
  matrix.check_packed(op, kPacked);
  const Tensor& x = op.need_lines(kX, "x", kFloats, 2);
  op.require(x.width() == matrix.inputs, "x must be as wide as the weight has inputs");
  matrix.check_prepared(op, kPrepared, x.shape[0]);
  op.nanoseconds = x.numel() / 2;
  // Inputs that are sorted into slots come from anywhere in the row.
  if (!matrix.slots) cut_second_dimension(op, 1, matrix.visit([](auto form) { return form.kRun; }));
}

void run(const Op& op, Team& team, Part part) {
  const Matrix matrix(op);
  const Tensor& x = op.tensors[kX];
  const Range inputs = matrix.slots ? Range{0, matrix.inputs} : part.places;
  float* spare = team.scratch<float>(inputs.size() + matrix.slots);
  for (int64_t row = part.rows.begin; row < part.rows.end; ++row)
    prepare_row(matrix, op.tensors[kPacked].data, x.dtype, x.row(row), inputs,
                row_block(op.tensors[kPrepared], row / kRowBlock), row % kRowBlock, spare);
}

const Register prepare({"prepare", 1 << kPrepared, 1, check, nullptr, run});

}  // namespace

void prepare_row(const Matrix& matrix, char* packed, Dtype dtype, const char* line, Range inputs,
                 RowBlock block, int64_t row, float* spare) {
  const int64_t width = matrix.slots ? matrix.slots : inputs.size();
  const float* in = read_line(dtype, line + inputs.begin * size_of(dtype), inputs.size(), spare);
  if (matrix.slots) {
    const int32_t* order = matrix.order(packed);
    for (int64_t k = 0; k < width; ++k)
      spare[matrix.inputs + k] = uint32_t(order[k]) < matrix.inputs ? in[order[k]] : 0;
    in = spare + matrix.inputs;
  } else if (matrix.equalized()) {
    map(
        width, [](F value, F scale) { return value * scale; }, spare, in,
        matrix.input_scales(packed) + inputs.begin);
    in = spare;
  }
  matrix.visit([&](auto form) {
    using Form = decltype(form);
    auto* to = reinterpret_cast<typename Form::Run*>(block.runs) +
               inputs.begin / Form::kRun * block.rows + row;
    if constexpr (Form::kQuantized)
      quantize_row(in, width, Form::kOffsetUnit, to, block.rows);
    else
      for (int64_t k = 0; k < width; k += Form::kRun, to += block.rows)
        copy<Form>(in + k, std::min<int64_t>(Form::kRun, width - k), *to);
  });
}

}  // namespace cb
