// The layouts of packed weights, and of the activations that are multiplied by them.
#pragma once

#include <tuple>

#include "kernels/block_formats.h"
#include "kernels/byte_codes.h"

namespace cb {

// Activations are laid out in blocks of this many rows. A block is multiplied by all the weights
// before the next one, and its share of one run of inputs stays in L2.
constexpr int64_t kRowBlock = 96;

// A thread takes up to this many panels at a time, and reads them side by side. A core's own
// prefetchers fetch a third more from four streams than from one, and no more from eight.
constexpr int64_t kMostPanels = 4;
// How many bytes into a stream to fetch. On a Zen 4, half as far leaves the quantized products
// waiting for memory, and twice as far gains nothing.
constexpr int64_t kStreamAhead = 2048;

// A float panel is [input][kPanel].
template <class T>
struct FloatFormat {
  using Element = T;
  using Unit = FloatUnit<T>;
  static constexpr bool kQuantized = false, kRepacked = false, kEqualized = false;
  // A run of a panel (8 KiB in 16 bits) stays in L1 while all the rows pass it.
  static constexpr int kRun = 256;
  struct Run {
    typename Unit::Activation values[kRun];
  };

  static int64_t padded(int64_t inputs) { return round_up(inputs, Unit::kPadding); }
  static int64_t panel_bytes(int64_t inputs) {
    return round_up(padded(inputs) * kPanel * sizeof(T), 64);
  }
  // Where in its panel a weight lies.
  static int64_t slot(int output, int64_t input) {
    constexpr int kDepth = Unit::kDepth;
    if (kDepth == 1) return input * kPanel + panel_slot<T>(output);
    return (input / kDepth * kPanel + output) * kDepth + input % kDepth;
  }
};

// A group's 16-bit tag is a float from 2^-15 up to 2, with 4 bits of exponent and no sign. Its
// lowest 6 bits double as the zero point, in quarters, so that zero points take no room.
constexpr uint32_t kZeroMask = 63;
constexpr float kZeroStep = 0.25f;

CB_INLINE F tag_scale(U tag) { return F((tag << 11) | (112u << 23)); }
CB_INLINE F tag_zero_steps(U tag) { return to_float(I(tag & kZeroMask)); }
// Rounds down. The scale must be in range.
CB_INLINE U scale_tag(F scale) { return (U(scale) >> 11) & 0xffff; }

// What the formats of integer codes share. Codes of 8 bits are held signed, and of 4 unsigned.
template <int Bits, class DotProduct>
struct IntegerCodes {
  using Dot = DotProduct;
  static constexpr bool kQuantized = true;
  static constexpr int kBits = Bits, kPerWord = 32 / Bits, kRun = Dot::kBlock;
  static constexpr int64_t kRunBytes = kRun / kPerWord * kPanel * sizeof(uint32_t);

  static constexpr int kGroups = 1, kFewRows = Dot::kTileRows;
  using Run = QuantizedRun<Dot, kGroups>;
};

// One run of a panel, in such a format.
template <class Form>
struct WordWeights : RunScales<1> {
  using Dot = typename Form::Dot;

  CB_INLINE WordWeights(Form form, const char* panel, int64_t run)
      : words(reinterpret_cast<decltype(words)>(panel + form.codes_at(run))) {
    CB_UNROLL
    for (int half = 0; half < 2; ++half)
      Form::read_tags(panel + form.tags_at(run), half, scales[0][half], offsets[0][half]);
  }

  CB_INLINE typename Dot::Vector unpack(int step, int half) const {
    constexpr int kParts = Form::kPerWord / Dot::kDepth;
    return Dot::unpack(load_as<U>(words[step / kParts][half]), step % kParts);
  }

  const uint32_t (*words)[2][kLanes];
};

// A quantized panel is a float32 scale per output, and then Groups. A weight is
//   input scale * output scale * group scale * (code - zero point).
// The input scales follow the last panel, and are applied to the activations.
template <int Bits, int GroupSize, class Dot>
struct IntegerFormat : IntegerCodes<Bits, Dot> {
  static constexpr bool kRepacked = false, kEqualized = true, kZeroPoints = Bits == 4;
  static constexpr int kGroup = GroupSize, kRuns = kGroup / Dot::kBlock;
  static constexpr Offset kOffset = kZeroPoints      ? Offset::kZeroPoint
                                    : kCodeBias<Dot> ? Offset::kConstant
                                                     : Offset::kNone;
  static constexpr float kOffsetUnit = kZeroPoints ? kZeroStep : kCodeBias<Dot>;
  using Weights = WordWeights<IntegerFormat>;
  static_assert(kGroup % Dot::kBlock == 0);

