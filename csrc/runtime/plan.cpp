#include "runtime/plan.h"

#include <algorithm>
#include <chrono>

namespace cb {
namespace {

// The least work in a phase that pays for another thread's cache misses, and for its arrival.
constexpr int64_t kNanosecondsPerThread = 1000;
// What a chain touches between its first op and its last should stay in L2.
constexpr int64_t kElementsAtOnce = 32768;
constexpr int64_t kElementsPerNanosecond = 4;
// Few rows take so many times as long, since they come from other cores' caches.
constexpr int64_t kColdFactor = 8;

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

void Plan::prepare(int threads) {
  phases_.clear();
  needs_ = {threads}, nanoseconds_ = 0;
  for (Op& op : ops) {
    op.threads = threads, op.nanoseconds = Op::kUnknownTime;
    op.kernel->check(op);
    if (op.kernel->run_rows && op.nanoseconds == Op::kUnknownTime)
      op.nanoseconds = op.tensors[0].numel() / kElementsPerNanosecond;
    nanoseconds_ += op.nanoseconds;
  }
  for (size_t next = 0; next < ops.size();)
    next = ops[next].kernel->run ? add_team_ops(next) : add_chain(next);
  if (std::all_of(phases_.begin(), phases_.end(), [](const Phase& p) { return p.threads == 1; }))
    needs_.threads = 1;
}

size_t Plan::add_team_ops(size_t begin) {
  size_t end = begin;
  int64_t bytes = 0, counters = 0;
  do {
    Op& op = ops[end++];
    op.first_shared_byte = bytes, op.first_counter = counters;
    bytes += round_up(op.shared_bytes, kCacheLine), counters += op.counters;
  } while (end < ops.size() && ops[end].chained && ops[end].kernel->run &&
           end - begin < Team::kMostOps);
  phases_.push_back({begin, end, RowTasks::epilogue(ops, begin, end, counters)});
  const RowTasks& epilogue = phases_.back().tasks;
  needs_.shared_bytes = std::max(needs_.shared_bytes, bytes);
  needs_.counters = std::max(needs_.counters, counters + epilogue.counters());
  return end + epilogue.ops();
}

size_t Plan::add_chain(size_t begin) {
  const int64_t rows = ops[begin].tensors[0].shape[0];
  size_t end = begin;
  int64_t elements = 1, nanoseconds = 0;
  do {
    elements += ops[end].tensors[0].numel(), nanoseconds += ops[end].nanoseconds;
  } while (++end < ops.size() && ops[end].chained && ops[end].kernel->run_rows &&
           ops[end].tensors[0].shape[0] == rows);
  const int64_t worth =
      std::min<int64_t>(needs_.threads, kColdFactor * nanoseconds / kNanosecondsPerThread);
  if (rows > 0 && worth > 2 * rows) {
    phases_.push_back({begin, begin, RowTasks::chain(ops, begin, end, 2 * ceil_div(worth, rows))});
    needs_.counters = std::max(needs_.counters, phases_.back().tasks.counters());
    return end;
  }
  const int64_t threads = std::max<int64_t>(1, std::min(rows, nanoseconds / kNanosecondsPerThread));
  phases_.push_back(
      {begin, end, {}, threads, std::max<int64_t>(1, rows * kElementsAtOnce / elements)});
  return end;
}

// Two threads meet quickly enough to pay for any phase.
int Plan::threads_worth_using() const {
  const int64_t per_thread = phases_.size() * kNanosecondsPerThread;
  if (needs_.threads <= 2 || nanoseconds_ >= needs_.threads * per_thread) return needs_.threads;
  int64_t nanoseconds = nanoseconds_;
  for (const Phase& phase : phases_)
    if (const Op& op = ops[phase.begin]; op.kernel->more_nanoseconds)
      nanoseconds += op.kernel->more_nanoseconds(op);
  return std::clamp<int64_t>(nanoseconds / per_thread, 2, needs_.threads);
}

void Plan::run(bool sparing, double* seconds) const {
  Team::Needs needs = needs_;
  if (sparing) needs.threads = threads_worth_using();
  Team::open(needs, [&](Team& team) { run_on(team, seconds); });
}

void Plan::run_on(Team& team, double* seconds) const {
  Stopwatch watch(team.thread() == 0 ? seconds : nullptr);
  for (size_t p = 0; p < phases_.size(); ++p) {
    const Phase& phase = phases_[p];
    const int64_t threads = std::min<int64_t>(phase.threads, team.size());
    team.name_phase(ops[phase.begin].kernel->name, phase.threads == 1);
    team.begin_epilogue(phase.tasks.ops() ? &phase.tasks : nullptr);
    if (phase.threads == 0) {
      for (size_t i = phase.begin; i < phase.end; ++i) {
        ops[i].kernel->run(ops[i], team);
        watch.charge(i);
      }
    } else if (team.thread() < threads) {
      const Range own =
          Range{0, ops[phase.begin].tensors[0].shape[0]}.share(team.thread(), threads);
      for (int64_t row = own.begin; row < own.end; row += phase.rows_at_once)
        for (size_t i = phase.begin; i < phase.end; ++i) {
          const Range rows{row, std::min(own.end, row + phase.rows_at_once)};
          ops[i].kernel->run_rows(ops[i], team, {rows, {0, ops[i].cut.places}});
          watch.charge(i);
        }
    }
    // Two phases in a row on the first thread need no barrier, and the region ends in its own.
    if (p + 1 == phases_.size()) {
      if (seconds) team.barrier();
    } else if (const Phase& next = phases_[p + 1]; phase.threads != 1 || next.threads != 1) {
      team.barrier(&ops[next.begin]);
    }
    watch.charge(std::max(phase.begin + 1, phase.end) - 1);
  }
}

}  // namespace cb
