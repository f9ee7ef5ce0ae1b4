// Weights with coarse scales times quantized activations. Every tile gives the same integer sum for
// a run, and the runs are added in order. So a row's result does not depend on the others.
#pragma once

#include "kernels/byte_tiles.h"
#include "kernels/pair_tiles.h"
#include "kernels/weights.h"

namespace cb {

template <class Form>
class CoarseProduct {
  using Run = typename Form::Run;
  using Scaler = RunScaler<Form::kRun, Form::kOffset>;
  using Tiles = std::conditional_t<kPairSums, PairTiles<Form::kRun, Form::kOffset, Form::kBits>,
                                   ByteTiles<Form::kRun, Form::kOffset>>;

 public:
  // sums[panel][row] += runs x panels, over some of the inputs.
  static void multiply(Form form, int64_t rows, int64_t panels, const Run* runs, const char* first,
                       int64_t panel_bytes, Range inputs, F (*sums)[2]) {
    const Panels all{form, first, panel_bytes, panels, {inputs.begin, Form::padded(inputs.end)}};
    runs += inputs.begin / Form::kRun * rows;
    if (rows > Tiles::kFewRows) return many_rows(rows, runs, all, sums);
    with_constant<Tiles::kFewRows>(rows, [&](auto n) {
      in_one_stream<Form>(n) ? few_rows<n, true>(runs, all, sums)
                             : few_rows<n, false>(runs, all, sums);
    });
  }

 private:
  struct Panels {
    const char* operator[](int64_t p) const { return first + p * bytes; }
    int pieces_from(int64_t k) const {
      return std::min<int64_t>(Form::kRun, inputs.end - k) / kPiece;
    }
    // Past its end, a stream goes on in the same panel of the next take.
    int64_t onward(int64_t offset) const {
      return offset < bytes ? offset : offset + (count - 1) * bytes;
    }

    Form form;
    const char* first;
    int64_t bytes, count;
    Range inputs;
  };

  template <int Rows, class Dot = Dot8, bool InStrands = (Rows <= kStrandRows<Form>)>
  struct Few {
    using Pieces = Tiles;
    static constexpr Offset kOffset = Form::kOffset;
  };
  template <int Rows, class Dot>
  struct Few<Rows, Dot, true> {
    static constexpr Offset kOffset = Offset::kNone;
    using Pieces = PairTiles<Form::kRun, kOffset, Form::kBits, typename Dot::Strands>;
  };

  // The panels advance together. One stream has only one.
  template <int Rows, bool OneStream>
  static __attribute__((noinline)) void few_rows(const Run* runs, const Panels panels,
                                                 F (*sums)[2]) {
    using Pieces = typename Few<Rows>::Pieces;
    constexpr int64_t kPieceBytes = Form::kRunBytes * kPiece / Form::kRun;
    const int64_t count = OneStream ? 1 : panels.count;
    for (int64_t k = panels.inputs.begin; k < panels.inputs.end; k += Form::kRun, runs += Rows) {
      const int64_t run = uint64_t(k) / Form::kRun;
      typename Pieces::Total totals[kMostPanels][Rows][2];
      for (int64_t p = 0; p < count; ++p) {
        CB_UNROLL
        for (int v = 0; v < 2 * Rows; ++v) totals[p][v / 2][v % 2] = typename Pieces::Total{};
      }
      for (int i = 0, pieces = panels.pieces_from(k); i < pieces; ++i) {
        const int64_t at = panels.form.stream_at(run) + i * kPieceBytes;
        const int64_t ahead = OneStream ? at + kOneStreamAhead : panels.onward(at + kStreamAhead);
        for (int64_t p = 0; p < count; ++p) {
          CB_UNROLL
          for (int64_t line = 0; line < kPieceBytes; line += 64)
            fetch(panels[p] + ahead + line, OneStream);
          // Otherwise the activations are hoisted out of this loop, and spilled.
          const Run* own = runs;
          asm("" : "+r"(own) : "r"(p));
          Pieces::template add_piece<Rows>(own, i, panels.form.piece(panels[p], run, i), totals[p]);
        }
      }
      for (int64_t p = 0; p < count; ++p) {
        const RunScaler<Form::kRun, Few<Rows>::kOffset> scaler{panels.form.scales(panels[p], run),
                                                               runs, sums + p * Rows};
        CB_UNROLL
        for (int v = 0; v < 2 * Rows; ++v)
          scaler.add(v / 2, v % 2, Pieces::finish(totals[p][v / 2][v % 2]));
      }
    }
  }

  // Unpacks each run of weights once, into L1, and all the rows pass it.
  static __attribute__((noinline)) void many_rows(int64_t rows, const Run* runs,
                                                  const Panels panels, F (*sums)[2]) {
    Tiles tiles(rows);
    for (int64_t k = panels.inputs.begin; k < panels.inputs.end; k += Form::kRun, runs += rows)
      for (int64_t p = 0; p < panels.count; p += Tiles::kPanels) {
        const int64_t run = uint64_t(k) / Form::kRun;
        const int count = std::min<int64_t>(Tiles::kPanels, panels.count - p);
        Scaler scalers[Tiles::kPanels];
        for (int i = 0; i < count; ++i) {
          tiles.unpack(i, panels.form, panels[p + i], run, panels.pieces_from(k));
          scalers[i] = {panels.form.scales(panels[p + i], run), runs, sums + (p + i) * rows};
        }
        const int64_t next = panels.form.stream_at(run + 1);
        RunAhead ahead(panels[p] + (next + 64 < panels.bytes ? next : panels.count * panels.bytes),
                       Form::kRunBytes + 64, count, panels.bytes, in_one_stream<Form>(rows));
        tiles.multiply(scalers, count, panels.pieces_from(k), ahead);
      }
  }
};

}  // namespace cb
