// The layouts of packed weights, and of the activations that are multiplied by them.
#pragma once

#include "kernels/unit.h"

namespace cb {

// Mirrored by Format in kernels/linear.py. The float formats have the numbers of their dtypes.
enum class Format : int64_t { f32, bf16, f16, int8, int4 };

// Activations are laid out in blocks of this many rows. A block is multiplied by all the weights
// before the next one, and its share of one run of inputs stays in L2.
constexpr int64_t kRowBlock = 96;

// A thread takes up to this many panels at a time, and reads them side by side. A core's own
// prefetchers fetch a third more from four streams than from one, and no more from eight.
constexpr int64_t kMostPanels = 4;
// How far into a stream to fetch. Further only crowds out the core's own prefetches, unless it is
// `busy` with arithmetic between its reads. Timed on Zen 3 and 4.
constexpr int64_t stream_ahead(bool busy) { return std::max(512, 64 * kLanes) << busy; }

// A float panel is [input][kPanel].
template <class T>
struct FloatFormat {
  using Element = T;
  using Unit = FloatUnit<T>;
  static constexpr bool kQuantized = false;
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

// A quantized panel is a float32 scale per output, and then Groups. A weight is
//   input scale * output scale * group scale * (code - zero point).
// The input scales follow the last panel, and are applied to the activations.
template <int Bits, int GroupSize, class DotProduct>
struct IntegerFormat {
  using Dot = DotProduct;
  static constexpr bool kQuantized = true, kZeroPoints = Bits == 4;
  static constexpr int kBits = Bits, kGroup = GroupSize, kPerWord = 32 / Bits, kRun = Dot::kBlock;
  static_assert(kGroup % kRun == 0);

  struct Group {
    uint32_t tags[kLanes];  // 16 bits for output i, and above them those for i + kLanes.
    uint32_t codes[kGroup / kPerWord][2][kLanes];
  };

  struct Run {
    typename Dot::Activation values[kRun];
    float scale;
    float offset;  // What each step of a zero point, or undoing kCodeBias, adds to the product.
  };

  static constexpr int64_t kHeader = kPanel * sizeof(float);
  static int64_t panel_bytes(int64_t inputs) {
    return round_up(kHeader + ceil_div(inputs, kGroup) * sizeof(Group), 64);
  }
  static const Group* groups(const char* panel) {
    return reinterpret_cast<const Group*>(panel + kHeader);
  }
};

// 8.25 and 4.5 bits a weight.
using Int8 = IntegerFormat<8, 64, Dot8>;
using Int4 = IntegerFormat<4, 32, Dot4>;

// A group's 16-bit tag is a float from 2^-15 up to 2, with 4 bits of exponent and no sign. Its
// lowest 6 bits double as the zero point, in quarters, so that zero points take no room.
constexpr uint32_t kZeroMask = 63;
constexpr float kZeroStep = 0.25f;

CB_INLINE U tags_of(const uint32_t* words, int half) {
  return half ? load_as<U>(words) >> 16 : load_as<U>(words) & 0xffff;
}
CB_INLINE F tag_scale(U tag) { return F((tag << 11) | (112u << 23)); }
CB_INLINE F tag_zero_steps(U tag) { return to_float(I(tag & kZeroMask)); }
// Rounds down. The scale must be in range.
CB_INLINE U scale_tag(F scale) { return (U(scale) >> 11) & 0xffff; }

// What the ints of every linear op start with.
struct Matrix {
  explicit Matrix(const Op& op)
      : format(Format(op.ints[0])), outputs(op.ints[1]), inputs(op.ints[2]) {}

  // Calls body(format{}).
  template <class Body>
  auto visit(Body&& body) const {
    if (format == Format::f32) return body(FloatFormat<float>{});
    if (format == Format::bf16) return body(FloatFormat<BF16>{});
    if (format == Format::f16) return body(FloatFormat<F16>{});
    return format == Format::int8 ? body(Int8{}) : body(Int4{});
  }

  int64_t panels() const { return ceil_div(outputs, kPanel); }
  int64_t panel_bytes() const {
    return visit([&](auto f) { return f.panel_bytes(inputs); });
  }
  bool quantized() const { return format >= Format::int8; }
  int64_t bytes() const { return panels() * panel_bytes() + quantized() * inputs * sizeof(float); }
  float* input_scales(char* packed) const {
    return reinterpret_cast<float*>(packed + panels() * panel_bytes());
  }
  // Of prepared activations.
  int64_t row_bytes() const {
    return visit([&](auto f) {
      return int64_t(ceil_div(inputs, f.kRun) * sizeof(typename decltype(f)::Run));
    });
  }

  void check(const Op& op) const {
    op.require(format >= Format::f32 && format <= Format::int4, "the weight format is unknown");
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

  Format format;
  int64_t outputs, inputs;
};

}  // namespace cb
