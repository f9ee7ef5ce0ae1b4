// Quantized weights times quantized activations. Each run of inputs is summed exactly in integers,
// then scaled and added in float32, in the order of the inputs.
#pragma once

#include "kernels/weights.h"

namespace cb {

template <class Form>
class IntegerProduct {
  using Dot = typename Form::Dot;
  using Vector = typename Dot::Vector;
  using Run = typename Form::Run;
  using Group = typename Form::Group;
  static constexpr int kSteps = Form::kRun / Dot::kDepth, kParts = Form::kPerWord / Dot::kDepth;
  static constexpr int kRunsPerGroup = Form::kGroup / Form::kRun;
  // Enough lines in flight to cover the latency of memory at one core's bandwidth.
  static constexpr int kPrefetchBytes = 2048;

 public:
  // c[rows][kPanel] = runs x panel.
  static void multiply(int64_t rows, const Run* runs, const char* panel, int64_t inputs, float* c,
                       int64_t c_stride) {
    const int64_t count = ceil_div(inputs, Form::kRun);
    if (rows <= Dot::kTileRows) {
      with_constant<Dot::kTileRows>(rows,
                                    [&](auto n) { few_rows<n>(runs, panel, count, c, c_stride); });
    } else {
      alignas(64) F sums[kRowBlock][2];
      std::memset(sums, 0, rows * sizeof sums[0]);
      many_rows(rows, runs, panel, count, sums);
      scale_outputs(rows, sums, panel, c, c_stride);
    }
  }

 private:
  // One run's share of a group.
  struct Weights {
    CB_INLINE Weights(const char* panel, int64_t run) {
      const Group& group = Form::groups(panel)[run / kRunsPerGroup];
      codes = group.codes + run % kRunsPerGroup * (Form::kRun / Form::kPerWord);
      CB_UNROLL
      for (int half = 0; half < 2; ++half) {
        scale[half] = tag_scale(tags_of(group.tags, half));
        zero[half] = tag_zero_steps(tags_of(group.tags, half));
      }
      CB_UNROLL
      for (size_t line = 0; line < sizeof(Group) / kRunsPerGroup; line += 64)
        __builtin_prefetch(reinterpret_cast<const char*>(codes) + kPrefetchBytes + line);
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
    Vector dots[Rows][2];
    CB_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      const Vector w[2] = {source(step, 0), source(step, 1)};
      CB_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const Vector a = Dot::broadcast(runs[r].values + step * Dot::kDepth);
        CB_UNROLL
        for (int half = 0; half < 2; ++half)
          dots[r][half] =
              step ? Dot::accumulate(dots[r][half], w[half], a) : Dot::multiply(w[half], a);
      }
    }
    CB_UNROLL
    for (int r = 0; r < Rows; ++r) {
      CB_UNROLL
      for (int half = 0; half < 2; ++half) {
        F dot = Dot::finish(dots[r][half]);
        if (Form::kZeroPoints) dot = fma(weights.zero[half], splat(runs[r].offset), dot);
        sums[r][half] = fma(dot, weights.scale[half] * runs[r].scale, sums[r][half]);
      }
    }
  }

  // Unpacks the weights in registers, on their way from memory.
  template <int Rows>
  static void few_rows(const Run* runs, const char* panel, int64_t count, float* c,
                       int64_t c_stride) {
    F sums[Rows][2] = {};
    for (int64_t run = 0; run < count; ++run, runs += Rows) {
      const Weights weights(panel, run);
      tile<Rows>(
          runs, weights, [&](int step, int half) { return weights.unpack(step, half); }, sums);
    }
    scale_outputs(Rows, sums, panel, c, c_stride);
  }

  // Unpacks each run of weights once, for all the tiles.
  static void many_rows(int64_t rows, const Run* runs, const char* panel, int64_t count,
                        F (*sums)[2]) {
    for (int64_t run = 0; run < count; ++run, runs += rows) {
      const Weights weights(panel, run);
      Vector unpacked[kSteps][2];
      CB_UNROLL
      for (int i = 0; i < 2 * kSteps; ++i) unpacked[i / 2][i % 2] = weights.unpack(i / 2, i % 2);
      const auto source = [&](int step, int half) { return unpacked[step][half]; };
      int64_t row = 0;
      for (; row + Dot::kTileRows <= rows; row += Dot::kTileRows) {
        // Otherwise the compiler keeps some weights in registers, and spills the sums.
        asm("" : "+m"(unpacked));
        tile<Dot::kTileRows>(runs + row, weights, source, sums + row);
      }
      with_constant<Dot::kTileRows - 1>(rows - row, [&](auto n) __attribute__((always_inline)) {
        tile<n>(runs + row, weights, source, sums + row);
      });
    }
  }

  static CB_INLINE void scale_outputs(int64_t rows, const F (*sums)[2], const char* panel, float* c,
                                      int64_t c_stride) {
    for (int64_t r = 0; r < rows; ++r)
      for (int half = 0; half < 2; ++half)
        store(c + r * c_stride + half * kLanes,
              sums[r][half] * load_as<F>(panel + half * sizeof(F)));
  }
};

}  // namespace cb
