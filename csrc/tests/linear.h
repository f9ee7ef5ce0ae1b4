// A packed matrix in any weight format, and a check of its products.
#pragma once

#include <algorithm>
#include <cmath>

#include "tests/harness.h"

namespace cb::test {

enum Format { kF32, kBf16, kF16, kInt8, kInt4, kGrid8, kGrid4, kFloat8 };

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
inline void expect_product(const Linear& linear, const Array& x, double tolerance,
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

}  // namespace cb::test
