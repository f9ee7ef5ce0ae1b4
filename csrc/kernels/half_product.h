// bfloat16 times bfloat16, for attention where one instruction does the work of two FMAs. The
// panels are those of short_product.h.
#pragma once

#include "kernels/panel.h"

namespace cb {

// The AVX-512 variants share their attention, which asks this at run time.
constexpr bool kMayHaveHalfProducts = kLanes == 16;
bool has_half_products();

// As multiply_panels, for an even depth. In half_product.cpp.
void multiply_halves(int64_t rows, int64_t panels, const BF16* a, int64_t a_stride, const BF16* w,
                     int64_t panel_stride, int64_t depth, float* c, int64_t c_stride, bool add,
                     const Prefetch& next);

}  // namespace cb
