#include "runtime/program.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>

namespace cb {

Program::Program(const int64_t* base, const int64_t* slope, int64_t words)
    : base_(base, base + words), slope_(words) {
  if (slope) std::copy_n(slope, words, slope_.begin());
}

Program::Program(std::vector<Op> ops) { plans_[0].plan.ops = std::move(ops); }

void Program::decode(int64_t tokens, std::vector<Op>& ops) const {
  size_t at = 0;
  const auto word = [&] {
    if (at == base_.size()) throw std::invalid_argument("a program ends in the middle of an op");
    const size_t i = at++;
    return base_[i] + slope_[i] * tokens;
  };
  const auto up_to = [&](int64_t most, const char* complaint) {
    const int64_t value = word();
    if (value < 0 || value > most) throw std::invalid_argument(complaint);
    return value;
  };
  // Only sizes and addresses change with the token count, so ops are overwritten in place.
  for (size_t i = 0; at < base_.size(); ++i) {
    Op& op = i < ops.size() ? ops[i] : ops.emplace_back();
    op.kernel = reinterpret_cast<const Kernel*>(word());
    op.chained = word();
    const int64_t tensors = up_to(op.tensors.size(), "an op has too many tensors");
    const int64_t ints = up_to(op.ints.size(), "an op has too many integers");
    const int64_t floats = up_to(op.floats.size(), "an op has too many floats");
    for (int t = 0; t < tensors; ++t) {
      Tensor& tensor = op.tensors[t];
      tensor.data = reinterpret_cast<char*>(word());
      tensor.dtype = Dtype(up_to(int64_t(Dtype::boolean), "a tensor has an unknown dtype"));
      tensor.ndim = up_to(kMaxDims, "a tensor has more than 6 dimensions");
      for (int d = 0; d < tensor.ndim; ++d) tensor.shape[d] = up_to(INT64_MAX, "negative size");
      for (int d = 0; d < tensor.ndim; ++d) tensor.stride[d] = up_to(INT64_MAX, "negative stride");
    }
    for (int k = 0; k < ints; ++k) op.ints[k] = word();
    for (int k = 0; k < floats; ++k) {
      const int64_t bits = word();
      std::memcpy(&op.floats[k], &bits, sizeof bits);
    }
  }
}

void Program::run(int64_t tokens, Threads threads, double* seconds) {
  const int count = threads == Threads::kCallerAlone ? 1 : Team::configured_size();
  KeptPlan& kept = plans_[!base_.empty() && tokens > 0 && tokens <= kMostKeptTokens ? tokens : 0];
  if (kept.tokens != tokens || kept.threads != count) {
    kept.tokens = -1;
    decode(tokens, kept.plan.ops);
    kept.plan.prepare(count);
    kept.tokens = tokens, kept.threads = count;
  }
  kept.plan.run(threads == Threads::kAsManyAsPay, seconds);
}

}  // namespace cb
