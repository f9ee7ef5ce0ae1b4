// Quantized weights times quantized activations. Each run of inputs is summed exactly in integers,
// then scaled and added in float32, in the order of the inputs.
#pragma once

#include "kernels/weights.h"

namespace cb {

template <class Form>
class IntegerProduct {
  using Dot = typename Form::Dot;
  using Vector = typename Dot::Vector;
  using Sum = decltype(Dot::multiply(Vector{}, Dot::broadcast(nullptr)));
  using Run = typename Form::Run;
  static constexpr int kSteps = Form::kRun / Dot::kDepth, kParts = Form::kPerWord / Dot::kDepth;

 public:
  // c[rows][panels * kPanel] = runs x panels. The panels advance together: a core reads several
  // streams faster than one, and each run of activations is used again while it is in L1.
  static void multiply(Form form, int64_t rows, int64_t panels, const Run* runs, const char* first,
                       int64_t inputs, float* c, int64_t c_stride) {
    const Panels all{form, first, form.panel_bytes(inputs), panels, ceil_div(inputs, Form::kRun)};
    F sums[kMostPanels * kRowBlock][2];
    std::memset(sums, 0, panels * rows * sizeof sums[0]);
    if (rows <= Dot::kTileRows)
      with_constant<Dot::kTileRows>(rows, [&](auto n) { few_rows<n>(runs, all, sums); });
    else
      many_rows(rows, runs, all, sums);
    for (int64_t p = 0; p < panels; ++p)
      for (int64_t r = 0; r < rows; ++r)
        for (int half = 0; half < 2; ++half) {
          F sum = sums[p * rows + r][half];
          if (Form::kHeader != 0) sum *= load_as<F>(first + p * all.bytes + half * sizeof(F));
          store(c + r * c_stride + p * kPanel + half * kLanes, sum);
        }
  }

 private:
  struct Panels {
    Form form;
    const char* first;
    int64_t bytes, count, runs;
  };

  // One run's share of a group.
  struct Weights {
    CB_INLINE Weights(const Panels& panels, int64_t p, int64_t run) {
      const char* panel = panels.first + p * panels.bytes;
      codes = reinterpret_cast<decltype(codes)>(panel + panels.form.codes_at(run));
      CB_UNROLL
      for (int half = 0; half < 2; ++half)
        Form::read_tags(panel + panels.form.tags_at(run), half, scale[half], zero[half]);
      // Near its end, a stream goes on in the same panel of the thread's next take.
      const char* ahead = reinterpret_cast<const char*>(codes) + kStreamAhead;
      if (ahead >= panels.first + (p + 1) * panels.bytes)
        ahead += (panels.count - 1) * panels.bytes;
      CB_UNROLL
      for (int64_t line = 0; line < Form::kMostPerRun; line += 64) fetch(ahead + line);
    }

    CB_INLINE Vector unpack(int step, int half) const {
      return Dot::unpack(load_as<U>(codes[step / kParts][half]), step % kParts);
    }

    const uint32_t (*codes)[2][kLanes];
    F scale[2], zero[2];
  };

  template <int Rows, class Source>
  static CB_INLINE void tile(const Run* runs, const Weights& weights, Source&& source,
                             F (*sums)[2]) {
    Sum dots[Rows][2];
    CB_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      const Vector w[2] = {source(step, 0), source(step, 1)};
      CB_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const auto a = Dot::broadcast(runs[r].values + step * Dot::kDepth);
        CB_UNROLL
        for (int half = 0; half < 2; ++half)
          dots[r][half] =
              step ? Dot::accumulate(dots[r][half], w[half], a) : Dot::multiply(w[half], a);
      }
    }
    add_scaled(runs, weights, dots, sums);
  }

  template <int Rows>
  static CB_INLINE void add_scaled(const Run* runs, const Weights& weights,
                                   const Sum (&dots)[Rows][2], F (*sums)[2]) {
    CB_UNROLL
    for (int r = 0; r < Rows; ++r) {
      CB_UNROLL
      for (int half = 0; half < 2; ++half) {
        F dot = Dot::finish(dots[r][half]);
        if (Form::kZeroPoints)
          dot = fma(weights.zero[half], splat(runs[r].offset), dot);
        else if (kCodeBias<Dot> != 0)
          dot += runs[r].offset;
        sums[r][half] = fma(dot, weights.scale[half] * runs[r].scale, sums[r][half]);
      }
    }
  }

  // Unpacks the weights in registers, on their way from memory. Inlined, this and many_rows would
  // have their activations hoisted out of the loop over panels, and their sums spilled.
  template <int Rows>
  static __attribute__((noinline)) void few_rows(const Run* runs, const Panels panels,
                                                 F (*sums)[2]) {
    for (int64_t run = 0; run < panels.runs; ++run, runs += Rows)
      for (int64_t p = 0; p < panels.count; ++p) {
        const Weights weights(panels, p, run);
        const auto source = [&](int step, int half) { return weights.unpack(step, half); };
        tile<Rows>(runs, weights, source, sums + p * Rows);
      }
  }

  // Returns how many rows the matrix unit took.
  template <class Unit>
  static CB_INLINE int64_t on_unit(int64_t rows, const Run* runs, const Weights& weights,
                                   const Vector (&unpacked)[kSteps][2], F (*sums)[2]) {
    if (rows < Unit::kRows) return 0;
    const Unit unit(unpacked);
    int64_t row = 0;
    for (; row + Unit::kRows <= rows; row += Unit::kRows) {
      Sum dots[Unit::kRows][2];
      unit.multiply(runs[row].values, sizeof(Run), dots);
      add_scaled(runs + row, weights, dots, sums + row);
    }
    return row;
  }

  // Unpacks each run of weights once, for all the tiles.
  static __attribute__((noinline)) void many_rows(int64_t rows, const Run* runs,
                                                  const Panels panels, F (*sums)[2]) {
    [[maybe_unused]] const UnitSession<Dot> session;
    for (int64_t run = 0; run < panels.runs; ++run, runs += rows)
      for (int64_t p = 0; p < panels.count; ++p) {
        const Weights weights(panels, p, run);
        Vector unpacked[kSteps][2];
        CB_UNROLL
        for (int i = 0; i < 2 * kSteps; ++i) unpacked[i / 2][i % 2] = weights.unpack(i / 2, i % 2);
        const auto source = [&](int step, int half) { return unpacked[step][half]; };
        int64_t row = 0;
        if constexpr (kHasUnit<Dot>)
          row = on_unit<typename Dot::Unit>(rows, runs, weights, unpacked, sums + p * rows);
        for (; row + Dot::kTileRows <= rows; row += Dot::kTileRows) {
          // Otherwise the compiler keeps some weights in registers, and spills the sums.
          asm("" : "+m"(unpacked));
          tile<Dot::kTileRows>(runs + row, weights, source, sums + p * rows + row);
        }
        // Otherwise it copies them in every pass above, to have them at hand here.
        asm("" : "+m"(unpacked));
        with_constant<Dot::kTileRows - 1>(rows - row, [&](auto n) __attribute__((always_inline)) {
          tile<n>(runs + row, weights, source, sums + p * rows + row);
        });
      }
  }
};

}  // namespace cb
