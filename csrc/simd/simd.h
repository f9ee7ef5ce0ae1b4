// The vector operations that kernels are written against. build.py names the instruction set.
#pragma once

#include CB_SIMD_HEADER

namespace cb {

constexpr float kInfinity = __builtin_inff();

CB_INLINE F load(const float* from) { return load_as<F>(from); }
CB_INLINE F load(const BF16* from) { return F(load_u16(from) << 16); }

// For four lanes. An instruction set with more has its own.
template <class Four = U>
CB_INLINE I load_ints(const int8_t* from) {
  constexpr bool kSwapped = __BYTE_ORDER__ == __ORDER_BIG_ENDIAN__;
  const auto shifts = kSwapped ? Four{0, 8, 16, 24} : Four{24, 16, 8, 0};
  return I((Four{} + load_as<uint32_t>(from)) << shifts) >> 24;
}
CB_INLINE F load(const int8_t* from) { return to_float(load_ints(from)); }

CB_INLINE void store(float* to, F x) { store_as(to, x); }

CB_INLINE void store(BF16* to, F x) {
  const U nearest_even = U(x) + 0x7fff + ((U(x) >> 16) & 1);
  store_ints(reinterpret_cast<int16_t*>(to), I(x == x ? nearest_even : U(x) | 0x400000) >> 16);
}

// The first `count` values, and `fill` in the other lanes.
template <class T>
CB_INLINE F load_some(const T* from, int64_t count, float fill = 0) {
  if (count >= kLanes) return load(from);
  T some[kLanes] = {};
  std::memcpy(some, from, count * sizeof(T));
  F x = load(some);
  for (int i = count; i < kLanes; ++i) x[i] = fill;
  return x;
}

template <class T>
CB_INLINE void store_some(T* to, F x, int64_t count) {
  if (count >= kLanes) return store(to, x);
  T some[kLanes];
  store(some, x);
  std::memcpy(to, some, count * sizeof(T));
}

// 0, 1, 2, ...
CB_INLINE I lane_numbers() {
  I numbers = {};
  CB_UNROLL
  for (int i = 0; i < kLanes; ++i) numbers[i] = i;
  return numbers;
}

// Swaps lanes that are `apart`, a power of two.
template <class V>
CB_INLINE V exchange(V x, int apart) {
#ifdef __clang__
  V other = {};
  CB_UNROLL
  for (int i = 0; i < kLanes; ++i) other[i] = x[i ^ apart];
  return other;
#else  // GCC 12 would compile that loop to one masked move for each lane.
  return __builtin_shuffle(x, lane_numbers() ^ apart);
#endif
}

// Lane i is lane sources[i] of `a` and `b` in a row.
CB_INLINE F pick(F a, F b, I sources) {
#ifdef __clang__
  F picked = {};
  CB_UNROLL
  for (int i = 0; i < kLanes; ++i)
    picked[i] = sources[i] < kLanes ? a[sources[i]] : b[sources[i] - kLanes];
  return picked;
#else
  return __builtin_shuffle(a, b, sources);
#endif
}

CB_INLINE void transpose(F (&rows)[kLanes]) {
  const I lanes = lane_numbers();
  CB_UNROLL
  for (int apart = kLanes / 2; apart; apart /= 2) {
    const I upper = (lanes & apart) != 0 ? lanes + (kLanes - apart) : lanes;
    CB_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      if (i & apart) continue;
      const F a = rows[i], b = rows[i + apart];
      rows[i] = pick(a, b, upper), rows[i + apart] = pick(a, b, upper + apart);
    }
  }
}

template <class V, class Combine>
CB_INLINE auto reduce(V x, Combine combine) {
  CB_UNROLL
  for (int apart = kLanes / 2; apart; apart /= 2) x = combine(x, exchange(x, apart));
  return +x[0];
}

CB_INLINE float reduce_sum(F x) {
  return reduce(x, [](F a, F b) { return a + b; });
}
CB_INLINE float reduce_max(F x) {
  return reduce(x, [](F a, F b) { return max(a, b); });
}

CB_INLINE F abs(F x) { return F(U(x) & 0x7fffffff); }
// Magnitudes are compared by their bits, so that NaN wins.
CB_INLINE I larger(I a, I b) { return a > b ? a : b; }
CB_INLINE float largest_of(I magnitudes) {
  return bit_cast<float>(reduce(magnitudes, [](I a, I b) { return larger(a, b); }));
}
CB_INLINE F clamp(F x, float low, float high) { return min(splat(high), max(splat(low), x)); }

// Adding this pushes the fraction out of a float below 2^22, rounding to nearest even.
constexpr float kRounder = 0x1.8p23f;
CB_INLINE F round(F x) { return (x + kRounder) - kRounder; }
CB_INLINE I round_to_int(F x) { return I(U(x + kRounder) - U(splat(kRounder))); }

}  // namespace cb
