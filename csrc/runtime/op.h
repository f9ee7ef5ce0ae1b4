// What a kernel is given, and how it makes itself known.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#define CB_EXPORT __attribute__((visibility("default")))

namespace cb {

class Team;

// Mirrored by DTYPES in kernels/encoding.py.
enum class Dtype : int64_t { f32, bf16, f16, i32, i64, u8, f64, boolean };

constexpr int64_t size_of(Dtype dtype) {
  constexpr int64_t sizes[] = {4, 2, 2, 4, 8, 1, 8, 1};
  return sizes[static_cast<int>(dtype)];
}

// Sets of dtypes, for Op::need.
constexpr unsigned only(Dtype dtype) { return 1u << static_cast<int>(dtype); }
constexpr unsigned kFloats = only(Dtype::f32) | only(Dtype::bf16) | only(Dtype::f16);
constexpr unsigned kIndices = only(Dtype::i32) | only(Dtype::i64);

constexpr int kMaxDims = 6;
constexpr int kAnyDims = -1;

// Strides count elements. An optional tensor that was left out has no dimensions.
struct Tensor {
  char* data = nullptr;
  Dtype dtype = Dtype::f32;
  int ndim = 0;
  int64_t shape[kMaxDims] = {};
  int64_t stride[kMaxDims] = {};

  bool present() const { return ndim > 0; }
  int64_t width() const { return shape[ndim - 1]; }
  int64_t step() const { return stride[ndim - 1]; }
  char* at(int64_t offset) const { return data + offset * size_of(dtype); }
  char* row(int64_t i) const { return at(i * stride[0]); }

  template <class T>
  T* as() const {
    return reinterpret_cast<T*>(data);
  }

  // The value at an element offset of an int32 or int64 tensor.
  int64_t index(int64_t offset) const {
    return dtype == Dtype::i32 ? as<int32_t>()[offset] : as<int64_t>()[offset];
  }

  int64_t numel() const {
    int64_t count = 1;
    for (int d = 0; d < ndim; ++d) count *= shape[d];
    return count;
  }

  bool same_shape(const Tensor& other) const {
    bool same = ndim == other.ndim;
    for (int d = 0; same && d < ndim; ++d) same = shape[d] == other.shape[d];
    return same;
  }

  // Whether the dimensions from `first` on form one gapless run.
  bool dense(int first = 0) const {
    int64_t expected = 1;
    for (int d = ndim - 1; d >= first; expected *= shape[d--])
      if (shape[d] > 1 && stride[d] != expected) return numel() == 0;
    return true;
  }
};

struct Op;

// A kernel has `run` or `run_rows`, never both.
struct Kernel {
  const char* name;
  // Bit i is set if tensor i is written.
  int64_t writes;
  // For `run_rows`: how many leading tensors are touched only at the rows asked for.
  int64_t row_tensors;
  // Rejects every shape, stride and dtype that would be unsafe. Indices held in tensors may be
  // computed by an earlier op, so the kernel tests those as it runs and calls Team::fail.
  void (*check)(Op&);
  // Called by every thread of the team, between two barriers.
  void (*run)(const Op&, Team&);
  // Computes rows [begin, end) of dimension 0. The runtime shares the rows out, and takes a few at
  // a time through a whole chain of such kernels, which fuses them.
  void (*run_rows)(const Op&, Team&, int64_t begin, int64_t end);
};

struct CB_EXPORT Op {
  const Kernel* kernel = nullptr;
  bool chained = false;  // Needs no barrier after the row kernel before it.
  std::array<Tensor, 12> tensors;
  std::array<int64_t, 8> ints = {};
  std::array<double, 4> floats = {};
  int64_t shared_bytes = 0;  // Set by `check`: how much of Team::shared the kernel may use.

  // These throw std::invalid_argument, so they are for `check` only.
  void require(bool holds, const char* rule) const;
  const Tensor& need(int i, const char* name, unsigned dtypes, int ndim) const;
  // As `need`, and the last dimension is contiguous.
  const Tensor& need_lines(int i, const char* name, unsigned dtypes, int ndim) const;
  // Tensor i is absent, or a contiguous vector of `length` elements.
  void allow_vector(int i, const char* name, unsigned dtypes, int64_t length) const;
};

// A static instance adds a kernel to the variant that is being loaded.
struct CB_EXPORT Register {
  explicit Register(const Kernel& kernel);
};

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

}  // namespace cb
