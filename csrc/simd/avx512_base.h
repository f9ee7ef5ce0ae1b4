// What the AVX-512 variants share: 32 registers of 16 lanes.
#pragma once

#include "simd/x86.h"

namespace cb {
constexpr int kLanes = 16;
}

#include "simd/types.h"

namespace cb {

// 16 accumulators are twice what two FMA units need. More rows would fit, but their addresses
// would not fit the general registers.
constexpr int kFloatTileRows = 8;

CB_INLINE F fma(F a, F b, F c) { return _mm512_fmadd_ps(a, b, c); }
// Both give `b` if either is NaN.
CB_INLINE F max(F a, F b) { return _mm512_max_ps(a, b); }
CB_INLINE F min(F a, F b) { return _mm512_min_ps(a, b); }
CB_INLINE bool any(I mask) { return _mm512_test_epi32_mask(__m512i(mask), __m512i(mask)); }

CB_INLINE U load_u16(const void* from) { return U(_mm512_cvtepu16_epi32(load_as<__m256i>(from))); }

// The values must fit.
CB_INLINE void store_ints(int16_t* to, I x) { store_as(to, _mm512_cvtsepi32_epi16(__m512i(x))); }
CB_INLINE void store_ints(int8_t* to, I x) { store_as(to, _mm512_cvtsepi32_epi8(__m512i(x))); }

CB_INLINE I load_ints(const int8_t* from) {
  return I(_mm512_cvtepi8_epi32(load_as<__m128i>(from)));
}

// For kernels/short_product.h: a lane is two 16-bit integers.
#define CB_SHORT_PRODUCTS
CB_INLINE I load_shorts(const int8_t* from) {
  return I(_mm512_cvtepi8_epi16(load_as<__m256i>(from)));
}
CB_INLINE I splat_bits(const void* from) { return I{} + load_as<int32_t>(from); }
CB_INLINE I dot_shorts(I sum, I a, I b) {
#ifdef __AVX512VNNI__
  sum = I(_mm512_dpwssd_epi32(__m512i(sum), __m512i(a), __m512i(b)));
#else
  sum += I(_mm512_madd_epi16(__m512i(a), __m512i(b)));
#endif
  CB_IN_REGISTER(sum);
  return sum;
}

CB_INLINE U look_up(const char* table, U bytes) {
  return U(_mm512_shuffle_epi8(load_as<__m512i>(table), __m512i(bytes)));
}
CB_INLINE F load(const F16* from) { return _mm512_cvtph_ps(load_as<__m256i>(from)); }
CB_INLINE void store(F16* to, F x) { store_as(to, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }

}  // namespace cb
