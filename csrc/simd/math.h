// Transcendental functions on vectors, good to a few units in the last place of a float.
#pragma once

#include <initializer_list>

#include "simd/simd.h"

namespace cb {

// For x <= 88. Results that would be near subnormal, and so slow, are 0. NaN stays NaN.
CB_INLINE F exp_bounded(F x) {
  const F shifted = fma(x, splat(1.44269504089f), splat(kRounder));
  const F n = shifted - kRounder;
  // ln 2 in two parts, the first short enough for its product with n to be exact.
  const F r = fma(n, splat(-0x1.7f7d1cp-20f), fma(n, splat(-0x1.62e4p-1f), x));
  F series = splat(1.f / 720);
  for (float term : {1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f})
    series = fma(series, r, splat(term));
  const F power = F((U(shifted) << 23) + (127u << 23));
  return x < -80.f ? F{} : series * power;
}

CB_INLINE F exp(F x) { return x > 88.f ? splat(kInfinity) : exp_bounded(x); }

// log(1 + x) for x from 0 to 1, which is 2 atanh(x / (2 + x)).
CB_INLINE F log1p_bounded(F x) {
  const F z = x / (2.f + x);
  F series = splat(2.f / 13);
  for (float term : {2.f / 11, 2.f / 9, 2.f / 7, 2.f / 5, 2.f / 3, 2.f})
    series = fma(series, z * z, splat(term));
  return series * z;
}

CB_INLINE F sigmoid(F x) { return 1.f / (1.f + exp(-x)); }

CB_INLINE F tanh(F x) {
  // Near zero the closed form cancels, so the Taylor series takes over.
  const F square = x * x;
  F series = splat(62.f / 2835);
  for (float term : {-17.f / 315, 2.f / 15, -1.f / 3, 1.f})
    series = fma(series, square, splat(term));
  return abs(x) < 0.25f ? series * x : fma(splat(2), sigmoid(x + x), splat(-1));
}

// The standard normal distribution function, by Abramowitz and Stegun's formula 7.1.26.
CB_INLINE F normal_cdf(F x) {
  const F z = abs(x) * 0.70710678119f, t = 1.f / fma(z, splat(0.3275911f), splat(1));
  F series = splat(1.061405429f);
  for (float term : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f})
    series = fma(series, t, splat(term));
  const F tail = 0.5f * series * t * exp_bounded(-z * z);
  return x < 0.f ? tail : 1.f - tail;
}

}  // namespace cb
