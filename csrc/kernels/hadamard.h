// The rotation of cpu_int8 and cpu_int4. Weights and activations are rotated alike, which keeps
// their products. It spreads an outlier over its group, so that one scale serves the whole group.
#pragma once

#include "kernels/lines.h"

namespace cb {

// Inputs are rotated in groups. Those of a last, shorter group are rotated in small blocks.
constexpr int kRotatedGroup = 256, kRotatedBlock = 64;

template <int Vectors>
CB_INLINE void hadamard(F* values) {
  if constexpr (Vectors == 1) {
    CB_UNROLL
    for (int apart = 1; apart < kLanes; apart *= 2) {
      const F signs = (lane_numbers() & apart) != 0 ? splat(-1) : splat(1);
      *values = fma(*values, signs, exchange(*values, apart));
    }
  } else {
    hadamard<Vectors / 2>(values);
    hadamard<Vectors / 2>(values + Vectors / 2);
    CB_UNROLL
    for (int i = 0; i < Vectors / 2; ++i) {
      const F low = values[i], high = values[i + Vectors / 2];
      values[i] = low + high, values[i + Vectors / 2] = low - high;
    }
  }
}

// In place, for whole blocks from the start of a group. It is its own inverse.
inline void rotate(float* x, int64_t count) {
  constexpr int kVectors = kRotatedBlock / kLanes;
  static_assert(kRotatedGroup == 16 * 16 && kRotatedBlock == 8 * 8);
  const int64_t in_groups = count / kRotatedGroup * kRotatedGroup;
  for (int64_t start = 0; start < count; start += kRotatedBlock) {
    const float unit = start < in_groups ? 1.f / 16 : 1.f / 8;
    F values[kVectors];
    CB_UNROLL
    for (int i = 0; i < kVectors; ++i) values[i] = load(x + start + i * kLanes) * unit;
    hadamard<kVectors>(values);
    CB_UNROLL
    for (int i = 0; i < kVectors; ++i) store(x + start + i * kLanes, values[i]);
  }
  for (float* group = x; group < x + in_groups; group += kRotatedGroup)
    for (float* at = group; at < group + kRotatedBlock; at += kLanes) {
      const F a = load(at), b = load(at + kRotatedBlock);
      const F c = load(at + 2 * kRotatedBlock), d = load(at + 3 * kRotatedBlock);
      store(at, (a + b) + (c + d));
      store(at + kRotatedBlock, (a - b) + (c - d));
      store(at + 2 * kRotatedBlock, (a + b) - (c + d));
      store(at + 3 * kRotatedBlock, (a - b) - (c - d));
    }
}

}  // namespace cb
