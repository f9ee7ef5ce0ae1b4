// The instructions beyond AVX2 that the kernels use, in software, because qemu has none of them.
// Only `build.py --emulate` builds this. It shows that results are right, and nothing about speed.
#pragma once

#include <immintrin.h>

#include <cstdint>

#pragma GCC visibility push(default)
namespace cb::model {

__m512 fmadd(__m512 a, __m512 b, __m512 c);
__m512 max(__m512 a, __m512 b);
__m512 min(__m512 a, __m512 b);
uint16_t test(__m512i a, __m512i b);
__m512i widen_u16(__m256i x);
__m512i widen_i8(__m128i x);
__m512i widen_i8_to_i16(__m256i x);
__m256i narrow_to_i16(__m512i x);
__m128i narrow_to_i8(__m512i x);
__m512 widen_f16(__m256i x);
__m256i narrow_to_f16(__m512 x, int rounding);
__m512i shuffle_bytes(__m512i table, __m512i bytes);
__m512i maddubs(__m512i a, __m512i b);
__m512i madd(__m512i a, __m512i b);
__m256i dpbusd(__m256i sum, __m256i a, __m256i b);
__m512i dpbusd(__m512i sum, __m512i a, __m512i b);
__m512 dpbf16(__m512 sum, __m512bh a, __m512bh b);

// These abort where the hardware would fault.
void tile_configure(const void* shapes);
void tile_release();
void tile_zero(int tile);
void tile_load(int tile, const void* from, int64_t stride);
void tile_store(int tile, void* to, int64_t stride);
void tile_dpbsud(int sums, int a, int b);
void tile_dpbf16(int sums, int a, int b);

}  // namespace cb::model
#pragma GCC visibility pop
