// AVX-512 with the byte and bfloat16 dot products: Zen 4 and later, and Cooper Lake.
#pragma once

#include "simd/avx512_vnni.h"

#define CB_HALF_PRODUCTS
#define CB_UNIT_HEADER "kernels/dpbf16_unit.h"
