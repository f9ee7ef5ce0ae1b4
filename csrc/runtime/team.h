// The threads that run kernels, and how they share work.
#pragma once

#include <algorithm>
#include <climits>
#include <functional>
#include <vector>

#include "runtime/barrier.h"
#include "runtime/op.h"
#include "runtime/virtual_threads.h"

namespace cb {

class RowTasks;

// One thread's view of the team, inside an open parallel region.
class CB_EXPORT Team {
 public:
  // How many ops can share work out between two barriers.
  static constexpr int kMostOps = 8;

  struct Needs {
    // Fewer than the team has are spread evenly over it. One is the caller, who may work alone even
    // while the team is busy.
    int threads = INT_MAX;
    int64_t shared_bytes = 0, counters = 0;
  };

  // A place for each thread. Those that share a node or a cache must be next to each other.
  // With `stand_ins`, these run in place of real threads, and must last until the next call.
  static void configure(const std::vector<Place>& places, VirtualThreads* stand_ins = nullptr);
  static int configured_size();
  // Calls `body` on every thread. Throws std::invalid_argument with the first failure, or
  // std::bad_alloc.
  static void open(const Needs& needs, const std::function<void(Team&)>& body);

  int thread() const { return thread_; }
  int size() const { return size_; }
  // The threads of this one's NUMA node.
  Range node() const;

  // While it waits, a thread fetches what it will read first in `next`. After a failure, this
  // throws what only `open` catches.
  void barrier(const Op* next = nullptr);

  // Reports bad data, with a string literal. The kernel skips the item, and every thread stops at
  // its next barrier.
  void fail(const char* message);

  // This thread's working memory, cache-line aligned. Each call ends the use of the one before.
  template <class T>
  T* scratch(int64_t count) {
    return static_cast<T*>(scratch_bytes(count * sizeof(T)));
  }

  // Op::shared_bytes of memory that all threads see.
  template <class T>
  T* shared(const Op& op) const {
    return reinterpret_cast<T*>(shared_ + op.first_shared_byte);
  }

  // Adds to a counter, and is true for the one thread that brings it to `total`. That thread sees
  // all that the others wrote before they added, and so can finish their work with no barrier.
  bool completes(int64_t counter, int64_t amount, int64_t total);
  bool completes(const Op& op, int64_t counter, int64_t amount, int64_t total) {
    return completes(op.first_counter + counter, amount, total);
  }

  // Says that these bytes of an op's result are final, and runs what was waiting for them.
  void wrote(const char* data, int64_t size) {
    if (epilogue_) announce({data, size});
  }
  // The row ops that follow the present phase's team ops, or null.
  void begin_epilogue(const RowTasks* epilogue);

  // share_of(thread) is anything with a size(), and body(share, i) is called once for each i below
  // that. All threads call this, at most once for each op between two barriers. A thread starts
  // with its own share, and then helps others of its node.
  template <class Shares, class Body>
  void share_out(Shares&& share_of, Body&& body) {
    for (int turn = 0, owner; (owner = next_owner(turn)) >= 0;) {
      const auto share = share_of(owner);
      for (int64_t i; (i = claim(owner, share.size())) >= 0;) body(share, i);
    }
    ++cursor_;
  }

  // Calls body(unit, pass) once for every pair. A thread owns the same units in every call, so the
  // node that first touched some memory is the one that reads it.
  template <class Body>
  void for_each(int64_t units, int64_t passes, Body&& body) {
    struct Share {
      Range units;
      int64_t passes;
      int64_t size() const { return units.size() * passes; }
    };
    const auto share_of = [&](int owner) {
      return Share{Range{0, units}.share(owner, size_), passes};
    };
    share_out(share_of, [&](const Share& share, int64_t i) {
      body(share.units.begin + i % share.units.size(), i / share.units.size());
    });
  }

  template <class Body>
  void for_each(int64_t units, Body&& body) {
    for_each(units, 1, [&](int64_t unit, int64_t) { body(unit); });
  }

  // These two are for the records of virtual threads, and do nothing on real ones.
  void count(Traffic kind, int64_t bytes) {
    if (stand_ins_) stand_ins_->count(kind, bytes);
  }
  void name_phase(const char* name, bool on_one_thread) {
    if (stand_ins_) stand_ins_->name_phase(name, on_one_thread);
  }

  struct State;
  struct Crew;

 private:
  Team(State& state, Crew& crew, int thread);
  void* scratch_bytes(int64_t bytes);
  void announce(Bytes written);
  int next_owner(int& turn) const;
  int64_t claim(int owner, int64_t limit);
  void turn_cursors();

  State& state_;
  Crew& crew_;
  int thread_, size_;
  char* shared_;
  VirtualThreads* stand_ins_;
  const RowTasks* epilogue_ = nullptr;
  bool in_epilogue_ = false;
  int bank_, cursor_ = 0;
};

}  // namespace cb
