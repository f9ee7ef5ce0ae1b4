// bfloat16 weights on VDPBF16PS, which does the work of two FMAs and needs no widening.
#pragma once

#include "kernels/unit_tiles.h"

namespace cb {

struct Dpbf16Tile {
  // Six rows by two panels are 24 accumulators, with 4 registers of weights and 1 of activations.
  static constexpr int kGroupRows = 1, kMostGroups = 6;

  template <int Rows, int Panels>
  static __attribute__((noinline)) void multiply(const TileOperands<BF16, BF16> tile) {
    constexpr int kVectors = 2 * Panels;
    F sums[Rows][kVectors];
    CB_UNROLL
    for (int i = 0; i < Rows * kVectors; ++i) {
      const int r = i / kVectors, v = i % kVectors;
      sums[r][v] = tile.add ? load(tile.c + r * tile.c_stride + v * kLanes) : F{};
    }
    for (int64_t k = 0; k < tile.depth; k += 2) {
      __m512bh weights[kVectors];
      CB_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const int64_t index = k * kPanel + v % 2 * 2 * kLanes;
        fetch(tile.ahead(v / 2, k + v % 2));
        weights[v] = load_as<__m512bh>(tile.w + v / 2 * tile.panel_stride + index);
      }
      CB_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const auto pair = __m512bh(I{} + load_as<int32_t>(tile.a + r * tile.a_stride + k));
        CB_UNROLL
        for (int v = 0; v < kVectors; ++v)
          sums[r][v] = _mm512_dpbf16_ps(sums[r][v], weights[v], pair);
      }
    }
    CB_UNROLL
    for (int i = 0; i < Rows * kVectors; ++i) {
      const int r = i / kVectors, v = i % kVectors;
      store(tile.c + r * tile.c_stride + v * kLanes, sums[r][v]);
    }
  }
};

template <>
struct FloatUnit<BF16> : TiledUnit<Dpbf16Tile, BF16, BF16> {
  static constexpr int kDepth = 2, kPadding = 2;

  static double spin(int64_t rounds) {
    const auto zeros = __m512bh(I{});
    return 2 * kLanes *
           spin_chains<F, 24>(rounds, [&](F& sum) { sum = _mm512_dpbf16_ps(sum, zeros, zeros); });
  }
};

}  // namespace cb
