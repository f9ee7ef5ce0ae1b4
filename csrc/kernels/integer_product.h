// Quantized weights times quantized activations. Each group of inputs is summed exactly in
// integers, then scaled and added in float32, in the order of the inputs.
#pragma once

#include "kernels/weights.h"

namespace cb {

// One run of a panel times some rows. Formats that differ only in how they unpack share this code.
template <class Dot, int Groups, Offset kOffset>
class IntegerTiles {
  using Vector = typename Dot::Vector;
  using Sum = decltype(Dot::multiply(Vector{}, Dot::broadcast(nullptr)));
  using Run = QuantizedRun<Dot, Groups>;
  using Scales = RunScales<Groups>;

 public:
  static constexpr int kSteps = Dot::kBlock / Dot::kDepth;

  template <int Rows, class Source>
  static CB_INLINE void tile(const Run* runs, const Scales& scales, Source&& source, F (*sums)[2]) {
    CB_UNROLL
    for (int group = 0; group < Groups; ++group) {
      Sum dots[Rows][2];
      CB_UNROLL
      for (int i = 0; i < kSteps / Groups; ++i) {
        const int step = group * kSteps / Groups + i;
        const Vector w[2] = {source(step, 0), source(step, 1)};
        CB_UNROLL
        for (int r = 0; r < Rows; ++r) {
          const auto a = Dot::broadcast(runs[r].values + step * Dot::kDepth);
          CB_UNROLL
          for (int half = 0; half < 2; ++half)
            dots[r][half] =
                i ? Dot::accumulate(dots[r][half], w[half], a) : Dot::multiply(w[half], a);
        }
      }
      add_scaled(runs, scales, group, dots, sums);
      // Otherwise the compiler holds the sums beside the next group's, and spills both.
      if (Groups > 1 && Rows > 2) asm("" ::: "memory");
    }
  }

  static __attribute__((noinline)) void all_rows(int64_t rows, const Run* runs,
                                                 const Scales& scales,
                                                 Vector (&unpacked)[kSteps][2], F (*sums)[2]) {
    const auto source = [&](int step, int half) { return unpacked[step][half]; };
    int64_t row = 0;
    if constexpr (kHasUnit<Dot> && Groups == 1)
      row = on_unit<typename Dot::Unit>(rows, runs, scales, unpacked, sums);
    for (; row + Dot::kTileRows <= rows; row += Dot::kTileRows) {
      // Otherwise the compiler keeps some weights in registers, and spills the sums.
      asm("" : "+m"(unpacked));
      tile<Dot::kTileRows>(runs + row, scales, source, sums + row);
    }
    // Otherwise it copies them in every pass above, to have them at hand here.
    asm("" : "+m"(unpacked));
    with_constant<Dot::kTileRows - 1>(rows - row, [&](auto n) __attribute__((always_inline)) {
      tile<n>(runs + row, scales, source, sums + row);
    });
  }

 private:
  template <int Rows>
  static CB_INLINE void add_scaled(const Run* runs, const Scales& of, int group,
                                   const Sum (&dots)[Rows][2], F (*sums)[2]) {
    const F scales[2] = {of.scales[group][0], of.scales[group][1]};
    F offsets[2] = {};
    if (kOffset == Offset::kZeroPoint || kOffset == Offset::kMinimum)
      offsets[0] = of.offsets[group][0], offsets[1] = of.offsets[group][1];
    CB_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const F scale = splat(runs[r].scale), offset = splat(runs[r].offsets[group]);
      CB_UNROLL
      for (int half = 0; half < 2; ++half) {
        F dot = Dot::finish(dots[r][half]);
        if (kOffset == Offset::kConstant) dot += offset;
        if (kOffset == Offset::kZeroPoint) dot = fma(offsets[half], offset, dot);
        if (kOffset == Offset::kMinimum)
          sums[r][half] = fma(fma(dot, scales[half], offsets[half] * offset), scale, sums[r][half]);
        else
          sums[r][half] = fma(dot, scales[half] * scale, sums[r][half]);
      }
    }
  }

