// The arithmetic of an online softmax. Scores are in base 2 and peaks are whole numbers, so that
// moving to another peak is an exact multiplication.
#pragma once

#include <cmath>

#include "kernels/lines.h"
#include "simd/math.h"

namespace cb {

constexpr float kLog2E = 1.44269504089f;
// A score may exceed its row's peak by this much before the sums are rescaled. float32 has the
// range.
constexpr float kPeakSlack = 12;
// Finite, so that a masked score less the peak is -infinity and not NaN.
constexpr float kNoScore = -3e38f;
// Smaller weights are 0: their products would be subnormal, and so slow.
constexpr float kLeastPower = -100;

// For a whole number up to 0.
CB_INLINE float power_of_two(float x) {
  return x > kLeastPower ? bit_cast<float>((int(x) + 127) << 23) : 0;
}

// For x up to 127, with an error below 2e-7. NaN stays NaN. The vectors take each step together,
// since a core cannot look far enough ahead to overlap whole polynomials.
template <int Count>
CB_INLINE void exp2_together(F (&x)[Count]) {
  F power[Count], series[Count];
  I is_tiny[Count];
  CB_UNROLL
  for (int i = 0; i < Count; ++i) {
    const F shifted = x[i] + (kRounder + 127);
    power[i] = F(U(shifted) << 23), is_tiny[i] = x[i] < kLeastPower;
    x[i] -= shifted - (kRounder + 127);
    series[i] = splat(0.00132647273f);
  }
  CB_UNROLL
  for (float term : {0.00967151305f, 0.0555073375f, 0.240222421f, 0.693146978f, 1.f}) {
    CB_UNROLL
    for (int i = 0; i < Count; ++i) series[i] = fma(series[i], x[i], splat(term));
  }
  CB_UNROLL
  for (int i = 0; i < Count; ++i) x[i] = F(I(series[i] * power[i]) & ~is_tiny[i]);
}

// A row's softmax so far: `total` is the sum of 2^(score - peak). A total of 0 means no keys.
struct Softmax {
  float peak, total;

  // A sink has a logit, and no value.
  void add_sink(float logit) { total += std::exp2(logit * kLog2E - peak); }
};

// Adds the result for a further range of keys to the result for those before it.
CB_INLINE void merge_part(Softmax& whole, float* whole_sum, Softmax part, const float* part_sum,
                          int64_t count) {
  if (whole.total == 0) {
    whole = part;
    map(count, same, whole_sum, part_sum);
  } else if (part.total != 0) {
    const float peak = std::max(whole.peak, part.peak);
    const float kept = power_of_two(whole.peak - peak), added = power_of_two(part.peak - peak);
    whole = {peak, whole.total * kept + part.total * added};
    map(
        count, [&](F so_far, F more) { return fma(more, splat(added), so_far * kept); }, whole_sum,
        whole_sum, part_sum);
  }
}

}  // namespace cb
