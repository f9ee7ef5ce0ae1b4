// Covers a float product with the tiles of a matrix unit that takes rows in groups.
#pragma once

#include "kernels/unit.h"

namespace cb {

// c (+)= a x w for one tile. The members are multiply_panels' arguments.
template <class A, class W>
struct TileOperands {
  // A tile that is not full repeats its last row, which stores the same sums again.
  CB_INLINE const A* inputs(int row) const { return a + std::min(row, rows - 1) * a_stride; }
  CB_INLINE float* outputs(int row) const { return c + std::min(row, rows - 1) * c_stride; }
  // What to fetch while reading a panel at input `k`.
  CB_INLINE const char* ahead(int panel, int64_t k) const {
    return next.next + panel * next.panel_bytes + k * next.step;
  }

  int rows;
  const A* a;
  int64_t a_stride;
  const W* w;
  Prefetch next;
  int64_t panel_stride, depth;
  float* c;
  int64_t c_stride;
  bool add;
};

// Tile::multiply<Groups, Panels> takes up to Tile::kMostGroups groups of Tile::kGroupRows rows by
// two panels, or a single group by four.
template <class Tile, class A, class W>
struct TiledUnit {
  static constexpr bool kPresent = true;
  using Activation = A;

  static void multiply(int64_t rows, int64_t panels, const A* a, int64_t a_stride, const W* w,
                       int64_t panel_stride, int64_t depth, float* c, int64_t c_stride, bool add,
                       const Prefetch& ahead) {
    constexpr int kMostRows = Tile::kMostGroups * Tile::kGroupRows;
    const int64_t wide = rows <= Tile::kGroupRows ? 4 : 2;
    for (int64_t p = 0; p < panels; p += wide)
      for (int64_t row = 0; row < rows; row += kMostRows) {
        // Each tile fetches its rows' share, so that memory is busy while any of them computes.
        const int height = std::min<int64_t>(kMostRows, rows - row);
        const int step = ahead.step, before = step * int(row) / int(rows);
        const int share = step * int(row + height) / int(rows) - before;
        const char* next = ahead.next + p * ahead.panel_bytes + before * depth;
        const TileOperands<A, W> operands{height,
                                          a + row * a_stride,
                                          a_stride,
                                          w + p * panel_stride,
                                          {next, ahead.panel_bytes, share, ahead.non_temporal},
                                          panel_stride,
                                          depth,
                                          c + row * c_stride + p * kPanel,
                                          c_stride,
                                          add};
        with_constant<Tile::kMostGroups>(ceil_div(operands.rows, Tile::kGroupRows), [&](auto n) {
          with_constant<(n == 1 ? 4 : 2)>(std::min(wide, panels - p), [&](auto m) {
            Tile::template multiply<decltype(n)::value, m>(operands);
          });
        });
      }
  }
};

}  // namespace cb
