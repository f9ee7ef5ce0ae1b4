// Spreads row ops over more threads than they have rows, with no barrier between them.
//
// The ops are cut into parts, and the parts gathered into tasks. A task waits for some earlier
// tasks and, in an epilogue, for some bytes of the team ops' results. The thread that supplies the
// last of these runs it, so nobody ever waits. What depends on what is read off the addresses
// touched.
#pragma once

#include <vector>

#include "runtime/op.h"

namespace cb {

class RowTasks {
 public:
  // The epilogue of the team ops before `end`: as many ops from there on as can run in their phase.
  // Its counters are those from `first_counter` on.
  static RowTasks epilogue(const std::vector<Op>& ops, size_t begin, size_t end,
                           int64_t first_counter);
  // Of a chain, whose rows all have the tasks of the first, with an op in up to `parts` parts.
  static RowTasks chain(const std::vector<Op>& ops, size_t begin, size_t end, int64_t parts);

  size_t ops() const { return ops_; }
  int64_t counters() const { return tasks_.size() * rows_; }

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

  void supply(int task, int64_t row, int64_t amount, Team& team) const;
  void run(const Task& task, int64_t row, Team& team) const;

  size_t ops_ = 0;
  int64_t first_counter_ = 0, rows_ = 1;
  std::vector<Task> tasks_;
  std::vector<Wait> waits_;
  std::vector<int> ready_;
};

}  // namespace cb
