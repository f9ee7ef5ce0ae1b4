// POWER10's matrix unit. An accumulator is 4 rows by 4 outputs, and an instruction adds to it the
// outer product of two vectors of words: each a float, two bfloat16 or four bytes.
#pragma once

#include "simd/vsx_base.h"

#define CB_UNIT_HEADER "kernels/ger_unit.h"

namespace cb {

using Accumulator = __vector_quad;

// Reads four words from each of four rows, and gives a vector for each word, with a row to a lane.
template <class Row>
CB_INLINE void load_transposed(Row&& row, Octets (&words)[4]) {
  const U a = load_as<U>(row(0)), b = load_as<U>(row(1));
  const U c = load_as<U>(row(2)), d = load_as<U>(row(3));
  const U early[2] = {vec_mergeh(a, c), vec_mergeh(b, d)};
  const U late[2] = {vec_mergel(a, c), vec_mergel(b, d)};
  words[0] = Octets(vec_mergeh(early[0], early[1]));
  words[1] = Octets(vec_mergel(early[0], early[1]));
  words[2] = Octets(vec_mergeh(late[0], late[1]));
  words[3] = Octets(vec_mergel(late[0], late[1]));
}

template <int Bits>
struct OuterDot : MultiplySum<Bits> {
  class Unit {
   public:
    // Four accumulators overlay 16 registers, and leave the rest for operands and scales.
    static constexpr int kRows = 8;

    CB_INLINE explicit Unit(const Octets (&unpacked)[8][2]) : weights_(unpacked) {}

    CB_INLINE void multiply(const int8_t* values, int64_t row_bytes, I (&dots)[kRows][2]) const {
      Accumulator sums[4];
      Octets words[2][4];
      CB_UNROLL
      for (int step = 0; step < 8; ++step) {
        CB_UNROLL
        for (int i = 0; i < 4; ++i) {
          const int group = i / 2, half = i % 2;
          const auto row = [&](int r) { return values + (4 * group + r) * row_bytes + step * 4; };
          if (step % 4 == 0 && half == 0) load_transposed(row, words[group]);
          if (step == 0)
            __builtin_mma_xvi8ger4(&sums[i], words[group][0], weights_[0][half]);
          else
            __builtin_mma_xvi8ger4pp(&sums[i], words[group][step % 4], weights_[step][half]);
        }
      }
      CB_UNROLL
      for (int i = 0; i < 4; ++i) {
        I rows[4];
        __builtin_mma_disassemble_acc(rows, &sums[i]);
        CB_UNROLL
        for (int r = 0; r < 4; ++r) dots[i / 2 * 4 + r][i % 2] = rows[r];
      }
    }

   private:
    const Octets (&weights_)[8][2];
  };
};

using Dot4 = OuterDot<4>;
using Dot8 = OuterDot<8>;

}  // namespace cb
