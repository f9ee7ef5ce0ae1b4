// What the ARM variants share: Advanced SIMD, with 32 registers of 4 lanes.
#pragma once

#include <arm_neon.h>

namespace cb {
constexpr int kLanes = 4;
}

#include "simd/types.h"

namespace cb {

// 16 accumulators cover the latency of four FMA units. An FMA takes its activation from a lane,
// so a row costs one scalar load and no broadcast.
constexpr int kFloatTileRows = 8;

CB_INLINE F fma(F a, F b, F c) { return vfmaq_f32(c, a, b); }
// Both give `b` if either is NaN, which neither FMAX nor FMAXNM does.
CB_INLINE F max(F a, F b) { return a > b ? a : b; }
CB_INLINE F min(F a, F b) { return a < b ? a : b; }
CB_INLINE bool any(I mask) { return vmaxvq_u32(U(mask)); }

CB_INLINE U load_u16(const void* from) { return vmovl_u16(load_as<uint16x4_t>(from)); }

CB_INLINE U look_up(const char* table, U bytes) {
  return U(vqtbl1q_u8(load_as<uint8x16_t>(table), uint8x16_t(bytes)));
}

// The values must fit.
CB_INLINE void store_ints(int16_t* to, I x) { store_as(to, vmovn_s32(x)); }
CB_INLINE void store_ints(int8_t* to, I x) {
  const int16x4_t words = vmovn_s32(x);
  store_as(to, int32x2_t(vmovn_s16(vcombine_s16(words, words)))[0]);
}

CB_INLINE F load(const F16* from) { return vcvt_f32_f16(load_as<float16x4_t>(from)); }
CB_INLINE void store(F16* to, F x) { store_as(to, vcvt_f16_f32(x)); }

// Weights and activations as signed bytes, four inputs to a lane. simd/generic.h describes the
// members.
template <int Bits>
struct ByteLanes {
  using Vector = int8x16_t;
  using Activation = int8_t;
  static constexpr int kBlock = 32, kDepth = 4, kLargest = 127;

  static constexpr int shift(int k) { return k % 4 * 8 + k / 4 * 4; }
  static CB_INLINE Vector unpack(U word, int part) {
    if (Bits == 8) return Vector(word);
    return Vector(part ? uint8x16_t(word) >> 4 : uint8x16_t(word) & 15);
  }
};

}  // namespace cb
