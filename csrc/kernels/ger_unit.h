// Products on POWER10's outer products.
#pragma once

#include "kernels/unit_tiles.h"

namespace cb {

template <int Bits, class Scaler>
class CoarseUnit<OuterDot<Bits>, Scaler> {
 public:
  static constexpr bool kPresent = true;
  static constexpr int kPanels = 2, kFewRows = 3;

  explicit CoarseUnit(int64_t rows) : rows_(rows / 4 * 4) {}

  template <class Ahead>
  CB_INLINE int64_t multiply(const Octets (*const* weights)[2], const Scaler* scalers, int panels,
                             int pieces, Ahead& ahead) const {
    ahead.spread_over(ceil_div(rows_, 8));
    for (int64_t row = 0; row < rows_; row += 8) {
      ahead.step();
      with_constant<2>(std::min<int64_t>(2, (rows_ - row) / 4), [&](auto n) {
        with_constant<kPanels>(
            panels, [&](auto m) { tile<decltype(n)::value, m>(weights, scalers, row, pieces); });
      });
    }
    return rows_;
  }

  static double spin(int64_t rounds) {
    return 64 * spin_chains<Accumulator, 8>(rounds, [](Accumulator& sum) {
             __builtin_mma_xvi8ger4pp(&sum, Octets{}, Octets{});
           });
  }

 private:
  // Two groups of four rows by two panels are all eight accumulators.
  template <int Groups, int Panels>
  static __attribute__((noinline)) void tile(const Octets (*const* weights)[2],
                                             const Scaler* scalers, int64_t row, int pieces) {
    const auto* runs = scalers->runs + row;
    Accumulator sums[Groups][2 * Panels];
    CB_UNROLL
    for (int i = 0; i < Groups * 2 * Panels; ++i)
      __builtin_mma_xxsetaccz(&sums[i % Groups][i / Groups]);
    const Octets* w[Panels];
    CB_UNROLL
    for (int p = 0; p < Panels; ++p) w[p] = *weights[p];
    const auto* values = runs->values;
    const auto load_words = [&](int g, int k, Octets(&words)[4]) __attribute__((always_inline)) {
      load_transposed([&](int r) { return values + (4 * g + r) * sizeof *runs + k; }, words);
    };
    // Each 16 inputs are transposed while those before them multiply. The last read a run's scale.
    Octets words[2][Groups][4];
    CB_UNROLL
    for (int g = 0; g < Groups; ++g) load_words(g, 0, words[0][g]);
    // The weights are loaded a step ahead too.
    Octets codes[2 * Panels];
    CB_UNROLL
    for (int v = 0; v < 2 * Panels; ++v) codes[v] = load_as<Octets>(w[v / 2] + v % 2);
    do {
      --pieces;
      CB_UNROLL
      for (int step = 0; step < 8; ++step) {
        const int half = step / 4, word = step % 4;
        CB_UNROLL
        for (int v = 0; v < 2 * Panels; ++v) {
          CB_UNROLL
          for (int g = 0; g < Groups; ++g)
            __builtin_mma_xvi8ger4pp(&sums[g][v], words[half][g][word], codes[v]);
          if (step == 7 && v % 2 == 0) w[v / 2] += pieces ? 16 : 0;
          codes[v] = load_as<Octets>(w[v / 2] + (step + 1) % 8 * 2 + v % 2);
        }
        if (word % 2 == 0 && word / 2 < Groups)
          load_words(word / 2, 16 * half + 16, words[1 - half][word / 2]);
      }
      values += 32;
    } while (pieces);
    CB_UNROLL
    for (int g = 0; g < Groups; ++g) {
      F dots[4][2 * Panels];
      CB_UNROLL
      for (int v = 0; v < 2 * Panels; ++v) {
        I exact[4];
        __builtin_mma_disassemble_acc(exact, &sums[g][v]);
        CB_UNROLL
        for (int r = 0; r < 4; ++r) dots[r][v] = to_float(exact[r]);
      }
      add_rows(scalers, row + 4 * g, dots);
    }
  }

  const int64_t rows_;
};

// bfloat16 has an instruction of its own, at twice the rate of float32. float16 is widened, since
// its instruction would cost the activations their range.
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

  static double spin(int64_t rounds) {
    return 32 * spin_chains<Accumulator, 8>(rounds, [](Accumulator& sum) {
             __builtin_mma_xvbf16ger2pp(&sum, Octets{}, Octets{});
           });
  }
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
