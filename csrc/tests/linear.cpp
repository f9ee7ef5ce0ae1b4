// Packing, embedding look-ups and matrix products, in every weight format.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "tests/harness.h"

namespace cb::test {
namespace {

enum Format { kF32, kBf16, kF16, kInt8, kInt4, kGrid8, kGrid4, kFloat8 };
constexpr Format kFormats[] = {kF32, kBf16, kF16, kInt8, kInt4};

Dtype source_type(Format format) { return format < kInt8 ? Dtype(format) : Dtype::bf16; }

struct Quantized {
  Array codes, scales, zeros;
};

struct Portable {
  Portable(int64_t outputs, int64_t inputs)
      : codes(Dtype::u8, {outputs, round_up(inputs, 64)}),
        tags(Dtype::u8, {outputs, round_up(inputs, 64) / 16}),
        scales(Dtype::bf16, {outputs, ceil_div(inputs, 256)}),
        by_input(Dtype::f32, {inputs}) {}

  Array codes, tags, scales, by_input;
};

class Linear {
 public:
  Linear(Format format, const Array& weight)
      : outputs(weight.shape[0]),
        inputs(weight.width()),
        ints_{format, outputs, inputs},
        packed_(Dtype::u8, {size(0)}) {
    run(op("pack", {packed_, weight}, ints_));
  }

  Linear(Format format, const Portable& plain)
      : Linear(plain.codes.shape[0], plain.by_input.width(),
               {format, plain.codes.shape[0], plain.by_input.width()}) {
    run(op("import_codes", {packed_, plain.codes, plain.tags, plain.scales, plain.by_input},
           ints_));
  }

  // Repacks in two bands. `order` has the input of each slot, or is empty.
  Linear(Format format, int shift, const Quantized& weight, const std::vector<double>& order)
      : outputs(weight.codes.shape[0]),
        inputs(weight.codes.width()),
        ints_{format | shift << 8 | int64_t(order.size()) << 16, outputs, inputs},
        packed_(Dtype::u8, {size(0)}) {
    const Array slots = Array::of(Dtype::i32, order);
    for (auto [first, end] : {std::pair<int64_t, int64_t>{0, 5}, {5, outputs}}) {
      std::vector<Tensor> tensors{packed_};
      for (Tensor band : {Tensor(weight.codes), Tensor(weight.scales), Tensor(weight.zeros)}) {
        band.data = band.row(first), band.shape[0] = end - first;
        tensors.push_back(band);
      }
      if (!order.empty()) tensors.push_back(slots);
      run(op("repack", tensors, {ints_[0], outputs, inputs, first}));
    }
  }

  // Of a BlockFormat, from its codes, tags, factors and table.
  Linear(int format, int64_t outputs, int64_t inputs, std::vector<Tensor> parts)
      : outputs(outputs),
        inputs(inputs),
        ints_{format, outputs, inputs},
        packed_(Dtype::u8, {size(0)}) {
    parts.insert(parts.begin(), packed_);
    run(op("repack_blocks", parts, ints_));
  }

  Portable exported() const {
    Portable plain(outputs, inputs);
    run(op("export_codes", {packed_, plain.codes, plain.tags, plain.scales, plain.by_input},
           ints_));
    return plain;
  }

  // The weights as they are held.
  std::vector<double> unpacked() const {
    Array ids(Dtype::i64, {outputs}), rows(Dtype::f32, {outputs, inputs});
    for (int64_t i = 0; i < outputs; ++i) ids.set(i, i);
    run(look_up(rows, ids));
    return rows.values();
  }

  Op look_up(const Array& out, const Array& ids) const {
    return op("embedding", {out, ids, packed_}, ints_);
  }

  Array times(const Tensor& x, const Tensor& bias = {}, Dtype type = Dtype::f32) const {
    Array prepared(Dtype::u8, {x.shape[0], size(1)}), out(type, {x.shape[0], outputs});
    run({op("prepare", {x, prepared, packed_}, ints_),
         op("matmul", {out, prepared, packed_, bias}, ints_)});
    return out;
  }

  // Of x's RMS norm, whose division is left to the product.
  Array times_norm(const Array& x, const Array& weight, double epsilon) const {
    const int64_t rows = x.shape[0];
    Array weighed(Dtype::f32, {rows, inputs}), squares(Dtype::f32, {rows, inputs / 64});
    Array prepared(Dtype::u8, {rows, size(1)}), out(Dtype::f32, {rows, outputs});
    run({op("deferred_rms_norm", {weighed, x, squares, weight}),
         op("prepare", {weighed, prepared, packed_}, ints_),
         op("matmul", {out, prepared, packed_, {}, squares}, ints_, {epsilon})});
    return out;
  }

