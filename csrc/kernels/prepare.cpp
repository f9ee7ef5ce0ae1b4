// Lays activations out for a product, quantizing them if the weights are quantized. It is a row
// kernel, so that it fuses with the norm or gate that comes before it.
#include "kernels/product.h"

namespace cb {
namespace {

enum { kX, kPrepared, kPacked };

// Any other run gets codes of 0. If it is not finite, its scale makes every product NaN.
bool is_usable(float peak) { return peak > 1e-30f && peak < kInfinity; }

template <class Dot, int Groups>
CB_INLINE void quantize(const float* x, int64_t count, float offset_unit,
                        QuantizedRun<Dot, Groups>& run) {
  constexpr int kVectors = Dot::kBlock / kLanes;
  F values[kVectors];
  I largest = {};
  CB_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    values[v] = count > v * kLanes ? load_some(x + v * kLanes, count - v * kLanes) : F{};
    largest = larger(largest, I(abs(values[v])));
    if (kLimitsPairs<Dot>) largest = larger(largest, I(abs(values[v] + exchange(values[v], 1))));
  }
  const float peak = largest_of(largest);
  const bool usable = is_usable(peak);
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

// Every lane gets the sum of those in its strand.
template <class V>
CB_INLINE V sum_strands(V x) {
  CB_UNROLL
  for (int apart = 1; apart < kLanes; apart *= 2)
    if (apart != 2) x += exchange(x, apart);
  return x;
}

float largest_norm(const float* x, int64_t count, float factor) {
  F largest = {};
  for (int64_t start = 0; start < count; start += kPiece) {
    F squares = {};
    CB_UNROLL
    for (int i = 0; i < kPiece; i += kLanes) {
      const F value = load(x + start + i) * factor;
      squares = fma(value, value, squares);
    }
    largest = max(largest, sum_strands(squares));
  }
  return std::sqrt(reduce_max(largest));
}

// One run of a coarse format, in a block of so many rows.
template <class Form>
__attribute__((noinline)) void quantize_coarse(const float* from, const float* scales,
                                               int64_t count, int64_t rows,
                                               typename Form::Run& run) {
  alignas(64) float x[Form::kRun];
  if (scales)
    map(count, [](F value, F scale) { return value * scale; }, x, from, scales);
  else
    map(count, same, x, from);
  std::fill(x + count, x + Form::padded(count), 0.f);
  count = Form::padded(count);
  rotate(x, count);
  I largest[2] = {};
  for (int64_t i = 0; i < count; i += 2 * kLanes) {
    largest[0] = larger(largest[0], I(abs(load(x + i))));
    largest[1] = larger(largest[1], I(abs(load(x + i + kLanes))));
  }
  float peak = largest_of(larger(largest[0], largest[1]));
  const bool usable = is_usable(peak);
  constexpr float kLargest = kPairSums ? 127 : Dot8::kLargest;
  if (kPairSums && Form::kBits == 8 && usable)
    peak *= std::max(1.f, largest_norm(x, count, kLargest / kLargestNorm / peak));
  if (!usable) std::fill_n(x, count, 0.f);
  const float to_code = usable ? kLargest / peak : 0;
  const bool biased = has_bias(Form::kBits, rows);
  I total = {};
  for (int64_t start = 0; start < count; start += kPiece) {
    I sums = {};
    CB_UNROLL
    for (int i = 0; i < kPiece; i += kLanes) {
      const I codes = round_to_int(load(x + start + i) * to_code);
      store_ints(run.values + start + i, codes);
      sums += codes;
    }
    total += sums;
    if (kPairSums ? biased : rows > kStrandRows<Form>) continue;
    sums = sum_strands(sums) * -kMiddleNibble;
    run.starts[start / kPiece][0] = sums[0], run.starts[start / kPiece][1] = sums[2];
  }
  for (int64_t i = 0; biased && i < count; i += sizeof(U))
    store_as(run.values + i, load_as<ByteVector>(run.values + i) + uint8_t(kActivationBias));
  run.scale = peak * (1.f / kLargest);
  run.offset = -reduce_sum(to_float(total));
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
  const float* scales = matrix.rotated() ? matrix.input_scales(packed) + inputs.begin : nullptr;
  if (matrix.slots) {
    const int32_t* order = matrix.order(packed);
    for (int64_t k = 0; k < width; ++k)
      spare[matrix.inputs + k] =
          uint32_t(order[k]) < matrix.inputs ? in[order[k]] * (scales ? scales[order[k]] : 1) : 0;
    in = spare + matrix.inputs, scales = nullptr;
  }
  matrix.visit([&](auto form) {
    using Form = decltype(form);
    auto* to = reinterpret_cast<typename Form::Run*>(block.runs) +
               inputs.begin / Form::kRun * block.rows + row;
    if constexpr (kIsCoarse<Form>)
      for (int64_t k = 0; k < width; k += Form::kRun, to += block.rows)
        quantize_coarse<Form>(in + k, scales ? scales + k : nullptr,
                              std::min<int64_t>(Form::kRun, width - k), block.rows, *to);
    else if constexpr (Form::kQuantized)
      quantize_row(in, width, Form::kOffsetUnit, to, block.rows);
    else
      for (int64_t k = 0; k < width; k += Form::kRun, to += block.rows)
        copy<Form>(in + k, std::min<int64_t>(Form::kRun, width - k), *to);
  });
}

}  // namespace cb
