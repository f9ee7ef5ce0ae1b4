// AVX-512 with the tile unit: Sapphire Rapids and later. It has 8 tiles of up to 16 rows of 64
// bytes, and one instruction adds the product of two tiles to a third.
#pragma once

#include "simd/vnni512.h"

#define CB_UNIT_HEADER "kernels/amx_unit.h"

namespace cb {

constexpr int kAmxRows = 16;

// GCC's tile intrinsics do not declare the memory that they touch.
CB_INLINE void tile_fence(const void* memory) { asm volatile("" : : "r"(memory) : "memory"); }

// Shapes the tiles for a product of up to 32 rows with one panel, and releases them at its end:
// PyTorch may use them on the same thread.
//   sums  0 1   activations  4   weights  6 7
//         2 3                5
class Tiles {
 public:
  CB_INLINE Tiles(int rows, int depth_bytes) {
    struct alignas(64) {
      uint8_t palette = 1, reserved[15] = {};
      uint16_t bytes[16] = {};
      uint8_t rows[16] = {};
    } shapes;
    const int upper = rows < kAmxRows ? rows : kAmxRows, lower = rows - upper;
    const int heights[] = {upper, upper, lower,           lower,
                           upper, lower, depth_bytes / 4, depth_bytes / 4};
    for (int tile = 0; tile < 8; ++tile) {
      shapes.rows[tile] = heights[tile];
      if (heights[tile]) shapes.bytes[tile] = tile == 4 || tile == 5 ? depth_bytes : 64;
    }
    tile_fence(&shapes);
    _tile_loadconfig(&shapes);
    tile_fence(&shapes);
  }
  Tiles(const Tiles&) = delete;
  CB_INLINE ~Tiles() { _tile_release(); }
};

// Whole blocks of 32 rows use the tiles, and the rest VPDPBUSD. The sums are exact either way.
template <int Bits>
struct TileDot : ByteDot<Bits> {
  class Unit {
   public:
    static constexpr int kRows = 2 * kAmxRows;

    // A run of unpacked weights is two tiles as it lies.
    CB_INLINE explicit Unit(const I (&unpacked)[8][2]) {
      tile_fence(unpacked);
      _tile_loadd(6, &unpacked[0][0], sizeof unpacked[0]);
      _tile_loadd(7, &unpacked[0][1], sizeof unpacked[0]);
      tile_fence(unpacked);
    }

    CB_INLINE void multiply(const int8_t* values, int64_t row_bytes, I (&dots)[kRows][2]) const {
      tile_fence(dots);
      _tile_loadd(4, values, row_bytes);
      _tile_loadd(5, values + kAmxRows * row_bytes, row_bytes);
      _tile_zero(0);
      _tile_dpbsud(0, 4, 6);
      _tile_zero(1);
      _tile_dpbsud(1, 4, 7);
      _tile_zero(2);
      _tile_dpbsud(2, 5, 6);
      _tile_zero(3);
      _tile_dpbsud(3, 5, 7);
      _tile_stored(0, &dots[0][0], sizeof dots[0]);
      _tile_stored(1, &dots[0][1], sizeof dots[0]);
      _tile_stored(2, &dots[kAmxRows][0], sizeof dots[0]);
      _tile_stored(3, &dots[kAmxRows][1], sizeof dots[0]);
      tile_fence(dots);
    }
  };
};

using Dot4 = TileDot<4>;
using Dot8 = TileDot<8>;

}  // namespace cb
