// ARM with the int8 and bfloat16 matrix instructions: Neoverse V1 (Graviton3), N2 and later.
// SMMLA and BFMMLA multiply two rows of activations by two outputs' weights, into a 2 x 2 block.
#pragma once

#include "simd/sdot.h"

#define CB_UNIT_HEADER "kernels/mmla_unit.h"

namespace cb {

// A vector of the first or second halves of two vectors. These also turn two 2 x 2 blocks into two
// rows of four outputs, and back.
template <class V>
CB_INLINE V first_halves(V a, V b) {
  return V(vzip1q_u64(uint64x2_t(a), uint64x2_t(b)));
}
template <class V>
CB_INLINE V second_halves(V a, V b) {
  return V(vzip2q_u64(uint64x2_t(a), uint64x2_t(b)));
}

// A few rows use SDOT, for which the weights are packed. Many share the cost of pairing them.
template <int Bits>
struct MatrixDot : SignedDot<Bits> {
  using Vector = int8x16_t;

  class Unit {
   public:
    // A whole run of weights stays in 16 registers, which leaves room for one pair of rows.
    static constexpr int kRows = 2;

    CB_INLINE explicit Unit(const Vector (&unpacked)[8][2]) {
      CB_UNROLL
      for (int i = 0; i < 8; ++i) {
        const I early = I(unpacked[i / 2 * 2][i % 2]), late = I(unpacked[i / 2 * 2 + 1][i % 2]);
        pairs_[i / 2][i % 2 * 2] = Vector(vzip1q_s32(early, late));
        pairs_[i / 2][i % 2 * 2 + 1] = Vector(vzip2q_s32(early, late));
      }
    }

    CB_INLINE void multiply(const int8_t* values, int64_t row_bytes, I (&dots)[kRows][2]) const {
      I blocks[4] = {};
      CB_UNROLL
      for (int step = 0; step < 4; ++step) {
        const int8_t* from = values + step / 2 * 16;
        const Vector top = vld1q_s8(from), bottom = vld1q_s8(from + row_bytes);
        const Vector rows = step % 2 ? second_halves(top, bottom) : first_halves(top, bottom);
        CB_UNROLL
        for (int b = 0; b < 4; ++b) blocks[b] = vmmlaq_s32(blocks[b], rows, pairs_[step][b]);
      }
      CB_UNROLL
      for (int half = 0; half < 2; ++half) {
        dots[0][half] = first_halves(blocks[2 * half], blocks[2 * half + 1]);
        dots[1][half] = second_halves(blocks[2 * half], blocks[2 * half + 1]);
      }
    }

   private:
    Vector pairs_[4][4];  // [8 inputs][2 outputs]
  };
};

using Dot4 = MatrixDot<4>;
using Dot8 = MatrixDot<8>;

}  // namespace cb
