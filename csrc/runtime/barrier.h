// A barrier that spins briefly and then sleeps.
#pragma once

#include <atomic>
#include <cstdint>
#include <vector>

namespace cb {

// Two lines on x86, whose prefetcher pairs them; one on POWER.
constexpr int kCacheLine = 128;

class Barrier {
 public:
  explicit Barrier(int threads);
  void wait(int thread, int threads);

 private:
  // Threads arrive in groups, so that no line is fought over by a whole socket.
  static constexpr int kGroup = 8;
  struct alignas(kCacheLine) Counter {
    std::atomic<int> arrived{0};
    bool completes(int expected);
  };

  std::vector<Counter> groups_;
  Counter all_;
  alignas(kCacheLine) std::atomic<uint32_t> generation_{0};
  std::atomic<int> sleepers_{0};
  bool oversubscribed_;
};

}  // namespace cb
