#include "runtime/segment.h"

#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <chrono>
#include <climits>
#include <ctime>

namespace cb {
namespace {

// Ranks with equal work arrive well within this, and waking a sleeper costs a tenth of it.
constexpr std::chrono::microseconds kSpin{1000};
// How soon a sleeper notices that the segment has been abandoned.
constexpr timespec kNap{0, 100'000'000};

bool reached(uint32_t seen, uint32_t count) { return int32_t(seen - count) >= 0; }

}  // namespace

void Segment::check(const Op& op, int i) {
  const int64_t rank = op.ints[0], ranks = op.ints[1];
  op.require(rank >= 0 && rank < ranks && ranks <= kMostRanks, "the rank is not in the group");
  const Tensor& memory = op.need_lines(i, "the segment", only(Dtype::u8), 1);
  op.require(memory.width() == bytes(ranks) && uintptr_t(memory.data) % kCacheLine == 0,
             "the segment was made for another number of ranks");
}

void Segment::raise(Signal& signal) {
  signal.count.fetch_add(1);
  if (signal.sleepers.load()) syscall(SYS_futex, &signal.count, FUTEX_WAKE, INT_MAX, 0, 0, 0);
}

bool Segment::await(Signal& signal, uint32_t count) const {
  const auto deadline = std::chrono::steady_clock::now() + kSpin;
  do {
    for (int i = 0; i < 128; ++i) {
      if (reached(signal.count.load(std::memory_order_acquire), count)) return true;
      relax();
    }
    sched_yield();  // The peer, or the scheduler's process, may want this very core.
  } while (std::chrono::steady_clock::now() < deadline);
  signal.sleepers.fetch_add(1);
  uint32_t seen;
  while (!reached(seen = signal.count.load(), count) && !abandoned())
    syscall(SYS_futex, &signal.count, FUTEX_WAIT, seen, &kNap, 0, 0);
  signal.sleepers.fetch_sub(1);
  return reached(seen, count);
}

}  // namespace cb
