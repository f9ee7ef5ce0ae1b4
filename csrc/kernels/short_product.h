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

// Turns whole vectors of floats into such integers, where they are, and returns their scale. No sum
// of `depth` products with bytes can overflow. If a value is not finite, nor is the scale.
CB_INLINE float shorten(float* x, int64_t count, int64_t depth) {
  const auto larger = [](I a, I b) { return a > b ? a : b; };
  I largest = {};
  for (int64_t i = 0; i < count; i += kLanes) largest = larger(largest, I(abs(load(x + i))));
  const float peak = bit_cast<float>(reduce(largest, larger));
  const float limit = depth <= 512 ? 32767 : INT32_MAX / 128 / depth - 1;
  const bool usable = peak > 1e-30f && peak < kInfinity;
  for (int64_t i = 0; i < count; i += kLanes)
    store_ints(reinterpret_cast<int16_t*>(x) + i,
               usable ? round_to_int(load(x + i) * (limit / peak)) : I{});
  return peak * (1 / limit);
}

struct ShortRows {
  int64_t count;
  const int16_t* values;
  int64_t stride;
  const float* scales;
};

// As multiply_panels, for an even depth. In short_product.cpp.
void multiply_shorts(ShortRows rows, int64_t panels, const int8_t* w, int64_t panel_stride,
                     int64_t depth, float* c, int64_t c_stride, bool add, const Prefetch& next);

}  // namespace cb
