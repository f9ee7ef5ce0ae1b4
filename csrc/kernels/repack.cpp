// Packs weights that are already quantized, with their values unchanged. Each call takes a band of
// rows, so that the caller never holds more than that unpacked.
#include "kernels/band.h"

namespace cb {
namespace {

// The codes of one output that share a scale and a zero point.
struct Block {
  const uint8_t* codes;
  float scale;
  uint8_t zero;
};

// `start` is the block's first slot. Returns false if a code is too large for the format.
template <int Bits, class Dot>
bool pack_block(GridFormat<Bits, Dot> form, Block block, int output, int64_t start, char* panel) {
  using Form = decltype(form);
  const uint32_t tag = ((bit_cast<uint32_t>(block.scale) + 0x80) & ~0xffu) | block.zero;
  store_as(panel + form.tags_at(start / Form::kRun) + output * sizeof tag, tag);
  char* words = panel + form.codes_at(start / Form::kRun) + output * sizeof tag;
  uint32_t all_bits = 0;
  for (int k = 0; k < form.group(); k += Form::kPerWord, words += kPanel * sizeof tag) {
    uint32_t word = 0;
    CB_UNROLL
    for (int i = 0; i < Form::kPerWord; ++i) {
      const uint32_t code = block.codes[k + i];
      all_bits |= code;
      word |= (Bits == 8 ? code ^ 128 : code) << Dot::shift(i);
    }
    store_as(words, word);
  }
  return all_bits >> Bits == 0;
}

bool pack_block(Float8Format form, Block block, int output, int64_t start, char* panel) {
  auto& group = reinterpret_cast<Float8Format::Group*>(panel)[start / form.group()];
  group.scales[output] = block.scale * 256;
  for (int k = 0; k < form.group(); ++k) group.codes[k][output] = Float8(block.codes[k]);
  return true;
}

enum { kPacked, kCodes, kScales, kZeros, kOrder };

void check(Op& op) {
  const Matrix matrix(op);
  matrix.check_packed(op, kPacked);
  op.require(matrix.repacked() && !matrix.in_blocks(), "this format is for pack or repack_blocks");
  const Tensor& codes = op.need_lines(kCodes, "codes", only(Dtype::u8), 2);
  const int64_t first = op.ints[3], rows = codes.shape[0];
  op.require(codes.width() == matrix.inputs && first >= 0 && first <= matrix.outputs - rows,
             "codes must be [rows, inputs], and the rows must lie within the matrix");
  const Tensor& scales = op.need_lines(kScales, "scales", only(Dtype::f32), 2);
  op.require(scales.shape[0] == rows && scales.width() == matrix.groups() &&
                 op.need_lines(kZeros, "zeros", only(Dtype::u8), 2).same_shape(scales),
             "scales and zeros must be [rows, groups]");
  op.require(op.tensors[kOrder].present() == (matrix.slots > 0), "an order goes with slots");
  op.allow_vector(kOrder, "order", only(Dtype::i32), matrix.slots);
}

// Packs one row of the band as one output of `panel`.
template <class Form>
bool pack_row(const Op& op, const Matrix& matrix, Form form, int64_t row, int output, char* panel) {
  const auto* codes = reinterpret_cast<const uint8_t*>(op.tensors[kCodes].row(row));
  const auto* scales = reinterpret_cast<const float*>(op.tensors[kScales].row(row));
  const auto* zeros = reinterpret_cast<const uint8_t*>(op.tensors[kZeros].row(row));
  bool fits = true;
  for (int64_t start = 0; start < matrix.depth(); start += form.group()) {
    uint8_t sorted[kLargestGroup];
    for (int64_t k = start; k < start + form.group(); ++k) {
      const int64_t input = k < matrix.slots ? op.tensors[kOrder].as<int32_t>()[k] : k;
      const bool used = k < matrix.depth() && input >= 0 && input < matrix.inputs;
      sorted[k - start] = used ? codes[input] : 0;
    }
    fits &= pack_block(form, {sorted, *scales++, *zeros++}, output, start, panel);
  }
  return fits;
}

void run(const Op& op, Team& team) {
  const Matrix matrix(op);
  const Band band{op.tensors[kPacked].data, op.ints[3], op.tensors[kCodes].shape[0]};
  matrix.visit([&](auto form) {
    if constexpr (form.kRepacked && !kIsBlockFormat<decltype(form)>)
      fill_band(matrix, band, op.tensors[kOrder], team, [&](int64_t row, int output, char* panel) {
        if (!pack_row(op, matrix, form, row, output, panel))
          team.fail("repack: a code is too large for the format");
      });
  });
}

// After the matrix's ints: the band's first row. `order` names the input in each slot, or -1.
// Groups count slots, if there are any.
const Register repack({"repack", 1 << kPacked, 0, check, run, nullptr});

}  // namespace
}  // namespace cb
