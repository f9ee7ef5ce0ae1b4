#include "runtime/self_check.h"

#include <list>
#include <stdexcept>

#include "runtime/program.h"
#include "runtime/variants.h"

namespace cb {
namespace {

// A whole tile of the tallest kind, a whole panel of the widest, and a remainder of each.
constexpr int64_t kRows = 39, kOutputs = 33, kInputs = 290;

struct Result {
  std::string name;
  // A share of the values' size. Variants round activations, and choose codes, in their own ways.
  double tolerance;
  std::vector<float> values;
};

class Trial {
 public:
  explicit Trial(const std::string& variant) : variant_(variant) {}

  std::vector<Result> run() {
    const Tensor x = noise({kRows, kInputs}), out = make(Dtype::f32, {kRows, kInputs});
    const Tensor weight = noise({kOutputs, kInputs});
    product("float32", 0, x, weight, 1e-4);
    product("bfloat16", 1, x, convert(Dtype::bf16, weight), 1e-2);
    product("float16", 2, x, convert(Dtype::f16, weight), 1e-4);
    product("8-bit", 3, x, weight, 2e-2);
    product("4-bit", 4, x, weight, 4e-2);
    for (const char* kernel : {"silu", "rms_norm"}) {
      call(kernel, {out, x}, {}, 1);
      keep(kernel, 1e-4, out);
    }
    attention(Dtype::f16, 1e-4);
    attention(Dtype::bf16, 1e-2);
    attention(Dtype::u8, 1e-3);
    return results_;
  }

 private:
  void product(const std::string& name, int64_t format, Tensor x, const Tensor& weight,
               double tolerance) {
    const std::vector<int64_t> matrix{format, kOutputs, kInputs};
    const Tensor sizes = make(Dtype::i64, {1, 2});
    call("packed_sizes", {sizes}, matrix);
    const Tensor packed = make(Dtype::u8, {sizes.index(0)});
    call("pack", {packed, weight}, matrix);
    for (int64_t rows : {kRows, int64_t{7}, int64_t{1}}) {
      const Tensor prepared = make(Dtype::u8, {rows, sizes.index(1)});
      const Tensor out = make(Dtype::f32, {rows, kOutputs});
      x.shape[0] = rows;
      call("prepare", {x, prepared, packed}, matrix);
      call("matmul", {out, prepared, packed}, matrix);
      keep("the " + name + " product", tolerance, out);
    }
  }

  // A cache of bytes is int8.
  void attention(Dtype type, double tolerance) {
    constexpr int32_t kTokens = 20, kHeadSize = 40, kCode = 2;
    const Tensor x = noise({kTokens, 1, kHeadSize});
    const Tensor out = make(Dtype::f32, {kTokens, 1, kHeadSize});
    const Tensor cache = make(type, {1, 1, 32, 2 * kHeadSize + (type == Dtype::u8 ? 4 : 0)});
    const Tensor slots = make(Dtype::i32, {kTokens}), starts = make(Dtype::i32, {2});
    const Tensor length = make(Dtype::i32, {1});
    for (int32_t i = 0; i < kTokens; ++i) slots.as<int32_t>()[i] = i;
    starts.as<int32_t>()[1] = length.as<int32_t>()[0] = kTokens;
    call("write_kv", {x, x, slots, cache}, {kCode});
    call("attention", {out, x, cache, make(Dtype::i32, {1, 1}), starts, length}, {0, 0, kCode},
         0.2);
    keep("attention", tolerance, out);
  }

  // Zeroed.
  Tensor make(Dtype dtype, const std::vector<int64_t>& shape) {
    Tensor tensor{nullptr, dtype, int(shape.size())};
    int64_t count = 1;
    for (int d = tensor.ndim - 1; d >= 0; count *= shape[d--])
      tensor.shape[d] = shape[d], tensor.stride[d] = count;
    tensor.data = memory_.emplace_back(count * size_of(dtype)).data();
    return tensor;
  }

  Tensor noise(const std::vector<int64_t>& shape) {
    const Tensor tensor = make(Dtype::f32, shape);
    for (int64_t i = 0, end = tensor.numel(); i < end; ++i) {
      seed_ = seed_ * 1664525 + 1013904223;
      tensor.as<float>()[i] = (seed_ >> 8) * 0x1p-23f - 1;
    }
    return tensor;
  }

  Tensor convert(Dtype dtype, const Tensor& from) {
    const Tensor to = make(dtype, {from.shape, from.shape + from.ndim});
    call("copy", {to, from});
    return to;
  }

  void call(const char* name, const std::vector<Tensor>& tensors,
            const std::vector<int64_t>& ints = {}, double number = 0) const {
    Op op;
    op.kernel = &find_kernel(variant_, name);
    std::copy(tensors.begin(), tensors.end(), op.tensors.begin());
    std::copy(ints.begin(), ints.end(), op.ints.begin());
    op.floats[0] = number;
    Program({op}).run(0, Program::Threads::kCallerAlone);
  }

  void keep(const std::string& name, double tolerance, const Tensor& out) {
    results_.push_back({name, tolerance, {out.as<float>(), out.as<float>() + out.numel()}});
  }

  const std::string variant_;
  uint32_t seed_ = 1;
  std::list<std::vector<char>> memory_;
  std::vector<Result> results_;
};

}  // namespace

void self_check(const std::string& variant) {
  const std::vector<Result> got = Trial(variant).run(), wanted = Trial("generic").run();
  for (size_t r = 0; r < got.size(); ++r) {
    double error = 0, size = 0;
    for (size_t i = 0; i < got[r].values.size(); ++i) {
      const double right = wanted[r].values[i], miss = got[r].values[i] - right;
      error += miss * miss, size += right * right;
    }
    if (!(error <= got[r].tolerance * got[r].tolerance * size))
      throw std::runtime_error(got[r].name + " disagrees with that of the generic kernels");
  }
}

}  // namespace cb
