// The layouts of weights whose scales are as narrow as their codes: GGUF's types, MXFP4 and NVFP4.
#pragma once

#include "kernels/quantized_run.h"

namespace cb {

// Each group of an output has kTags tags. Each superblock of 256 inputs has kFactors factors, which
// multiply the scales and the minimums of its groups. `read` decodes the tags of kLanes outputs.
template <class TagType, int Tags, int Factors = 0, class FactorType = F16>
struct Tagged {
  using Tag = TagType;
  using Factor = FactorType;
  static constexpr int kTags = Tags, kFactors = Factors;
  static constexpr bool kMinimums = Tags == 2 || Factors == 2;

  static CB_INLINE void read(const Tag* tags, F& scale, F& minimum) {
    scale = load(tags);
    if (Tags == 2) minimum = load(tags + kPanel);
  }
};

using HalfScale = Tagged<F16, 1>;
using HalfScaleAndMinimum = Tagged<F16, 2>;
using ByteScale = Tagged<int8_t, 1, 1>;
using ByteScaleAndMinimum = Tagged<int8_t, 2, 2>;

struct NibbleScaleAndMinimum : Tagged<int8_t, 1, 2> {
  static CB_INLINE void read(const Tag* tags, F& scale, F& minimum) {
    const I both = load_ints(tags);
    scale = to_float(both & 15), minimum = to_float(both >> 4 & 15);
  }
};

// An E8M0 exponent. The scale is halved, since a table holds E2M1's values doubled.
struct ExponentScale : Tagged<int8_t, 1> {
  static CB_INLINE void read(const Tag* tags, F& scale, F&) {
    scale = F((U(load_ints(tags)) & 255) << 23) * 0.5f;
  }
};

// An E4M3 with no sign.
struct Float8Scale : Tagged<int8_t, 1, 1, float> {
  static CB_INLINE void read(const Tag* tags, F& scale, F&) {
    const I bits = load_ints(tags);
    scale = bits < 8 ? to_float(bits) * 0x1p-9f : F((U(bits) << 20) + (120u << 23));
  }
};

// In place of a zero point: a code is an index into a table of 16 signed bytes.
constexpr int kByTable = -1;
constexpr int kSuperblock = 256;

// A weight is scale * (code - Zero) - minimum. A panel is its table, if it has one, and then
// superblocks: the factors, the tags, and the codes run by run. The last one ends with its last
// run. A run has a plane of each code's Low bits, and one of its High bits. A 32-bit word of a
// plane belongs to one output, and its four bytes to four neighbouring inputs.
template <int Low, int High, int Group, class Scales, int Zero = 0>
struct BlockFormat {
  using Tag = typename Scales::Tag;
  using Factor = typename Scales::Factor;
  static constexpr bool kQuantized = true, kRepacked = true, kRotated = false;
  static constexpr bool kByteCodes = Low == 8 || Zero == kByTable;
  static constexpr int kBits = Low + High, kRun = 32, kGroups = kRun / Group;
  static constexpr int kTags = Scales::kTags, kFactors = Scales::kFactors;
  // Dot4 may add half of a group's products in 16 bits.
  using Dot =
      std::conditional_t<!kByteCodes && ((1 << kBits) - 1) * 127 * Group / 2 < 32768, Dot4, Dot8>;
  using Run = QuantizedRun<Dot, kGroups>;
  // What the bytes that are multiplied exceed the weights' integers by.
  static constexpr int kExcess = kByteCodes ? kCodeBias<Dot8> : Zero;
  static constexpr Offset kOffset = Scales::kMinimums ? Offset::kMinimum
                                    : kExcess         ? Offset::kConstant
                                                      : Offset::kNone;
  static constexpr float kOffsetUnit = Scales::kMinimums ? 1 : kExcess;
  // There are many of these formats, and each further height would be compiled for all of them.
  static constexpr int kFewRows = 2;

  static constexpr int64_t kTableBytes = Zero == kByTable ? 64 : 0;
  static constexpr int64_t kFactorBytes = kFactors * kPanel * sizeof(Factor);
  static constexpr int64_t kTagBytes = kTags * kPanel * sizeof(Tag);
  static constexpr int64_t kScaleBytes = kFactorBytes + kSuperblock / Group * kTagBytes;
  static constexpr int64_t kRunBytes = kBits * kPanel * sizeof(uint32_t);
  static constexpr int kRuns = kSuperblock / kRun;
  static constexpr int64_t kMostPerRun = kScaleBytes / kRuns + kRunBytes;

  static constexpr int group() { return Group; }
  static int64_t panel_bytes(int64_t inputs) {
    return round_up(codes_at(ceil_div(inputs, kRun) - 1) + kRunBytes, 64);
  }
  static int64_t factors_at(uint64_t run) {
    return kTableBytes + run / kRuns * kRuns * kMostPerRun;
  }
  static int64_t tags_at(uint64_t run) {
    return factors_at(run) + kFactorBytes + run % kRuns * kGroups * kTagBytes;
  }
  static int64_t codes_at(uint64_t run) {
    return factors_at(run) + kScaleBytes + run % kRuns * kRunBytes;
  }
  // Advances evenly, over scales and codes alike.
  static int64_t stream_at(uint64_t run) { return run * kMostPerRun; }

