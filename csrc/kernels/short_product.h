// Bytes times 16-bit integers, for attention over an int8 cache. One instruction does the work of
// two FMAs, and the bytes never become floats. A panel is [input / 2][kPanel][2].
#pragma once

#include "kernels/panel.h"

namespace cb {

#ifdef CB_SHORT_PRODUCTS
constexpr bool kHasShortProducts = true;
#else
constexpr bool kHasShortProducts = false;
#endif

// Turns floats, in 32s, into such integers where they are, and returns their scale. No sum of
// `depth` products with bytes can overflow. If the largest magnitude is not finite, nor is the
// scale.
CB_INLINE float shorten(float* x, int64_t count, float largest, int64_t depth) {
  const float limit = depth <= 512 ? 32767 : INT32_MAX / 128 / depth - 1;
  auto* to = reinterpret_cast<int16_t*>(x);
  if (largest > 1e-30f && largest < kInfinity) {
    const F factor = splat(limit / largest);
    for (const float* end = x + count; x < end; x += 32, to += 32) {
      CB_UNROLL
      for (int i = 0; i < 32; i += kLanes) store_ints(to + i, round_to_int(load(x + i) * factor));
    }
  } else {
    std::memset(to, 0, count * sizeof *to);
  }
  return largest * (1 / limit);
}

struct ShortRows {
  int64_t count;
  const int16_t* values;
  int64_t stride;
  const float* scales;
};

// As multiply_panels, for an even depth. In short_product.cpp.
void multiply_shorts(const ShortRows& rows, int64_t panels, const int8_t* w, int64_t panel_stride,
                     int64_t depth, float* c, int64_t c_stride, bool add, const Prefetch& next);

}  // namespace cb
