// Runs the row ops that follow a phase's team ops inside that phase, with no barrier before them.
//
// The row ops are cut into parts, and the parts gathered into tasks. A task waits for some bytes of
// the team ops' results and for some earlier tasks. The thread that supplies the last of these runs
// it, so nobody ever waits. What depends on what is read off the addresses that the parts touch.
#pragma once

#include <vector>

#include "runtime/op.h"

namespace cb {

class Epilogue {
 public:
  Epilogue() = default;
  // Takes as many ops from `end` on as it can. Its counters are those from `first_counter` on.
  Epilogue(const std::vector<Op>& ops, size_t begin, size_t end, int64_t first_counter);

  size_t ops() const { return ops_; }
  int64_t counters() const { return tasks_.size(); }

  // Runs this thread's share of the tasks that wait for nothing.
  void begin(Team& team) const;
  void arrive(Bytes written, Team& team) const;

 private:
  class Builder;

  struct Step {
    const Op* op;
    Part part;
  };
  struct Task {
    int64_t awaited = 0;  // Bytes, and one for each earlier task.
    std::vector<Step> steps;
    std::vector<int> followers;
  };
  // Sorted. Any two are of the same bytes, or do not overlap.
  struct Wait {
    const char *begin, *end;
    int task;
  };

  void supply(int task, int64_t amount, Team& team) const;
  void run(const Task& task, Team& team) const;

  size_t ops_ = 0;
  int64_t first_counter_ = 0;
  std::vector<Task> tasks_;
  std::vector<Wait> waits_;
  std::vector<int> ready_;
};

}  // namespace cb
