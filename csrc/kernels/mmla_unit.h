// Products on ARM's matrix instructions.
#pragma once

#include "kernels/unit_tiles.h"

namespace cb {

template <int Bits, class Scaler>
class CoarseUnit<MatrixDot<Bits>, Scaler> {
  using Vector = int8x16_t;
  static constexpr int kRows = 4, kLength = sizeof(Scaler::runs->values);

 public:
  static constexpr bool kPresent = true;
  static constexpr int kPanels = 2, kFewRows = kRows;

  explicit CoarseUnit(int64_t rows) : rows_(rows / kRows * kRows) {}

  template <class Ahead>
  CB_INLINE int64_t multiply(const Vector (*const* weights)[2], const Scaler* scalers, int panels,
                             int pieces, Ahead& ahead) {
    for (int p = 0; p < panels; ++p)
      for (int step = 0; step < pieces * 4; ++step) {
        CB_UNROLL
        for (int half = 0; half < 2; ++half) {
          const I early = load_as<I>(weights[p][2 * step] + half);
          const I late = load_as<I>(weights[p][2 * step + 1] + half);
          pairs_[step][4 * p + 2 * half] = Vector(vzip1q_s32(early, late));
          pairs_[step][4 * p + 2 * half + 1] = Vector(vzip2q_s32(early, late));
        }
      }
    ahead.spread_over(rows_ / kRows);
    for (int64_t row = 0; row < rows_; row += kRows) {
      ahead.step();
      with_constant<kPanels>(panels, [&](auto n) { tile<n>(scalers, row, pieces); });
    }
    return rows_;
  }

  static double spin(int64_t rounds) {
    return 32 *
           spin_chains<I, 16>(rounds, [](I& sum) { sum = vmmlaq_s32(sum, Vector{}, Vector{}); });
  }

 private:
  template <int Panels>
  __attribute__((noinline)) void tile(const Scaler* scalers, int64_t row, int pieces) const {
    const auto* runs = scalers->runs + row;
    I blocks[kRows / 2][4 * Panels] = {};
    if (pieces < 1) __builtin_unreachable();  // Which keeps the scaling in one block.
    for (int64_t k = 0; k < pieces * 32; k += 16) {
      Vector rows[kRows];
      CB_UNROLL
      for (int r = 0; r < kRows; ++r) rows[r] = vld1q_s8(runs[r].values + k);
      CB_UNROLL
      for (int step = 0; step < 2; ++step) {
        const Vector upper =
            step ? second_halves(rows[0], rows[1]) : first_halves(rows[0], rows[1]);
        const Vector lower =
            step ? second_halves(rows[2], rows[3]) : first_halves(rows[2], rows[3]);
        CB_UNROLL
        for (int b = 0; b < 4 * Panels; ++b) {
          blocks[0][b] = vmmlaq_s32(blocks[0][b], upper, pairs_[k / 8 + step][b]);
          blocks[1][b] = vmmlaq_s32(blocks[1][b], lower, pairs_[k / 8 + step][b]);
        }
      }
    }
    F dots[kRows][2 * Panels];
    CB_UNROLL
    for (int i = 0; i < kRows * Panels; ++i) {
      const int v = i / 2, r = i % 2 * 2;
      const I left = blocks[r / 2][2 * v], right = blocks[r / 2][2 * v + 1];
      dots[r][v] = to_float(first_halves(left, right));
      dots[r + 1][v] = to_float(second_halves(left, right));
    }
    add_rows(scalers, row, dots);
  }

  const int64_t rows_;
  Vector pairs_[kLength / 8][4 * kPanels];  // [8 inputs][2 outputs]
};

// BFMMLA does the work of four FMAs. A vector of a panel is two outputs' weights for four inputs.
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

  static double spin(int64_t rounds) {
    const auto zeros = bit_cast<bfloat16x8_t>(I{});
    return 16 * spin_chains<F, 24>(rounds, [&](F& sum) { sum = vbfmmlaq_f32(sum, zeros, zeros); });
  }
};

}  // namespace cb
