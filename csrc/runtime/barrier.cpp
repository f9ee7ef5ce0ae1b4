#include "runtime/barrier.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <climits>

namespace cb {
namespace {

// Far longer than an op's usual imbalance, and shorter than a time slice lost to a neighbour.
constexpr std::chrono::microseconds kSpin{300};

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

bool spin_until_changed(const std::atomic<uint32_t>& word, uint32_t seen) {
  std::chrono::steady_clock::time_point deadline{};
  for (bool first = true;; first = false) {
    for (int i = 0; i < 128; ++i) {
      if (word.load(std::memory_order_acquire) != seen) return true;
      relax();
    }
    const auto now = std::chrono::steady_clock::now();
    if (first) deadline = now + kSpin;
    if (now > deadline) return false;
  }
}

}  // namespace

Barrier::Barrier(int threads)
    : groups_((threads + kGroup - 1) / kGroup),
      oversubscribed_(threads > sysconf(_SC_NPROCESSORS_ONLN)) {}

bool Barrier::Counter::completes(int expected) {
  if (expected == 1) return true;
  if (arrived.fetch_add(1, std::memory_order_acq_rel) + 1 < expected) return false;
  arrived.store(0, std::memory_order_relaxed);
  return true;
}

void Barrier::wait(int thread, int threads) {
  if (threads == 1) return;
  const uint32_t seen = generation_.load(std::memory_order_relaxed);
  const int group = thread / kGroup;
  if (groups_[group].completes(std::min(kGroup, threads - group * kGroup)) &&
      all_.completes((threads + kGroup - 1) / kGroup)) {
    generation_.fetch_add(1);
    if (sleepers_.load()) syscall(SYS_futex, &generation_, FUTEX_WAKE_PRIVATE, INT_MAX, 0, 0, 0);
    return;
  }
  if (!oversubscribed_ && spin_until_changed(generation_, seen)) return;
  sleepers_.fetch_add(1);
  while (generation_.load() == seen)
    syscall(SYS_futex, &generation_, FUTEX_WAIT_PRIVATE, seen, nullptr, 0, 0);
  sleepers_.fetch_sub(1);
}

}  // namespace cb
