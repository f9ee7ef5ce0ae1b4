// Moves a band of a RotatedFormat between its panels and plain rows, which are the same on any CPU.
#include "kernels/band.h"

namespace cb {
namespace {

enum { kPacked, kCodes, kTags, kScales, kInputScales, kOrder };

void check(Op& op) {
  const Matrix matrix(op);
  matrix.check_packed(op, kPacked);
  op.require(matrix.rotated(), "this format has no portable codes");
  const Tensor& codes = op.need_lines(kCodes, "codes", only(Dtype::u8), 2);
  const int64_t first = op.ints[3], rows = codes.shape[0], width = Int8::padded(matrix.depth());
  op.require(codes.width() == width && first >= 0 && first <= matrix.outputs - rows,
             "codes must be [rows, whole blocks], and the rows must lie within the matrix");
  const Tensor& scales = op.need_lines(kScales, "scales", only(Dtype::bf16), 2);
  op.require(scales.shape[0] == rows && scales.width() == matrix.groups(),
             "scales must be [rows, groups]");
  if (matrix.visit([](auto form) { return std::is_same_v<decltype(form), Int4>; }))
    op.require(same_lines(op.need_lines(kTags, "tags", only(Dtype::u8), 2), codes) &&
                   op.tensors[kTags].width() == width / 16,
               "tags must be [rows, strands]");
  op.require(
      op.need_lines(kInputScales, "input scales", only(Dtype::f32), 1).width() == matrix.inputs,
      "each input needs a scale");
  op.require(op.tensors[kOrder].present() == (matrix.slots > 0), "an order goes with slots");
  op.allow_vector(kOrder, "order", only(Dtype::i32), matrix.slots);
}

template <bool Inward, class Form>
void copy_row(const Op& op, int64_t row, int output, char* panel) {
  auto* codes = reinterpret_cast<uint8_t*>(op.tensors[kCodes].row(row));
  auto* scales = reinterpret_cast<BF16*>(op.tensors[kScales].row(row));
  const int64_t width = op.tensors[kCodes].width();
  for (int64_t start = 0; start < width; start += Form::kRun, ++scales) {
    char* group = panel + Form::stream_at(start / Form::kRun);
    // A word that is written starts as zeros.
    const auto copy = [&](typename Form::Field field, uint8_t& plain) {
      constexpr uint32_t kMask = (1u << Form::kBits) - 1;
      auto& word = *reinterpret_cast<uint32_t*>(group + field.word_at);
      if (Inward)
        word |= ((plain ^ Form::kBias) & kMask) << field.shift;
      else
        plain = (word >> field.shift & kMask) ^ Form::kBias;
    };
    BF16& held = reinterpret_cast<BF16*>(group)[output];
    (Inward ? held : *scales) = Inward ? *scales : held;
    const int count = std::min<int64_t>(Form::kRun, width - start);
    for (int k = 0; k < count; ++k) copy(Form::code_of(output, k), codes[start + k]);
    for (int strand = 0; Form::kBits == 4 && strand < count / 16; ++strand)
      copy(Form::tag_of(output, strand),
           reinterpret_cast<uint8_t*>(op.tensors[kTags].row(row))[start / 16 + strand]);
  }
}

template <bool Inward>
void run(const Op& op, Team& team) {
  const Matrix matrix(op);
  const Band band{op.tensors[kPacked].data, op.ints[3], op.tensors[kCodes].shape[0]};
  float *held = matrix.input_scales(band.packed), *plain = op.tensors[kInputScales].as<float>();
  if (team.thread() == 0) std::copy_n(Inward ? plain : held, matrix.inputs, Inward ? held : plain);
  matrix.visit([&](auto form) {
    if constexpr (form.kRotated) {
      const auto copy = [&](int64_t row, int output, char* panel) {
        copy_row<Inward, decltype(form)>(op, row, output, panel);
      };
      Inward ? fill_band(matrix, band, op.tensors[kOrder], team, copy)
             : for_each_row(matrix, band, team, copy);
    }
  });
}

// After the matrix's ints: the band's first row. A code or a tag is one byte. `order` names the
// input in each slot, or -1.
const Register import_codes({"import_codes", 1 << kPacked, 0, check, run<true>, nullptr});
const Register export_codes({"export_codes", 0b11110, 0, check, run<false>, nullptr});

}  // namespace
}  // namespace cb
