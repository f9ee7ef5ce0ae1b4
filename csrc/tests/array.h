// Tensors that own their memory, read and written as doubles.
#pragma once

#include <vector>

#include "runtime/op.h"

namespace cb::test {

constexpr Dtype kFloatTypes[] = {Dtype::f32, Dtype::bf16, Dtype::f16};

// Dense, and allocated to the byte, so that AddressSanitizer sees any access beyond it.
class Array : public Tensor {
 public:
  // Every bit starts set: floats are NaN, and integers -1.
  Array(Dtype type, const std::vector<int64_t>& sizes);
  Array(Array&&) = default;

  static Array of(Dtype type, const std::vector<double>& values);
  // Uniform from -size to size.
  static Array random(Dtype type, const std::vector<int64_t>& sizes, double size = 1);

  double operator[](int64_t i) const;
  // Rounds to nearest even.
  void set(int64_t i, double value);
  void fill(double value);
  std::vector<double> values() const;
  bool same_bits(const Array& other) const { return bytes_ == other.bytes_; }

 private:
  std::vector<char> bytes_;
};

// From 0 up to 1. The sequence is the same on every machine.
double uniform();
void reseed();

// The most that storing a value near this one changes it.
double rounding_error(Dtype dtype, double value);

}  // namespace cb::test
