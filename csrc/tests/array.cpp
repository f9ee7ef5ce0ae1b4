#include "tests/array.h"

#include <algorithm>
#include <cmath>

namespace cb::test {
namespace {

uint64_t random_state;

// A 16-bit float, by its definition.
struct Half {
  explicit Half(Dtype dtype)
      : fraction(dtype == Dtype::f16 ? 10 : 7), bias(dtype == Dtype::f16 ? 15 : 127) {}

  int infinity() const { return (2 * bias + 1) << fraction; }

  double decode(uint16_t bits) const {
    const int size = bits & 0x7fff, exponent = std::max(1, size >> fraction);
    double value = std::ldexp(size - ((exponent - 1) << fraction), exponent - bias - fraction);
    if (size >= infinity()) value = size == infinity() ? INFINITY : NAN;
    return bits >> 15 ? -value : value;
  }

  uint16_t encode(double value) const {
    if (std::isnan(value)) return 0x7fff;
    const double size = std::min(std::abs(value), 1e39);
    const int exponent = std::max(1 - bias, std::ilogb(size));
    const int steps = std::nearbyint(std::ldexp(size, fraction - exponent));
    const int sign = std::signbit(value) ? 0x8000 : 0;
    return sign | std::min(infinity(), ((exponent + bias - 1) << fraction) + steps);
  }

  int fraction, bias;
};

}  // namespace

Array::Array(Dtype type, const std::vector<int64_t>& sizes) {
  dtype = type;
  ndim = sizes.size();
  int64_t count = 1;
  for (int d = ndim - 1; d >= 0; count *= sizes[d--]) shape[d] = sizes[d], stride[d] = count;
  bytes_ = std::vector<char>(count * size_of(type), char(0xff));
  data = bytes_.data();
}

Array Array::of(Dtype type, const std::vector<double>& values) {
  Array array(type, {int64_t(values.size())});
  for (size_t i = 0; i < values.size(); ++i) array.set(i, values[i]);
  return array;
}

Array Array::random(Dtype type, const std::vector<int64_t>& sizes, double size) {
  Array array(type, sizes);
  for (int64_t i = 0, end = array.numel(); i < end; ++i) array.set(i, size * (2 * uniform() - 1));
  return array;
}

double Array::operator[](int64_t i) const {
  if (only(dtype) & kIndices) return index(i);
  return dtype == Dtype::f32 ? as<float>()[i] : Half(dtype).decode(as<uint16_t>()[i]);
}

void Array::set(int64_t i, double value) {
  if (dtype == Dtype::i32) {
    as<int32_t>()[i] = value;
  } else if (dtype == Dtype::i64) {
    as<int64_t>()[i] = value;
  } else if (dtype == Dtype::f32) {
    as<float>()[i] = value;
  } else {
    as<uint16_t>()[i] = Half(dtype).encode(value);
  }
}

void Array::fill(double value) {
  for (int64_t i = 0, end = numel(); i < end; ++i) set(i, value);
}

std::vector<double> Array::values() const {
  std::vector<double> all(numel());
  for (size_t i = 0; i < all.size(); ++i) all[i] = (*this)[i];
  return all;
}

double uniform() {
  random_state = random_state * 6364136223846793005u + 1442695040888963407u;
  return (random_state >> 40) * 0x1p-24;
}

void reseed() { random_state = 1; }

double rounding_error(Dtype dtype, double value) {
  if (dtype == Dtype::f16) return std::max(std::abs(value) * 0x1p-11, 0x1p-25);
  return std::abs(value) * (dtype == Dtype::bf16 ? 0x1p-8 : 0x1p-24);
}

}  // namespace cb::test
