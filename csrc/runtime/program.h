// A list of ops that runs in one parallel region.
#pragma once

#include <vector>

#include "runtime/op.h"

namespace cb {

// A program is a list of 64-bit words, each of which is `base + slope * tokens`. Per op:
//   kernel, chained, tensor count, int count, float count,
//   per tensor: address, dtype, ndim, shape..., stride...
//   ints..., floats as their bits...
// kernels/encoding.py writes them.
class CB_EXPORT Program {
 public:
  // No `slope` means a program of fixed size.
  Program(const int64_t* base, const int64_t* slope, int64_t words);
  explicit Program(std::vector<Op> ops);

  // Throws std::invalid_argument for bad ops or data. If `seconds` is given, each op's time is
  // added to its entry. With `alone`, the calling thread does without the team.
  void run(int64_t tokens, double* seconds = nullptr, bool alone = false);

 private:
  // The ops between two barriers: one team kernel, or a chain of row kernels.
  struct Stage {
    size_t begin, end;
    int64_t rows, rows_at_once;
    int64_t threads;  // How many are worth using; 0 for a team kernel.
  };

  // The ops for one token count, checked and grouped into stages.
  struct Plan {
    void check_and_group();
    void run_on(Team& team, double* seconds) const;

    int64_t tokens = -1;
    std::vector<Op> ops;
    std::vector<Stage> stages;
    int64_t shared_bytes = 0;
  };

  // Drafts change the token count at every step, so small counts each keep a plan of about 1 MiB.
  // Larger ones share the plan at index 0: beside their steps, planning again costs nothing.
  static constexpr int64_t kMostKeptTokens = 32;

  const Plan& plan_for(int64_t tokens);
  void decode(int64_t tokens, std::vector<Op>& ops) const;

  std::vector<int64_t> base_, slope_;
  std::array<Plan, kMostKeptTokens + 1> plans_;
};

}  // namespace cb
