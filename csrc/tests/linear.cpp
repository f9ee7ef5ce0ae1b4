// Packing, embedding look-ups and matrix products, for weights that arrive as floats.
#include "tests/linear.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

namespace cb::test {
namespace {

constexpr Format kFormats[] = {kF32, kBf16, kF16, kInt8, kInt4};

Dtype source_type(Format format) { return format < kInt8 ? Dtype(format) : Dtype::bf16; }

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

const Test portable("portable codes leave and return unchanged", [] {
  for (Format format : {kInt8, kInt4}) {
    const Linear linear(format, Array::random(Dtype::f32, {37, 301}));
    expect(Linear(format, linear.exported()).unpacked() == linear.unpacked(),
           "the values are the same");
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
