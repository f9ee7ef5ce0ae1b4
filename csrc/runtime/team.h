// The threads that run kernels, and how they share work.
#pragma once

#include <algorithm>
#include <functional>
#include <vector>

#include "runtime/barrier.h"
#include "runtime/op.h"

namespace cb {

// One thread's view of the team, inside an open parallel region.
class CB_EXPORT Team {
 public:
  // One NUMA node id per thread, with the threads of a node next to each other.
  static void configure(const std::vector<int>& nodes);
  // Calls `body` on every thread, or on the caller `alone`, who may do so while the team is busy.
  // Returns the first failure, or null.
  static const char* open(bool alone, int64_t shared_bytes, const std::function<void(Team&)>& body);

  int thread() const { return thread_; }
  int size() const { return size_; }
  void barrier();

  // Reports bad data, with a string literal. The kernel skips the item and carries on, so that no
  // thread is left at a barrier.
  void fail(const char* message);

  // This thread's working memory, cache-line aligned. Each call ends the use of the one before.
  template <class T>
  T* scratch(int64_t count) {
    return static_cast<T*>(scratch_bytes(count * sizeof(T)));
  }

  // Op::shared_bytes of memory that all threads see.
  template <class T>
  T* shared() const {
    return static_cast<T*>(shared_);
  }

  // Calls body(unit, pass) once for every pair; all threads call this, at most once between two
  // barriers. A thread owns the same share of the units in every call, so the node that first
  // touched a weight is the one that reads it. Having finished, it helps others of its node.
  template <class Body>
  void for_each(int64_t units, int64_t passes, Body&& body) {
    for (int k = 0; k < std::min(size_, kHelped + 1); ++k) {
      const int owner = neighbour(k);
      if (owner < 0) break;
      const int64_t first = units * owner / size_, count = units * (owner + 1) / size_ - first;
      for (int64_t i; (i = claim(owner, count * passes)) >= 0;) body(first + i % count, i / count);
    }
  }

  template <class Body>
  void for_each(int64_t units, Body&& body) {
    for_each(units, 1, [&](int64_t unit, int64_t) { body(unit); });
  }

  struct State;

 private:
  // Looking at a cursor costs a cache miss, so a thread looks at only a few.
  static constexpr int kHelped = 7;

  Team(State& state, int thread, int size, void* shared);
  void* scratch_bytes(int64_t bytes);
  int neighbour(int k) const;
  int64_t claim(int owner, int64_t limit);

  State& state_;
  int thread_, size_;
  void* shared_;
  int phase_ = 0;
};

}  // namespace cb
