#include "runtime/program.h"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <stdexcept>

#include "runtime/team.h"

namespace cb {
namespace {

// About two microseconds of work, the least that pays for another thread's cache misses.
constexpr int64_t kElementsPerThread = 8192;
// What a chain touches between its first op and its last should stay in L2.
constexpr int64_t kElementsAtOnce = 32768;

class Stopwatch {
 public:
  explicit Stopwatch(double* seconds) : seconds_(seconds) {
    if (seconds_) last_ = std::chrono::steady_clock::now();
  }

  void charge(size_t op) {
    if (!seconds_) return;
    const auto now = std::chrono::steady_clock::now();
    seconds_[op] += std::chrono::duration<double>(now - last_).count();
    last_ = now;
  }

 private:
  double* seconds_;
  std::chrono::steady_clock::time_point last_;
};

}  // namespace

Program::Program(const int64_t* base, const int64_t* slope, int64_t words)
    : base_(base, base + words), slope_(words) {
  if (slope) std::copy_n(slope, words, slope_.begin());
}

Program::Program(std::vector<Op> ops) {
  plans_[0].ops = std::move(ops);
  plans_[0].check_and_group();
}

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

void Program::Plan::check_and_group() {
  stages.clear();
  shared_bytes = 0;
  for (Op& op : ops) {
    op.kernel->check(op);
    shared_bytes = std::max(shared_bytes, op.shared_bytes);
  }
  for (size_t begin = 0, end; begin < ops.size(); begin = end) {
    end = begin + 1;
    if (ops[begin].kernel->run) {
      stages.push_back({begin, end, 0, 0, 0});
      continue;
    }
    const int64_t rows = ops[begin].tensors[0].shape[0];
    while (end < ops.size() && ops[end].chained && ops[end].kernel->run_rows &&
           ops[end].tensors[0].shape[0] == rows)
      ++end;
    int64_t elements = 1;
    for (size_t i = begin; i < end; ++i) elements += ops[i].tensors[0].numel();
    stages.push_back({begin, end, rows, std::max<int64_t>(1, rows * kElementsAtOnce / elements),
                      std::max<int64_t>(1, std::min(rows, elements / kElementsPerThread))});
  }
}

void Program::Plan::run_on(Team& team, double* seconds) const {
  Stopwatch watch(team.thread() == 0 ? seconds : nullptr);
  for (size_t s = 0; s < stages.size(); ++s) {
    const Stage& stage = stages[s];
    const int64_t threads = std::min<int64_t>(stage.threads, team.size());
    if (stage.threads == 0) {
      ops[stage.begin].kernel->run(ops[stage.begin], team);
    } else if (team.thread() < threads) {
      const int64_t end = stage.rows * (team.thread() + 1) / threads;
      for (int64_t row = stage.rows * team.thread() / threads; row < end; row += stage.rows_at_once)
        for (size_t i = stage.begin; i < stage.end; ++i) {
          ops[i].kernel->run_rows(ops[i], team, row, std::min(end, row + stage.rows_at_once));
          watch.charge(i);
        }
    }
    // Two stages in a row on the first thread need no barrier, and the region ends in its own.
    const bool last = s + 1 == stages.size();
    if (last ? seconds != nullptr : stage.threads != 1 || stages[s + 1].threads != 1)
      team.barrier();
    watch.charge(stage.end - 1);
  }
}

const Program::Plan& Program::plan_for(int64_t tokens) {
  if (base_.empty()) return plans_[0];
  Plan& plan = plans_[tokens > 0 && tokens <= kMostKeptTokens ? tokens : 0];
  if (plan.tokens != tokens) {
    plan.tokens = -1;
    decode(tokens, plan.ops);
    plan.check_and_group();
    plan.tokens = tokens;
  }
  return plan;
}

void Program::run(int64_t tokens, double* seconds, bool alone) {
  const Plan& plan = plan_for(tokens);
  alone = alone || std::all_of(plan.stages.begin(), plan.stages.end(),
                               [](const Stage& s) { return s.threads == 1; });
  const char* failure =
      Team::open(alone, plan.shared_bytes, [&](Team& team) { plan.run_on(team, seconds); });
  if (failure) throw std::invalid_argument(failure);
}

}  // namespace cb
