// bfloat16 weights on the AMX tiles. Even a single row goes there, so that a token's result does
// not depend on its batch.
#pragma once

#include "kernels/unit.h"

namespace cb {

template <int Bits>
struct UnitSession<TileDot<Bits>> {
  const Tiles tiles{2 * kAmxRows, TileDot<Bits>::kBlock};
};

template <>
struct FloatUnit<BF16> {
  static constexpr bool kPresent = true;
  using Activation = BF16;
  static constexpr int kDepth = 2, kPadding = 32;

  static void multiply(int64_t rows, int64_t panels, const BF16* a, int64_t a_stride, const BF16* w,
                       int64_t panel_stride, int64_t depth, float* c, int64_t c_stride, bool add,
                       const Prefetch& next) {
    // For a few rows `next` is closer than one step, and the step after is wanted instead.
    const char* ahead = next.next + (tile_panels(rows) > 1 ? kStepBytes : 0);
    // The blocks of rows share the fetching out.
    const int64_t blocks = ceil_div(rows, kBlockRows), lines = ceil_div(kStepBytes / 64, blocks);
    for (int64_t block = 0; block < blocks;) {
      const int64_t height = std::min(kBlockRows, rows - block * kBlockRows);
      const Tiles tiles(height, kPadding * sizeof(BF16));
      do {
        const int64_t row = block * kBlockRows;
        for (int64_t p = 0; p < panels; ++p)
          (height > kAmxRows
               ? multiply_block<true>
               : multiply_block<false>)(a + row * a_stride, a_stride, w + p * panel_stride, depth,
                                        c + row * c_stride + p * kPanel, c_stride, add,
                                        ahead + p * next.panel_bytes + block * lines * 64, lines);
      } while (++block < rows / kBlockRows);
    }
  }

 private:
  static constexpr int64_t kBlockRows = 2 * kAmxRows, kStepBytes = kPadding * kPanel * sizeof(BF16);

  template <bool Lower>
  static __attribute__((noinline)) void multiply_block(const BF16* a, int64_t a_stride,
                                                       const BF16* w, int64_t depth, float* c,
                                                       int64_t c_stride, bool add,
                                                       const char* ahead, int64_t lines) {
    constexpr int64_t kPairBytes = kDepth * kPanel * sizeof(BF16);
    const int64_t a_bytes = a_stride * sizeof(BF16), c_bytes = c_stride * sizeof(float);
    float* const lower = Lower ? c + kAmxRows * c_stride : nullptr;
    tile_fence(c);
    if (add) {
      _tile_loadd(0, c, c_bytes);
      _tile_loadd(1, c + kLanes, c_bytes);
      if (Lower) _tile_loadd(2, lower, c_bytes);
      if (Lower) _tile_loadd(3, lower + kLanes, c_bytes);
    } else {
      _tile_zero(0);
      _tile_zero(1);
      if (Lower) _tile_zero(2);
      if (Lower) _tile_zero(3);
    }
    for (int64_t k = 0; k < depth; k += kPadding, w += kPadding * kPanel, ahead += kStepBytes) {
      _tile_loadd(4, a + k, a_bytes);
      _tile_loadd(6, w, kPairBytes);
      _tile_dpbf16ps(0, 4, 6);
      _tile_loadd(7, w + kDepth * kLanes, kPairBytes);
      _tile_dpbf16ps(1, 4, 7);
      if (Lower) {
        _tile_loadd(5, a + kAmxRows * a_stride + k, a_bytes);
        _tile_dpbf16ps(2, 5, 6);
        _tile_dpbf16ps(3, 5, 7);
      }
      for (int64_t line = 0; line < lines; ++line) __builtin_prefetch(ahead + line * 64, 0, 2);
    }
    _tile_stored(0, c, c_bytes);
    _tile_stored(1, c + kLanes, c_bytes);
    if (Lower) _tile_stored(2, lower, c_bytes);
    if (Lower) _tile_stored(3, lower + kLanes, c_bytes);
    tile_fence(c);
  }
};

}  // namespace cb
