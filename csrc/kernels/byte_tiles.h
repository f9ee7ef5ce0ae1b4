// The tiles of a coarse product, for instructions that sum products of bytes in 32 bits.
#pragma once

#include "kernels/coarse_run.h"

namespace cb {

template <int Length, Offset kOffset>
class ByteTiles {
  using Vector = Dot8::Vector;
  using Sum = decltype(Dot8::multiply(Vector{}, Dot8::broadcast(nullptr)));
  using Run = CoarseRun<Length>;
  using Scaler = RunScaler<Length, kOffset>;
  using Unit = CoarseUnit<Dot8, Scaler>;
  static constexpr int kSteps = kPiece / Dot8::kDepth;
  static constexpr int kRowStride = sizeof(Run) / sizeof(Dot8::Activation);
  static constexpr int kTileRows = kCoarseTileRows<Dot8>;

 public:
  static constexpr int kFewRows = Unit::kFewRows, kPanels = Unit::kPanels;
  using Total = Sum;
  static CB_INLINE F finish(Total total) { return Dot8::finish(total); }

  // Unpacks the weights in registers.
  template <int Rows, class Piece>
  static CB_INLINE void add_piece(const Run* runs, int i, const Piece& piece, Total (*totals)[2]) {
    const Dot8::Activation* values = runs->values + i * kPiece;
    CB_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      const Vector w[2] = {unpack(piece, step, 0), unpack(piece, step, 1)};
      CB_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const auto a = Dot8::broadcast(values + r * kRowStride + step * Dot8::kDepth);
        totals[r][0] = Dot8::accumulate(totals[r][0], w[0], a);
        totals[r][1] = Dot8::accumulate(totals[r][1], w[1], a);
      }
    }
  }

  explicit ByteTiles(int64_t rows) : unit_(rows), rows_(rows) {}

  // Makes one run of a panel ready for all the rows.
  template <class Form>
  CB_INLINE void unpack(int place, Form form, const char* panel, int64_t run, int pieces) {
    weights_[place] = unpacked_[place];
    if constexpr (Form::kInPlace)
      weights_[place] = reinterpret_cast<const Vector(*)[2]>(form.piece(panel, run, 0).words);
    for (int i = 0; !Form::kInPlace && i < pieces; ++i) {
      const auto piece = form.piece(panel, run, i);
      CB_UNROLL
      for (int v = 0; v < 2 * kSteps; ++v)
        unpacked_[place][i * kSteps + v / 2][v % 2] = unpack(piece, v / 2, v % 2);
    }
  }

  __attribute__((noinline)) void multiply(const Scaler* scalers, int panels, int pieces,
                                          RunAhead& ahead) {
    int64_t row = 0;
    if constexpr (Unit::kPresent) row = unit_.multiply(weights_, scalers, panels, pieces, ahead);
    if (row == rows_) return;
    const int tiles = ceil_div(rows_ - row, kTileRows);
    ahead.spread_over(tiles * panels * pieces);
    for (int left = tiles, height; left; --left, row += height) {
      height = int(rows_ - row) / left;
      for (int p = 0; p < panels; ++p)
        with_constant<kTileRows>(
            height, [&](auto n) { tile<n>(weights_[p], scalers[p], row, pieces, ahead); });
    }
  }

 private:
  template <class Piece>
  static CB_INLINE Vector unpack(const Piece& piece, int step, int half) {
    return vector_of_bytes<Dot8>(piece.bytes(step * Dot8::kDepth / 4, half), step);
  }

  template <int Rows>
  static __attribute__((noinline)) void tile(const Vector (*weights)[2], const Scaler& scaler,
                                             int64_t row, int pieces, RunAhead& ahead) {
    const Dot8::Activation* values = scaler.runs[row].values;
    Sum dots[Rows][2] = {};
    for (int i = 0; i < pieces; ++i, values += kPiece) {
      ahead.step();
      CB_UNROLL
      for (int step = 0; step < kSteps; ++step, ++weights) {
        const Vector w[2] = {load_as<Vector>(*weights), load_as<Vector>(*weights + 1)};
        CB_UNROLL
        for (int r = 0; r < Rows; ++r) {
          const auto a = Dot8::broadcast(values + r * kRowStride + step * Dot8::kDepth);
          dots[r][0] = Dot8::accumulate(dots[r][0], w[0], a);
          dots[r][1] = Dot8::accumulate(dots[r][1], w[1], a);
        }
      }
    }
    const Scaler own = scaler;
    CB_UNROLL
    for (int v = 0; v < 2 * Rows; ++v)
      own.add(row + v / 2, v % 2, Dot8::finish(dots[v / 2][v % 2]));
  }

  Unit unit_;
  const int64_t rows_;
  const Vector (*weights_[kPanels])[2];
  Vector unpacked_[kPanels][Length / Dot8::kDepth][2];
};

}  // namespace cb