  // The words of one output and run, from 32 unsigned codes.
  static CB_INLINE void interleave(const uint8_t* codes, uint32_t (&words)[kBits]) {
    CB_UNROLL
    for (int quad = 0; quad < 8; ++quad, codes += 4) {
      uint32_t bytes = codes[0] | codes[1] << 8 | codes[2] << 16 | uint32_t(codes[3]) << 24;
      if (Low == 8) bytes ^= 0x01010101u * (Zero - kExcess);
      words[quad * Low / 8] |= (bytes & every_byte(Low)) << quad * Low % 8;
      if constexpr (High > 0)
        words[Low + quad * High / 8] |= (bytes >> Low & every_byte(High)) << quad * High % 8;
    }
  }

  // One run of a panel.
  struct Weights : RunScales<kGroups> {
    CB_INLINE Weights(BlockFormat, const char* panel, int64_t run)
        : table(panel), words(reinterpret_cast<decltype(words)>(panel + codes_at(run))) {
      const auto* factors = reinterpret_cast<const Factor*>(panel + factors_at(run));
      const auto* tags = reinterpret_cast<const Tag*>(panel + tags_at(run));
      CB_UNROLL
      for (int i = 0; i < 2 * kGroups; ++i) {
        F &scale = this->scales[i / 2][i % 2], &minimum = this->offsets[i / 2][i % 2];
        Scales::read(tags + i / 2 * kTags * kPanel + i % 2 * kLanes, scale, minimum);
        if (kFactors > 0) scale *= load(factors + i % 2 * kLanes);
        if (kFactors > 1) minimum *= load(factors + kPanel + i % 2 * kLanes);
      }
    }

    // For inputs [4 * quad, 4 * quad + 4). They are unsigned if kCodeBias<Dot8> is not 0.
    CB_INLINE U bytes(int quad, int half) const {
      U low = load_as<U>(words[quad * Low / 8][half]) >> quad * Low % 8 & every_byte(Low);
      if constexpr (High > 0) {
        const U high = load_as<U>(words[Low + quad * High / 8][half]);
        const int up = Low - quad * High % 8;
        low |= (up < 0 ? high >> -up : high << up) & every_byte(High) << Low;
      }
      return Zero == kByTable ? look_up(table, low) : low;
    }

    CB_INLINE typename Dot::Vector unpack(int step, int half) const {
      return vector_of_bytes<Dot>(bytes(step * Dot::kDepth / 4, half), step);
    }

    const char* table;
    const uint32_t (*words)[2][kLanes];
  };

  // The weights of one output and run.
  static void read_run(const char* panel, int64_t run, int output, float (&values)[kRun]) {
    const Weights weights({}, panel, run);
    const int half = output / kLanes, lane = output % kLanes;
    for (int k = 0; k < kRun; ++k) {
      const int byte = weights.bytes(k / 4, half)[lane] >> k % 4 * 8 & 255;
      values[k] = weights.scales[k / Group][half][lane] * int8_t(byte - kExcess);
      if (Scales::kMinimums) values[k] -= weights.offsets[k / Group][half][lane];
    }
  }

  static constexpr uint32_t every_byte(int bits) { return 0x01010101u * ((1 << bits) - 1); }
};

template <class Form>
constexpr bool kIsBlockFormat = false;
template <int Low, int High, int Group, class Scales, int Zero>
constexpr bool kIsBlockFormat<BlockFormat<Low, High, Group, Scales, Zero>> = true;

using Q4_0 = BlockFormat<4, 0, 32, HalfScale, 8>;
using Q4_1 = BlockFormat<4, 0, 32, HalfScaleAndMinimum>;
using Q5_0 = BlockFormat<4, 1, 32, HalfScale, 16>;
using Q5_1 = BlockFormat<4, 1, 32, HalfScaleAndMinimum>;
using Q8_0 = BlockFormat<8, 0, 32, HalfScale, 128>;
using Q2_K = BlockFormat<2, 0, 16, NibbleScaleAndMinimum>;
using Q3_K = BlockFormat<2, 1, 16, ByteScale, 4>;
using Q4_K = BlockFormat<4, 0, 32, ByteScaleAndMinimum>;
using Q5_K = BlockFormat<4, 1, 32, ByteScaleAndMinimum>;
using Q6_K = BlockFormat<4, 2, 16, ByteScale, 32>;
using Table32 = BlockFormat<4, 0, 32, HalfScale, kByTable>;
using Table16 = BlockFormat<4, 0, 16, HalfScale, kByTable>;
using IQ4_XS = BlockFormat<4, 0, 32, ByteScale, kByTable>;
using MXFP4 = BlockFormat<4, 0, 32, ExponentScale, kByTable>;
using NVFP4 = BlockFormat<4, 0, 16, Float8Scale, kByTable>;

}  // namespace cb
