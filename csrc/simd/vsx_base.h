// What the POWER variants share: little-endian VSX. It has 64 registers of 4 lanes, of which the
// integer instructions reach 32.
#pragma once

#include <altivec.h>
#undef bool
#undef pixel
#undef vector

namespace cb {
constexpr int kLanes = 4;
}

#include "simd/types.h"

namespace cb {

using Halfwords = int16_t __attribute__((vector_size(16)));
using Doublewords = uint64_t __attribute__((vector_size(16)));
using SignedOctets = int8_t __attribute__((vector_size(16)));
using Octets = uint8_t __attribute__((vector_size(16)));

// 16 accumulators cover the latency of the FMA units: two of 6 or 7 cycles, or POWER10's four.
constexpr int kFloatTileRows = 8;

CB_INLINE F fma(F a, F b, F c) { return vec_madd(a, b, c); }
// Both give `b` if either is NaN, which XVMAXSP does not.
CB_INLINE F max(F a, F b) { return a > b ? a : b; }
CB_INLINE F min(F a, F b) { return a < b ? a : b; }
CB_INLINE bool any(I mask) { return vec_any_ne(mask, I{}); }

CB_INLINE U load_u16(const void* from) {
  return U(vec_mergeh(Halfwords(vec_splats(load_as<unsigned long long>(from))), Halfwords{}));
}

CB_INLINE U look_up(const char* table, U bytes) {
  return U(vec_perm(load_as<Octets>(table), load_as<Octets>(table), Octets(bytes)));
}

// The values must fit.
CB_INLINE void store_ints(int16_t* to, I x) { store_as(to, Doublewords(vec_pack(x, x))[0]); }
CB_INLINE void store_ints(int8_t* to, I x) {
  const Halfwords halves = vec_pack(x, x);
  store_as(to, I(vec_pack(halves, halves))[0]);
}

// For kernels/short_product.h: a lane is two 16-bit integers.
#define CB_SHORT_PRODUCTS
CB_INLINE I load_shorts(const int8_t* from) {
  return I(vec_unpackh(SignedOctets(vec_splats(load_as<unsigned long long>(from)))));
}
CB_INLINE I splat_bits(const void* from) { return vec_splats(load_as<int32_t>(from)); }
CB_INLINE I dot_shorts(I sum, I a, I b) { return vec_msum(Halfwords(a), Halfwords(b), sum); }

#ifdef __POWER9_VECTOR__
CB_INLINE F load(const F16* from) {
  F x;
  asm("xvcvhpsp %x0, %x1" : "=wa"(x) : "wa"(load_u16(from)));
  return x;
}

CB_INLINE void store(F16* to, F x) {
  I bits;
  asm("xvcvsphp %x0, %x1" : "=wa"(bits) : "wa"(x));
  store_ints(reinterpret_cast<int16_t*>(to), bits);
}
#endif

// Unsigned weights times signed activations, four to a lane. simd/generic.h describes the members.
template <int Bits>
struct MultiplySum {
  using Vector = Octets;
  using Activation = int8_t;
  static constexpr int kTileRows = 4;
  static constexpr int kBlock = 32, kDepth = 4, kLargest = 127;
  static constexpr int kBias = Bits == 8 ? 128 : 0;

  static constexpr int shift(int k) { return k % 4 * 8 + k / 4 * 4; }
  static CB_INLINE Vector unpack(U word, int part) {
    if (Bits == 8) return Octets(word) ^ 128;
    return part ? Octets(word) >> 4 : Octets(word) & 15;
  }
  static CB_INLINE SignedOctets broadcast(const int8_t* from) {
    return SignedOctets(vec_splats(load_as<int32_t>(from)));
  }
  static CB_INLINE I multiply(Vector w, SignedOctets a) { return accumulate(I{}, w, a); }
  static CB_INLINE I accumulate(I sum, Vector w, SignedOctets a) { return vec_msum(a, w, sum); }
  static CB_INLINE F finish(I sum) { return to_float(sum); }
};

}  // namespace cb

#ifndef __POWER9_VECTOR__
#include "simd/soft_f16.h"
#endif