  // Of x [rows, choices, inputs], with this matrix second in a stack whose first must not be read.
  Array chosen_times(const Array& x) const {
    const int64_t bytes = size(0);
    Array stack(Dtype::u8, {2, (bytes + 127) / 128 * 128}),
        ids(Dtype::i32, {x.shape[0], x.shape[1]});
    Array out(Dtype::f32, {x.shape[0], x.shape[1], outputs});
    std::copy_n(packed_.data, bytes, stack.row(1));
    stack.shape[1] = bytes;
    ids.fill(1);
    run(op("grouped_matmul", {out, x, ids, stack, {}}, ints_));
    return out;
  }

  const int64_t outputs, inputs;

 private:
  Linear(int64_t outputs, int64_t inputs, const std::vector<int64_t>& ints)
      : outputs(outputs), inputs(inputs), ints_(ints), packed_(Dtype::u8, {size(0)}) {}

  int64_t size(int which) const {
    Array sizes(Dtype::i64, {1, 2});
    run(op("packed_sizes", {sizes}, ints_));
    return sizes[which];
  }

  std::vector<int64_t> ints_;
  Array packed_;
};

// `tolerance` is a share of the root of the sum of the squared terms: how random errors add up.
void expect_product(const Linear& linear, const Array& x, double tolerance,
                    const Array* bias = nullptr, Dtype type = Dtype::f32) {
  const Array out = linear.times(x, bias ? Tensor(*bias) : Tensor{}, type);
  const std::vector<double> w = linear.unpacked(), a = x.values();
  for (int64_t i = 0; i < out.numel(); ++i) {
    const double* row = &a[i / linear.outputs * linear.inputs];
    const double* column = &w[i % linear.outputs * linear.inputs];
    double sum = bias ? (*bias)[i % linear.outputs] : 0, squares = 0;
    for (int64_t k = 0; k < linear.inputs; ++k) {
      const double term = row[k] * column[k];
      sum += term, squares += term * term;
    }
    expect_element(out, i, sum, tolerance * std::sqrt(squares));
  }
}

// Values that no variant's rounding changes: 0 or plus or minus one size for each 64 inputs.
Array exact_activations(Dtype type, int64_t rows, int64_t inputs) {
  Array x(type, {rows, inputs});
  for (int64_t i = 0; i < rows * inputs; ++i)
    x.set(i, (int(uniform() * 3) - 1) * (1 + (i / inputs + i % inputs / 64) % 5 * 0.75));
  return x;
}

// Rotated activations are rounded to about 7 bits.
double tolerance_of(Format format, double for_floats) {
  return format == kInt8 || format == kInt4 ? 5e-2 : for_floats;
}

// By the definition of a Hadamard matrix, for whole groups.
std::vector<double> rotated(const std::vector<double>& x) {
  std::vector<double> turned(x.size());
  for (size_t i = 0; i < x.size(); ++i)
    for (size_t k = 0; k < 256; ++k)
      turned[i] += x[i / 256 * 256 + k] * (__builtin_parity(i & k) ? -1. / 16 : 1. / 16);
  return turned;
}

const Test packing("packed weights are exact, or as near as their bits allow", [] {
  for (Format format : kFormats) {
    describe("format", {format});
    const Array weight = Array::random(source_type(format), {37, 301});
    const std::vector<double> held = Linear(format, weight).unpacked();
    const double noise = format == kInt4 ? 0.05 : format == kInt8 ? 0.006 : 0;
    double squares = 0;
    for (size_t i = 0; i < held.size(); ++i) {
      expect_near(held[i], weight[i], 5 * noise, i);
      squares += std::pow(held[i] - weight[i], 2);
    }
    expect(squares / held.size() <= noise * noise, "the error is small on the whole");
  }
});

const Test tiles("products are right for every height of tile", [] {
  for (Format format : kFormats) {
    const Linear linear(format, Array::random(source_type(format), {35, 69}));
    for (int rows : {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 33, 55, 101}) {
      describe("format, rows", {format, rows});
      expect_product(linear, exact_activations(Dtype::f32, rows, linear.inputs),
                     tolerance_of(format, 2e-5));
    }
  }
});

const Test shapes("products are right for wide, deep and tiny weights, with a bias", [] {
  const int64_t cases[][3] = {{1, 545, 33}, {2, 545, 7},  {3, 300, 9}, {19, 290, 8},
                              {1, 9, 833},  {35, 5, 545}, {2, 1, 1}};
  int turn = 0;
  for (Format format : kFormats)
    for (const auto& [rows, outputs, inputs] : cases) {
      describe("format, rows, outputs, inputs", {format, rows, outputs, inputs});
      const Dtype type = kFloatTypes[turn++ % 3];
      const Array bias = Array::random(type, {outputs});
      Array x = exact_activations(type, rows, inputs);
      // One thread takes the most panels at a time.
      with_threads(1, [&] {
        const Linear linear(format, Array::random(source_type(format), {outputs, inputs}));
        expect_product(linear, x, tolerance_of(format, 1e-4), &bias, type);
      });
    }
});

const Test rounding("activations are rounded no more than the format allows", [] {
  // Only bfloat16 weights may have their activations rounded to bfloat16.
  constexpr double kTolerances[] = {1e-5, 1e-2, 1e-5, 5e-2, 5e-2};
  for (Format format : kFormats)
    for (int rows : {1, 34}) {
      describe("format, rows", {format, rows});
      const Linear linear(format, Array::random(source_type(format), {20, 160}));
      expect_product(linear, Array::random(Dtype::f32, {rows, 160}), kTolerances[format]);
    }
});

// Rotates to `line`, scaled by 1 to 5 and with either sign from row to row.
Array rows_that_rotate_to(const std::vector<double>& line, int64_t rows) {
  const std::vector<double> plain = rotated(line);
  Array x(Dtype::f32, {rows, int64_t(line.size())});
  for (int64_t i = 0, width = x.width(); i < x.numel(); ++i)
    x.set(i, plain[i % width] * (1 + i / width % 5) * (i / width % 2 ? -1 : 1));
  return x;
}

const Test extremes("the largest integer sums do not overflow", [] {
  // Each repeats, once it is rotated: whole strands, pairs, opposite pairs, and lone values.
  const std::vector<double> patterns[] = {{1},
                                          {1, 1, 0, 0},
                                          {1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0,
                                           0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0},
                                          {1, -1},
                                          {1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0}};
  constexpr int64_t kOutputs = 256, kInputs = 256;
  for (const std::vector<double>& pattern : patterns) {
    std::vector<double> line;
    for (int k = 0; k < kInputs; ++k) line.push_back(pattern[k % pattern.size()]);
    double squares = 0;
    for (int k = 0; k < 32; k += 4) squares += line[k] * line[k] + line[k + 1] * line[k + 1];
    for (Format format : {kInt8, kInt4}) {
      // The largest codes that the format allows, of either sign.
      const int byte = std::min<int>(181 / std::sqrt(squares), line[1] > 0 ? 64 : 127);
      Portable plain(kOutputs, kInputs);
      plain.scales.fill(1), plain.by_input.fill(1);
      for (int64_t i = 0; i < plain.codes.numel(); ++i) {
        const double value = line[i % kInputs] * (i / kInputs % 2 ? -1 : 1);
        plain.codes.as<uint8_t>()[i] = format == kInt8 ? int(value * byte)
                                       : value > 0     ? 15
                                       : value < 0     ? 0
                                                       : 8;
        plain.tags.as<uint8_t>()[i / 16] = i / kInputs % 4 < 2 ? 7 : 15;
      }
      const Linear linear(format, plain);
      const std::vector<double> w = linear.unpacked();
      for (int rows : {2, 9}) {
        describe("pattern, format, rows", {&pattern - patterns, format, rows});
        const Array x = rows_that_rotate_to(line, rows);
        const std::vector<double> a = x.values();
        with_threads(1, [&] {
          const Array out = linear.times(x);
          for (int64_t i = 0; i < out.numel(); ++i) {
            const double* row = &a[i / kOutputs * kInputs];
            const double sum =
                std::inner_product(row, row + kInputs, &w[i % kOutputs * kInputs], 0.);
            expect_element(out, i, sum, 0.01 * std::abs(sum));
          }
        });
      }
    }
  }
});

const Test bounded("quantizing to 8 bits bounds every strand and pair", [] {
  // A lone weight rotates to equal sizes.
  Array weight = Array::random(Dtype::f32, {24, 320});
  for (int64_t i = 0; i < 16 * 320; ++i)
    if (i % 320 != i / 320) weight.set(i, weight[i] * 1e-3);
  const Portable plain = Linear(kInt8, weight).exported();
  for (const int8_t* piece = plain.codes.as<int8_t>(); piece < plain.codes.as<int8_t>() + 24 * 320;
       piece += 32)
    for (int strand : {0, 2}) {
      int squares = 0;
      for (int k = strand; k < 32; k += 4) {
        squares += piece[k] * piece[k] + piece[k + 1] * piece[k + 1];
        expect(std::abs(piece[k] + piece[k + 1]) <= 128, "a pair is in range");
      }
      expect(squares <= 181 * 181, "a strand is in range");
    }
});

const Test heights("a row's product has the same bits in every tile", [] {
  for (Format format : {kInt8, kInt4}) {
    const Linear linear(format, Array::random(Dtype::f32, {130, 330}));
    const Array x = Array::random(Dtype::f32, {50, 330}), all = linear.times(x);
    for (int rows : {1, 2, 3, 4, 5, 8, 17, 33}) {
      describe("format, rows", {format, rows});
      Tensor some = x;
      some.shape[0] = rows;
      with_threads(1, [&] {
        expect(!std::memcmp(linear.times(some).data, all.data, rows * 130 * sizeof(float)),
               "the bits are the same");
      });
    }
  }
});

const Test not_finite("NaN in one row reaches all of that row and no other", [] {
  for (Format format : kFormats) {
    describe("format", {format});
    Array x = Array::random(Dtype::f32, {35, 41});
    x.set(2 * 41, NAN);
    const Array out = Linear(format, Array::random(source_type(format), {9, 41})).times(x);
    for (int64_t i = 0; i < out.numel(); ++i)
      expect(std::isnan(out[i]) == (i / 9 == 2), "exactly the row with NaN is NaN");
  }
});

const Test threads("products do not depend on the number of threads", [] {
  for (Format format : kFormats) {
    const Array weight = Array::random(source_type(format), {330, 40});
    const Array x = Array::random(Dtype::f32, {18, 40});
    const Array usual = Linear(format, weight).times(x);
    for (int count : {1, 37}) {
      describe("format, threads", {format, count});
      with_threads(count, [&] {
        expect(Linear(format, weight).times(x).same_bits(usual), "the bits are the same");
      });
    }
  }
});

const Test deferred("a product finishes a deferred norm, on any number of threads", [] {
  constexpr int64_t kInputs = 576, kOutputs = 21;
  for (Format format : {kBf16, kInt4})
    for (int64_t rows : {1, 50}) {
      describe("format, rows", {format, rows});
      const Linear linear(format, Array::random(source_type(format), {kOutputs, kInputs}));
      const Array x = exact_activations(Dtype::bf16, rows, kInputs), plain = linear.times(x);
      Array weight(Dtype::f16, {kInputs});
      weight.fill(-2);
      const Array out = linear.times_norm(x, weight, 0.5);
      for (int64_t row = 0; row < rows; ++row) {
        double square = 0;
        for (int64_t k = 0; k < kInputs; ++k) square += std::pow(x[row * kInputs + k], 2) / kInputs;
        for (int64_t i = row * kOutputs; i < (row + 1) * kOutputs; ++i)
          expect_element(out, i, -2 * plain[i] / std::sqrt(square + 0.5), 1e-4);
      }
      with_threads(11, [&] {
        expect(linear.times_norm(x, weight, 0.5).same_bits(out), "the bits are the same");
      });
    }
});

const Test grouped("a product with a chosen matrix equals the plain one", [] {
  for (Format format : kFormats)
    for (int64_t rows : {1, 19}) {
      describe("format, rows", {format, rows});
      const Linear linear(format, Array::random(source_type(format), {70, 69}));
      const Array x = Array::random(Dtype::f32, {rows, 2, 69});
      Array flat(Dtype::f32, {2 * rows, 69});
      for (int64_t i = 0; i < x.numel(); ++i) flat.set(i, x[i]);
      expect(linear.chosen_times(x).same_bits(linear.times(flat)), "the bits are the same");
    }
});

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

const Test portable("portable codes leave and return unchanged", [] {
  for (Format format : {kInt8, kInt4}) {
    const Linear linear(format, Array::random(Dtype::f32, {37, 301}));
    expect(Linear(format, linear.exported()).unpacked() == linear.unpacked(),
           "the values are the same");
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

const Test bad_ids("an id outside a packed table is rejected", [] {
  const Linear linear(kBf16, Array::random(Dtype::bf16, {5, 8}));
  const Array out(Dtype::f32, {1, 8});
  for (double id : {-1, 5})
    expect_rejected(linear.look_up(out, Array::of(Dtype::i32, {id})), "outside the table");
});

}  // namespace
}  // namespace cb::test
