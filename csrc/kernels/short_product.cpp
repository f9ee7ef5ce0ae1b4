#include "kernels/short_product.h"

#include "kernels/quantized_run.h"
#include "kernels/unit.h"

#ifdef CB_SHORT_PRODUCTS
namespace cb {
namespace {

template <int Rows, int Panels>
__attribute__((noinline)) void short_tile(const ShortRows& rows, const int8_t* w,
                                          int64_t panel_stride, int64_t depth, float* c,
                                          int64_t c_stride, bool add, const Prefetch& next) {
  const char* ahead = next.next;
  const int64_t step = next.step, apart = next.panel_bytes, stride = rows.stride;
  I sums[Rows][2 * Panels] = {};
  const int16_t* a = rows.values;
  const auto one_pair = [&](int k) __attribute__((always_inline)) {
    CB_UNROLL
    for (int p = 0; p < Panels; ++p) {
      const int8_t* own = w + p * panel_stride + k * kPanel;
      const I pairs[2] = {load_shorts(own), load_shorts(own + kPanel)};
      CB_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const I x = splat_bits(a + r * stride + k);
        sums[r][2 * p] = dot_shorts(sums[r][2 * p], pairs[0], x);
        sums[r][2 * p + 1] = dot_shorts(sums[r][2 * p + 1], pairs[1], x);
      }
    }
  };
  constexpr int kLine = 64 / kPanel;  // In inputs.
  for (const int16_t* end = a + depth / kLine * kLine; a != end; a += kLine, w += 64) {
    CB_UNROLL
    for (int p = 0; p < Panels; ++p) fetch(ahead + p * apart);
    ahead += kLine * step;
    CB_UNROLL
    for (int k = 0; k < kLine; k += 2) one_pair(k);
  }
  for (int k = 0; k < depth % kLine; k += 2) one_pair(k);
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

// Plain AVX2 is bound by how many instructions it issues, and an operand in memory takes none. So
// the first row widens some panels into L1, and each other row is a tile that reads them there.
constexpr bool kKeepsPanels = kLanes == 8 && kLimitsPairs<Dot8>;
constexpr int kKeptPanels = 4, kKeptDepth = 128, kLeastKeptRows = 16;

template <bool Widens>
CB_INLINE void kept_tile(const int16_t* a, float scale, const int8_t* w, int64_t panel_stride,
                         I* kept, int64_t depth, float* c, bool add, const char* ahead,
                         int64_t step) {
  I sums[2 * kKeptPanels] = {};
  for (const int16_t* end = a + depth; a != end; ahead += 4 * step) {
    fetch(ahead);
    CB_UNROLL
    for (int pair = 0; pair < 2; ++pair, a += 2, w += 2 * kPanel) {
      const I x = splat_bits(a);
      CB_UNROLL
      for (int v = 0; v < 2 * kKeptPanels; ++v, ++kept) {
        if (Widens) *kept = load_shorts(w + v / 2 * panel_stride + v % 2 * kPanel);
        sums[v] = dot_shorts(sums[v], x, *kept);
      }
    }
  }
  CB_UNROLL
  for (int v = 0; v < 2 * kKeptPanels; ++v, c += kLanes)
    store(c, fma(to_float(sums[v]), splat(scale), add ? load(c) : F{}));
}

__attribute__((noinline)) void kept_tiles(const ShortRows& rows, const int8_t* w,
                                          int64_t panel_stride, int64_t depth, float* c,
                                          int64_t c_stride, bool add, const Prefetch& next) {
  I kept[kKeptDepth * kKeptPanels];
  // Each row fetches a part of one panel.
  const int step = ceil_div(next.step, rows.count / kKeptPanels);
  for (int r = 0; r < rows.count; ++r, c += c_stride) {
    const char* ahead =
        next.next + r % kKeptPanels * next.panel_bytes + r / kKeptPanels * step * depth;
    const int16_t* a = rows.values + r * rows.stride;
    r ? kept_tile<false>(a, rows.scales[r], w, panel_stride, kept, depth, c, add, ahead, step)
      : kept_tile<true>(a, rows.scales[r], w, panel_stride, kept, depth, c, add, ahead, step);
  }
}

constexpr int short_panels(int64_t rows) { return rows == 1 ? 4 : rows == 2 ? 2 : 1; }

}  // namespace

void multiply_shorts(const ShortRows& rows, int64_t panels, const int8_t* w, int64_t panel_stride,
                     int64_t depth, float* c, int64_t c_stride, bool add, const Prefetch& next) {
  int64_t p = 0;
  if (kKeepsPanels && rows.count >= kLeastKeptRows && depth <= kKeptDepth && depth % 4 == 0)
    for (; p + kKeptPanels <= panels; p += kKeptPanels)
      kept_tiles(rows, w + p * panel_stride, panel_stride, depth, c + p * kPanel, c_stride, add,
                 {next.next + p * next.panel_bytes, next.panel_bytes, next.step});
  if (p == panels) return;
  const int tiles = ceil_div(rows.count, kFloatTileRows);
  const int step = (int(next.step) + tiles - 1) / tiles;
  const int lowest = int(rows.count) / tiles, higher = int(rows.count) % tiles;
  for (int64_t wide; p < panels; p += wide) {
    wide = std::min<int64_t>(short_panels(rows.count), panels - p);
    Prefetch ahead{next.next + p * next.panel_bytes, next.panel_bytes, step};
    for (int tile = 0, row = 0, height; tile < tiles; ++tile, row += height) {
      height = lowest + (tile < higher);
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
