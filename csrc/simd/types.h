// Vectors of kLanes 32-bit values. They are the compiler's own vector types, so arithmetic,
// comparison, ?: and [] work on them. An instruction set's header defines kLanes first.
#pragma once

#include <cstdint>
#include <cstring>

#define CB_INLINE inline __attribute__((always_inline))
#define CB_UNROLL _Pragma("GCC unroll 64")

namespace cb {

using F = float __attribute__((vector_size(kLanes * 4)));
using I = int32_t __attribute__((vector_size(kLanes * 4)));
using U = uint32_t __attribute__((vector_size(kLanes * 4)));

struct BF16 {
  uint16_t bits;
};
struct F16 {
  uint16_t bits;
};

template <class To, class From>
CB_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

// Unaligned, and exempt from the aliasing rules.
template <class V>
CB_INLINE V load_as(const void* from) {
  V value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class V>
CB_INLINE void store_as(void* to, V value) {
  std::memcpy(to, &value, sizeof value);
}

// Subtracting zero is the one form that keeps -0.0 and so compiles to a plain broadcast.
CB_INLINE F splat(float x) { return x - F{}; }
CB_INLINE F to_float(I x) { return __builtin_convertvector(x, F); }

}  // namespace cb
