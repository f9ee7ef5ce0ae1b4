// Chooses a scale for each input of a matrix that is about to be quantized.
//
// Training leaves small weights on the inputs whose activations are outliers. On a grid shared with
// ordinary weights they would be lost, and their error magnified. So they are scaled up to the
// usual size and their activations down, which helps to quantize those too.
#pragma once

#include "kernels/lines.h"

namespace cb {

// The geometric mean, over bands of rows, of each input's summed magnitude in the band. Unlike an
// arithmetic mean, it notices an input that is small in only one part of a fused matrix.
inline void measure_inputs(const Tensor& weight, float* sizes, Team& team) {
  constexpr int64_t kBand = 32, kInputs = 256;
  const int64_t rows = weight.shape[0];
  team.for_each(ceil_div(weight.width(), kInputs), [&](int64_t unit) {
    const int64_t first = unit * kInputs, count = std::min(kInputs, weight.width() - first);
    // The bits of a positive float are close enough to its logarithm.
    int64_t logarithms[kInputs] = {};
    for (int64_t band = 0; band < rows; band += kBand) {
      float sums[kInputs] = {}, spare[kInputs];
      for (int64_t row = band; row < std::min(rows, band + kBand); ++row)
        map(
            count, [](F sum, F value) { return sum + abs(value); }, sums, sums,
            read_line(weight.dtype, weight.at(row * weight.stride[0] + first), count, spare));
      for (int64_t k = 0; k < count; ++k)
        logarithms[k] += bit_cast<uint32_t>(sums[k] < kInfinity ? sums[k] : kInfinity);
    }
    for (int64_t k = 0; k < count; ++k)
      sizes[first + k] = bit_cast<float>(uint32_t(logarithms[k] / ceil_div(rows, kBand)));
  });
}

// Called by every thread. The weights are to be divided by the scales.
inline void choose_input_scales(const Tensor& weight, float* scales, Team& team) {
  constexpr float kLeast = 1.f / 32;
  measure_inputs(weight, scales, team);
  team.barrier();
  if (team.thread() == 0) {
    const int64_t inputs = weight.width();
    float* sorted = team.scratch<float>(inputs);
    std::copy_n(scales, inputs, sorted);
    std::nth_element(sorted, sorted + inputs / 2, sorted + inputs);
    const float median = sorted[inputs / 2];
    // Large weights are left alone, as their activations may be large too; huge ones cannot grow.
    // Inputs whose weights are all zero get a scale of zero, which keeps them so. The signs are
    // random, or else rotating would gather a mean of the activations in one place.
    uint32_t random = 1;
    for (int64_t k = 0; k < inputs; ++k) {
      const float size = scales[k];
      random = (random ^ random >> 15) * 0x2c1b3c6d + 1;
      scales[k] = size < median && median < 1e35f ? std::max(size / median, kLeast) : 1;
      scales[k] *= size == 0 ? 0 : random >> 31 ? -1 : 1;
    }
  }
  team.barrier();
}

}  // namespace cb
