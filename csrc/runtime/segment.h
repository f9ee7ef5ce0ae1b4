// Memory that the ranks of one host share, and how they wait for each other in it.
#pragma once

#include <atomic>

#include "runtime/barrier.h"
#include "runtime/op.h"

namespace cb {

// A count that one rank raises and others wait for. It wraps around.
struct alignas(kCacheLine) Signal {
  std::atomic<uint32_t> count, sleepers;
};

// Laid out as: a word that any rank may set to end all waits; the signals; the slots. It starts as
// zeros. Each rank, and each ordered pair of ranks, has two slots that it fills in turn, so that
// one can be written while the other is still being read.
class CB_EXPORT Segment {
 public:
  static constexpr int64_t kSlotBytes = 512 << 10, kMostRanks = 64;
  static int64_t bytes(int64_t ranks) { return head_bytes(ranks) + lanes(ranks) * 2 * kSlotBytes; }

  // Tensor `i` of the op. Its first two ints are this rank and the number of ranks.
  Segment(const Op& op, int i) : rank(op.ints[0]), ranks(op.ints[1]), memory_(op.tensors[i].data) {}
  static void check(const Op& op, int i);

  // A lane carries what one rank gives to all, or to one other.
  int64_t lane(int64_t from) const { return from; }
  int64_t lane(int64_t from, int64_t to) const { return ranks * (1 + from) + to; }
  Signal& written(int64_t lane) const { return signals()[1 + 2 * lane]; }
  Signal& read(int64_t lane) const { return signals()[2 + 2 * lane]; }
  char* slot(int64_t lane, uint32_t turn) const {
    return memory_ + head_bytes(ranks) + (2 * lane + turn % 2) * kSlotBytes;
  }

  static void raise(Signal& signal);
  // Spins briefly and then sleeps, for as long as it takes. False if the segment was abandoned.
  bool await(Signal& signal, uint32_t count) const;
  bool abandoned() const { return signals()->count.load(); }

  const int64_t rank, ranks;

 private:
  static int64_t lanes(int64_t ranks) { return ranks * (1 + ranks); }
  static int64_t head_bytes(int64_t ranks) {
    return round_up((1 + 2 * lanes(ranks)) * sizeof(Signal), 1 << 16);
  }
  Signal* signals() const { return reinterpret_cast<Signal*>(memory_); }

  char* memory_;
};

}  // namespace cb
