// Any CPU, of either byte order. The compiler maps 4 lanes to the baseline's vectors, or to
// scalars. This header is also the list of what an instruction set must provide.
#pragma once

namespace cb {
constexpr int kLanes = 4;
}

#include "simd/types.h"

namespace cb {

// Rows of a float tile. Without FMA, x86's 16 registers must also hold the products.
constexpr int kFloatTileRows = 4;

CB_INLINE F fma(F a, F b, F c) { return a * b + c; }
// Both give `b` if either is NaN.
CB_INLINE F max(F a, F b) { return a > b ? a : b; }
CB_INLINE F min(F a, F b) { return a < b ? a : b; }
CB_INLINE bool any(I mask) { return mask[0] | mask[1] | mask[2] | mask[3]; }

CB_INLINE U load_u16(const void* from) {
  using Narrow = uint16_t __attribute__((vector_size(kLanes * 2)));
  return __builtin_convertvector(load_as<Narrow>(from), U);
}

// Replaces each byte, which is below 16, by its entry in a table that is repeated to fill a vector.
CB_INLINE U look_up(const char* table, U bytes) {
  using Octets = uint8_t __attribute__((vector_size(kLanes * 4)));
  Octets entries = {};
  for (int i = 0; i < kLanes * 4; ++i) entries[i] = table[Octets(bytes)[i]];
  return U(entries);
}

// The values must fit.
CB_INLINE void store_ints(float* to, I x) { store_as(to, to_float(x)); }
CB_INLINE void store_ints(int8_t* to, I x) {
  for (int i = 0; i < kLanes; ++i) to[i] = x[i];
}
CB_INLINE void store_ints(int16_t* to, I x) {
  using Narrow = int16_t __attribute__((vector_size(kLanes * 2)));
  store_as(to, __builtin_convertvector(x, Narrow));
}

// An integer product. Each lane is one output, and each 32-bit word of weights holds that output's
// codes for consecutive inputs. Here the integers are held in floats, where they stay exact.
template <int Bits>
struct FloatDot {
  using Vector = F;
  using Activation = float;
  static constexpr int kTileRows = 4;
  static constexpr int kBlock = 32;     // Activations that share a scale.
  static constexpr int kDepth = 1;      // Inputs that one `multiply` covers.
  static constexpr int kLargest = 511;  // Of a quantized activation: 256 * 128 * 511 < 2^24.

  // Where the code for the k-th input of a word lies.
  static constexpr int shift(int k) { return k % 4 * 8 + k / 4 * 4; }
  // The codes for the part-th run of kDepth inputs: unsigned in 4 bits, signed in 8.
  static CB_INLINE F unpack(U word, int part) {
    if (Bits == 4) return to_float(I((word >> shift(part)) & 15));
    return to_float(I(word << (24 - shift(part))) >> 24);
  }
  static CB_INLINE F broadcast(const Activation* from) { return splat(*from); }
  static CB_INLINE F multiply(F w, F a) { return w * a; }
  static CB_INLINE F accumulate(F sum, F w, F a) { return fma(w, a, sum); }
  static CB_INLINE F finish(F sum) { return sum; }
};

using Dot4 = FloatDot<4>;
using Dot8 = FloatDot<8>;

}  // namespace cb

#include "simd/soft_f16.h"
