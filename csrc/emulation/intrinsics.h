// Sends the intrinsics to the model. One that is missing here fails to compile.
#pragma once

#include "emulation/model.h"

// These are macros in <immintrin.h>, at least without optimization.
#undef _mm512_cvtps_ph
#undef _tile_zero
#undef _tile_loadd
#undef _tile_stored
#undef _tile_dpbsud
#undef _tile_dpbf16ps

#define _mm512_fmadd_ps cb::model::fmadd
#define _mm512_max_ps cb::model::max
#define _mm512_min_ps cb::model::min
#define _mm512_test_epi32_mask cb::model::test
#define _mm512_cvtepu16_epi32 cb::model::widen_u16
#define _mm512_cvtepi8_epi32 cb::model::widen_i8
#define _mm512_cvtepi8_epi16 cb::model::widen_i8_to_i16
#define _mm512_cvtsepi32_epi16 cb::model::narrow_to_i16
#define _mm512_cvtsepi32_epi8 cb::model::narrow_to_i8
#define _mm512_cvtph_ps cb::model::widen_f16
#define _mm512_cvtps_ph cb::model::narrow_to_f16
#define _mm512_shuffle_epi8 cb::model::shuffle_bytes
#define _mm512_maddubs_epi16 cb::model::maddubs
#define _mm512_madd_epi16 cb::model::madd
#define _mm256_dpbusd_avx_epi32 cb::model::dpbusd
#define _mm512_dpbusd_epi32 cb::model::dpbusd
#define _mm512_dpbf16_ps cb::model::dpbf16
#define _tile_loadconfig cb::model::tile_configure
#define _tile_release cb::model::tile_release
#define _tile_zero cb::model::tile_zero
#define _tile_loadd cb::model::tile_load
#define _tile_stored cb::model::tile_store
#define _tile_dpbsud cb::model::tile_dpbsud
#define _tile_dpbf16ps cb::model::tile_dpbf16
