// A line is a run along a tensor's last dimension. Kernels compute in float32, and these helpers
// let each of their tensors have any float dtype.
#pragma once

#include <algorithm>

#include "runtime/op.h"
#include "runtime/team.h"
#include "simd/simd.h"

namespace cb {

// Parts of a line start at multiples of this, so that no two share a cache line.
constexpr int64_t kLineGrain = 32;

// Calls body(T{}) with the element type of a float dtype.
template <class Body>
CB_INLINE void with_float_type(Dtype dtype, Body&& body) {
  if (dtype == Dtype::f32) return body(float{});
  if (dtype == Dtype::bf16) return body(BF16{});
  return body(F16{});
}

// to[i] = function(from[i]...), a vector at a time.
template <class Function, class To, class... From>
CB_INLINE void map(int64_t count, Function&& function, To* to, const From*... from) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) store(to + i, function(load(from + i)...));
  if (i < count) store_some(to + i, function(load_some(from + i, count - i)...), count - i);
}

// The sum of function(from[i]), in an order that depends only on `count`.
template <class Function>
CB_INLINE float sum(int64_t count, Function&& function, const float* from) {
  F sums[4] = {};
  int64_t i = 0;
  for (; i + 4 * kLanes <= count; i += 4 * kLanes) {
    CB_UNROLL
    for (int k = 0; k < 4; ++k) sums[k] += function(load(from + i + k * kLanes));
  }
  for (; i < count; i += kLanes)
    sums[0] += lane_numbers() < int(count - i) ? function(load_some(from + i, count - i)) : F{};
  return reduce_sum((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

inline constexpr auto same = [](F x) { return x; };

inline void widen_line(Dtype dtype, const char* line, int64_t count, float* to) {
  with_float_type(dtype, [&](auto type) {
    map(count, same, to, reinterpret_cast<const decltype(type)*>(line));
  });
}

// A contiguous line as floats: the line itself if it is float32, or else a copy in `spare`.
CB_INLINE const float* read_line(Dtype dtype, const char* line, int64_t count, float* spare) {
  if (dtype == Dtype::f32) return reinterpret_cast<const float*>(line);
  widen_line(dtype, line, count, spare);
  return spare;
}

// Where to compute a line that will then be passed to write_line.
CB_INLINE float* line_target(Dtype dtype, char* line, float* spare) {
  return dtype == Dtype::f32 ? reinterpret_cast<float*>(line) : spare;
}

inline void write_line(Dtype dtype, char* line, int64_t count, const float* values) {
  if (line == reinterpret_cast<const char*>(values)) return;
  with_float_type(
      dtype, [&](auto type) { map(count, same, reinterpret_cast<decltype(type)*>(line), values); });
}

// Lets an op whose first `count` tensors have one shape be cut along their second dimension.
inline void cut_second_dimension(Op& op, int count, int64_t grain = 1) {
  op.cut = {op.tensors[0].shape[1], grain};
  std::fill_n(op.cut.dims.begin(), count, 1);
}

// Calls body(lines) for each line in a part of the op's first N tensors, which agree in all
// dimensions but the last. With more than two, they are cut along the second. An absent tensor's
// line is null.
template <int N, class Body>
CB_INLINE void for_each_line(const Op& op, Part part, Body&& body) {
  const Tensor& first = op.tensors[0];
  if (first.numel() == 0) return;
  int64_t place[kMaxDims] = {part.rows.begin, part.places.begin};
  while (place[0] < part.rows.end) {
    char* lines[N];
    CB_UNROLL
    for (int t = 0; t < N; ++t) {
      int64_t offset = 0;
      for (int d = 0; d < first.ndim - 1; ++d) offset += place[d] * op.tensors[t].stride[d];
      lines[t] = op.tensors[t].at(offset);
    }
    body(lines);
    int d = first.ndim - 2;
    for (; ++place[d] == (d == 1 ? part.places.end : first.shape[d]) && d > 0; --d)
      place[d] = d == 1 ? part.places.begin : 0;
  }
}

// Whether two tensors can be walked together by for_each_line.
inline bool same_lines(const Tensor& a, const Tensor& b) {
  return a.ndim >= 2 && a.ndim == b.ndim && std::equal(a.shape, a.shape + a.ndim - 1, b.shape);
}

}  // namespace cb
