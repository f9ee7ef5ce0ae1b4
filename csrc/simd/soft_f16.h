// float16 for instruction sets that cannot convert it. Include this after load_u16 and store_ints.
#pragma once

namespace cb {

CB_INLINE F load(const F16* from) {
  const U half = load_u16(from), magnitude = half & 0x7fff;
  const U normal = (magnitude << 13) + (112u << 23), not_finite = (magnitude << 13) | 0x7f800000;
  const U subnormal = U(to_float(I(magnitude)) * 0x1p-24f);
  const U bits = I(magnitude) < 0x400 ? subnormal : I(magnitude) < 0x7c00 ? normal : not_finite;
  return F(bits | ((half & 0x8000) << 16));
}

CB_INLINE void store(F16* to, F x) {
  const U magnitude = U(x) & 0x7fffffff;
  const U normal = (magnitude - (112u << 23) + 0xfff + ((magnitude >> 13) & 1)) >> 13;
  // The last place of 0.5 is that of a subnormal half, so the sum rounds as needed.
  const U subnormal = U(F(magnitude) + 0.5f) - 0x3f000000;
  const U not_finite = I(magnitude) > 0x7f800000 ? U{} + 0x7e00 : U{} + 0x7c00;
  const U bits = I(magnitude) < (113 << 23)   ? subnormal
                 : I(magnitude) < (143 << 23) ? normal
                                              : not_finite;
  store_ints(reinterpret_cast<int16_t*>(to), I((bits << 16) | (U(x) & 0x80000000)) >> 16);
}

}  // namespace cb
