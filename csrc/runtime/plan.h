// The ops of one step, checked and grouped into phases. A barrier lies between two phases.
#pragma once

#include <vector>

#include "runtime/row_tasks.h"
#include "runtime/team.h"

namespace cb {

class Plan {
 public:
  // Call `prepare` after any change to these.
  std::vector<Op> ops;

  // Throws std::invalid_argument for a bad op.
  void prepare(int threads);
  // With `sparing`, work that is too small for the whole team goes to some of it.
  void run(bool sparing, double* seconds) const;

 private:
  // Team ops and their epilogue, or a chain of row ops.
  struct Phase {
    size_t begin, end;
    RowTasks tasks;       // The epilogue, or all of a chain that has few rows.
    int64_t threads = 0;  // How many share the rows of a chain; otherwise 0.
    int64_t rows_at_once = 0;
  };

  size_t add_team_ops(size_t begin);
  size_t add_chain(size_t begin);
  int threads_worth_using() const;
  void run_on(Team& team, double* seconds) const;

  std::vector<Phase> phases_;
  Team::Needs needs_;
  int64_t nanoseconds_ = 0;
};

}  // namespace cb
