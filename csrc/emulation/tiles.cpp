// AMX, after the pseudocode and the fault conditions in Intel's manual.
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "emulation/model.h"

namespace cb::model {
namespace {

struct Tile {
  int rows, bytes;
  uint8_t data[16][64];

  template <class T>
  T get(int row, int i) const {
    T value;
    std::memcpy(&value, data[row] + i * sizeof value, sizeof value);
    return value;
  }

  template <class T>
  void set(int row, int i, T value) {
    std::memcpy(data[row] + i * sizeof value, &value, sizeof value);
  }
};

thread_local Tile tiles[8];

void require(bool holds, const char* fault) {
  if (holds) return;
  std::fprintf(stderr, "AMX would fault: %s\n", fault);
  std::abort();
}

Tile& configured(int tile) {
  require(tile >= 0 && tile < 8 && tiles[tile].rows > 0, "a tile has no shape");
  require(tiles[tile].bytes % 4 == 0, "a row is not whole words");
  return tiles[tile];
}

// sums[m][n] = add(sums[m][n], word k of row m of a, word n of row k of b), for each k.
template <class Sum, class Add>
void multiply(int sums, int a, int b, Add add) {
  require(sums != a && sums != b && a != b, "a tile is used twice");
  Tile &c = configured(sums), &left = configured(a), &right = configured(b);
  require(c.rows == left.rows && c.bytes == right.bytes && left.bytes == 4 * right.rows,
          "the shapes do not match");
  for (int m = 0; m < c.rows; ++m)
    for (int n = 0; n < c.bytes / 4; ++n) {
      Sum sum = c.get<Sum>(m, n);
      for (int k = 0; k < right.rows; ++k)
        sum = add(sum, left.get<uint32_t>(m, k), right.get<uint32_t>(k, n));
      c.set(m, n, sum);
    }
}

// The low 16 bits as a bfloat16. Subnormal values count as zero.
float widen(uint32_t half) {
  const uint32_t bits = half & 0x7f80 ? half << 16 : 0;
  float value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

}  // namespace

void tile_configure(const void* shapes) {
  const auto* bytes = static_cast<const uint8_t*>(shapes);
  require(bytes[0] == 1, "the palette is not 1");
  for (int i = 1; i < 64; ++i)
    require(!bytes[i] || (i >= 16 && i < 32) || (i >= 48 && i < 56), "a reserved byte is set");
  for (int t = 0; t < 8; ++t) {
    tiles[t] = {bytes[48 + t], bytes[16 + 2 * t] | bytes[17 + 2 * t] << 8, {}};
    require(tiles[t].rows <= 16 && tiles[t].bytes <= 64, "a tile is too large");
    require(!tiles[t].rows == !tiles[t].bytes, "a tile has rows or bytes, but not both");
  }
}

void tile_release() { std::memset(tiles, 0, sizeof tiles); }
void tile_zero(int tile) { std::memset(configured(tile).data, 0, sizeof Tile::data); }

void tile_load(int tile, const void* from, int64_t stride) {
  Tile& to = configured(tile);
  for (int row = 0; row < to.rows; ++row)
    std::memcpy(to.data[row], static_cast<const char*>(from) + row * stride, to.bytes);
}

void tile_store(int tile, void* to, int64_t stride) {
  const Tile& from = configured(tile);
  for (int row = 0; row < from.rows; ++row)
    std::memcpy(static_cast<char*>(to) + row * stride, from.data[row], from.bytes);
}

void tile_dpbsud(int sums, int a, int b) {
  multiply<int32_t>(sums, a, b, [](int32_t sum, uint32_t x, uint32_t y) {
    for (int shift = 0; shift < 32; shift += 8) sum += int8_t(x >> shift) * uint8_t(y >> shift);
    return sum;
  });
}

void tile_dpbf16(int sums, int a, int b) {
  multiply<float>(sums, a, b, [](float sum, uint32_t x, uint32_t y) {
    return std::fma(widen(x >> 16), widen(y >> 16), std::fma(widen(x), widen(y), sum));
  });
}

}  // namespace cb::model
