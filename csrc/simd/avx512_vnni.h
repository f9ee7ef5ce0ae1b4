// AVX-512 with the byte dot product: Cascade Lake and Ice Lake.
#pragma once

#include "simd/vnni512.h"

namespace cb {
using Dot4 = ByteDot<4>;
using Dot8 = ByteDot<8>;
}  // namespace cb
