// The integer product on ARM's SDOT. simd/generic.h describes the members.
#pragma once

#include "simd/neon_base.h"

namespace cb {

template <int Bits>
struct SignedDot : ByteLanes<Bits> {
  using Vector = int8x16_t;
  static constexpr int kTileRows = 4;

  // SDOT takes its activations from a lane. A real broadcast would occupy a vector unit.
  static CB_INLINE float broadcast(const int8_t* from) { return load_as<float>(from); }
  static CB_INLINE I multiply(Vector w, float a) { return accumulate(I{}, w, a); }
  static CB_INLINE I accumulate(I sum, Vector w, float a) {
    // The intrinsic wants a whole vector, and GCC would spend an instruction on filling it.
    asm("sdot %0.4s, %1.16b, %2.4b[0]" : "+w"(sum) : "w"(w), "w"(a));
    return sum;
  }
  static CB_INLINE F finish(I sum) { return to_float(sum); }
};

}  // namespace cb
