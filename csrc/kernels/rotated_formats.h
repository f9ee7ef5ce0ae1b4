// The layouts of cpu_int8 and cpu_int4.
#pragma once

#include "kernels/coarse_run.h"
#include "kernels/hadamard.h"

namespace cb {

// What a tag of cpu_int4 stands for. The sign says which end of the grid has the extra code.
// Mirrored in docs/formats.md.
constexpr int8_t kMultipliers[16] = {7,  8,  9,  10,  11,  12,  13,  15,
                                     -7, -8, -9, -10, -11, -12, -13, -15};

// A row is divided by the input scales, rotated, and cut into groups. A rotated weight is
//   group scale * code                                   in 8.06 bits, or
//   group scale * multiplier * (code - kMiddleNibble)    in 4.31 bits.
// A group of a panel is a bfloat16 scale for each output; in 4 bits, a tag for each strand; and
// the codes, piece by piece. The last group ends with its last block. In 8 bits, no strand has a
// norm above 181, and no pair of codes a sum beyond 128.
template <int Bits>
struct RotatedFormat {
  static constexpr bool kQuantized = true, kRepacked = false, kRotated = true;
  static constexpr int kBits = Bits, kRun = kRotatedGroup, kPerWord = 32 / Bits;
  // What a stored byte exceeds its code by, so that products can read it in place.
  static constexpr int kBias = Bits == 8 && !kPairSums ? kCodeBias<Dot8> : 0;
  static constexpr bool kInPlace = Bits == 8 && Dot8::kDepth == 4;
  static constexpr Offset kOffset =
      kCodeBias<Dot8> && !kPairSums ? Offset::kConstant : Offset::kNone;
  using Run = CoarseRun<kRun>;

  static constexpr int64_t kTagsAt = kPanel * sizeof(BF16);
  static constexpr int64_t kCodesAt = kTagsAt + (Bits == 4 ? kRun / 16 / 2 * kPanel : 0);
  static constexpr int64_t kPieceBytes = kPiece * Bits / 8 * kPanel;
  static constexpr int64_t kRunBytes = kCodesAt + kRun / kPiece * kPieceBytes;

  static constexpr int group() { return kRun; }
  static int64_t padded(int64_t inputs) { return round_up(inputs, kRotatedBlock); }
  static int64_t panel_bytes(int64_t inputs) {
    return round_up(ceil_div(inputs, kRun) * kCodesAt + padded(inputs) / kPiece * kPieceBytes, 64);
  }
  static int64_t stream_at(int64_t run) { return run * kRunBytes; }

  // Some bits of a 32-bit word, counted from the start of a group.
  struct Field {
    int64_t word_at;
    int shift;
  };
  // A word holds the tags of four pieces, with those of their second strands in its upper half.
  static Field tag_of(int output, int strand) {
    return {kTagsAt + (strand / 8 * kPanel + output) * 4, strand / 2 % 4 * 4 + strand % 2 * 16};
  }
  static Field code_of(int output, int input) {
    return {kCodesAt + (input / kPerWord * kPanel + output) * 4,
            input % 4 * 8 + input % kPerWord / 4 * 4};
  }

  static CB_INLINE RunScales<1> scales(const char* panel, int64_t run) {
    const auto* from = reinterpret_cast<const BF16*>(panel + stream_at(run));
    return {{{load(from), load(from + kLanes)}}, {}};
  }

  static CB_INLINE Piece<Bits> piece(const char* panel, int64_t run, unsigned i) {
    const char* group = panel + stream_at(run);
    Piece<Bits> piece{group + kCodesAt + i * kPieceBytes};
    CB_UNROLL
    for (int half = 0; Bits == 4 && half < 2; ++half) {
      const U word = load_as<U>(group + kTagsAt + (i / 4 * 2 + half) * sizeof(U));
      // With a bias, only the upper byte of each strand is used.
      const U tags = (word >> i % 4 * 4 & 0x000f000f) << 8;
      piece.multiplier_bytes[half] =
          look_up(kTable.data(), kCodeBias<Dot8> ? tags : tags | tags >> 8);
    }
    return piece;
  }

  // The weights of one output and group, before their input scales. `count` is whole blocks.
  static void read_run(const char* panel, int64_t run, int output, int64_t count, float* values) {
    const char* group = panel + stream_at(run);
    const auto read = [&](Field field) {
      return load_as<uint32_t>(group + field.word_at) >> field.shift;
    };
    const float scale = scales(panel, run).scales[0][output / kLanes][output % kLanes];
    for (int k = 0; k < count; ++k) {
      const uint32_t code = read(code_of(output, k));
      values[k] = scale * (Bits == 8 ? int8_t(code - kBias)
                                     : kMultipliers[read(tag_of(output, strand_of(k))) & 15] *
                                           (int(code & 15) - kMiddleNibble));
    }
    rotate(values, count);
  }

 private:
  static constexpr std::array<char, sizeof(U)> kTable = [] {
    std::array<char, sizeof(U)> table = {};
    for (size_t i = 0; i < table.size(); ++i) table[i] = kMultipliers[i % 16];
    return table;
  }();
};

template <int Bits>
constexpr bool kIsCoarse<RotatedFormat<Bits>> = true;

using Int8 = RotatedFormat<8>;
using Int4 = RotatedFormat<4>;

}  // namespace cb
