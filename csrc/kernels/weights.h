// The layouts of packed weights, and of the activations that are multiplied by them.
#pragma once

#include <tuple>

#include "kernels/block_formats.h"
#include "kernels/byte_codes.h"
#include "kernels/grid_formats.h"
#include "kernels/rotated_formats.h"
#include "runtime/cpuid.h"

namespace cb {

// Activations are laid out in blocks of this many rows. A block is multiplied by all the weights
// before the next one, and its share of one run of inputs stays in L2.
constexpr int64_t kRowBlock = 128;

// A thread takes up to this many panels at a time, and reads them side by side. A core's own
// prefetchers fetch a third more from four streams than from one, and no more from eight.
constexpr int64_t kMostPanels = 4;
// How many bytes into a stream to fetch. On a Zen 4, half as far leaves the quantized products
// waiting for memory, and twice as far gains nothing.
constexpr int64_t kStreamAhead = 2048;

struct Float8Format;

// Whether a product takes its panels one after the other instead, as one non-temporal stream.
template <class Form>
bool in_one_stream(int64_t rows) {
  // Beyond so many rows, that measures slower.
  constexpr int kMostRows = std::is_same_v<Form, Float8Format> ? 0
                            : std::is_same_v<Form, Int4>       ? 8
                                                               : 16;
  return kLanes == 16 && reads_one_stream_best && rows <= kMostRows;
}
constexpr int64_t kOneStreamAhead = 7168;

// A float panel is [input][kPanel].
template <class T>
struct FloatFormat {
  using Element = T;
  using Unit = FloatUnit<T>;
  static constexpr bool kQuantized = false, kRepacked = false, kRotated = false;
  static constexpr int kRun = kFloatRun;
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

// A weight is scale * code, with codes in kE4M3. Activations stay floats.
struct Float8Format {
  static constexpr bool kQuantized = false, kRepacked = true, kRotated = false;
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
//   kRotated    its inputs are scaled and rotated.
// After the last panel come the float32 scale of each input, if it is rotated, and the int32 input
// of each slot, if there are slots.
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
  bool rotated() const {
    return visit([](auto f) { return f.kRotated; });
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
      if constexpr (f.kRepacked || f.kRotated) return ceil_div(depth(), f.group());
      return 0;
    });
  }
  int64_t bytes() const { return panels() * panel_bytes() + (rotated() * inputs + slots) * 4; }
  float* input_scales(char* packed) const {
    return reinterpret_cast<float*>(packed + panels() * panel_bytes());
  }
  int32_t* order(char* packed) const {
    return reinterpret_cast<int32_t*>(input_scales(packed) + rotated() * inputs);
  }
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
                   slots <= (repacked() || rotated() ? 1 << 28 : 0),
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
