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
  // What to fetch while reading element `index` of a panel.
  CB_INLINE const char* ahead(int panel, int64_t index) const {
    return next + panel * next_stride + index * sizeof(W);
  }

  int rows;
  const A* a;
  int64_t a_stride;
  const W* w;
  const char* next;
  int64_t next_stride;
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
        const TileOperands<A, W> operands{int(std::min<int64_t>(kMostRows, rows - row)),
                                          a + row * a_stride,
                                          a_stride,
                                          w + p * panel_stride,
                                          ahead.next + p * ahead.panel_bytes,
                                          ahead.panel_bytes,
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
