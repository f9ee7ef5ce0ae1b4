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

  // Multiplies 16-bit sums by factors, and adds neighbours.
  static CB_INLINE I add_pairs(Vector sums, Vector factors) {
    return I(_mm256_madd_epi16(sums, factors));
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

// Unsigned bytes times int8. maddubs adds two products in int16, and would saturate. So activations
// are scaled until the sum of a pair is in range too, which costs a fraction of a bit. The
// limit is even so that equal neighbours stay exact, and 255 * 127 fits. Widening to int16, or the
// sign trick, takes a third more instructions.
struct Dot8 : IntegerDot {
  using Activation = int8_t;
  static constexpr int kBlock = 32, kDepth = 4, kLargest = 126, kBias = 128;
  static constexpr bool kLimitsPairs = true;

  static constexpr int shift(int k) { return k * 8; }
  static CB_INLINE Vector unpack(U word, int) { return Vector(word ^ 0x80808080); }
  static CB_INLINE Vector multiply(Vector w, Vector a) {
    return _mm256_madd_epi16(_mm256_maddubs_epi16(w, a), _mm256_set1_epi16(1));
  }
  static CB_INLINE Vector accumulate(Vector sum, Vector w, Vector a) {
    return in_order(_mm256_add_epi32(sum, multiply(w, a)));
  }
  static CB_INLINE F finish(Vector sum) { return to_float(I(sum)); }
};

}  // namespace cb
