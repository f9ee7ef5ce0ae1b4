// A barrier that spins briefly and then sleeps.
#pragma once

#include <atomic>
#include <cstdint>
#include <optional>
#include <vector>

#include "runtime/op.h"

namespace cb {

// Two lines on x86, whose prefetcher pairs them; one on POWER.
constexpr int kCacheLine = 128;

// For each turn of a spinning loop: it leaves the core to a sibling thread.
inline void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");
#elif defined(__powerpc64__)
  asm volatile("or 1,1,1; or 2,2,2");  // To low priority, and back.
#endif
}

// Where a thread runs. Any numbers will do that are equal for the threads that share the thing.
struct Place {
  int node, last_cache;
};

class Barrier {
 public:
  using Ticket = uint32_t;

  explicit Barrier(const std::vector<Place>& places);

  // Gives the last thread no ticket, since it has nobody to wait for.
  std::optional<Ticket> arrive(int thread);
  // Meanwhile, it fetches `wanted` into L2.
  void wait(Ticket ticket, Bytes wanted);

  // From now on, nobody waits.
  void abandon();
  bool abandoned() const { return generation_.load(std::memory_order_relaxed) & 1; }

 private:
  struct alignas(kCacheLine) Counter {
    std::atomic<int> arrived{0};
    int expected = 0;
    bool completes();
  };

  void wake();

  // Threads arrive in groups that share a cache, so that few lines cross between caches and none
  // is fought over by a whole socket.
  std::vector<int> group_of_;
  std::vector<Counter> groups_;
  bool oversubscribed_;
  Counter all_;
  // It goes up by two. The lowest bit says that the barrier is abandoned.
  alignas(kCacheLine) std::atomic<uint32_t> generation_{0};
  std::atomic<int> sleepers_{0};
};

}  // namespace cb
