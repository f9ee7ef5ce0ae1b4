// Weights that arrive quantized, from published checkpoints and GGUF files.
#include <cmath>

#include "tests/linear.h"

namespace cb::test {
namespace {

double float8_value(int code) {
  const int exponent = code >> 3 & 15, mantissa = code & 7;
  const double size = exponent ? std::ldexp(8 + mantissa, exponent - 10) : std::ldexp(mantissa, -9);
  return code & 128 ? -size : size;
}

// Random codes, and the `values` that they stand for. Input k is in group group_of(k).
Quantized quantized_weights(Format format, int64_t outputs, int64_t inputs, int64_t groups,
                            const std::function<int64_t(int64_t)>& group_of,
                            std::vector<double>& values) {
  Quantized weight{Array(Dtype::u8, {outputs, inputs}), Array(Dtype::f32, {outputs, groups}),
                   Array(Dtype::u8, {outputs, groups})};
  const int levels = format == kGrid4 ? 16 : 256;
  for (int64_t i = 0; i < weight.codes.numel(); ++i) {
    const int64_t group = i / inputs * groups + group_of(i % inputs);
    const float scale = (group % 2 ? -1 : 1) * (1024 + group * 37 % 1024) * 0x1p-16f;
    const int zero = format == kFloat8 ? 0 : group * 85 % levels;
    int code = uniform() * levels;
    if (format == kFloat8 && (code & 127) == 127) --code;
    weight.codes.as<uint8_t>()[i] = code;
    weight.scales.set(group, scale);
    weight.zeros.as<uint8_t>()[group] = zero;
    values.push_back(scale * (format == kFloat8 ? float8_value(code) : code - zero));
  }
  return weight;
}

const Test repacked("quantized weights are repacked unchanged, and multiply right", [] {
  for (Format format : {kGrid8, kGrid4, kFloat8})
    for (int turn = 0; turn < 5; ++turn) {
      // In the last turn, three groups take turns, and each is sorted into 128 slots.
      const int shift = turn == 4 || format == kFloat8 ? 2 : turn, inputs = 301;
      const auto group_of = [&](int64_t k) { return turn == 4 ? k % 3 : k >> (5 + shift); };
      const int64_t groups = turn == 4 ? 3 : group_of(inputs - 1) + 1;
      std::vector<double> values, order(turn == 4 ? 384 : 0, -1);
      for (int k = 0; turn == 4 && k < inputs; ++k) order[k % 3 * 128 + k / 3] = k;
      const Linear linear(format, shift,
                          quantized_weights(format, 37, inputs, groups, group_of, values), order);
      describe("format, turn", {format, turn});
      expect(linear.unpacked() == values, "the values are the same");
      for (int rows : {1, 3 + turn, 34}) {
        Array x(Dtype::f32, {rows, inputs});
        for (int64_t i = 0; i < x.numel(); ++i) x.set(i, int(uniform() * 3) - 1);
        expect_product(linear, x, 2e-5);
      }
    }
});

enum class Tag { kHalf, kByte, kNibbles, kExponent, kFloat8 };

struct Blocks {
  int bits, group, zero;  // A zero of -1 stands for a table.
  Tag tag;
  bool minimum;
};

// The formats that follow kFloat8, in their order.
constexpr Blocks kBlocks[] = {
    {4, 32, 8, Tag::kHalf, false},    {4, 32, 0, Tag::kHalf, true},
    {5, 32, 16, Tag::kHalf, false},   {5, 32, 0, Tag::kHalf, true},
    {8, 32, 128, Tag::kHalf, false},  {2, 16, 0, Tag::kNibbles, true},
    {3, 16, 4, Tag::kByte, false},    {4, 32, 0, Tag::kByte, true},
    {5, 32, 0, Tag::kByte, true},     {6, 16, 32, Tag::kByte, false},
    {4, 32, -1, Tag::kHalf, false},   {4, 16, -1, Tag::kHalf, false},
    {4, 32, -1, Tag::kByte, false},   {4, 32, -1, Tag::kExponent, false},
    {4, 16, -1, Tag::kFloat8, false},
};

Tensor bytes_of(Tensor rows) {
  rows.shape[1] *= size_of(rows.dtype), rows.stride[0] *= size_of(rows.dtype);
  rows.dtype = Dtype::u8;
  return rows;
}

// Sets a random tag, and returns what it stands for. Of two nibbles, that is the lower.
double random_tag(Tag kind, Array& tags, int64_t i) {
  const int byte = uniform() * 256;
  if (kind == Tag::kHalf) return tags.set(i, (byte - 128) / 64.), tags[i];
  uint8_t& held = tags.as<uint8_t>()[i];
  if (kind == Tag::kExponent) return held = 124 + byte % 5, std::ldexp(1, held - 128);
  if (kind == Tag::kFloat8) return held = byte % 127, float8_value(held);
  return held = byte, kind == Tag::kByte ? int8_t(byte) : byte % 16;
}

const Test blocks("formats with narrow scales hold their values, and multiply right", [] {
  constexpr int64_t kOutputs = 35, kInputs = 320, kStored = 512;
  int format = kFloat8;
  for (const Blocks& form : kBlocks) {
    describe("format", {++format});
    const int pair = 1 + form.minimum, per_group = form.tag == Tag::kNibbles ? 1 : pair;
    const bool has_factors = form.tag != Tag::kHalf && form.tag != Tag::kExponent;
    Array codes(Dtype::u8, {kOutputs, kStored}), table(Dtype::u8, {16});
    Array tags(form.tag == Tag::kHalf ? Dtype::f16 : Dtype::u8,
               {kOutputs, kStored / form.group * per_group});
    Array factors(form.tag == Tag::kFloat8 ? Dtype::f32 : Dtype::f16,
                  {kOutputs, kStored / 256 * pair});
    for (int i = 0; i < 16; ++i) table.as<int8_t>()[i] = 17 * i - 128;
    for (int64_t i = 0; i < factors.numel(); ++i)
      factors.set(i, has_factors ? (1 + i % 7) / 8. : 1);
    std::vector<double> values;
    for (int64_t start = 0, tag = 0; start < codes.numel(); start += form.group) {
      const double scale = random_tag(form.tag, tags, tag++) * factors[start / 256 * pair];
      double minimum = 0;
      if (form.minimum)
        minimum =
            factors[start / 256 * pair + 1] *
            (per_group == 2 ? random_tag(form.tag, tags, tag++) : tags.as<uint8_t>()[tag - 1] / 16);
      for (int64_t i = start; i < start + form.group; ++i) {
        // The first row has the largest codes, whose sums must not saturate.
        const int code = codes.as<uint8_t>()[i] =
            (i < kStored ? 0.9999 : uniform()) * (1 << form.bits);
        const int steps = form.zero < 0 ? table.as<int8_t>()[code] : code - form.zero;
        if (i % kStored < kInputs) values.push_back(scale * steps - minimum);
      }
    }
    const Linear linear(
        format, kOutputs, kInputs,
        {codes, bytes_of(tags), bytes_of(factors), form.zero < 0 ? Tensor(table) : Tensor{}});
    expect(linear.unpacked() == values, "the values are the same");
    for (int rows : {1, 2, 5, 35}) {
      Array x(Dtype::f32, {rows, kInputs});
      for (int64_t i = 0; i < x.numel(); ++i)
        x.set(i, rows > 1 && i < kInputs ? 1 : int(uniform() * 3) - 1);
      expect_product(linear, x, 2e-5);
    }
  }
});

}  // namespace
}  // namespace cb::test
