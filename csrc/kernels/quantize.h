// Chooses the tag and codes for a group of weights, for kLanes outputs at once. The weights have
// been divided by their output's scale.
#pragma once

#include "kernels/weights.h"

namespace cb {

// The largest weight of an output is scaled to this, so that every group scale is below 2.
template <class Form>
constexpr float kLargestWeight = Form::kZeroPoints ? 7.f : 127.f;

template <class Form>
class GroupQuantizer {
 public:
  explicit GroupQuantizer(const F* weights) : weights_(weights) {
    F low = {}, high = {};
    for (int k = 0; k < Form::kGroup; ++k) low = min(low, weights[k]), high = max(high, weights[k]);
    if (Form::kZeroPoints) {
      // A grid a little narrower than the range is usually best, but which one is luck: try many.
      const F middle = (low + high) * 0.5f;
      for (int i = 0; i < 10; ++i) {
        const F scale = in_range((high - low) * ((1.04f - 0.02f * i) / 15));
        const F centred = (7.5f - middle / scale) * (1 / kZeroStep);
        for (int nudge = -2; nudge <= 2; ++nudge)
          consider(with_zero(scale, round_to_int(clamp(centred + float(nudge), 0, 60))));
      }
    } else {
      for (int i = 0; i < 6; ++i)
        consider(scale_tag(in_range(max(high, -low) / (127.2f - 0.4f * i))));
    }
  }

  U tag() const { return best_; }

  // Sets the codes in one half of a zeroed group.
  void write_codes(typename Form::Group& group, int half) const {
    const Grid grid(best_);
    for (int word = 0; word < Form::kGroup / Form::kPerWord; ++word) {
      U bits = {};
      CB_UNROLL
      for (int k = 0; k < Form::kPerWord; ++k) {
        const I code = round_to_int(grid.limit(grid.place(weights_[word * Form::kPerWord + k])));
        bits |= (U(code) & ((1u << Form::kBits) - 1)) << Form::Dot::shift(k);
      }
      store_as(group.codes[word][half], bits);
    }
  }

 private:
  struct Grid {
    explicit Grid(U tag)
        : inverse(1.f / tag_scale(tag)),
          zero(Form::kZeroPoints ? tag_zero_steps(tag) * kZeroStep : F{}) {}
    CB_INLINE F place(F weight) const { return fma(weight, inverse, zero); }
    static CB_INLINE F limit(F x) {
      return Form::kZeroPoints ? clamp(x, 0, 15) : clamp(x, -127, 127);
    }
    F inverse, zero;
  };

  static CB_INLINE F in_range(F scale) { return clamp(scale, 0x1.1p-15f, 1.9f); }

  // The tag nearest to `scale` that ends in these zero point bits.
  static CB_INLINE U with_zero(F scale, I zero_steps) {
    return ((scale_tag(scale) - U(zero_steps) + (kZeroMask + 1) / 2) & ~kZeroMask) | U(zero_steps);
  }

  CB_INLINE void consider(U tag) {
    const Grid grid(tag);
    F squares[4] = {};
    for (int k = 0; k < Form::kGroup; k += 4) {
      CB_UNROLL
      for (int i = 0; i < 4; ++i) {
        const F exact = grid.place(weights_[k + i]), miss = exact - round(grid.limit(exact));
        squares[i] = fma(miss, miss, squares[i]);
      }
    }
    const F error =
        ((squares[0] + squares[1]) + (squares[2] + squares[3])) * tag_scale(tag) * tag_scale(tag);
    best_ = error < least_ ? tag : best_;
    least_ = min(error, least_);
  }

  const F* weights_;
  U best_ = {};
  F least_ = splat(kInfinity);
};

}  // namespace cb
