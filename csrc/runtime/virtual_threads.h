// Threads that take turns on one core, to show how a step would spread over many.
//
// Each has a clock that runs only while it does. Wherever real threads would race, for an item or
// a counter, the one whose clock is earliest goes on. So the real code shares out the real work.
// What they cannot show is a shared bandwidth, or the time that a line takes between caches.
#pragma once

#include <ucontext.h>

#include <functional>
#include <memory>
#include <queue>
#include <vector>

#include "runtime/op.h"

namespace cb {

// What a kernel reads: weights, cached keys or states, for the first time in a phase or again; and
// the activations that it multiplies them by.
enum Traffic { kFirstReads, kRepeatedReads, kActivationReads, kTrafficKinds };

class CB_EXPORT VirtualThreads {
 public:
  // From one barrier to the next.
  struct Phase {
    const char* name = "";
    bool on_one_thread = false;
    double work = 0, longest = 0;  // Seconds: of all threads, and of the last to arrive.
    int64_t bytes[kTrafficKinds] = {};
  };

  // The thread's CPU time leaves out any preemption, but is too slow to read for short items.
  explicit VirtualThreads(bool by_cpu_time);
  ~VirtualThreads();
  // Whether the calling thread has made some.
  static bool serve_this_thread();

  void run(int count, const std::function<void(int)>& body);
  // Those since the last call.
  std::vector<Phase> take_phases();

  // These are for the running thread.
  void take_turns();
  void barrier();
  void count(Traffic kind, int64_t bytes) { phase_.bytes[kind] += bytes; }
  void name_phase(const char* name, bool on_one_thread);

 private:
  struct Thread {
    ucontext_t context;
    std::vector<char> stack;
    bool finished = false;
    double clock = 0;
  };
  using Turn = std::pair<double, int>;

  static void enter();
  double now() const;
  void stop_clock();
  void end_phase();
  void pass_on();

  const bool by_cpu_time_;
  double overhead_ = 0, resumed_ = 0;
  const std::function<void(int)>* body_ = nullptr;
  std::vector<std::unique_ptr<Thread>> threads_;
  std::priority_queue<Turn, std::vector<Turn>, std::greater<>> ready_;
  int count_ = 0, running_ = 0;
  ucontext_t caller_;
  Phase phase_;
  std::vector<Phase> phases_;
};

}  // namespace cb
