// Any 64-bit ARM CPU. Integer products widen, since there is no dot product.
#pragma once

#include "simd/neon_base.h"

namespace cb {

template <int Bits>
struct WideningDot : ByteLanes<Bits> {
  using Vector = int8x16_t;
  // A sum is two registers, so these are 16, with room for the products in flight.
  static constexpr int kTileRows = 4;

  static CB_INLINE Vector broadcast(const int8_t* from) {
    return Vector(vdupq_n_s32(load_as<int32_t>(from)));
  }
};

// An int16 takes 8 products of at most 15 * 127.
struct Dot4 : WideningDot<4> {
  struct Sum {
    int16x8_t low, high;
  };

  static CB_INLINE Sum multiply(Vector w, Vector a) {
    return {vmull_s8(vget_low_s8(w), vget_low_s8(a)), vmull_high_s8(w, a)};
  }
  static CB_INLINE Sum accumulate(Sum sum, Vector w, Vector a) {
    return {vmlal_s8(sum.low, vget_low_s8(w), vget_low_s8(a)), vmlal_high_s8(sum.high, w, a)};
  }
  static CB_INLINE F finish(Sum sum) {
    return to_float(vpaddlq_s16(vpaddq_s16(sum.low, sum.high)));
  }
};

// Three products could overflow an int16, so each is added to an int32 at once.
struct Dot8 : WideningDot<8> {
  struct Sum {
    int32x4_t low, high;
  };

  static CB_INLINE Sum multiply(Vector w, Vector a) {
    const Dot4::Sum products = Dot4::multiply(w, a);
    return {vpaddlq_s16(products.low), vpaddlq_s16(products.high)};
  }
  static CB_INLINE Sum accumulate(Sum sum, Vector w, Vector a) {
    const Dot4::Sum products = Dot4::multiply(w, a);
    return {vpadalq_s16(sum.low, products.low), vpadalq_s16(sum.high, products.high)};
  }
  static CB_INLINE F finish(Sum sum) { return to_float(vpaddq_s32(sum.low, sum.high)); }
};

}  // namespace cb
