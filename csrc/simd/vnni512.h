// The byte dot product on 16 lanes.
#pragma once

#include "simd/avx512_base.h"

namespace cb {

// 12 accumulators cover two units with a latency of 5.
constexpr int kByteTileRows = 6;

CB_INLINE I dot_bytes(I sum, I w, I a) {
  sum = I(_mm512_dpbusd_epi32(__m512i(sum), __m512i(w), __m512i(a)));
  CB_IN_REGISTER(sum);
  return sum;
}

CB_INLINE I dot_byte_pairs(I w, I a) { return I(_mm512_maddubs_epi16(__m512i(w), __m512i(a))); }

}  // namespace cb

#include "simd/vnni.h"
