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
        fetch(tile.ahead(v / 2, k + v % 2), tile.next.non_temporal);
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

  // Two panels of a whole run fill a Zen 4's L1. So many rows pass one at a time, in taller tiles,
  // which have the registers for their addresses only if the stride is known.
  static void multiply(int64_t rows, int64_t panels, const BF16* a, int64_t a_stride, const BF16* w,
                       int64_t panel_stride, int64_t depth, float* c, int64_t c_stride, bool add,
                       const Prefetch& ahead) {
    if (rows < kLeastTallRows || a_stride != kFloatRun)
      return TiledUnit::multiply(rows, panels, a, a_stride, w, panel_stride, depth, c, c_stride,
                                 add, ahead);
    const int tiles = ceil_div(rows, kMostTallRows), step = ceil_div(ahead.step, tiles);
    for (int64_t p = 0; p < panels; ++p)
      for (int tile = 0, row = 0, height; tile < tiles; ++tile, row += height) {
        height = int(rows - row) / (tiles - tile);
        with_constant<kMostTallRows>(height, [&](auto n) {
          tall_tile<n>(a + row * kFloatRun, w + p * panel_stride, depth,
                       c + row * c_stride + p * kPanel, c_stride, add,
                       ahead.next + p * ahead.panel_bytes + tile * step * depth, step,
                       ahead.non_temporal);
        });
      }
  }

  static double spin(int64_t rounds) {
    const auto zeros = __m512bh(I{});
    return 2 * kLanes *
           spin_chains<F, 24>(rounds, [&](F& sum) { sum = _mm512_dpbf16_ps(sum, zeros, zeros); });
  }

 private:
  static constexpr int kLeastTallRows = 8, kMostTallRows = 12;

  template <int Rows>
  static __attribute__((noinline)) void tall_tile(const BF16* a, const BF16* w, int64_t depth,
                                                  float* c, int64_t c_stride, bool add,
                                                  const char* ahead, int64_t step,
                                                  bool non_temporal) {
    F sums[Rows][2];
    CB_UNROLL
    for (int i = 0; i < 2 * Rows; ++i)
      sums[i / 2][i % 2] = add ? load(c + i / 2 * c_stride + i % 2 * kLanes) : F{};
    for (const BF16* end = a + depth; a != end; a += 2, w += 2 * kPanel, ahead += 2 * step) {
      fetch(ahead, non_temporal);
      fetch(ahead + step, non_temporal);
      const __m512bh weights[2] = {load_as<__m512bh>(w), load_as<__m512bh>(w + kPanel)};
      CB_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const auto pair = __m512bh(I{} + load_as<int32_t>(a + r * kFloatRun));
        sums[r][0] = _mm512_dpbf16_ps(sums[r][0], weights[0], pair);
        sums[r][1] = _mm512_dpbf16_ps(sums[r][1], weights[1], pair);
      }
    }
    CB_UNROLL
    for (int i = 0; i < 2 * Rows; ++i)
      store(c + i / 2 * c_stride + i % 2 * kLanes, sums[i / 2][i % 2]);
  }
};

}  // namespace cb
