// Float weights on POWER10's outer products. bfloat16 has an instruction of its own, at twice the
// rate. float16 is widened, since its instruction would cost the activations their range.
#pragma once

#include "kernels/unit_tiles.h"

namespace cb {

struct GerTile {
  // Two groups of rows by two panels are all eight accumulators.
  static constexpr int kGroupRows = 4, kMostGroups = 2;

  template <int Groups, int Panels, class A, class W>
  static __attribute__((noinline)) void multiply(const TileOperands<A, W> tile) {
    constexpr int kPerWord = 4 / sizeof(A);
    Accumulator sums[Groups][2 * Panels];
    CB_UNROLL
    for (int i = 0; i < Groups * 2 * Panels; ++i) {
      const int g = i % Groups, v = i / Groups;
      const auto row = [&](int r) { return load_as<Octets>(tile.outputs(4 * g + r) + v * kLanes); };
      // This takes the rows in the order of a big-endian CPU.
      if (tile.add)
        __builtin_mma_assemble_acc(&sums[g][v], row(3), row(2), row(1), row(0));
      else
        __builtin_mma_xxsetaccz(&sums[g][v]);
    }
    const A* inputs[4 * Groups];
    CB_UNROLL
    for (int r = 0; r < 4 * Groups; ++r) inputs[r] = tile.inputs(r);
    for (int64_t k = 0; k < tile.depth; k += 4 * kPerWord) {
      Octets words[Groups][4];
      CB_UNROLL
      for (int g = 0; g < Groups; ++g)
        load_transposed([&](int r) { return inputs[4 * g + r] + k; }, words[g]);
      CB_UNROLL
      for (int p = 0; p < Panels; ++p) __builtin_prefetch(tile.ahead(p, k));
      CB_UNROLL
      for (int i = 0; i < 4 * 2 * Panels; ++i) {
        const int word = i / (2 * Panels), v = i % (2 * Panels);
        const W* from = tile.w + v / 2 * tile.panel_stride + k * kPanel +
                        (word * kPanel + v % 2 * kLanes) * kPerWord;
        CB_UNROLL
        for (int g = 0; g < Groups; ++g) {
          if constexpr (std::is_same_v<W, BF16>)
            __builtin_mma_xvbf16ger2pp(&sums[g][v], words[g][word], load_as<Octets>(from));
          else
            __builtin_mma_xvf32gerpp(&sums[g][v], words[g][word], Octets(load(from)));
        }
      }
    }
    CB_UNROLL
    for (int i = 0; i < Groups * 2 * Panels; ++i) {
      const int g = i % Groups, v = i / Groups;
      F rows[4];
      __builtin_mma_disassemble_acc(rows, &sums[g][v]);
      CB_UNROLL
      for (int r = 0; r < 4; ++r) store(tile.outputs(4 * g + r) + v * kLanes, rows[r]);
    }
  }
};

template <>
struct FloatUnit<BF16> : TiledUnit<GerTile, BF16, BF16> {
  static constexpr int kDepth = 2, kPadding = 8;
};

template <>
struct FloatUnit<F16> : TiledUnit<GerTile, float, F16> {
  static constexpr int kDepth = 1, kPadding = 4;
};

template <>
struct FloatUnit<float> : TiledUnit<GerTile, float, float> {
  static constexpr int kDepth = 1, kPadding = 4;
};

}  // namespace cb
