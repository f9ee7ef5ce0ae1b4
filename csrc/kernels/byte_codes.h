// Numbers of one byte that widen to float16 by a shift and a mask, so that the float products serve
// them as they are.
#pragma once

#include "kernels/panel.h"

#ifdef __AVX2__
#include "simd/x86.h"
#endif

namespace cb {

enum class Float8 : int8_t {};

// A sign bit, and 7 bits that go to bit `shift` of a float16.
struct ByteCode {
  int shift;
  float largest;  // As that float16.

  // The nearest codes, as signed bytes. Larger values saturate.
  CB_INLINE I encode(F x) const {
    const F size = min(abs(x), splat(largest));
    // Below 2^-14, a float16 has the steps of that exponent and no leading 1.
    const I exponent = I(max(size, splat(0x1p-14f))) >> 23;
    const I steps = round_to_int(size * F((254 + 10 - shift - exponent) << 23));
    return (((exponent - (127 - 14)) << (10 - shift)) + steps) | ((I(x) >> 31) & -128);
  }

  CB_INLINE void widen(const Float8* from, int64_t count, F16* to) const {
    const int16_t mask = int16_t(0x8000 | 0x7f << shift), factor = 1 << shift;
    const auto sixteen = [&](int64_t i) __attribute__((always_inline)) {
      using Words = int16_t __attribute__((vector_size(32)));
#ifdef __AVX2__  // GCC 12 would convert in two halves.
      const auto words = Words(_mm256_cvtepi8_epi16(load_as<__m128i>(from + i)));
#else
      using Bytes = int8_t __attribute__((vector_size(16)));
      const auto words = __builtin_convertvector(load_as<Bytes>(from + i), Words);
#endif
      store_as(to + i, (words * factor) & mask);
    };
    int64_t i = 0;
    for (; i + 64 <= count; i += 64) {
      CB_UNROLL
      for (int part = 0; part < 64; part += 16) sixteen(i + part);
    }
    for (; i + 16 <= count; i += 16) sixteen(i);
    for (; i < count; ++i) to[i] = widen(from[i]);
  }

  CB_INLINE F16 widen(Float8 number) const {
    const int code = int(number);
    return {uint16_t((code & 0x80) << 8 | (code & 0x7f) << shift)};
  }
};

// float8_e4m3fn over 256, and float8_e5m2.
constexpr ByteCode kE4M3{7, 448.f / 256}, kE5M2{8, 57344.f};

}  // namespace cb
