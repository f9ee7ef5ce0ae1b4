// AVX2 with the byte dot product: Alder Lake, Sierra Forest and later cores without AVX-512.
#pragma once

#include "simd/avx2_base.h"

namespace cb {

// 8 accumulators leave room for the weights, their scales and their zero points.
constexpr int kByteTileRows = 4;

CB_INLINE I dot_bytes(I sum, I w, I a) {
  sum = I(_mm256_dpbusd_avx_epi32(__m256i(sum), __m256i(w), __m256i(a)));
  CB_IN_REGISTER(sum);
  return sum;
}

CB_INLINE I dot_byte_pairs(I w, I a) { return I(_mm256_maddubs_epi16(__m256i(w), __m256i(a))); }

}  // namespace cb

#include "simd/vnni.h"

namespace cb {
using Dot4 = ByteDot<4>;
using Dot8 = ByteDot<8>;
}  // namespace cb
