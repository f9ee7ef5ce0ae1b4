// The integer products on VPDPBUSD: unsigned weights times signed activations, four to a lane,
// summed in 32 bits. The including header defines dot_bytes, dot_byte_pairs and kByteTileRows for
// its width.
#pragma once

namespace cb {

// Sums of strands in 16 bits, as without VNNI. For so few rows, multiplying those sums costs less
// than multiplying each weight.
struct StrandDot {
  using Vector = I;
  using Words = uint16_t __attribute__((vector_size(sizeof(I))));
  static constexpr int kMostRows = 2;

  static CB_INLINE I broadcast(const void* from) { return splat_bits(from); }
  static CB_INLINE I multiply(I w, I a) { return dot_byte_pairs(w, a); }
  static CB_INLINE I accumulate(I sum, I w, I a) {
    sum = I(Words(sum) + Words(multiply(w, a)));
    CB_IN_REGISTER(sum);
    return sum;
  }
  static CB_INLINE I add_pairs(I sums, I factors) { return dot_shorts(I{}, sums, factors); }
};

// simd/generic.h describes the members.
template <int Bits>
struct ByteDot {
  using Strands = StrandDot;
  using Vector = I;
  using Activation = int8_t;
  static constexpr int kTileRows = kByteTileRows;
  static constexpr int kBlock = 32, kDepth = 4, kLargest = 127, kBias = Bits == 8 ? 128 : 0;

  static constexpr int shift(int k) { return k % 4 * 8 + k / 4 * 4; }
  static CB_INLINE I unpack(U word, int part) {
    return I(Bits == 8 ? word ^ 0x80808080 : (word >> (4 * part)) & 0x0f0f0f0f);
  }
  static CB_INLINE I broadcast(const int8_t* from) { return I{} + load_as<int32_t>(from); }
  static CB_INLINE I multiply(I w, I a) { return dot_bytes(I{}, w, a); }
  static CB_INLINE I accumulate(I sum, I w, I a) { return dot_bytes(sum, w, a); }
  static CB_INLINE F finish(I sum) { return to_float(sum); }
};

}  // namespace cb
