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

// Lets an op be cut along the second dimension, which its first `count` tensors share.
inline void cut_second_dimension(Op& op, int count, int64_t grain = 1) {
  op.cut = {op.tensors[0].shape[1], grain};
  for (int t = 0; t < count; ++t) op.cut.spans[t] = op.tensors[t].numel(2);
}

// Calls body(lines, columns) for each line in a part of the op's first N tensors, which agree in
// all dimensions but the last. The columns are the first tensor's. An absent tensor's line is null.
template <int N, class Body>
CB_INLINE void for_each_line(const Op& op, Part part, Body&& body) {
  const Tensor& first = op.tensors[0];
  if (first.numel() == 0) return;
  const Range elements = op.cut.elements(0, part.places, first.numel(1));
  const int64_t width = first.width(), first_line = elements.begin ? elements.begin / width : 0;
  std::array<int64_t, kMaxDims> first_place = {};
  for (int64_t rest = first_line, d = first.ndim - 2; rest > 0; rest /= first.shape[d--])
    first_place[d] = rest % first.shape[d];
  for (first_place[0] = part.rows.begin; first_place[0] < part.rows.end; ++first_place[0]) {
    std::array place = first_place;
    for (int64_t start = first_line * width; start < elements.end; start += width) {
      char* lines[N];
      CB_UNROLL
      for (int t = 0; t < N; ++t) {
        int64_t offset = 0;
        for (int d = 0; d < first.ndim - 1; ++d) offset += place[d] * op.tensors[t].stride[d];
        lines[t] = op.tensors[t].at(offset);
      }
      body(lines, Range{std::max<int64_t>(0, elements.begin - start),
                        std::min(width, elements.end - start)});
      for (int d = first.ndim - 2; d > 0 && ++place[d] == first.shape[d]; --d) place[d] = 0;
    }
  }
}

// Whether two tensors can be walked together by for_each_line.
inline bool same_lines(const Tensor& a, const Tensor& b) {
  return a.ndim >= 2 && a.ndim == b.ndim && std::equal(a.shape, a.shape + a.ndim - 1, b.shape);
}

}  // namespace cb
