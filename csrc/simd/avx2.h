// AVX2 with FMA and F16C: 16 registers of 8 lanes.
#pragma once

#include <immintrin.h>

namespace cb {
constexpr int kLanes = 8;
}

#include "simd/types.h"

namespace cb {

// 6 rows of a panel are 12 accumulators, which leaves 2 registers for weights, 1 for the
// activation and 1 for unpacking. 8 or more hide the latency of two FMA units.
constexpr int kFloatTileRows = 6;

CB_INLINE F fma(F a, F b, F c) { return _mm256_fmadd_ps(a, b, c); }
// Both give `b` if either is NaN.
CB_INLINE F max(F a, F b) { return _mm256_max_ps(a, b); }
CB_INLINE F min(F a, F b) { return _mm256_min_ps(a, b); }
CB_INLINE bool any(I mask) { return _mm256_movemask_ps(F(mask)); }

CB_INLINE U load_u16(const void* from) { return U(_mm256_cvtepu16_epi32(load_as<__m128i>(from))); }

CB_INLINE __m128i narrow_to_i16(I x) {
  return _mm_packs_epi32(_mm256_castsi256_si128(__m256i(x)),
                         _mm256_extracti128_si256(__m256i(x), 1));
}

// The values must fit.
CB_INLINE void store_ints(int16_t* to, I x) { store_as(to, narrow_to_i16(x)); }
CB_INLINE void store_ints(int8_t* to, I x) {
  const __m128i words = narrow_to_i16(x);
  store_as(to, _mm_cvtsi128_si64(_mm_packs_epi16(words, words)));
}

CB_INLINE F load(const F16* from) { return _mm256_cvtph_ps(load_as<__m128i>(from)); }
CB_INLINE void store(F16* to, F x) { store_as(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }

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
