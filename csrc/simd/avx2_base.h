// AVX2 with FMA and F16C: 16 registers of 8 lanes.
#pragma once

#include "simd/x86.h"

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

CB_INLINE I load_ints(const int8_t* from) {
  return I(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load_as<int64_t>(from))));
}

// For kernels/short_product.h: a lane is two 16-bit integers.
#define CB_SHORT_PRODUCTS
CB_INLINE I load_shorts(const int8_t* from) {
  return I(_mm256_cvtepi8_epi16(load_as<__m128i>(from)));
}
// A float broadcast needs only the load unit.
CB_INLINE I splat_bits(const void* from) { return I(splat(load_as<float>(from))); }
CB_INLINE I dot_shorts(I sum, I a, I b) {
#ifdef __AVXVNNI__
  sum = I(_mm256_dpwssd_avx_epi32(__m256i(sum), __m256i(a), __m256i(b)));
  CB_IN_REGISTER(sum);
#else
  // GCC would move the sums from register to register.
  asm("vpaddd %1, %0, %0" : "+x"(sum) : "x"(_mm256_madd_epi16(__m256i(a), __m256i(b))));
#endif
  return sum;
}

CB_INLINE U look_up(const char* table, U bytes) {
  return U(_mm256_shuffle_epi8(load_as<__m256i>(table), __m256i(bytes)));
}
CB_INLINE F load(const F16* from) { return _mm256_cvtph_ps(load_as<__m128i>(from)); }
CB_INLINE void store(F16* to, F x) { store_as(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }

}  // namespace cb