  struct Group {
    uint32_t tags[kLanes];  // 16 bits for output i, and above them those for i + kLanes.
    uint32_t codes[kGroup * Bits / 32][2][kLanes];
  };

  static constexpr int64_t kHeader = kPanel * sizeof(float), kMostPerRun = sizeof(Group) / kRuns;
  static int64_t panel_bytes(int64_t inputs) {
    return round_up(kHeader + ceil_div(inputs, kGroup) * sizeof(Group), 64);
  }
  // Where in its panel a run's tags and codes lie.
  static int64_t tags_at(uint64_t run) { return kHeader + run / kRuns * sizeof(Group); }
  static int64_t codes_at(uint64_t run) {
    return tags_at(run) + sizeof(U) + run % kRuns * IntegerFormat::kRunBytes;
  }
  static int64_t stream_at(uint64_t run) { return codes_at(run); }
  // `zero` counts kOffsetUnits, from the codes as Dot::unpack gives them.
  static CB_INLINE void read_tags(const char* tags, int half, F& scale, F& zero) {
    const U own = half ? load_as<U>(tags) >> 16 : load_as<U>(tags) & 0xffff;
    scale = tag_scale(own), zero = tag_zero_steps(own);
  }
};

// 8.25 and 4.5 bits a weight.
using Int8 = IntegerFormat<8, 64, Dot8>;
using Int4 = IntegerFormat<4, 32, Dot4>;

// The next two hold the weights of a checkpoint that is already quantized. Where its groups are not
// whole runs of neighbours, the inputs are sorted into slots by group, and some slots stay empty.
// The int32 input of each slot then follows the last panel.
constexpr int kLargestShift = 3, kLargestGroup = 32 << kLargestShift;

// A weight is scale * (code - zero point). A group is 2^shift runs: a tag for each output, and then
// the codes. A tag is a float32 scale whose lowest byte has made way for the unsigned zero point.
template <int Bits, class Dot>
struct GridFormat : IntegerCodes<Bits, Dot> {
  static constexpr bool kRepacked = true, kEqualized = false, kZeroPoints = true;
  static constexpr Offset kOffset = Offset::kZeroPoint;
  static constexpr float kOffsetUnit = 1;
  using Weights = WordWeights<GridFormat>;
  static constexpr int64_t kTagBytes = 2 * sizeof(U);
  static constexpr int64_t kMostPerRun = kTagBytes + GridFormat::kRunBytes;

  explicit GridFormat(int shift) : shift(shift) {}
  int group() const { return Dot::kBlock << shift; }
  int64_t panel_bytes(int64_t inputs) const {
    return round_up(tags_at(ceil_div(inputs, group()) << shift), 64);
  }
  int64_t tags_at(int64_t run) const {
    return (run >> shift) * (kTagBytes + (GridFormat::kRunBytes << shift));
  }
  int64_t codes_at(int64_t run) const {
    return ((run >> shift) + 1) * kTagBytes + run * GridFormat::kRunBytes;
  }
  int64_t stream_at(int64_t run) const { return codes_at(run); }
  static CB_INLINE void read_tags(const char* tags, int half, F& scale, F& zero) {
    const U own = load_as<U>(tags + half * sizeof(U));
    scale = F(own & ~0xffu);
    zero = to_float(I(own & 0xff) - (Bits == 8 ? 128 - kCodeBias<Dot> : 0));
  }

  int shift;
};

// A weight is scale * code, with codes in kE4M3. Activations stay floats.
struct Float8Format {
  static constexpr bool kQuantized = false, kRepacked = true, kEqualized = false;
  static constexpr int kGroup = 128, kRun = FloatFormat<F16>::kRun;
  struct Run {
    float values[kRun];
  };
  struct Group {
    float scales[kPanel];
    Float8 codes[kGroup][kPanel];
  };

