#include "kernels/short_product.h"

#include "kernels/unit.h"

#ifdef CB_SHORT_PRODUCTS
namespace cb {
namespace {

template <int Rows, int Panels>
__attribute__((noinline)) void short_tile(const ShortRows rows, const int8_t* w,
                                          int64_t panel_stride, int64_t depth, float* c,
                                          int64_t c_stride, bool add, Prefetch ahead) {
  I sums[Rows][2 * Panels] = {};
  for (const int16_t *a = rows.values, *end = a + depth; a < end; a += 2, w += 2 * kPanel) {
    CB_UNROLL
    for (int p = 0; p < Panels; ++p) {
      fetch(ahead.next + p * ahead.panel_bytes);
      const I pairs[2] = {load_shorts(w + p * panel_stride),
                          load_shorts(w + p * panel_stride + kPanel)};
      CB_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const I x = splat_bits(a + r * rows.stride);
        sums[r][2 * p] = dot_shorts(sums[r][2 * p], pairs[0], x);
        sums[r][2 * p + 1] = dot_shorts(sums[r][2 * p + 1], pairs[1], x);
      }
    }
    ahead.next += 2 * ahead.step;
  }
  CB_UNROLL
  for (int r = 0; r < Rows; ++r) {
    const F scale = splat(rows.scales[r]);
    CB_UNROLL
    for (int v = 0; v < 2 * Panels; ++v) {
      float* to = c + r * c_stride + v * kLanes;
      store(to, fma(to_float(sums[r][v]), scale, add ? load(to) : F{}));
    }
  }
}

constexpr int short_panels(int64_t rows) { return rows == 1 ? 4 : rows == 2 ? 2 : 1; }

}  // namespace

void multiply_shorts(ShortRows rows, int64_t panels, const int8_t* w, int64_t panel_stride,
                     int64_t depth, float* c, int64_t c_stride, bool add, const Prefetch& next) {
  const int tiles = ceil_div(rows.count, kFloatTileRows);
  const int step = (int(next.step) + tiles - 1) / tiles;
  for (int64_t p = 0, wide; p < panels; p += wide) {
    wide = std::min<int64_t>(short_panels(rows.count), panels - p);
    Prefetch ahead{next.next + p * next.panel_bytes, next.panel_bytes, step};
    for (int row = 0, left = tiles, height; left; --left, row += height) {
      height = int(rows.count - row) / left;
      const ShortRows own{height, rows.values + row * rows.stride, rows.stride, rows.scales + row};
      with_constant<kFloatTileRows>(height, [&](auto n) {
        with_constant<short_panels(n)>(wide, [&](auto m) {
          short_tile<decltype(n)::value, m>(own, w + p * panel_stride, panel_stride, depth,
                                            c + row * c_stride + p * kPanel, c_stride, add, ahead);
        });
      });
      ahead.next += step * depth;
    }
  }
}

}  // namespace cb
#endif
