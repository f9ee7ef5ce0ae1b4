// Chooses the scale, tags and codes for a group of rotated weights, for kLanes outputs at once.
#pragma once

#include <cmath>

#include "kernels/weights.h"

namespace cb {

template <class Form>
class GroupQuantizer {
 public:
  // Fills one half of a zeroed group. It uses the weights up.
  static void write(F* weights, int count, char* group, int half) {
    F peak = {};
    for (int k = 0; k < count; ++k) peak = max(peak, abs(weights[k]));
    // Their squares are then in range.
    const F inverse = peak > kLeastPeak ? 1.f / peak : F{};
    for (int k = 0; k < count; ++k) weights[k] *= inverse;
    const GroupQuantizer own{weights, count, max(peak, splat(kLeastPeak)), group, half};
    Form::kBits == 8 ? own.write_bytes() : own.write_nibbles();
  }

  const F* weights;  // As shares of the peak.
  int count;
  F peak;
  char* group;
  int half;

 private:
  // A group with a smaller one is zero, since its scale would be subnormal.
  static constexpr float kLeastPeak = 1e-35f;

  static constexpr int input_of(int strand, int i) {
    return strand / 2 * kPiece + strand % 2 * 2 + i / 2 * 4 + i % 2;
  }

  // The least step from this one on that a bfloat16 scale can give.
  F storable(F step) const { return F((U(step * peak) + 0xffff) & 0xffff0000); }

  void set_scale(F scale) const {
    store(reinterpret_cast<BF16*>(group) + half * kLanes, peak > kLeastPeak ? scale : F{});
  }

  void set(typename Form::Field field, I bits, int width) const {
    char* word = group + field.word_at;
    store_as(word, load_as<U>(word) | (U(bits) & ((1u << width) - 1)) << field.shift);
  }

  void write_bytes() const {
    F largest = splat(1), squared_norm = {};
    for (int strand = 0; strand < count / 16; ++strand) {
      F squares = {};
      for (int i = 0; i < 16; i += 2) {
        const F a = weights[input_of(strand, i)], b = weights[input_of(strand, i + 1)];
        squares += a * a + b * b;
        largest = max(largest, abs(a + b));
      }
      squared_norm = max(squared_norm, squares);
    }
    F step = largest / 127;
    for (int lane = 0; lane < kLanes; ++lane)
      step[lane] = std::max(step[lane], std::sqrt(squared_norm[lane]) / kLargestNorm);
    const F scale = storable(step), to_code = peak / scale;
    set_scale(scale);
    for (int k = 0; k < count; ++k)
      set(Form::code_of(half * kLanes, k), round_to_int(weights[k] * to_code) + Form::kBias, 8);
  }

  static CB_INLINE F nearest(F place) { return round(clamp(place, -kMiddleNibble, 7)); }

  // Tries every tag. Returns the least squared error, in steps.
  F choose_tag(int strand, F to_steps, I& best, F& to_code) const {
    F least = splat(kInfinity);
    for (int tag = 0; tag < 16; ++tag) {
      const F factor = to_steps * (1.f / kMultipliers[tag]);
      F squares[4] = {};
      CB_UNROLL
      for (int i = 0; i < 16; ++i) {
        const F place = weights[input_of(strand, i)] * factor, miss = place - nearest(place);
        squares[i % 4] = fma(miss, miss, squares[i % 4]);
      }
      const F error = ((squares[0] + squares[1]) + (squares[2] + squares[3])) *
                      float(kMultipliers[tag] * kMultipliers[tag]);
      best = error < least ? I{} + tag : best;
      to_code = error < least ? factor : to_code;
      least = min(error, least);
    }
    return least;
  }

  // Which scale suits the strands best is luck, so two are tried.
  void write_nibbles() const {
    F scale = {}, least = splat(kInfinity), to_code = {};
    I tag = {};
    for (float steps : {123.f, 111.f}) {
      const F candidate = storable(splat(1 / steps)), step = candidate / peak;
      F error = {};
      for (int strand = 0; strand < count / 16; ++strand)
        error += choose_tag(strand, 1.f / step, tag, to_code) * step * step;
      scale = error < least ? candidate : scale;
      least = min(error, least);
    }
    set_scale(scale);
    for (int strand = 0; strand < count / 16; ++strand) {
      choose_tag(strand, peak / scale, tag, to_code);
      set(Form::tag_of(half * kLanes, strand), tag, 4);
      for (int i = 0; i < 16; ++i) {
        const int k = input_of(strand, i);
        set(Form::code_of(half * kLanes, k),
            round_to_int(nearest(weights[k] * to_code)) + kMiddleNibble, 4);
      }
    }
  }
};

}  // namespace cb
