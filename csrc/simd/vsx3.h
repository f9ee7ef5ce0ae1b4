// POWER9. Built for it, simd/vsx_base.h converts float16 in hardware and broadcasts as it loads.
#pragma once

#include "simd/vsx.h"
