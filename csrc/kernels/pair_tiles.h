// The tiles of a coarse product on VPMADDUBSW, which multiplies unsigned bytes by signed ones and
// adds pairs in 16 bits. A strand's sum may wrap on its way, since its end fits.
//
// Only the signed operand can come from memory, and AMD's cores spend a slot on every other load.
// So the weights are signed, and the activations get a bias, whose products are taken off again.
#pragma once

#include "kernels/coarse_run.h"

namespace cb {

template <int Length, Offset kOffset, int Bits, class Dot = Dot4>
class PairTiles {
  using Vector = typename Dot::Vector;
  using Run = CoarseRun<Length>;
  using Scaler = RunScaler<Length, kOffset>;
  static constexpr int kSteps = kPiece / 4;

 public:
  // With 8 lanes, the fastest tile is one row of four panels.
  static constexpr int kFewRows = kFewPairRows, kPanels = kLanes == 8 ? 4 : 1;
  using Total = I;
  static CB_INLINE F finish(Total total) { return to_float(total); }

  // Unpacks the weights in registers. Nibbles stay unsigned, and their activations signed.
  template <int Rows, class Piece>
  static CB_INLINE void add_piece(const Run* runs, int i, const Piece& piece, Total (*totals)[2]) {
    Vector strands[Rows][2], of_bias[2];
    CB_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      const Vector w[2] = {Vector(piece.codes(step, 0)), Vector(piece.codes(step, 1))};
      const auto add = [&](Vector(&sums)[2], Vector a) __attribute__((always_inline)) {
        CB_UNROLL
        for (int half = 0; half < 2; ++half) {
          const Vector plain = Bits == 8 ? a : w[half], with_sign = Bits == 8 ? w[half] : a;
          sums[half] = step ? Dot::accumulate(sums[half], plain, with_sign)
                            : Dot::multiply(plain, with_sign);
        }
      };
      if (Bits == 8) add(of_bias, bias());
      CB_UNROLL
      for (int r = 0; r < Rows; ++r)
        add(strands[r], Dot::broadcast(runs[r].values + i * kPiece + step * 4));
    }
    CB_UNROLL
    for (int v = 0; v < 2 * Rows; ++v) {
      const ShortVector start = Bits == 8 ? -ShortVector(of_bias[v % 2])
                                          : ShortVector(Dot::broadcast(runs[v / 2].starts[i]));
      totals[v / 2][v % 2] += Dot::add_pairs(Vector(ShortVector(strands[v / 2][v % 2]) + start),
                                             Vector(piece.multipliers(v % 2)));
    }
  }

  explicit PairTiles(int64_t rows) : rows_(rows) {}

  // Makes one run of a panel ready for all the rows.
  template <class Form>
  CB_INLINE void unpack(int place, Form form, const char* panel, int64_t run, int pieces) {
    I of_bias[2] = {};
    weights_[place] = reinterpret_cast<const Vector(*)[2]>(form.piece(panel, run, 0).words);
    for (int i = 0; i < pieces; ++i) {
      const auto piece = form.piece(panel, run, i);
      CB_UNROLL
      for (int half = 0; half < 2; ++half) {
        Vector& own = of_pieces_[i][2 * place + half];
        if constexpr (Bits == 8) {
          Vector sum = Dot::multiply(bias(), Vector(piece.codes(0, half)));
          CB_UNROLL
          for (int step = 1; step < kSteps; ++step)
            sum = Dot::accumulate(sum, bias(), Vector(piece.codes(step, half)));
          own = Vector(-ShortVector(sum));
        } else {
          ByteVector sum = {};
          CB_UNROLL
          for (int step = 0; step < kSteps; ++step) {
            const ByteVector centred = ByteVector(piece.codes(step, half)) - kMiddleNibble;
            unpacked_[i * kSteps + step][2 * place + half] = Vector(centred);
            sum = ByteVector(Dot::in_order(Vector(sum + centred)));
          }
          own = Vector(piece.multipliers(half));
          of_bias[half] += Dot::add_pairs(Dot::multiply(bias(), Vector(sum)), own);
        }
      }
    }
    of_bias_[2 * place] = of_bias[0], of_bias_[2 * place + 1] = of_bias[1];
  }