  static constexpr int group() { return kGroup; }
  static int64_t padded(int64_t inputs) { return inputs; }
  static int64_t panel_bytes(int64_t inputs) {
    return round_up(ceil_div(inputs, kGroup) * sizeof(Group), 64);
  }
};

// The table of formats. A format's number is its place here, and FORMATS in kernels/formats.py
// lists them in the same order. The float formats have the numbers of their dtypes. Each states:
//   kQuantized  its product is in integers, so activations are quantized too;
//   kRepacked   it holds a checkpoint's own codes, and is filled by `repack` or `repack_blocks`;
//   kEqualized  a scale for each input follows its last panel.
using Formats =
    std::tuple<FloatFormat<float>, FloatFormat<BF16>, FloatFormat<F16>, Int8, Int4,
               GridFormat<8, Dot8>, GridFormat<4, Dot4>, Float8Format, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0,
               Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, Table32, Table16, IQ4_XS, MXFP4, NVFP4>;
constexpr int kFormatCount = std::tuple_size_v<Formats>;

// What the ints of every linear op start with. The first is format | shift << 8 | slots << 16.
// A fused matrix whose parts differ in format is a list of these, one for each segment of outputs.
struct Matrix {
  explicit Matrix(const Op& op)
      : format(op.ints[0] & 0xff),
        shift(op.ints[0] >> 8 & 0xff),
        slots(op.ints[0] >> 16),
        outputs(op.ints[1]),
        inputs(op.ints[2]) {}

  // Calls body(form) with this matrix's entry in Formats.
  template <int Number = 0, class Body>
  auto visit(Body&& body) const {
    using Form = std::tuple_element_t<Number, Formats>;
    if constexpr (Number + 1 < kFormatCount)
      if (format != Number) return visit<Number + 1>(body);
    if constexpr (std::is_default_constructible_v<Form>)
      return body(Form{});
    else
      return body(Form(shift));
  }

  // How many terms a product has.
  int64_t depth() const { return slots ? slots : inputs; }
  // A product is summed in parts of so many terms, and the parts are added in order. Several
  // threads can then share an output, with the bits of one. Wide matrices have no need of that.
  int64_t part_depth() const {
    const int64_t least = outputs <= 256 ? kSuperblock : 1024;
    const int64_t parts = std::clamp<int64_t>(std::min(16384 / outputs, depth() / least), 1, 8);
    return round_up(ceil_div(depth(), parts), kSuperblock);
  }
  int64_t panels() const { return ceil_div(outputs, kPanel); }
  int64_t panel_bytes() const {
    return visit([&](auto f) { return f.panel_bytes(depth()); });
  }
  bool equalized() const {
    return visit([](auto f) { return f.kEqualized; });
  }
  bool repacked() const {
    return visit([](auto f) { return f.kRepacked; });
  }
  bool in_blocks() const {
    return visit([](auto f) { return kIsBlockFormat<decltype(f)>; });
  }
  // How many scales each output of a quantized matrix has.
  int64_t groups() const {
    return visit([&](auto f) -> int64_t {
      if constexpr (f.kRepacked) return ceil_div(depth(), f.group());
      if constexpr (f.kEqualized) return ceil_div(inputs, f.kGroup);
      return 0;
    });
  }
  int64_t bytes() const { return panels() * panel_bytes() + (equalized() ? inputs : slots) * 4; }
  float* input_scales(char* packed) const {
    return reinterpret_cast<float*>(packed + panels() * panel_bytes());
  }
  int32_t* order(char* packed) const { return reinterpret_cast<int32_t*>(input_scales(packed)); }
  // Of prepared activations.
  int64_t row_bytes() const {
    return visit([&](auto f) {
      return int64_t(ceil_div(depth(), f.kRun) * sizeof(typename decltype(f)::Run));
    });
  }

  // Of a product with so many rows. Reading a weight takes as long as two of them.
  int64_t nanoseconds(int64_t rows) const { return outputs * inputs / 64 * (rows + 2); }

  void check(const Op& op) const {
    op.require(format < kFormatCount && shift <= kLargestShift && slots >= 0 &&
                   slots <= (repacked() ? 1 << 28 : 0),
               "the weight format is unknown");
    op.require(outputs > 0 && inputs > 0 && outputs <= INT32_MAX && inputs <= 1 << 28,
               "a weight needs at least one input and one output");
  }
  void check_packed(const Op& op, int i) const {
    check(op);
    const Tensor& packed = op.need_lines(i, "the packed weight", only(Dtype::u8), 1);
    op.require(packed.width() == bytes() && uintptr_t(packed.data) % 4 == 0,
               "the weight was packed for another shape, format or kernel variant");
  }
  void check_prepared(const Op& op, int i, int64_t rows) const {
    const Tensor& prepared = op.need(i, "the prepared input", only(Dtype::u8), 2);
    op.require(prepared.dense() && prepared.shape[0] == rows && prepared.width() == row_bytes(),
               "the prepared input does not fit the weight");
  }

  int format, shift;
  int64_t slots, outputs, inputs;
};

}  // namespace cb
