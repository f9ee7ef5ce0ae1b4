// What all integer products share: activations and scales for one run of 32 inputs.
#pragma once

#include "kernels/unit.h"

namespace cb {

// How a format moves its codes away from the weights that they stand for.
enum class Offset {
  kNone,       // scale * code
  kConstant,   // scale * (code - a constant of the format)
  kZeroPoint,  // scale * (code - zero point)
  kMinimum,    // scale * code - minimum
};

// A run has one or two groups of weights, each with scales of its own.
template <class Dot, int Groups>
struct QuantizedRun {
  typename Dot::Activation values[Dot::kBlock];
  float scale;
  float offsets[Groups];  // What the constant, or each unit of the other offsets, adds.
};

// Of both halves of a panel. `offsets` are zero points or minimums.
template <int Groups>
struct RunScales {
  F scales[Groups][2], offsets[Groups][2];
};

// What Dot multiplies at a step, from the four bytes of each output that the step lies in.
template <class Dot>
CB_INLINE typename Dot::Vector vector_of_bytes(U bytes, int step) {
  if constexpr (Dot::kDepth == 4)
    return typename Dot::Vector(bytes);
  else
    return to_float(I(bytes << (24 - step % 4 * 8)) >> 24);
}

}  // namespace cb
