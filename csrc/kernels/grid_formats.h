// The layouts of checkpoints that are already quantized to a grid, as by GPTQ and AWQ.
//
// Where their groups are not whole runs of neighbours, the inputs are sorted into slots by group,
// and some slots stay empty.
#pragma once

#include "kernels/coarse_run.h"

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

// The same bytes, where a group has 128 inputs or more: they are multiplied 128 at a time.
template <int Bits, class Dot>
struct CoarseGrid {
  using Grid = GridFormat<Bits, Dot>;
  static constexpr bool kQuantized = true, kRotated = false, kInPlace = false;
  static constexpr int kBits = Bits, kLeastShift = 2, kRun = kPiece << kLeastShift;
  static constexpr Offset kOffset = Offset::kZeroPoint;
  using Run = CoarseRun<kRun>;
  static constexpr int64_t kRunBytes = Grid::kTagBytes + kRun / kPiece * Grid::kRunBytes;

  static int64_t padded(int64_t inputs) { return round_up(inputs, kRun); }
  int64_t panel_bytes(int64_t inputs) const { return grid.panel_bytes(inputs); }
  int64_t stream_at(int64_t run) const { return grid.codes_at(run << kLeastShift); }

  CB_INLINE RunScales<1> scales(const char* panel, int64_t run) const {
    RunScales<1> scales = typename Grid::Weights(grid, panel, run << kLeastShift);
    if (kPairSums) scales.offsets[0][0] -= kMiddleNibble, scales.offsets[0][1] -= kMiddleNibble;
    return scales;
  }

  CB_INLINE Piece<Bits, false, Bits == 8 ? kCodeBias<Dot8> : 0> piece(const char* panel,
                                                                      int64_t run, int i) const {
    return {panel + stream_at(run) + i * Grid::kRunBytes};
  }

  Grid grid;
};

template <int Bits, class Dot>
constexpr bool kIsCoarse<CoarseGrid<Bits, Dot>> = true;

// Calls body(form) with the form in which a format is multiplied.
template <class Form, class Body>
auto as_multiplied(Form form, Body&& body) {
  return body(form);
}

template <int Bits, class Dot, class Body>
auto as_multiplied(GridFormat<Bits, Dot> form, Body&& body) {
  // Nothing bounds the norms of these bytes, so their pair sums could overflow.
  if constexpr (Bits == 4 || !kPairSums)
    if (form.shift >= CoarseGrid<Bits, Dot>::kLeastShift) return body(CoarseGrid<Bits, Dot>{form});
  return body(form);
}

}  // namespace cb
