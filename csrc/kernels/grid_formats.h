// The layouts of checkpoints that are already quantized to a grid, as by GPTQ and AWQ.
//
// Where their groups are not whole runs of neighbours, the inputs are sorted into slots by group,
// and some slots stay empty. The activations keep a scale for each 32, however large a group is:
// these weights are not rotated, and a scale for 128 raises SmolLM2's KL from 0.002 to 0.025.
#pragma once

#include "kernels/quantized_run.h"

namespace cb {

constexpr int kLargestShift = 3, kLargestGroup = 32 << kLargestShift;

// A weight is scale * (code - zero point). A group is 2^shift runs of 32 inputs: a tag for each
// output, and then the codes, which are held signed in 8 bits. A tag is a float32 scale whose
// lowest byte has made way for the unsigned zero point.
template <int Bits, class DotProduct>
struct GridFormat {
  using Dot = DotProduct;
  static constexpr bool kQuantized = true, kRepacked = true, kRotated = false;
  static constexpr int kBits = Bits, kPerWord = 32 / Bits, kRun = Dot::kBlock;
  static constexpr int kGroups = 1, kFewRows = Dot::kTileRows;
  static constexpr Offset kOffset = Offset::kZeroPoint;
  static constexpr float kOffsetUnit = 1;
  using Run = QuantizedRun<Dot, kGroups>;
  static constexpr int64_t kTagBytes = 2 * sizeof(U), kRunBytes = kRun / kPerWord * 2 * sizeof(U);
  static constexpr int64_t kMostPerRun = kTagBytes + kRunBytes;

  explicit GridFormat(int shift) : shift(shift) {}
  int group() const { return kRun << shift; }
  int64_t panel_bytes(int64_t inputs) const {
    return round_up(tags_at(ceil_div(inputs, group()) << shift), 64);
  }
  int64_t tags_at(int64_t run) const { return (run >> shift) * (kTagBytes + (kRunBytes << shift)); }
  int64_t codes_at(int64_t run) const { return ((run >> shift) + 1) * kTagBytes + run * kRunBytes; }
  int64_t stream_at(int64_t run) const { return codes_at(run); }

  // One run of a panel.
  struct Weights : RunScales<1> {
    CB_INLINE Weights(GridFormat form, const char* panel, int64_t run)
        : words(reinterpret_cast<decltype(words)>(panel + form.codes_at(run))) {
      CB_UNROLL
      for (int half = 0; half < 2; ++half) {
        const U tag = load_as<U>(panel + form.tags_at(run) + half * sizeof(U));
        scales[0][half] = F(tag & ~0xffu);
        // From the codes as Dot::unpack gives them.
        offsets[0][half] = to_float(I(tag & 0xff) - (Bits == 8 ? 128 - kCodeBias<Dot> : 0));
      }
    }

    CB_INLINE typename Dot::Vector unpack(int step, int half) const {
      constexpr int kParts = kPerWord / Dot::kDepth;
      return Dot::unpack(load_as<U>(words[step / kParts][half]), step % kParts);
    }

    const uint32_t (*words)[2][kLanes];
  };

  // The weights of one output and run.
  void read_run(const char* panel, int64_t run, int output, float (&values)[kRun]) const {
    const Weights weights(*this, panel, run);
    const int half = output / kLanes, lane = output % kLanes;
    const float zero = weights.offsets[0][half][lane] - kCodeBias<Dot>;
    for (int k = 0; k < kRun; ++k) {
      const uint32_t bits = weights.words[k / kPerWord][half][lane] >> Dot::shift(k % kPerWord);
      values[k] =
          weights.scales[0][half][lane] * ((Bits == 4 ? int(bits & 15) : int8_t(bits)) - zero);
    }
  }

  int shift;
};

}  // namespace cb
