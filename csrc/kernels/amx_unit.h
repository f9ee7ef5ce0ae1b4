// Products on the AMX tiles.
#pragma once

#include "kernels/unit.h"

namespace cb {

template <int Bits>
struct UnitSession<TileDot<Bits>> {
  const Tiles tiles{2 * kAmxRows, TileDot<Bits>::kBlock};
};

// The sums of one block of rows are scaled while the tiles work on the next.
template <int Bits, class Scaler>
class CoarseUnit<TileDot<Bits>, Scaler> {
 public:
  static constexpr bool kPresent = true;
  static constexpr int kPanels = 1, kFewRows = 3;

  explicit CoarseUnit(int64_t rows)
      : rows_(rows), height_(std::min<int64_t>(rows, 2 * kAmxRows)), tiles_(height_, kStep) {}
  ~CoarseUnit() { scale(height_); }

  template <class Ahead>
  CB_INLINE int64_t multiply(const I (*const* weights)[2], const Scaler* scaler, int, int pieces,
                             Ahead& ahead) {
    ahead.spread_over(ceil_div(rows_, height_) * pieces / 2);
    for (int64_t row = 0; row < rows_; row += height_) {
      // The tiles keep their shapes, so the last block goes over some rows again.
      const int64_t height =
          rows_ - row > kAmxRows ? height_ : std::min<int64_t>(height_, kAmxRows);
      const int64_t first = std::min(row, rows_ - height);
      const auto* runs = scaler->runs + first;
      height > kAmxRows ? block<true>(runs, *weights, pieces, ahead)
                        : block<false>(runs, *weights, pieces, ahead);
      scaler_ = *scaler, first_ = first, unscaled_ = {row, first + height};
    }
    return rows_;
  }

  static double spin(int64_t rounds) {
    const Tiles tiles(2 * kAmxRows, 64);
    for (int64_t round = 0; round < rounds; ++round) {
      _tile_dpbsud(0, 4, 6);
      _tile_dpbsud(1, 4, 7);
      _tile_dpbsud(2, 5, 6);
      _tile_dpbsud(3, 5, 7);
    }
    return 4. * rounds * kAmxRows * kLanes * kStep;
  }

 private:
  static constexpr int kStep = 64;

  template <bool Lower, class Run, class Ahead>
  __attribute__((noinline)) void block(const Run* runs, const I (*weights)[2], int pieces,
                                       Ahead& ahead) {
    constexpr int kRowsInAStep = (Lower + 1) * kAmxRows * kStep / sizeof runs->values;
    tile_fence(weights);
    _tile_zero(0);
    _tile_zero(1);
    if (Lower) _tile_zero(2);
    if (Lower) _tile_zero(3);
    for (int k = 0; k < pieces * 32; k += kStep, weights += kStep / 4) {
      _tile_loadd(4, runs->values + k, sizeof(Run));
      _tile_loadd(6, *weights, sizeof *weights);
      _tile_dpbsud(0, 4, 6);
      _tile_loadd(7, *weights + 1, sizeof *weights);
      _tile_dpbsud(1, 4, 7);
      if (Lower) {
        _tile_loadd(5, runs[kAmxRows].values + k, sizeof(Run));
        _tile_dpbsud(2, 5, 6);
        _tile_dpbsud(3, 5, 7);
      }
      ahead.step();
      scale(kRowsInAStep);
    }
    scale(height_);
    tile_fence(dots_);
    _tile_stored(0, &dots_[0][0], sizeof dots_[0]);
    _tile_stored(1, &dots_[0][1], sizeof dots_[0]);
    if (Lower) _tile_stored(2, &dots_[kAmxRows][0], sizeof dots_[0]);
    if (Lower) _tile_stored(3, &dots_[kAmxRows][1], sizeof dots_[0]);
    tile_fence(dots_);
  }

  CB_INLINE void scale(int64_t most) {
    const Scaler scaler = scaler_;
    const int64_t first = first_, end = std::min(unscaled_.end, unscaled_.begin + most);
    for (int64_t row = unscaled_.begin; row < end; ++row) {
      scaler.add(row, 0, to_float(dots_[row - first][0]));
      scaler.add(row, 1, to_float(dots_[row - first][1]));
    }
    unscaled_.begin = end;
  }

  const int64_t rows_, height_;
  const Tiles tiles_;
  // The last block: its first row, those that are yet to be scaled, and its sums.
  Scaler scaler_ = {};
  int64_t first_ = 0;
  Range unscaled_ = {};
  I dots_[2 * kAmxRows][2];
};

// Even a single row goes to the tiles, so that a token's result does not depend on its batch.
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

  static double spin(int64_t rounds) {
    const Tiles tiles(2 * kAmxRows, 64);
    for (int64_t round = 0; round < rounds; ++round) {
      _tile_dpbf16ps(0, 4, 6);
      _tile_dpbf16ps(1, 4, 7);
      _tile_dpbf16ps(2, 5, 6);
      _tile_dpbf16ps(3, 5, 7);
    }
    return 4. * rounds * kAmxRows * kLanes * kPadding;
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
