// Threads that take turns on one core, to show how a step would spread over many.
//
// Each has a clock that runs only while it does. Wherever real threads would race, for an item or
// a counter, the one whose clock is earliest goes on. So the real code shares out the real work.
// What they cannot show is a shared bandwidth, or the time that a line takes between caches.
//
// One core takes so long over a phase that an interrupt nearly always hits it, and would make its
// thread the longest. So a step is run several times, and a piece of work that takes much longer
// than it did in an earlier run is charged the earlier time.
#pragma once

#include <ucontext.h>

#include <functional>
#include <memory>
#include <queue>
#include <unordered_map>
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

  VirtualThreads();
  ~VirtualThreads();
  // Whether the calling thread has made some.
  static bool serve_this_thread();

  void run(int count, const std::function<void(int)>& body);
  // Those since the last call, which also ends one run of the step.
  std::vector<Phase> take_phases();

  // These are for the running thread.
  void take_turns();
  void barrier();
  // Names what the last turn won: work that is the same whichever thread does it.
  void begin_piece(int64_t kind, int64_t number);
  void count(Traffic kind, int64_t bytes) { phase_.bytes[kind] += bytes; }
  void name_phase(const char* name, bool on_one_thread);

 private:
  struct Thread {
    ucontext_t context;
    std::vector<char> stack;
    bool finished = false;
    double clock = 0;
    uint64_t piece = 0;  // A hash of its name.
  };
  using Turn = std::pair<double, int>;

  static void enter();
  void stop_clock();
  void end_phase();
  void pass_on();

  double overhead_ = 0, resumed_ = 0;
  const std::function<void(int)>* body_ = nullptr;
  std::vector<std::unique_ptr<Thread>> threads_;
  std::priority_queue<Turn, std::vector<Turn>, std::greater<>> ready_;
  int count_ = 0, running_ = 0;
  ucontext_t caller_;
  Phase phase_;
  std::vector<Phase> phases_;
  std::unordered_map<uint64_t, double> least_seconds_;  // Of each piece.
};

}  // namespace cb
