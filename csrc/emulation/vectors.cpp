// The vector instructions are SIMDe's, but for some conversions that it lacks.
#include <simde/x86/avx512/cvts.h>
#include <simde/x86/avx512/dpbf16.h>
#include <simde/x86/avx512/dpbusd.h>
#include <simde/x86/avx512/fmadd.h>
#include <simde/x86/avx512/madd.h>
#include <simde/x86/avx512/maddubs.h>
#include <simde/x86/avx512/max.h>
#include <simde/x86/avx512/min.h>
#include <simde/x86/avx512/shuffle.h>
#include <simde/x86/avx512/test.h>

#include <cstdlib>
#include <cstring>

#include "emulation/model.h"

namespace cb::model {
namespace {

template <class To, class From>
To part(const From& from, int index = 0) {
  To to;
  std::memcpy(&to, reinterpret_cast<const char*>(&from) + index * sizeof to, sizeof to);
  return to;
}

}  // namespace

__m512 fmadd(__m512 a, __m512 b, __m512 c) { return simde_mm512_fmadd_ps(a, b, c); }
__m512 max(__m512 a, __m512 b) { return simde_mm512_max_ps(a, b); }
__m512 min(__m512 a, __m512 b) { return simde_mm512_min_ps(a, b); }
uint16_t test(__m512i a, __m512i b) { return simde_mm512_test_epi32_mask(a, b); }
__m256i narrow_to_i16(__m512i x) { return simde_mm512_cvtsepi32_epi16(x); }
__m128i narrow_to_i8(__m512i x) { return simde_mm512_cvtsepi32_epi8(x); }
__m512i shuffle_bytes(__m512i table, __m512i bytes) {
  return simde_mm512_shuffle_epi8(table, bytes);
}
__m512i maddubs(__m512i a, __m512i b) { return simde_mm512_maddubs_epi16(a, b); }
__m512i madd(__m512i a, __m512i b) { return simde_mm512_madd_epi16(a, b); }
__m256i dpbusd(__m256i sum, __m256i a, __m256i b) { return simde_mm256_dpbusd_epi32(sum, a, b); }
__m512i dpbusd(__m512i sum, __m512i a, __m512i b) { return simde_mm512_dpbusd_epi32(sum, a, b); }

__m512 dpbf16(__m512 sum, __m512bh a, __m512bh b) {
  return simde_mm512_dpbf16_ps(sum, simde__m512bh(a), simde__m512bh(b));
}

__m512i widen_i8(__m128i x) {
  const __m256i halves[] = {_mm256_cvtepi8_epi32(x), _mm256_cvtepi8_epi32(_mm_srli_si128(x, 8))};
  return part<__m512i>(halves);
}

__m512i widen_i8_to_i16(__m256i x) {
  const __m256i halves[] = {_mm256_cvtepi8_epi16(part<__m128i>(x, 0)),
                            _mm256_cvtepi8_epi16(part<__m128i>(x, 1))};
  return part<__m512i>(halves);
}

__m512i widen_u16(__m256i x) {
  const __m256i halves[] = {_mm256_cvtepu16_epi32(part<__m128i>(x, 0)),
                            _mm256_cvtepu16_epi32(part<__m128i>(x, 1))};
  return part<__m512i>(halves);
}

__m512 widen_f16(__m256i x) {
  const __m256 halves[] = {_mm256_cvtph_ps(part<__m128i>(x, 0)),
                           _mm256_cvtph_ps(part<__m128i>(x, 1))};
  return part<__m512>(halves);
}

__m256i narrow_to_f16(__m512 x, int rounding) {
  if (rounding != _MM_FROUND_TO_NEAREST_INT) std::abort();
  return _mm256_set_m128i(_mm256_cvtps_ph(part<__m256>(x, 1), _MM_FROUND_TO_NEAREST_INT),
                          _mm256_cvtps_ph(part<__m256>(x, 0), _MM_FROUND_TO_NEAREST_INT));
}

}  // namespace cb::model
