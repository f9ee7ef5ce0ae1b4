// The integer products of plain AVX2.
#pragma once

#include "simd/avx2_base.h"

namespace cb {

// What the two integer products share. simd/generic.h describes the members.
struct IntegerDot {
  using Vector = __m256i;
  // 8 accumulators, 2 weights and an activation leave room for the products in flight.
  static constexpr int kTileRows = 4;

  // A float broadcast needs only the load unit.
  static CB_INLINE Vector broadcast(const void* from) {
    return Vector(splat(load_as<float>(from)));
  }

  // Keeps GCC from reordering a chain of sums into a tree, which spills the tile.
  static CB_INLINE Vector in_order(Vector sum) {
    asm("" : "+x"(sum));
    return sum;
  }
};

// Unsigned nibbles times int8. A block is 16 products of at most 15 * 127 per int16: no overflow.
struct Dot4 : IntegerDot {
  using Activation = int8_t;
  static constexpr int kBlock = 32, kDepth = 4, kLargest = 127;

  static constexpr int shift(int k) { return k % 4 * 8 + k / 4 * 4; }
  static CB_INLINE Vector unpack(U word, int part) {
    return Vector((word >> (4 * part)) & 0x0f0f0f0f);
  }
  static CB_INLINE Vector multiply(Vector w, Vector a) { return _mm256_maddubs_epi16(w, a); }
  static CB_INLINE Vector accumulate(Vector sum, Vector w, Vector a) {
    return in_order(_mm256_add_epi16(sum, multiply(w, a)));
  }
  static CB_INLINE F finish(Vector sum) {
    return to_float(I(_mm256_madd_epi16(sum, _mm256_set1_epi16(1))));
  }
};

// int8 widened to int16, times int16. maddubs would saturate, and the sign trick that avoids it
// takes as many instructions as this with coarser activations. 64 * 127 * 32767 fits in int32.
struct Dot8 : IntegerDot {
  using Activation = int16_t;
  static constexpr int kBlock = 64, kDepth = 2, kLargest = 32767;

  static constexpr int shift(int k) { return k % 2 * 16 + k / 2 * 8; }
  static CB_INLINE Vector unpack(U word, int part) {
    return _mm256_srai_epi16(part ? Vector(word) : _mm256_slli_epi16(Vector(word), 8), 8);
  }
  static CB_INLINE Vector multiply(Vector w, Vector a) { return _mm256_madd_epi16(w, a); }
  static CB_INLINE Vector accumulate(Vector sum, Vector w, Vector a) {
    return in_order(_mm256_add_epi32(sum, multiply(w, a)));
  }
  static CB_INLINE F finish(Vector sum) { return to_float(I(sum)); }
};

}  // namespace cb
