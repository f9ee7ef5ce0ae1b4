// Packs weights that are already quantized, with their values unchanged.
#include "kernels/weights.h"

namespace cb {
namespace {

// One weight with all that it takes to read it, as an int64. kernels/coded.py makes them.
struct Coded {
  enum Kind { kAbsent, kFourBits, kEightBits, kFloat8 };

  uint64_t bits;
  uint32_t code() const { return bits & 0xff; }
  uint32_t zero() const { return bits >> 8 & 0xff; }
  Kind kind() const { return Kind(bits >> 16 & 0xff); }
  uint32_t scale() const { return bits >> 32; }
  uint64_t grid() const { return bits >> 8; }
};

enum { kHashes, kColumns };

void check_hash(Op& op) {
  const Tensor& coded = op.need_lines(kColumns, "the coded weight", only(Dtype::i64), 2);
  op.require(op.need_lines(kHashes, "hashes", only(Dtype::i64), 1).width() == coded.width(),
             "each input needs one hash");
}

// Inputs get equal hashes if they share a scale and a zero point in every output.
void run_hash(const Op& op, Team& team) {
  constexpr int64_t kInputs = 512;
  const Tensor& coded = op.tensors[kColumns];
  team.for_each(ceil_div(coded.width(), kInputs), [&](int64_t unit) {
    const int64_t first = unit * kInputs, count = std::min(kInputs, coded.width() - first);
    uint64_t* hashes = op.tensors[kHashes].as<uint64_t>() + first;
    std::fill_n(hashes, count, 0);
    for (int64_t row = 0; row < coded.shape[0]; ++row)
      for (int64_t k = 0; k < count; ++k) {
        const uint64_t mixed = hashes[k] ^ load_as<Coded>(coded.row(row) + (first + k) * 8).grid();
        hashes[k] = (mixed ^ mixed >> 32) * 0x9e3779b97f4a7c15;
      }
  });
}

// Sets one output's share of a group. Returns false if the format cannot hold such weights.
template <int Bits, class Dot>
bool pack_group(GridFormat<Bits, Dot> form, const Coded* weights, Coded any, int output,
                int64_t start, char* panel) {
  using Form = decltype(form);
  const uint32_t tag = ((any.scale() + 0x80) & ~0xffu) | any.zero();
  store_as(panel + form.tags_at(start / Form::kRun) + output * sizeof tag, tag);
  char* words = panel + form.codes_at(start / Form::kRun) + output * sizeof tag;
  for (int k = 0; k < form.group(); k += Form::kPerWord, words += kPanel * sizeof tag) {
    uint32_t word = 0;
    CB_UNROLL
    for (int i = 0; i < Form::kPerWord; ++i)
      word |= (Bits == 8 ? weights[k + i].code() ^ 128 : weights[k + i].code()) << Dot::shift(i);
    store_as(words, word);
  }
  return any.kind() <= (Bits == 8 ? Coded::kEightBits : Coded::kFourBits);
}

bool pack_group(Float8Format form, const Coded* weights, Coded any, int output, int64_t start,
                char* panel) {
  auto& group = reinterpret_cast<Float8Format::Group*>(panel)[start / form.group()];
  group.scales[output] = bit_cast<float>(any.scale()) * 256;
  for (int k = 0; k < form.group(); ++k) group.codes[k][output] = Float8(weights[k].code());
  return any.kind() == Coded::kFloat8 || any.kind() == Coded::kAbsent;
}

enum { kPacked, kWeight, kOrder };

void check(Op& op) {
  const Matrix matrix(op);
  matrix.check_packed(op, kPacked);
  op.require(matrix.repacked(), "this format is for pack");
  const Tensor& coded = op.need_lines(kWeight, "the coded weight", only(Dtype::i64), 2);
  op.require(coded.shape[0] == matrix.outputs && coded.width() == matrix.inputs,
             "the weight must be [outputs, inputs]");
  op.require(op.tensors[kOrder].present() == (matrix.slots > 0), "an order goes with slots");
  op.allow_vector(kOrder, "order", only(Dtype::i32), matrix.slots);
}

template <class Form>
bool pack_row(const Op& op, const Matrix& matrix, Form form, int64_t row, char* panel) {
  const Coded* line = reinterpret_cast<const Coded*>(op.tensors[kWeight].row(row));
  bool fits = true;
  for (int64_t start = 0; start < matrix.depth(); start += form.group()) {
    Coded weights[kLargestGroup], any{};
    bool found = false;
    for (int64_t k = start; k < start + form.group(); ++k) {
      const int64_t input = k < matrix.slots ? op.tensors[kOrder].as<int32_t>()[k] : k;
      const bool used = k < matrix.depth() && input >= 0 && input < matrix.inputs;
      weights[k - start] = used ? line[input] : Coded{};
      if (used && !found) any = line[input], found = true;
      fits &= !used || line[input].grid() == any.grid();
    }
    fits &= pack_group(form, weights, any, row % kPanel, start, panel);
  }
  return fits;
}

void run(const Op& op, Team& team) {
  const Matrix matrix(op);
  char* packed = op.tensors[kPacked].data;
  if (team.thread() == 0)
    std::copy_n(op.tensors[kOrder].as<int32_t>(), matrix.slots, matrix.order(packed));
  matrix.visit([&](auto form) {
    if constexpr (form.kRepacked)
      team.for_each(matrix.panels(), [&](int64_t p) {
        char* panel = packed + p * matrix.panel_bytes();
        std::memset(panel, 0, matrix.panel_bytes());
        for (int64_t row = p * kPanel; row < std::min((p + 1) * kPanel, matrix.outputs); ++row)
          if (!pack_row(op, matrix, form, row, panel))
            team.fail("repack: a group must share one scale and zero point, and fit the format");
      });
  });
}

const Register hash({"hash_inputs", 1 << kHashes, 0, check_hash, run_hash, nullptr});
// `order` names the input in each slot, or -1.
const Register repack({"repack", 1 << kPacked, 0, check, run, nullptr});

}  // namespace
}  // namespace cb
