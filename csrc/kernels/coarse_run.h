// What the coarse products share. Their runs are 256 inputs, which are summed exactly in
// integers and scaled once. A run is read in pieces of 32 inputs.
#pragma once

#include "kernels/quantized_run.h"

namespace cb {

constexpr int kPiece = 32;

// x86 without VNNI adds pairs of products in 16 bits, and widening those sums costs as much as a
// product. So they are widened once for each piece, and each sums a strand: inputs 0, 1, 4, 5 ...
// or 2, 3, 6, 7 ... of the piece.
constexpr bool kPairSums = kLimitsPairs<Dot8>;
constexpr int strand_of(int input) { return input / kPiece * 2 + input / 2 % 2; }
// A product of two strands of bytes fits 16 bits if neither has a norm above 181. Rounding adds at
// most 2 to this.
constexpr float kLargestNorm = 179;

constexpr int kMiddleNibble = 8, kActivationBias = 128;
// For pair sums, more rows than this unpack the weights first.
constexpr int kFewPairRows = 4;
// Whether pair sums take activations that have the bias, or codes that are unsigned.
constexpr bool has_bias(int bits, int64_t rows) {
  return kPairSums && (bits == 8 || rows > kFewPairRows);
}

// With VNNI, so many rows still take pair sums, if the strands have multipliers.
template <class Form, class Dot = Dot8, class = void>
constexpr int kStrandRows = 0;
template <class Form, class Dot>
constexpr int kStrandRows<Form, Dot, std::void_t<typename Dot::Strands>> =
    Form::kBits == 4 ? Dot::Strands::kMostRows : 0;

template <int Length>
struct CoarseRun {
  Dot8::Activation values[Length];
  float scale;
  float offset;  // Minus the sum of the values, before any bias.
  // For pair sums with no bias: kMiddleNibble times the same for each strand.
  int16_t starts[Length / kPiece][2];
  char up_to_a_line[56 - sizeof starts];
};

template <class Form>
constexpr bool kIsCoarse = false;

using ByteVector = uint8_t __attribute__((vector_size(sizeof(U))));
using ShortVector = uint16_t __attribute__((vector_size(sizeof(U))));

// One piece of a panel. A 32-bit word belongs to one output, and its bytes to four neighbouring
// inputs. The high nibbles belong to the next four.
template <int Bits>
struct Piece {
  CB_INLINE U codes(int quad, int half) const {
    const auto bytes = load_as<ByteVector>(words + (quad * Bits / 8 * 2 + half) * sizeof(U));
    return U(Bits == 8 ? bytes : quad % 2 ? bytes >> 4 : bytes & 15);
  }

  // A weight of 4 bits is (code - kMiddleNibble) * the multiplier of its strand.
  CB_INLINE U multipliers(int half) const {
    using Signed = int16_t __attribute__((vector_size(sizeof(U))));
    return Bits == 4 ? U(Signed(multiplier_bytes[half]) >> 8) : U{} + 0x10001;
  }

  // The weights with the bias that Dot8 wants, or the plain codes.
  CB_INLINE U bytes(int quad, int half) const {
    if constexpr (Bits == 8) {
      return codes(quad, half);
    } else if constexpr (kCodeBias<Dot8> == 0) {
      return U((ByteVector(codes(quad, half)) - kMiddleNibble) *
               ByteVector(multiplier_bytes[half]));
    } else {  // x86 multiplies no bytes. But both results are bytes, so the carries cancel.
      const auto multiplier = ShortVector(multipliers(half));
      auto start = uint16_t(0x8080) - multiplier * uint16_t(0x101 * kMiddleNibble);
#ifdef CB_IN_REGISTER
      CB_IN_REGISTER(start);  // Or GCC takes the multiplier out, which costs each code another sum.
#endif
      return U(ShortVector(codes(quad, half)) * multiplier + start);
    }
  }

  const char* words;
  U multiplier_bytes[2] = {};  // For each code, that of its strand.
};

// Adds a run's integer sums, for the rows of one panel, to those of the earlier runs.
template <int Length, Offset kOffset>
struct RunScaler {
  CB_INLINE void add(int64_t row, int half, F dot) const {
    add(row, half, dot, runs[row].scale, runs[row].offset);
  }
  // With that row's scale and offset at hand.
  CB_INLINE void add(int64_t row, int half, F dot, float scale, float offset) const {
    sums[row][half] = scaled(of, half, dot, splat(scale), splat(offset), sums[row][half]);
  }
  static CB_INLINE F scaled(const RunScales<1>& of, int half, F dot, F scale, F offset, F sum) {
    if (kOffset == Offset::kConstant) dot = fma(splat(kCodeBias<Dot8>), offset, dot);
    return fma(dot, of.scales[0][half] * scale, sum);
  }

  RunScales<1> of;
  const CoarseRun<Length>* runs;
  F (*sums)[2];
};

// The sums of a whole tile, whose panels have a scaler each. All is loaded before anything is
// stored, since the compiler cannot tell that the sums are neither scales nor pointers.
template <class Scaler, int Rows, int Vectors>
CB_INLINE void add_rows(const Scaler* scalers, int64_t row, const F (&dots)[Rows][Vectors]) {
  F scales[Rows], offsets[Rows];
  CB_UNROLL
  for (int r = 0; r < Rows; ++r) {
    scales[r] = splat(scalers->runs[row + r].scale);
    offsets[r] = splat(scalers->runs[row + r].offset);
  }
  CB_UNROLL
  for (int p = 0; p < Vectors / 2; ++p) {
    const auto of = scalers[p].of;
    F* const sums = scalers[p].sums[row];
    F totals[2 * Rows];
    CB_UNROLL
    for (int i = 0; i < 2 * Rows; ++i)
      totals[i] = Scaler::scaled(of, i % 2, dots[i / 2][2 * p + i % 2], scales[i / 2],
                                 offsets[i / 2], sums[i]);
    CB_UNROLL
    for (int i = 0; i < 2 * Rows; ++i) sums[i] = totals[i];
  }
}

// Fetches the next run of some panels, a little at each step of this one.
class RunAhead {
 public:
  RunAhead(const char* next, int64_t bytes, int64_t panels, int64_t panel_bytes, bool non_temporal)
      : next_(next),
        end_(next + bytes),
        panels_(panels),
        panel_bytes_(panel_bytes),
        non_temporal_(non_temporal) {}

  void spread_over(int steps) { lines_ = (int(end_ - next_) + 64 * steps - 1) / (64 * steps); }

  CB_INLINE void step() {
    for (int i = lines_; i > 0 && next_ < end_; --i, next_ += 64)
      for (int64_t p = 0; p < panels_; ++p) fetch(next_ + p * panel_bytes_, non_temporal_);
  }

 private:
  const char *next_, *const end_;
  const int64_t panels_, panel_bytes_;
  const bool non_temporal_;
  int lines_ = 0;
};

}  // namespace cb