  // Returns how many rows the matrix unit took.
  template <class Unit>
  static CB_INLINE int64_t on_unit(int64_t rows, const Run* runs, const Scales& scales,
                                   const Vector (&unpacked)[kSteps][2], F (*sums)[2]) {
    if (rows < Unit::kRows) return 0;
    const Unit unit(unpacked);
    int64_t row = 0;
    for (; row + Unit::kRows <= rows; row += Unit::kRows) {
      Sum dots[Unit::kRows][2];
      unit.multiply(runs[row].values, sizeof(Run), dots);
      add_scaled(runs + row, scales, 0, dots, sums + row);
    }
    return row;
  }
};

template <class Form>
class IntegerProduct {
  using Dot = typename Form::Dot;
  using Run = typename Form::Run;
  using Weights = typename Form::Weights;
  using Tiles = IntegerTiles<Dot, Form::kGroups, Form::kOffset>;

 public:
  // sums[panel][row] += runs x panels, over some of the inputs. The panels advance together: most
  // cores read several streams faster than one, and each run of activations is used again while it
  // is in L1.
  static void multiply(Form form, int64_t rows, int64_t panels, const Run* runs, const char* first,
                       int64_t panel_bytes, Range inputs, F (*sums)[2]) {
    const Range own{inputs.begin / Form::kRun, ceil_div(inputs.end, Form::kRun)};
    const Panels all{form, first, panel_bytes, panels, own, in_one_stream<Form>(rows)};
    runs += own.begin * rows;
    if (rows <= Form::kFewRows)
      with_constant<Form::kFewRows>(rows, [&](auto n) { few_rows<n>(runs, all, sums); });
    else
      many_rows(rows, runs, all, sums);
  }

 private:
  struct Panels {
    // Also fetches ahead. Near its end, a stream goes on in the same panel of the next take.
    CB_INLINE Weights read(int64_t p, int64_t run) const {
      int64_t ahead = form.stream_at(run) + (one_stream ? kOneStreamAhead : kStreamAhead);
      if (ahead >= bytes) ahead += (count - 1) * bytes;
      CB_UNROLL
      for (int64_t line = 0; line < Form::kMostPerRun; line += 64)
        fetch(first + p * bytes + ahead + line, one_stream);
      return Weights(form, first + p * bytes, run);
    }

    Form form;
    const char* first;
    int64_t bytes, count;
    Range runs;
    bool one_stream;
  };

  // Unpacks the weights in registers, on their way from memory. Inlined, this and many_rows would
  // have their activations hoisted out of the loop over panels, and their sums spilled.
  template <int Rows>
  static __attribute__((noinline)) void few_rows(const Run* runs, const Panels panels,
                                                 F (*sums)[2]) {
    for (int64_t run = panels.runs.begin; run < panels.runs.end; ++run, runs += Rows)
      for (int64_t p = 0; p < panels.count; ++p) {
        const Weights weights = panels.read(p, run);
        const auto source = [&](int step, int half) __attribute__((always_inline)) {
          return weights.unpack(step, half);
        };
        Tiles::template tile<Rows>(runs, weights, source, sums + p * Rows);
      }
  }

  // Unpacks each run of weights once, for all the tiles.
  static __attribute__((noinline)) void many_rows(int64_t rows, const Run* runs,
                                                  const Panels panels, F (*sums)[2]) {
    [[maybe_unused]] const UnitSession<Dot> session;
    for (int64_t run = panels.runs.begin; run < panels.runs.end; ++run, runs += rows)
      for (int64_t p = 0; p < panels.count; ++p) {
        const Weights weights = panels.read(p, run);
        typename Dot::Vector unpacked[Tiles::kSteps][2];
        CB_UNROLL
        for (int i = 0; i < 2 * Tiles::kSteps; ++i)
          unpacked[i / 2][i % 2] = weights.unpack(i / 2, i % 2);
        Tiles::all_rows(rows, runs, weights, unpacked, sums + p * rows);
      }
  }
};

}  // namespace cb
