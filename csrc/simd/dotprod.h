// ARM with the int8 dot product: Neoverse N1 (Graviton2, Ampere Altra) and later.
#pragma once

#include "simd/sdot.h"

namespace cb {

using Dot4 = SignedDot<4>;
using Dot8 = SignedDot<8>;

}  // namespace cb
