// The places where a variant can put a matrix unit to work. None may make a row's result
// depend on the other rows. A simd header names its specializations' header in CB_UNIT_HEADER.
#pragma once

#include "kernels/panel.h"

namespace cb {

// So many inputs of a panel of floats stay in L1 while all the rows pass them.
constexpr int kFloatRun = 256;

// With 32 wide registers, whole tiles make up 16 streams and a block of rows.
template <class Dot>
constexpr int kCoarseTileRows = kLanes == 16 ? 8 : Dot::kTileRows;

// The product for float weights W. A specialization replaces multiply_panels with its own static
// `multiply`, which is given a depth that is a multiple of kPadding.
template <class W>
struct FloatUnit {
  static constexpr bool kPresent = false;
  using Activation = float;           // BF16 is allowed for BF16 weights only.
  static constexpr int kDepth = 1;    // Above 1, a panel is [input / kDepth][kPanel][kDepth].
  static constexpr int kPadding = 1;  // Zeros fill weights and activations up to a multiple.
};

// An integer product may have a class Unit, which is made from one run of unpacked weights. Its
// multiply(values, row_bytes, dots) gives the exact sums for kRows rows.
template <class Dot, class = void>
constexpr bool kHasUnit = false;
template <class Dot>
constexpr bool kHasUnit<Dot, std::void_t<typename Dot::Unit>> = true;

// Lives for as long as such Units are in use, for hardware that has to be set up.
template <class Dot>
struct UnitSession {};

// The same for a coarse product. A specialization's `multiply` is given one run of up to kPanels
// panels, hands the exact sums to their scalers, and returns how many rows it took. All have been
// added when the unit ends.
template <class Dot, class Scaler>
struct CoarseUnit {
  static constexpr bool kPresent = false;
  static constexpr int kPanels = 1, kFewRows = kCoarseTileRows<Dot>;
  explicit CoarseUnit(int64_t /* rows */) {}
};

// Applies `step` to independent sums, and returns how often. Each unit's static `spin(rounds)` does
// so with its instruction, and returns its multiply-adds: see peak.cpp.
template <class Sum, int Chains, class Step>
CB_INLINE double spin_chains(int64_t rounds, Step step) {
  Sum ends[Chains] = {}, sums[Chains];
  asm volatile("" : "+m"(ends));
  CB_UNROLL
  for (int i = 0; i < Chains; ++i) sums[i] = ends[i];
  for (int64_t round = 0; round < rounds; ++round) {
    CB_UNROLL
    for (int i = 0; i < Chains; ++i) step(sums[i]);
  }
  CB_UNROLL
  for (int i = 0; i < Chains; ++i) ends[i] = sums[i];
  asm volatile("" : "+m"(ends));
  return double(rounds) * Chains;
}

// What Dot::unpack adds to an 8-bit code, for instructions that want unsigned weights.
template <class Dot, class = void>
constexpr int kCodeBias = 0;
template <class Dot>
constexpr int kCodeBias<Dot, std::void_t<decltype(Dot::kBias)>> = Dot::kBias;

// Whether kLargest must also bound the sum of activations 2i and 2i + 1.
template <class Dot, class = void>
constexpr bool kLimitsPairs = false;
template <class Dot>
constexpr bool kLimitsPairs<Dot, std::void_t<decltype(Dot::kLimitsPairs)>> = Dot::kLimitsPairs;

}  // namespace cb

#ifdef CB_UNIT_HEADER
#include CB_UNIT_HEADER
#endif
