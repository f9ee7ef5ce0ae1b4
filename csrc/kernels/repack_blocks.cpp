// Packs a band of rows into a BlockFormat, from its codes, tags and factors.
#include "kernels/band.h"

namespace cb {
namespace {

enum { kPacked, kCodes, kTags, kFactors, kTable, kOrder };

// Value i of a row goes to the row's place in the i-th run of kPanel values.
template <class T>
void spread(const char* values, int64_t count, char* to, int output) {
  for (int64_t i = 0; i < count; ++i)
    std::memcpy(to + (i * kPanel + output) * sizeof(T), values + i * sizeof(T), sizeof(T));
}

template <class Form>
void pack_row(const Op& op, int64_t runs, int64_t row, int output, char* panel) {
  using Tag = typename Form::Tag;
  using Factor = typename Form::Factor;
  constexpr int kTagsPerRun = Form::kGroups * Form::kTags;
  const auto* codes = reinterpret_cast<const uint8_t*>(op.tensors[kCodes].row(row));
  for (int i = 0; i < Form::kTableBytes; ++i)
    panel[i] = op.tensors[kTable].as<uint8_t>()[i % 16] + Form::kExcess;
  for (int64_t run = 0; run < runs; ++run) {
    uint32_t words[Form::kBits] = {};
    Form::interleave(codes + run * Form::kRun, words);
    spread<uint32_t>(reinterpret_cast<char*>(words), Form::kBits, panel + Form::codes_at(run),
                     output);
    spread<Tag>(op.tensors[kTags].row(row) + run * kTagsPerRun * sizeof(Tag), kTagsPerRun,
                panel + Form::tags_at(run), output);
    if (Form::kFactors && run % Form::kRuns == 0)
      spread<Factor>(
          op.tensors[kFactors].row(row) + run / Form::kRuns * Form::kFactors * sizeof(Factor),
          Form::kFactors, panel + Form::factors_at(run), output);
  }
}

void check(Op& op) {
  const Matrix matrix(op);
  matrix.check_packed(op, kPacked);
  op.require(matrix.in_blocks(), "this format is for pack or repack");
  const int64_t first = op.ints[3], rows = op.need(kCodes, "codes", only(Dtype::u8), 2).shape[0];
  op.require(first >= 0 && first <= matrix.outputs - rows, "the rows must lie within the matrix");
  const auto need_bytes = [&](int i, const char* name, int64_t width) {
    const Tensor& tensor = op.need_lines(i, name, only(Dtype::u8), 2);
    op.require(tensor.shape[0] == rows && tensor.width() >= width,
               "codes, tags and factors must cover each row");
  };
  matrix.visit([&](auto form) {
    using Form = decltype(form);
    if constexpr (kIsBlockFormat<Form>) {
      const int64_t runs = ceil_div(matrix.depth(), Form::kRun);
      need_bytes(kCodes, "codes", runs * Form::kRun);
      need_bytes(kTags, "tags", runs * Form::kGroups * Form::kTagBytes / kPanel);
      if (Form::kFactors)
        need_bytes(kFactors, "factors", ceil_div(runs, Form::kRuns) * Form::kFactorBytes / kPanel);
      op.require(op.tensors[kTable].present() == (Form::kTableBytes > 0),
                 "a table goes with a format that looks codes up");
    }
  });
  op.allow_vector(kTable, "table", only(Dtype::u8), 16);
  op.require(op.tensors[kOrder].present() == (matrix.slots > 0), "an order goes with slots");
  op.allow_vector(kOrder, "order", only(Dtype::i32), matrix.slots);
}

void run(const Op& op, Team& team) {
  const Matrix matrix(op);
  const Band band{op.tensors[kPacked].data, op.ints[3], op.tensors[kCodes].shape[0]};
  void (*pack)(const Op&, int64_t, int64_t, int, char*) = nullptr;
  matrix.visit([&](auto form) {
    if constexpr (kIsBlockFormat<decltype(form)>) pack = pack_row<decltype(form)>;
  });
  fill_band(matrix, band, op.tensors[kOrder], team, [&](int64_t row, int output, char* panel) {
    pack(op, ceil_div(matrix.depth(), Dot8::kBlock), row, output, panel);
  });
}

// After the matrix's ints: the band's first row. A row's codes, and the bytes of its tags and
// factors, come in the order of the slots. `order` names the input in each slot, or -1.
const Register repack_blocks({"repack_blocks", 1 << kPacked, 0, check, run, nullptr});

}  // namespace
}  // namespace cb