  __attribute__((noinline)) void multiply(const Scaler* scalers, int panels, int pieces,
                                          RunAhead& ahead) const {
    if (kPanels > 1 && panels == kPanels)
      return tiles<1, kPanels>(scalers, 0, {0, rows_}, pieces, ahead);
    const int64_t whole = rows_ / Dot::kTileRows * Dot::kTileRows;
    for (int p = 0; p < panels; ++p) {
      if (whole) tiles<Dot::kTileRows, 1>(scalers, p, {0, whole}, pieces, ahead);
      with_constant<Dot::kTileRows - 1>(
          rows_ - whole, [&](auto n) { tiles<n, 1>(scalers, p, {whole, rows_}, pieces, ahead); });
    }
  }

 private:
  static CB_INLINE Vector bias() { return Vector(ByteVector{} + uint8_t(kActivationBias)); }

  template <int Rows, int Panels>
  __attribute__((noinline)) void tiles(const Scaler* scalers, int first, Range rows, int pieces,
                                       RunAhead& ahead) const {
    ahead.spread_over(rows.size() / Rows);
    for (int64_t row = rows.begin; row < rows.end; row += Rows) {
      ahead.step();
      tile<Rows, Panels>(scalers, Panels == kPanels ? 0 : first, row, pieces);
    }
  }

  // A strand of centred nibbles fits with the bias: 16 * 8 * 255 < 2^15.
  template <int Rows, int Panels>
  CB_INLINE void tile(const Scaler* scalers, int first, int64_t row, int pieces) const {
    constexpr int kWide = 2 * Panels;
    const Run* runs = scalers->runs + row;
    I totals[Rows][kWide] = {};
    for (int i = 0; i < pieces; ++i) {
      const Vector* own = of_pieces_[i] + 2 * first;
      Vector strands[Rows][kWide];
      CB_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        const int at = i * kSteps + step;
        Vector w[kWide];
        CB_UNROLL
        for (int v = 0; v < kWide; ++v) {
          w[v] = Bits == 8 ? load_as<Vector>(weights_[first + v / 2][at] + v % 2)
                           : unpacked_[at][2 * first + v];
          if (Rows > 1) w[v] = Dot::in_order(w[v]);  // Which keeps it in a register.
        }
        CB_UNROLL
        for (int r = 0; r < Rows; ++r) {
          const Vector a = Dot::broadcast(runs[r].values + i * kPiece + step * 4);
          CB_UNROLL
          for (int v = 0; v < kWide; ++v)
            strands[r][v] = step        ? Dot::accumulate(strands[r][v], a, w[v])
                            : Bits == 8 ? Dot::accumulate(own[v], a, w[v])
                                        : Dot::multiply(a, w[v]);
        }
      }
      CB_UNROLL  // Backwards, or GCC stores totals between the last products.
          for (int v = Rows * kWide - 1; v >= 0; --v) totals[v / kWide][v % kWide] +=
          Dot::add_pairs(strands[v / kWide][v % kWide],
                         Bits == 8 ? Vector(U{} + 0x10001) : own[v % kWide]);
    }
    CB_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const float scale = runs[r].scale, offset = runs[r].offset;
      CB_UNROLL
      for (int v = 0; v < kWide; ++v) {
        if (Bits == 4) totals[r][v] -= of_bias_[2 * first + v];
        scalers[first + v / 2].add(row + r, v % 2, to_float(totals[r][v]), scale, offset);
      }
    }
  }

  const int64_t rows_;
  const Vector (*weights_[kPanels])[2];  // Bytes are read where they are.
  Vector unpacked_[Bits == 4 ? Length / 4 : 1][2 * kPanels];
  // What each strand starts from, for bytes. What it is multiplied by, for nibbles.
  Vector of_pieces_[Length / kPiece][2 * kPanels];
  I of_bias_[2 * kPanels];  // What the bias adds to the totals of nibbles.
};

}  // namespace cb
