// AVX-512 without VNNI: Skylake servers.
#pragma once

#include "simd/avx512_base.h"

namespace cb {

struct IntegerDot {
  using Vector = __m512i;
  // The sums take one cycle each, so more rows would only make more code.
  static constexpr int kTileRows = 4;

  static CB_INLINE Vector broadcast(const void* from) {
    return Vector(I{} + load_as<int32_t>(from));
  }
  // Multiplies 16-bit sums by factors, and adds neighbours.
  static CB_INLINE I add_pairs(Vector sums, Vector factors) {
    return I(_mm512_madd_epi16(sums, factors));
  }

  static CB_INLINE Vector in_order(Vector sum) {
    CB_IN_REGISTER(sum);
    return sum;
  }
};

struct Dot4 : IntegerDot {
  using Words = uint16_t __attribute__((vector_size(64)));
  using Activation = int8_t;
  static constexpr int kBlock = 32, kDepth = 4, kLargest = 127;

  static constexpr int shift(int k) { return k % 4 * 8 + k / 4 * 4; }
  static CB_INLINE Vector unpack(U word, int part) {
    return Vector((word >> (4 * part)) & 0x0f0f0f0f);
  }
  static CB_INLINE Vector multiply(Vector w, Vector a) { return _mm512_maddubs_epi16(w, a); }
  static CB_INLINE Vector accumulate(Vector sum, Vector w, Vector a) {
    return in_order(Vector(Words(sum) + Words(multiply(w, a))));
  }
  static CB_INLINE F finish(Vector sum) {
    return to_float(I(_mm512_madd_epi16(sum, Vector(I{} + 0x10001))));
  }
};

struct Dot8 : IntegerDot {
  using Activation = int8_t;
  static constexpr int kBlock = 32, kDepth = 4, kLargest = 126, kBias = 128;
  static constexpr bool kLimitsPairs = true;

  static constexpr int shift(int k) { return k * 8; }
  static CB_INLINE Vector unpack(U word, int) { return Vector(word ^ 0x80808080); }
  static CB_INLINE Vector multiply(Vector w, Vector a) {
    return _mm512_madd_epi16(_mm512_maddubs_epi16(w, a), Vector(I{} + 0x10001));
  }
  static CB_INLINE Vector accumulate(Vector sum, Vector w, Vector a) {
    return in_order(Vector(I(sum) + I(multiply(w, a))));
  }
  static CB_INLINE F finish(Vector sum) { return to_float(I(sum)); }
};

}  // namespace cb
