// A panel is kPanel outputs, interleaved so that each lane of a vector is one output and no sum
// ever runs across lanes. Weights, cached keys and cached values are all stored in panels.
#pragma once

#include <type_traits>

#include "kernels/lines.h"

namespace cb {

constexpr int kPanel = 2 * kLanes;

// Reads the kPanel values for one input.
template <class T>
CB_INLINE void load_panel(const T* from, F* halves) {
  if constexpr (std::is_same_v<T, BF16>) {
    // A word holds outputs i and i + kLanes, so widening is one shift or one mask.
    const U words = load_as<U>(from);
    halves[0] = F(words << 16);
    halves[1] = F(words & 0xffff0000);
  } else {
    halves[0] = load(from);
    halves[1] = load(from + kLanes);
  }
}

// Where load_panel expects an output's value.
template <class T>
constexpr int panel_slot(int output) {
  constexpr int kSwapped = __BYTE_ORDER__ == __ORDER_BIG_ENDIAN__;
  return std::is_same_v<T, BF16> ? output % kLanes * 2 + ((output / kLanes) ^ kSwapped) : output;
}

// Into L2. A line on its way to L1 holds one of the few buffers that the loads need too.
CB_INLINE void fetch(const void* line) { __builtin_prefetch(line, 0, 2); }

// Or past L2 and L3. Only cores with 16 lanes gain from that, so the others are spared the test.
CB_INLINE void fetch(const void* line, bool non_temporal) {
  kLanes == 16 && non_temporal ? __builtin_prefetch(line, 0, 0) : fetch(line);
}

// Memory to fetch while a product computes: for each input and panel, `step` more bytes.
struct Prefetch {
  // Of panels of T, `panel_stride` elements apart.
  template <class T>
  static Prefetch of(const T* next, int64_t panel_stride, bool non_temporal = false) {
    return {reinterpret_cast<const char*>(next), panel_stride * int64_t(sizeof(T)),
            kPanel * sizeof(T), non_temporal};
  }

  const char* next;
  int64_t panel_bytes, step;
  bool non_temporal = false;
};

// c[Rows][Panels * kPanel] (+)= a[Rows][depth] x panels. Every output is one chain of FMAs in the
// order of the inputs, so its value does not depend on the tile that it fell into.
// A Stride that is a compile-time constant saves a register for each row.
template <int Rows, int Panels, class T, class Stride>
void multiply_tile(const float* a, Stride a_stride, const T* w, int64_t panel_stride, int64_t depth,
                   float* c, int64_t c_stride, bool add, const Prefetch& next) {
  // Not by value: copying it would wait for the stores that made it.
  const char* ahead = next.next;
  const int64_t step = next.step, apart = next.panel_bytes;
  const bool non_temporal = next.non_temporal;
  F sums[Rows][2 * Panels];
  CB_UNROLL
  for (int r = 0; r < Rows; ++r) {
    CB_UNROLL
    for (int v = 0; v < 2 * Panels; ++v)
      sums[r][v] = add ? load(c + r * c_stride + v * kLanes) : F{};
  }
  // These tiles fill AVX2's registers. GCC spills them unless it must read each activation again
  // for the second panel, and keep each sum where it is.
  constexpr bool kCrowded =
      kLanes == 8 && ((Rows == 3 && Panels == 2) || (sizeof(T) == 1 && Rows > 4));
  const auto one_input = [&](int k) __attribute__((always_inline)) {
    CB_UNROLL
    for (int p = 0; p < Panels; ++p) {
      F weights[2];
      load_panel(w + p * panel_stride + k * kPanel, weights);
      if constexpr (kCrowded) asm("" : "+r"(a));
      CB_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const F x = splat(a[r * a_stride + k]);
        sums[r][2 * p] = fma(x, weights[0], sums[r][2 * p]);
        sums[r][2 * p + 1] = fma(x, weights[1], sums[r][2 * p + 1]);
        if constexpr (kCrowded) asm("" : "+x"(sums[r][2 * p]), "+x"(sums[r][2 * p + 1]));
      }
    }
  };
  // A line's worth, but a crowded tile also spills if it is unrolled further than twice.
  constexpr int kInputsPerPass = std::clamp<int>(64 / (kPanel * sizeof(T)), 1, kCrowded ? 2 : 64);
  const T* const whole_passes = w + depth / kInputsPerPass * kInputsPerPass * kPanel;
  for (; w != whole_passes; w += kInputsPerPass * kPanel, a += kInputsPerPass) {
    CB_UNROLL
    for (int p = 0; p < Panels; ++p) fetch(ahead + p * apart, non_temporal);
    ahead += kInputsPerPass * step;
    CB_UNROLL
    for (int k = 0; k < kInputsPerPass; ++k) one_input(k);
  }
  for (int64_t k = 0; k < depth % kInputsPerPass; ++k, w += kPanel, ++a) one_input(0);
  CB_UNROLL
  for (int r = 0; r < Rows; ++r) {
    CB_UNROLL
    for (int v = 0; v < 2 * Panels; ++v) store(c + r * c_stride + v * kLanes, sums[r][v]);
  }
}

// Calls body(n) with `count`, from 1 to Most, as a compile-time constant.
template <int Most, class Body>
CB_INLINE void with_constant(int64_t count, Body&& body) {
  if (count == Most) return body(std::integral_constant<int, Most>{});
  if constexpr (Most > 1) with_constant<Most - 1>(count, body);
}

template <int64_t N>
constexpr std::integral_constant<int64_t, N> kConstant;

// Few rows are too few chains to hide the latency of an FMA, so such tiles span more panels.
constexpr int tile_panels(int64_t rows) {
  return rows == 1 ? 4 : 2 * rows <= kFloatTileRows ? 2 : 1;
}

// The same product for any number of rows and panels. The tiles share the fetching out evenly.
template <class T, class Stride>
CB_INLINE void multiply_panels(int64_t rows, int64_t panels, const float* a, Stride a_stride,
                               const T* w, int64_t panel_stride, int64_t depth, float* c,
                               int64_t c_stride, bool add, const Prefetch& next) {
  const int tiles = ceil_div(rows, kFloatTileRows);
  const int step = (int(next.step) + tiles - 1) / tiles;
  const int lowest = int(rows) / tiles, higher = int(rows) % tiles;
  for (int64_t p = 0; p < panels;) {
    const int wide = std::min<int64_t>(tile_panels(rows), panels - p);
    Prefetch ahead{next.next + p * next.panel_bytes, next.panel_bytes, step, next.non_temporal};
    for (int tile = 0, row = 0; tile < tiles; ++tile, ahead.next += step * depth) {
      const int height = lowest + (tile < higher);
      with_constant<kFloatTileRows>(height, [&](auto n) __attribute__((always_inline)) {
        with_constant<tile_panels(n)>(wide, [&](auto m) __attribute__((always_inline)) {
          multiply_tile<decltype(n)::value, m>(a + row * a_stride, a_stride, w + p * panel_stride,
                                               panel_stride, depth, c + row * c_stride + p * kPanel,
                                               c_stride, add, ahead);
        });
      });
      row += height;
    }
    p += wide;
  }
}

}  // namespace cb
