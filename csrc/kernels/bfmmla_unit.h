// bfloat16 weights on ARM's BFMMLA, which does the work of four FMAs. A vector of a panel is two
// outputs' weights for four inputs.
#pragma once

#include "kernels/unit_tiles.h"

namespace cb {

struct BfmmlaTile {
  // Three pairs of rows by two panels are 24 blocks, and leave 3 registers for the activations
  // and 5 for weights in flight.
  static constexpr int kGroupRows = 2, kMostGroups = 3;

  template <int Pairs, int Panels>
  static __attribute__((noinline)) void multiply(const TileOperands<BF16, BF16> tile) {
    F blocks[Pairs][4 * Panels];
    CB_UNROLL
    for (int i = 0; i < Pairs; ++i) {
      CB_UNROLL
      for (int v = 0; v < 2 * Panels; ++v) {
        const F top = tile.add ? load(tile.outputs(2 * i) + v * kLanes) : F{};
        const F bottom = tile.add ? load(tile.outputs(2 * i + 1) + v * kLanes) : F{};
        blocks[i][2 * v] = first_halves(top, bottom);
        blocks[i][2 * v + 1] = second_halves(top, bottom);
      }
    }
    for (int64_t k = 0; k < tile.depth; k += 4) {
      bfloat16x8_t rows[Pairs];
      CB_UNROLL
      for (int i = 0; i < Pairs; ++i)
        rows[i] = vcombine_bf16(load_as<bfloat16x4_t>(tile.inputs(2 * i) + k),
                                load_as<bfloat16x4_t>(tile.inputs(2 * i + 1) + k));
      CB_UNROLL
      for (int b = 0; b < 4 * Panels; ++b) {
        const int64_t offset = b / 4 * tile.panel_stride + k * kPanel + b % 4 * 8;
        if (b % 4 == 0) __builtin_prefetch(tile.ahead(b / 4, k));
        const auto weights = load_as<bfloat16x8_t>(tile.w + offset);
        CB_UNROLL
        for (int i = 0; i < Pairs; ++i) blocks[i][b] = vbfmmlaq_f32(blocks[i][b], rows[i], weights);
      }
    }
    CB_UNROLL
    for (int i = 0; i < Pairs; ++i) {
      CB_UNROLL
      for (int v = 0; v < 2 * Panels; ++v) {
        const F left = blocks[i][2 * v], right = blocks[i][2 * v + 1];
        store(tile.outputs(2 * i) + v * kLanes, first_halves(left, right));
        store(tile.outputs(2 * i + 1) + v * kLanes, second_halves(left, right));
      }
    }
  }
};

template <>
struct FloatUnit<BF16> : TiledUnit<BfmmlaTile, BF16, BF16> {
  static constexpr int kDepth = 4, kPadding = 4;
};

}  // namespace cb
