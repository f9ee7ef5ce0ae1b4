// POWER8 and later.
#pragma once

#include "simd/vsx_base.h"

namespace cb {

using Dot4 = MultiplySum<4>;
using Dot8 = MultiplySum<8>;

}  // namespace cb
