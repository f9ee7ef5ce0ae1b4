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

struct Range {
  int64_t begin, end;

  int64_t size() const { return end - begin; }
  // One of `count` nearly equal shares.
  Range share(int64_t index, int64_t count) const {
    return {begin + size() * index / count, begin + size() * (index + 1) / count};
  }
};

struct Bytes {
  const char* data = nullptr;
  int64_t size = 0;
};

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

  // Of the dimensions from `first` on.
  int64_t numel(int first = 0) const {
    int64_t count = 1;
    for (int d = first; d < ndim; ++d) count *= shape[d];
    return count;
  }

  bool same_shape(const Tensor& other) const {
    bool same = ndim == other.ndim;
    for (int d = 0; same && d < ndim; ++d) same = shape[d] == other.shape[d];
    return same;
  }

  // From its first byte to its last.
  Bytes extent() const {
    int64_t last = 0;
    for (int d = 0; d < ndim; ++d) last += (shape[d] - 1) * stride[d];
    return {data, present() && numel() ? (last + 1) * size_of(dtype) : 0};
  }

  // Whether the dimensions from `first` on form one gapless run.
  bool dense(int first = 0) const {
    int64_t expected = 1;
    for (int d = ndim - 1; d >= first; expected *= shape[d--])
      if (shape[d] > 1 && stride[d] != expected) return numel() == 0;
    return true;
  }
};

// What a row kernel is to compute: some rows of dimension 0, and of each some places of its Cut.
struct Part {
  Range rows, places;
};

// How the work on one row can be divided, with the same bits.
struct Cut {
  int64_t places = 1;
  int64_t grain = 1;  // A part starts at a multiple of this.
  // How many elements of each row tensor's row make a place, or 0 if a part touches all of them.
  // In a longer row, the places start again after the last.
  std::array<int64_t, 4> spans = {};

  // Those that some places cover, in a row of `size` elements.
  Range elements(int tensor, Range some, int64_t size) const {
    return spans[tensor] ? Range{some.begin * spans[tensor], some.end * spans[tensor]}
                         : Range{0, size};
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
  // Called by every thread of the team.
  void (*run)(const Op&, Team&);
  // The runtime shares the parts out, and takes each through a whole chain of such kernels, which
  // fuses them. No part may write what another part of the op touches.
  void (*run_rows)(const Op&, Team&, Part);
  // The weights that a thread will read first. It fetches them while it waits for the others.
  Bytes (*first_reads)(const Op&, const Team&) = nullptr;
  // What the data in its tensors adds to Op::nanoseconds.
  int64_t (*more_nanoseconds)(const Op&) = nullptr;
};

struct CB_EXPORT Op {
  static constexpr int64_t kUnknownTime = int64_t{1} << 40;

  const Kernel* kernel = nullptr;
  // A row kernel needs no barrier after the row kernel before it, and a team kernel is independent
  // of the team kernels before it.
  bool chained = false;
  int threads = 1;  // The most that will run it.

  // `check` may set these.
  bool announces = false;              // It tells Team::wrote of every byte of its first tensor.
  int64_t shared_bytes = 0;            // For Team::shared.
  int64_t counters = 0;                // For Team::completes.
  int64_t nanoseconds = kUnknownTime;  // Roughly what it takes one core.
  Cut cut;

  int64_t first_shared_byte = 0, first_counter = 0;  // The ops of a phase each have their own.
  std::array<int64_t, 8> ints = {};
  std::array<double, 4> floats = {};
  std::array<Tensor, 12> tensors;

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
