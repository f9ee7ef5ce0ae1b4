// Moves a band of an IntegerFormat between its panels and plain rows, which are the same on any
// CPU.
#include "kernels/band.h"

namespace cb {
namespace {

enum { kPacked, kCodes, kTags, kOutputScales, kInputScales };

void check(Op& op) {
  const Matrix matrix(op);
  matrix.check_packed(op, kPacked);
  op.require(matrix.equalized(), "this format has no portable codes");
  const Tensor& codes = op.need_lines(kCodes, "codes", only(Dtype::u8), 2);
  const int64_t first = op.ints[3], rows = codes.shape[0];
  op.require(codes.width() == matrix.inputs && first >= 0 && first <= matrix.outputs - rows,
             "codes must be [rows, inputs], and the rows must lie within the matrix");
  const Tensor& tags = op.need_lines(kTags, "tags", only(Dtype::i32), 2);
  op.require(tags.shape[0] == rows && tags.width() == matrix.groups(),
             "tags must be [rows, groups]");
  op.require(
      op.need_lines(kOutputScales, "output scales", only(Dtype::f32), 1).width() == rows &&
          op.need_lines(kInputScales, "input scales", only(Dtype::f32), 1).width() == matrix.inputs,
      "each output and each input needs a scale");
}

// Copies a field of a word in one direction or the other. A word that is written starts as zeros.
template <bool Inward, class T>
CB_INLINE void copy_field(uint32_t& word, int shift, int bits, T& plain) {
  const uint32_t mask = (1u << bits) - 1;
  if (Inward)
    word |= (plain & mask) << shift;
  else
    plain = word >> shift & mask;
}

template <bool Inward, class Form>
void copy_row(const Op& op, int64_t inputs, int64_t row, int output, char* panel) {
  auto* codes = reinterpret_cast<uint8_t*>(op.tensors[kCodes].row(row));
  auto* tags = reinterpret_cast<int32_t*>(op.tensors[kTags].row(row));
  float &held = reinterpret_cast<float*>(panel)[output],
        &plain = op.tensors[kOutputScales].as<float>()[row];
  (Inward ? held : plain) = Inward ? plain : held;
  auto* group = reinterpret_cast<typename Form::Group*>(panel + Form::kHeader);
  const int half = output / kLanes, lane = output % kLanes;
  for (int64_t start = 0; start < inputs; start += Form::kGroup, ++group) {
    copy_field<Inward>(group->tags[lane], 16 * half, 16, *tags++);
    for (int k = 0; k < std::min<int64_t>(Form::kGroup, inputs - start); ++k)
      copy_field<Inward>(group->codes[k / Form::kPerWord][half][lane],
                         Form::Dot::shift(k % Form::kPerWord), Form::kBits, codes[start + k]);
  }
}

template <bool Inward>
void run(const Op& op, Team& team) {
  const Matrix matrix(op);
  const Band band{op.tensors[kPacked].data, op.ints[3], op.tensors[kCodes].shape[0]};
  const Tensor& input_scales = op.tensors[kInputScales];
  matrix.visit([&](auto form) {
    if constexpr (form.kEqualized) {
      const auto copy = [&](int64_t row, int output, char* panel) {
        copy_row<Inward, decltype(form)>(op, matrix.inputs, row, output, panel);
      };
      if (Inward) return fill_band(matrix, band, input_scales, team, copy);
      if (team.thread() == 0)
        std::copy_n(matrix.input_scales(band.packed), matrix.inputs, input_scales.as<float>());
      for_each_row(matrix, band, team, copy);
    }
  });
}

// After the matrix's ints: the band's first row. A code is one byte, as the format holds it.
const Register import_codes({"import_codes", 1 << kPacked, 0, check, run<true>, nullptr});
const Register export_codes({"export_codes", 0b11110, 0, check, run<false>, nullptr});

}  // namespace
}  // namespace cb
